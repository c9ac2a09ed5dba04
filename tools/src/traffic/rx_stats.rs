//! Counts a stream's replies and records their round-trip times.

use std::ops::RangeInclusive;
use std::time::Duration;

use enara_generator::Stamp;

use super::interval_log::{IntervalLog, Recorder};
use super::sequence::{Arrival, Windows};
use crate::histogram::RoundTrips;

/// One receiver's statistics. All replies of a flow reach one queue, so receivers share nothing.
pub struct RxStats {
    first_flow: u16,
    windows: Windows,
    pub replies: Replies,
    pub recorder: Option<Recorder>,
}

#[derive(Clone, Default)]
pub struct Replies {
    /// Distinct replies: duplicates are not counted.
    pub received: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub round_trips: RoundTrips,
}

impl RxStats {
    pub fn new(flows: &RangeInclusive<u16>, recorder: Option<Recorder>) -> Self {
        let (first_flow, windows) = (*flows.start(), Windows::new(flows.len()));
        Self { first_flow, windows, replies: Replies::default(), recorder }
    }

    /// Counts a datagram of this stream that arrived at `now`. Returns whether it was new.
    #[inline]
    pub fn count(&mut self, stamp: Stamp, now: u64) -> bool {
        let flow = stamp.flow.wrapping_sub(self.first_flow).into();
        let Some(arrival) = self.windows.record(flow, stamp.sequence) else { return false };
        if arrival == Arrival::Duplicate {
            self.replies.duplicated += 1;
            return false;
        }
        self.replies.received += 1;
        self.replies.reordered += u64::from(arrival == Arrival::Reordered);
        self.replies.round_trips.record(stamp.age(now));
        if let Some(recorder) = &mut self.recorder {
            recorder.record(stamp.age(now));
        }
        true
    }

    /// Adds the counts to `total` and the last interval to `log`, for a run that ended at `time`.
    pub fn finish(self, total: &mut Replies, log: Option<&mut IntervalLog>, time: Duration) {
        total.add(&self.replies);
        if let Some((log, recorder)) = log.zip(self.recorder) {
            log.close(recorder, time);
        }
    }
}

impl Replies {
    pub fn add(&mut self, other: &Self) {
        self.received += other.received;
        self.duplicated += other.duplicated;
        self.reordered += other.reordered;
        self.round_trips.add(&other.round_trips);
    }
}
