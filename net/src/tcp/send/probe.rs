//! Tail loss probes (RFC 8985 section 7).
//!
//! When the last segments of a flight are lost, nothing follows them to reveal the gap. So after
//! two round trips of silence one segment is sent, to draw an acknowledgement.
//!
//! For a lone segment the RFC adds 200 ms, in case the peer delays its acknowledgement. That is the
//! very case of a lost order, so we add 2 ms, and learn from spurious probes if a peer needs more.

use crate::tcp::receiver::ACK_DELAY;
use crate::tcp::settings::{MILLISECOND, Micros, NEVER};

const MARGIN: Micros = 2 * ACK_DELAY;
/// More than Linux's usual delay of an acknowledgement.
const MAX_PENALTY: Micros = 50 * MILLISECOND;
/// Each timely acknowledgement takes this fraction off the penalty, which halves it in 22.
const DECAY: u32 = 32;
/// The RFC allows one. With more, a probe that is lost too does not cost a whole timeout.
const MAX_PROBES: u8 = 3;

pub struct Probe {
    pub at: Micros,
    /// TLP.end_seq, if a probe was a retransmission and we do not yet know whether it was needed.
    end: Option<std::num::NonZeroU64>,
    /// What spurious probes have added to the delay.
    penalty: u32,
    /// The probes since an acknowledgement last delivered anything.
    pub unanswered: u8,
    pub is_due: bool,
}

#[derive(PartialEq, Eq)]
pub enum Verdict {
    /// The original had arrived.
    Spurious,
    /// The probe repaired a loss, which needs a congestion response.
    Repaired,
}

impl Probe {
    pub fn new() -> Self {
        Self { at: NEVER, end: None, penalty: 0, unanswered: 0, is_due: false }
    }

    /// Section 7.2. With no sample of the round trip, the retransmission timer is as soon.
    #[inline(always)]
    pub fn arm(&mut self, rtt: Micros, now: Micros) {
        let delay = (2 * rtt + MARGIN + Micros::from(self.penalty)) << self.unanswered;
        self.at = if rtt > 0 && self.unanswered < MAX_PROBES { now + delay } else { NEVER };
    }

    #[inline(always)]
    pub fn cancel(&mut self) {
        self.at = NEVER;
        self.is_due = false;
    }

    #[inline(always)]
    pub fn on_delivery(&mut self) {
        if self.unanswered == 0 {
            self.penalty -= self.penalty.div_ceil(DECAY);
        }
        self.unanswered = 0;
        self.is_due = false;
    }

    /// Records that a probe retransmitted the segment that ends at `end`, or that recovery has made
    /// the question moot.
    pub fn await_verdict(&mut self, end: Option<u64>) {
        self.end = end.and_then(std::num::NonZeroU64::new);
    }

    #[inline(always)]
    pub fn awaits_verdict(&self) -> bool {
        self.end.is_some()
    }

    /// Section 7.4.2. `duplicate_end` is that of a D-SACK block.
    pub fn judge(
        &mut self,
        ack: u64,
        duplicate_end: Option<u64>,
        is_duplicate_ack: bool,
    ) -> Option<Verdict> {
        let end = self.end?.get();
        let verdict = if duplicate_end == Some(end) || (ack == end && is_duplicate_ack) {
            self.penalty = (2 * Micros::from(self.penalty) + MARGIN).min(MAX_PENALTY) as u32;
            Verdict::Spurious
        } else if ack > end {
            Verdict::Repaired
        } else {
            return None;
        };
        self.end = None;
        Some(verdict)
    }
}
