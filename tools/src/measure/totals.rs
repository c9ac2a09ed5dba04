//! How much a run moved, and how fast.

use std::time::Duration;

use serde::Serialize;

use crate::units::scaled;

#[derive(Serialize)]
pub struct Totals {
    pub completed: u64,
    /// Payload bytes, counted once for each operation.
    bytes: u64,
    seconds: f64,
    ops_per_s: f64,
    bps: f64,
}

impl Totals {
    pub fn new(completed: u64, size: usize, time: Duration) -> Self {
        let seconds = time.as_secs_f64();
        let ops_per_s = if time.is_zero() { 0.0 } else { completed as f64 / seconds };
        let (bytes, bps) = (completed.saturating_mul(size as u64), ops_per_s * size as f64 * 8.0);
        Self { completed, bytes, seconds, ops_per_s, bps }
    }

    pub fn rate(&self) -> String {
        let (bits, operations) = (scaled(self.bps, "bps"), scaled(self.ops_per_s, "op/s"));
        format!("{bits} of payload, {operations}, over {:.3} s", self.seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixty_hours_and_over_2_to_the_32_operations() {
        let totals = Totals::new(108_000_000_000, 65_536, Duration::from_secs(60 * 3600));
        assert_eq!(totals.bytes, 7_077_888_000_000_000);
        assert_eq!(totals.rate(), "262.14 Gbps of payload, 500.00 kop/s, over 216000.000 s");
    }
}
