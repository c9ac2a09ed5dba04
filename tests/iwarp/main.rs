//! iWARP: its state machines against Linux's captures and against noise, and the `tcp` back end on
//! loopback. What every back end must do is in the conformance suite.

#[expect(dead_code, reason = "only the pattern is needed here")]
#[path = "../rdma/bytes.rs"]
mod bytes;
mod captures;
mod closing;
mod deregistration;
mod ends;
mod fuzz;
#[path = "../rdma/lent.rs"]
mod lent;
mod machine;
mod placement;
mod protocol;
mod raw_peers;
mod sockets;

use bytes::pattern;
