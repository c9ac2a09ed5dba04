//! All the connections and listeners of one queue.
//!
//! `table` has the state. `calls` are the program's, `demux` takes segments and the time, and
//! `listen` takes the segments that belong to no connection. Each leaves the connections that it
//! touched to `service`, which sends for them. No step visits an idle connection.

mod calls;
mod demux;
mod listen;
mod service;
mod table;

pub use table::{Ready, StreamId, Tcp};
