//! RACK's reordering window (RFC 8985 section 6.2, step 4): how long a segment that others have
//! overtaken is waited for. `scoreboard` has the other steps.

use super::rtt::Rtt;
use crate::tcp::settings::Micros;

/// The segments that must overtake one for it to count as lost at once (RFC 5681's DupThresh).
pub const DUPLICATE_THRESHOLD: u32 = 3;
/// The recoveries for which a widened window is kept.
const PERSIST: u8 = 16;

#[derive(Default)]
pub struct ReorderWindow {
    /// Whether a segment has ever arrived late without being retransmitted.
    pub has_seen_reordering: bool,
    /// The quarters of the least round trip that have been added to the first.
    extra_quarters: u8,
    persist: u8,
    /// RACK.dsack_round: the window is widened again only once this is acknowledged.
    round_end: u64,
}

impl ReorderWindow {
    pub fn get(&self, rtt: &Rtt, is_recovering: bool, sacked_segments: u32) -> Micros {
        if !self.has_seen_reordering && (is_recovering || sacked_segments >= DUPLICATE_THRESHOLD) {
            return 0;
        }
        (rtt.least() * (1 + Micros::from(self.extra_quarters)) / 4).min(rtt.smoothed())
    }

    /// A retransmission was needless, so the window was too narrow.
    pub fn widen(&mut self, unacked: u64, next: u64) {
        self.has_seen_reordering = true;
        if unacked >= self.round_end {
            self.round_end = next;
            self.extra_quarters = self.extra_quarters.saturating_add(1);
            self.persist = PERSIST;
        }
    }

    pub fn on_recovery(&mut self) {
        self.persist = self.persist.saturating_sub(1);
        if self.persist == 0 {
            self.extra_quarters = 0;
        }
    }
}
