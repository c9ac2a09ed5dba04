//! Delivers completed sends when the process exits without dropping its endpoint.
//!
//! The kernel resets a closed socket at the peer's next byte, and discards what it has yet to send.
//! Other threads may still be reading, so the exit handler only ends our half and waits.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};
use std::{panic, process, thread};

use socket2::Socket;

use super::queued::{unacknowledged, unread};

/// The longest that a drop or an exit waits for all peers.
pub(super) const MAX_LINGER: Duration = Duration::from_secs(60);
pub(super) const LINGER_POLL: Duration = Duration::from_millis(1);

struct Open {
    socket: Arc<Socket>,
    peer_timeout: Duration,
    /// A forked child must leave its parent's connections alone.
    pid: u32,
}

static OPEN: Mutex<BTreeMap<RawFd, Open>> = Mutex::new(BTreeMap::new());

/// What layers above do first, while the sockets can still send.
static HOOKS: Mutex<Vec<fn()>> = Mutex::new(Vec::new());

pub(crate) fn add_hook(hook: fn()) {
    enara_base::lock(&HOOKS).push(hook);
    install_handler();
}

/// A forked child may have inherited the lock from a thread that it does not have.
fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..100).find_map(|_| mutex.try_lock().inspect_err(|_| thread::sleep(LINGER_POLL)).ok())
}

fn open() -> MutexGuard<'static, BTreeMap<RawFd, Open>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn insert(socket: &Arc<Socket>, peer_timeout: Duration) {
    let entry = Open { socket: socket.clone(), peer_timeout, pid: process::id() };
    open().insert(socket.as_raw_fd(), entry);
}

pub(super) fn remove(socket: &Socket) {
    open().remove(&socket.as_raw_fd());
}

#[expect(unsafe_code, reason = "registers an exit handler")]
pub(crate) fn install_handler() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handler does not unwind, and glibc runs it early if this code is unloaded.
    INSTALLED.call_once(|| _ = unsafe { libc::atexit(linger) });
}

extern "C" fn linger() {
    let hooks = try_lock(&HOOKS).map(|hooks| hooks.clone()).unwrap_or_default();
    hooks.into_iter().for_each(|hook| _ = panic::catch_unwind(hook));
    let start = Instant::now();
    let Some(open) = try_lock(&OPEN) else { return };
    let mut waiting: Vec<_> = (open.values())
        .filter(|open| open.pid == process::id() && unacknowledged(&open.socket) > 0)
        .filter(|open| open.socket.shutdown(std::net::Shutdown::Write).is_ok())
        .map(|open| (open, (0, 0), start))
        .collect();
    while !waiting.is_empty() && start.elapsed() < MAX_LINGER {
        thread::sleep(LINGER_POLL);
        waiting.retain_mut(|(open, queued, changed_at)| {
            let now_queued = (unacknowledged(&open.socket), unread(&open.socket));
            if std::mem::replace(queued, now_queued) != now_queued {
                *changed_at = Instant::now();
            }
            let is_connected = open.socket.peer_addr().is_ok();
            queued.0 > 0 && is_connected && changed_at.elapsed() < open.peer_timeout
        });
    }
}
