//! The `tcp` back end: iWARP on the kernel's sockets.
//!
//! A client's socket waits in the `lobby` until the program accepts it. Then, like one that we
//! dialled, it is a `link`, and once that is closed it is a `farewell`.

mod batch;
mod engine;
mod farewell;
mod link;
mod lobby;
mod poller;
mod socket;
mod watch;

pub(crate) use engine::Iwarp;
