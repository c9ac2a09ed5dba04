//! The tasks of `enara echo`, on a port's queues or on the kernel's sockets.

mod counts;
pub mod queue;
pub mod socket;

pub use counts::{Counts, Settings};

pub use super::receipt::Tally;
