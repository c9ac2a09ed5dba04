//! A connection's state, and the program's calls on it (RFC 9293 section 3.10).

use enara_base::Timestamp;

use crate::tcp::buffer::Buffer;
use crate::tcp::context::{Context, Pools};
use crate::tcp::header::Path;
use crate::tcp::receiver::Receiver;
use crate::tcp::send::Sender;
use crate::tcp::settings::{MILLISECOND, Micros, NEVER, SECOND};
use crate::tcp::state::{Failure, State};

/// Twice the maximum segment lifetime, as Linux has it.
const TIME_WAIT: Micros = 60 * SECOND;

/// Who holds a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// A listener, during the handshake.
    Listener,
    /// A listener's accept queue.
    Backlog,
    Program,
    /// The program has dropped it, and it lives on to close in order.
    Nobody,
}

bitflags::bitflags! {
    /// What a connection has to do when it is next served, besides sending data.
    #[derive(Clone, Copy)]
    pub struct Owed: u8 {
        const SYN = 1;
        const RESET = 1 << 1;
        /// A segment that the peer must answer, to show its window or that it lives.
        const PROBE = 1 << 2;
        /// Look up the next hop's MAC address.
        const NEXT_HOP = 1 << 3;
        /// Tell the program that it can read or write.
        const NEWS = 1 << 4;
    }
}

pub struct Connection {
    pub state: State,
    pub owner: Owner,
    pub owed: Owed,
    pub path: Path,
    /// Whether `path` has a next hop yet.
    pub is_resolved: bool,
    pub sender: Sender,
    pub receiver: Receiver,
    pub failure: Option<Failure>,
    /// The bytes that were unacknowledged when it failed, until the program has heard of that.
    pub lost: u32,
    /// When the newest readable data arrived.
    pub arrived: Option<Timestamp>,

    pub(super) has_window_scale: bool,
    /// TS.Recent, if timestamps are in use (RFC 7323 section 4.3).
    pub(super) recent_timestamp: Option<u32>,
    pub(super) timestamp_offset: u32,
    /// Whether the peer may send ECN-capable segments. It may even if we no longer do.
    pub(super) heeds_marks: bool,
    /// Whether to set ECE: from a marked segment until the peer's CWR (RFC 3168 section 6.1.3).
    pub(super) echoes_congestion: bool,
    /// Whether a write found too little room, so that room is news.
    pub(super) awaits_room: bool,
    /// Whether data arrived that nobody will read. The connection then ends with a reset.
    pub(super) has_discarded: bool,

    /// When an acceptable segment last came. During the handshake, when our SYN first left.
    pub(super) heard_at: Micros,
    /// The SYNs, keep-alives or window probes that have had no answer.
    pub(super) unanswered: u8,
    /// The timer of the handshake, of an orphan's FIN-WAIT-2, and of TIME-WAIT.
    pub(super) state_at: Micros,
    /// When a segment that fails a check may next be answered.
    pub(super) challenge_at: Micros,
}

/// Our TSval: a millisecond clock.
#[inline(always)]
pub fn timestamp(offset: u32, now: Micros) -> u32 {
    offset.wrapping_add((now / MILLISECOND) as u32)
}

impl Connection {
    /// SEND. `None` means that the program must wait.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8], cx: &mut Context<'_>) -> Option<Result<usize, Failure>> {
        if !matches!(self.state, State::Established | State::CloseWait) {
            let is_shut_down = self.sender.is_shut_down.then_some(Failure::Shutdown);
            return self.report_failure().or(is_shut_down).map(Err);
        }
        let len = self.sender.write(bytes, cx);
        self.awaits_room = len < bytes.len();
        (len > 0 || bytes.is_empty()).then_some(Ok(len))
    }

    /// RECEIVE. What arrived before a failure is still read first.
    #[inline(always)]
    pub fn read(
        &mut self,
        into: &mut [u8],
        window: u32,
        pools: &mut Pools,
    ) -> Option<Result<usize, Failure>> {
        let readable = self.receiver.readable();
        if readable.is_empty() {
            return self.end_of_data().or(into.is_empty().then_some(Ok(0)));
        }
        let len = readable.len().min(into.len());
        into[..len].copy_from_slice(&readable[..len]);
        self.receiver.consume(len, window, pools);
        Some(Ok(len))
    }

    /// As [`Connection::read`], for all that is readable, to the end of `into`.
    pub fn take(
        &mut self,
        into: &mut Buffer,
        window: u32,
        pools: &mut Pools,
    ) -> Option<Result<usize, Failure>> {
        let len = self.receiver.readable().len();
        if len == 0 {
            return self.end_of_data();
        }
        self.receiver.move_to(into, window, pools);
        Some(Ok(len))
    }

    #[inline(always)]
    fn end_of_data(&mut self) -> Option<Result<usize, Failure>> {
        if self.receiver.is_finished() { Some(Ok(0)) } else { self.report_failure().map(Err) }
    }

    /// The failure, if any, for a caller that passes it on to the program.
    #[inline(always)]
    pub fn report_failure(&mut self) -> Option<Failure> {
        self.failure.inspect(|_| self.lost = 0)
    }

    /// CLOSE. The FIN follows the data that is still waiting.
    pub fn shut_down(&mut self, now: Micros) {
        if !self.sender.is_shut_down {
            self.sender.shut_down(now);
            match self.state {
                State::Established => self.state = State::FinWait1,
                State::CloseWait => self.state = State::LastAck,
                _ => {}
            }
        }
    }

    /// The program has dropped the connection.
    pub fn release(&mut self, has_unread: bool, cx: &mut Context<'_>) {
        self.owner = Owner::Nobody;
        self.has_discarded = has_unread;
        if self.state.is_opening() {
            return self.abort(cx);
        }
        self.discard_input(cx);
        if !self.has_discarded {
            self.shut_down(cx.now);
        }
        if self.state == State::FinWait2 {
            self.state_at = cx.now + cx.settings.timeout;
        }
    }

    /// Data that nobody will read is answered with a reset (RFC 2525 section 2.17). Linux sends that
    /// at once, and loses what it had yet to deliver. We deliver it first.
    pub(super) fn discard_input(&mut self, cx: &mut Context<'_>) {
        let unread = self.receiver.readable().len();
        self.receiver.consume(unread, cx.settings.window, cx.pools);
        self.has_discarded |= unread > 0;
        if self.has_discarded && self.sender.buffered() == 0 && self.state != State::TimeWait {
            self.abort(cx);
        }
    }

    /// ABORT.
    pub fn abort(&mut self, cx: &mut Context<'_>) {
        let is_known_to_peer =
            !matches!(self.state, State::Closed | State::SynSent | State::TimeWait);
        self.fail(Failure::Reset, cx);
        if is_known_to_peer {
            self.owed |= Owed::RESET;
        }
    }

    pub(super) fn fail(&mut self, failure: Failure, cx: &mut Context<'_>) {
        if self.state != State::Closed {
            self.failure = Some(failure);
            self.lost = self.sender.buffered() as u32;
            self.close(cx.pools);
        }
    }

    pub fn close(&mut self, pools: &mut Pools) {
        self.state = State::Closed;
        self.state_at = NEVER;
        self.owed = Owed::NEWS;
        self.sender.discard(pools);
    }

    pub(super) fn enter_time_wait(&mut self, now: Micros) {
        self.state = State::TimeWait;
        self.state_at = now + TIME_WAIT;
    }
}
