//! Background threads of the library's own.

#![expect(unsafe_code, reason = "sets a thread's signal mask and time slice")]

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};
use std::{io, ptr};

use rustix::thread::{Pid, sched_getaffinity, sched_setaffinity};

/// Starts a thread with every signal blocked, so that the program's signals go to its own threads.
/// It runs on the cores that the system's own processes do.
///
/// # Errors
/// If the system has no room for a thread.
pub fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: `sigfillset` fills `all` before it is read, and `before` is only written.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().name(name.to_owned()).spawn(|| {
        // A pinned program would otherwise share its core. The kernel applies the cpuset's limit.
        let _ =
            sched_getaffinity(Some(Pid::INIT)).and_then(|cores| sched_setaffinity(None, &cores));
        shorten_slice();
        work();
    });
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread
}

/// Since Linux 6.12, a waking thread preempts a spinning one at once only if its slice is shorter.
fn shorten_slice() {
    const SHORTEST_NS: u64 = 100_000;
    let mut attributes = MaybeUninit::<libc::sched_attr>::zeroed();
    let (at, size) = (attributes.as_mut_ptr(), size_of::<libc::sched_attr>());
    // SAFETY: `at` points to `size` bytes, and zeros are a valid `sched_attr`.
    unsafe {
        if libc::syscall(libc::SYS_sched_getattr, 0, at, size, 0) == 0
            && (*at).sched_policy == libc::SCHED_OTHER as u32
        {
            (*at).sched_runtime = SHORTEST_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, at, 0);
        }
    }
}
