//! One device or a joined pair, with their wires and the clock that they share.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use enara_base::lock;
use enara_base::wake::EventFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::bus_state::BusState;
use crate::wire::FarEnd;
use crate::{Device, FrameQueue};

/// Which way a frame crosses the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "Direction")]
pub enum Heading {
    /// From the device.
    Out,
    /// To the device.
    In,
}

pub(crate) type Observer = Box<dyn FnMut(Heading, &[u8]) + Send>;
pub(crate) type InterruptHandler = Box<dyn FnMut(u16) + Send>;

/// A device and its connections.
pub(crate) struct Node {
    pub device: Device,
    pub far_end: FarEnd,
    pub arrivals: FrameQueue,
    pub bus: BusState,
    /// Frames wait for Rx buffers instead of being dropped.
    pub lossless: bool,
    pub observer: Option<Observer>,
    pub interrupt_handler: Option<InterruptHandler>,
}

impl Node {
    fn send(&mut self) {
        self.device.sent().drain(|frame| {
            if let Some(observe) = &mut self.observer {
                observe(Heading::Out, frame);
            }
            self.far_end.carry(frame, &mut self.arrivals);
        });
    }

    fn receive(&mut self) {
        self.arrivals.take_while(|frame| {
            if self.lossless && !self.device.try_receive(frame) {
                return false;
            } else if !self.lossless {
                self.device.receive(frame);
            }
            if let Some(observe) = &mut self.observer {
                observe(Heading::In, frame);
            }
            true
        });
    }

    fn interrupt(&mut self) {
        while let Some(vector) = self.device.take_interrupt() {
            if let Some(handle) = &mut self.interrupt_handler {
                handle(vector);
            }
        }
    }

    /// Moves what this end of a pair sent to the other.
    fn cross(&mut self, other: &mut Self) {
        if let FarEnd::Kept(frames) = &mut self.far_end {
            frames.drain(|frame| _ = other.arrivals.push(frame));
        }
    }
}

pub(crate) enum Clock {
    Real(Instant),
    Virtual(Duration),
}

/// The devices and their clock. A pair shares one lock, so its ends cannot deadlock or disagree on
/// the time.
pub(crate) struct Simulation {
    pub nodes: Vec<Node>,
    pub clock: Clock,
    /// When the timer thread will next wake.
    next_wake: Duration,
    ended: bool,
}

impl Simulation {
    pub fn now(&self) -> Duration {
        match self.clock {
            Clock::Real(start) => start.elapsed(),
            Clock::Virtual(now) => now,
        }
    }

    /// Runs `work` at the current time, and then delivers the resulting frames and interrupts.
    fn run<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        let now = self.now();
        self.nodes.iter_mut().for_each(|node| node.device.advance(now));
        let result = work(self);
        self.carry(false);
        result
    }

    /// A device with mapped doorbells receives only in a step.
    pub fn carry(&mut self, stepping: bool) {
        self.nodes.iter_mut().for_each(Node::send);
        if let [a, b] = &mut self.nodes[..] {
            a.cross(b);
            b.cross(a);
        }
        for node in &mut self.nodes {
            if stepping || !node.bus.mapped_doorbells {
                node.receive();
            }
            node.interrupt();
        }
    }

    pub fn collect(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.far_end.collect(&mut node.arrivals));
    }

    /// Advances virtual time, stopping at each device deadline.
    pub fn pass(&mut self, duration: Duration) {
        let end = self.now().saturating_add(duration);
        loop {
            let stop = self.deadline().clamp(self.now(), end);
            self.clock = Clock::Virtual(stop);
            self.run(Self::collect);
            if stop == end {
                return;
            }
        }
    }

    fn deadline(&self) -> Duration {
        self.nodes.iter().filter_map(|node| node.device.deadline()).min().unwrap_or(Duration::MAX)
    }
}

/// A [`Simulation`] behind its lock, and in real time the timer thread that wakes its devices.
pub(crate) struct SharedSimulation {
    simulation: Arc<Mutex<Simulation>>,
    timer_thread: Option<(JoinHandle<()>, Arc<EventFd>)>,
}

impl SharedSimulation {
    pub fn new(nodes: Vec<Node>, clock: Clock) -> io::Result<Self> {
        let real = matches!(clock, Clock::Real(_));
        let simulation = Simulation { nodes, clock, next_wake: Duration::ZERO, ended: false };
        let simulation = Arc::new(Mutex::new(simulation));
        let timer_thread = real.then(|| {
            let wake_fd = Arc::new(EventFd::new()?);
            let (simulation, thread_wake_fd) = (simulation.clone(), wake_fd.clone());
            let thread = thread::Builder::new().name("enara-model".into());
            io::Result::Ok((
                thread.spawn(move || run_timer(&simulation, &thread_wake_fd))?,
                wake_fd,
            ))
        });
        Ok(Self { timer_thread: timer_thread.transpose()?, simulation })
    }

    pub fn is_real_time(&self) -> bool {
        self.timer_thread.is_some()
    }

    pub fn lock(&self) -> MutexGuard<'_, Simulation> {
        lock(&self.simulation)
    }

    /// As [`Simulation::run`], and wakes the timer thread if there is now an earlier deadline.
    pub fn run<R>(&self, work: impl FnOnce(&mut Simulation) -> R) -> R {
        let mut simulation = self.lock();
        let result = simulation.run(work);
        if let Some((_, wake_fd)) = &self.timer_thread
            && simulation.deadline() < simulation.next_wake
        {
            simulation.next_wake = Duration::ZERO;
            wake_fd.notify();
        }
        result
    }
}

impl Drop for SharedSimulation {
    fn drop(&mut self) {
        if let Some((thread, wake_fd)) = self.timer_thread.take() {
            self.lock().ended = true;
            wake_fd.notify();
            // Join the thread, so that the TAP interface is free for the next model.
            _ = thread.join();
        }
    }
}

fn run_timer(simulation: &Mutex<Simulation>, wake_fd: &EventFd) {
    loop {
        let mut simulation = lock(simulation);
        if simulation.ended {
            return;
        }
        simulation.run(Simulation::collect);
        simulation.next_wake = simulation.deadline();
        let timeout =
            Timespec::try_from(simulation.next_wake.saturating_sub(simulation.now())).ok();
        let tap = simulation.nodes.iter().find_map(|node| node.far_end.file());
        drop(simulation);
        sleep(wake_fd, tap.as_deref(), timeout);
    }
}

/// Waking early is harmless, so errors are ignored.
fn sleep(wake_fd: &EventFd, tap: Option<&File>, timeout: Option<Timespec>) {
    let woken = PollFd::new(wake_fd, PollFlags::IN);
    _ = match tap {
        Some(tap) => poll(&mut [woken, PollFd::new(tap, PollFlags::IN)], timeout.as_ref()),
        None => poll(&mut [woken], timeout.as_ref()),
    };
    wake_fd.clear();
}
