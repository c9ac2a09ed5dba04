//! Spreads a window over its round trip, so that it does not hit a router's queue all at once.

use crate::tcp::settings::{MILLISECOND, Micros};

/// What the rate gives in this time may go back to back. So a path with a shorter round trip is not
/// paced at all.
const QUANTUM: Micros = MILLISECOND;
/// As may this many segments, which is the initial window.
const BURST: u32 = 10;
const NANOS: u64 = 1000;

#[derive(Default)]
pub struct Pacer {
    /// When all that has been sent would have left at the pacing rate, in nanoseconds.
    busy_until: u64,
    /// When the next segment may go.
    release_at: Micros,
}

/// A window of `cwnd` bytes in each `rtt`.
pub struct Rate {
    pub cwnd: u32,
    pub rtt: Micros,
    pub is_in_slow_start: bool,
}

impl Rate {
    /// The gains are Linux's. They leave room for the window to grow.
    fn nanos_for(&self, bytes: u32) -> u64 {
        let gain_in_tenths = if self.is_in_slow_start { 20 } else { 12 };
        u64::from(bytes) * self.rtt * 10 * NANOS / (u64::from(self.cwnd.max(1)) * gain_in_tenths)
    }
}

impl Pacer {
    #[inline(always)]
    pub fn release_at(&self) -> Micros {
        self.release_at
    }

    #[inline(always)]
    pub fn on_send(&mut self, len: u32, mss: u32, rate: &Rate, now: Micros) {
        if rate.rtt > QUANTUM {
            self.busy_until = self.busy_until.max(now * NANOS) + rate.nanos_for(len);
            let credit = rate.nanos_for((BURST - 1) * mss).max(QUANTUM * NANOS);
            self.release_at = self.busy_until.saturating_sub(credit) / NANOS;
        }
    }
}
