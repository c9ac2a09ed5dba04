//! Ports on a kernel interface, through AF_XDP.

mod options;
mod port;
mod queue;

pub(crate) use port::Port;
pub(crate) use queue::Queue;
