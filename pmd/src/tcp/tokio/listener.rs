//! Accepting connections in a task.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::task::{Context, Poll};
use std::time::Duration;

use enara_net::tcp::Ready;

use super::Stream;
use super::wakers::{Handle, Interest};
use crate::tcp;

/// A [`tcp::Listener`] for a task.
pub struct Listener {
    inner: tcp::Listener,
    handle: Handle,
}

impl Listener {
    pub(super) fn new(inner: tcp::Listener, stack: &Handle) -> Self {
        Self { handle: stack.for_owner(Ready::Listener(inner.port())), inner }
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.inner.port()
    }

    /// The next connection. Dropping the future loses none.
    ///
    /// # Errors
    /// If the queue is closed, or the stack's task has been dropped.
    pub async fn accept(&mut self) -> io::Result<Stream> {
        poll_fn(|cx| self.poll_accept(cx)).await
    }

    /// As [`Listener::accept`], for a future or a stream of your own.
    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Stream>> {
        self.handle.poll(cx, Interest::Accept(self.port()), || {
            let stream = self.inner.accept(Duration::ZERO)?.ok_or(ErrorKind::WouldBlock)?;
            Ok(Stream::new(stream, &self.handle))
        })
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
