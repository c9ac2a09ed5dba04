//! The responder (IBTA 9.7.4 and 9.7.5): checks PSNs, executes each request once, and responds.

use std::collections::VecDeque;
use std::time::Duration;

use super::ack_nak::{AckNak, Reject};
use super::executor::{Executor, Step, execute_read_or_atomic};
use super::{Access, ConnParams, MAX_READS, Target};
use crate::Failure;
use crate::wire::{Header, Kind, Opcode, PathMtu, Psn, Remote, RnrDelay, Service, Syndrome};

/// The least time between two CNPs.
const CNP_INTERVAL: Duration = Duration::from_micros(50);

/// Room for every outstanding read and atomic, and a duplicate of each.
const MAX_RESPONSES: usize = 2 * MAX_READS as usize;

/// The settings of a [`Responder`].
#[derive(Clone, Copy, Debug)]
pub struct ResponderOptions {
    /// RC or UC.
    pub service: Service,
    /// The timer that RNR NAKs carry.
    pub rnr_delay: RnrDelay,
}

/// A packet to send.
#[derive(Debug)]
pub struct Reply {
    /// The transport headers.
    pub header: Header,
    /// The memory that the packet carries, which has just been checked.
    pub data: Option<Remote>,
}

/// A response that is waiting to be sent, or part-way out.
#[derive(Clone, Copy)]
struct Response {
    /// One past the 64-bit PSN of its last packet.
    end: u64,
    body: Body,
}

#[derive(Clone, Copy)]
enum Body {
    Read { rest: Remote, started: bool },
    Atomic { found: u64 },
}

/// Serves one peer's requests.
pub struct Responder {
    options: ResponderOptions,
    peer_qp: u32,
    mtu: PathMtu,
    expected: u64,
    msn: u32,
    executor: Executor,
    responses: VecDeque<Response>,
    /// The PSNs and results of the latest atomics, so that a duplicate is answered and not applied.
    atomics: [(u64, u64); MAX_READS as usize],
    atomics_done: u8,
    pending: AckNak,
    /// The latest PSN discarded since `expected` was NAKed.
    discarding: Option<u64>,
    cnp_owed: bool,
    next_cnp: Duration,
    /// The error that ended the connection, and the NAK to repeat if the peer missed it.
    failure: Option<(Failure, Option<(Syndrome, u64)>)>,
}

impl Responder {
    /// A responder that expects the peer's first packet.
    pub fn new(options: ResponderOptions, params: &ConnParams) -> Self {
        Self {
            options,
            peer_qp: params.peer_qp,
            mtu: params.mtu,
            expected: params.peer_psn.first_count(),
            msn: 0,
            executor: Executor::new(params.mtu.bytes()),
            responses: VecDeque::with_capacity(MAX_RESPONSES),
            atomics: [(0, 0); _],
            atomics_done: 0,
            pending: AckNak::default(),
            discarding: None,
            cnp_owed: false,
            next_cnp: Duration::ZERO,
            failure: None,
        }
    }

    /// Handles a request of this responder's service. Returns whether it had the expected PSN.
    #[inline(always)]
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
            self.handle_duplicate(now, count, header);
        } else if let Some((_, nak)) = self.failure {
            self.pending.nak = nak;
        } else if in_sequence {
            match self.execute(header, payload, target) {
                Ok(()) => self.pending.on_executed(now, header),
                Err(reject) => self.refuse(reject),
            }
        } else if self
            .discarding
            .replace(count)
            .is_none_or(|latest| count < latest && count == self.expected + 1)
        {
            // One NAK for each gap, and another if the peer went back and lost the same packet.
            self.pending.nak.get_or_insert((Syndrome::SequenceError, self.expected));
        }
        in_sequence
    }

    /// The PSN of the first request that has not been executed.
    pub fn expected(&self) -> Psn {
        Psn::new(self.expected)
    }

    /// Whether the request with this PSN has been executed.
    pub fn is_duplicate(&self, psn: Psn) -> bool {
        psn.count_near(self.expected) < self.expected
    }

    /// Whether a request has been refused, even if earlier ones are still being answered.
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Schedules a CNP for a request that had an ECN mark.
    pub fn handle_congestion(&mut self, now: Duration) {
        if now >= self.next_cnp {
            self.cnp_owed = true;
            self.next_cnp = now + CNP_INTERVAL;
        }
    }

    /// The next packet. Responses leave in order, and an ACK never overtakes one.
    #[inline]
    pub fn poll_transmit(&mut self, now: Duration, target: &mut impl Target) -> Option<Reply> {
        if std::mem::take(&mut self.cnp_owed) {
            let header = Header { congestion_echo: true, ..self.header(Kind::Cnp, 0) };
            return Some(Reply { header, data: None });
        }
        if let Some(reply) = self.next_response(target) {
            return Some(reply);
        }
        let header = self.pending.poll(now, self.peer_qp, self.expected, self.msn)?;
        Some(Reply { header, data: None })
    }

    /// When a delayed ACK is due.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.pending.ack_due
    }

    /// The error that ends the connection, once the requests before the bad one have been answered.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        self.failure.filter(|_| self.responses.is_empty()).map(|(failure, _)| failure)
    }

    /// Stops executing requests and reading memory. Those already executed are acknowledged at
    /// once.
    pub fn abort(&mut self) {
        self.responses.retain(|answer| matches!(answer.body, Body::Atomic { .. }));
        self.failure.get_or_insert((Failure::Flushed, None));
        self.pending.ack_due = self.pending.ack_due.map(|_| Duration::ZERO);
    }

    /// UC: a gap loses its message, and nothing is acknowledged. A first packet resets the expected
    /// PSN, as on `rxe`, so a peer that restarts is heard.
    fn handle_unreliable(
        &mut self,
        count: u64,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) {
        if (count < self.expected && !header.opcode.first) || self.failure.is_some() {
            return;
        }
        if count > self.expected || header.opcode.first {
            self.executor.abandon();
        }
        if self.execute(header, payload, target).is_err() {
            self.executor.abandon();
        }
        self.expected = Psn::new(count + 1).first_count();
    }

    /// A partly received message is left alone, as the peer may only have lost a response.
    fn handle_duplicate(&mut self, now: Duration, count: u64, header: &Header) {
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
            // rxe on Linux 7.3 stops for good if a message is acknowledged while it is sending that again.
            _ if !header.ack_request && !header.opcode.last => return,
            _ => {
                self.pending.ack_due = Some(now);
                return;
            }
        };
        self.responses.retain(|answer| answer.end != end);
        if end <= self.expected && self.responses.len() < MAX_RESPONSES && self.failure.is_none() {
            let place = self.responses.partition_point(|answer| answer.end < end);
            self.responses.insert(place, Response { end, body });
        }
    }

    #[inline(always)]
    fn execute(
        &mut self,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> Result<(), Reject> {
        self.expected += match self.executor.execute(header, payload, target)? {
            Step::Done => 1,
            Step::NeedsResponse => self.queue_response(header, target)?,
        };
        self.msn = self.msn.wrapping_add(header.opcode.last.into());
        self.pending.nak = None;
        self.discarding = None;
        Ok(())
    }

    fn queue_response(&mut self, header: &Header, target: &mut impl Target) -> Result<u64, Reject> {
        let (remote, count) = (header.remote, self.expected);
        if self.responses.len() == MAX_RESPONSES {
            return Err(Reject::Busy);
        }
        let body = match execute_read_or_atomic(header, target)? {
            Some(found) => {
                self.atomics[usize::from(self.atomics_done % MAX_READS)] = (count, found);
                self.atomics_done = self.atomics_done.wrapping_add(1);
                Body::Atomic { found }
            }
            None => Body::Read { rest: remote, started: false },
        };
        let packets = self.mtu.packets(remote.len);
        self.responses.push_back(Response { end: count + packets, body });
        Ok(packets)
    }

    fn refuse(&mut self, reject: Reject) {
        match reject {
            Reject::Busy => {}
            Reject::NotReady => {
                self.pending.nak =
                    Some((Syndrome::ReceiverNotReady(self.options.rnr_delay), self.expected));
                self.discarding = Some(self.expected);
            }
            fatal => {
                let (failure, syndrome) = fatal.fatal();
                self.pending.nak = Some((syndrome, self.expected));
                self.failure = Some((failure, self.pending.nak));
            }
        }
    }

    /// The rkey is checked again for each packet, as it may have been invalidated since the
    /// request.
    #[inline]
    fn next_response(&mut self, target: &mut impl Target) -> Option<Reply> {
        let Response { end, body } = self.responses.pop_front()?;
        let (rest, started) = match body {
            Body::Read { rest, started } => (rest, started),
            Body::Atomic { found } => {
                return Some(Reply {
                    header: Header { operand: found, ..self.header(Kind::AtomicAck, end - 1) },
                    data: None,
                });
            }
        };
        let count = end - self.mtu.packets(rest.len);
        let data = Remote { len: rest.len.min(self.mtu.bytes() as u32), ..rest };
        if data.len != 0 && !target.permits(data, Access::Read) {
            // A stray duplicate must not end the connection. The peer ignores a NAK for a read that
            // it has finished, and otherwise ends the connection itself.
            self.pending.nak = Some((Syndrome::AccessError, count));
            return None;
        }
        let mut header = self.header(Kind::ReadResponse, count);
        header.opcode.first = !started;
        header.opcode.last = count + 1 == end;
        if !header.opcode.last {
            self.responses.push_front(Response {
                end,
                body: Body::Read { rest: rest.skip(data.len), started: true },
            });
        }
        Some(Reply { header, data: Some(data).filter(|data| data.len != 0) })
    }

    #[inline]
    fn header(&self, kind: Kind, count: u64) -> Header {
        Header {
            msn: self.msn,
            ..Header::new(Opcode::only(Service::Reliable, kind), self.peer_qp, Psn::new(count))
        }
    }
}
