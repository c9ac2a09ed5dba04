//! One module for each name that `benches/run` takes.

pub mod dpdk;
pub mod driver;
