//! Follows a UDP feed whose datagrams start with a 64-bit big-endian sequence number, and reports
//! each gap. The feed may be to this host, to a multicast group or to a broadcast address.
//! `enara stats` then tells whether this machine lost the datagrams, and why.

use std::cmp::Ordering;
use std::error::Error;
use std::net::IpAddr;

use clap::Parser;
use enara::monitor::Monitor;
use enara::net::{Address, Datagram, Host};
use enara::{Batch, Config, Port};

#[derive(Parser)]
struct Args {
    /// Such as 00:06.0, xdp:eth0,udp=9000 or model,tap=tap0
    device: String,
    /// Our own, such as 192.0.2.1/24
    address: Address,
    /// The UDP port that the feed comes to
    port: u16,
    /// A multicast group to join, such as 239.1.1.1. May be repeated
    #[arg(long)]
    group: Vec<IpAddr>,
    /// Speak only IGMPv2, as an AWS Transit Gateway needs
    #[arg(long)]
    igmp_v2: bool,
    /// Stop after this many datagrams [default: never]
    #[arg(long)]
    count: Option<u64>,
    /// Accept a card with no IOMMU, as on all but metal instances
    #[arg(long)]
    no_iommu: bool,
}

#[derive(Default)]
struct Feed {
    next: Option<u64>,
    received: u64,
    skipped: u64,
    late: u64,
}

impl Feed {
    fn accept(&mut self, datagram: Datagram<'_>) {
        let Some((&number, _message)) = datagram.payload().split_first_chunk() else { return };
        let number = u64::from_be_bytes(number);
        let expected = self.next.unwrap_or(number);
        self.received += 1;
        match number.cmp(&expected) {
            Ordering::Less => return self.late += 1,
            Ordering::Equal => {}
            Ordering::Greater => {
                self.skipped += number - expected;
                let when = datagram.packet().timestamp().map(|it| (it.time(), it.clock()));
                println!("gap from {expected} to {}, seen at {when:?}", number - 1);
            }
        }
        self.next = Some(number.saturating_add(1));
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    // A deep ring rides out a burst, or a moment's stall.
    let config = Config::new().rx_ring(4096).timestamps(true).allow_no_iommu(args.no_iommu);
    let port = Port::open(&args.device, config)?;
    let _monitor = Monitor::start(&port)?;
    let host = Host::new(&port, [args.address], [])?;
    let (mut queue, mut batch, mut feed) = (port.take_queue(0)?, Batch::new(), Feed::default());
    if args.igmp_v2 {
        host.force_igmp_v2();
    }
    for &group in &args.group {
        host.join(&mut queue, group)?;
    }
    println!("listening on {}", args.address);

    while feed.received < args.count.unwrap_or(u64::MAX) {
        host.recv(&mut queue, &mut batch, |datagram| {
            if datagram.destination().port() == args.port {
                feed.accept(datagram);
            }
        })?;
    }
    for &group in &args.group {
        host.leave(&mut queue, group)?;
    }
    println!(
        "{} received, {} skipped, {} late or repeated",
        feed.received, feed.skipped, feed.late
    );
    Ok(())
}
