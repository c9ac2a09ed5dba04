//! The parts of `enara tcp serve`, `bw` and `lat`.
//!
//! `setup` opens a `network`, which is our `stack` on a port or the `kernel`'s. A `client` connects
//! and sends messages, as `protocol` describes. The `server` has a `session` for each client.

pub mod client;
mod kernel;
pub mod network;
pub mod protocol;
pub mod server;
mod session;
pub mod setup;
mod stack;
