//! The multipath transport: reliable connections for a network that loses, reorders and caps flows.
//! docs/multipath.md has its format.
//!
//! Each direction has two sequence spaces, for requests and for responses, so that a message that
//! waits for a receive never holds up a read. Each has selective ACKs and retransmission. Both
//! share one congestion window and one set of paths.

mod congestion;
mod delayed_ack;
mod fragment;
mod input;
mod negotiation;
mod output;
mod paths;
mod pmtud;
mod reorder;
mod reorder_pool;
mod report;
mod requester;
mod responder;
mod scoreboard;
mod sender;
mod transport;
mod upgrade;

use std::net::IpAddr;
use std::time::Duration;

pub use fragment::{Fragmenter, Reassembler};
pub use input::PollTime;
pub use negotiation::{agree, is_enara, offer, payload_for_link};
pub use output::PacketMeta;
pub use paths::alternatives;
pub use reorder_pool::ReorderPool;
pub use report::Report;
pub use transport::Transport;
pub use upgrade::Upgrade;

use crate::transport::{RequesterStats, Target};

/// What a [`Transport`] needs of its endpoint, besides memory and receives.
pub trait Host: Target {
    /// The buffers for out-of-order requests.
    fn reorder_pool(&mut self) -> &mut ReorderPool;
    /// The counters.
    fn stats(&mut self) -> &mut RequesterStats;
}

/// The longest that an ACK waits for a packet to piggyback on.
pub const ACK_DELAY: Duration = Duration::from_micros(50);

/// Times are integers, as they are compared for every packet.
type Nanos = u64;

const MICROSECOND: Nanos = 1000;
const MILLISECOND: Nanos = 1000 * MICROSECOND;
const NEVER: Nanos = Nanos::MAX;

/// The most that IP, UDP and our own headers add to a payload.
const OVERHEAD: usize = 100;

/// The most unacknowledged packets in a sequence space, whatever their size.
const MAX_SPAN: usize = 1024;

/// The indices of the sequence spaces.
const REQUESTS: usize = 0;
const RESPONSES: usize = 1;

/// The same as [`OVERHEAD`], for one IP version.
fn overhead(peer: IpAddr) -> usize {
    if peer.is_ipv4() { OVERHEAD - 20 } else { OVERHEAD }
}

/// The most unacknowledged packets in a sequence space, which also bounds its reorder buffer.
fn span(payload: usize) -> usize {
    ((4 << 20) / payload).min(MAX_SPAN)
}

/// The packets in a message of `len` bytes. An empty one takes one.
#[inline]
fn packets(len: u32, payload: u32) -> u64 {
    if len <= payload { 1 } else { len.div_ceil(payload).into() }
}

#[inline]
const fn nanos(time: Duration) -> Nanos {
    time.as_nanos() as Nanos
}
