//! A mutex that a spinning thread cannot keep others out of.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::Result;

/// It has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
pub struct Lock<T> {
    /// Held while waiting for `value`.
    turnstile: Mutex<()>,
    value: Mutex<T>,
}

impl<T> Lock<T> {
    /// After a panic every call fails, as the value may be in any state.
    #[inline]
    pub fn lock(&self) -> Result<MutexGuard<'_, T>> {
        let _turn = self.turnstile.lock();
        self.lock_out_of_turn()
    }

    /// Passes those that wait, one of which may be a call that this thread's signal handler interrupted.
    #[inline]
    pub fn lock_out_of_turn(&self) -> Result<MutexGuard<'_, T>> {
        self.value.lock().map_err(|_| Errno::IO)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let _turn = self.turnstile.try_lock().ok()?;
        self.value.try_lock().ok()
    }

    /// A signal handler may call `exit` or `fork` in the middle of one of our calls, so those cannot
    /// wait without end.
    pub fn lock_until(&self, deadline: Instant) -> Option<MutexGuard<'_, T>> {
        let mut turn = None;
        loop {
            turn = turn.or_else(|| self.turnstile.try_lock().ok());
            match self.value.try_lock() {
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_micros(100));
                }
                locked => return locked.ok(),
            }
        }
    }
}
