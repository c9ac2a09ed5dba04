//! `enara rdma bw` and `enara rdma lat`

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use enara_rdma::{Capability, Endpoint};
use serde::Serialize;

use crate::failure::Failure;
use crate::histogram::Percentiles;
use crate::measure::{Length, Totals, far_end};
use crate::output::{Report, table};
use crate::pcap::writer::{self, Capture};
use crate::rdma::client::{self, Measured, Plan};
use crate::rdma::params::{MAX_DEPTH, MAX_SIZE, Op, TestParams};
use crate::rdma::server::{Limits, Server};
use crate::rdma::setup::{DEFAULT_PORT, EndpointArgs, EndpointSetup, TransportReport};
use crate::stop::{self, Stop};
use crate::units::{self, Peer};

const DEFAULT_DEPTH: usize = 64;
/// The default depth is reduced to keep at most this many bytes in flight, but is at least 1.
const DEFAULT_BYTES: usize = 8 << 20;
const WORD: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The address of an `enara rdma serve`; the port defaults to 7471 [default: on a model, its
    /// far end]
    #[arg(long, value_name = "IP:PORT", value_parser = units::peer)]
    to: Option<Peer>,

    /// The operation [default: write for bw, send for lat]
    #[arg(long, ignore_case = true)]
    op: Option<Op>,

    /// Message size, from 0 to 2GiB; atomics are always 8 [default: 64KiB for bw, 64 for lat]
    #[arg(short, long, value_name = "BYTES", value_parser = size)]
    size: Option<usize>,

    #[command(flatten)]
    length: Length,

    /// Check every byte and every atomic's result. Sends are echoed and writes read back, which
    /// takes time
    #[arg(long)]
    verify: bool,

    /// Write every frame that is sent or received to this pcap file. Payloads are then copied
    #[arg(long, value_name = "FILE", value_parser = writer::file)]
    capture: Option<PathBuf>,

    #[command(flatten)]
    setup: EndpointArgs,
}

#[derive(clap::Args)]
pub struct BwArgs {
    /// Maximum operations in flight, up to 1024 [default: 64, or as many as make 8MiB]
    #[arg(short = 't', long, value_name = "N", value_parser = depth)]
    depth: Option<usize>,

    #[command(flatten)]
    run: Args,
}

fn size(text: &str) -> Result<usize, String> {
    let size = if parse_size::parse_size(text.trim()) == Ok(0) { 0 } else { units::count(text)? };
    (size <= MAX_SIZE).then_some(size).ok_or_else(|| "a message can have at most 2GiB".into())
}

fn depth(text: &str) -> Result<usize, String> {
    let depth = units::count(text)?;
    (depth <= MAX_DEPTH).then_some(depth).ok_or_else(|| format!("expected at most {MAX_DEPTH}"))
}

pub fn bandwidth(BwArgs { depth, run: args }: &BwArgs) -> Result<Run, Failure> {
    let (op, size) = args.operation(Op::Write, 64 << 10);
    let depth = depth.unwrap_or((DEFAULT_BYTES / size.max(1)).clamp(1, DEFAULT_DEPTH));
    let run = args.run(TestParams { op, size, depth, echo: op == Op::Send && args.verify })?;
    Ok(Run { round_trips: None, ..run })
}

pub fn latency(args: &Args) -> Result<Run, Failure> {
    let (op, size) = args.operation(Op::Send, 64);
    args.run(TestParams { op, size, depth: 1, echo: op == Op::Send })
}

impl Args {
    fn operation(&self, default_op: Op, default_size: usize) -> (Op, usize) {
        let op = self.op.unwrap_or(default_op);
        if op.is_atomic() && self.size.is_some_and(|size| size != WORD) {
            tracing::warn!("an atomic always has {WORD} bytes, so --size does not apply");
        }
        (op, if op.is_atomic() { WORD } else { self.size.unwrap_or(default_size) })
    }

    fn run(&self, params: TestParams) -> Result<Run, Failure> {
        let endpoint_args = self.setup.checked()?;
        let peer = endpoint_args.port.peer(self.to)?;
        let mut plan = Plan {
            to: SocketAddr::new(peer.ip, peer.port.unwrap_or(DEFAULT_PORT)),
            params,
            verify: self.verify,
            count: self.length.max_count(),
            duration: self.length.max_time(),
            timeout: self.setup.timeout,
            options: self.setup.qp_options(),
        };
        let stop = Stop::on_signals()?;
        if !endpoint_args.port.is_unconnected_model() {
            let setup = endpoint_args.open()?;
            let waits = setup.endpoint.capabilities().has(Capability::ReceiverRetry);
            if params.op == Op::Send && !params.echo && !waits {
                tracing::warn!("this device cannot wait for a receive, so each send is echoed");
                plan.params.echo = true;
            }
            return self.measure(setup, &plan, &stop);
        }
        let (setup, mut far) = endpoint_args.open_pair(peer.ip)?;
        far.listen(plan.to)?;
        far_end::run(|done| self.serve(far, done), || self.measure(setup, &plan, &stop))
    }

    /// Runs the server on the second model of a pair.
    fn serve(&self, mut endpoint: Endpoint, done: &Stop) -> Result<(), Failure> {
        self.setup.port.pin(1)?;
        let limits = Limits { max_clients: 1, max_client_memory: usize::MAX };
        Server::new(&mut endpoint, limits, &self.setup, |line| tracing::info!("{line}"))
            .serve_until(|| done.requested())
    }

    fn measure(&self, mut setup: EndpointSetup, plan: &Plan, stop: &Stop) -> Result<Run, Failure> {
        self.setup.port.pin(0)?;
        stop::end_after(self.length.duration);
        let capture =
            self.capture.as_deref().map(|it| Capture::of_finished_frames(it, plan.timeout));
        let capture = capture.transpose()?;
        if let Some(capture) = capture.clone() {
            setup.endpoint.observe(move |frame| capture.write(frame))?;
        }
        let mut measured = Measured::default();
        let ended = client::run(&mut setup.endpoint, plan, stop, &mut measured);
        let has_result = !measured.time.is_zero();
        let finish_capture = || capture.and_then(|capture| capture.finish(has_result).err());
        match ended {
            // Nothing was measured, so report only the error.
            Err(failure) if !has_result => {
                finish_capture();
                return Err(failure);
            }
            ended => setup.record.fail(ended.err()),
        }
        let mut transport_report = setup.close(measured.connection, stop);
        transport_report.record.fail(finish_capture());
        let TestParams { op, size, depth, .. } = plan.params;
        Ok(Run {
            op,
            size,
            depth,
            verified: self.verify && transport_report.record.passed(),
            totals: Totals::new(measured.completed, size, measured.time),
            round_trips: Some(measured.round_trips.percentiles()),
            transport_report,
        })
    }
}

#[derive(Serialize)]
pub struct Run {
    op: Op,
    size: usize,
    depth: usize,
    verified: bool,
    #[serde(flatten)]
    totals: Totals,
    #[serde(flatten)]
    round_trips: Option<Percentiles>,
    #[serde(flatten)]
    transport_report: TransportReport,
}

impl Report for Run {
    fn passed(&self) -> bool {
        self.transport_report.record.passed()
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size, depth, totals, .. } = self;
        let (count, operations) = (totals.completed, self.op.plural());
        let verified = if self.verified { ", all verified" } else { "" };
        let completed =
            format!("{count} {operations} of {size} bytes, {depth} at a time{verified}");
        let timed = ["timed".into(), "full round trips, from posting to the peer's answer".into()];
        let times =
            self.round_trips.iter().flat_map(|it| [timed.clone()].into_iter().chain(it.rows()));
        let rows = [["completed".into(), completed], ["rate".into(), totals.rate()]];
        table(f, rows.into_iter().chain(times).chain(self.transport_report.rows()))
    }
}
