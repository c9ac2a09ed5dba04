//! `enara latency`

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use enara::Port;
use serde::Serialize;

use crate::bounded;
use crate::failure::Failure;
use crate::histogram::{Percentiles, RoundTrips};
use crate::output::{Report, table};
use crate::port::{PORT_ONLY_FLAGS, PortArgs};
use crate::record::Record;
use crate::stop::{self, Stop};
use crate::traffic::load::{Load, LoadArgs, Outcome};
use crate::traffic::schedule::Plan;
use crate::traffic::sizes::Sizes;
use crate::traffic::supervisor::{NO_REPLY_HINT, Supervisor};
use crate::traffic::{Interface, kernel, plot};
use crate::units::{Rate, scaled};

const DEFAULT_RATE: Rate = Rate::Packets(10_000.0);
const DEFAULT_SECONDS: f64 = 3.0;
/// How long after `--duration` probes delayed by a stall may still be sent.
const CATCH_UP: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    load: LoadArgs,

    /// Run the same test over the kernel's UDP sockets, as the baseline
    #[arg(long, requires = "to", conflicts_with_all = PORT_ONLY_FLAGS, conflicts_with = "flows")]
    kernel: bool,

    /// Plot the percentiles
    #[arg(long, value_name = "FILE.svg", value_parser = output_file)]
    plot: Option<PathBuf>,

    /// Save the histogram as an HdrHistogram interval log
    #[arg(long, value_name = "FILE", value_parser = output_file)]
    hdr_log: Option<PathBuf>,

    #[command(flatten)]
    port: PortArgs,
}

/// Checks the path early: the file is written after the run, which a typo should not waste.
fn output_file(text: &str) -> Result<PathBuf, &'static str> {
    let path = std::path::absolute(text).ok();
    path.filter(|path| !path.is_dir() && path.parent().is_some_and(Path::is_dir))
        .ok_or("expected the name of a file in a folder that exists")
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
        Plan { count, duration: duration.map(|it| it + CATCH_UP), rate: Some(rate), slip: None }
    }

    fn on_port(&self, stop: &Stop) -> Result<(Outcome, Sizes, Record), Failure> {
        let peer = self.port.peer(self.load.to)?;
        let mut interface = Interface::open(&self.port)?;
        let (mut record, port) = (interface.begin_record(), interface.port.clone());
        let load = Load::new(&self.load, peer, &mut interface, stop)?;
        let supervisor = self.supervisor(stop, Some(&port));
        let mut outcome = load.run(&mut interface, self.plan(&load.sizes), supervisor);
        record.fail(outcome.failure.take());
        record.close_port(&interface.port);
        Ok((outcome, load.sizes, record))
    }

    fn on_kernel(&self, stop: &Stop) -> Result<(Outcome, Sizes, Record), Failure> {
        let (to, cores) =
            (self.load.to.expect("--kernel requires --to").socket(), self.port.cores());
        let sizes = Sizes::new(self.load.size, to.is_ipv6(), kernel::MTU)?;
        let mut record = Record::begin_on_kernel(cores.clone());
        let mut outcome =
            kernel::run(to, &sizes, &cores, self.plan(&sizes), self.supervisor(stop, None))?;
        record.fail(outcome.failure.take());
        Ok((outcome, sizes, record))
    }

    fn supervisor<'a>(&self, stop: &'a Stop, port: Option<&'a Port>) -> Supervisor<'a> {
        stop::end_after(self.load.duration);
        Supervisor::new(stop, port, self.load.linger)
            .with_timeout(self.load.timeout)
            .expecting_replies()
    }

    fn save(&self, result: &mut Measured, times: &RoundTrips, start: SystemTime) {
        let notes = [
            format!(
                "{} samples of {:.0} bytes at {}, {} lost: {}",
                result.samples,
                result.size,
                scaled(result.pps, "pps"),
                result.lost,
                result.percentiles
            ),
            format!("Carried by {}", result.record.headline()),
            result.record.place(),
        ];
        let length = Duration::from_secs_f64(result.seconds);
        let plot = self.plot.as_ref().map(|path| write(path, plot::svg(times, &notes)?));
        let log =
            self.hdr_log.as_ref().map(|path| write(path, times.log(start, length, &notes[1])?));
        for saved in [plot, log].into_iter().flatten() {
            result.record.fail(saved.err());
        }
    }
}

fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Failure> {
    bounded::save(path, contents.as_ref()).map_err(|error| cannot_write(path, &error))
}

fn cannot_write(path: &Path, error: &std::io::Error) -> Failure {
    Failure::new(format!("cannot write {}: {error}", path.display()))
}

pub fn run(args: &Args) -> Result<Measured, Failure> {
    let (stop, start) = (Stop::on_signals()?, SystemTime::now());
    for path in [&args.plot, &args.hdr_log].into_iter().flatten() {
        bounded::check_writable(path).map_err(|error| cannot_write(path, &error))?;
    }
    let (outcome, sizes, mut record) =
        if args.kernel { args.on_kernel(&stop) } else { args.on_port(&stop) }?;
    let replies = &outcome.replies;
    if replies.received == 0 && record.passed() {
        record.fail(Some(Failure::new(format!("the peer sent nothing back: {NO_REPLY_HINT}"))));
    }
    let unsent = args.plan(&sizes).count.unwrap_or(0).saturating_sub(outcome.sent);
    if unsent > 0 && record.passed() && !stop.requested() {
        record.fail(Some(Failure::new(format!(
            "the sender fell behind, and the times leave out {unsent} probes that it had not sent \
             by the end: lower --rate, or give --count instead of --duration"
        ))));
    }
    let mut result = Measured {
        samples: replies.received,
        sent: outcome.sent,
        lost: outcome.lost(),
        duplicated: replies.duplicated,
        reordered: replies.reordered,
        seconds: outcome.seconds,
        pps: outcome.pps(),
        size: sizes.mean(),
        percentiles: replies.round_trips.percentiles(),
        bars: replies.round_trips.bars(),
        record: record.end(&stop),
    };
    if result.samples > 0 {
        args.save(&mut result, &replies.round_trips, start);
    }
    Ok(result)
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
    record: Record,
}

impl Report for Measured {
    fn passed(&self) -> bool {
        self.record.passed()
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { samples, size, lost, duplicated, reordered, .. } = self;
        let rate = scaled(self.pps, "pps");
        let counts = [
            [
                "samples".into(),
                format!(
                    "{samples} full round trips of {size:.0} bytes at {rate}, timed from when each was due"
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
        table(f, counts.into_iter().chain(self.percentiles.rows()).chain(self.record.rows()))
    }
}
