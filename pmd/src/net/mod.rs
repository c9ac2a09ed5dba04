//! Enough of a host to live on an IP network: ARP, neighbour discovery, ping, and zero-copy UDP
//! with multicast, broadcast and reassembly.
//!
//! A [`Host`] holds a port's addresses. Give each polling thread a clone, and show it what
//! arrives. It sends nothing by itself and starts no thread.
//!
//! ```
//! # #[cfg(feature = "model")] {
//! use std::time::Duration;
//!
//! use enara::net::Host;
//! use enara::{Batch, Config, Port};
//!
//! let port = Port::open("model", Config::new())?;
//! let mut queue = port.take_queue(0)?;
//! let host = Host::new(&port, ["192.0.2.1/24".parse()?], [])?;
//! let peer = "192.0.2.2:7".parse()?;
//! let next_hop = host.resolve(&mut queue, "192.0.2.2".parse()?, Duration::from_secs(5))?;
//! let template = host.udp_template(50000, peer, next_hop)?;
//!
//! let mut batch = Batch::new();
//! queue.alloc_batch(&mut batch, 1);
//! for packet in &mut batch {
//!     template.write(packet, 5)?.copy_from_slice(b"hello");
//! }
//! queue.send(&mut batch)?;
//!
//! let mut reply = Vec::new();
//! while reply.is_empty() {
//!     host.recv(&mut queue, &mut batch, |datagram| reply = datagram.payload().to_vec())?;
//! }
//! assert_eq!(reply, b"hello");
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! VLAN tags and IPv6 extension headers are left to the program.

mod host;

#[doc(inline)]
pub use enara_net::{Address, Datagram, Mac, UdpTemplate};
pub use host::Host;
