//! `--plot` and `--hdr-log`.

use std::path::PathBuf;

use super::interval_log::IntervalLog;
use super::outcome::Outcome;
use super::streams::Stream;
use super::tester::{Records, Tester};
use crate::bounded::{self, output_file};
use crate::failure::Failure;
use crate::plot::{self, Curve};
use crate::units::scaled;

#[derive(clap::Args)]
pub struct LatencyFiles {
    /// Plot the percentiles
    #[arg(long, value_name = "FILE.svg", value_parser = output_file)]
    plot: Option<PathBuf>,

    /// Save the times as an HdrHistogram interval log
    #[arg(long, value_name = "FILE", value_parser = output_file)]
    hdr_log: Option<PathBuf>,
}

impl LatencyFiles {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.plot.iter().chain(&self.hdr_log)
    }

    /// The files are written after the run, which a mistake should not waste.
    pub fn check(&self) -> Result<(), Failure> {
        self.paths().try_for_each(|path| bounded::check_report(path))
    }

    /// An empty log, if one is wanted.
    pub fn new_log(&self, tester: &Tester<'_>) -> Result<Option<IntervalLog>, Failure> {
        let Records { main, receiver } = &tester.records;
        let what = if receiver.is_some() { "One-way times" } else { "Round trips" };
        let names: Vec<_> = tester.streams.iter().map(|stream| &*stream.name).collect();
        let log = |_| IntervalLog::new(what, &format!("Carried by {}", main.headline()), &names);
        self.hdr_log.as_ref().map(log).transpose()
    }

    /// Writes the files, unless nothing was timed. A failure goes into `records`.
    pub fn save(
        &self,
        outcome: &Outcome,
        streams: &[Stream],
        log: Option<IntervalLog>,
        records: &mut Records,
    ) {
        if outcome.replies.received == 0 {
            return;
        }
        if let Some(path) = &self.plot {
            let svg = draw(outcome, streams, records);
            records.main.fail(svg.and_then(|svg| bounded::save_report(path, svg.as_bytes())).err());
        }
        if let Some((path, log)) = self.hdr_log.as_ref().zip(log) {
            let text = log.into_text();
            records.main.fail(text.and_then(|text| bounded::save_report(path, &text)).err());
        }
    }
}

fn draw(outcome: &Outcome, streams: &[Stream], records: &Records) -> Result<String, Failure> {
    let notes = [
        format!(
            "{} samples of {:.0} bytes at {}, {} lost: {}",
            outcome.replies.received,
            outcome.bytes as f64 / outcome.sent as f64,
            scaled(outcome.pps(), "pps"),
            outcome.lost(),
            outcome.replies.round_trips.percentiles()
        ),
        format!("Carried by {}", records.main.headline()),
        records.main.place(),
    ];
    let timed = streams.iter().zip(&outcome.streams).filter(|(_, it)| it.replies.received > 0);
    let curves = timed.map(|(stream, outcome)| Curve {
        name: if streams.len() > 1 { stream.name.clone() } else { String::new() },
        points: outcome.replies.round_trips.curve(),
    });
    let what = if records.receiver.is_some() { "One-way" } else { "Round-trip" };
    plot::percentiles(&format!("{what} time by percentile"), &notes, &curves.collect::<Vec<_>>())
}
