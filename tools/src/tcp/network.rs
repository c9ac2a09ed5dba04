//! What the commands need of a TCP, whether it is ours or the kernel's.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use enara::tcp::{StackStats, StreamStats};

use crate::measure::{SPIN, TICK};

/// It is reported once, so use the socket or the listener until it would block.
#[derive(Clone, Copy)]
pub enum News {
    Listener,
    /// For the socket with this [id](Socket::id).
    Socket(usize),
}

pub trait Network {
    fn listen(&mut self, at: SocketAddr, backlog: u16) -> io::Result<()>;

    fn accept(&mut self) -> io::Result<Option<Box<dyn Socket>>>;

    /// Only starts to connect. The first write reports a failure.
    fn connect(&mut self, to: SocketAddr) -> io::Result<Box<dyn Socket>>;

    /// Appends to `news`, after waiting up to `timeout` for some.
    fn poll(&mut self, timeout: Duration, news: &mut Vec<News>) -> io::Result<()>;

    fn stats(&self) -> Option<StackStats>;

    /// Replaces `news`. Unless the caller is busy, it spins and then sleeps for some, and returns
    /// periodically so that the caller can check its deadlines.
    fn next_news(&mut self, is_busy: bool, news: &mut Vec<News>) -> io::Result<()> {
        news.clear();
        let start = Instant::now();
        loop {
            self.poll(Duration::ZERO, news)?;
            if is_busy || !news.is_empty() {
                return Ok(());
            } else if start.elapsed() >= SPIN {
                return self.poll(TICK, news);
            }
        }
    }
}

/// A connection on which no call waits.
pub trait Socket: Read + Write {
    fn id(&self) -> usize;

    fn peer(&self) -> SocketAddr;

    fn shutdown(&mut self) -> io::Result<()>;

    /// Shuts down, and would block until dropping the socket leaves this process nothing to deliver.
    fn close(&mut self) -> io::Result<()>;

    /// Resets the connection, so that nothing waits for the peer.
    fn abort(self: Box<Self>);

    fn stats(&self) -> Option<StreamStats>;
}

/// `None` if the call would have blocked.
pub fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Whether a listener on `ip` serves the address `own`. As on Linux, `::` takes both families.
pub fn listens_at(ip: IpAddr, own: IpAddr) -> bool {
    own == ip || ip.is_unspecified() && (ip.is_ipv6() || own.is_ipv4())
}
