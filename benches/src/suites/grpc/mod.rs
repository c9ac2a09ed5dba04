//! tonic on our streams over `udp` against tonic on TCP, across a veth link.
//!
//! Each end has one core, which the streams' thread shares. The subjects take turns.

#[expect(dead_code, reason = "the example has more methods")]
#[path = "../../../../rdma/stream/examples/grpc/echo.rs"]
mod echo;
pub(super) mod ends;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::Result;
use enara_rdma::Endpoint;
use enara_stream::Config;

use self::ends::{Carrier, Client, Server, Turn};
use super::network::link::{Impairment, Link, PORT};
use crate::ends::pattern;
use crate::namespaces;
use crate::report::{Figure, Report};
use crate::timing::{median, percentiles};

const SUBJECTS: [&str; 2] = ["rdma", "tcp"];
const RATIO: &str = "rdma/tcp";

/// The length of a streaming call's messages.
const MESSAGE: usize = 64 << 10;

const CAPPED: &str = "stream-flow-cap";
/// The least that the capped stream carries, over TCP's.
const CAPPED_GATE: f64 = 3.0;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the cases whose names contain this, such as stream.
    filter: Option<String>,
    /// The turns of each subject in a stream. A unary case has five times as many.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    turns: u16,
}

#[derive(Clone, Copy)]
enum Load {
    /// A body's length, and the calls in flight.
    Unary(usize, usize),
    Stream(Turn),
}

const fn turn(warm_up_ms: u64, measured_ms: u64) -> Turn {
    Turn {
        warm_up: Duration::from_millis(warm_up_ms),
        measured: Duration::from_millis(measured_ms),
    }
}

fn cases() -> impl Iterator<Item = (String, Impairment, Load)> {
    let unary = [1, 32].into_iter().flat_map(|depth| {
        [64, 1024, 2048]
            .map(|len| (format!("unary-{len}-d{depth}"), Impairment::None, Load::Unary(len, depth)))
    });
    // The policer saves up a second's worth while a flow rests, and the warm-up spends that.
    unary.chain([
        ("stream".to_owned(), Impairment::None, Load::Stream(turn(50, 300))),
        (CAPPED.to_owned(), Impairment::FlowCap, Load::Stream(turn(1000, 1000))),
    ])
}

pub fn run(arguments: &Arguments) -> Result<Report> {
    let mut all = Report::default();
    let filter = arguments.filter.as_deref().unwrap_or_default();
    for (case, impairment, load) in cases().filter(|(case, ..)| case.contains(filter)) {
        all.add(run_case(&case, impairment, load, arguments.turns.into())?.into_figures());
        if case == CAPPED {
            let ratio = all.value(CAPPED, RATIO, "rate_ratio")?;
            all.floor("the capped stream's ratio", ratio, CAPPED_GATE);
        }
    }
    Ok(all)
}

/// The link polices what comes to its own server, so gRPC's client runs at that end.
fn run_case(case: &str, impairment: Impairment, load: Load, turns: usize) -> Result<Report> {
    let link = Link { pair: 0, mtu: 1500, impairment };
    let addresses = [PORT, PORT + 1].map(|port| SocketAddr::from((link.client(), port)));
    let (is_done, (listening, await_server)) = (&AtomicBool::new(false), channel());
    let (measured, figures) = channel();
    let serve = move || {
        link.set_up_client()?;
        let config = on_udp()?;
        let carriers = [Carrier::Streams(&config), Carrier::Tcp];
        let server = Server::bind(&[0, 1].map(|nth| (addresses[nth], carriers[nth])))?;
        listening.send(())?;
        server.serve_while(|| !is_done.load(Ordering::Relaxed));
        Ok(figures.recv()?)
    };
    let call = move || {
        link.set_up_server()?;
        await_server.recv()?;
        let ours = Client::connect(addresses[0], Carrier::Streams(&on_udp()?))?;
        let clients = [ours, Client::connect(addresses[1], Carrier::Tcp)?];
        Ok(measured.send(measure(&clients, case, load, turns)?)?)
    };
    let call_and_stop = move || {
        let outcome = call();
        is_done.store(true, Ordering::Relaxed);
        outcome
    };
    namespaces::run(1, serve, call_and_stop, || ())
}

/// An endpoint of the thread's own namespace, which never falls back.
fn on_udp() -> Result<Config> {
    Ok(Config::new().endpoint(Endpoint::open("udp", enara_rdma::Config::new())?)?)
}

fn measure(clients: &[Client; 2], case: &str, load: Load, turns: usize) -> Result<Report> {
    let (metric, turns) = match load {
        Load::Unary(..) => ("calls_per_s", 5 * turns),
        Load::Stream(_) => ("Gbps", turns),
    };
    let (body, mut samples) = (pattern(), [(); 2].map(|()| (Vec::new(), Vec::new())));
    for _ in 0..turns {
        for (client, (rates, trips)) in clients.iter().zip(&mut samples) {
            rates.push(match load {
                Load::Unary(len, depth) => client.unary(&body[..len], depth, turn(5, 25), trips)?,
                Load::Stream(turn) => client.stream(&body[..MESSAGE], turn)?,
            });
        }
    }
    let mut report = Report::default();
    for (subject, (rates, trips)) in SUBJECTS.into_iter().zip(samples) {
        report.add([Figure::new(case, subject, metric, median(rates))]);
        if !trips.is_empty() {
            report.add(percentiles(case, subject, trips));
        }
    }
    let [ours, theirs] = SUBJECTS.map(|subject| report.value(case, subject, metric));
    report.add([Figure::new(case, RATIO, "rate_ratio", ours? / theirs?)]);
    Ok(report)
}
