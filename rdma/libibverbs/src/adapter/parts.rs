//! What the parts of a completion queue share. Polling and arming read it with no lock.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16};

use enara_rdma_engine::Notify;

/// What a queue is armed for. A later request does not replace a greater one.
const DISARMED: u8 = 0;
const SOLICITED: u8 = 1;
const ANY: u8 = 2;

/// [`Parts::arm`] and [`Parts::add`] each write one field and then read the other, so one of two that
/// race will arm the new part.
#[derive(Default)]
pub struct Parts {
    /// The shards that have had a queue pair of it.
    shards: AtomicU16,
    armed: AtomicU8,
}

impl Parts {
    #[inline]
    pub fn shards(&self) -> u16 {
        self.shards.load(SeqCst)
    }

    /// Returns the shards whose parts are then to be armed.
    pub fn arm(&self, wanted: Notify) -> u16 {
        self.armed.fetch_max(if wanted == Notify::NextSolicited { SOLICITED } else { ANY }, SeqCst);
        self.shards()
    }

    /// Returns what the shard's part is then to be armed for.
    pub(super) fn add(&self, shard: usize) -> Option<Notify> {
        self.shards.fetch_or(1 << shard, SeqCst);
        match self.armed.load(SeqCst) {
            DISARMED => None,
            SOLICITED => Some(Notify::NextSolicited),
            _ => Some(Notify::Next),
        }
    }

    /// Returns whether it was armed. Every part is, and only the first to wake raises the event.
    pub(super) fn disarm(&self) -> bool {
        self.armed.swap(DISARMED, SeqCst) != DISARMED
    }
}
