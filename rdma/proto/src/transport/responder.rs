//! The receiving half of a queue pair: checks each request, carries it out once, and answers.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Agreement, MAX_MESSAGE, MAX_READS, Operation};
use crate::Failure;
use crate::wire::{Extra, Header, Kind, Opcode, PathMtu, Psn, Remote, RnrDelay, Service, Syndrome};

/// How long an acknowledgement that nobody asked for waits for company.
const ACK_DELAY: Duration = Duration::from_micros(500);

/// The least time between two congestion notifications.
const CNP_INTERVAL: Duration = Duration::from_micros(50);

/// Room for every read and atomic that a peer may have open, and a repeat of each.
const MAX_ANSWERS: usize = 2 * MAX_READS as usize;

/// A way of using memory from afar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Access {
    Read,
    Write,
    Atomic,
}

/// A message that has used up a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// Whether it was a write with an immediate, which leaves the receive's buffer alone.
    pub written: bool,
    /// Its length.
    pub len: u32,
    /// What came with it, and the value.
    pub extra: (Extra, u32),
    /// Whether the sender wants the receiver woken.
    pub solicited: bool,
}

/// The memory and receives behind a [`Responder`]. Each call that names memory checks its key,
/// domain, rights and bounds.
pub trait Target {
    /// The room in the receive that the next message will use, taking one if need be.
    fn reserve_receive(&mut self) -> Option<usize>;
    /// Copies into that receive, within its room.
    fn place(&mut self, offset: usize, bytes: &[u8]);
    /// Completes that receive.
    fn deliver(&mut self, delivery: Result<Delivery, Failure>);
    /// Whether the whole range may be used in this way.
    fn permits(&mut self, remote: Remote, access: Access) -> bool;
    /// Writes `bytes` at the start of `remote`, if the whole of that may be written.
    fn write(&mut self, remote: Remote, bytes: &[u8]) -> bool;
    /// Applies an atomic operation, if that is permitted, and returns what it found.
    fn atomic(&mut self, remote: Remote, operation: Operation) -> Option<u64>;
    /// Kills a key, if the peer may.
    fn invalidate(&mut self, key: u32) -> bool;
}

/// How a [`Responder`] behaves.
#[derive(Clone, Copy, Debug)]
pub struct ResponderOptions {
    /// RC or UC.
    pub service: Service,
    /// How long the peer is to wait when there is no receive.
    pub rnr_delay: RnrDelay,
}

/// A packet to send.
#[derive(Debug)]
pub struct Reply {
    /// Its headers.
    pub header: Header,
    /// The memory that it carries, which has just been found readable.
    pub data: Option<Remote>,
}

/// The message that is part-way in.
#[derive(Clone, Copy, PartialEq)]
enum Inbound {
    None,
    Send {
        len: usize,
    },
    /// `rest` is what has yet to come.
    Write {
        len: u32,
        rest: Remote,
    },
}

/// A response that is waiting to be sent, or part-way out.
#[derive(Clone, Copy)]
struct Answer {
    /// The count of its next packet, and one past its last.
    count: u64,
    end: u64,
    body: Body,
}

#[derive(Clone, Copy)]
enum Body {
    Read { rest: Remote, started: bool },
    Atomic { found: u64 },
}

/// Why a request in sequence was not carried out.
enum Stop {
    NotReady,
    /// Too many responses are waiting. The peer will send it again.
    Busy,
    Invalid,
    Denied,
}

/// Serves one peer's requests.
pub struct Responder {
    options: ResponderOptions,
    peer_qp: u32,
    mtu: PathMtu,
    expected: u64,
    messages: u32,
    inbound: Inbound,
    answers: VecDeque<Answer>,
    /// What the latest atomics found, by count, so that a repeat is answered and not applied.
    atomics: [(u64, u64); MAX_READS as usize],
    atomics_done: usize,
    /// When the acknowledgement that is owed must leave.
    ack_due: Option<Duration>,
    /// A refusal to send, and the packet that it is about.
    nak: Option<(Syndrome, u64)>,
    /// While `expected` has been refused or missed: the latest packet seen since.
    discarding: Option<u64>,
    cnp_owed: bool,
    next_cnp: Duration,
    /// What ended the connection, and the refusal to repeat if the peer missed it.
    failure: Option<(Failure, Option<(Syndrome, u64)>)>,
}

impl Responder {
    /// A responder that expects the peer's first packet.
    pub fn new(options: ResponderOptions, agreement: &Agreement) -> Self {
        Self {
            options,
            peer_qp: agreement.peer_qp,
            mtu: agreement.mtu,
            expected: agreement.peer_psn.first_count(),
            messages: 0,
            inbound: Inbound::None,
            answers: VecDeque::with_capacity(MAX_ANSWERS),
            atomics: [(0, 0); _],
            atomics_done: 0,
            ack_due: None,
            nak: None,
            discarding: None,
            cnp_owed: false,
            next_cnp: Duration::ZERO,
            failure: None,
        }
    }

    /// Takes a request of this responder's service, and says whether it was the one expected.
    #[inline]
    pub fn handle_request(
        &mut self,
        now: Duration,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> bool {
        let count = header.psn.count_near(self.expected);
        let in_sequence = count == self.expected;
        if self.options.service != Service::Reliable {
            self.handle_unreliable(count, header, payload, target);
        } else if count < self.expected {
            self.handle_repeat(now, count, header);
        } else if let Some((_, nak)) = self.failure {
            self.nak = nak;
        } else if in_sequence {
            match self.execute(header, payload, target) {
                Ok(()) => self.owe_ack(now, header),
                Err(stop) => self.refuse(stop),
            }
        } else if self
            .discarding
            .replace(count)
            .is_none_or(|latest| count < latest && count == self.expected + 1)
        {
            // Once for each gap, and again if the peer went back and the same packet was lost.
            self.nak.get_or_insert((Syndrome::SequenceError, self.expected));
        }
        in_sequence
    }

    /// A router has marked one of the peer's packets.
    pub fn handle_congestion(&mut self, now: Duration) {
        if now >= self.next_cnp {
            (self.cnp_owed, self.next_cnp) = (true, now + CNP_INTERVAL);
        }
    }

    /// The next packet. Responses leave in order, and an acknowledgement never overtakes one.
    #[inline]
    pub fn poll_transmit(&mut self, now: Duration, target: &mut impl Target) -> Option<Reply> {
        if std::mem::take(&mut self.cnp_owed) {
            let header = Header { congestion_echo: true, ..self.header(Kind::Cnp, 0) };
            return Some(Reply { header, data: None });
        }
        if let Some(reply) = self.next_answer(target) {
            return Some(reply);
        }
        let (syndrome, count) = match self.nak.take() {
            Some(nak) => nak,
            None if self.ack_due? <= now => (Syndrome::Ack, self.expected - 1),
            None => return None,
        };
        self.ack_due = None;
        Some(Reply { header: Header { syndrome, ..self.header(Kind::Ack, count) }, data: None })
    }

    /// When a delayed acknowledgement is due.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.ack_due
    }

    /// What has ended the connection, once the requests before the bad one have been answered.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        self.failure.filter(|_| self.answers.is_empty()).map(|(failure, _)| failure)
    }

    /// Takes no more requests, and reads no more memory. What was done is still acknowledged, and
    /// without delay.
    pub fn abort(&mut self) {
        self.answers.retain(|answer| matches!(answer.body, Body::Atomic { .. }));
        self.failure.get_or_insert((Failure::Flushed, None));
        self.ack_due = self.ack_due.map(|_| Duration::ZERO);
    }

    /// A gap loses the message that it is in, and nothing is ever answered.
    fn handle_unreliable(
        &mut self,
        count: u64,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) {
        if count < self.expected || self.failure.is_some() {
            return;
        }
        if count > self.expected || header.opcode.first {
            self.inbound = Inbound::None;
        }
        if self.execute(header, payload, target).is_err() {
            self.inbound = Inbound::None;
        }
        self.expected = count + 1;
    }

    /// The message that is part-way in is left alone, as the peer may only be after a lost response.
    fn handle_repeat(&mut self, now: Duration, count: u64, header: &Header) {
        let (end, body) = match header.opcode.kind {
            Kind::ReadRequest => (
                count + self.mtu.packets(header.remote.len),
                Body::Read { rest: header.remote, started: false },
            ),
            Kind::CompareSwap | Kind::FetchAdd => {
                match self.atomics.iter().find(|(done, _)| *done == count) {
                    Some(&(_, found)) => (count + 1, Body::Atomic { found }),
                    None => return,
                }
            }
            _ => return self.ack_due = Some(now),
        };
        self.answers.retain(|answer| answer.end != end);
        if end <= self.expected && self.answers.len() < MAX_ANSWERS && self.failure.is_none() {
            let place = self.answers.partition_point(|answer| answer.end < end);
            self.answers.insert(place, Answer { count, end, body });
        }
    }

    #[inline]
    fn execute(
        &mut self,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> Result<(), Stop> {
        let Opcode { kind, first, last, .. } = header.opcode;
        let fits = if last {
            payload.len() <= self.mtu.bytes() && (first || !payload.is_empty())
        } else {
            payload.len() == self.mtu.bytes()
        };
        let packets = match (kind, self.inbound) {
            _ if !fits || first != (self.inbound == Inbound::None) => return Err(Stop::Invalid),
            (Kind::Send, Inbound::None) => self.receive(0, header, payload, target)?,
            (Kind::Send, Inbound::Send { len }) => self.receive(len, header, payload, target)?,
            (Kind::Write, Inbound::None) => {
                self.write(header.remote.len, header.remote, header, payload, target)?
            }
            (Kind::Write, Inbound::Write { len, rest }) => {
                self.write(len, rest, header, payload, target)?
            }
            (Kind::ReadRequest | Kind::CompareSwap | Kind::FetchAdd, _) => {
                self.queue_answer(header, target)?
            }
            _ => return Err(Stop::Invalid),
        };
        self.expected += packets;
        self.messages = self.messages.wrapping_add(last.into());
        (self.nak, self.discarding) = (None, None);
        Ok(())
    }

    #[inline]
    fn receive(
        &mut self,
        offset: usize,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> Result<u64, Stop> {
        let (room, len) = (target.reserve_receive().ok_or(Stop::NotReady)?, offset + payload.len());
        if len > room.min(MAX_MESSAGE) {
            target.deliver(Err(Failure::TooLong));
            return Err(Stop::Invalid);
        }
        target.place(offset, payload);
        self.inbound = if header.opcode.last { Inbound::None } else { Inbound::Send { len } };
        if header.opcode.extra == Extra::Invalidate && !target.invalidate(header.extra) {
            return Err(Stop::Denied);
        }
        if header.opcode.last {
            target.deliver(Ok(delivery(header, len as u32)));
        }
        Ok(1)
    }

    /// An empty write touches no memory, so its key and address do not matter.
    #[inline]
    fn write(
        &mut self,
        len: u32,
        rest: Remote,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> Result<u64, Stop> {
        let left = rest.len.checked_sub(payload.len() as u32).ok_or(Stop::Invalid)?;
        if header.opcode.last != (left == 0) || len as usize > MAX_MESSAGE {
            return Err(Stop::Invalid);
        }
        let notifies = header.opcode.extra == Extra::Immediate;
        if notifies {
            target.reserve_receive().ok_or(Stop::NotReady)?;
        }
        if len != 0 && !target.write(rest, payload) {
            return Err(Stop::Denied);
        }
        let rest =
            Remote { address: rest.address.wrapping_add(payload.len() as u64), len: left, ..rest };
        self.inbound =
            if header.opcode.last { Inbound::None } else { Inbound::Write { len, rest } };
        if notifies {
            target.deliver(Ok(delivery(header, len)));
        }
        Ok(1)
    }

    fn queue_answer(&mut self, header: &Header, target: &mut impl Target) -> Result<u64, Stop> {
        let (remote, count) = (header.remote, self.expected);
        let atomic = match header.opcode.kind {
            _ if self.answers.len() == MAX_ANSWERS => return Err(Stop::Busy),
            Kind::CompareSwap => {
                Some(Operation::CompareSwap { compare: header.compare, swap: header.operand })
            }
            Kind::FetchAdd => Some(Operation::FetchAdd { add: header.operand }),
            _ => None,
        };
        let body = match atomic {
            Some(_) if !remote.address.is_multiple_of(8) => return Err(Stop::Invalid),
            Some(operation) => {
                let found = target.atomic(remote, operation).ok_or(Stop::Denied)?;
                self.atomics[self.atomics_done % MAX_READS as usize] = (count, found);
                self.atomics_done = self.atomics_done.wrapping_add(1);
                Body::Atomic { found }
            }
            None if remote.len as usize > MAX_MESSAGE => return Err(Stop::Invalid),
            None if remote.len != 0 && !target.permits(remote, Access::Read) => {
                return Err(Stop::Denied);
            }
            None => Body::Read { rest: remote, started: false },
        };
        let packets = self.mtu.packets(remote.len);
        self.answers.push_back(Answer { count, end: count + packets, body });
        Ok(packets)
    }

    #[inline]
    fn owe_ack(&mut self, now: Duration, header: &Header) {
        match header.opcode.kind {
            Kind::Send | Kind::Write if header.ack_request => self.ack_due = Some(now),
            Kind::Send | Kind::Write => _ = self.ack_due.get_or_insert_with(|| now + ACK_DELAY),
            _ => self.ack_due = None, // The response acknowledges everything so far.
        }
    }

    fn refuse(&mut self, stop: Stop) {
        match stop {
            Stop::Busy => {}
            Stop::NotReady => {
                self.nak =
                    Some((Syndrome::ReceiverNotReady(self.options.rnr_delay), self.expected));
                self.discarding = Some(self.expected);
            }
            Stop::Invalid => {
                self.fail(Failure::InvalidRequest, Syndrome::InvalidRequest, self.expected)
            }
            Stop::Denied => self.fail(Failure::AccessDenied, Syndrome::AccessError, self.expected),
        }
    }

    fn fail(&mut self, failure: Failure, syndrome: Syndrome, count: u64) {
        self.nak = Some((syndrome, count));
        self.failure = Some((failure, self.nak));
    }

    /// Memory is checked again for each packet, as its key may have died since the request came.
    #[inline]
    fn next_answer(&mut self, target: &mut impl Target) -> Option<Reply> {
        let Answer { count, end, body } = self.answers.pop_front()?;
        let (rest, started) = match body {
            Body::Read { rest, started } => (rest, started),
            Body::Atomic { found } => {
                return Some(Reply {
                    header: Header { operand: found, ..self.header(Kind::AtomicAck, count) },
                    data: None,
                });
            }
        };
        let data = Remote { len: rest.len.min(self.mtu.bytes() as u32), ..rest };
        if data.len != 0 && !target.permits(data, Access::Read) {
            // A stray copy of an old request must not end the connection. The peer ignores the
            // refusal of a read that it has finished, and ends the connection itself otherwise.
            self.nak = Some((Syndrome::AccessError, count));
            return None;
        }
        let mut header = self.header(Kind::ReadResponse, count);
        (header.opcode.first, header.opcode.last) = (!started, count + 1 == end);
        if !header.opcode.last {
            let rest = Remote {
                address: rest.address.wrapping_add(data.len.into()),
                len: rest.len - data.len,
                ..rest
            };
            self.answers.push_front(Answer {
                count: count + 1,
                end,
                body: Body::Read { rest, started: true },
            });
        }
        Some(Reply { header, data: Some(data).filter(|data| data.len != 0) })
    }

    #[inline]
    fn header(&self, kind: Kind, count: u64) -> Header {
        Header {
            msn: self.messages,
            ..Header::new(Opcode::only(Service::Reliable, kind), self.peer_qp, Psn::new(count))
        }
    }
}

fn delivery(header: &Header, len: u32) -> Delivery {
    let written = header.opcode.kind == Kind::Write;
    Delivery {
        written,
        len,
        extra: (header.opcode.extra, header.extra),
        solicited: header.solicited,
    }
}
