//! `enara tcp serve`

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::failure::Failure;
use crate::measure::ClientCounts;
use crate::output::{Report, progress, table};
use crate::stop::{self, Stop};
use crate::tcp::network::listens_at;
use crate::tcp::protocol::DEFAULT_PORT;
use crate::tcp::server::{BACKLOG, Server};
use crate::tcp::setup::{NetworkArgs, NetworkReport};
use crate::units::{self, Peer};

#[derive(clap::Args)]
pub struct Args {
    /// Where clients connect [default: port 7472 of the device's addresses, or with --kernel of 127.0.0.1]
    #[arg(long, value_name = "IP:PORT", value_parser = units::peer)]
    listen: Option<Peer>,

    /// Stop after this long [default: at SIGINT or SIGTERM]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,

    /// Maximum number of clients at once
    #[arg(long, value_name = "N", default_value = "64", value_parser = units::count::<usize>)]
    max_clients: usize,

    #[command(flatten)]
    setup: NetworkArgs,
}

pub fn run(args: &Args) -> Result<Served, Failure> {
    let stop = Stop::on_signals()?;
    let port = args.listen.and_then(|it| it.port).unwrap_or(DEFAULT_PORT);
    let mut setup = args.setup.open(Some(port))?;
    args.setup.port.pin(0)?;
    // A listener on the kernel's network stays on loopback unless it is given an address.
    let usual =
        if args.setup.kernel { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let ip = args.listen.map_or(usual, |it| it.ip);
    let own = if args.setup.kernel { vec![ip] } else { matching(ip, &setup.addresses)? };
    let listened = setup.network.listen(SocketAddr::new(ip, port), BACKLOG);
    listened.map_err(|error| Failure::from_input(error.into()))?;
    if args.setup.is_unconnected_model() {
        tracing::warn!(
            "no client can reach a model with no wire: give --kernel, or -d model,tap=NAME"
        );
    }
    let own: Vec<_> = own.iter().map(|&ip| SocketAddr::new(ip, port).to_string()).collect();
    progress(format_args!("listening on {}", own.join(", ")));

    stop::end_after(args.duration);
    let (start, duration) = (Instant::now(), args.duration.unwrap_or(Duration::MAX));
    let mut server =
        Server::new(&mut *setup.network, args.max_clients, args.setup.timeout, progress);
    let ended = server.serve_until(|| stop.requested() || start.elapsed() >= duration);
    let counts = server.counts;
    setup.record.fail(ended.err());
    Ok(Served { counts, network_report: setup.close(None, &stop) })
}

/// The port's addresses that a listener on `ip` serves.
fn matching(ip: IpAddr, addresses: &[IpAddr]) -> Result<Vec<IpAddr>, Failure> {
    let own: Vec<_> = addresses.iter().copied().filter(|&own| listens_at(ip, own)).collect();
    if own.is_empty() {
        return Err(Failure::usage(format!(
            "the port has no address {ip}: give it with --address, or leave out --listen"
        )));
    }
    Ok(own)
}

#[derive(Serialize)]
pub struct Served {
    #[serde(flatten)]
    counts: ClientCounts,
    #[serde(flatten)]
    network_report: NetworkReport,
}

impl Report for Served {
    fn passed(&self) -> bool {
        self.network_report.record.passed()
    }
}

impl fmt::Display for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        table(f, [self.counts.row()].into_iter().chain(self.network_report.rows()))
    }
}
