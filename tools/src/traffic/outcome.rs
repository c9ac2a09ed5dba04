//! The results of a run, complete or not.

use serde::Serialize;

use super::rx_stats::Replies;
use super::schedule::Schedule;
use crate::failure::Failure;
use crate::pcap::writer::Capture;

/// Of one stream, or of all together.
#[derive(Default)]
pub struct Outcome {
    pub sent: u64,
    pub bytes: u64,
    /// How long sending took.
    pub seconds: f64,
    /// Of a stream: the same, without the interval after its last frame.
    pub active_seconds: f64,
    pub replies: Replies,
    /// The frames that reached the peer, if that is known.
    pub delivered: Option<u64>,
    pub own_drops: OwnDrops,
    pub streams: Vec<Outcome>,
    pub failure: Option<Failure>,
}

/// Frames that were lost at the tester's own ports, and so not by the device under test.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct OwnDrops {
    pub dropped_by_allowance: u64,
    /// For lack of room in an Rx ring.
    pub dropped_by_receiver: u64,
}

/// Where frames were lost. Each is null if the peer did not say what it got.
#[derive(Serialize)]
pub struct Direction {
    pub delivered: Option<u64>,
    pub lost_going: Option<u64>,
    pub lost_returning: Option<u64>,
}

impl Outcome {
    /// The sum of `streams`. Only the busiest one's last interval counts as sending time, since a
    /// slow stream's can be far longer than the run.
    pub fn of(streams: Vec<Self>) -> Self {
        let busiest = streams.iter().max_by_key(|stream| stream.sent);
        let mut total = Self { seconds: busiest.map_or(0.0, |it| it.seconds), ..Self::default() };
        for stream in &streams {
            total.add_sent(stream.sent, stream.bytes, stream.active_seconds);
            total.replies.add(&stream.replies);
        }
        Self { streams, ..total }
    }

    /// Adds one sender's part.
    pub fn add_sent(&mut self, frames: u64, bytes: u64, seconds: f64) {
        self.sent += frames;
        self.bytes += bytes;
        self.seconds = self.seconds.max(seconds);
    }

    /// Adds one sender's part of a stream.
    pub fn add_lane(&mut self, frames: u64, bytes: u64, schedule: &Schedule) {
        self.add_sent(frames, bytes, schedule.seconds());
        self.active_seconds = self.active_seconds.max(schedule.active_seconds());
    }

    /// Ends the run's capture. If nothing was sent, an existing file is kept.
    pub fn finish_capture(&mut self, capture: Option<&Capture>) {
        let failure = capture.and_then(|capture| capture.finish(self.sent > 0).err());
        self.failure = self.failure.take().or(failure);
    }

    pub fn lost(&self) -> u64 {
        self.sent.saturating_sub(self.replies.received)
    }

    /// `has_replies` is false if frames were not meant to come back.
    pub fn direction(&self, has_replies: bool) -> Direction {
        let returned = self.delivered.filter(|_| has_replies);
        Direction {
            delivered: self.delivered,
            lost_going: self.delivered.map(|it| self.sent.saturating_sub(it)),
            lost_returning: returned.map(|it| it.saturating_sub(self.replies.received)),
        }
    }

    /// Frames sent in a second.
    pub fn pps(&self) -> f64 {
        self.per_second(self.sent)
    }

    /// Bits sent in a second.
    pub fn bps(&self) -> f64 {
        self.per_second(self.bytes * 8)
    }

    fn per_second(&self, amount: u64) -> f64 {
        if self.seconds > 0.0 { amount as f64 / self.seconds } else { 0.0 }
    }
}
