//! A flag that asks a running command to finish cleanly.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    /// A flag that SIGINT and SIGTERM raise from now on.
    ///
    /// A repeated signal does no more than the first: `sudo` and `timeout` deliver theirs twice,
    /// and dying early would leave the device running.
    pub fn on_signals() -> io::Result<Self> {
        let stop = Self::default();
        for signal in [SIGINT, SIGTERM] {
            flag::register(signal, Arc::clone(&stop.0))?;
        }
        Ok(stop)
    }

    /// Raises the flag.
    pub fn request(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Sleeps for `time`, or until the flag is raised, and says whether it is.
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
