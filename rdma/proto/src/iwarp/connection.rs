//! One end of an RDMAP stream (RFC 5040): a requester and a responder that share it.

use super::requester::Requester;
use super::responder::Responder;
use super::rnr_queue::RnrQueue;
use super::{
    Cause, Deframer, Header, Message, MpaParams, Outgoing, Response, Role, Rtr, Segment,
    emit_terminate,
};
use crate::Failure;
use crate::transport::{Operation, Target, Work};
use crate::wire::{Extra, Remote};

/// How much is read past a send that has no receive, in search of our own responses.
const MAX_HELD: usize = 8 << 20;

/// The error that has ended a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The peer sent a request that cannot be parsed or executed.
    Request(Cause),
    /// The peer sent a response that fits no request.
    Response(Cause),
    /// The peer sent a Terminate.
    Terminated(Cause),
    /// A request that was posted before MPA's negotiation is not allowed by its result.
    Unsupported,
    /// The memory of a request is no longer registered.
    LocalProtection,
}

impl Fault {
    /// The error that the program sees.
    pub fn failure(self) -> Failure {
        match self {
            Self::Request(cause) | Self::Terminated(cause) => cause.failure(),
            Self::Response(_) => Failure::BadResponse,
            Self::Unsupported => Failure::Incompatible,
            Self::LocalProtection => Failure::LocalProtection,
        }
    }
}

/// The bytes at the end of a segment that are never placed directly, so that they land last.
const LAST_BYTES: usize = 8;

/// Where the next bytes of the stream belong.
pub enum Placement<'a, T> {
    /// In this memory, whose STag is yet to be checked again.
    Write(Remote),
    /// At this offset of the current receive.
    Receive(usize),
    /// At this offset of a read's memory.
    Read(&'a mut T, usize),
}

/// RDMAP over one stream. Each request carries a token, which comes back when it is finished.
///
/// A send or write is finished once it is in the stream, since nothing acknowledges it.
pub struct Connection<T> {
    deframer: Deframer,
    inner: Inner<T>,
}

/// The state apart from the deframer, whose segments borrow from it.
struct Inner<T> {
    requester: Requester<T>,
    responder: Responder,
    /// A send that has no receive, and the requests behind it.
    held: RnrQueue,
    params: Option<MpaParams>,
    max_payload: usize,
    heard: bool,
    recent_payload: usize,
    /// An RTR or keep-alive message that is due.
    signal: Option<Rtr>,
    /// Whether a request goes next, when there is a response to send too.
    requesters_turn: bool,
    /// Whether a token's memory may still be used.
    is_registered: fn(&T) -> bool,
    /// Whether the stream is closed for sending, so that pending responses are not waited for.
    is_send_closed: bool,
    fault: Option<Fault>,
    /// The segment at fault, and the length of its payload.
    offender: Option<(Header, usize)>,
}

impl<T> Connection<T> {
    /// It takes up to `depth` requests, which wait until it is [started](Self::start).
    pub fn new(depth: usize) -> Self {
        let inner = Inner {
            requester: Requester::new(depth),
            responder: Responder::default(),
            held: RnrQueue::default(),
            params: None,
            max_payload: 0,
            heard: false,
            recent_payload: 0,
            signal: None,
            requesters_turn: false,
            is_registered: |_| true,
            is_send_closed: false,
            fault: None,
            offender: None,
        };
        Self { deframer: Deframer::new(false), inner }
    }

    /// Checks a request's token before each segment is cut from its memory or placed there. One that
    /// fails the check ends the connection, once the requests before it are done.
    pub fn check_memory_with(&mut self, is_registered: fn(&T) -> bool) {
        self.inner.is_registered = is_registered;
    }

    /// Starts after the MPA exchange, with segments of up to `max_payload` bytes.
    pub fn start(&mut self, params: MpaParams, max_payload: usize) {
        let (inner, is_client) = (&mut self.inner, params.role == Role::Client);
        self.deframer = Deframer::new(params.crc);
        inner.responder = Responder::new(!is_client && params.ready == Some(Rtr::Send));
        inner.signal = params.ready.filter(|_| is_client);
        inner.params = Some(params);
        inner.max_payload = max_payload;
        inner.heard = is_client;
    }

    /// The negotiated parameters.
    #[inline]
    pub fn params(&self) -> Option<&MpaParams> {
        self.inner.params.as_ref()
    }

    /// Whether the peer can serve `work`, as far as is known.
    #[inline]
    pub fn supports(&self, work: &Work) -> bool {
        self.params().is_none_or(|params| is_within(params, work))
    }

    /// How many more WQEs the send queue takes.
    #[inline]
    pub fn room(&self) -> usize {
        self.inner.requester.room()
    }

    /// Queues a request.
    #[inline]
    pub fn post(&mut self, work: Work, token: T) {
        self.inner.requester.post(work, token);
    }

    /// The token of a request that is not finished.
    #[inline]
    pub fn token(&self, number: u64) -> Option<&T> {
        self.inner.requester.get(number).map(|(_, token)| token)
    }

    /// Takes the next bytes of the stream, and returns how many segments they ended. `fill` gets
    /// the contents of responses.
    #[inline]
    pub fn handle_bytes(
        &mut self,
        bytes: &[u8],
        target: &mut impl Target,
        mut fill: impl FnMut(&mut T, Response<'_>),
    ) -> u64 {
        let (inner, mut segments) = (&mut self.inner, 0);
        if inner.fault.is_none() {
            let fed = self.deframer.feed(bytes, |segment| {
                segments += u64::from(segment.more == 0);
                inner.handle_segment(&segment, target, &mut fill);
            });
            inner.fault = inner.fault.or(fed.err().map(Fault::Request));
        }
        segments
    }

    /// Direct data placement: if the stream stands in a payload whose start has passed its checks,
    /// where the caller may put the next bytes itself, and how many.
    #[inline]
    pub fn placement(&mut self) -> Option<(Placement<'_, T>, usize)> {
        let (header, left) = self.deframer.rest()?;
        let is_clear = self.inner.fault.is_none() && self.inner.held.is_empty();
        let len = left.checked_sub(LAST_BYTES).filter(|_| is_clear)?;
        let placement = match header.message {
            Message::Write { key, address } => {
                Placement::Write(Remote { address, key, len: left as u32 })
            }
            Message::Send { offset, .. } => Placement::Receive(offset as usize),
            Message::ReadResponse { .. } => {
                let (token, offset) = self.inner.requester.read_sink()?;
                Placement::Read(token, offset)
            }
            _ => return None,
        };
        Some((placement, len))
    }

    /// The caller has put `len` bytes where [`Connection::placement`] said.
    pub fn handle_placed(&mut self, len: usize) {
        match self.deframer.rest().map(|(header, _)| header.message) {
            Some(Message::Send { .. }) => self.inner.responder.on_placed(len),
            Some(Message::ReadResponse { .. }) => self.inner.requester.on_placed(len),
            _ => {}
        }
        self.deframer.skip(len);
    }

    /// The longest of the recent payloads. It soon fades once short ones follow.
    #[inline]
    pub fn recent_payload(&self) -> usize {
        self.inner.recent_payload
    }

    /// Whether a message is waiting for a receive.
    #[inline]
    pub fn is_rnr(&self) -> bool {
        !self.inner.held.is_empty()
    }

    /// Whether a read or atomic is outstanding.
    #[inline]
    pub fn awaits_response(&self) -> bool {
        self.inner.requester.awaits_response()
    }

    /// Whether the stream should be read. A message with no receive stops reading, so that TCP's
    /// flow control holds the peer back. The exception is an outstanding read, whose response may
    /// be behind the message: the program may wait for it before it posts the receive.
    #[inline]
    pub fn wants_bytes(&self) -> bool {
        let looks_past = || self.awaits_response() && self.inner.held.size() < MAX_HELD;
        self.inner.fault.is_none() && (!self.is_rnr() || looks_past())
    }

    /// Retries the segments that were waiting for a receive. Returns whether any was executed.
    pub fn handle_receive_posted(&mut self, target: &mut impl Target) -> bool {
        let (inner, mut moved) = (&mut self.inner, false);
        while let Some(segment) = inner.held.front().filter(|_| inner.fault.is_none()) {
            let offender = segment.whole();
            match inner.responder.handle_request(&segment, target) {
                Ok(()) => inner.held.pop(),
                Err(Cause::NO_RECEIVE) => break,
                Err(cause) => inner.fail(Fault::Request(cause), Some(offender)),
            }
            moved = true;
        }
        moved
    }

    /// Ends the connection because a message has waited too long for a receive.
    pub fn fail_rnr(&mut self) {
        let offender = self.inner.held.front().map(|segment| segment.whole());
        self.inner.fail(Fault::Request(Cause::NO_RECEIVE), offender);
    }

    /// Flushes every request, now and from now on, as the peer has left. What it sent is still taken.
    pub fn stop_sending(&mut self) {
        self.inner.requester.abort(Failure::Flushed);
        self.inner.is_send_closed = true;
    }

    /// Sends an empty write, to show the peer that we are alive.
    pub fn send_keep_alive(&mut self) {
        self.inner.signal.get_or_insert(Rtr::Write);
    }

    /// Whether anything unfinished is waiting for the peer.
    #[inline]
    pub fn depends_on_peer(&self) -> bool {
        let Inner { requester, responder, .. } = &self.inner;
        let is_cut_short = responder.is_receiving() || self.deframer.is_mid_fpdu();
        !requester.is_idle() || responder.owes_response() || (is_cut_short && !self.is_rnr())
    }

    /// The next segment. Requests and responses take turns, a whole message each, as Linux cannot
    /// take two that are interleaved.
    #[inline]
    pub fn poll_transmit(&mut self, target: &mut impl Target) -> Option<Outgoing> {
        let params = self.inner.params.filter(|_| self.inner.heard && self.fault().is_none())?;
        let inner = &mut self.inner;
        if inner.requester.is_mid_message() {
            inner.check_upcoming().then_some(())?;
            inner.requester.poll_transmit(inner.max_payload, params.reads)
        } else if inner.responder.is_mid_message() {
            inner.next_response(target)
        } else if let Some(signal) = inner.signal.take() {
            Some(inner.requester.signal(signal))
        } else if inner.requesters_turn {
            inner.next_request(&params).or_else(|| inner.next_response(target))
        } else {
            inner.next_response(target).or_else(|| inner.next_request(&params))
        }
    }

    /// Every segment so far is in the stream, so their payloads are no longer needed.
    #[inline]
    pub fn handle_written(&mut self) {
        self.inner.requester.handle_written();
        self.inner.check_upcoming();
    }

    /// The oldest request, if it is finished.
    #[inline]
    pub fn poll_finished(&mut self) -> Option<(Work, T, Result<(), Failure>)> {
        self.inner.requester.poll_finished()
    }

    /// The error that ends the connection, once the requests before a bad one have been answered.
    #[inline]
    pub fn fault(&self) -> Option<Fault> {
        let answering = self.inner.responder.owes_response() && !self.inner.is_send_closed;
        self.inner.fault.filter(|fault| !(answering && matches!(fault, Fault::Request(_))))
    }

    /// Fails the oldest unfinished request with `failure`, and flushes the rest. Appends a
    /// Terminate if the error calls for one. Nothing may be sent after that.
    pub fn abort(&mut self, failure: Failure, out: &mut Vec<u8>) {
        self.inner.requester.abort(failure);
        self.inner.held = RnrQueue::default();
        let cause = match self.inner.fault {
            Some(Fault::Request(cause) | Fault::Response(cause)) => cause,
            Some(Fault::LocalProtection) => Cause::LOCAL_CATASTROPHIC,
            _ => return,
        };
        emit_terminate(
            cause,
            self.inner.offender,
            self.params().is_some_and(|params| params.crc),
            out,
        );
    }
}

impl<T> Inner<T> {
    #[inline]
    fn handle_segment(
        &mut self,
        segment: &Segment<'_>,
        target: &mut impl Target,
        fill: &mut impl FnMut(&mut T, Response<'_>),
    ) {
        self.heard = true;
        self.recent_payload = (segment.before + segment.extent()).max(self.recent_payload / 4);
        let is_extended = self.params.is_some_and(|params| params.extension.is_some());
        let outcome = match segment.header.message {
            _ if self.fault.is_some() => return,
            Message::Terminate { cause, .. } => Err(Fault::Terminated(cause)),
            Message::Immediate { .. } | Message::AtomicRequest { .. } if !is_extended => {
                Err(Fault::Request(Cause::UNEXPECTED_OPCODE))
            }
            Message::ReadResponse { .. }
                if !self.requester.answered_token().is_none_or(self.is_registered) =>
            {
                Err(Fault::LocalProtection)
            }
            Message::ReadResponse { .. } | Message::AtomicResponse { .. } => {
                self.requester.handle_response(segment, fill).map_err(Fault::Response)
            }
            _ if !self.held.is_empty() => return self.held.push(segment),
            _ => match self.responder.handle_request(segment, target) {
                Err(Cause::NO_RECEIVE) => return self.held.push(segment),
                outcome => outcome.map_err(Fault::Request),
            },
        };
        if let Err(fault) = outcome {
            self.fail(fault, Some(segment.whole()));
        }
    }

    #[inline]
    fn next_request(&mut self, params: &MpaParams) -> Option<Outgoing> {
        if self.fault.is_some() || !self.check_upcoming() {
            return None;
        }
        let request = self.requester.poll_transmit(self.max_payload, params.reads);
        request.inspect(|_| self.requesters_turn = false)
    }

    /// Whether the next request is supported and its memory registered. If not, it fails once those
    /// before it are done.
    #[inline]
    fn check_upcoming(&mut self) -> bool {
        let upcoming = self.params.as_ref().zip(self.requester.upcoming());
        let fault = if upcoming.is_some_and(|(params, work)| !is_within(params, work)) {
            Fault::Unsupported
        } else if !self.requester.upcoming_token().is_none_or(self.is_registered) {
            Fault::LocalProtection
        } else {
            return true;
        };
        if self.params.is_some() && self.requester.is_settled() {
            self.fail(fault, None);
        }
        false
    }

    #[inline]
    fn next_response(&mut self, target: &mut impl Target) -> Option<Outgoing> {
        let response = self.responder.poll_transmit(self.max_payload, target);
        let response = response.inspect_err(|&cause| self.fail(Fault::Request(cause), None));
        response.ok()?.inspect(|_| self.requesters_turn = true)
    }

    #[cold]
    fn fail(&mut self, fault: Fault, offender: Option<(Header, usize)>) {
        if self.fault.is_none() {
            self.fault = Some(fault);
            self.offender = offender;
        }
    }
}

#[inline]
fn is_within(params: &MpaParams, work: &Work) -> bool {
    let is_atomic = work.operation.needs_response() && work.operation != Operation::Read;
    (params.extension.is_some() || !(is_atomic || work.extra.0 == Extra::Immediate))
        && (params.reads > 0 || !work.operation.needs_response())
}
