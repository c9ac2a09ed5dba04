//! `enara latency`

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::failure::Failure;
use crate::histogram::Percentiles;
use crate::output::{Report, table};
use crate::port::PortArgs;
use crate::stop::{self, Stop};
use crate::traffic::args::LoadArgs;
use crate::traffic::latency_files::LatencyFiles;
use crate::traffic::schedule::Plan;
use crate::traffic::sizes::Sizes;
use crate::traffic::supervisor::NO_REPLY_HINT;
use crate::traffic::tester::{Records, Tester};
use crate::units::{Rate, scaled};

const DEFAULT_RATE: Rate = Rate::Packets(10_000.0);
const DEFAULT_SECONDS: f64 = 3.0;
/// How long after `--duration` probes delayed by a stall may still be sent.
const CATCH_UP: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    load: LoadArgs,

    #[command(flatten)]
    files: LatencyFiles,

    #[command(flatten)]
    port: PortArgs,
}

impl Args {
    /// Converts a duration to a count, so that probes delayed by a stall are still sent and
    /// measured.
    fn plan(&self, sizes: &Sizes) -> Plan {
        let LoadArgs { count, duration, rate, .. } = self.load;
        let rate = rate.unwrap_or(DEFAULT_RATE).packets(sizes.mean());
        let seconds =
            duration.map(|it| it.as_secs_f64()).or(count.is_none().then_some(DEFAULT_SECONDS));
        let in_time = seconds.map(|seconds| ((rate * seconds).round() as u64).max(1));
        let count = count.into_iter().chain(in_time).min();
        let duration = duration.map(|it| it + CATCH_UP);
        Plan { count, duration, rate: Some(rate), ..Plan::default() }
    }
}

pub fn run(args: &Args) -> Result<Measured, Failure> {
    let stop = Stop::on_signals()?;
    args.files.check()?;
    let mut tester = Tester::open(&args.load.path, &args.port, vec![args.load.spec()], &stop)?;
    tester.expects_replies = true;
    let (plan, mut log) = (args.plan(&tester.streams[0].sizes), args.files.new_log(&tester)?);
    stop::end_after(args.load.duration);
    let mut outcome = tester.run(|_| plan);
    let (streams, mut records) = tester.close(outcome.failure.take());

    let (replies, record) = (&outcome.replies, &mut records.main);
    if replies.received == 0 && record.passed() {
        record.fail(Some(Failure::new(format!("the peer sent nothing back: {NO_REPLY_HINT}"))));
    }
    let unsent = plan.count.unwrap_or(0).saturating_sub(outcome.sent);
    if unsent > 0 && record.passed() && !stop.requested() {
        record.fail(Some(Failure::new(format!(
            "the sender fell behind, and the times leave out {unsent} probes that it had not sent \
             by the end: lower --rate, or give --count instead of --duration"
        ))));
    }
    if let Some(log) = &mut log {
        let length = Duration::from_secs_f64(outcome.seconds);
        record.fail(log.write(&replies.round_trips, Duration::ZERO, length, 0).err());
    }
    args.files.save(&outcome, &streams, log, &mut records);
    Ok(Measured {
        samples: replies.received,
        sent: outcome.sent,
        lost: outcome.lost(),
        duplicated: replies.duplicated,
        reordered: replies.reordered,
        seconds: outcome.seconds,
        pps: outcome.pps(),
        size: streams[0].sizes.mean(),
        percentiles: replies.round_trips.percentiles(),
        bars: replies.round_trips.bars(),
        records,
    })
}

#[derive(Serialize)]
pub struct Measured {
    samples: u64,
    sent: u64,
    lost: u64,
    duplicated: u64,
    reordered: u64,
    seconds: f64,
    pps: f64,
    /// Mean frame size, FCS included.
    size: f64,
    #[serde(flatten)]
    percentiles: Percentiles,
    #[serde(skip)]
    bars: Vec<[String; 3]>,
    #[serde(flatten)]
    records: Records,
}

impl Report for Measured {
    fn passed(&self) -> bool {
        self.records.main.passed()
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { samples, size, lost, duplicated, reordered, .. } = self;
        let rate = scaled(self.pps, "pps");
        let what =
            if self.records.receiver.is_some() { "one-way trips" } else { "full round trips" };
        let counts = [
            [
                "samples".into(),
                format!(
                    "{samples} {what} of {size:.0} bytes at {rate}, timed from when each was due"
                ),
            ],
            [
                "lost".into(),
                format!("{lost}, with {duplicated} duplicated and {reordered} reordered"),
            ],
        ];
        if !self.bars.is_empty() {
            table(f, self.bars.iter().cloned())?;
            writeln!(f)?;
        }
        table(f, counts.into_iter().chain(self.percentiles.rows()).chain(self.records.rows()))
    }
}
