//! The listener, and its blocking calls.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Mutex;
use std::task::{Poll, Waker};
use std::{fmt, io};

use enara_base::lock;
use enara_rdma::{Error, Transport};

use crate::address::try_each;
use crate::blocking::block_on;
use crate::config::Config;
use crate::driver::Handle;
use crate::socket::Socket;
use crate::stream::Stream;

/// Takes clients at one address, over RDMA and over TCP alike.
///
/// Clients connect and can write before they are accepted. Dropping the listener closes those that
/// have not been, and leaves the other streams alone.
pub struct Listener {
    handle: Handle,
    address: SocketAddr,
    transport: Transport,
    fallback: Option<Error>,
    /// The backlog keeps one waker, so threads take turns.
    accepting: Mutex<()>,
}

impl Listener {
    /// Listens on the first of the addresses that it can. Port 0 takes any that is free.
    ///
    /// # Errors
    /// If the address cannot be read, is not this machine's or is taken, a setting is wrong, or
    /// RDMA is required and the device cannot be opened.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> io::Result<Self> {
        let handle = config.open()?;
        let address = try_each(address, |at| handle.with(|table| table.listen(at, config.limits)))?;
        let (transport, fallback) = handle.with(|table| {
            (table.endpoint().capabilities().transport, table.endpoint().fallback().cloned())
        });
        if let Some(reason) = &fallback {
            tracing::warn!(%address, %reason, "a listener takes only TCP, and not RDMA");
        }
        Ok(Self { handle, address, transport, fallback, accepting: Mutex::new(()) })
    }

    /// Waits for the next client.
    ///
    /// # Errors
    /// Only if the device is gone.
    pub fn accept(&self) -> io::Result<Stream> {
        let _turn = lock(&self.accepting);
        block_on(None, |waker| self.poll_accept(waker))
    }

    /// The address that it listens on, with its port.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The transport that it prefers. Each stream has [its own](Stream::transport).
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Why it has only TCP, although RDMA was preferred.
    pub fn fallback(&self) -> Option<&Error> {
        self.fallback.as_ref()
    }

    pub(crate) fn poll_accept(&self, waker: &Waker) -> Poll<io::Result<Stream>> {
        let client = self.handle.with(|table| table.poll_accept(self.address, waker));
        client.map_ok(|(qp, path)| Stream::new(Socket { handle: self.handle.clone(), qp }, path))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.handle.with(|table| table.stop_listening(self.address));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}
