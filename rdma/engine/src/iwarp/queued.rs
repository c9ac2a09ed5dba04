//! The lengths of a TCP socket's queues in the kernel.

use std::os::fd::AsRawFd;

use socket2::Socket;

/// The bytes that have arrived and have not been read: SIOCINQ.
pub(super) fn unread(socket: &Socket) -> u64 {
    rustix::io::ioctl_fionread(socket).unwrap_or(0)
}

/// The bytes written that the peer's kernel has yet to acknowledge: SIOCOUTQ.
#[expect(unsafe_code, reason = "no library has SIOCOUTQ")]
pub(crate) fn unacknowledged(socket: &Socket) -> u64 {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`, and nothing if it fails.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count.try_into().unwrap_or(0)
}
