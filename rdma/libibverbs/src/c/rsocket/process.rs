//! The process's rsockets: their table, `fork` and `exit`.

use std::sync::Once;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::wait;
use crate::c::*;
use crate::rsocket::Descriptors;

/// Null, or leaked. A forked child starts again from null.
static CURRENT: AtomicPtr<Descriptors> = AtomicPtr::new(ptr::null_mut());

pub fn descriptors() -> &'static Descriptors {
    // SAFETY: a table is never freed.
    unsafe { CURRENT.load(Acquire).as_ref() }.unwrap_or_else(create)
}

#[cold]
fn create() -> &'static Descriptors {
    static HOOK: Once = Once::new();
    // SAFETY: the library is never unloaded, so the hook stays callable.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) });
    let fresh = Box::into_raw(Box::default());
    let _ = CURRENT.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire);
    descriptors()
}

/// Hooks run in reverse order. So call this once the device is open, and it precedes the disconnections.
pub fn flush_at_exit() {
    extern "C" fn flush() {
        let _ = shielded(|| {
            descriptors().flush_at_exit();
            Ok(())
        });
    }
    static HOOK: Once = Once::new();
    // SAFETY: the library is never unloaded, so the hook stays callable.
    HOOK.call_once(|| _ = unsafe { libc::atexit(flush) });
}

extern "C" fn after_fork_in_child() {
    CURRENT.store(ptr::null_mut(), Release);
    wait::forget_bell();
}
