//! The RDMAP requester: segments requests, matches responses, and completes in order.

use std::collections::VecDeque;

use super::{Cause, Header, Message, Outgoing, Rtr, SINK_STAG, Segment, Source};
use crate::Failure;
use crate::transport::{MAX_READS, Operation, Work};
use crate::wire::{Extra, Remote};

/// In the second word of an immediate, where a write's length would be: the first word belongs to
/// the send that follows.
pub(super) const BEFORE_SEND: u32 = u32::MAX;

/// The contents of a response.
#[derive(Clone, Copy, Debug)]
pub enum Response<'a> {
    /// Part of a read, and its offset.
    Bytes(usize, &'a [u8]),
    /// An atomic's original value.
    Found(u64),
}

/// An outstanding read or atomic.
#[derive(Clone, Copy)]
struct PendingRead {
    /// The request's number. An RTR has none.
    number: Option<u64>,
    msn: u32,
    /// For a read, the bytes received and the bytes requested.
    read: Option<(usize, usize)>,
}

/// Requests are numbered from 0, in the order of posting.
pub(super) struct Requester<T> {
    queue: VecDeque<(Work, T)>,
    depth: usize,
    /// The numbers of the oldest request, the first that is not wholly in the stream, and the first
    /// that is not wholly cut into segments.
    oldest: u64,
    written: u64,
    next: u64,
    /// How much of request `next` is in segments, and whether an immediate is all that is left of
    /// its write, or all that there has been of its send.
    offset: usize,
    split: bool,
    pending: VecDeque<PendingRead>,
    /// The last MSNs of our sends, of our reads and atomics, and of the peer's atomic responses.
    send_msn: u32,
    read_msn: u32,
    atomic_msn: u32,
    /// Once aborted, the outcome of the next request that is not done.
    abort_with: Option<Failure>,
}

impl<T> Requester<T> {
    pub fn new(depth: usize) -> Self {
        Self {
            queue: VecDeque::with_capacity(depth),
            depth,
            oldest: 0,
            written: 0,
            next: 0,
            offset: 0,
            split: false,
            pending: VecDeque::with_capacity(MAX_READS.into()),
            send_msn: 0,
            read_msn: 0,
            atomic_msn: 0,
            abort_with: None,
        }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.depth - self.queue.len()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.pending.is_empty()
    }

    /// Whether every request before the [upcoming](Self::upcoming) one is done.
    pub fn is_settled(&self) -> bool {
        self.written == self.next && !self.awaits_response()
    }

    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.offset > 0 || self.split
    }

    #[inline]
    pub fn awaits_response(&self) -> bool {
        !self.pending.is_empty()
    }

    #[inline]
    pub fn post(&mut self, work: Work, token: T) {
        self.queue.push_back((work, token));
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<&(Work, T)> {
        self.queue.get(number.checked_sub(self.oldest)? as usize)
    }

    /// The request that goes next.
    #[inline]
    pub fn upcoming(&self) -> Option<&Work> {
        self.get(self.next).map(|(work, _)| work)
    }

    /// The token of that request.
    #[inline]
    pub fn upcoming_token(&self) -> Option<&T> {
        self.get(self.next).map(|(_, token)| token)
    }

    /// The token of the read or atomic that the next response is for.
    #[inline]
    pub fn answered_token(&self) -> Option<&T> {
        self.get(self.pending.front()?.number?).map(|(_, token)| token)
    }

    /// An empty message that belongs to no request.
    pub fn signal(&mut self, kind: Rtr) -> Outgoing {
        Outgoing::bare(match kind {
            Rtr::Write => Message::Write { key: SINK_STAG, address: 0 },
            Rtr::Read => self.ask_read(None, Remote { address: 0, key: SINK_STAG, len: 0 }),
            Rtr::Send => {
                let msn = step(&mut self.send_msn);
                Message::Send { msn, offset: 0, solicited: false, invalidate: None }
            }
        })
    }

    /// The next segment, with up to `most` bytes. `reads` is the peer's IRD.
    #[inline]
    pub fn poll_transmit(&mut self, most: usize, reads: u8) -> Option<Outgoing> {
        let work @ Work { operation, key, address, len, .. } = *self.upcoming()?;
        if work.fenced && self.awaits_response() {
            return None;
        } else if !operation.needs_response() {
            return Some(self.cut(&work, most));
        } else if self.pending.len() >= reads.into() {
            return None;
        }
        let number = Some(self.next);
        self.next += 1;
        Some(Outgoing::bare(if operation == Operation::Read {
            self.ask_read(number, Remote { address, key, len })
        } else {
            let msn = step(&mut self.read_msn);
            self.pending.push_back(PendingRead { number, msn, read: None });
            Message::AtomicRequest { msn, id: msn, key, address, operation }
        }))
    }

    /// Every segment so far is in the stream.
    #[inline]
    pub fn handle_written(&mut self) {
        self.written = self.next;
    }

    /// Handles a response, which must be the next bytes of the oldest outstanding read or atomic.
    #[inline]
    pub fn handle_response(
        &mut self,
        segment: &Segment<'_>,
        fill: &mut impl FnMut(&mut T, Response<'_>),
    ) -> Result<(), Cause> {
        let read_request = self.pending.front_mut().ok_or(Cause::UNEXPECTED_OPCODE)?;
        let answer = match (segment.header.message, &mut read_request.read) {
            (Message::ReadResponse { key, address }, Some((done, len))) => {
                let (offset, left) = (*done, *len - *done);
                let is_placed = address == sink_address(read_request.msn) + offset as u64;
                if segment.extent() > 0 && key != SINK_STAG {
                    return Err(Cause::INVALID_STAG);
                } else if (segment.extent() > 0 && !is_placed)
                    || segment.extent() > left
                    || (segment.header.last && segment.extent() < left)
                {
                    return Err(Cause::OUT_OF_BOUNDS);
                }
                *done += segment.payload.len();
                Response::Bytes(offset, segment.payload)
            }
            (Message::AtomicResponse { msn, id, found }, None) => {
                if (msn, id) != (step(&mut self.atomic_msn), read_request.msn) {
                    return Err(Cause::INVALID_MSN);
                }
                Response::Found(found)
            }
            _ => return Err(Cause::UNEXPECTED_OPCODE),
        };
        let index = read_request.number.and_then(|number| number.checked_sub(self.oldest));
        if let Some((_, token)) = index.and_then(|index| self.queue.get_mut(index as usize)) {
            fill(token, answer);
        }
        self.pending.pop_front_if(|_| segment.is_end());
        Ok(())
    }

    /// The token of the read that is being answered, and the offset of its next byte.
    pub fn read_sink(&mut self) -> Option<(&mut T, usize)> {
        let PendingRead { number, read, .. } = *self.pending.front()?;
        Some((&mut self.queue.get_mut(number?.checked_sub(self.oldest)? as usize)?.1, read?.0))
    }

    /// `len` more bytes of that read have been placed.
    pub fn on_placed(&mut self, len: usize) {
        if let Some((done, _)) = self.pending.front_mut().and_then(|it| it.read.as_mut()) {
            *done += len;
        }
    }

    #[inline]
    pub fn poll_finished(&mut self) -> Option<(Work, T, Result<(), Failure>)> {
        let done = match self.queue.front()?.0.operation.needs_response() {
            true => {
                let open = self.pending.iter().find_map(|read_request| read_request.number);
                self.oldest < self.next && open.is_none_or(|open| self.oldest < open)
            }
            false => self.oldest < self.written,
        };
        // Requests behind a failed one are flushed, even if they were sent.
        let outcome = match &mut self.abort_with {
            _ if done => Ok(()),
            Some(abort_with) => {
                self.written = 0;
                self.next = 0;
                Err(std::mem::replace(abort_with, Failure::Flushed))
            }
            None => return None,
        };
        self.oldest += 1;
        self.queue.pop_front().map(|(work, token)| (work, token, outcome))
    }

    /// The oldest request that is not done fails with `failure`, and the rest are flushed.
    pub fn abort(&mut self, failure: Failure) {
        self.abort_with.get_or_insert(failure);
    }

    /// The next segment of a send or write.
    #[inline]
    fn cut(&mut self, work: &Work, most: usize) -> Outgoing {
        let (is_send, solicited) = (work.operation == Operation::Send, work.solicited);
        let (extra, value) = work.extra;
        if extra == Extra::Immediate && self.split != is_send {
            let (msn, len) =
                (step(&mut self.send_msn), if is_send { BEFORE_SEND } else { work.len });
            self.split = is_send;
            self.next += u64::from(!is_send);
            return Outgoing::bare(Message::Immediate { msn, solicited, data: [value, len] });
        }
        let (number, start) = (self.next, self.offset);
        let len = most.min(work.len as usize - start);
        let last = start + len == work.len as usize;
        let message = if is_send {
            let msn = if start == 0 { step(&mut self.send_msn) } else { self.send_msn };
            let invalidate = (extra == Extra::Invalidate).then_some(value);
            Message::Send { msn, offset: start as u32, solicited, invalidate }
        } else {
            Message::Write { key: work.key, address: work.address.wrapping_add(start as u64) }
        };
        self.offset = if last { 0 } else { start + len };
        if last {
            self.split = !is_send && extra == Extra::Immediate;
            self.next += u64::from(!self.split);
        }
        Outgoing {
            header: Header { message, last },
            len,
            source: Source::Request { number, start },
        }
    }

    fn ask_read(&mut self, number: Option<u64>, source: Remote) -> Message {
        let msn = step(&mut self.read_msn);
        self.pending.push_back(PendingRead { number, msn, read: Some((0, source.len as usize)) });
        let sink_address = sink_address(msn);
        Message::ReadRequest { msn, sink_stag: SINK_STAG, sink_address, source }
    }
}

/// Each read gets a range of its own, so that no response can pass for another's.
fn sink_address(msn: u32) -> u64 {
    u64::from(msn) << 32
}

/// The next MSN of a DDP queue. The first is 1, and they wrap.
#[inline]
pub(super) fn step(last: &mut u32) -> u32 {
    *last = last.wrapping_add(1);
    *last
}
