//! `enara latency`

use std::fmt;

use serde::Serialize;

use crate::failure::Failure;
use crate::output::{Report, table};
use crate::stop::Stop;
use crate::traffic::PortArgs;
use crate::traffic::histogram::Percentiles;
use crate::traffic::load::{Load, LoadArgs, Outcome};
use crate::traffic::record::Record;
use crate::traffic::schedule::Plan;
use crate::traffic::sizes::Sizes;
use crate::traffic::watch::{DEAD_PEER, Watch};
use crate::units::{Rate, scaled};

const USUAL_RATE: Rate = Rate::Packets(10_000.0);
const USUAL_SECONDS: f64 = 3.0;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    load: LoadArgs,

    #[command(flatten)]
    port: PortArgs,
}

impl Args {
    /// A duration becomes a count, so that probes held up by a stall are still sent and measured.
    fn plan(&self, sizes: &Sizes) -> Plan {
        let LoadArgs { count, duration, rate, .. } = self.load;
        let rate = rate.unwrap_or(USUAL_RATE).packets(sizes.mean());
        let seconds =
            duration.map(|it| it.as_secs_f64()).or(count.is_none().then_some(USUAL_SECONDS));
        let in_time = seconds.map(|seconds| ((rate * seconds).round() as u64).max(1));
        Plan { count: count.into_iter().chain(in_time).min(), rate: Some(rate), ..Plan::default() }
    }

    fn on_port(&self, stop: &Stop) -> Result<(Outcome, Record), Failure> {
        let peer = self.port.peer(self.load.to)?;
        let mut link = self.port.open()?;
        let (mut record, port) = (Record::begin(&link), link.port.clone());
        let load = Load::new(&self.load, peer, &mut link, stop)?;
        let watch = Watch::new(stop, Some(&port), self.load.linger);
        let watch = watch.expecting_replies(Some(self.load.timeout));
        let mut outcome = load.run(&mut link, self.plan(&load.sizes), watch);
        record.fail(outcome.failure.take());
        record.close(&link);
        Ok((outcome, record))
    }
}

pub fn run(args: &Args) -> Result<Measured, Failure> {
    let stop = Stop::on_signals()?;
    let (outcome, mut record) = args.on_port(&stop)?;
    let replies = &outcome.replies;
    if replies.received == 0 && record.passed() {
        record.fail(Some(Failure::new(format!("the peer sent nothing back: {DEAD_PEER}"))));
    }
    Ok(Measured {
        samples: replies.received,
        sent: outcome.sent,
        lost: outcome.lost(),
        duplicated: replies.duplicated,
        reordered: replies.reordered,
        seconds: outcome.seconds,
        pps: outcome.pps(),
        percentiles: replies.round_trips.percentiles(),
        record: record.end(&stop),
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
    #[serde(flatten)]
    percentiles: Percentiles,
    #[serde(flatten)]
    record: Record,
}

impl Report for Measured {
    fn passed(&self) -> bool {
        self.record.passed()
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { samples, lost, duplicated, reordered, .. } = self;
        let rate = scaled(self.pps, "pps");
        let counts = [
            [
                "samples".into(),
                format!("{samples} full round trips at {rate}, timed from when each was due"),
            ],
            [
                "lost".into(),
                format!("{lost}, with {duplicated} duplicated and {reordered} reordered"),
            ],
        ];
        table(f, counts.into_iter().chain(self.percentiles.rows()).chain(self.record.rows()))
    }
}
