//! `enara rdma serve`

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::failure::Failure;
use crate::measure::ClientCounts;
use crate::output::{Report, progress, table};
use crate::rdma::server::{Limits, Server};
use crate::rdma::setup::{DEFAULT_PORT, EndpointArgs, TransportReport};
use crate::stop::{self, Stop};
use crate::units::{self, Peer};

#[derive(clap::Args)]
pub struct Args {
    /// Where clients connect [default: port 7471 of the device's addresses, or of 127.0.0.1 if it has none]
    #[arg(long, value_name = "IP:PORT", value_parser = units::peer)]
    listen: Option<Peer>,

    /// Stop after this long [default: at SIGINT or SIGTERM]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,

    #[command(flatten)]
    limits: Limits,

    #[command(flatten)]
    setup: EndpointArgs,
}

pub fn run(args: &Args) -> Result<Served, Failure> {
    let endpoint_args = args.setup.checked()?;
    let (stop, ip) = (Stop::on_signals()?, args.listen.map(|it| it.ip));
    let port = args.listen.and_then(|it| it.port).unwrap_or(DEFAULT_PORT);
    let mut setup = endpoint_args.open()?;
    endpoint_args.port.pin(0)?;
    // A listener on the kernel's network stays on loopback unless it is given an address.
    let has_ipv6 = setup.addresses.iter().any(|address| address.is_ipv6());
    let usual = match setup.addresses.first() {
        _ if setup.endpoint.port().is_some() && has_ipv6 => Ipv6Addr::UNSPECIFIED.into(),
        _ if setup.endpoint.port().is_some() => Ipv4Addr::UNSPECIFIED.into(),
        first => first.copied().unwrap_or(Ipv4Addr::LOCALHOST.into()),
    };
    let bound = setup
        .endpoint
        .listen(SocketAddr::new(ip.unwrap_or(usual), port))
        .map_err(Failure::from_input)?;
    if endpoint_args.port.is_unconnected_model() {
        tracing::warn!(
            "no client can reach a model with no wire: give -d udp, or -d model,tap=NAME"
        );
    }
    let everywhere = bound.ip().is_unspecified() && !setup.addresses.is_empty();
    let own = if everywhere { setup.addresses.clone() } else { vec![bound.ip()] };
    let own: Vec<_> = own.iter().map(|&ip| SocketAddr::new(ip, bound.port()).to_string()).collect();
    progress(format_args!("listening on {}", own.join(", ")));

    stop::end_after(args.duration);
    let (start, duration) = (Instant::now(), args.duration.unwrap_or(Duration::MAX));
    let mut server = Server::new(&mut setup.endpoint, args.limits, &endpoint_args, progress);
    let ended = server.serve_until(|| stop.requested() || start.elapsed() >= duration);
    let counts = server.counts;
    setup.record.fail(ended.err());
    Ok(Served { counts, transport_report: setup.close(None, &stop) })
}

#[derive(Serialize)]
pub struct Served {
    #[serde(flatten)]
    counts: ClientCounts,
    #[serde(flatten)]
    transport_report: TransportReport,
}

impl Report for Served {
    fn passed(&self) -> bool {
        self.transport_report.record.passed()
    }
}

impl fmt::Display for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        table(f, [self.counts.row()].into_iter().chain(self.transport_report.rows()))
    }
}
