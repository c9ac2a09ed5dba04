//! The thread-safe front of the controller, and the thread that runs its watchdog.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use enara_base::driver::opaque_predictor;
use enara_base::rss::Predictor;
use enara_base::{
    ClockReading, Error, ErrorKind, Event, Info, RegisteredMemory, ResetCause, Rule, RuleId,
    Settings, Stats, lock,
};
use enara_hal::Bus;

use crate::Queue;
use crate::control::{Controller, SharedStatus};

/// How soon the device's events are seen. A queue that finds a fault wakes the thread at once.
const TICK: Duration = Duration::from_millis(25);

/// The tick while it stands in for interrupts.
const FAST_TICK: Duration = Duration::from_millis(1);

/// An open ENA. `enara::Port` documents the calls. Dropping it stops the device.
pub struct Nic {
    shared: Arc<Shared>,
    status: SharedStatus,
    watchdog: Option<JoinHandle<()>>,
}

struct Shared {
    controller: Mutex<Controller>,
    stop: AtomicBool,
}

#[expect(missing_docs, reason = "documented once, on the public type")]
impl Nic {
    /// Without `watchdog_thread` the caller must call [`Nic::tick`].
    pub fn open(
        bus: Arc<dyn Bus>,
        settings: Settings,
        watchdog_thread: bool,
    ) -> Result<Self, Error> {
        let status = SharedStatus::default();
        let controller = Mutex::new(Controller::open(bus, settings, status.clone())?);
        let shared = Arc::new(Shared { controller, stop: AtomicBool::new(false) });
        let watchdog = watchdog_thread.then(|| watch(shared.clone())).transpose()?;
        Ok(Self { shared, status, watchdog })
    }

    pub fn alloc_memory(&self, len: usize) -> Result<RegisteredMemory, Error> {
        lock(&self.shared.controller).alloc_memory(len)
    }

    pub fn take_queue(&self, index: usize) -> Result<Queue, Error> {
        self.status.lock().take_queue(index)
    }

    /// Takes back a queue that the program has dropped, so that it can be taken again.
    pub fn return_queue(&self, queue: Queue) {
        self.status.lock().return_queue(queue);
    }

    pub fn info(&self) -> Info {
        self.status.lock().info.clone()
    }

    pub fn predictor(&self) -> Predictor {
        self.status.lock().predictor.clone().unwrap_or_else(|| opaque_predictor(1))
    }

    pub fn next_event(&self) -> Option<Event> {
        self.status.lock().events.pop_front()
    }

    pub fn stats(&self) -> Stats {
        // A reset can take seconds, and meanwhile the last reading will do.
        if let Ok(mut controller) = self.shared.controller.try_lock() {
            controller.refresh_stats();
        }
        self.status.lock().stats()
    }

    pub fn reconfigure(&self, settings: Settings) -> Result<(), Error> {
        lock(&self.shared.controller).reconfigure(settings)
    }

    pub fn add_rule(&self, rule: Rule) -> Result<RuleId, Error> {
        lock(&self.shared.controller).add_rule(rule)
    }

    pub fn remove_rule(&self, id: RuleId) -> Result<(), Error> {
        lock(&self.shared.controller).remove_rule(id)
    }

    pub fn read_clock(&self) -> Result<ClockReading, Error> {
        lock(&self.shared.controller).read_clock()
    }

    pub fn reset(&self) -> Result<(), Error> {
        lock(&self.shared.controller).reset_now(ResetCause::Requested)
    }

    pub fn tick(&self) {
        lock(&self.shared.controller).tick();
    }

    pub fn close(&self) -> Result<(), Error> {
        lock(&self.shared.controller)
            .close(Error::new(ErrorKind::Closed, "the port was closed: open it again"))
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // Joined, so that the device is stopped on this thread and before the process can exit.
        self.shared.stop.store(true, Ordering::Release);
        if let Some(watchdog) = self.watchdog.take() {
            watchdog.thread().unpark();
            let _ = watchdog.join();
        }
    }
}

fn watch(shared: Arc<Shared>) -> std::io::Result<JoinHandle<()>> {
    thread::Builder::new().name("enara-watchdog".into()).spawn(move || {
        lock(&shared.controller).set_watchdog_thread(thread::current());
        while !shared.stop.load(Ordering::Acquire) {
            let mut controller = lock(&shared.controller);
            controller.tick();
            let pause = if controller.wakes_queues() { FAST_TICK } else { TICK };
            drop(controller);
            thread::park_timeout(pause);
        }
    })
}
