//! An interface's name, addresses and routes: read from the kernel, kept, and put back.

mod netlink;
mod restore;
mod route;
mod settings;

use std::io;
use std::net::IpAddr;

pub use netlink::Kernel;
pub use restore::restore;
pub use settings::Settings;
#[cfg(test)]
pub use settings::tests::{address, route};

/// What planning a bind needs to know of the network stack.
pub trait Network {
    /// The present settings of the interface with this index.
    fn settings(&self, index: u32) -> io::Result<Settings>;

    /// The index of the interface through which a packet would leave. None is sent.
    fn way_out(&self, from: IpAddr, to: IpAddr) -> Option<u32>;
}
