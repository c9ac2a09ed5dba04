//! The arguments that open a port and put it on a network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use enara::monitor::Monitor;
use enara::net::{Address, Host, Mac};
use enara::{Batch, Config, ErrorKind, Fencing, Port, Queue, TxMode};

use crate::failure::Failure;
use crate::host::{Defaults, check_xdp};
use crate::stop::Stop;
use crate::units::{self, Cores, Peer};

/// A model's own addresses and its far end's, from the ranges set aside for documentation.
const MODEL_V4: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];
const MODEL_V6: [Ipv6Addr; 2] = [
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1),
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2),
];

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Port")]
pub struct PortArgs {
    /// A PCI address, xdp:IFACE[,udp=PORTS], or model[:PROFILE][,tap=NAME][,fault=KIND@TIME][,pps=N]
    #[arg(short, long, default_value = "model")]
    pub device: String,

    /// The port's own address; may be repeated [default: the interface's, or as `enara bind`
    /// recorded; on a model, 192.0.2.1/24 and 2001:db8::1/64]
    #[arg(long, value_name = "IP/LEN", value_delimiter = ',')]
    pub address: Vec<Address>,

    /// The router for other subnets; one for each family [default: as recorded]
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    pub gateway: Vec<IpAddr>,

    /// The largest frame without its Ethernet header and FCS [default: as recorded, or 1500]
    #[arg(long, value_name = "BYTES", value_parser = units::count::<usize>)]
    pub mtu: Option<usize>,

    /// Pin a polling thread to each of these CPUs, such as 2,4-7 [default: the one it starts on]
    #[arg(long, value_name = "LIST", value_parser = units::cores)]
    pub cores: Option<Cores>,

    /// The number of queues, shared out among the cores [default: one for each]
    #[arg(long, value_name = "N", value_parser = units::count::<usize>)]
    pub queues: Option<usize>,

    /// The depth of each Rx ring [default: 1024]
    #[arg(long, value_name = "N", value_parser = units::count::<usize>)]
    rx_ring: Option<usize>,

    /// The depth of each Tx ring [default: the deepest on offer]
    #[arg(long, value_name = "N", value_parser = units::count::<usize>)]
    tx_ring: Option<usize>,

    /// Each queue's page cache, in units of 1,024 buffers; 0 turns it off [default: 2]
    #[arg(long, value_name = "N")]
    lpc_size: Option<usize>,

    /// The size of an LLQ entry, or `off` for descriptors in host memory
    #[arg(long, value_name = "MODE", default_value = "auto", ignore_case = true)]
    llq: LlqMode,

    /// Fence LLQ stores before each doorbell, or before each entry as Amazon's drivers do
    #[arg(long, value_name = "WHEN", default_value = "doorbell", ignore_case = true)]
    fence: Fence,

    /// Accept a device with no IOMMU, if it was not bound with `enara bind --no-iommu`
    #[arg(long)]
    no_iommu: bool,

    /// Attach to an xdp: interface even if that cuts off the default route or an SSH connection
    #[arg(long)]
    force: bool,

    /// Do not let `enara stats` and `enara capture` watch this process
    #[arg(long)]
    no_monitor: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LlqMode {
    Auto,
    #[value(name = "128")]
    Narrow,
    #[value(name = "256")]
    Wide,
    Off,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Fence {
    Doorbell,
    Entry,
}

impl PortArgs {
    /// The CPUs to poll on.
    pub fn cores(&self) -> Vec<usize> {
        self.cores.clone().map_or_else(|| vec![rustix::thread::sched_getcpu()], |cores| cores.0)
    }

    /// `to`, which only a model may go without.
    pub fn peer(&self, to: Option<Peer>) -> Result<Peer, Failure> {
        let only_ipv6 = !self.address.is_empty() && self.address.iter().all(|it| it.ip().is_ipv6());
        let ip = if only_ipv6 { MODEL_V6[1].into() } else { MODEL_V4[1].into() };
        to.or(self.is_model().then_some(Peer { ip, port: None })).ok_or_else(|| {
            Failure::usage(format!(
                "{:?} is not a model, so nothing is sent unless you say where: give --to IP:PORT",
                self.device
            ))
        })
    }

    /// Brings the port up, and takes all its queues.
    pub fn open(&self) -> Result<Link, Failure> {
        let port = self.open_port()?;
        let host = self.host(&port)?;
        let queues = (0..port.info().queues).map(|index| port.take_queue(index));
        let queues = queues.collect::<Result<_, _>>()?;
        Ok(Link { _monitor: self.monitor(&port), port, host, queues, cores: self.cores() })
    }

    /// Brings the port up, which needs no address.
    pub fn open_port(&self) -> Result<Port, Failure> {
        Port::open(&self.device, self.port_config()?.queues(self.queue_count()?)).map_err(blame)
    }

    fn queue_count(&self) -> Result<usize, Failure> {
        let cores = self.cores();
        let queues = self.queues.unwrap_or(cores.len());
        if queues < cores.len() {
            return Err(Failure::usage(
                "each core needs a queue: raise --queues or list fewer --cores",
            ));
        }
        Ok(queues)
    }

    /// All the port's settings but its queues, if it is safe to open.
    pub fn port_config(&self) -> Result<Config, Failure> {
        let defaults = self.defaults()?;
        if !self.force {
            check_xdp(&self.device)?;
        }
        Ok(self.config(&defaults))
    }

    /// A run is worth more than the means to watch it.
    pub fn monitor(&self, port: &Port) -> Option<Monitor> {
        let monitor = (!self.no_monitor).then(|| Monitor::start(port))?;
        monitor.inspect_err(|error| tracing::warn!("`enara stats` will not work: {error}")).ok()
    }

    pub fn is_model(&self) -> bool {
        let kind = self.device.trim().split([':', ',']).next();
        kind.is_some_and(|kind| kind.eq_ignore_ascii_case("model"))
    }

    fn defaults(&self) -> Result<Defaults, Failure> {
        if !self.is_model() {
            return Ok(Defaults::of(self.device.trim())?);
        }
        Ok(Defaults {
            addresses: vec![(MODEL_V4[0].into(), 24), (MODEL_V6[0].into(), 64)],
            gateways: vec![MODEL_V4[1].into(), MODEL_V6[1].into()],
            ..Defaults::default()
        })
    }

    fn config(&self, defaults: &Defaults) -> Config {
        let config = Config::new()
            .allow_no_iommu(self.no_iommu || defaults.allow_no_iommu)
            .tx_mode(match self.llq {
                LlqMode::Auto => TxMode::Auto,
                LlqMode::Narrow => TxMode::Llq128,
                LlqMode::Wide => TxMode::Llq256,
                LlqMode::Off => TxMode::Host,
            })
            .fencing(match self.fence {
                Fence::Doorbell => Fencing::PerDoorbell,
                Fence::Entry => Fencing::PerEntry,
            });
        let mtu = self.mtu.or(defaults.mtu.map(|mtu| mtu as usize));
        let config = mtu.into_iter().fold(config, Config::mtu);
        let config = self.rx_ring.into_iter().fold(config, Config::rx_ring);
        let config = self.tx_ring.into_iter().fold(config, Config::tx_ring);
        self.lpc_size.into_iter().fold(config, Config::lpc_size)
    }

    /// What answers for the port's addresses.
    pub fn host(&self, port: &Port) -> Result<Host, Failure> {
        let (addresses, gateways) = self.network()?;
        Host::new(port, addresses, gateways).map_err(blame)
    }

    /// The port's addresses and gateways.
    pub fn network(&self) -> Result<(Vec<Address>, Vec<IpAddr>), Failure> {
        let defaults = self.defaults()?;
        let usual = defaults.addresses.iter().map(|&(ip, prefix)| Address::new(ip, prefix));
        let usual = usual.collect::<Result<Vec<_>, _>>()?;
        let is_foreign = |own: &&Address| usual.iter().all(|it| it.ip() != own.ip());
        if defaults.interface.is_some()
            && let Some(foreign) = self.address.iter().find(is_foreign)
        {
            tracing::warn!("the interface did not have {foreign}, so a VPC may drop its packets");
        }
        let addresses = if self.address.is_empty() { usual } else { self.address.clone() };
        if addresses.is_empty() {
            return Err(Failure::usage(
                "the port's address is not on record: give --address IP/LEN",
            ));
        }
        Ok((addresses, self.gateway.iter().copied().chain(defaults.gateways).collect()))
    }
}

/// An open port, its addresses, its queues and the cores that are to poll them.
pub struct Link {
    _monitor: Option<Monitor>,
    pub port: Port,
    pub host: Host,
    pub queues: Vec<Queue>,
    pub cores: Vec<usize>,
}

impl Link {
    /// The MAC address of the next hop towards `to`, whichever queue the answer comes on.
    pub fn resolve(&mut self, to: IpAddr, timeout: Duration, stop: &Stop) -> Result<Mac, Failure> {
        const SLICE: Duration = Duration::from_millis(10);
        let (start, mut batch) = (Instant::now(), Batch::new());
        while !stop.requested() {
            match self.host.resolve(&mut self.queues[0], to, SLICE) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                outcome => return outcome.map_err(blame),
            }
            if start.elapsed() >= timeout {
                return Err(Failure::new(format!(
                    "{to}, or the gateway to it, did not answer ARP or neighbour discovery within \
                     {timeout:?}: check that it is up, and check --address and --gateway"
                )));
            }
            for queue in &mut self.queues[1..] {
                self.host.recv(queue, &mut batch, |_| {})?;
            }
        }
        Err(Failure::new(format!("interrupted while waiting for {to} to answer")))
    }
}

/// What the library calls invalid input came from the command line.
pub fn blame(error: enara::Error) -> Failure {
    match error.kind() {
        ErrorKind::InvalidInput => Failure::usage(error),
        _ => Failure::new(error),
    }
}
