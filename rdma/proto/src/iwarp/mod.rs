//! iWARP: RDMA on a TCP stream.
//!
//! The ends exchange [`MpaFrame`]s, which yield [`MpaParams`], and then each runs a [`Connection`].
//!
//! | Layer | RFC | Here |
//! |---|---|---|
//! | MPA start-up | 5044, 6581 | `mpa` |
//! | MPA framing, without markers | 5044 | `fpdu` |
//! | DDP and RDMAP headers | 5041, 5040, 7306 | `header`, `terminate` |
//! | RDMAP operations | 5040, 7306 | `requester`, `responder`, `connection` |

mod connection;
mod fpdu;
mod header;
mod mpa;
mod requester;
mod responder;
mod rnr_queue;
mod terminate;

pub use connection::{Connection, Fault, Placement};
pub use fpdu::{Deframer, Fpdu, MAX_PAYLOAD, Segment, emit_terminate, payload_within};
pub use header::{Header, Message};
pub use mpa::{Enhanced, MpaConfig, MpaFrame, MpaParams, Role, Rtr, VendorData};
pub use requester::Response;
pub use terminate::Cause;

use crate::wire::Remote;

/// The key that our reads name for their responses. A response is placed only in the read that it
/// answers, so this key opens nothing, provided that no memory is registered under it.
pub const SINK_STAG: u32 = 1;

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
