//! `enara rdma serve`

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::failure::Failure;
use crate::output::{Report, progress, table};
use crate::rdma::server::{Limits, Server, Visits};
use crate::rdma::station::{Carried, Role, StationArgs, USUAL_PORT};
use crate::stop::Stop;
use crate::traffic::blame;
use crate::units::{self, Peer};

#[derive(clap::Args)]
pub struct Args {
    /// Where clients connect [default: port 7471 of the device's addresses, or of 127.0.0.1 for udp]
    #[arg(long, value_name = "IP:PORT", value_parser = units::peer)]
    listen: Option<Peer>,

    /// Stop after this long [default: at SIGINT or SIGTERM]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,

    #[command(flatten)]
    limits: Limits,

    #[command(flatten)]
    station: StationArgs,
}

pub fn run(args: &Args) -> Result<Served, Failure> {
    args.station.check()?;
    let (stop, ip) = (Stop::on_signals()?, args.listen.map(|it| it.ip));
    let port = args.listen.and_then(|it| it.port).unwrap_or(USUAL_PORT);
    let mut station = args.station.open(Role::Server(ip))?;
    args.station.pin(0)?;
    let ip = ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    station.endpoint.listen(SocketAddr::new(ip, port)).map_err(blame)?;
    if args.station.is_lone_model() {
        tracing::warn!(
            "no client can reach a model with no wire: give -d udp, or -d model,tap=NAME"
        );
    }
    let own = station.addresses.iter().filter(|&&own| ip.is_unspecified() || own == ip);
    let own: Vec<_> = own.map(|&own| SocketAddr::new(own, port).to_string()).collect();
    progress(format_args!("listening on {}", own.join(", ")));

    let (start, duration) = (Instant::now(), args.duration.unwrap_or(Duration::MAX));
    let mut server =
        Server::new(&mut station.endpoint, args.limits, args.station.timeout, progress);
    let ended = server.serve_until(|| stop.requested() || start.elapsed() >= duration);
    let visits = server.visits;
    station.record.fail(ended.err());
    Ok(Served { visits, carried: station.close(&stop) })
}

#[derive(Serialize)]
pub struct Served {
    #[serde(flatten)]
    visits: Visits,
    #[serde(flatten)]
    carried: Carried,
}

impl Report for Served {
    fn passed(&self) -> bool {
        self.carried.record.passed()
    }
}

impl fmt::Display for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Visits { clients, refused } = self.visits;
        let visits = ["clients".into(), format!("{clients} served, {refused} refused")];
        table(f, [visits].into_iter().chain(self.carried.rows()))
    }
}
