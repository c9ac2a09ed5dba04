//! libibverbs and librdmacm on enara's RDMA engine, to be preloaded into programs that use them.
//!
//! | Module | Job |
//! |---|---|
//! | `c` | The exported functions. They turn pointers into handles, and results into C's conventions |
//! | `polling` | Polls and arms a CQ across its shards |
//! | `runtime` | The process's one adapter: its locks, its progress threads, `fork` and `exit` |
//! | `sysfs`, `usage` | The files that show the device to the program, and its use to `enara rdma run` |
//! | `adapter` | All the state: the shards, each with an engine and its queues, and the memory, event channels, rdma_cm's identifiers |
//! | `device`, `qp_attr`, `convert` | Stateless: the device's attributes, `ibv_modify_qp`'s rules, WRs and WCs |
//! | `rsocket` | Stream sockets, as a client of the exported functions |

mod adapter;
mod c;
mod convert;
mod device;
mod lock;
mod polling;
mod qp_attr;
mod rsocket;
mod runtime;
mod sysfs;
mod usage;

use enara_rdma_engine::{Error, ErrorKind};
use rustix::io::Errno;

type Result<T> = std::result::Result<T, Errno>;

fn errno(error: Error) -> Errno {
    match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Closed => Errno::INVAL,
        ErrorKind::NotFound | ErrorKind::Gone => Errno::NODEV,
        ErrorKind::PermissionDenied => Errno::ACCESS,
        ErrorKind::InUse => Errno::ADDRINUSE,
        ErrorKind::Exhausted => Errno::NOMEM,
        ErrorKind::Unsupported => Errno::OPNOTSUPP,
        ErrorKind::TimedOut => Errno::TIMEDOUT,
        _ => Errno::IO,
    }
}

/// For a mistake in the set-up, whose remedy an errno cannot carry.
fn explain(error: Error) -> Errno {
    warn(&error);
    errno(error)
}

fn warn(message: impl std::fmt::Display) {
    let _ = rustix::io::write(std::io::stderr(), format!("enara: {message}\n").as_bytes());
}

fn require(condition: bool, otherwise: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}
