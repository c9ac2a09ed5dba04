//! SEGMENT ARRIVES (RFC 9293 section 3.10.7), with the checks of RFC 5961 and RFC 7323.

use super::tcb::{Connection, Owed, Owner, timestamp};
use crate::tcp::context::Context;
use crate::tcp::icmp::{IcmpError, Kind};
use crate::tcp::segment::{Flags, Segment, extend, initial, is_before};
use crate::tcp::settings::{MILLISECOND, Micros, SECOND};
use crate::tcp::state::{Failure, State};

/// The least time between two answers to bad segments without data (RFC 5961 section 7). The limit
/// is each connection's own, since a shared one is a side channel (CVE-2016-5696).
const CHALLENGE_INTERVAL: Micros = 10 * MILLISECOND;
/// After this long, the peer's timestamps may have wrapped (RFC 7323 section 5.5).
const PAWS_IDLE: Micros = 24 * 24 * 3600 * SECOND;
/// How soon a SYN is repeated after we have reset the peer's stale connection.
const REDIAL: Micros = MILLISECOND;

/// What the stack must send for a segment.
#[derive(PartialEq, Eq)]
pub enum Reply {
    Nothing,
    Reset,
}

impl Connection {
    /// The steps are those of section 3.10.7.4.
    #[inline(never)]
    pub fn receive(&mut self, segment: &Segment<'_>, cx: &mut Context<'_>) -> Reply {
        cx.counters.segs_in.add(1);
        if self.state == State::SynSent {
            return self.receive_in_syn_sent(segment, cx);
        }

        // First, the timestamp and the sequence number.
        let seq = extend(segment.seq, self.receiver.next);
        if self.fails_paws(segment, cx.now)
            || !self.receiver.is_acceptable(seq, segment.sequence_len())
        {
            self.reject(segment, seq, cx.now);
            return Reply::Nothing;
        }

        // Second and fourth, RST and SYN.
        if segment.flags & (Flags::RST | Flags::SYN | Flags::ACK) != Flags::ACK
            && !self.passes_control(segment, seq, cx)
        {
            return Reply::Nothing;
        }

        // Fifth, the acknowledgement.
        let ack = extend(segment.ack, self.sender.unacked);
        if self.state == State::SynReceived {
            if ack != self.sender.next {
                return Reply::Reset;
            }
            self.establish(cx);
        }
        // RFC 5961 section 5: a blind attacker has to guess this number too.
        if ack > self.sender.next || ack + u64::from(self.sender.max_window) < self.sender.unacked {
            self.challenge(cx.now);
            return Reply::Nothing;
        }
        self.accept_segment(segment, seq, ack, cx);
        Reply::Nothing
    }

    /// The rest, for a segment that has passed every check.
    #[inline(always)]
    fn accept_segment(&mut self, segment: &Segment<'_>, seq: u64, ack: u64, cx: &mut Context<'_>) {
        self.heard_at = cx.now;
        self.unanswered = 0;
        if let (Some(recent), Some(timestamps)) = (&mut self.recent_timestamp, segment.timestamps)
            && seq <= self.receiver.acked
        {
            *recent = timestamps.value;
        }
        if ack >= self.sender.unacked {
            let (offset, now) = (self.timestamp_offset, cx.now);
            self.sender.on_ack(segment, [seq, ack], || timestamp(offset, now), cx);
        }
        if self.sender.has_ecn {
            self.echoes_congestion &= !segment.has(Flags::CWR);
            if segment.is_marked {
                self.echoes_congestion = true;
                self.receiver.ack_at = 0;
            }
        }

        // Seventh and eighth, the data and the FIN.
        let fin = segment.has(Flags::FIN);
        if fin || !segment.payload.is_empty() {
            let before = self.receiver.next;
            self.receiver.receive(
                seq + u64::from(segment.has(Flags::SYN)),
                segment.payload,
                fin,
                cx,
            );
            if self.receiver.next > before {
                self.owed |= Owed::NEWS;
                self.arrived = segment.arrived;
            } else if seq < before {
                self.owed |= Owed::NEXT_HOP; // As in `reject`.
            }
        }
        // Waking a writer for every few bytes of room would have it write as few.
        if self.awaits_room && self.sender.buffered() <= cx.settings.window as usize / 4 * 3 {
            self.awaits_room = false;
            self.owed |= Owed::NEWS;
        }
        if self.state != State::Established
            || self.receiver.is_finished()
            || self.owner == Owner::Nobody
        {
            self.advance_close(fin, cx);
        }
    }

    /// The transitions of section 3.6.
    #[inline(never)]
    fn advance_close(&mut self, has_fin: bool, cx: &mut Context<'_>) {
        let before = self.state;
        if self.owner == Owner::Nobody {
            self.discard_input(cx);
        }
        match (self.state, self.sender.is_fin_acked(), self.receiver.is_finished()) {
            (State::Established, _, true) => self.state = State::CloseWait,
            (State::FinWait1, false, true) => self.state = State::Closing,
            (State::FinWait1, true, false) => {
                self.state = State::FinWait2;
                if self.owner == Owner::Nobody {
                    self.state_at = cx.now + cx.settings.timeout;
                }
            }
            (State::FinWait1 | State::FinWait2 | State::Closing, true, true) => {
                self.enter_time_wait(cx.now)
            }
            (State::TimeWait, ..) if has_fin => self.enter_time_wait(cx.now),
            (State::LastAck, true, _) => self.close(cx.pools),
            _ => {}
        }
        if self.state != before {
            self.owed |= Owed::NEWS;
        }
    }

    /// Protection against wrapped sequence numbers (RFC 7323 section 5.3).
    #[inline(always)]
    fn fails_paws(&self, segment: &Segment<'_>, now: Micros) -> bool {
        matches!((segment.timestamps, self.recent_timestamp), (Some(new), Some(recent)) if is_before(new.value, recent))
            && !segment.has(Flags::RST)
            && now - self.heard_at < PAWS_IDLE
    }

    /// Answers a segment that is not acceptable. A keep-alive and a window probe are such segments.
    #[cold]
    fn reject(&mut self, segment: &Segment<'_>, seq: u64, now: Micros) {
        if segment.has(Flags::RST) {
            return;
        }
        let end = seq + segment.sequence_len();
        if segment.has(Flags::SYN) || seq == end {
            return self.challenge(now);
        }
        // A peer that repeats old data has not seen our acknowledgement, perhaps for a new router.
        if end <= self.receiver.next {
            self.receiver.note_duplicate(seq..end);
            self.owed |= Owed::NEXT_HOP;
        }
        self.receiver.ack_at = 0;
    }

    /// An acknowledgement, which a real peer that has lost its state answers with an exact reset.
    #[cold]
    fn challenge(&mut self, now: Micros) {
        if now >= self.challenge_at {
            self.challenge_at = now + CHALLENGE_INTERVAL;
            self.receiver.ack_at = 0;
        }
    }

    /// Handles RST, SYN and a missing ACK. Returns whether to go on with the segment.
    #[cold]
    fn passes_control(&mut self, segment: &Segment<'_>, seq: u64, cx: &mut Context<'_>) -> bool {
        if segment.has(Flags::RST) {
            // RFC 5961 section 3: only the exact number resets. Some stacks use their FIN's.
            let is_exact = seq == self.receiver.next
                || (self.receiver.is_finished() && seq + 1 == self.receiver.next);
            match self.state {
                _ if !is_exact => self.challenge(cx.now),
                State::SynReceived => self.fail(Failure::Refused, cx),
                // RFC 1337 would ignore it, but a peer that dials again relies on it, as on Linux.
                State::TimeWait => self.close(cx.pools),
                _ => self.fail(Failure::Reset, cx),
            }
        } else if segment.has(Flags::SYN) {
            if self.state != State::SynReceived || seq + 1 != self.receiver.next {
                self.challenge(cx.now); // RFC 5961 section 4.
            } else if segment.has(Flags::ACK) {
                self.receiver.ack_at = 0;
                return true; // Both ends opened at once.
            } else {
                self.owed |= Owed::SYN; // Our SYN-ACK was lost.
            }
        }
        false
    }

    /// Section 3.10.7.3.
    #[cold]
    fn receive_in_syn_sent(&mut self, segment: &Segment<'_>, cx: &mut Context<'_>) -> Reply {
        if segment.has(Flags::ACK) && segment.ack != self.sender.next as u32 {
            if segment.has(Flags::RST) {
                return Reply::Nothing;
            }
            // The peer has an older connection with these ports, which the reset ends.
            if self.unanswered == 1 {
                self.state_at = self.state_at.min(cx.now + REDIAL);
            }
            return Reply::Reset;
        }
        if segment.has(Flags::RST) {
            if segment.has(Flags::ACK) {
                self.fail(Failure::Refused, cx);
            }
        } else if segment.has(Flags::SYN) && self.is_resolved {
            self.synchronize(segment.seq, &segment.offer(), segment.timestamps, cx.settings);
            if segment.has(Flags::ACK) {
                self.establish(cx);
                self.accept_segment(segment, initial(segment.seq), self.sender.next, cx);
                self.receiver.ack_at = 0;
            } else {
                self.state = State::SynReceived;
                self.owed |= Owed::SYN;
            }
        }
        Reply::Nothing
    }

    /// RFC 5927: an error counts only if it quotes a segment in flight, and ends only a handshake.
    pub fn receive_error(&mut self, error: &IcmpError, cx: &mut Context<'_>) {
        let seq = extend(error.seq, self.sender.unacked);
        match error.kind {
            Kind::TooBig { mtu } if (self.sender.unacked..self.sender.next).contains(&seq) => {
                self.sender.on_too_big(mtu, cx.now);
                self.sender.publish(cx);
            }
            _ if self.state != State::SynSent || seq + 1 != self.sender.unacked => {}
            Kind::PortUnreachable => self.fail(Failure::Refused, cx),
            Kind::Unreachable => self.fail(Failure::Unreachable, cx),
            Kind::TooBig { .. } => {}
        }
    }
}
