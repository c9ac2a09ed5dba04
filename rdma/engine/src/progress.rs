//! The progress thread, which polls an engine while the program does not.
//!
//! A thread that waited on the device beside a polling program would wake for every packet, only to
//! find it taken. So it naps while polls keep coming, and checks once a [`TICK`]. The program writes
//! here only under the engine's lock, and a race with the thread costs at most one tick.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::{Duration, Instant};

use enara_base::wake::EventFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Engine;

const TICK: Duration = Duration::from_millis(1);

/// The empty polls, after a queue is armed, that show that the program is not going to sleep.
const GRACE: u8 = 64;

/// How long the thread keeps polling after it had to serve a peer's access to the program's own
/// memory. A program that waits for those spins on memory, however often it polls in between. An access
/// that comes while the program waits in a poll does not prolong this, as the poll would have served it.
const STAY_ACTIVE: Duration = Duration::from_millis(20);

/// A front whose lock is held.
pub trait Served {
    /// Its engine.
    fn engine(&mut self) -> &mut Engine;

    /// Receives a burst and sends one. Returns `false` once the device is gone.
    fn drive(&mut self) -> bool;
}

/// What the progress thread is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum State {
    /// It leaves the device to the program for a tick.
    Napping,
    /// It waits on the device for a tick, as the program's calls may set timers meanwhile.
    Waiting,
    /// It waits on the device for as long as it takes. The program's next call wakes it.
    Asleep,
}

/// What the program and the thread know of each other.
pub struct Progress {
    state: AtomicU8,
    /// Whether the program has polled, and has made any call, since the thread last looked.
    polled: AtomicBool,
    called: AtomicBool,
    /// Whether its latest poll was empty.
    is_waiting: AtomicBool,
    grace: AtomicU8,
    stopped: AtomicBool,
    doorbell: EventFd,
}

impl Progress {
    /// The thread is yet to [run](Progress::run).
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            state: AtomicU8::new(State::Waiting as u8),
            polled: AtomicBool::new(false),
            called: AtomicBool::new(false),
            is_waiting: AtomicBool::new(false),
            grace: AtomicU8::new(0),
            stopped: AtomicBool::new(false),
            doorbell: EventFd::new()?,
        })
    }

    /// The thread's whole life. `device` is the engine's descriptor, and `lock` fails when there is
    /// no engine any more.
    pub fn run<F: Served>(&self, device: BorrowedFd<'_>, lock: impl Fn() -> Option<F>) {
        let mut active_until = Instant::now();
        while !self.stopped.load(Relaxed) {
            if self.polled.swap(false, Relaxed) && Instant::now() >= active_until {
                self.wait(self.enter(State::Napping), None);
                continue;
            }
            let Some(mut front) = lock().filter(|_| !self.stopped.load(Relaxed)) else { return };
            let accesses = front.engine().remote_accesses();
            if !front.drive() {
                return;
            } else if front.engine().remote_accesses() != accesses {
                let now = Instant::now();
                if now >= active_until || !self.is_waiting.load(Relaxed) {
                    active_until = now + STAY_ACTIVE;
                }
            }
            if front.engine().arm_device().unwrap_or(true) {
                // The lock is still held, so that no call goes unnoticed.
                let is_in_use = self.called.swap(false, Relaxed);
                let state = self.enter(if is_in_use { State::Waiting } else { State::Asleep });
                drop(front);
                self.wait(state, Some(device));
            }
        }
    }

    /// The program has made a call, which may have left work or set a timer.
    #[inline]
    pub fn on_call(&self) {
        self.called.store(true, Relaxed);
        self.wake_from(State::Asleep);
    }

    /// The program has polled the device itself.
    #[inline]
    pub fn on_poll(&self, was_empty: bool) {
        self.is_waiting.store(was_empty, Relaxed);
        match self.grace.load(Relaxed) {
            0 => self.polled.store(true, Relaxed),
            left => self.grace.store(left - u8::from(was_empty), Relaxed),
        }
    }

    /// The program has asked for an event, and will poll a little more and then sleep on it.
    pub fn on_arm(&self) {
        self.grace.store(GRACE, Relaxed);
        self.polled.store(false, Relaxed);
        self.wake_from(State::Napping);
    }

    /// Whether the program has been polling, and so is likely to poll again at once.
    #[inline]
    pub fn is_program_polling(&self) -> bool {
        self.state.load(Relaxed) == State::Napping as u8
    }

    /// Ends [`Progress::run`].
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
        self.ring();
    }

    fn wait(&self, state: State, device: Option<BorrowedFd<'_>>) {
        let doorbell = PollFd::new(&self.doorbell, PollFlags::IN);
        let device = device.map(|device| PollFd::from_borrowed_fd(device, PollFlags::IN));
        let mut sources = [doorbell.clone(), device.unwrap_or(doorbell)];
        let tick = Timespec::try_from(TICK).ok().filter(|_| state != State::Asleep);
        if poll(&mut sources, tick.as_ref()).is_ok() && !sources[0].revents().is_empty() {
            self.doorbell.clear();
        }
    }

    fn enter(&self, state: State) -> State {
        self.state.store(state as u8, Relaxed);
        state
    }

    #[inline]
    fn wake_from(&self, state: State) {
        if self.state.load(Relaxed) == state as u8 {
            self.enter(State::Waiting);
            self.ring();
        }
    }

    #[cold]
    fn ring(&self) {
        self.doorbell.notify();
    }
}
