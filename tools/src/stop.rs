//! A flag that asks a running command to finish cleanly.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use enara_base::lock;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static SIGNALLED: LazyLock<Stop> = LazyLock::new(Stop::default);
static DEADLINE: Mutex<Option<Instant>> = Mutex::new(None);

/// Starts the command's `--duration`, if it has one.
pub fn end_after(duration: Option<Duration>) {
    let deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
    *lock(&DEADLINE) = deadline;
}

/// Whether a signal has arrived or the duration has passed. Waits must then be short.
pub fn is_ending() -> bool {
    let deadline = *lock(&DEADLINE);
    SIGNALLED.requested() || deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    /// A flag that SIGINT and SIGTERM set from now on.
    ///
    /// A second signal has no further effect: `sudo` and `timeout` deliver signals twice, and
    /// exiting early would leave the device running.
    pub fn on_signals() -> io::Result<Self> {
        let stop = SIGNALLED.clone();
        for signal in [SIGINT, SIGTERM] {
            flag::register(signal, Arc::clone(&stop.0))?;
        }
        Ok(stop)
    }

    /// Sets the flag.
    pub fn request(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Sleeps for `time` or until the flag is set. Returns whether it is set.
    pub fn wait(&self, time: Duration) -> bool {
        let start = Instant::now();
        while !self.requested() && start.elapsed() < time {
            thread::sleep(time.saturating_sub(start.elapsed()).min(Duration::from_millis(20)));
        }
        self.requested()
    }

    /// One relaxed load, so it suits a polling loop.
    #[inline]
    pub fn requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
