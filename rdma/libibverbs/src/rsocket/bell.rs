//! Waking the threads that wait for a socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

use crate::Result;

/// An eventfd that one thread sleeps on. It may ring for something that is no longer awaited.
#[derive(Clone)]
pub struct Bell(Arc<OwnedFd>);

impl Bell {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC).map(|fd| Self(Arc::new(fd)))
    }

    /// It blocks unless the bell has rung.
    pub fn clear(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Each bell is rung once and forgotten, so a thread that is cancelled has nothing to undo.
#[derive(Default)]
pub struct Waiters(Vec<Bell>);

impl Waiters {
    pub fn add(&mut self, bell: Option<&Bell>) {
        if let Some(bell) = bell
            && !self.0.iter().any(|it| Arc::ptr_eq(&it.0, &bell.0))
        {
            self.0.push(bell.clone());
        }
    }

    pub fn wake(&mut self) {
        for bell in self.0.drain(..) {
            let _ = rustix::io::write(bell, &1_u64.to_ne_bytes());
        }
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
