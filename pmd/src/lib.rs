//! A kernel-bypass driver for Amazon's ENA, with a safe zero-copy packet API.
//!
//! Open a [`Port`], take a [`Queue`] from it for each thread, and move [`Packet`]s through the
//! queue a [`Batch`] at a time. The library watches the device and resets it when it must; queues
//! and packets stay valid throughout.
//!
//! ```
//! use enara::{Batch, Config, Error, Port};
//!
//! fn echo(device: &str) -> Result<(), Error> {
//!     let port = Port::open(device, Config::new())?;
//!     let mut queue = port.take_queue(0)?;
//!     let mut batch = Batch::new();
//!     for _ in 0..1000 {
//!         queue.recv(&mut batch)?;
//!         for packet in &mut batch {
//!             if let Some(macs) = packet.first_chunk_mut::<12>() {
//!                 macs.rotate_left(6);
//!             }
//!         }
//!         queue.send(&mut batch)?; // What did not fit stays in the batch.
//!         queue.recycle(&mut batch);
//!     }
//!     Ok(())
//! }
//! # #[cfg(feature = "model")]
//! echo("model")?;
//! # Ok::<(), Error>(())
//! ```
//!
//! | For | Use | Feature |
//! |---|---|---|
//! | ARP, neighbour discovery, ping and UDP | [`net`] | |
//! | TCP, RDMA and UDP on one queue | [`reactor`] | |
//! | Sending without a copy | [`RegisteredMemory`], [`Queue::send_gather`] | |
//! | Which queue a flow will reach | [`rss`], [`Rule`] | |
//! | An ENA, through VFIO or UIO | A PCI address in [`Port::open`] | `ena`, a default |
//! | A device in software, for tests | `model` | `model`, a default |
//! | TCP | `tcp` | `tcp` |
//! | TCP for tokio and hyper | `tcp::tokio` | `tokio` |
//! | Writing pcapng | `capture` | `capture` |
//! | `enara stats` and `enara capture` | `monitor` | `monitor` |
//!
//! # Stability
//! A program that follows this documentation keeps working. A release breaks it only where users
//! gain, and its changelog gives the upgrade step. Hidden items, the
//! crates that this one is built from, and the text of messages change freely.

#![warn(missing_debug_implementations, clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod affinity;
mod backend;
#[cfg(feature = "capture")]
pub mod capture;
mod config;
mod device;

#[cfg(feature = "model")]
pub mod model;
#[cfg(feature = "monitor")]
pub mod monitor;
pub mod net;
mod port;
mod queue;
pub mod reactor;
#[cfg(feature = "capture")]
mod tap;
#[cfg(feature = "tcp")]
pub mod tcp;
#[cfg(all(feature = "tcp", feature = "monitor"))]
mod tcp_stacks;

pub use affinity::pin_to_core;
pub use config::Config;
pub use device::Carrier;
pub use enara_base::{
    Batch, Chain, Clock, ClockReading, DeviceStats, Drain, Error, ErrorKind, Event, Fencing, Flow,
    GatherBatch, Info, LlqInfo, LlqMapping, Moderation, NoRoom, Offloads, Packet, Protocol,
    QueueStats, Refusal, RegisteredMemory, ResetCause, Rule, RuleId, Sent, Stats, Timestamp,
    TxMode, TxTimestamp, XdpInfo, XdpMode,
};

pub use port::Port;
pub use queue::Queue;

/// Internet checksums in software.
pub mod checksum {
    pub use enara_base::frame::checksum::{fill, is_valid};
}

/// Receive-side scaling: the device's hash, and which queue a flow will reach.
pub mod rss {
    pub use enara_base::rss::{DEFAULT_KEY, Flavour, HashFunction, Key, Predictor, Unpredictable};
}
