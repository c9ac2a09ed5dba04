//! `enara tcp bw` and `enara tcp lat`

use std::fmt;
use std::net::SocketAddr;

use serde::Serialize;

use crate::failure::Failure;
use crate::histogram::Percentiles;
use crate::measure::{Length, Totals, far_end};
use crate::output::{Report, table};
use crate::stop::{self, Stop};
use crate::tcp::client::{self, Measured, Plan};
use crate::tcp::protocol::{DEFAULT_PORT, Mode};
use crate::tcp::server::{BACKLOG, Server};
use crate::tcp::setup::{NetworkArgs, NetworkReport, Setup};
use crate::traffic::interface::link_down;
use crate::units::{self, Peer};

const MAX_SIZE: usize = 64 << 20;

#[derive(clap::Args)]
#[command(mut_arg("kernel", |it| it.requires("to")))]
pub struct Args {
    /// The address of an `enara tcp serve`; the port defaults to 7472 [default: on a model, its
    /// far end]
    #[arg(long, value_name = "IP:PORT", value_parser = units::peer)]
    to: Option<Peer>,

    /// Message size, up to 64MiB. Writing one is an operation [default: 64KiB for bw, 64 for lat]
    #[arg(short, long, value_name = "BYTES", value_parser = size)]
    size: Option<usize>,

    #[command(flatten)]
    length: Length,

    /// Check every byte. The server then echoes a bw's data too, which takes time
    #[arg(long)]
    verify: bool,

    #[command(flatten)]
    setup: NetworkArgs,
}

fn size(text: &str) -> Result<usize, String> {
    let size = units::count(text)?;
    (size <= MAX_SIZE).then_some(size).ok_or_else(|| "a message can have at most 64MiB".into())
}

pub fn bandwidth(args: &Args) -> Result<Run, Failure> {
    args.run(&args.plan(if args.verify { Mode::Echo } else { Mode::Sink }, 64 << 10)?)
}

pub fn latency(args: &Args) -> Result<Run, Failure> {
    args.run(&Plan { one_at_a_time: true, ..args.plan(Mode::Echo, 64)? })
}

impl Args {
    fn plan(&self, mode: Mode, default_size: usize) -> Result<Plan, Failure> {
        let peer = match self.to {
            Some(to) if self.setup.kernel => to,
            to => self.setup.port.peer(to)?,
        };
        Ok(Plan {
            to: SocketAddr::new(peer.ip, peer.port.unwrap_or(DEFAULT_PORT)),
            mode,
            size: self.size.unwrap_or(default_size),
            one_at_a_time: false,
            verify: self.verify,
            count: self.length.max_count(),
            duration: self.length.max_time(),
            connect_timeout: Plan::connect_timeout(self.setup.timeout, self.length.duration),
            timeout: self.setup.timeout,
        })
    }

    fn run(&self, plan: &Plan) -> Result<Run, Failure> {
        let stop = Stop::on_signals()?;
        if !self.setup.is_unconnected_model() {
            return self.measure(self.setup.open(None)?, plan, &stop);
        }
        let (setup, queue, host) = self.setup.open_pair(plan.to.ip())?;
        let serve = |done: &Stop| {
            self.setup.port.pin(1)?;
            let mut far = self.setup.stack(queue, host);
            far.listen(plan.to, BACKLOG)?;
            Server::new(&mut *far, 1, 2 * plan.timeout, |line| tracing::info!("{line}"))
                .serve_until(|| done.requested())
        };
        far_end::run(serve, || self.measure(setup, plan, &stop))
    }

    fn measure(&self, mut setup: Setup, plan: &Plan, stop: &Stop) -> Result<Run, Failure> {
        self.setup.port.pin(0)?;
        stop::end_after(self.length.duration);
        let mut measured = Measured::default();
        let ended = client::run(&mut *setup.network, plan, stop, &mut measured);
        let down = setup.port.as_ref().filter(|port| !port.info().link_up);
        match ended.map_err(|failure| down.map_or(failure, link_down)) {
            // Nothing was measured, so report only the error.
            Err(failure) if !measured.has_begun => return Err(failure),
            ended => setup.record.fail(ended.err()),
        }
        let network_report = setup.close(measured.connection, stop);
        Ok(Run {
            size: plan.size,
            verified: self.verify && network_report.record.passed(),
            totals: Totals::new(measured.completed, plan.size, measured.time),
            round_trips: plan.one_at_a_time.then(|| measured.round_trips.percentiles()),
            network_report,
        })
    }
}

#[derive(Serialize)]
pub struct Run {
    size: usize,
    verified: bool,
    #[serde(flatten)]
    totals: Totals,
    #[serde(flatten)]
    round_trips: Option<Percentiles>,
    #[serde(flatten)]
    network_report: NetworkReport,
}

impl Report for Run {
    fn passed(&self) -> bool {
        self.network_report.record.passed()
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size, totals, .. } = self;
        let verified = if self.verified { ", all verified" } else { "" };
        let completed = format!("{} messages of {size} bytes{verified}", totals.completed);
        let timed = ["timed".into(), "full round trips, from writing to reading the echo".into()];
        let times =
            self.round_trips.iter().flat_map(|it| [timed.clone()].into_iter().chain(it.rows()));
        let rows = [["completed".into(), completed], ["rate".into(), totals.rate()]];
        table(f, rows.into_iter().chain(times).chain(self.network_report.rows()))
    }
}
