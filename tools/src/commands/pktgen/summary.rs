//! What `enara pktgen` prints.

use std::fmt;

use serde::Serialize;

use crate::histogram::Percentiles;
use crate::output::{Report, table};
use crate::traffic::outcome::{Direction, Outcome};
use crate::traffic::replay::Replayed;
use crate::traffic::search::{Limit, Search, Trial};
use crate::traffic::streams::Stream;
use crate::traffic::tester::Records;
use crate::units::scaled;

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    volume: Volume,
    #[serde(flatten)]
    detail: Detail,
    #[serde(flatten)]
    records: Records,
}

#[derive(Serialize)]
struct Volume {
    sent: u64,
    received: u64,
    seconds: f64,
    pps: f64,
    bps: f64,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Detail {
    Generated(Box<Generated>),
    Replayed(Replayed),
}

#[derive(Serialize)]
pub struct Generated {
    #[serde(flatten)]
    total: Quality,
    streams: Vec<StreamSummary>,
    #[serde(flatten)]
    search: Option<SearchResult>,
}

#[derive(Serialize)]
struct Quality {
    /// Mean frame size, FCS included.
    size: f64,
    flows: u64,
    lost: u64,
    #[serde(flatten)]
    direction: Direction,
    duplicated: u64,
    reordered: u64,
    latency: Percentiles,
}

#[derive(Serialize)]
struct StreamSummary {
    name: String,
    #[serde(flatten)]
    volume: Volume,
    #[serde(flatten)]
    quality: Quality,
}

#[derive(Serialize)]
pub struct SearchResult {
    /// Only a lower bound, unless loss was the limit.
    no_drop_pps: Option<f64>,
    limited_by: Option<Limit>,
    bottleneck: Option<Limit>,
    trials: Vec<Trial>,
}

impl Summary {
    pub fn new(outcome: &Outcome, detail: Detail, records: Records) -> Self {
        Self { volume: Volume::of(outcome), detail, records }
    }
}

impl Volume {
    fn of(outcome: &Outcome) -> Self {
        let Outcome { sent, seconds, .. } = *outcome;
        let received = outcome.replies.received;
        Self { sent, received, seconds, pps: outcome.pps(), bps: outcome.bps() }
    }
}

impl Generated {
    /// `has_replies` is false if frames were not meant to come back.
    pub fn new(
        outcome: &Outcome,
        streams: &[Stream],
        has_replies: bool,
        search: Option<SearchResult>,
    ) -> Self {
        let quality = |outcome: &Outcome, size, flows| Quality {
            size,
            flows,
            lost: outcome.lost(),
            direction: outcome.direction(has_replies),
            duplicated: outcome.replies.duplicated,
            reordered: outcome.replies.reordered,
            latency: outcome.replies.round_trips.percentiles(),
        };
        let size = match streams {
            [only] => only.sizes.mean(),
            _ => outcome.bytes as f64 / outcome.sent.max(1) as f64,
        };
        let total = quality(outcome, size, streams.iter().map(Stream::flows).sum());
        let streams = streams.iter().zip(&outcome.streams).map(|(stream, outcome)| StreamSummary {
            name: stream.name.clone(),
            volume: Volume::of(outcome),
            quality: quality(outcome, stream.sizes.mean(), stream.flows()),
        });
        Self { total, streams: streams.collect(), search }
    }

    fn rows(&self, sent: u64, records: &Records) -> Vec<(&'static str, String)> {
        let Quality { lost, direction, duplicated, reordered, latency, .. } = &self.total;
        let share =
            |lost: u64| format!("{lost} ({:.3}%)", 100.0 * lost as f64 / sent.max(1) as f64);
        let mut rows = vec![("lost", share(*lost))];
        match *direction {
            _ if *lost == 0 || records.receiver.is_some() => {}
            Direction { lost_going: Some(going), lost_returning: Some(returning), .. } => {
                rows.extend([("  going", share(going)), ("  returning", share(returning))]);
            }
            Direction { delivered: Some(delivered), lost_going: Some(going), .. } => {
                rows = vec![("delivered", delivered.to_string()), ("lost going", share(going))];
            }
            _ => {}
        }
        let scope = if self.search.is_some() { " in all trials" } else { "" };
        rows.extend([
            ("duplicated", duplicated.to_string()),
            ("reordered", reordered.to_string()),
            ("dropped by allowance", format!("{}{scope}", records.main.dropped_by_allowance)),
            (records.timing(), latency.to_string()),
        ]);
        rows
    }
}

impl StreamSummary {
    const HEADINGS: [&str; 10] =
        ["stream", "sent", "rate", "received", "lost", "going", "p50", "p99", "p99.99", "max"];

    fn row(&self) -> Vec<String> {
        let Self { name, volume, quality } = self;
        let counts = [
            name.clone(),
            volume.sent.to_string(),
            scaled(volume.pps, "pps"),
            volume.received.to_string(),
            quality.lost.to_string(),
            quality.direction.lost_going.map_or("-".into(), |lost| lost.to_string()),
        ];
        counts.into_iter().chain(quality.latency.main()).collect()
    }
}

impl SearchResult {
    pub fn new(search: Search) -> Self {
        let (no_drop_pps, limited_by) = (search.best(), search.limit());
        Self { no_drop_pps, limited_by, bottleneck: search.bottleneck(), trials: search.trials }
    }
}

impl Report for Summary {
    fn passed(&self) -> bool {
        self.records.main.passed()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Volume { sent, received, seconds, pps, bps } = self.volume;
        let rates = format!("{}, {}", scaled(pps, "pps"), scaled(bps, "bps"));
        let mut rows = vec![
            ("sent", format!("{sent} in {seconds:.2} s: {rates}")),
            ("received", received.to_string()),
        ];
        match &self.detail {
            Detail::Replayed(Replayed { skipped, timing_error }) => {
                rows.push(("skipped", skipped.to_string()));
                rows.extend(timing_error.as_ref().map(|it| ("timing error", it.to_string())));
            }
            Detail::Generated(generated) => {
                rows.extend(generated.rows(sent, &self.records));
                let found = generated.search.as_ref().map(|it| ("no-drop rate", it.to_string()));
                rows.splice(..0, found);
                if generated.streams.len() > 1 {
                    let headings = StreamSummary::HEADINGS.map(String::from).to_vec();
                    let streams = generated.streams.iter().map(StreamSummary::row);
                    table(f, [headings].into_iter().chain(streams))?;
                    writeln!(f)?;
                }
            }
        }
        let rows = rows.into_iter().map(|(name, value)| [name.to_owned(), value]);
        table(f, rows.chain(self.records.rows()))
    }
}

impl fmt::Display for SearchResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(rate) = self.no_drop_pps.map(|pps| scaled(pps, "pps")) else {
            return f.write_str("not found");
        };
        let best = format!("{rate}, the best of {} trials", self.trials.len());
        match (self.limited_by, self.bottleneck) {
            (Some(Limit::Sender), _) => write!(
                f,
                "not found: the sender was the limit, and lost nothing at {rate}; give it more or \
                 idler --cores"
            ),
            (Some(Limit::Rate), _) => write!(f, "at least {rate}: nothing was lost at --rate"),
            (_, Some(Limit::Allowance)) => write!(f, "{best}; an allowance was the limit"),
            (_, Some(Limit::Receiver)) => write!(f, "{best}; our own Rx ring was the limit"),
            _ => f.write_str(&best),
        }
    }
}
