//! The round-trip time and the retransmission timeout (RFC 6298).

use crate::tcp::settings::{Micros, SECOND};

/// The timeout before the first sample (section 2.1).
pub const INITIAL_RTO: Micros = SECOND;
const LONGEST: Micros = 120 * SECOND;

#[derive(Default)]
pub struct Rtt {
    /// SRTT times 8, or 0 before the first sample. The factors keep small changes from rounding away.
    smoothed: u32,
    /// RTTVAR times 4. Before the first sample, the least timeout.
    variation: u32,
    least: u32,
}

impl Rtt {
    #[inline(always)]
    pub fn sample(&mut self, rtt: Micros) {
        let rtt = rtt.clamp(1, LONGEST) as u32;
        if self.smoothed == 0 {
            *self = Self { smoothed: 8 * rtt, variation: 2 * rtt, least: rtt };
            return;
        }
        let smoothed = self.smoothed / 8;
        self.variation = self.variation - self.variation / 4 + smoothed.abs_diff(rtt);
        self.smoothed = self.smoothed - smoothed + rtt;
        self.least = self.least.min(rtt);
    }

    /// Section 5.7: a SYN that timed out may mean a round trip longer than the initial timeout.
    pub fn on_untimed_handshake(&mut self) {
        self.variation = 3 * SECOND as u32;
    }

    /// SRTT, or 0 before the first sample.
    #[inline(always)]
    pub fn smoothed(&self) -> Micros {
        (self.smoothed / 8).into()
    }

    pub fn least(&self) -> Micros {
        self.least.into()
    }

    /// As in Linux, `min_rto` bounds the margin over SRTT and not the sum, so that a long, steady
    /// path has a margin too.
    #[inline(always)]
    pub fn timeout(&self, min_rto: Micros) -> Micros {
        if self.smoothed == 0 {
            return INITIAL_RTO.max(min_rto).max(self.variation.into());
        }
        self.smoothed() + min_rto.max(self.variation.into())
    }
}
