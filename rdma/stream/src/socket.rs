//! The program's hold on a connection, with calls that never wait.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::task::{Poll, Waker};

use enara_rdma::Qp;

use crate::config::Config;
use crate::connection::{Connection, Interest};
use crate::driver::Handle;

/// Dropping it leaves the connection to the device's thread, which closes it.
pub(crate) struct Socket {
    pub handle: Handle,
    pub qp: Qp,
}

impl Socket {
    pub fn connect(to: SocketAddr, config: &Config) -> io::Result<Self> {
        let handle = config.open()?;
        let qp = handle.with(|table| table.connect(to, config.limits))?;
        Ok(Self { handle, qp })
    }

    pub fn poll_connect(&self, waker: &Waker) -> Poll<io::Result<enara_rdma::Connection>> {
        self.poll(Interest::Write, waker, Connection::connect_outcome)
    }

    /// As [`Connection::read`].
    pub fn poll_read(
        &self,
        waker: &Waker,
        most: usize,
        take: impl FnMut(&[u8]),
    ) -> Poll<io::Result<()>> {
        if most == 0 {
            return Poll::Ready(Ok(()));
        }
        self.poll(Interest::Read, waker, |connection| connection.read(most, take))
    }

    pub fn poll_write(&self, waker: &Waker, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        if slices.iter().all(|slice| slice.is_empty()) {
            return Poll::Ready(Ok(0));
        }
        self.poll(Interest::Write, waker, |connection| connection.write(slices))
    }

    pub fn shut_down(&self) {
        self.handle.with(|table| table.update(self.qp, Connection::shut_down));
    }

    pub fn poll_shutdown(&self, waker: &Waker) -> Poll<io::Result<()>> {
        self.poll(Interest::Shutdown, waker, Connection::shutdown_outcome)
    }

    fn poll<T>(
        &self,
        interest: Interest,
        waker: &Waker,
        call: impl FnOnce(&mut Connection) -> T,
    ) -> Poll<T> {
        self.handle.with(|table| table.poll(self.qp, interest, waker, call))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.handle.with(|table| table.update(self.qp, Connection::release));
    }
}
