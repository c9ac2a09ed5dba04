//! One connection: the transmission control block of RFC 9293, and the events that change it.
//!
//! `tcb` has the state, and the program's calls. `handshake` and `input` take segments, `timeout`
//! takes the time, and `output` writes what has become due.

mod handshake;
mod input;
mod output;
mod tcb;
mod timeout;

pub use handshake::{Identity, send_syn};
pub use input::Reply;
pub use tcb::{Connection, Owed, Owner, timestamp};
