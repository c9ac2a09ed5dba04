//! Routes IPv4 between the subnets of two ports, until it is killed.
//!
//! In a VPC, turn off both interfaces' source/destination check.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr};

use clap::Parser;
use enara::net::{Address, Host};
use enara::{Batch, Config, Packet, Port, Queue};

const TTL: usize = 22;
const HEADER_CHECKSUM: usize = 24;

#[derive(Parser)]
struct Args {
    /// Such as 00:06.0, xdp:eth1 or model,tap=tap0
    left_device: String,
    /// Our own on that side, such as 192.0.2.1/24
    left_address: Address,
    right_device: String,
    right_address: Address,
    /// Accept a card with no IOMMU, as on all but metal instances
    #[arg(long)]
    no_iommu: bool,
}

struct Side {
    queue: Queue,
    host: Host,
    subnet: Address,
    arrived: Batch,
    /// For us, or for nobody.
    rest: Batch,
}

impl Side {
    fn open(device: &str, subnet: Address, config: Config) -> Result<Self, enara::Error> {
        let port = Port::open(device, config)?;
        let (queue, host) = (port.take_queue(0)?, Host::new(&port, [subnet], [])?);
        Ok(Self { queue, host, subnet, arrived: Batch::new(), rest: Batch::new() })
    }

    fn forward_to(&mut self, other: &mut Self) -> Result<(), enara::Error> {
        self.queue.recv(&mut self.arrived)?;
        self.arrived.retain_into(&mut self.rest, |packet| other.readdress(packet).is_some());
        if !self.arrived.is_empty() {
            other.queue.send(&mut self.arrived)?;
            self.queue.recycle(&mut self.arrived); // A router drops what does not fit.
        }
        self.host.serve(&mut self.queue, &mut self.rest)
    }

    /// Readies a packet to leave by this side. One whose next hop is not yet known is dropped.
    fn readdress(&mut self, packet: &mut Packet) -> Option<()> {
        let header = packet.first_chunk_mut::<34>()?;
        let to = IpAddr::from(Ipv4Addr::from(*header.last_chunk::<4>()?));
        if header[12..14] != [8, 0] || header[TTL] <= 1 || !self.subnet.contains(to) {
            return None;
        }
        header[..6].copy_from_slice(&self.host.try_resolve(&mut self.queue, to).ok()??);
        header[6..12].copy_from_slice(&self.host.mac());
        header[TTL] -= 1;
        // The checksum rises by as much as its word fell (RFC 1624), so a bad one stays bad.
        let checksum = header[HEADER_CHECKSUM..].first_chunk_mut()?;
        let (sum, carry) = (!u16::from_be_bytes(*checksum)).overflowing_add(!0x100);
        *checksum = (!(sum + u16::from(carry))).to_be_bytes();
        Some(())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let config = Config::new().allow_no_iommu(args.no_iommu);
    let mut left = Side::open(&args.left_device, args.left_address, config.clone())?;
    let mut right = Side::open(&args.right_device, args.right_address, config)?;
    println!("listening on {} and {}", args.left_address, args.right_address);
    loop {
        left.forward_to(&mut right)?;
        right.forward_to(&mut left)?;
    }
}
