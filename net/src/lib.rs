//! Internal to enara, with no stable API: ARP, neighbour discovery, ICMP, IGMP, MLD, UDP and TCP.
//!
//! This crate reads and writes packets. It has no queue, does no I/O and reads no clock.

mod address;
mod arp;
mod datagram;
mod icmp;
mod interface;
mod losses;
mod multicast;
mod neighbours;
mod reassembly;
mod routes;
#[cfg(feature = "tcp")]
pub mod tcp;
mod template;
mod wire;

pub use address::Address;
pub use datagram::Datagram;
pub use interface::{Fragmented, Interface};
pub use reassembly::Reassembled;
pub use routes::Route;
pub use template::UdpTemplate;

/// An Ethernet address.
pub type Mac = [u8; 6];
