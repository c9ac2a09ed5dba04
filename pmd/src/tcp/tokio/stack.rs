//! A stack that a task polls.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use enara_net::tcp::StackStats;

use super::driver::Driver;
use super::wakers::{Handle, Interest, Wakers};
use super::{Listener, Stream};
use crate::tcp;

/// A [`tcp::Stack`] that a local task polls. Clones are handles on the same one.
#[derive(Clone)]
pub struct Stack {
    inner: tcp::Stack,
    handle: Handle,
}

impl Stack {
    /// Hands `stack` to a new local task. Do not poll it, or wait on it, through another handle.
    ///
    /// The task sleeps if the port has [interrupts](crate::Config::interrupts). Otherwise it yields
    /// between polls, and keeps its core busy. It ends once the stack, its listeners and its streams
    /// have been dropped, and the connections have closed.
    ///
    /// # Errors
    /// If descriptors run out.
    ///
    /// # Panics
    /// Outside a `LocalSet` or a `LocalRuntime`, or if the task would sleep and the runtime has no
    /// I/O.
    pub fn spawn(stack: tcp::Stack) -> io::Result<Self> {
        let wakers = Rc::new(Wakers::default());
        tokio::task::spawn_local(Driver::new(stack.clone(), wakers.clone())?.run());
        Ok(Self { inner: stack, handle: Handle::new(wakers) })
    }

    /// Opens a connection. It waits for the stack's [timeout](tcp::Config::timeout), and dropping the
    /// future gives up sooner.
    ///
    /// # Errors
    /// As for [`tcp::Stack::connect`].
    pub async fn connect(&self, to: SocketAddr) -> io::Result<Stream> {
        let stream = Stream::new(self.inner.start_connect(to)?, &self.handle);
        self.handle.wake_driver();
        let interest = Interest::Write(stream.get_ref().id());
        self.until(interest, || stream.get_ref().is_connected()).await?;
        Ok(stream)
    }

    /// Accepts connections to `port`, of which `backlog` may be waiting.
    ///
    /// # Errors
    /// As for [`tcp::Stack::listen`].
    pub fn listen(&self, port: u16, backlog: usize) -> io::Result<Listener> {
        Ok(Listener::new(self.inner.listen(port, backlog)?, &self.handle))
    }

    /// Waits until the peers of all dropped streams have what was written to them. Await it before
    /// the runtime ends, or dropping the stack waits for them and blocks the thread.
    ///
    /// # Errors
    /// As for [`tcp::Stack::linger`].
    pub async fn linger(&self) -> io::Result<()> {
        self.until(Interest::Progress, || self.inner.linger(Duration::ZERO)).await
    }

    /// The stack's counters.
    pub fn stats(&self) -> StackStats {
        self.inner.stats()
    }

    async fn until(
        &self,
        interest: Interest,
        is_done: impl Fn() -> io::Result<bool>,
    ) -> io::Result<()> {
        let attempt = || if is_done()? { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) };
        poll_fn(|cx| self.handle.poll(cx, interest, attempt)).await
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
