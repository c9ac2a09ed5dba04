//! Runs a driver on a model. Every driver gets the same traffic and the same checks.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;

use anyhow::{Result, ensure};
use enara_model::{Builder, Model, Profile, Wire};

use crate::case::{Case, Extra, MIX, Work};
use crate::frames::{Expected, FrameCheck, Frames, HEAD, Template};
use crate::trial::{Meter, Mode, Trial};

/// The depth of every ring.
pub const RING: usize = 512;
/// The packets that a driver moves between two steps of the model.
pub const ROUND: usize = 128;

/// A `nitro-v4` whose doorbells are plain memory, so that it works only when it is stepped.
pub fn model() -> Builder {
    Model::builder().profile(Profile::nitro_v4()).wire(Wire::Bench).mapped_doorbells()
}

/// The settings that a port is opened with, by both drivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    /// An MTU of 1,500, and 256-byte LLQ entries.
    Standard,
    /// An MTU of 9,001, with buffers that hold a whole frame.
    Jumbo,
    /// 128-byte LLQ entries.
    Llq128,
}

impl Shape {
    pub fn mtu(self) -> usize {
        if self == Self::Jumbo { 9001 } else { 1500 }
    }

    pub fn entry_bytes(self) -> usize {
        if self == Self::Llq128 { 128 } else { 256 }
    }
}

/// Steps the model, and checks that no rule was violated.
pub fn step(model: &Model) -> Result<()> {
    model.step();
    let violations = model.violations();
    ensure!(violations.is_empty(), "the driver broke a rule: {}", violations[0]);
    Ok(())
}

/// One round's work. It is `struct job` in the DPDK harness.
#[repr(C)]
pub struct Job {
    /// What to write in each frame sent, apart from its number.
    pub head: [u8; HEAD],
    pub case: Case,
    pub calls: u32,
    pub first_number: u32,
    pub queue: u32,
    /// Where lengths are mixed, the frames to send in turn in place of `head`.
    pub mix: [Template; MIX.len()],
}

impl Job {
    /// `packets` of `frames` on the first queue.
    pub fn new(frames: &Frames, case: Case, packets: usize, first_number: u32) -> Self {
        let calls = packets as u32 / u32::from(case.burst);
        let mix = std::array::from_fn(|at| frames.template(first_number + at as u32));
        Self { head: frames.template(0).head, case, calls, first_number, queue: 0, mix }
    }
}

pub trait Driver {
    /// For each queue, a UDP source port whose frames reach it.
    fn peer_ports(&self) -> Vec<u16> {
        vec![1024]
    }

    /// Runs the job and returns the packets moved. Only this is measured.
    fn run(&mut self, job: &Job) -> usize;

    /// Runs an Rx job, and passes each frame to `expected`.
    fn inspect(&mut self, job: &Job, expected: &mut Expected) -> usize;

    /// The check for a Tx job's frames, if they differ from the job's template.
    fn frame_check(&self) -> Option<FrameCheck> {
        None
    }

    /// Unmeasured work after a round.
    fn after_round(&mut self) -> Result<()> {
        Ok(())
    }
}

pub struct Testbed {
    model: Model,
    driver: Box<dyn Driver>,
    peer_ports: Vec<u16>,
    rounds: usize,
    /// The frames that the model must send for the last round.
    expected_tx: Expected,
}

impl Testbed {
    pub fn new(model: Model, driver: impl Driver + 'static) -> Self {
        let peer_ports = driver.peer_ports();
        Self {
            model,
            driver: Box::new(driver),
            peer_ports,
            rounds: 0,
            expected_tx: Expected::nothing(),
        }
    }

    /// A trial for each case. They share the testbed.
    pub fn trials(
        self,
        subject: &'static str,
        cases: impl IntoIterator<Item = Case>,
    ) -> Vec<Trial> {
        let lap = self.peer_ports.len() * RING / ROUND;
        let testbed = Rc::new(RefCell::new(self));
        let trial = |case| {
            let testbed = testbed.clone();
            Trial::new(case, subject, lap, move |meter| testbed.borrow_mut().round(case, meter))
        };
        cases.into_iter().map(trial).collect()
    }

    /// Queues take rounds in turn.
    fn round(&mut self, case: Case, meter: &mut Meter) -> Result<()> {
        let queue = self.rounds % self.peer_ports.len();
        let first_number = (self.rounds * ROUND) as u32;
        let numbers = first_number..first_number + ROUND as u32;
        self.rounds += 1;
        let mut frames = Frames::new(case.len, self.peer_ports[queue])?;
        let checksums = case.extra == Extra::Checksums;
        if checksums {
            frames = frames.without_checksums();
        }
        let job = Job { queue: queue as u32, ..Job::new(&frames, case, ROUND, first_number) };

        if case.work != Work::Tx {
            numbers.clone().for_each(|number| self.model.deliver(frames.numbered(number)));
        }
        step(&self.model)?;
        mem::replace(&mut self.expected_tx, Expected::nothing()).sent_by(&self.model)?;
        let moved = if case.work == Work::Rx && meter.mode == Mode::Unmeasured {
            let mut expected = Expected::whole(frames.clone(), numbers.clone());
            let moved = self.driver.inspect(&job, &mut expected);
            expected.finish()?;
            moved
        } else {
            meter.measure(|| self.model.written_in_last_step(), &mut || self.driver.run(&job))
        };
        ensure!(moved == ROUND, "{moved} packets of {ROUND} were moved");
        self.expected_tx = match (case.work, self.driver.frame_check()) {
            (Work::Tx, Some(frame_check)) => Expected::new(frame_check, numbers),
            (Work::Tx, None) => Expected::head_of(frames, checksums, numbers),
            (Work::Rx, _) => Expected::nothing(),
            (Work::Forward, _) => Expected::whole(frames.with_macs_swapped(), numbers),
        };
        self.driver.after_round()
    }
}
