//! The process's one adapter, which is open while any context is.

#![expect(unsafe_code, reason = "hooks into fork and exit")]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, MutexGuard, Once, TryLockError};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use enara_rdma_engine::{Engine, Served};
use rustix::io::Errno;

use crate::Result;
use crate::adapter::{Adapter, Handle};

/// How long `exit` and `fork` wait for another thread's call to end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const FORK_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a child waits for its parent's device or ports. A daemon's parent exits only after the fork.
const HANDOVER: Duration = Duration::from_secs(2);

/// Whether this process was forked from one that had the device open.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

type Guard<'a> = MutexGuard<'a, Option<Adapter>>;

thread_local! {
    /// The adapter's lock, while this thread forks. The child never releases it.
    static FORKING: Cell<Option<ManuallyDrop<Guard<'static>>>> = const { Cell::new(None) };
}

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
    adapter.progress.on_call();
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
            let adapter =
                Adapter::open(if IS_FORKED.load(Acquire) { HANDOVER } else { Duration::ZERO })?;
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
            libc::pthread_atfork(
                Some(before_fork),
                Some(after_fork_in_parent),
                Some(after_fork_in_child),
            );
            libc::atexit(disconnect_at_exit);
        });
        let fresh = Box::into_raw(Box::default());
        let _ = CURRENT.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire);
        Self::get()
    }

    /// After a panic every call fails, as the adapter may be in any state.
    #[inline]
    fn lock(&self) -> Result<Guard<'_>> {
        let _turn = self.turnstile.lock();
        self.adapter.lock().map_err(|_| Errno::IO)
    }

    /// A signal handler may call `exit` or `fork` in the middle of one of our calls, so those cannot
    /// wait for the lock without end.
    fn lock_within(&self, timeout: Duration) -> Option<Guard<'_>> {
        let (start, mut turn) = (Instant::now(), None);
        while start.elapsed() < timeout {
            turn = turn.or_else(|| self.turnstile.try_lock().ok());
            match self.adapter.try_lock() {
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(100)),
                locked => return locked.ok(),
            }
        }
        None
    }

    /// The thread takes no signals: they are meant to interrupt the program's own.
    fn start_progress(&'static self, adapter: &Adapter) -> std::io::Result<()> {
        let (progress, device) =
            (adapter.progress.clone(), adapter.engine.as_fd().try_clone_to_owned()?);
        enara_rdma_engine::spawn_without_signals("enara-verbs", move || {
            progress
                .run(device.as_fd(), || self.lock().ok().filter(|guard| guard.is_some()).map(Open));
        })
        .map(drop)
    }
}

/// The lock of an adapter that is open.
struct Open(Guard<'static>);

impl Open {
    fn adapter(&mut self) -> &mut Adapter {
        self.0.as_mut().expect("the adapter is open")
    }
}

impl Served for Open {
    fn engine(&mut self) -> &mut Engine {
        &mut self.adapter().engine
    }

    fn drive(&mut self) -> bool {
        self.adapter().drive();
        !self.adapter().is_lost
    }
}

/// Holds the adapter's lock, so that the child finds its sockets.
extern "C" fn before_fork() {
    // SAFETY: a runtime is never freed.
    let runtime = unsafe { CURRENT.load(Acquire).as_ref() };
    let guard = runtime.and_then(|runtime| runtime.lock_within(FORK_TIMEOUT));
    FORKING.set(guard.map(ManuallyDrop::new));
}

extern "C" fn after_fork_in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

/// The child must not answer its parent's peers, nor disconnect them, nor keep its parent's
/// addresses and connections open. What it inherited is unknown to any adapter that it opens itself.
extern "C" fn after_fork_in_child() {
    CURRENT.store(ptr::null_mut(), Release);
    if let Some(guard) = FORKING.take()
        && let Some(adapter) = guard.as_ref()
    {
        IS_FORKED.store(true, Release);
        // SAFETY: the adapter stays locked and unreachable, so nothing uses or closes them again.
        adapter.engine.sockets(|socket| unsafe { rustix::io::close(socket.as_raw_fd()) });
    }
}

/// The kernel would disconnect the peers of a program that exits. A port is closed too, so that its
/// device stops before its memory goes.
extern "C" fn disconnect_at_exit() {
    if let Some(mut adapter) = Runtime::get().lock_within(EXIT_TIMEOUT) {
        let _ = catch_unwind(AssertUnwindSafe(|| {
            adapter.iter_mut().for_each(Adapter::hang_up);
            adapter.take_if(|adapter| adapter.device.settings.is_port);
        }));
    }
}
