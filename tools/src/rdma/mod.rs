//! What `enara rdma` is made of.
//!
//! A `station` is an endpoint on the device that was asked for. A `client` connects with an
//! `order`, for which the `server` sets memory aside, and then repeats one operation.

pub mod client;
pub mod order;
mod pattern;
pub mod server;
pub mod station;
pub mod totals;
