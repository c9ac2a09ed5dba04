//! The RDMAP responder: validates and executes requests in order, and responds.

use std::collections::VecDeque;

use super::requester::{BEFORE_SEND, step};
use super::{Cause, Header, Message, Outgoing, Segment, Source};
use crate::Failure;
use crate::transport::{Access, Delivery, MAX_MESSAGE, MAX_READS, Target};
use crate::wire::{Extra, Remote};

/// A response that is waiting to be sent, or part-way out.
#[derive(Clone, Copy)]
enum PendingResponse {
    Read { key: u32, address: u64, rest: Remote },
    Atomic { id: u32, found: u64 },
}

#[derive(Default)]
pub(super) struct Responder {
    /// The last MSNs of the peer's sends, of its reads and atomics, and of our atomic responses.
    send_msn: u32,
    read_msn: u32,
    atomic_msn: u32,
    /// The bytes received of the current send.
    received: Option<usize>,
    /// The immediate of that send, or of the next.
    immediate: Option<u32>,
    /// Whether the next send is an RTR, which takes no receive.
    expects_ready: bool,
    pending: VecDeque<PendingResponse>,
    answering: bool,
}

impl Responder {
    pub fn new(expects_ready: bool) -> Self {
        Self {
            expects_ready,
            pending: VecDeque::with_capacity(MAX_READS.into()),
            ..Self::default()
        }
    }

    /// Whether a message that holds a receive is part-way in.
    #[inline]
    pub fn is_receiving(&self) -> bool {
        self.received.is_some() || self.immediate.is_some()
    }

    /// Whether a response is part-way out.
    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.answering
    }

    #[inline]
    pub fn owes_response(&self) -> bool {
        !self.pending.is_empty()
    }

    /// [`Cause::NO_RECEIVE`] changes nothing, so the segment can be offered again.
    #[inline]
    pub fn handle_request(
        &mut self,
        segment: &Segment<'_>,
        target: &mut impl Target,
    ) -> Result<(), Cause> {
        match segment.header.message {
            // An empty write touches no memory, so its STag and offset are not checked.
            Message::Write { .. } if segment.extent() == 0 => Ok(()),
            Message::Write { key, address } => {
                let rest = Remote { address, key, len: segment.extent() as u32 };
                target.write(rest, segment.payload).then_some(()).ok_or(Cause::INVALID_STAG)
            }
            Message::Send { msn, .. } | Message::Immediate { msn, .. }
                if msn != self.send_msn.wrapping_add(1) =>
            {
                Err(Cause::INVALID_MSN)
            }
            Message::Send { offset, solicited, invalidate, .. } => {
                self.receive(segment, offset as usize, solicited, invalidate, target)
            }
            Message::Immediate { .. } if self.is_receiving() => Err(Cause::UNEXPECTED_OPCODE),
            Message::Immediate { solicited, data: [value, len], .. } => {
                if len == BEFORE_SEND {
                    self.immediate = Some(value);
                } else {
                    target.reserve_receive().ok_or(Cause::NO_RECEIVE)?;
                    let extra = (Extra::Immediate, value);
                    target.deliver(Ok(Delivery { written: true, len, extra, solicited }));
                }
                step(&mut self.send_msn);
                Ok(())
            }
            message => self.queue_response(message, target),
        }
    }

    /// `len` more bytes of the current send have been placed.
    pub fn on_placed(&mut self, len: usize) {
        self.received = self.received.map(|before| before + len);
    }

    /// The next segment of a response, with up to `most` bytes. The STag is checked again for each,
    /// as it may have been invalidated since the request.
    #[inline]
    pub fn poll_transmit(
        &mut self,
        most: usize,
        target: &mut impl Target,
    ) -> Result<Option<Outgoing>, Cause> {
        let (key, address, rest) = match self.pending.pop_front() {
            None => return Ok(None),
            Some(PendingResponse::Read { key, address, rest }) => (key, address, rest),
            Some(PendingResponse::Atomic { id, found }) => {
                let msn = step(&mut self.atomic_msn);
                return Ok(Some(Outgoing::bare(Message::AtomicResponse { msn, id, found })));
            }
        };
        let part = Remote { len: rest.len.min(most as u32), ..rest };
        if part.len != 0 && !target.permits(part, Access::Read) {
            self.pending.clear();
            self.answering = false;
            return Err(Cause::ACCESS_DENIED);
        }
        self.answering = part.len < rest.len;
        if self.answering {
            let on = |address: u64| address.wrapping_add(part.len.into());
            let rest = Remote { address: on(rest.address), len: rest.len - part.len, ..rest };
            self.pending.push_front(PendingResponse::Read { key, address: on(address), rest });
        }
        Ok(Some(Outgoing {
            header: Header {
                message: Message::ReadResponse { key, address },
                last: !self.answering,
            },
            len: part.len as usize,
            source: if part.len == 0 { Source::None } else { Source::Memory(part) },
        }))
    }

    #[inline]
    fn receive(
        &mut self,
        segment: &Segment<'_>,
        offset: usize,
        solicited: bool,
        invalidate: Option<u32>,
        target: &mut impl Target,
    ) -> Result<(), Cause> {
        if offset != self.received.unwrap_or(0) {
            return Err(Cause::INVALID_OFFSET);
        } else if std::mem::take(&mut self.expects_ready) {
            step(&mut self.send_msn);
            return (segment.extent() == 0 && segment.is_end())
                .then_some(())
                .ok_or(Cause::TOO_LONG);
        }
        let room = target.reserve_receive().ok_or(Cause::NO_RECEIVE)?;
        if offset + segment.extent() > room.min(MAX_MESSAGE) {
            let is_broken = target.is_receive_broken();
            target.deliver(Err(Failure::TooLong));
            return Err(if is_broken { Cause::LOCAL_CATASTROPHIC } else { Cause::TOO_LONG });
        }
        target.place(offset, segment.payload);
        let len = offset + segment.payload.len();
        self.received = (!segment.is_end()).then_some(len);
        if segment.is_end() {
            let extra = match (invalidate, self.immediate.take()) {
                (Some(key), _) if !target.invalidate(key) => return Err(Cause::CANNOT_INVALIDATE),
                (Some(key), _) => (Extra::Invalidate, key),
                (None, Some(value)) => (Extra::Immediate, value),
                (None, None) => (Extra::None, 0),
            };
            step(&mut self.send_msn);
            target.deliver(Ok(Delivery { written: false, len: len as u32, extra, solicited }));
        }
        Ok(())
    }

    fn queue_response(&mut self, request: Message, target: &mut impl Target) -> Result<(), Cause> {
        let pending = match request {
            Message::ReadRequest { msn, .. } | Message::AtomicRequest { msn, .. }
                if msn != step(&mut self.read_msn) || self.pending.len() == MAX_READS.into() =>
            {
                return Err(Cause::INVALID_MSN);
            }
            Message::ReadRequest { source, .. }
                if source.len != 0 && !target.permits(source, Access::Read) =>
            {
                return Err(Cause::ACCESS_DENIED);
            }
            Message::ReadRequest { sink_stag, sink_address, source, .. } => {
                PendingResponse::Read { key: sink_stag, address: sink_address, rest: source }
            }
            Message::AtomicRequest { address, .. } if !address.is_multiple_of(8) => {
                return Err(Cause::BROKEN_STREAM);
            }
            Message::AtomicRequest { id, key, address, operation, .. } => {
                let found = target.atomic(Remote { address, key, len: 8 }, operation);
                PendingResponse::Atomic { id, found: found.ok_or(Cause::ACCESS_DENIED)? }
            }
            _ => return Err(Cause::UNEXPECTED_OPCODE),
        };
        self.pending.push_back(pending);
        Ok(())
    }
}
