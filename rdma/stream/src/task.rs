//! Streams and listeners on tokio.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::task::coop;

use crate::address::{no_host, unusable};
use crate::config::Config;
use crate::listener::Listener;
use crate::socket::Socket;
use crate::stream::Stream;

/// # On tokio
impl Stream {
    /// As [`Stream::connect`]. Dropping the future gives up.
    ///
    /// # Errors
    /// As for [`Stream::connect`].
    pub async fn connect_async(address: impl ToSocketAddrs, config: &Config) -> io::Result<Self> {
        let mut failure = no_host();
        for address in lookup_host(address).await.map_err(unusable)? {
            let attempt = async {
                let socket = Socket::connect(address, config)?;
                let path = poll_fn(|cx| socket.poll_connect(cx.waker())).await?;
                Ok(Self::new(socket, path))
            };
            match attempt.await {
                Err(error) => failure = error,
                connected => return connected,
            }
        }
        Err(failure)
    }
}

/// # On tokio
impl Listener {
    /// As [`Listener::accept`]. Dropping the future loses no client.
    ///
    /// # Errors
    /// As for [`Listener::accept`].
    pub async fn accept_async(&mut self) -> io::Result<Stream> {
        poll_fn(|cx| cooperate(cx, |waker| self.poll_accept(waker))).await
    }
}

/// Spends the task's budget, so that a peer that is always ready cannot starve other tasks.
pub(crate) fn cooperate<T>(cx: &mut Context<'_>, poll: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
    let budget = ready!(coop::poll_proceed(cx));
    let outcome = ready!(poll(cx.waker()));
    budget.made_progress();
    Poll::Ready(outcome)
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let most = into.remaining();
        cooperate(cx, |waker| self.socket.poll_read(waker, most, |bytes| into.put_slice(bytes)))
    }
}

/// `poll_shutdown` does as [`Stream::shutdown`] does.
impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        cooperate(cx, |waker| self.socket.poll_write(waker, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.shut_down();
        self.socket.poll_shutdown(cx.waker())
    }
}
