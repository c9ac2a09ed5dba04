//! The process's one adapter, which is open while any context is.

#![expect(unsafe_code, reason = "hooks into fork and exit")]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{MutexGuard, Once};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use enara_rdma_engine::{Engine, Served};
use rustix::io::Errno;

use crate::Result;
use crate::adapter::{Adapter, Handle, MAX_SHARDS, Shard, Shards, Slot};
use crate::lock::Lock;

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
    adapter: Lock<Option<Adapter>>,
    slots: [Slot; MAX_SHARDS],
}

/// Runs `call` on the adapter, if it is open.
pub fn with<T>(call: impl FnOnce(&mut Adapter) -> Result<T>) -> Result<T> {
    let mut guard = Runtime::get().adapter.lock()?;
    let adapter = guard.as_mut().ok_or(Errno::NODEV)?;
    let outcome = call(adapter);
    adapter.end_call();
    outcome
}

/// Runs `call` on a shard. It takes the adapter's lock only for connection events and timers, or to
/// wait for a call that has taken the shard.
#[inline]
pub fn with_shard<T>(index: usize, call: impl FnOnce(&mut Shard) -> Result<T>) -> Result<T> {
    let mut slot = Runtime::get().slots[index].lock()?;
    let Some(shard) = slot.as_deref_mut().filter(|shard| !shard.needs_adapter()) else {
        drop(slot);
        return with(|adapter| {
            adapter.serve(index);
            let outcome = call(adapter.shards.get(index));
            adapter.serve(index);
            outcome
        });
    };
    shard.progress.on_call();
    let outcome = call(shard);
    if shard.needs_adapter() {
        drop(slot);
        serve(index);
    }
    outcome
}

/// As [`with_shard`], unless another thread has the shard.
pub fn try_with_shard<T>(index: usize, call: impl FnOnce(&mut Shard) -> T) -> Option<T> {
    let mut slot = Runtime::get().slots[index].try_lock()?;
    let shard = slot.as_deref_mut()?;
    shard.progress.on_call();
    let outcome = call(shard);
    if shard.needs_adapter() {
        drop(slot);
        serve(index);
    }
    Some(outcome)
}

#[cold]
fn serve(index: usize) {
    let _ = with(|adapter| {
        adapter.serve(index);
        Ok(())
    });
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
    let mut guard = runtime.adapter.lock()?;
    let adapter = match &mut *guard {
        Some(adapter) => adapter,
        empty => {
            let timeout = if IS_FORKED.load(Acquire) { HANDOVER } else { Duration::ZERO };
            empty.insert(Adapter::open(Shards::new(&runtime.slots, start_progress), timeout)?)
        }
    };
    let outcome = call(adapter);
    adapter.end_call();
    outcome
}

/// Closes a context, and with the last one gives the device up for another process to use.
pub fn close(context: Handle) -> Result<()> {
    let mut guard = Runtime::get().adapter.lock()?;
    guard.take_if(|adapter| adapter.close_context(context));
    guard.iter_mut().for_each(Adapter::end_call);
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

    /// Locks the adapter with all its shards, unless that takes longer than `timeout`.
    fn lock_all(&self, timeout: Duration) -> Option<Guard<'_>> {
        let deadline = Instant::now() + timeout;
        let mut guard = self.adapter.lock_until(deadline)?;
        if let Some(adapter) = guard.as_mut()
            && !adapter.shards.take_all_until(deadline)
        {
            adapter.shards.put_back();
            return None;
        }
        Some(guard)
    }

    /// Locks a slot once its shard is in it, unless that is closed.
    fn wait_for(&self, index: usize) -> Option<MutexGuard<'_, Option<Box<Shard>>>> {
        loop {
            let slot = self.slots[index].lock().ok()?;
            if slot.is_some() {
                return Some(slot);
            }
            drop(slot);
            self.adapter.lock().ok()?.as_ref().filter(|adapter| index < adapter.shards.len())?;
        }
    }
}

/// The thread takes no signals: they are meant to interrupt the program's own.
fn start_progress(index: usize, shard: &Shard) -> std::io::Result<()> {
    let (progress, device) = (shard.progress.clone(), shard.engine.as_fd().try_clone_to_owned()?);
    let lock = move || Some(Locked { index, slot: Some(Runtime::get().wait_for(index)?) });
    let run = move || progress.run(device.as_fd(), lock);
    enara_rdma_engine::spawn_without_signals("enara-verbs", run).map(drop)
}

/// A shard that its progress thread has locked.
struct Locked {
    index: usize,
    slot: Option<MutexGuard<'static, Option<Box<Shard>>>>,
}

impl Locked {
    fn shard(&mut self) -> &mut Shard {
        self.slot.as_mut().and_then(|slot| slot.as_deref_mut()).expect("the shard is open")
    }
}

impl Served for Locked {
    fn engine(&mut self) -> &mut Engine {
        &mut self.shard().engine
    }

    fn drive(&mut self) -> bool {
        self.shard().drive();
        if self.shard().needs_adapter() {
            self.slot = None;
            serve(self.index);
            self.slot = Runtime::get().wait_for(self.index);
        }
        self.slot.is_some() && !self.shard().is_lost
    }
}

/// Holds the adapter and its shards, so that the child finds their sockets.
extern "C" fn before_fork() {
    // SAFETY: a runtime is never freed.
    let runtime = unsafe { CURRENT.load(Acquire).as_ref() };
    let guard = runtime.and_then(|runtime| runtime.lock_all(FORK_TIMEOUT));
    FORKING.set(guard.map(ManuallyDrop::new));
}

extern "C" fn after_fork_in_parent() {
    if let Some(mut guard) = FORKING.take().map(ManuallyDrop::into_inner)
        && let Some(adapter) = guard.as_mut()
    {
        adapter.shards.put_back();
    }
}

/// The child must not answer its parent's peers, nor disconnect them, nor keep its parent's
/// addresses and connections open. What it inherited is unknown to any adapter that it opens itself.
extern "C" fn after_fork_in_child() {
    CURRENT.store(ptr::null_mut(), Release);
    if let Some(mut guard) = FORKING.take()
        && let Some(adapter) = guard.as_mut()
    {
        IS_FORKED.store(true, Release);
        for (_, shard) in adapter.shards.taken() {
            // SAFETY: the adapter stays locked and unreachable, so nothing uses or closes them again.
            shard.engine.sockets(|socket| unsafe { rustix::io::close(socket.as_raw_fd()) });
        }
    }
}

/// The kernel would disconnect the peers of a program that exits. A port is closed too, so that its
/// device stops before its memory goes.
extern "C" fn disconnect_at_exit() {
    if let Some(mut adapter) = Runtime::get().lock_all(EXIT_TIMEOUT) {
        let _ = catch_unwind(AssertUnwindSafe(|| {
            adapter.iter_mut().for_each(Adapter::hang_up);
            adapter.take_if(|adapter| adapter.device.settings.is_port);
            adapter.iter_mut().for_each(Adapter::end_call);
        }));
    }
}
