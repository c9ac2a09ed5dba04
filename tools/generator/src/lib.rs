//! The loop that builds `enara pktgen`'s frames. Internal to enara, with no stable API. It is a
//! separate crate so that the benchmarks time the code that ships.

#![forbid(unsafe_code)]

mod flow_table;
mod generator;
mod stamp;

pub use flow_table::{FlowTable, Marking, VLAN_TAG};
pub use generator::{FCS, Generator};
pub use stamp::Stamp;
