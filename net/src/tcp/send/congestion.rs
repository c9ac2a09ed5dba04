//! The congestion window: slow start (RFC 5681), proportional rate reduction (RFC 6937), and undoing
//! a reduction that was needless (RFC 3522 and 3708). Sizes are in bytes.

use super::cubic::{BETA, Cubic};
use crate::tcp::segment::is_before;
use crate::tcp::settings::Micros;

/// In segments (RFC 6928).
const INITIAL_WINDOW: u32 = 10;
const MAX_WINDOW: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The window may grow.
    Open,
    /// The window is being reduced, with nothing to retransmit: for an ECN mark, or a loss that a
    /// probe repaired.
    Reducing,
    /// Fast recovery.
    Recovery,
    /// Slow start after a retransmission timeout.
    Loss,
}

pub struct Congestion {
    pub cwnd: u32,
    ssthresh: u32,
    pub phase: Phase,
    /// The phase ends when this is acknowledged.
    recovery_point: u64,
    /// RecoverFS, prr_delivered and prr_out of RFC 6937.
    flight_at_start: u32,
    delivered: u32,
    sent: u32,
    /// The part of a byte by which the window has grown.
    fraction: f32,
    cubic: Cubic,
    undo: Option<Undo>,
}

/// The state before a reduction for loss, and the evidence for it.
struct Undo {
    cwnd: u32,
    ssthresh: u32,
    /// SND.UNA at the time. A duplicate from before it says nothing about this reduction.
    from: u64,
    /// The bytes retransmitted that the peer has not reported as duplicates.
    retransmitted: u32,
    /// The timestamp of the first retransmission.
    timestamp: Option<u32>,
}

impl Congestion {
    pub fn new(mss: u32) -> Self {
        Self {
            cwnd: INITIAL_WINDOW * mss,
            ssthresh: u32::MAX,
            phase: Phase::Open,
            recovery_point: 0,
            flight_at_start: 0,
            delivered: 0,
            sent: 0,
            fraction: 0.0,
            cubic: Cubic::new(),
            undo: None,
        }
    }

    pub fn is_in_slow_start(&self) -> bool {
        self.cwnd < self.ssthresh
    }

    /// Grows the window for `acked` bytes. `in_flight` is how much of it was last in use: a window
    /// that the program does not fill has not been tested, and stays as it is (RFC 7661).
    #[inline(always)]
    pub fn grow(&mut self, acked: u32, in_flight: u32, mss: u32, rtt: Micros, now: Micros) {
        if self.is_in_slow_start() {
            if 2 * in_flight > self.cwnd {
                self.cwnd = (self.cwnd + acked).min(self.ssthresh).min(MAX_WINDOW);
            }
        } else if in_flight + mss > self.cwnd {
            self.avoid_congestion(acked.into(), mss.into(), rtt, now);
        }
    }

    #[inline(never)]
    fn avoid_congestion(&mut self, acked: f64, mss: f64, rtt: Micros, now: Micros) {
        let cwnd = f64::from(self.cwnd) + f64::from(self.fraction);
        let grown = cwnd + mss * self.cubic.growth(cwnd / mss, acked / mss, rtt, now);
        self.cwnd = (grown as u32).min(MAX_WINDOW);
        self.fraction = grown.fract() as f32;
    }

    /// Responds to congestion while `flight` is unacknowledged. The window is reduced only once for
    /// each flight.
    pub fn enter(&mut self, phase: Phase, flight: std::ops::Range<u64>, mss: u32) {
        if self.phase == Phase::Open {
            let (cwnd, ssthresh, from) = (self.cwnd, self.ssthresh, flight.start);
            let undo = Undo { cwnd, ssthresh, from, retransmitted: 0, timestamp: None };
            self.undo = (phase != Phase::Reducing).then_some(undo);
            self.cubic.on_congestion(f64::from(cwnd) / f64::from(mss));
            self.ssthresh = ((f64::from(cwnd) * BETA).round() as u32).max(2 * mss);
        }
        if phase > self.phase || phase == Phase::Loss {
            self.phase = phase;
            self.recovery_point = flight.end;
            self.flight_at_start = (flight.end - flight.start).max(1) as u32;
            self.delivered = 0;
            self.sent = 0;
        }
        if phase == Phase::Loss {
            self.cwnd = mss;
            self.cubic = Cubic::new(); // RFC 9438 section 4.8.
        }
    }

    /// An ECN mark is proof of congestion, whatever became of the retransmissions.
    pub fn forbid_undo(&mut self) {
        self.undo = None;
    }

    /// Ends the phase, if all that was in flight at its start is acknowledged.
    pub fn leave_if_done(&mut self, unacked: u64) {
        if unacked >= self.recovery_point {
            if matches!(self.phase, Phase::Reducing | Phase::Recovery) {
                self.cwnd = self.ssthresh;
            }
            self.phase = Phase::Open;
        }
    }

    /// RFC 6937 section 3: the reduction is spread over a round trip, so that acknowledgements keep
    /// coming. As in Linux, the slow-start reduction bound is for an acknowledgement that `is_safe`: it
    /// moves SND.UNA and shows no further loss. Others get the conservative bound.
    pub fn reduce(&mut self, delivered: u32, is_safe: bool, pipe: u32, mss: u32) {
        self.delivered = self.delivered.saturating_add(delivered);
        let allowed = if pipe > self.ssthresh {
            let share = u64::from(self.delivered) * u64::from(self.ssthresh);
            let share = share.div_ceil(self.flight_at_start.into()).next_multiple_of(mss.into());
            share.saturating_sub(self.sent.into()).min(MAX_WINDOW.into()) as u32
        } else {
            let growth = if is_safe && delivered > 0 { mss } else { 0 };
            let limit =
                self.delivered.saturating_sub(self.sent).max(delivered).saturating_add(growth);
            limit.min(self.ssthresh - pipe)
        };
        // The fast retransmission itself never waits.
        let is_first = self.sent == 0 && self.phase == Phase::Recovery;
        self.cwnd = pipe + if is_first { allowed.max(mss) } else { allowed };
    }

    #[inline(always)]
    pub fn on_send(&mut self, len: u32) {
        self.sent = self.sent.wrapping_add(len);
    }

    pub fn on_retransmit(&mut self, len: u32, timestamp: u32) {
        if self.phase < Phase::Recovery {
            self.undo = None; // Its duplicate would be mistaken for one of the last recovery.
        } else if let Some(undo) = &mut self.undo {
            undo.retransmitted = undo.retransmitted.saturating_add(len);
            undo.timestamp.get_or_insert(timestamp);
        }
    }

    /// Takes a D-SACK block, and returns whether every retransmission has now proved needless.
    pub fn is_disproved_by_duplicate(&mut self, block: &std::ops::Range<u64>) -> bool {
        let is_evidence = |undo: &&mut Undo| undo.retransmitted > 0 && block.start >= undo.from;
        self.undo.as_mut().filter(is_evidence).is_some_and(|undo| {
            undo.retransmitted =
                undo.retransmitted.saturating_sub((block.end - block.start) as u32);
            undo.retransmitted == 0
        })
    }

    /// Whether the acknowledgement of a retransmitted segment echoes the original's timestamp.
    pub fn is_disproved_by_echo(&self, echo: u32) -> bool {
        let first = self.undo.as_ref().and_then(|undo| undo.timestamp);
        self.phase >= Phase::Recovery && first.is_some_and(|first| is_before(echo, first))
    }

    /// Whether the window was reduced for a loss, and nothing has been retransmitted since.
    pub fn awaits_retransmission(&self) -> bool {
        self.phase >= Phase::Recovery && self.undo.as_ref().is_some_and(|it| it.timestamp.is_none())
    }

    pub fn undo(&mut self) {
        if let Some(undo) = self.undo.take() {
            self.cwnd = self.cwnd.max(undo.cwnd);
            self.ssthresh = undo.ssthresh;
            self.phase = Phase::Open;
            self.cubic = Cubic::new();
        }
    }
}
