//! Creates and destroys an I/O queue: a submission and a completion queue in each direction.

use std::sync::{Arc, OnceLock};

use enara_base::{Error, ResetCause, fail};
use enara_defs::Address;
use enara_defs::admin::{
    Command, CqCreated, CreateCq, CreateSq, DestroyCq, DestroySq, Direction, NO_VECTOR, Opcode,
    Placement, SqCreated,
};
use enara_defs::io::{DESCRIPTOR_BYTES, LongTxCompletion, TxCompletion};
use enara_defs::regs::numa;
use enara_hal::llq::Window;
use enara_hal::{Doorbell, Ring};

use super::device::Device;
use super::dma::Block;
use super::plan::QueuePlan;
use crate::data::{Attention, Gate, Generation, Interrupt, RxRing, Submissions, TxRing, TxStamps};

/// The host memory of an I/O queue's rings.
pub(super) struct RingMemory {
    /// `None` with an LLQ.
    tx_submissions: Option<Block>,
    tx_completions: Block,
    rx_submissions: Block,
    rx_completions: Block,
}

impl RingMemory {
    pub fn new(device: &mut Device, plan: &QueuePlan) -> Result<Self, Error> {
        let (dma, tx, rx) = (&mut device.dma, plan.tx, plan.rx);
        let tx_completion = match plan.tx_timestamps {
            true => size_of::<LongTxCompletion>(),
            false => size_of::<TxCompletion>(),
        };
        Ok(Self {
            tx_submissions: tx
                .llq
                .is_none()
                .then(|| dma.block(tx.depth * DESCRIPTOR_BYTES))
                .transpose()?,
            tx_completions: dma.block(tx.depth * tx_completion)?,
            rx_submissions: dma.block(rx.depth * DESCRIPTOR_BYTES)?,
            rx_completions: dma.block(rx.depth * rx.completion_size())?,
        })
    }
}

/// The controller's side of an I/O queue that exists on the device.
pub(super) struct IoQueue {
    pub gate: Arc<Gate>,
    pub fault: Arc<OnceLock<ResetCause>>,
    tx: Side,
    rx: Side,
    /// Shared with the owner, so that neither side's drop alone frees it.
    _memory: Arc<RingMemory>,
}

/// A submission queue and its completion queue.
struct Side {
    direction: Direction,
    cq: CqCreated,
    sq: SqCreated,
}

impl IoQueue {
    /// Creates queue number `index`, for buffers with `room` bytes. After an error the device may
    /// hold some of the rings, so it must be reset before anything else is allocated.
    pub fn create(
        device: &mut Device,
        plan: &QueuePlan,
        index: usize,
        memory: RingMemory,
        room: usize,
    ) -> Result<(Self, Generation), Error> {
        let vector = plan.moderation.map_or(NO_VECTOR, |_| index as u32 + 1);
        let tx = Side::create(
            device,
            Direction::TX,
            plan.tx.depth,
            vector,
            memory.tx_submissions.as_ref(),
            &memory.tx_completions,
        )?;
        let rx = Side::create(
            device,
            Direction::RX,
            plan.rx.depth,
            vector,
            Some(&memory.rx_submissions),
            &memory.rx_completions,
        )?;

        let submissions = match (&memory.tx_submissions, plan.tx.llq) {
            (Some(block), _) => Submissions::Host(Ring::new(block.memory.clone())),
            (None, llq) => {
                let len = plan.tx.depth * llq.map_or(0, |llq| llq.entry_size);
                Submissions::Llq(window(device, tx.sq.llq_offset, len)?)
            }
        };
        // As in Linux, Tx and Rx share a vector, which is unmasked through the Tx side.
        let interrupt = plan.moderation.map(|moderation| {
            doorbell(device, tx.cq.unmask_register)
                .map(|register| Interrupt::new(register, moderation, plan.moderation_unit))
        });
        let rx_rings =
            [&memory.rx_submissions, &memory.rx_completions].map(|block| block.memory.clone());
        let (gate, mut tx_stamps) = (Arc::<Gate>::default(), None);
        let mut tx_completions = memory.tx_completions.memory.clone();
        if plan.tx_timestamps {
            let (stamps, short) = TxStamps::new(tx_completions, plan.tx.depth)?;
            (tx_stamps, tx_completions) = (Some(Box::new(stamps)), short);
            gate.raise(Attention::Stamp);
        }
        let memory = Arc::new(memory);
        let rings = Generation {
            gate,
            fault: Arc::default(),
            tx: TxRing::new(
                plan.tx,
                submissions,
                tx_completions,
                doorbell(device, tx.sq.doorbell)?,
            ),
            tx_stamps,
            rx: RxRing::new(plan.rx, room, rx_rings, doorbell(device, rx.sq.doorbell)?),
            interrupt: interrupt
                .transpose()?
                .or(plan.woken_by_timer.then(Interrupt::without_vector)),
            _memory: memory.clone(),
        };
        Ok((
            Self { gate: rings.gate.clone(), fault: rings.fault.clone(), tx, rx, _memory: memory },
            rings,
        ))
    }

    /// The index by which the RSS table refers to this queue.
    pub fn rx_sq(&self) -> u16 {
        self.rx.sq.index
    }

    /// When this returns `Ok`, the device is done with the rings and their buffers.
    pub fn destroy(&self, device: &mut Device) -> Result<(), Error> {
        self.gate.revoke();
        self.tx.destroy(device)?;
        self.rx.destroy(device)
    }
}

impl Side {
    fn create(
        device: &mut Device,
        direction: Direction,
        depth: usize,
        vector: u32,
        submissions: Option<&Block>,
        completions: &Block,
    ) -> Result<Self, Error> {
        let request = CreateCq {
            flags: CreateCq::INTERRUPTS, // Even when polled, as DPDK has it.
            entry_words: (completions.memory.len() / depth / 4) as u8,
            depth: depth as u16,
            vector,
            ring: Address::new(completions.address),
        };
        let command = Command::new(Opcode::CREATE_CQ, &request);
        let cq: CqCreated = device.admin.run("create a completion queue", command)?.body();
        if (1..request.depth).contains(&cq.depth) {
            fail!(
                Device,
                "the device made a ring of {} when asked for {depth}: configure rings of that size",
                cq.depth
            );
        }
        if let Some(node) = device.bus.identity().numa_node.filter(|_| cq.numa_register != 0) {
            doorbell(device, cq.numa_register)?.ring(numa::ENABLE | numa::NODE.put(node));
        }
        let request = CreateSq {
            direction,
            placement: submissions.map_or(Placement::LLQ, |_| Placement::HOST),
            flags: CreateSq::CONTIGUOUS,
            cq: cq.index,
            depth: depth as u16,
            ring: Address::new(submissions.map_or(0, |block| block.address)),
            ..CreateSq::default()
        };
        let what = match (direction, submissions) {
            (Direction::TX, Some(_)) => {
                "create a Tx queue in host memory, which the newest devices lack"
            }
            _ => "create a submission queue",
        };
        Ok(Self {
            direction,
            cq,
            sq: device.admin.run(what, Command::new(Opcode::CREATE_SQ, &request))?.body(),
        })
    }

    fn destroy(&self, device: &mut Device) -> Result<(), Error> {
        let sq = DestroySq { index: self.sq.index, direction: self.direction, reserved: 0 };
        device.admin.run("destroy a submission queue", Command::new(Opcode::DESTROY_SQ, &sq))?;
        let cq = DestroyCq { index: self.cq.index, reserved: 0 };
        device
            .admin
            .run("destroy a completion queue", Command::new(Opcode::DESTROY_CQ, &cq))
            .map(drop)
    }
}

/// The register that a reply named. One among the control registers could redirect the device's DMA.
pub(super) fn doorbell(device: &Device, offset: u32) -> Result<Doorbell, Error> {
    match device.bus.doorbell(offset).filter(|_| offset > enara_defs::regs::READLESS_HIGH) {
        Some(doorbell) => Ok(doorbell),
        None => fail!(
            Device,
            "the device named a register at {offset:#x}, where there can be none: run `enara selftest` and report it"
        ),
    }
}

fn window(device: &Device, offset: u32, len: usize) -> Result<Window, Error> {
    let part = device.bus.llq_window().and_then(|(bar, _)| bar.slice(offset as usize, len).ok());
    match part.and_then(Window::new) {
        Some(window) => Ok(window),
        None => fail!(
            Device,
            "the device put an LLQ at {offset:#x}, where it does not fit: run `enara selftest` and report it"
        ),
    }
}
