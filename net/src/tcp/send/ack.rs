//! What an acknowledgement means to the sender.

use std::ops::Range;

use super::congestion::Phase;
use super::probe::Verdict;
use super::rack::DUPLICATE_THRESHOLD;
use super::scoreboard::Delivery;
use super::sender::Sender;
use crate::tcp::context::Context;
use crate::tcp::segment::{Flags, Segment, extend};
use crate::tcp::settings::{MILLISECOND, Micros, NEVER, SECOND};

/// What an acknowledgement says, besides which bytes it delivers.
struct Ack {
    /// The bytes by which SND.UNA moved.
    advance: u32,
    /// As RFC 5681 section 2 defines it.
    is_duplicate: bool,
    is_marked: bool,
    echo: Option<u32>,
    /// A D-SACK block.
    duplicate: Option<Range<u64>>,
}

impl Sender {
    /// Takes the acknowledgement and the window of a segment. `seq` and `ack` are its numbers, and
    /// `ack` is from SND.UNA to SND.NXT. `clock` gives the timestamp that we would send now.
    #[inline(always)]
    pub fn on_ack(
        &mut self,
        segment: &Segment<'_>,
        [seq, ack]: [u64; 2],
        clock: impl Fn() -> u32,
        cx: &mut Context<'_>,
    ) {
        let advance = (ack - self.unacked) as u32;
        let window_before = self.window;
        self.update_window(segment, seq, advance > 0, cx);
        let mut delivery = Delivery {
            now: cx.now,
            least_rtt: self.rtt.least(),
            echoed_by: NEVER,
            bytes: 0,
            sent_at: NEVER,
            has_retransmitted: false,
            has_reordered: false,
        };
        let mut is_usual = self.congestion.phase == Phase::Open
            && !self.probe.awaits_verdict()
            && !segment.has_options()
            && !segment.has(Flags::ECE);
        let echo = segment.timestamps.map(|timestamps| timestamps.echo);
        if let Some(board) = &mut self.scoreboard {
            if board.is_disordered() || (advance == 0 && !self.has_sack) {
                is_usual = false;
                if let Some(echo) = echo.filter(|_| advance > 0) {
                    let age = Micros::from(clock().wrapping_sub(echo)) * MILLISECOND;
                    delivery.echoed_by =
                        (cx.now + 1).next_multiple_of(MILLISECOND).saturating_sub(age + 1);
                }
            }
            board.acknowledge(ack, &mut delivery);
        }
        if advance > 0 {
            self.advance(ack, cx);
        }
        let echoed_by = delivery.echoed_by;
        if is_usual {
            self.sample_rtt(&delivery, echoed_by, cx);
            self.grow(advance, cx);
        } else {
            let duplicate = self.take_sack_blocks(segment, &mut delivery);
            self.sample_rtt(&delivery, echoed_by, cx);
            let is_duplicate = advance == 0
                && segment.sequence_len() == 0
                && self.window == window_before
                && !segment.has_options();
            let is_marked = self.has_ecn && segment.has(Flags::ECE) && !segment.has(Flags::SYN);
            self.recover(&Ack { advance, is_duplicate, is_marked, echo, duplicate }, &delivery, cx);
        }
        self.update_timers(advance > 0, delivery.bytes > 0, cx);
    }

    /// RFC 9293 section 3.10.7.4, with Linux's care that a reordered update does not shrink it.
    #[inline(always)]
    fn update_window(
        &mut self,
        segment: &Segment<'_>,
        seq: u64,
        has_advanced: bool,
        cx: &Context<'_>,
    ) {
        let shift = if segment.has(Flags::SYN) { 0 } else { self.shift };
        let window = u32::from(segment.window) << shift;
        let is_wider_or_closed = window > self.window || window == 0;
        if has_advanced || seq > self.window_seq || (seq == self.window_seq && is_wider_or_closed) {
            if self.window == 0 && window > 0 {
                self.on_window_opened(cx);
            }
            self.window = window;
            self.max_window = self.max_window.max(window);
            self.window_seq = seq;
        }
    }

    /// The wait was for the peer's program, and says nothing about the path.
    #[cold]
    fn on_window_opened(&mut self, cx: &Context<'_>) {
        self.backoff = 0;
        self.progress_at = cx.now;
        self.timeout_at = NEVER;
        if self.scoreboard.is_some() {
            self.restart_timeout(cx);
        }
    }

    #[inline(always)]
    fn advance(&mut self, ack: u64, cx: &mut Context<'_>) {
        let bytes = (ack.min(self.end) - self.unacked) as usize;
        self.buffer.consume(bytes, &mut cx.pools.blocks);
        self.unacked = ack;
        self.progress_at = cx.now;
        self.path_mtu.on_ack(ack, cx.now);
        cx.counters.bytes_acked.add(bytes);
    }

    /// Karn's rule (RFC 6298 section 3): a retransmitted segment is timed only by the timestamp that
    /// is echoed. The backoff lasts until there is a sample.
    #[inline(always)]
    fn sample_rtt(&mut self, delivery: &Delivery, echoed_by: Micros, cx: &Context<'_>) {
        if delivery.has_retransmitted {
            if echoed_by == NEVER {
                return;
            }
            // Below a few ticks, the clock is too coarse to improve an estimate that is as low.
            let age = cx.now.saturating_sub(echoed_by).max(self.rtt.least());
            let is_telling = age.max(self.rtt.smoothed()) >= 4 * MILLISECOND && age < 60 * SECOND;
            if is_telling && self.congestion.phase == Phase::Loss {
                self.sample_after_timeout(age, cx);
            }
        } else if delivery.sent_at != NEVER && self.backoff > 0 {
            self.sample_after_timeout(cx.now - delivery.sent_at, cx);
        } else if delivery.sent_at != NEVER {
            self.rtt.sample(cx.now - delivery.sent_at);
        } else {
            return;
        }
        self.backoff = 0;
        cx.counters.rtt_us.set(self.rtt.smoothed());
    }

    /// If only the acknowledgements were lost, such a sample is the whole wait. Taken at its word, it
    /// would lengthen the next wait, and so the next sample. So it counts for at most one timeout,
    /// which still lets the estimate follow a path that has become slower.
    #[cold]
    fn sample_after_timeout(&mut self, rtt: Micros, cx: &Context<'_>) {
        self.rtt.sample(rtt.min(self.rtt.timeout(cx.settings.min_rto)));
    }

    #[inline(always)]
    fn grow(&mut self, acked: u32, cx: &Context<'_>) {
        if acked > 0 {
            let mss = self.path_mtu.mss();
            self.congestion.grow(acked, self.in_use, mss, self.rtt.smoothed(), cx.now);
            self.publish(cx);
        }
    }

    #[inline(always)]
    pub fn publish(&self, cx: &Context<'_>) {
        cx.counters.cwnd_bytes.set(self.congestion.cwnd.into());
        cx.counters.mss.set(self.path_mtu.mss().into());
    }

    /// Marks what the blocks cover, and returns the first if it reports a duplicate (RFC 2883).
    #[inline(never)]
    fn take_sack_blocks(
        &mut self,
        segment: &Segment<'_>,
        delivery: &mut Delivery,
    ) -> Option<Range<u64>> {
        let mut blocks: [Range<u64>; 4] = Default::default();
        for (block, edges) in blocks.iter_mut().zip(segment.sack_blocks().filter(|_| self.has_sack))
        {
            let [start, end] = edges.map(|edge| extend(edge, self.unacked));
            if start < end && end <= self.next {
                *block = start..end;
            }
        }
        let [first, second, ..] = &blocks;
        let is_in_second = second.start <= first.start && first.end <= second.end;
        let is_duplicate = !first.is_empty() && (first.end <= self.unacked || is_in_second);
        let duplicate = is_duplicate.then(|| std::mem::take(&mut blocks[0]));
        if let Some(board) = &mut self.scoreboard {
            board.sack(blocks, delivery);
        }
        duplicate
    }

    /// Everything that follows from loss, reordering or an ECN mark.
    #[inline(never)]
    fn recover(&mut self, ack: &Ack, delivery: &Delivery, cx: &Context<'_>) {
        self.reorder_window.has_seen_reordering |= delivery.has_reordered;
        self.path_mtu.on_delivery(delivery.bytes);
        let duplicate_end = ack.duplicate.as_ref().map(|block| block.end);
        let verdict = self.probe.judge(self.unacked, duplicate_end, ack.is_duplicate);
        if verdict == Some(Verdict::Spurious) {
            cx.counters.spurious_probes.add(1);
        } else {
            self.undo_if_needless(ack, delivery);
        }
        let was_reducing = self.congestion.phase != Phase::Open;
        if verdict == Some(Verdict::Repaired) {
            self.respond(Phase::Reducing);
        }
        self.congestion.leave_if_done(self.unacked);
        // The peer repeats ECE until it sees our CWR, so this one may be about the last flight.
        if ack.is_marked {
            if !was_reducing && !self.owes_cwr {
                self.respond(Phase::Reducing);
                self.congestion.leave_if_done(self.unacked);
            }
            self.congestion.forbid_undo();
        }
        let mut is_safe = ack.advance > 0;
        let delivered = if self.has_sack {
            is_safe &= !self.detect_losses(cx.now);
            delivery.bytes
        } else {
            self.count_duplicates(ack)
        };
        match self.congestion.phase {
            Phase::Reducing | Phase::Recovery => {
                self.congestion.reduce(delivered, is_safe, self.pipe(), self.path_mtu.mss());
            }
            // RFC 5681 section 3.2: a duplicate lets a new segment go, and does not change the window.
            Phase::Open | Phase::Loss if !ack.is_marked && ack.advance > 0 => {
                self.grow(delivered, cx);
            }
            Phase::Open | Phase::Loss => {}
        }
        self.publish(cx);
    }

    fn undo_if_needless(&mut self, ack: &Ack, delivery: &Delivery) {
        let by_duplicate = ack.duplicate.as_ref().is_some_and(|block| {
            if self.congestion.phase != Phase::Loss {
                self.reorder_window.widen(self.unacked, self.next);
            }
            self.congestion.is_disproved_by_duplicate(block)
        });
        let echo = ack.echo.filter(|_| ack.advance > 0 && delivery.has_retransmitted);
        let by_echo = echo.is_some_and(|echo| self.congestion.is_disproved_by_echo(echo));
        // What seemed lost may be acknowledged later in the same burst, before it can be sent again.
        let by_arrival = self.congestion.awaits_retransmission()
            && self.scoreboard.as_ref().is_some_and(|board| !board.has_lost());
        if by_duplicate || by_echo || by_arrival {
            self.congestion.undo();
            if let Some(board) = &mut self.scoreboard {
                board.undo_losses();
            }
        }
    }

    pub(super) fn respond(&mut self, phase: Phase) {
        if self.congestion.phase == Phase::Open {
            self.owes_cwr = self.has_ecn;
        }
        if phase >= Phase::Recovery && self.congestion.phase < Phase::Recovery {
            self.probe.await_verdict(None);
            self.reorder_window.on_recovery();
        }
        self.congestion.enter(phase, self.unacked..self.next, self.path_mtu.mss());
    }

    /// Returns whether it found any that tell of congestion.
    pub(super) fn detect_losses(&mut self, now: Micros) -> bool {
        let Some(board) = &mut self.scoreboard else { return false };
        let is_recovering = self.congestion.phase >= Phase::Recovery;
        let window = self.reorder_window.get(&self.rtt, is_recovering, board.sacked_segments);
        let is_congested;
        (is_congested, self.reorder_at) = board.detect_losses(window, self.path_mtu.mss(), now);
        if is_congested {
            self.respond(Phase::Recovery);
        }
        is_congested
    }

    /// NewReno (RFC 6582), for a peer without SACK. Returns an estimate of the bytes delivered.
    fn count_duplicates(&mut self, ack: &Ack) -> u32 {
        let (mss, phase) = (self.path_mtu.mss(), self.congestion.phase);
        let Some(board) = &mut self.scoreboard else { return ack.advance };
        let mut delivered = ack.advance;
        if ack.is_duplicate && phase != Phase::Loss && (board.duplicate_acks as usize) < board.len()
        {
            board.duplicate_acks += 1;
            delivered = mss;
        } else if ack.advance > 0 {
            // All but the first of these segments were counted when their duplicates came.
            let counted = board.duplicate_acks.min((ack.advance - 1) / mss);
            board.duplicate_acks =
                if phase == Phase::Recovery { board.duplicate_acks - counted } else { 0 };
            delivered -= counted * mss;
        }
        let is_partial_ack = phase == Phase::Recovery && ack.advance > 0;
        if (is_partial_ack || board.duplicate_acks >= DUPLICATE_THRESHOLD) && board.lose_first() {
            self.respond(Phase::Recovery);
        }
        delivered
    }

    /// RFC 6298 section 5, and RFC 8985 section 7.2.
    #[inline(always)]
    fn update_timers(&mut self, has_advanced: bool, has_delivered: bool, cx: &mut Context<'_>) {
        if has_delivered {
            self.probe.on_delivery();
        }
        if self.unacked == self.next {
            if has_advanced {
                self.go_idle(cx.pools);
            }
            return;
        }
        if has_advanced {
            self.restart_timeout(cx);
        }
        if has_delivered && self.congestion.phase != Phase::Loss {
            self.probe.arm(self.rtt.smoothed(), cx.now);
        }
    }
}
