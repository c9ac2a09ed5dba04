//! MSI-X vectors and their moderation.

use std::time::Duration;

use enara_defs::admin::Direction;
use enara_defs::pci::ADMIN_VECTOR;
use enara_defs::regs::unmask;

use super::context::Context;
use crate::Fault;

pub struct Interrupts {
    /// Vectors that have fired and are yet to be delivered.
    pub fired: Vec<u16>,
    admin_masked: bool,
    admin_pending: bool,
    vectors: Vec<Vector>,
}

#[derive(Clone, Default)]
struct Vector {
    unmasked: bool,
    rx_delay: Duration,
    tx_delay: Duration,
    /// When to fire for completions written since it last did. The device cannot tell whether the
    /// driver has seen them already.
    due: Option<Duration>,
}

impl Interrupts {
    pub fn new(vectors: u16) -> Self {
        Self {
            fired: Vec::with_capacity(vectors.into()),
            admin_masked: true,
            admin_pending: false,
            vectors: vec![Vector::default(); vectors.into()],
        }
    }

    /// Unlike the others, the admin vector does not mask itself.
    pub fn raise_admin(&mut self) {
        self.admin_pending = self.admin_masked;
        if !self.admin_masked {
            self.fire(ADMIN_VECTOR as u16);
        }
    }

    pub fn mask_admin(&mut self, masked: bool) {
        self.admin_masked = masked;
        if self.admin_pending {
            self.raise_admin();
        }
    }

    fn fire(&mut self, vector: u16) {
        if !self.fired.contains(&vector) {
            self.fired.push(vector);
        }
    }
}

impl Context {
    /// Notes a new completion on a queue that uses `vector`.
    pub fn raise(&mut self, vector: u16, direction: Direction) {
        let state = &mut self.interrupts.vectors[usize::from(vector)];
        let delay = if direction == Direction::TX { state.tx_delay } else { state.rx_delay };
        let due = self.now.saturating_add(delay);
        state.due = Some(state.due.map_or(due, |earlier| earlier.min(due)));
        self.serve_vector(vector);
    }

    /// A write to the unmask register of a queue that uses `vector`.
    pub fn unmask(&mut self, vector: u16, value: u32) {
        let state = &mut self.interrupts.vectors[usize::from(vector)];
        if value & unmask::KEEP_DELAYS == 0
            && let Some(unit) = self.options.profile.moderation_unit_us
        {
            let unit = Duration::from_micros(unit.max(1).into());
            state.rx_delay = unit * unmask::RX_DELAY.get(value);
            state.tx_delay = unit * unmask::TX_DELAY.get(value);
        }
        state.unmasked = value & unmask::UNMASK != 0;
        self.serve_vector(vector);
    }

    pub fn serve_interrupts(&mut self) {
        (0..self.options.profile.vectors).for_each(|vector| self.serve_vector(vector));
    }

    fn serve_vector(&mut self, vector: u16) {
        let state = &self.interrupts.vectors[usize::from(vector)];
        if let Some(due) = state.due.filter(|_| state.unmasked)
            && !self.frozen()
            && self.reached(due)
        {
            let state = &mut self.interrupts.vectors[usize::from(vector)];
            (state.unmasked, state.due) = (false, None);
            if !self.faults.has(Fault::LostInterrupts) {
                self.interrupts.fire(vector);
            }
        }
    }
}
