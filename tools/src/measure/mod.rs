//! What `serve`, `bw` and `lat` share between RDMA and TCP.

mod clients;
pub mod far_end;
mod length;
pub mod pattern;
mod totals;

use std::time::Duration;

pub use clients::{ClientCounts, printable};
pub use length::Length;
pub use totals::Totals;

/// How long a thread keeps polling after the last packet before it sleeps.
pub const SPIN: Duration = Duration::from_micros(200);
/// The longest interval between checks for signals and deadlines.
pub const TICK: Duration = Duration::from_millis(100);
