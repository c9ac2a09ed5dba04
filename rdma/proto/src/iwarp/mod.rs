//! iWARP: RDMA on a TCP stream.
//!
//! The ends trade [`Greeting`]s, which yield [`Terms`], and then each runs a [`Connection`].
//!
//! | Layer | RFC | Here |
//! |---|---|---|
//! | MPA set-up | 5044, 6581 | `greeting` |
//! | MPA framing, without markers | 5044 | `framing` |
//! | DDP and RDMAP headers | 5041, 5040, 7306 | `header`, `cause` |
//! | What they mean | 5040, 7306 | `requester`, `responder`, `connection` |

mod cause;
mod connection;
mod framing;
mod greeting;
mod header;
mod held;
mod requester;
mod responder;

pub use cause::Cause;
pub use connection::{Connection, Fault};
pub use framing::{Deframer, Frame, MAX_PAYLOAD, Segment, emit_terminate, payload_within};
pub use greeting::{Enhanced, Extension, Greeting, Preferences, Ready, Role, Terms};
pub use header::{Header, Message};
pub use requester::Answer;

use crate::wire::Remote;

/// The key that our reads name for their responses. A response is placed only in the read that it
/// answers, so this key opens nothing, provided that no memory is registered under it.
pub const SINK_KEY: u32 = 1;

/// A segment to send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// Its headers.
    pub header: Header,
    /// The length of its payload.
    pub len: usize,
    /// Where that is.
    pub source: Source,
}

/// Where the payload of an [`Outgoing`] is.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// It has none.
    None,
    /// In the request that [`Connection::token`] finds by this number, from `start` on.
    #[expect(missing_docs, reason = "described above")]
    Request { number: u64, start: usize },
    /// In memory that has just been found readable.
    Memory(Remote),
}

impl Outgoing {
    fn bare(message: Message) -> Self {
        Self { header: Header { message, last: true }, len: 0, source: Source::None }
    }
}
