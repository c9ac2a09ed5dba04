//! The parts of `pktgen`, `echo`, `latency` and `rfc2544`.
//!
//! A `tester` runs `streams` on a port or on the kernel's sockets. An [`Interface`] is an open port
//! with its addresses. Each of its queues belongs to a `workers::Task`, which a pinned thread
//! polls. The main thread runs the `supervisor`.

pub mod args;
pub mod echo;
pub mod interface;
pub mod interval_log;
mod kernel;
pub mod latency_files;
mod load;
pub mod outcome;
mod queue_task;
mod receipt;
mod receiver;
pub mod replay;
pub mod rfc2544;
mod rx_stats;
pub mod schedule;
pub mod search;
mod sequence;
pub mod sizes;
pub mod streams;
pub mod supervisor;
pub mod tester;
mod vlan;
pub mod workers;

pub use interface::Interface;
