//! The program's calls. One that returns `None` has to wait. Any may leave output for
//! [`Tcp::transmit`].

use std::mem;

use enara_base::Timestamp;

use super::table::{Ready, StreamId, Tcp};
use crate::tcp::buffer::Buffer;
use crate::tcp::connection::{Connection, Owner};
use crate::tcp::context::Context;
use crate::tcp::counters::StreamStats;
use crate::tcp::header::{Link, Path};
use crate::tcp::segment::FourTuple;
use crate::tcp::settings::Micros;
use crate::tcp::state::{Failure, State};

#[expect(missing_docs, reason = "documented once, on the public types")]
impl Tcp {
    /// Whether [`Tcp::connect`] can use these addresses and ports.
    pub fn is_free(&self, tuple: &FourTuple) -> bool {
        let existing = self.by_tuple.get(tuple).and_then(|&slot| self.table.get(slot));
        existing.is_none_or(Connection::is_reusable)
    }

    pub fn connect(&mut self, tuple: FourTuple, now: Micros) -> Option<StreamId> {
        if !self.is_free(&tuple) {
            return None;
        }
        let initial_seq = self.by_tuple.get(&tuple).copied().and_then(|slot| {
            self.change(StreamId(slot), now, |old, cx| {
                old.close(cx.pools);
                old.next_initial_seq()
            })
        });
        let identity =
            self.identity(Path { next_hop: [0; 6], own: self.mac, tuple }, initial_seq, now);
        let slot = self.table.insert(now, |cx| Connection::connect(identity, cx));
        self.touch(slot);
        self.table.counters.stack.active_opens.add(1);
        Some(StreamId(slot))
    }

    /// Whether the handshake succeeded.
    pub fn connected(&mut self, id: StreamId) -> Option<Result<(), Failure>> {
        let (connection, _) = self.table.enter(id.0, 0)?;
        // A peer may accept, send and reset before we look. Its data is still to be read.
        let has_opened =
            connection.receiver.next > 0 && connection.failure != Some(Failure::Refused);
        match connection.failure {
            Some(failure) if !has_opened || failure == Failure::TimedOut => Some(Err(failure)),
            _ => (!connection.state.is_opening()).then_some(Ok(())),
        }
    }

    /// Sends at once, as far as the windows allow.
    #[inline]
    pub fn write(
        &mut self,
        id: StreamId,
        bytes: &[u8],
        now: Micros,
        link: &mut impl Link,
    ) -> Option<Result<usize, Failure>> {
        let (connection, mut cx) = self.table.enter(id.0, now)?;
        let written = connection.write(bytes, &mut cx)?;
        let _ = self.serve(id.0, now, link);
        Some(written)
    }

    #[inline]
    pub fn read(&mut self, id: StreamId, into: &mut [u8]) -> Option<Result<usize, Failure>> {
        self.reading(id, |connection, cx| connection.read(into, cx.settings.window, cx.pools))
    }

    /// Moves all that can be read to the end of `into`, which is usually no copy.
    pub fn take(&mut self, id: StreamId, into: &mut Buffer) -> Option<Result<usize, Failure>> {
        self.reading(id, |connection, cx| connection.take(into, cx.settings.window, cx.pools))
    }

    /// Removes up to `len` bytes from the front of a buffer that [`Tcp::take`] filled.
    pub fn consume(&mut self, buffer: &mut Buffer, len: usize) {
        buffer.consume(len, &mut self.table.pools.blocks);
    }

    #[inline(always)]
    fn reading<T>(
        &mut self,
        id: StreamId,
        read: impl FnOnce(&mut Connection, Context<'_>) -> Option<T>,
    ) -> Option<T> {
        let (connection, cx) = self.table.enter(id.0, 0)?;
        let outcome = read(connection, cx)?;
        if connection.receiver.ack_at == 0 {
            self.activate(id.0); // The window has opened.
        }
        Some(outcome)
    }

    pub fn shut_down(&mut self, id: StreamId, now: Micros) -> Result<(), Failure> {
        let failure = self.change(id, now, |connection, _| {
            connection.shut_down(now);
            connection.report_failure()
        });
        failure.flatten().map_or(Ok(()), Err)
    }

    /// Whether the peer acknowledged all that was written.
    pub fn delivered(&mut self, id: StreamId) -> Option<Result<(), Failure>> {
        let (connection, _) = self.table.enter(id.0, 0)?;
        if connection.sender.has_lost_data() {
            return connection.report_failure().map(Err);
        }
        (connection.sender.buffered() == 0).then_some(Ok(()))
    }

    pub fn abort(&mut self, id: StreamId, now: Micros) {
        self.change(id, now, |connection, cx| connection.abort(cx));
        self.change(id, now, |connection, _| connection.report_failure());
    }

    /// Gives up the id. The connection closes in its own time. `has_unread` says whether the program
    /// leaves data that it had [taken](Tcp::take).
    pub fn release(&mut self, id: StreamId, has_unread: bool, now: Micros) {
        self.change(id, now, |connection, cx| connection.release(has_unread, cx));
        if !self.state(id).is_done_sending() {
            self.table.entries[id.index()].is_closing = true;
            self.closing += 1;
        }
    }

    fn change<T>(
        &mut self,
        id: StreamId,
        now: Micros,
        change: impl FnOnce(&mut Connection, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let (connection, mut cx) = self.table.enter(id.0, now)?;
        let outcome = change(connection, &mut cx);
        self.touch(id.0);
        Some(outcome)
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<Ready> {
        loop {
            let ready = self.ready.pop_front()?;
            let is_held = match ready {
                Ready::Stream(id) => {
                    self.table.entries[id.index()].is_ready = false;
                    self.table.get(id.0).is_some_and(|it| it.owner == Owner::Program)
                }
                Ready::Listener(port) => {
                    self.listeners.get_mut(&port).is_some_and(|it| mem::take(&mut it.is_ready))
                }
            };
            if is_held {
                return Some(ready);
            }
        }
    }

    /// Whether every released connection has delivered its data and its FIN, or has failed.
    pub fn is_settled(&self) -> bool {
        self.closing == 0 && self.active.is_empty()
    }

    /// The bytes that all connections have yet to deliver. It visits each.
    pub fn undelivered(&self) -> usize {
        let connections = self.table.entries.iter().filter_map(|entry| entry.connection.as_ref());
        connections.map(|connection| connection.sender.buffered()).sum()
    }

    /// The bytes lost since the last call, on connections whose failure the program never saw.
    pub fn take_unreported_loss(&mut self) -> u64 {
        mem::take(&mut self.unreported_loss)
    }

    pub fn state(&self, id: StreamId) -> State {
        self.table.get(id.0).map_or(State::Closed, |connection| connection.state)
    }

    pub fn tuple(&self, id: StreamId) -> Option<FourTuple> {
        self.table.get(id.0).map(|connection| connection.path.tuple)
    }

    pub fn has_next_hop(&self, id: StreamId) -> bool {
        self.table.get(id.0).is_some_and(|connection| connection.is_resolved)
    }

    /// Whether written data waits for a window.
    #[inline]
    pub fn has_unsent(&self, id: StreamId) -> bool {
        self.table.get(id.0).is_some_and(|connection| connection.sender.has_unsent())
    }

    pub fn unacknowledged(&self, id: StreamId) -> usize {
        self.table.get(id.0).map_or(0, |connection| connection.sender.buffered())
    }

    pub fn arrived(&self, id: StreamId) -> Option<Timestamp> {
        self.table.get(id.0)?.arrived
    }

    pub fn stats(&self, id: StreamId) -> StreamStats {
        self.table.counters_of(id.0).stream.read()
    }
}
