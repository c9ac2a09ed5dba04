//! Sleeping, where signals and `pthread_cancel` can end it.
//!
//! Cancellation unwinds out of a sleep, so what is held across one is in a [`holding`].

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use libc::{POLLIN, nfds_t, pollfd, sigset_t, timespec};

use crate::c::*;
use crate::rsocket::Bell;

/// How long a call polls before it sleeps, as being woken takes two other threads.
const SPIN: Duration = Duration::from_micros(50);

unsafe extern "C-unwind" {
    fn ppoll(fds: *mut pollfd, len: nfds_t, limit: *const timespec, mask: *const sigset_t)
    -> c_int;
}

/// What a thread keeps between calls, so that they do not allocate.
#[derive(Default)]
struct Sleeper {
    bell: Option<Bell>,
    fds: Vec<pollfd>,
}

thread_local! {
    static SLEEPER: Cell<Sleeper> = Cell::default();
}

/// A forked child would take its parent's wake-ups.
pub fn forget_bell() {
    let _ = SLEEPER.try_with(Cell::take);
}

/// Drops `value` after `work`, or leaks it if the thread is cancelled.
pub fn holding<V, T>(value: V, work: impl FnOnce(&V) -> Result<T>) -> Result<T> {
    let value = ManuallyDrop::new(value);
    let outcome = work(&value);
    shielded(|| {
        drop(ManuallyDrop::into_inner(value));
        outcome
    })
}

fn with_sleeper<T>(work: impl FnOnce(&mut Sleeper) -> Result<T>) -> Result<T> {
    let mut sleeper = ManuallyDrop::new(SLEEPER.try_with(Cell::take).unwrap_or_default());
    let outcome = work(&mut sleeper);
    shielded(|| {
        let _ = SLEEPER.try_with(|slot| slot.set(ManuallyDrop::into_inner(sleeper)));
        outcome
    })
}

fn bell(slot: &mut Option<Bell>) -> Result<&Bell> {
    match slot {
        Some(bell) => Ok(bell),
        empty => Ok(empty.insert(Bell::new()?)),
    }
}

/// Repeats `attempt` while it fails with `EAGAIN`, if the call `blocks`. It sleeps in `read`, which
/// `SA_RESTART` restarts.
pub fn until_done<T>(
    blocks: bool,
    mut attempt: impl FnMut(Option<&Bell>) -> Result<T>,
) -> Result<T> {
    let mut start = None;
    loop {
        match shielded(|| attempt(None)) {
            Err(Errno::AGAIN) if blocks => {}
            outcome => return outcome,
        }
        if start.get_or_insert_with(Instant::now).elapsed() >= SPIN {
            break;
        }
    }
    with_sleeper(|sleeper| {
        let (bell, mut count) = (bell(&mut sleeper.bell)?, 0_u64);
        loop {
            match shielded(|| attempt(Some(bell))) {
                Err(Errno::AGAIN) => {}
                outcome => return outcome,
            }
            // SAFETY: `count` has room for the bytes that are asked for.
            if unsafe { read(bell.as_fd().as_raw_fd(), (&raw mut count).cast(), 8) } < 0 {
                return Err(last_errno());
            }
        }
    })
}

/// Repeats `scan` until it finds something or `timeout` has passed. It lists the kernel's
/// descriptors that can end a sleep.
pub fn until_ready(
    timeout: Option<Duration>,
    mut scan: impl FnMut(&mut Vec<pollfd>, Option<&Bell>) -> Result<usize>,
) -> Result<usize> {
    let start = Instant::now();
    with_sleeper(|Sleeper { bell: slot, fds }| {
        let mut sleeps = false;
        loop {
            let bell = if sleeps { Some(bell(slot)?) } else { None };
            fds.clear();
            let count = shielded(|| scan(fds, bell))?;
            let elapsed = start.elapsed();
            let left = timeout.map(|it| it.saturating_sub(elapsed));
            if count > 0 || left == Some(Duration::ZERO) {
                return Ok(count);
            }
            if let Some(bell) = bell {
                fds.push(pollfd { fd: bell.as_fd().as_raw_fd(), events: POLLIN, revents: 0 });
                kernel_poll(fds, left)?;
                if fds.last().is_some_and(|it| it.revents != 0) {
                    bell.clear();
                }
            }
            sleeps = elapsed >= SPIN;
        }
    })
}

/// librspreload replaces `poll`, and leaves `ppoll`.
pub fn kernel_poll(fds: &mut [pollfd], timeout: Option<Duration>) -> Result<usize> {
    let limit = timeout.map(|it| timespec {
        tv_sec: it.as_secs().try_into().unwrap_or(libc::time_t::MAX),
        tv_nsec: it.subsec_nanos().into(),
    });
    let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the array and the limit outlive the call.
    let count = unsafe { ppoll(fds.as_mut_ptr(), fds.len() as nfds_t, limit, ptr::null()) };
    count.try_into().map_err(|_| last_errno())
}
