//! InfiniBand's connected transports: RC (IBTA 9.7) and UC (IBTA 9.8).
//!
//! They never touch memory: the [`Requester`] names the part of a WQE's payload that a packet
//! carries, and the [`Responder`] works through a [`Target`].

pub(crate) mod ack_nak;
mod cwnd;
pub(crate) mod executor;
mod requester;
mod responder;
mod rto;
mod work;

pub use executor::{Access, Delivery, Target};

pub use requester::{Requester, RequesterOptions, RequesterStats, Segment, Slot, Wqe};
pub use responder::{Reply, Responder, ResponderOptions};
pub use work::{Operation, Work};

use crate::wire::{PathMtu, Psn};

/// The longest message.
pub const MAX_MESSAGE: usize = 1 << 31;

/// The most outstanding reads and atomics, each way.
pub const MAX_READS: u8 = 16;

/// The parameters that the two ends of a connection have agreed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnParams {
    /// The peer's queue pair.
    pub peer_qp: u32,
    /// The first PSN that we send.
    pub first_psn: Psn,
    /// The first PSN that the peer sends.
    pub peer_psn: Psn,
    /// The path MTU.
    pub mtu: PathMtu,
    /// The peer's responder resources.
    pub reads: u8,
    /// The RNR retry count that the peer's CM asked for. `None` is infinite.
    pub rnr_retries: Option<u8>,
    /// Set if both ends use the [multipath transport](crate::multipath).
    pub extension: Option<MultipathTerms>,
}

/// What two ends that use the [multipath transport](crate::multipath) have agreed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MultipathTerms {
    /// The version of its wire format.
    pub version: u8,
    /// The most payload in a packet.
    pub payload: u16,
}
