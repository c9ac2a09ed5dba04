//! One connection.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use enara_net::tcp::{Buffer, Failure, FourTuple, State, StreamId, StreamStats};

use super::engine::Engine;
use super::error;
use crate::Timestamp;

/// A TCP connection, used as `std::net::TcpStream` is. Dropping it closes it, after what was written.
///
/// A write reaches the device before it returns, as far as the windows allow. [`BufRead`] reads in
/// place, from the buffer that segments were put together in.
pub struct Stream {
    engine: Rc<RefCell<Engine>>,
    id: StreamId,
    tuple: FourTuple,
    /// What has been lent to the program, and is not yet consumed. It is boxed, as only streams that
    /// are read in place need it.
    taken: Option<Box<Buffer>>,
    read_timeout: Timeout,
    write_timeout: Timeout,
}

/// Nanoseconds, in half the room of a `Duration`. The most stands for no limit.
#[derive(Clone, Copy)]
struct Timeout(u64);

impl Timeout {
    fn new(time: Duration) -> Self {
        Self(time.as_nanos().try_into().unwrap_or(u64::MAX))
    }

    #[inline(always)]
    fn get(self) -> Duration {
        match self.0 {
            0 => Duration::ZERO,
            u64::MAX => Duration::MAX,
            nanos => Duration::from_nanos(nanos),
        }
    }
}

impl Stream {
    pub(super) fn new(engine: Rc<RefCell<Engine>>, id: StreamId, tuple: FourTuple) -> Self {
        let [read_timeout, write_timeout] = [Timeout::new(Duration::MAX); 2];
        Self { engine, id, tuple, taken: None, read_timeout, write_timeout }
    }

    /// The name that [`Ready::Stream`](super::Ready::Stream) has for it.
    #[inline]
    pub fn id(&self) -> StreamId {
        self.id
    }

    /// Our end.
    pub fn local_addr(&self) -> SocketAddr {
        self.tuple.local()
    }

    /// The other end.
    pub fn peer_addr(&self) -> SocketAddr {
        self.tuple.remote()
    }

    /// How long a read or a write waits before it fails with [`ErrorKind::WouldBlock`]. The default
    /// is for ever. With zero it never waits, and the program [polls](super::Stack::poll).
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.read_timeout = Timeout::new(timeout);
        self.write_timeout = Timeout::new(timeout);
    }

    /// As [`Stream::set_timeout`], for reads alone.
    pub fn set_read_timeout(&mut self, timeout: Duration) {
        self.read_timeout = Timeout::new(timeout);
    }

    /// As [`Stream::set_timeout`], for writes alone.
    pub fn set_write_timeout(&mut self, timeout: Duration) {
        self.write_timeout = Timeout::new(timeout);
    }

    /// Whether the handshake that [`Stack::start_connect`](super::Stack::start_connect) began has
    /// ended. It does not wait.
    ///
    /// # Errors
    /// If the peer refused, or did not answer.
    pub fn is_connected(&self) -> io::Result<bool> {
        let outcome = self.engine.borrow_mut().tcp.connected(self.id);
        outcome.map_or(Ok(false), |outcome| self.explain(outcome).map(|()| true))
    }

    /// As [`BufRead::fill_buf`], but it waits for `len` bytes, so that a whole message can be read in
    /// place. They stay until they are [consumed](BufRead::consume). Fewer mean the end of the stream.
    ///
    /// # Errors
    /// As for a read. No data is lost.
    pub fn fill_at_least(&mut self, len: usize) -> io::Result<&[u8]> {
        while self.taken().len() < len {
            let into: &mut Buffer = self.taken.get_or_insert_default();
            let mut engine = self.engine.borrow_mut();
            let taken = engine.until(self.read_timeout.get(), |it| it.tcp.take(self.id, into))?;
            engine.transmit()?;
            if self.finish(taken)? == 0 {
                break;
            }
        }
        Ok(self.taken())
    }

    /// When the newest data so far arrived, if the port has [timestamps](crate::Config::timestamps).
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.engine.borrow().tcp.arrived(self.id)
    }

    /// The connection's state.
    pub fn state(&self) -> State {
        self.engine.borrow().tcp.state(self.id)
    }

    /// The connection's counters.
    pub fn stats(&self) -> StreamStats {
        self.engine.borrow().tcp.stats(self.id)
    }

    /// The bytes that were written and that the peer has yet to acknowledge.
    pub fn unacknowledged(&self) -> usize {
        self.engine.borrow().tcp.unacknowledged(self.id)
    }

    /// Says that nothing follows what has been written. Reading goes on.
    ///
    /// # Errors
    /// If the connection has failed, or the queue is closed.
    pub fn shutdown(&mut self) -> io::Result<()> {
        let mut engine = self.engine.borrow_mut();
        let now = engine.now();
        let outcome = engine.tcp.shut_down(self.id, now);
        engine.transmit().and_then(|()| self.explain(outcome))
    }

    /// Shuts down, and waits as a write does until the peer has acknowledged all that was written.
    ///
    /// # Errors
    /// If the connection failed first, or the queue is closed. After [`ErrorKind::WouldBlock`], call
    /// it again.
    pub fn close(&mut self) -> io::Result<()> {
        let _ = self.shutdown(); // A failure matters only if it lost data.
        let delivered = self
            .engine
            .borrow_mut()
            .until(self.write_timeout.get(), |it| it.tcp.delivered(self.id))?;
        self.finish(delivered)
    }

    /// Resets the connection, and discards what has not been delivered.
    pub fn abort(self) {
        let mut engine = self.engine.borrow_mut();
        let now = engine.now();
        engine.tcp.abort(self.id, now);
    }

    pub(super) fn await_connection(&self, timeout: Duration) -> io::Result<()> {
        let mut engine = self.engine.borrow_mut();
        let outcome = engine.until(timeout, |it| it.tcp.connected(self.id))?;
        let silence =
            if engine.tcp.has_next_hop(self.id) { Failure::TimedOut } else { Failure::NoNextHop };
        self.explain(outcome.unwrap_or(Err(silence)))
    }

    #[inline(always)]
    fn taken(&self) -> &[u8] {
        self.taken.as_deref().map_or(&[], Buffer::as_slice)
    }

    #[inline(always)]
    fn finish<T>(&self, outcome: Option<Result<T, Failure>>) -> io::Result<T> {
        self.explain(outcome.ok_or(ErrorKind::WouldBlock)?)
    }

    #[inline(always)]
    fn explain<T>(&self, outcome: Result<T, Failure>) -> io::Result<T> {
        outcome.map_err(|failure| error::of(failure, self.peer_addr()))
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.taken().is_empty() {
            let len = self.taken().read(buffer)?;
            self.consume(len);
            return Ok(len);
        }
        let mut engine = self.engine.borrow_mut();
        let read = engine.until(self.read_timeout.get(), |it| it.tcp.read(self.id, buffer))?;
        let _ = engine.transmit(); // The data must not be lost, and the next poll meets the error again.
        self.finish(read)
    }
}

impl BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.fill_at_least(1)
    }

    fn consume(&mut self, len: usize) {
        if let Some(taken) = &mut self.taken {
            self.engine.borrow_mut().tcp.consume(taken, len);
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut engine = self.engine.borrow_mut();
        let written = engine.until(self.write_timeout.get(), |it| {
            let now = it.now();
            it.tcp.write(self.id, bytes, now, &mut it.link)
        })?;
        engine.flush()?;
        // A program that only writes would otherwise never see the acknowledgements.
        if !self.write_timeout.get().is_zero() && engine.tcp.has_unsent(self.id) {
            engine.poll()?;
        }
        self.finish(written)
    }

    /// Nothing is ever held back, so there is nothing to do. To know that the peer has the data, use
    /// [`Stream::close`] or [`Stream::unacknowledged`].
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let has_unread = !self.taken().is_empty();
        self.consume(usize::MAX);
        let mut engine = self.engine.borrow_mut();
        let now = engine.now();
        engine.tcp.release(self.id, has_unread, now);
        let _ = engine.transmit();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("local", &self.local_addr())
            .field("peer", &self.peer_addr())
            .finish()
    }
}
