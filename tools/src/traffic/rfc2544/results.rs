//! The settings and results of the tests, and the tables that the summary and the page share.

use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::histogram::Percentiles;
use crate::traffic::search::{Limit, RATE_REACHED, Trial};
use crate::units::scaled;

/// RFC 2544, section 26.4, asks for bursts of at least this long.
const LONGEST_BURST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    Throughput,
    Latency,
    Loss,
    BackToBack,
}

#[derive(Serialize)]
pub struct Settings {
    /// In order, with throughput first, since the others need its rates.
    pub tests: Vec<Test>,
    #[serde(rename = "trial_seconds", serialize_with = "seconds")]
    pub trial: Duration,
    #[serde(rename = "linger_seconds", serialize_with = "seconds")]
    pub linger: Duration,
    #[serde(rename = "pause_seconds", serialize_with = "seconds")]
    pub pause: Duration,
    pub loss_tolerance_percent: f64,
    pub repeats: u32,
    /// Null for as fast as possible.
    pub rate: Option<String>,
    /// The addresses, ports and marks.
    pub stream: String,
    pub flows: u64,
}

fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}

impl Settings {
    pub fn longest_burst(&self) -> Duration {
        self.trial.min(LONGEST_BURST)
    }

    pub fn rows(&self) -> Vec<[String; 2]> {
        let time = |time| humantime::format_duration(time).to_string();
        let short = if self.trial.as_secs() < 60 { " (RFC 2544 asks for 60 s)" } else { "" };
        let mut rows = vec![
            ("traffic", format!("UDP {}; flows {}", self.stream, self.flows)),
            ("highest rate", self.rate.clone().unwrap_or("as fast as the sender can".into())),
            ("trials", format!("{}{short}", time(self.trial))),
            ("after each", format!("linger {}, pause {}", time(self.linger), time(self.pause))),
            ("loss tolerance", format!("{}%", self.loss_tolerance_percent)),
        ];
        if self.tests.contains(&Test::BackToBack) {
            let few = if self.repeats < 50 { " (RFC 2544 asks for 50)" } else { "" };
            rows.push(("back-to-back searches", format!("{}{few}", self.repeats)));
        }
        rows.into_iter().map(|(name, value)| [name.into(), value]).collect()
    }
}

/// A test that was left out, or did not finish, is null.
#[derive(Serialize)]
pub struct SizeResult {
    /// As in `--sizes`.
    pub name: String,
    /// The mean, FCS included.
    pub size: f64,
    pub throughput: Throughput,
    pub latency: Option<Latency>,
    pub frame_loss: Option<Vec<LossStep>>,
    pub back_to_back: Option<BackToBack>,
}

#[derive(Serialize)]
pub struct Throughput {
    pub pps: f64,
    pub bps: f64,
    pub limited_by: Limit,
    pub trials: Vec<Trial>,
}

#[derive(Serialize)]
pub struct Latency {
    pub pps: f64,
    pub samples: u64,
    pub lost: u64,
    #[serde(flatten)]
    pub percentiles: Percentiles,
    #[serde(skip)]
    pub curve: Vec<(f64, f64)>,
}

#[derive(Serialize)]
pub struct LossStep {
    /// Of the highest rate.
    pub load_percent: u32,
    pub loss_percent: f64,
    #[serde(flatten)]
    pub trial: Trial,
}

#[derive(Serialize)]
pub struct BackToBack {
    /// The mean of `bursts`.
    pub frames: f64,
    /// The longest burst with no loss, in each search.
    pub bursts: Vec<u64>,
    /// The rate at which the slowest of those really left, since a sender that stalls stretches one.
    pub pps: Option<f64>,
    pub limited_by: Limit,
}

pub struct Table {
    pub test: Test,
    pub title: String,
    /// The headings, and at least one more.
    pub rows: Vec<Vec<String>>,
}

/// A table for each test that has results. `timing` says what the times are.
pub fn tables(sizes: &[SizeResult], timing: &str) -> Vec<Table> {
    let table =
        |test, title: &str, headings: &[&str], rows: &dyn Fn(&SizeResult) -> Vec<Vec<String>>| {
            let headings = ["size"].iter().chain(headings).map(|&it| it.into()).collect();
            let named = |size: &SizeResult| {
                let rows =
                    rows(size).into_iter().map(|row| [vec![size.name.clone()], row].concat());
                rows.collect::<Vec<_>>()
            };
            let rows = [headings].into_iter().chain(sizes.iter().flat_map(named)).collect();
            Table { test, title: title.into(), rows }
        };
    let tables = [
        table(Test::Throughput, "Throughput", &["frames", "bits", "trials", "limit"], &|size| {
            let Throughput { pps, bps, limited_by, ref trials } = size.throughput;
            let (pps, bps) = (scaled(pps, "pps"), scaled(bps, "bps"));
            vec![vec![pps, bps, trials.len().to_string(), explain(limited_by)]]
        }),
        table(
            Test::Latency,
            &format!("Latency at that rate, {timing}"),
            &["rate", "lost", "p50", "p99", "p99.99", "max"],
            &|size| {
                let row = |it: &Latency| {
                    let counts = [scaled(it.pps, "pps"), it.lost.to_string()];
                    counts.into_iter().chain(it.percentiles.main()).collect()
                };
                size.latency.iter().map(row).collect()
            },
        ),
        table(Test::Loss, "Frame loss", &["load", "rate", "sent", "lost", "where"], &|size| {
            let row = |LossStep { load_percent, loss_percent, trial }: &LossStep| {
                let is_short = trial.share().is_some_and(|share| share < RATE_REACHED);
                vec![
                    format!("{load_percent}%{}", if is_short { ", not reached" } else { "" }),
                    scaled(trial.pps, "pps"),
                    trial.sent.to_string(),
                    format!("{loss_percent:.3}%"),
                    if trial.lost > 0 { culprit(trial.culprit()).into() } else { String::new() },
                ]
            };
            size.frame_loss.iter().flatten().map(row).collect()
        }),
        table(
            Test::BackToBack,
            "Back-to-back",
            &["frames", "least", "most", "sent at", "limit"],
            &|size| {
                let row = |BackToBack { frames, bursts, pps, limited_by }: &BackToBack| {
                    let ends = [bursts.iter().min(), bursts.iter().max()];
                    let [least, most] = ends.map(|it| it.unwrap_or(&0).to_string());
                    let rate = pps.map_or_else(String::new, |pps| scaled(pps, "pps"));
                    vec![format!("{frames:.0}"), least, most, rate, explain(*limited_by)]
                };
                size.back_to_back.iter().map(row).collect()
            },
        ),
    ];
    tables.into_iter().filter(|table| table.rows.len() > 1).collect()
}

fn culprit(limit: Limit) -> &'static str {
    match limit {
        Limit::Loss => "the device under test",
        Limit::Rate => "--rate",
        Limit::Sender => "the sender",
        Limit::Allowance => "an EC2 allowance",
        Limit::Receiver => "the tester's Rx ring",
    }
}

fn explain(limit: Limit) -> String {
    let caveat = if limit == Limit::Loss { "" } else { ", not the device under test" };
    format!("{}{caveat}", culprit(limit))
}
