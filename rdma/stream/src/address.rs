//! Errors for addresses that cannot be used.

use std::fmt::Display;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

pub(crate) fn unusable(cause: impl Display) -> io::Error {
    let message = format!("cannot use the address ({cause}): give one such as 192.0.2.2:7471");
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

pub(crate) fn no_host() -> io::Error {
    unusable("it names no host")
}

/// The first success of `attempt` on the addresses that `name` resolves to, or the last error.
pub(crate) fn try_each<T>(
    name: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut outcome = Err(no_host());
    for address in name.to_socket_addrs().map_err(unusable)? {
        outcome = outcome.or_else(|_| attempt(address));
    }
    outcome
}
