//! The result of a send.

use std::time::SystemTime;

use crate::QueueCounters;

/// How a send went. Packets that were not sent are still in the batch or chain, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sent {
    count: u32,
    refusal: Option<Refusal>,
}

impl Sent {
    /// The frames that the device took. It may still drop them over an allowance.
    #[inline]
    pub fn count(self) -> usize {
        self.count as usize
    }

    /// Why the frame that is now first was not sent, or `None` if all were.
    #[inline]
    pub fn refusal(self) -> Option<Refusal> {
        self.refusal
    }
}

impl QueueCounters {
    /// The outcome of a send, whose refusal is counted here.
    #[inline(always)]
    pub fn sent(&self, count: usize, refusal: Option<Refusal>) -> Sent {
        if let Some(refusal) = refusal {
            refusal.count(self);
        }
        Sent { count: count as u32, refusal }
    }
}

/// When a frame left, by the device's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TxTimestamp {
    /// How many frames the queue had sent before this one: its `tx_cnt` just before the send.
    pub number: u64,
    /// The time of departure.
    pub time: SystemTime,
}

/// Why a frame was not sent. The caller still has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[doc(alias = "TxError")]
pub enum Refusal {
    /// The Tx ring has no room yet.
    #[error("the Tx ring is full: send again once the device has caught up")]
    RingFull,
    /// The device is being reset, or the queue resized.
    #[error("the queue is being reset or resized: send again shortly")]
    Resetting,
    /// The frame had to be copied, and there was no buffer to copy it to.
    #[error("the pool is empty: recycle some packets, or configure more buffers")]
    PoolEmpty,
    /// The frame is longer than the MTU, an Ethernet header and its 802.1Q tag if it has one.
    #[error("the frame is longer than the MTU allows: shorten it or raise the MTU")]
    TooLong,
    /// The frame is shorter than an Ethernet header.
    #[error("the frame is shorter than an Ethernet header: fill it before sending")]
    TooShort,
    /// The headers do not all fit in an LLQ entry, so the device would drop the frame.
    #[error("the headers do not fit the LLQ entry: choose 256-byte entries, or shorten them")]
    HeadersTooLong,
    /// The chain has more segments than the device takes.
    #[error("the chain has more segments than the device takes: join some of them")]
    TooManySegments,
    /// Segmentation was asked of a device that lacks it, or for a frame that is not plain TCP.
    #[error("the device cannot segment this frame: cut it to the MTU before sending")]
    CannotSegment,
}

impl Refusal {
    /// Whether the same frame can succeed later. If not, remove it, or it blocks those behind it.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::RingFull | Self::Resetting | Self::PoolEmpty)
    }

    #[cold]
    fn count(self, counters: &QueueCounters) {
        match self {
            Self::RingFull => counters.tx_queue_stop.add(1),
            Self::PoolEmpty => counters.alloc_fail.add(1),
            Self::Resetting => {}
            _ => counters.tx_prepare_ctx_err.add(1),
        }
    }
}
