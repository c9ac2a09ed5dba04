//! Traffic counters, and the rate limiters for the instance's allowances.

use std::time::Duration;

use enara_defs::stats::{Basic, Eni};

#[derive(Default)]
pub struct Meter {
    pub basic: Basic,
    pub eni: Eni,
    pub express_sent: u64,
    pub express_received: u64,
    pub packets: Bucket,
    pub bits_in: Bucket,
    pub bits_out: Bucket,
    pub fragments: Bucket,
}

/// A token bucket, stored as the time at which the admitted traffic will have drained.
#[derive(Default)]
pub struct Bucket(Duration);

impl Bucket {
    const BURST: Duration = Duration::from_millis(10);

    /// Admits a packet at `rate` a second. Both directions share the bucket, so even at the lowest
    /// rates the burst holds two: a request and its reply.
    pub fn admit_packet(&mut self, now: Duration, rate: Option<u64>, refused: &mut u64) -> bool {
        let two_packets = rate.and_then(|rate| 2_000_000_000u64.checked_div(rate)).unwrap_or(0);
        let burst = Self::BURST.max(Duration::from_nanos(two_packets));
        self.admit(now, rate, 1, burst, refused)
    }

    pub fn admit_bits(
        &mut self,
        now: Duration,
        rate: Option<u64>,
        frame: &[u8],
        refused: &mut u64,
    ) -> bool {
        self.admit(now, rate, frame.len() * 8, Self::BURST, refused)
    }

    /// Admits `amount` at `rate` a second, or counts it in `refused`.
    fn admit(
        &mut self,
        now: Duration,
        rate: Option<u64>,
        amount: usize,
        burst: Duration,
        refused: &mut u64,
    ) -> bool {
        let Some(rate) = rate else { return true };
        let admitted = rate != 0 && self.0 < now.saturating_add(burst);
        if admitted {
            let cost = Duration::from_nanos(amount as u64 * 1_000_000_000 / rate);
            self.0 = self.0.max(now).saturating_add(cost);
        }
        *refused += u64::from(!admitted);
        admitted
    }
}
