//! The parts of `enara rdma serve`, `bw` and `lat`.
//!
//! `setup` opens an endpoint on the chosen device. A `client` connects and sends its `params`, for
//! which the `server` allocates memory. The client then repeats one operation.

pub mod client;
pub mod params;
pub mod server;
pub mod setup;
