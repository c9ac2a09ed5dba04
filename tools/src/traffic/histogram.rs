//! Round-trip times, to three significant digits.

use std::fmt;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::units::nanos;

/// An hour, in nanoseconds. Longer times count as this.
const LONGEST: u64 = 3_600_000_000_000;

#[derive(Clone)]
pub struct RoundTrips(Histogram<u64>);

impl Default for RoundTrips {
    fn default() -> Self {
        Self(Histogram::new_with_bounds(1, LONGEST, 3).expect("the bounds are in order"))
    }
}

impl RoundTrips {
    #[inline]
    pub fn record(&mut self, nanos: u64) {
        self.0.saturating_record(nanos);
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all have the same bounds");
    }

    pub fn percentiles(&self) -> Percentiles {
        let at = |share| (!self.0.is_empty()).then(|| self.0.value_at_quantile(share));
        Percentiles {
            min_ns: at(0.0),
            p50_ns: at(0.5),
            p90_ns: at(0.9),
            p99_ns: at(0.99),
            p999_ns: at(0.999),
            p9999_ns: at(0.9999),
            max_ns: at(1.0),
        }
    }
}

/// All are null if nothing came back.
#[derive(Serialize)]
pub struct Percentiles {
    min_ns: Option<u64>,
    p50_ns: Option<u64>,
    p90_ns: Option<u64>,
    p99_ns: Option<u64>,
    p999_ns: Option<u64>,
    p9999_ns: Option<u64>,
    max_ns: Option<u64>,
}

impl Percentiles {
    pub fn rows(&self) -> impl Iterator<Item = [String; 2]> {
        let named = [
            ("min", self.min_ns),
            ("p50", self.p50_ns),
            ("p90", self.p90_ns),
            ("p99", self.p99_ns),
            ("p99.9", self.p999_ns),
            ("p99.99", self.p9999_ns),
            ("max", self.max_ns),
        ];
        named.into_iter().filter_map(|(name, time)| Some([name.to_owned(), nanos(time?)]))
    }
}

/// The main ones, on one line.
impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let times = [self.p50_ns, self.p99_ns, self.p9999_ns, self.max_ns];
        let [p50, p99, p9999, max] = times.map(|time| time.map_or("-".into(), nanos));
        write!(f, "p50 {p50}, p99 {p99}, p99.99 {p9999}, max {max}")
    }
}
