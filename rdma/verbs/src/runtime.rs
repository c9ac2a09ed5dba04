//! The process's one adapter, which is open while any context is.

#![expect(unsafe_code, reason = "hooks into fork and exit, and masks signals")]

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use rustix::io::Errno;

use crate::Result;
use crate::adapter::{Adapter, Handle};
use crate::pulse::Pulse;

/// How long the progress thread stays on the wire after it had to serve a peer's read, write or
/// atomic. A program that waits for those spins on memory, however often it polls in between.
const VIGIL: Duration = Duration::from_millis(20);

/// How long `exit` waits for another thread's call to end.
const EXIT_PATIENCE: Duration = Duration::from_millis(200);

/// Null, or leaked. A forked child starts again from null.
static CURRENT: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());

#[derive(Default)]
struct Runtime {
    /// Held while waiting for the adapter, so that a thread that spins cannot keep others out.
    turnstile: Mutex<()>,
    adapter: Mutex<Option<Adapter>>,
}

/// Runs `call` on the adapter, if it is open.
#[inline]
pub fn with<T>(call: impl FnOnce(&mut Adapter) -> Result<T>) -> Result<T> {
    let mut guard = Runtime::get().lock()?;
    let adapter = guard.as_mut().ok_or(Errno::NODEV)?;
    adapter.pulse.on_call();
    call(adapter)
}

/// As [`with`], but waits while `call` says that an event of the object is yet to be acknowledged.
pub fn once_acknowledged<T>(mut call: impl FnMut(&mut Adapter) -> Result<T>) -> Result<T> {
    loop {
        match with(&mut call) {
            Err(Errno::INPROGRESS) => thread::sleep(Duration::from_millis(1)),
            outcome => return outcome,
        }
    }
}

/// As [`with`], but opens the adapter if need be.
pub fn open<T>(call: impl FnOnce(&mut Adapter) -> Result<T>) -> Result<T> {
    let runtime = Runtime::get();
    let mut guard = runtime.lock()?;
    let adapter = match &mut *guard {
        Some(adapter) => adapter,
        empty => {
            let adapter = Adapter::open()?;
            runtime.start_progress(&adapter).map_err(|_| Errno::AGAIN)?;
            empty.insert(adapter)
        }
    };
    call(adapter)
}

/// Closes a context, and with the last one gives the device up for another process to use.
pub fn close(context: Handle) -> Result<()> {
    Runtime::get().lock()?.take_if(|adapter| adapter.close_context(context));
    Ok(())
}

impl Runtime {
    #[inline]
    fn get() -> &'static Self {
        // SAFETY: a runtime is never freed.
        unsafe { CURRENT.load(Acquire).as_ref() }.unwrap_or_else(Self::create)
    }

    #[cold]
    fn create() -> &'static Self {
        static HOOKS: Once = Once::new();
        // SAFETY: a preloaded library is never unloaded, so the hooks stay callable.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(forget_parent));
            libc::atexit(say_goodbye);
        });
        let fresh = Box::into_raw(Box::default());
        let _ = CURRENT.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire);
        Self::get()
    }

    /// After a panic every call fails, as the adapter may be in any state.
    #[inline]
    fn lock(&self) -> Result<MutexGuard<'_, Option<Adapter>>> {
        let _turn = self.turnstile.lock();
        self.adapter.lock().map_err(|_| Errno::IO)
    }

    /// The thread takes no signals: they are meant to interrupt the program's own.
    fn start_progress(&'static self, adapter: &Adapter) -> std::io::Result<()> {
        let (pulse, wire) = (adapter.pulse.clone(), adapter.as_fd().try_clone_to_owned()?);
        let spawn = || {
            let builder = thread::Builder::new().name("enara-verbs".into());
            builder.spawn(move || self.make_progress(&pulse, &wire)).map(drop)
        };
        // SAFETY: the sets are plain data, and this thread's mask is put back.
        unsafe {
            let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            let spawned = spawn();
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
            spawned
        }
    }

    fn make_progress(&self, pulse: &Arc<Pulse>, wire: &OwnedFd) {
        let mut vigil_ends = Instant::now();
        while !pulse.is_stopped() {
            if pulse.take_polled() && Instant::now() >= vigil_ends {
                pulse.nap();
                continue;
            }
            let Ok(mut guard) = self.lock() else { return };
            let Some(adapter) = guard.as_mut().filter(|_| !pulse.is_stopped()) else { return };
            let visits = adapter.visits();
            adapter.drive();
            if adapter.visits() != visits {
                vigil_ends = Instant::now() + VIGIL;
            }
            if adapter.is_lost() {
                return;
            } else if adapter.arm() {
                let stance = pulse.settle();
                drop(guard);
                pulse.wait(stance, Some(wire.as_fd()));
            }
        }
    }
}

/// The child must not answer its parent's peers, nor tell them goodbye. What it inherited is
/// unknown to any adapter that it opens itself.
extern "C" fn forget_parent() {
    CURRENT.store(ptr::null_mut(), Release);
}

/// The kernel would disconnect the peers of a program that exits. A signal handler may have called
/// `exit` in the middle of one of our calls, so this cannot wait for the lock without end.
extern "C" fn say_goodbye() {
    let (runtime, start) = (Runtime::get(), Instant::now());
    let mut turn = None;
    while start.elapsed() < EXIT_PATIENCE {
        turn = turn.or_else(|| runtime.turnstile.try_lock().ok());
        if let Ok(mut adapter) = runtime.adapter.try_lock() {
            let _ = catch_unwind(AssertUnwindSafe(|| adapter.as_mut().map(Adapter::hang_up)));
            return;
        }
        thread::sleep(Duration::from_micros(100));
    }
}
