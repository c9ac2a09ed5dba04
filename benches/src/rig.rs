//! A driver on a model, with the same traffic and the same checks whichever driver it is.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;

use anyhow::{Result, ensure};
use enara_model::{Builder, Model, Profile, Wire};

use crate::case::{Case, Work};
use crate::frames::{Expected, Frames, HEAD, Judge};
use crate::trial::{Meter, Mode, Trial};

/// The depth of every ring.
pub const RING: usize = 512;
/// The packets that a driver moves between two steps of the model.
pub const ROUND: usize = 128;

/// A `nitro-v4` whose doorbells are plain memory, so that it works only when it is stepped.
pub fn model() -> Builder {
    Model::builder().profile(Profile::nitro_v4()).wire(Wire::Bench).mapped_doorbells()
}

/// Lets the model work, and checks that it saw nothing wrong.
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
}

impl Job {
    /// `packets` of `frames` on the first queue.
    pub fn new(frames: &Frames, case: Case, packets: usize, first_number: u32) -> Result<Self> {
        let calls = packets as u32 / u32::from(case.burst);
        Ok(Self { head: frames.head()?, case, calls, first_number, queue: 0 })
    }
}

pub trait Driver {
    /// For each queue, a UDP source port whose frames reach it.
    fn peer_ports(&self) -> Vec<u16> {
        vec![1024]
    }

    /// Does the job and returns the packets moved. This is all that is measured.
    fn run(&mut self, job: &Job) -> usize;

    /// Does an Rx job, and shows each frame to `expected` on the way.
    fn inspect(&mut self, job: &Job, expected: &mut Expected) -> usize;

    /// How to know the frames of a Tx job, if they are not the job's own.
    fn judge(&self) -> Option<Judge> {
        None
    }

    /// Whatever follows a round and is not the poller's work.
    fn tidy_up(&mut self) -> Result<()> {
        Ok(())
    }
}

pub struct Rig {
    model: Model,
    driver: Box<dyn Driver>,
    peer_ports: Vec<u16>,
    rounds: usize,
    /// What the last round gave the model to send.
    leaving: Expected,
}

impl Rig {
    pub fn new(model: Model, driver: impl Driver + 'static) -> Self {
        let peer_ports = driver.peer_ports();
        Self {
            model,
            driver: Box::new(driver),
            peer_ports,
            rounds: 0,
            leaving: Expected::nothing(),
        }
    }

    /// A trial for each case. They share the rig.
    pub fn trials(
        self,
        subject: &'static str,
        cases: impl IntoIterator<Item = Case>,
    ) -> Vec<Trial> {
        let lap = self.peer_ports.len() * RING / ROUND;
        let rig = Rc::new(RefCell::new(self));
        let trial = |case| {
            let rig = rig.clone();
            Trial::new(case, subject, lap, move |meter| rig.borrow_mut().round(case, meter))
        };
        cases.into_iter().map(trial).collect()
    }

    /// Queues take rounds in turn.
    fn round(&mut self, case: Case, meter: &mut Meter) -> Result<()> {
        let queue = self.rounds % self.peer_ports.len();
        let first_number = (self.rounds * ROUND) as u32;
        let numbers = first_number..first_number + ROUND as u32;
        self.rounds += 1;
        let mut frames = Frames::new(case.len.into(), self.peer_ports[queue])?;
        let job = Job { queue: queue as u32, ..Job::new(&frames, case, ROUND, first_number)? };

        if case.work != Work::Tx {
            numbers.clone().for_each(|number| self.model.deliver(frames.numbered(number)));
        }
        step(&self.model)?;
        mem::replace(&mut self.leaving, Expected::nothing()).sent_by(&self.model)?;
        let moved = if case.work == Work::Rx && meter.mode == Mode::Unmeasured {
            let mut expected = Expected::whole(frames.clone(), numbers.clone());
            let moved = self.driver.inspect(&job, &mut expected);
            expected.finish()?;
            moved
        } else {
            meter.measure(|| self.model.written_in_last_step(), &mut || self.driver.run(&job))
        };
        ensure!(moved == ROUND, "{moved} packets of {ROUND} were moved");
        self.leaving = match (case.work, self.driver.judge()) {
            (Work::Tx, Some(judge)) => Expected::new(judge, numbers),
            (Work::Tx, None) => Expected::head_of(frames, numbers),
            (Work::Rx, _) => Expected::nothing(),
            (Work::Forward, _) => Expected::whole(frames.turned_round(), numbers),
        };
        self.driver.tidy_up()
    }
}
