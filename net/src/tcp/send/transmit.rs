//! What to send next: a probe, then what was lost, then new data.

use std::ops::Range;

use super::congestion::Phase;
use super::pacing::Rate;
use super::sender::Sender;
use crate::tcp::context::Context;
use crate::tcp::segment::Flags;
use crate::tcp::settings::NEVER;

/// With this many segments unacknowledged, a short one waits to be joined by later writes. There is
/// no other trace of Nagle's algorithm.
const MAX_SHORT_SEGMENTS: usize = 1024;

/// A segment that is about to be sent.
pub struct Outgoing<'a> {
    pub payload: &'a [u8],
    pub flags: Flags,
    pub is_ecn_capable: bool,
}

impl Sender {
    /// The sequence numbers of the next segment, if the windows and pacing allow one.
    #[inline(always)]
    pub fn next_segment(&mut self, cx: &Context<'_>) -> Option<Range<u64>> {
        let has_lost = self.scoreboard.as_ref().is_some_and(|board| board.has_lost());
        if self.probe.is_due {
            return self.next_probe();
        }
        let range = if has_lost { self.next_lost()? } else { self.next_new(cx)? };
        // A probe for a larger MTU counts as an ordinary segment, or it might never fit.
        let len = ((range.end - range.start) as u32).min(self.path_mtu.mss());
        let pipe = self.pipe();
        if pipe > 0 && pipe + len > self.congestion.cwnd {
            return None;
        }
        if self.pacer.release_at() > cx.now {
            self.resume_at = self.pacer.release_at();
            return None;
        }
        Some(range)
    }

    /// The bytes in flight. Without SACK, each duplicate acknowledgement stands for a segment.
    #[inline(always)]
    pub(super) fn pipe(&self) -> u32 {
        self.scoreboard.as_ref().map_or(0, |board| {
            board.pipe.saturating_sub(board.duplicate_acks.saturating_mul(self.path_mtu.mss()))
        })
    }

    #[inline(always)]
    fn next_new(&mut self, cx: &Context<'_>) -> Option<Range<u64>> {
        if !self.has_unsent() {
            return None;
        }
        let is_open = self.congestion.phase == Phase::Open;
        let limit = if is_open { self.path_mtu.limit(cx.now) } else { self.path_mtu.mss() };
        let range = self.fit(limit);
        if range.is_none() && self.timeout_at == NEVER {
            self.restart_timeout(cx); // The update that opens the window may be lost.
        }
        range
    }

    /// Up to `limit` new bytes that the peer's window has room for, and the FIN if they are the last.
    #[inline(always)]
    fn fit(&self, limit: u32) -> Option<Range<u64>> {
        let unsent = self.end.checked_sub(self.next)?;
        let usable = (self.unacked + u64::from(self.window)).saturating_sub(self.next);
        let len = unsent.min(usable).min(limit.into());
        if len < self.path_mtu.mss().into()
            && let Some(board) = &self.scoreboard
        {
            // RFC 9293 section 3.8.6.2.1: a sliver of window is not worth a segment while an
            // acknowledgement that may widen it is on its way.
            let is_silly = len < unsent && len < u64::from(self.max_window / 2);
            if is_silly || board.len() >= MAX_SHORT_SEGMENTS {
                return None;
            }
        }
        let fin = self.is_shut_down && len == unsent && len < usable;
        Some(self.next..self.next + len + u64::from(fin)).filter(|range| !range.is_empty())
    }

    #[cold]
    fn next_lost(&mut self) -> Option<Range<u64>> {
        let lost = self.scoreboard.as_mut()?.first_lost()?;
        // The first segment goes even into a window that has shrunk, and then serves as its probe.
        let is_allowed = lost.start < self.unacked + u64::from(self.window.max(1));
        is_allowed.then(|| self.within_mss(lost))
    }

    /// RFC 8985 section 7.3. New data is best, since it cannot be wasted.
    #[cold]
    fn next_probe(&mut self) -> Option<Range<u64>> {
        let new = self.fit(self.path_mtu.mss()).filter(|_| self.has_sack);
        let probe = new
            .or_else(|| Some(self.within_mss(self.scoreboard.as_ref()?.to_probe(self.has_sack)?)));
        self.probe.is_due = probe.is_some();
        probe
    }

    fn within_mss(&self, range: Range<u64>) -> Range<u64> {
        let limit = range.start + u64::from(self.path_mtu.mss());
        if range.end.min(self.end) <= limit { range } else { range.start..limit }
    }

    #[inline(always)]
    pub fn outgoing(&self, range: &Range<u64>) -> Outgoing<'_> {
        let (bytes, data_end) = (self.buffer.as_slice(), range.end.min(self.end));
        let offset = |seq| bytes.len() - (self.end - seq) as usize;
        let payload = &bytes[offset(range.start)..offset(data_end)];
        // RFC 3168 section 6.1.5: a retransmission is not ECN-capable.
        let is_ecn_capable = self.has_ecn && range.start == self.next && !payload.is_empty();
        let mut flags = Flags::ACK;
        flags.set(Flags::PSH, data_end == self.end && !payload.is_empty());
        flags.set(Flags::FIN, range.end > self.end);
        flags.set(Flags::CWR, self.owes_cwr && is_ecn_capable);
        Outgoing { payload, flags, is_ecn_capable }
    }

    /// Records that the segment from [`Sender::next_segment`] went out, with this `timestamp`.
    #[inline(always)]
    pub fn on_sent(&mut self, range: Range<u64>, timestamp: u32, cx: &mut Context<'_>) {
        let (len, mss) = ((range.end - range.start) as u32, self.path_mtu.mss());
        if range.start < self.next {
            self.on_retransmitted(&range, timestamp, cx);
        } else {
            let is_first = self.scoreboard.is_none();
            let board = self.scoreboard.get_or_insert_with(|| cx.pools.scoreboards.take());
            board.on_send(range.start, len, cx.now);
            self.in_use = board.pipe;
            self.next = range.end;
            self.owes_cwr = false;
            if is_first {
                self.restart_timeout(cx);
            }
            if range.end.min(self.end) - range.start > mss.into() {
                self.path_mtu.on_probe(range.start..range.end.min(self.end));
            }
        }
        if self.probe.is_due {
            self.on_probe_sent(cx);
        }
        if self.congestion.phase != Phase::Loss {
            self.probe.arm(self.rtt.smoothed(), cx.now);
        }
        self.congestion.on_send(len);
        if cx.settings.pacing {
            self.pacer.on_send(len, mss, &self.rate(), cx.now);
        }
    }

    /// During a reduction the congestion window follows the pipe, and acknowledgements set the pace.
    #[inline(always)]
    fn rate(&self) -> Rate {
        let is_open = self.congestion.phase == Phase::Open;
        Rate {
            cwnd: self.congestion.cwnd,
            rtt: if is_open { self.rtt.smoothed() } else { 0 },
            is_in_slow_start: self.congestion.is_in_slow_start(),
        }
    }

    #[cold]
    fn on_retransmitted(&mut self, range: &Range<u64>, timestamp: u32, cx: &Context<'_>) {
        if let Some(board) = &mut self.scoreboard {
            board.on_retransmit(range, cx.now);
            self.in_use = board.pipe;
        }
        self.congestion.on_retransmit((range.end - range.start) as u32, timestamp);
        self.path_mtu.on_retransmit(range, cx.now);
        if self.probe.is_due {
            let is_unjudged = self.congestion.phase < Phase::Recovery;
            self.probe.await_verdict(is_unjudged.then_some(range.end));
        }
        cx.counters.retrans.add(1);
    }

    #[cold]
    fn on_probe_sent(&mut self, cx: &Context<'_>) {
        self.probe.is_due = false;
        if self.probe.unanswered == 0 {
            self.restart_timeout(cx);
        }
        self.probe.unanswered += 1;
        cx.counters.loss_probes.add(1);
    }
}
