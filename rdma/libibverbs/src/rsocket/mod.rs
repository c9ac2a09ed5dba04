//! rsockets: stream sockets on RDMA writes, with rdma-core's wire protocol. They use this library
//! as any program would, so none of their waits holds the adapter's lock.
//!
//! | Module | Job |
//! |---|---|
//! | `descriptors` | What each descriptor stands for, and `exit` |
//! | `epoll` | The rsockets of an epoll set |
//! | `service` | The thread that takes rdma_cm's events and completion events |
//! | `socket` | A socket's states, from `rsocket` to `rclose` |
//! | `stream` | A connection's two rings, and their flow control |
//! | `options`, `wire`, `bell` | Socket options, the formats, and waking a thread |
//! | `verbs` | Owning wrappers for the library's C functions |
//!
//! A call that would block fails with `EAGAIN`. If it was given a [`Bell`], that rings when it is
//! worth trying again. The sleep itself is in `c`, where signals and cancellation can end it.

mod bell;
mod descriptors;
mod epoll;
mod options;
mod service;
mod socket;
mod stream;
mod verbs;
mod wire;

pub use bell::Bell;
pub use descriptors::Descriptors;
pub use socket::Socket;
pub use verbs::read_address;
