//! Ports on a kernel interface, through AF_XDP.

mod attach;
mod ending;
mod options;
mod port;
mod queue;

pub use options::Options;
pub(crate) use port::Port;
pub(crate) use queue::Queue;
