//! RDMA queue pairs through their public API, on models joined by a network that the test controls.

mod api;
mod bytes;
mod completion_queues;
mod connections;
mod cores;
mod datagrams;
mod deregistration;
mod external;
mod field_reports;
mod keep_alive;
mod lent;
mod marks;
mod memory;
mod multipath;
mod net;
mod operations;
mod path_mtu;
mod security;
mod sharing;
mod simulation;
mod sockets;
mod soundness;
mod source;
mod timeouts;
mod upgrade;
mod vpc;
