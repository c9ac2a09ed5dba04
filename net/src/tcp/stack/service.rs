//! Sends for the connections that something has happened to, and keeps the stack's lists in step
//! with their states.

use std::mem;

use super::table::{Ready, StreamId, Tcp};
use crate::tcp::connection::{Owed, Owner};
use crate::tcp::header::{Link, LinkFull};
use crate::tcp::settings::Micros;
use crate::tcp::state::State;

/// Beyond this many connections in TIME-WAIT, more are closed at once, as in Linux.
const MAX_TIME_WAIT: usize = 1 << 17;

impl Tcp {
    /// Whether [`Tcp::transmit`] has work that no segment or timer will announce.
    #[inline(always)]
    pub fn has_output(&self) -> bool {
        !self.active.is_empty() || !self.unresolved.is_empty()
    }

    /// Sends what segments, timers and the program's calls have made due, until `link` is full.
    #[inline]
    pub fn transmit(&mut self, now: Micros, link: &mut impl Link) {
        while let Some(slot) = self.active.pop_front() {
            self.table.entries[slot as usize].is_active = false;
            if self.serve(slot, now, link).is_err() {
                return;
            }
        }
        if !self.unresolved.is_empty() {
            self.retry_unresolved(now, link);
        }
    }

    /// Takes them in turn, and stops at the first that still has no answer.
    #[cold]
    fn retry_unresolved(&mut self, now: Micros, link: &mut impl Link) {
        while let Some(slot) = self.unresolved.pop_front() {
            self.table.entries[slot as usize].is_unresolved = false;
            if self.serve(slot, now, link).is_err()
                || self.table.entries[slot as usize].is_unresolved
            {
                return;
            }
        }
    }

    pub(super) fn serve(
        &mut self,
        slot: u32,
        now: Micros,
        link: &mut impl Link,
    ) -> Result<(), LinkFull> {
        let Some((connection, mut cx)) = self.table.enter(slot, now) else { return Ok(()) };
        let sent = connection.transmit(link, &mut cx);
        let is_unusual = !connection.is_resolved || connection.state.is_done_sending();
        self.rest(slot, now);
        if sent.is_err() {
            self.activate(slot);
        } else if is_unusual {
            self.park_or_free(slot);
        }
        sent
    }

    /// Sets a connection's timer, and passes on its news.
    #[inline(always)]
    pub(super) fn rest(&mut self, slot: u32, now: Micros) {
        let entry = &mut self.table.entries[slot as usize];
        let Some(connection) = entry.connection.as_deref_mut() else { return };
        // What is overdue waits for room on the link.
        let deadline = connection.deadline(&self.table.settings).max(now + 1);
        self.timers.schedule(slot, &mut entry.scheduled, deadline, now);
        if connection.owed.contains(Owed::NEWS) {
            connection.owed -= Owed::NEWS;
            if connection.owner == Owner::Program {
                self.announce(slot);
            }
        }
    }

    #[cold]
    fn park_or_free(&mut self, slot: u32) {
        let Some((connection, cx)) = self.table.enter(slot, 0) else { return };
        // Only now, so that the peer's FIN has been acknowledged.
        if connection.state == State::TimeWait && self.in_time_wait > MAX_TIME_WAIT {
            connection.close(cx.pools);
            self.touch(slot);
        } else if connection.state == State::SynSent {
            if !mem::replace(&mut self.table.entries[slot as usize].is_unresolved, true) {
                self.unresolved.push_back(slot);
            }
        } else if connection.state == State::Closed
            && matches!(connection.owner, Owner::Nobody | Owner::Listener)
        {
            connection.receiver.discard(cx.pools);
            self.unreported_loss += u64::from(connection.lost);
            self.table.entries[slot as usize].connection = None;
            self.table.free.push(slot);
        }
    }

    /// Must follow anything that may have changed a connection's state, or given it output.
    #[inline(always)]
    pub(super) fn touch(&mut self, slot: u32) {
        let entry = &self.table.entries[slot as usize];
        if entry.connection.as_ref().is_some_and(|it| it.state != entry.tracked) {
            self.track_state(slot);
        }
        self.activate(slot);
    }

    #[inline(always)]
    pub(super) fn activate(&mut self, slot: u32) {
        if !mem::replace(&mut self.table.entries[slot as usize].is_active, true) {
            self.active.push_back(slot);
        }
    }

    #[inline(always)]
    pub(super) fn announce(&mut self, slot: u32) {
        if !mem::replace(&mut self.table.entries[slot as usize].is_ready, true) {
            self.ready.push_back(Ready::Stream(StreamId(slot)));
        }
    }

    #[cold]
    fn track_state(&mut self, slot: u32) {
        let entry = &mut self.table.entries[slot as usize];
        let Some(connection) = entry.connection.as_deref_mut() else { return };
        let (state, tuple, lost) = (connection.state, connection.path.tuple, connection.lost);
        let before = mem::replace(&mut entry.tracked, state);
        self.in_time_wait += usize::from(state == State::TimeWait);
        self.in_time_wait -= usize::from(before == State::TimeWait);
        if state.is_done_sending() && mem::take(&mut entry.is_closing) {
            self.closing -= 1;
        }
        if before == State::Closed {
            self.by_tuple.insert(tuple, slot);
        } else if state == State::Closed {
            self.by_tuple.remove(&tuple);
            self.table.counters.stack.bytes_lost.add(lost as usize);
        }
        if connection.owner == Owner::Listener
            && let Some(listener) = self.listeners.get_mut(&tuple.local_port)
        {
            listener.half_open += usize::from(state == State::SynReceived);
            listener.half_open -= usize::from(before == State::SynReceived);
            if !matches!(state, State::SynReceived | State::Closed) {
                connection.owner = Owner::Backlog;
                listener.accept_queue.push_back(slot);
                if !mem::replace(&mut listener.is_ready, true) {
                    self.ready.push_back(Ready::Listener(tuple.local_port));
                }
                self.table.counters.stack.passive_opens.add(1);
            }
        }
        self.table.counters_of(slot).set_state(state);
    }
}
