//! One connection, behind tokio's traits.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, BufRead, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use enara_net::tcp::Ready;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::wakers::{Handle, Interest};
use crate::tcp;

/// A [`tcp::Stream`] for a task. Dropping it closes it, after what was written.
///
/// One task may read while another writes, through `tokio::io::split`. Shutting it down sends a FIN
/// and does not wait; [`Stream::close`] does.
pub struct Stream {
    inner: tcp::Stream,
    handle: Handle,
}

impl Stream {
    pub(super) fn new(mut inner: tcp::Stream, stack: &Handle) -> Self {
        inner.set_timeout(Duration::ZERO);
        Self { handle: stack.for_owner(Ready::Stream(inner.id())), inner }
    }

    /// The connection, for its addresses, state, counters and timestamp.
    pub fn get_ref(&self) -> &tcp::Stream {
        &self.inner
    }

    /// Shuts down, and waits until the peer has acknowledged all that was written.
    ///
    /// # Errors
    /// If the connection failed first, the queue is closed, or the stack's task has been dropped.
    pub async fn close(&mut self) -> io::Result<()> {
        let _ = self.inner.shutdown(); // A failure matters only if it lost data.
        self.handle.wake_driver();
        poll_fn(|cx| self.handle.poll(cx, Interest::Progress, || self.inner.close())).await
    }

    /// Resets the connection, and discards what has not been delivered.
    pub fn abort(self) {
        self.inner.abort();
    }
}

impl AsyncBufRead for Stream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { inner, handle } = self.get_mut();
        handle.poll(cx, Interest::Read(inner.id()), move || BufRead::fill_buf(inner))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        self.inner.consume(len);
    }
}

impl AsyncRead for Stream {
    /// Copies from the stream's buffer, so that `buffer` need not be initialised.
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if buffer.remaining() > 0 {
            let bytes = ready!(self.as_mut().poll_fill_buf(cx))?;
            let len = bytes.len().min(buffer.remaining());
            buffer.put_slice(&bytes[..len]);
            self.inner.consume(len);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { inner, handle } = self.get_mut();
        handle.poll(cx, Interest::Write(inner.id()), || inner.write(bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.inner.flush())
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { inner, handle } = self.get_mut();
        handle.poll(cx, Interest::Write(inner.id()), || inner.shutdown())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
