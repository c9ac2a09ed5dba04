//! Round-trip times, to three significant digits.

use std::fmt;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::units::nanos;

/// An hour, in nanoseconds. Longer times count as this.
const LONGEST: u64 = 3_600_000_000_000;
const ROWS: f64 = 12.0;
const BAR: u64 = 40;
const POINTS: u32 = 400;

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

    pub fn samples(&self) -> u64 {
        self.0.len()
    }

    /// The time at quantile `share`, from 0 to 1.
    pub fn at(&self, share: f64) -> u64 {
        self.0.value_at_quantile(share)
    }

    /// A bar chart with a logarithmic time axis. A bucket with any sample shows at least one mark.
    pub fn bars(&self) -> Vec<[String; 3]> {
        let (least, most) = (self.0.min().max(1) as f64, self.0.max() as f64);
        let edge = |row: f64| (least * (most / least).powf(row / ROWS)).round() as u64;
        let mut rows: Vec<_> = (1..=ROWS as u8).map(|row| (edge(row.into()), 0)).collect();
        rows.dedup();
        for step in self.0.iter_recorded() {
            let row = rows.partition_point(|&(edge, _)| edge < step.value_iterated_to());
            rows[row].1 += step.count_at_value();
        }
        let tallest = rows.iter().map(|&(_, count)| count).fold(1, u64::max);
        let bar = |count: u64| "#".repeat((count * BAR).div_ceil(tallest) as usize);
        (rows.into_iter().filter(|_| !self.0.is_empty()))
            .map(|(edge, count)| [format!("<= {}", nanos(edge)), count.to_string(), bar(count)])
            .collect()
    }

    /// Points for `plot::percentiles`. They end where one sample is left.
    pub fn curve(&self) -> Vec<(f64, f64)> {
        let nines = (self.samples() as f64).log10().ceil().max(1.0);
        let time =
            |x: f64| self.at(if x < nines { 1.0 - 10f64.powf(-x) } else { 1.0 }).max(1) as f64;
        let xs = (0..=POINTS).map(|point| nines * f64::from(point) / f64::from(POINTS));
        xs.map(|x| (x, time(x))).collect()
    }

    pub fn histogram(&self) -> &Histogram<u64> {
        &self.0
    }

    pub fn clear(&mut self) {
        self.0.reset();
    }

    pub fn percentiles(&self) -> Percentiles {
        let at = |share| (!self.0.is_empty()).then(|| self.at(share));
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

/// Every field is null if there were no replies.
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

    /// The median, p99, p99.99 and maximum.
    pub fn main(&self) -> [String; 4] {
        let times = [self.p50_ns, self.p99_ns, self.p9999_ns, self.max_ns];
        times.map(|time| time.map_or("-".into(), nanos))
    }
}

/// The main percentiles, on one line.
impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [p50, p99, p9999, max] = self.main();
        write!(f, "p50 {p50}, p99 {p99}, p99.99 {p9999}, max {max}")
    }
}
