//! What a multipath connection does with a packet.

use std::time::Duration;

use super::report::SackBitmap;
use super::transport::Transport;
use super::{ACK_DELAY, Host, Nanos, Report, nanos};
use crate::Failure;
use crate::transport::RequesterStats;
use crate::wire::{Header, Kind, Opcode, OpcodeSet, RxPacket, Syndrome};

/// The time of a poll.
#[derive(Clone, Copy, Debug, Default)]
pub struct PollTime {
    now: Nanos,
    /// The time since the previous poll, which bounds how long packets waited for this one.
    poll_gap: Nanos,
}

impl PollTime {
    /// The poll that follows this one.
    #[inline]
    pub fn next(self, now: Duration) -> Self {
        Self { now: nanos(now), poll_gap: nanos(now).saturating_sub(self.now) }
    }
}

impl<T> Transport<T> {
    /// Handles a multipath packet. Returns whether it was in sequence, or `None` if it is
    /// malformed, a fragment or an MTU probe. `place` is as for [`crate::transport::Requester::handle_response`].
    ///
    /// Finished requests must be taken with [`Transport::poll_finished`] before the next turn.
    #[inline(always)]
    pub fn handle(
        &mut self,
        poll_time: PollTime,
        RxPacket { header, payload, congested, .. }: &RxPacket<'_>,
        host: &mut impl Host,
        place: impl FnOnce(&mut T, usize, &[u8]) -> bool,
    ) -> Option<bool> {
        let (Opcode { kind, last, .. }, now) = (header.opcode, poll_time.now);
        let (report, payload) = Report::split(header, payload)?;
        if header.opcode.set == OpcodeSet::Standard {
            return None;
        } else if let Some(report) = &report {
            self.handle_report(poll_time, header, report, payload, host.stats())?;
        }
        self.reported = None;
        self.is_suspended = false;
        self.ack.marked |= congested;
        let mut wanted_by = now;
        let in_sequence = match kind {
            Kind::Ack if !header.ack_request => return report.map(|_| true),
            Kind::Ack => report.is_some(),
            Kind::MtuProbe | Kind::Fragment => return None,
            Kind::ReadResponse | Kind::AtomicAck => {
                let had_early = self.requester.responses.has_early();
                let ahead = self.requester.on_response(header, payload, place);
                ahead.inspect(|_| self.sender.on_progress()) == Some(0) && !had_early
            }
            _ => {
                // A program may watch its memory for a write, and reply to that too.
                if last && matches!(kind, Kind::Send | Kind::Write) {
                    wanted_by = self.ack.on_message(now);
                }
                self.responder.on_request(header, payload, host)
            }
        };
        // Even an urgent ACK waits for an expected reply, as a frame of its own costs more.
        self.ack.owe(match header.ack_request || report.is_some_and(|report| report.urgent) {
            _ if !in_sequence => now,
            true => wanted_by,
            false => now + nanos(ACK_DELAY),
        });
        Some(in_sequence)
    }

    /// Handles a probe of the path MTU, or the answer to one of ours. `len` is its payload's.
    pub fn handle_mtu_probe(&mut self, header: &Header, len: usize) {
        self.sender.on_mtu_probe(header, len);
    }

    fn handle_report(
        &mut self,
        PollTime { now, poll_gap }: PollTime,
        header: &Header,
        report: &Report,
        payload: &[u8],
        stats: &mut RequesterStats,
    ) -> Option<()> {
        let is_ack = header.opcode.kind == Kind::Ack;
        let maps = if is_ack { SackBitmap::parse_both(payload)? } else { Default::default() };
        let [requests, responses] = &self.sender.spaces;
        let [done, answered] = report.expected;
        let (done, answered) =
            (done.count_near(requests.first), answered.count_near(responses.first));
        if done > requests.next || answered > responses.next {
            return None;
        }
        if !is_ack || header.ack_request {
            self.ack.on_stamp(now, poll_gap, report.stamp);
            self.sender.paths.follow(self.ack.path);
        }
        if self.requester.failure.is_some() {
            return Some(());
        }
        let (is_current, is_pending) = (done >= requests.first, done < requests.next);
        if is_current {
            self.requester.on_credit(report.credit, done > requests.first);
        }
        self.sender.on_report((now, poll_gap), report, [done, answered], maps, stats);
        self.responder.on_acknowledged(answered);
        if is_ack && header.msn != 0 {
            self.sender.paths.steer(header.msn as u16);
        }
        if is_ack && is_current && is_pending {
            self.handle_syndrome(now, header.syndrome, done, stats);
        }
        Some(())
    }

    fn handle_syndrome(
        &mut self,
        now: Nanos,
        syndrome: Syndrome,
        count: u64,
        stats: &mut RequesterStats,
    ) {
        let failure = match syndrome {
            Syndrome::Ack | Syndrome::SequenceError => return,
            Syndrome::ReceiverNotReady(delay) => {
                stats.rnr_naks += 1;
                self.sender.on_answer();
                return self.requester.on_rnr_nak(now, delay, count);
            }
            Syndrome::InvalidRequest => Failure::InvalidRequest,
            Syndrome::AccessError => Failure::AccessDenied,
            Syndrome::RemoteError => Failure::RemoteError,
        };
        self.requester.failure = Some((failure, count));
    }
}
