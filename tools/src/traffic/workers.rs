//! Pinned worker threads that poll tasks, controlled by the calling thread.

use std::io;
use std::iter::Sum;
use std::os::fd::OwnedFd;
use std::sync::{Barrier, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use enara_base::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::failure::Failure;
use crate::stop::Stop;

/// How often the calling thread checks progress.
const TICK: Duration = Duration::from_millis(20);
/// How long a thread that can sleep spins first, in nanoseconds.
const SPIN: u64 = 200_000;
/// Devices lose interrupts, and the run may have ended.
const LONGEST_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The work of one queue or socket.
pub trait Task: Send {
    /// Does what is ready, without waiting. `clock` gives nanoseconds since the run began.
    fn poll(&mut self, clock: &impl Fn() -> u64, may_send: bool) -> Result<(), Failure>;

    fn progress(&self) -> Progress;

    /// A descriptor that is readable when there is work. A thread sleeps if all its tasks have one.
    fn wakeup(&self) -> Option<io::Result<OwnedFd>> {
        None
    }

    /// Prepares for a sleep. Returns false if there is work already.
    fn arm(&mut self) -> Result<bool, Failure> {
        Ok(true)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub sent: u64,
    /// Bytes sent, including each frame's FCS.
    pub bytes: u64,
    pub received: u64,
    /// Whether there is more to send.
    pub sending: bool,
    /// Whether the device is refusing frames that are due.
    pub blocked: bool,
}

impl Sum for Progress {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self {
            sent: a.sent + b.sent,
            bytes: a.bytes + b.bytes,
            received: a.received + b.received,
            sending: a.sending || b.sending,
            blocked: a.blocked || b.blocked,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Continue,
    StopSending,
    End,
}

/// Distributes `tasks` over `cores` and polls them, until `control` ends the run or a task fails.
pub fn run<T: Task>(
    tasks: &mut [T],
    cores: &[usize],
    mut control: impl FnMut(Progress, Duration) -> Result<Action, Failure>,
) -> Result<(), Failure> {
    let mut assignments: Vec<Vec<&mut T>> = cores.iter().map(|_| Vec::new()).collect();
    for (index, task) in tasks.iter_mut().enumerate() {
        assignments[index % cores.len()].push(task);
    }
    let slots: Vec<_> =
        assignments.iter().map(|assigned| ProgressSlot(Mutex::new(total(assigned)))).collect();
    let shared = &WorkerControl {
        pinned: Barrier::new(cores.len()),
        start: OnceLock::new(),
        stop_sending: Stop::default(),
        end: Stop::default(),
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (assignments.into_iter().zip(cores).zip(&slots))
            .map(|((assigned, &core), slot)| scope.spawn(move || shared.work(assigned, core, slot)))
            .collect();
        let start = shared.start.wait();
        let result = loop {
            thread::sleep(TICK);
            match control(slots.iter().map(ProgressSlot::read).sum(), start.elapsed()) {
                _ if threads.iter().any(|thread| thread.is_finished()) => break Ok(()),
                Ok(Action::Continue) => {}
                Ok(Action::StopSending) => shared.stop_sending.request(),
                last => break last.map(drop),
            }
        };
        shared.end.request();
        let join = |thread: thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().try_for_each(join).and(result)
    })
}

struct WorkerControl {
    pinned: Barrier,
    start: OnceLock<Instant>,
    stop_sending: Stop,
    end: Stop,
}

impl WorkerControl {
    fn work<T: Task>(
        &self,
        mut tasks: Vec<&mut T>,
        core: usize,
        slot: &ProgressSlot,
    ) -> Result<(), Failure> {
        let pinned = enara::pin_to_core(core);
        self.pinned.wait();
        let start = *self.start.get_or_init(Instant::now);
        pinned.map_err(Failure::usage)?;
        let clock = || start.elapsed().as_nanos() as u64;
        let wakeups: Option<io::Result<Vec<_>>> = tasks.iter().map(|task| task.wakeup()).collect();
        let wakeups = wakeups.transpose()?.unwrap_or_default();
        let mut wakeups: Vec<_> = wakeups.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
        let mut last_work = (Progress::default(), 0);
        loop {
            // Poll once more after the run ends, in case this thread was descheduled.
            let is_last = self.end.requested();
            let may_send = !is_last && !self.stop_sending.requested();
            tasks.iter_mut().try_for_each(|task| task.poll(&clock, may_send))?;
            let progress = total(&tasks);
            slot.publish(progress);
            if is_last {
                return Ok(());
            } else if wakeups.is_empty() {
                continue;
            } else if progress != last_work.0 {
                last_work = (progress, clock());
            } else if clock() - last_work.1 >= SPIN
                && tasks.iter_mut().try_fold(true, |idle, task| task.arm().map(|it| idle && it))?
            {
                let _ = poll(&mut wakeups, Some(&LONGEST_SLEEP)); // A signal only wakes it early.
            }
        }
    }
}

fn total<T: Task>(tasks: &[&mut T]) -> Progress {
    tasks.iter().map(|task| task.progress()).sum()
}

/// One worker's progress, on its own cache lines. The worker never waits for the lock.
#[repr(align(128))]
struct ProgressSlot(Mutex<Progress>);

impl ProgressSlot {
    fn publish(&self, progress: Progress) {
        if let Ok(mut shown) = self.0.try_lock() {
            *shown = progress;
        }
    }

    fn read(&self) -> Progress {
        *lock(&self.0)
    }
}
