//! The thread that polls an endpoint, and the lock under which the program shares it.
//!
//! A call that finds the thread asleep sends for itself. Otherwise it leaves that to the thread's
//! next burst. The thread ends, and closes the device, after the last handle and the last stream.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;
use std::{fmt, io, mem, thread};

use enara_base::lock;
use enara_base::wake::EventFd;
use enara_rdma::Endpoint;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::table::Table;

pub(crate) struct Driver {
    /// Held while waiting for the state, so that a busy thread cannot keep the others out.
    turnstile: Mutex<()>,
    /// `None` once the device is closed.
    state: Mutex<Option<State>>,
    doorbell: EventFd,
}

struct State {
    table: Table,
    handles: usize,
    is_asleep: bool,
}

impl State {
    fn is_unused(&self) -> bool {
        self.handles == 0 && self.table.is_empty()
    }
}

impl Driver {
    /// Another handle, unless the device is closed or lost.
    pub fn join(self: &Arc<Self>) -> Option<Handle> {
        let joined =
            self.with_state(|state| state.table.lost.is_none().then(|| state.handles += 1));
        joined.flatten().map(|()| Handle(self.clone()))
    }

    /// Runs `call`, unless the device is closed.
    pub fn with<T>(&self, call: impl FnOnce(&mut Table) -> T) -> Option<T> {
        self.with_state(|state| call(&mut state.table))
    }

    fn with_state<T>(&self, call: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut guard = self.lock();
        let state = guard.as_mut()?;
        let deadline = state.table.next_deadline;
        let outcome = call(state);
        // Sending sets the endpoint's timers, so it must be armed again.
        let must_wake = state.is_asleep
            && ((state.table.flush() && !state.table.arm())
                || state.table.next_deadline != deadline
                || state.is_unused());
        state.is_asleep &= !must_wake;
        let wakers = mem::take(&mut state.table.wakers);
        drop(guard);
        if must_wake {
            self.doorbell.notify();
        }
        wakers.wake();
        Some(outcome)
    }

    fn lock(&self) -> MutexGuard<'_, Option<State>> {
        let _turn = self.turnstile.lock();
        lock(&self.state)
    }

    fn run(&self, device: &OwnedFd) {
        let mut events = Vec::new();
        loop {
            let mut guard = self.lock();
            // The device closes under the lock, so that whoever opens it next finds it free.
            drop(guard.take_if(|state| state.is_unused()));
            let Some(state) = guard.as_mut() else { return };
            let is_lost = state.table.lost.is_some();
            let is_idle = is_lost || (!state.table.turn(&mut events) && state.table.arm());
            let sleeps = is_idle && !state.is_unused();
            state.is_asleep = sleeps;
            let (deadline, wakers) =
                (state.table.next_deadline, mem::take(&mut state.table.wakers));
            drop(guard);
            wakers.wake();
            if sleeps {
                self.sleep((!is_lost).then_some(device), deadline);
            }
        }
    }

    fn sleep(&self, device: Option<&OwnedFd>, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let doorbell = self.doorbell.as_fd();
        let mut sources = [doorbell, device.map_or(doorbell, AsFd::as_fd)]
            .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        let _ = poll(&mut sources, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
        if !sources[0].revents().is_empty() {
            self.doorbell.clear();
        }
    }
}

/// Keeps a device open.
pub(crate) struct Handle(Arc<Driver>);

impl Handle {
    pub fn spawn(mut endpoint: Endpoint) -> io::Result<Self> {
        endpoint.arm()?; // A port with no interrupts could never sleep.
        let device = endpoint.as_fd().try_clone_to_owned()?;
        let state = State { table: Table::new(endpoint), handles: 1, is_asleep: false };
        let (turnstile, state) = (Mutex::new(()), Mutex::new(Some(state)));
        let driver = Arc::new(Driver { turnstile, state, doorbell: EventFd::new()? });
        let handle = Self(driver.clone());
        thread::Builder::new().name("enara-stream".into()).spawn(move || driver.run(&device))?;
        Ok(handle)
    }

    pub fn driver(&self) -> &Arc<Driver> {
        &self.0
    }

    pub fn with<T>(&self, call: impl FnOnce(&mut Table) -> T) -> T {
        self.0.with(call).expect("a handle keeps the device open")
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.0.with_state(|state| state.handles += 1);
        Self(self.0.clone())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.with_state(|state| state.handles -= 1);
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}
