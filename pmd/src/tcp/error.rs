//! TCP's failures as I/O errors that name their cause.

use std::io::{Error, ErrorKind};
use std::net::SocketAddr;

use enara_net::tcp::Failure;

#[cold]
pub(super) fn of(failure: Failure, peer: SocketAddr) -> Error {
    let (kind, message) = match failure {
        Failure::Refused => (
            ErrorKind::ConnectionRefused,
            format!("{peer} did not accept the connection: check that it listens there"),
        ),
        Failure::NoNextHop => (
            ErrorKind::HostUnreachable,
            format!(
                "{}, or the gateway to it, did not answer ARP or neighbour discovery: check the \
                 addresses, and that queue 0 is being polled",
                peer.ip()
            ),
        ),
        Failure::Unreachable => (
            ErrorKind::HostUnreachable,
            format!(
                "a router reports that {peer} cannot be reached: check the routes and firewalls"
            ),
        ),
        Failure::Reset => {
            (ErrorKind::ConnectionReset, format!("the connection to {peer} was reset"))
        }
        Failure::TimedOut => (
            ErrorKind::TimedOut,
            format!("{peer} did not answer in time: check that it is up, and the security groups"),
        ),
        Failure::Shutdown => (
            ErrorKind::BrokenPipe,
            format!("cannot write to {peer} after shutting the stream down"),
        ),
    };
    Error::new(kind, message)
}

pub(super) fn undelivered(bytes: u64) -> Error {
    let message = format!(
        "{bytes} bytes written to TCP streams were not acknowledged before their peers reset or \
         stopped answering: use Stream::close to learn which"
    );
    Error::new(ErrorKind::ConnectionAborted, message)
}
