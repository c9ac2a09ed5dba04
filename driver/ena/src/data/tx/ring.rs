//! The state of a Tx ring.

use std::collections::VecDeque;

use enara_base::driver::ExternalBuffer;
use enara_base::{Batch, Cache, QueueCounters};
use enara_defs::io::DESCRIPTOR_BYTES;
#[cfg(target_arch = "x86_64")]
use enara_hal::llq::Avx2;
use enara_hal::llq::{Baseline, Window};
use enara_hal::{Doorbell, Ring, barrier};

use super::config::TxConfig;
use super::in_flight::InFlight;
use crate::data::position::Position;

pub(crate) struct TxRing {
    pub(super) config: TxConfig,
    pub(super) submissions: Submissions,
    pub(super) sq: SqTail,
    /// The fast path for a run of like packets, and the one for mixed packets or a fence per entry.
    pub(super) plain: FastPath,
    pub(super) general: FastPath,
    pub(super) budget: Budget,
    pub(super) in_flight: InFlight,
    /// External buffers in flight with their request ids, oldest first.
    pub(super) external: VecDeque<(u16, ExternalBuffer)>,
}

/// Where descriptors are written.
pub(crate) enum Submissions {
    Llq(Window),
    Host(Ring<DESCRIPTOR_BYTES>),
}

/// The packets that a fast path may send without checking the ring: they fit, do not wrap, and come
/// before completions are next collected.
#[derive(Default)]
pub(super) struct Budget {
    pub(super) len: usize,
    pub(super) phase: u32,
}

/// The submission queue's tail and doorbell.
pub(super) struct SqTail {
    pub(super) doorbell: Doorbell,
    pub(super) tail: Position,
    pub(super) rung: Position,
    /// The most entries between two doorbells.
    pub(super) burst: usize,
}

impl SqTail {
    /// The entries that may still be written before the next doorbell.
    #[inline(always)]
    pub(super) fn budget(&self) -> usize {
        self.burst - self.tail.since(self.rung)
    }

    #[inline(always)]
    pub(super) fn ring(&mut self, counters: &QueueCounters) {
        if self.tail != self.rung {
            self.ring_at(self.tail, counters);
        }
    }

    /// For a loop that has used up its budget and not yet moved the tail. It returns the new budget.
    #[inline(always)]
    pub(super) fn ring_full_burst(&mut self, counters: &QueueCounters) -> usize {
        let mut tail = self.rung;
        tail.advance(self.burst);
        self.ring_at(tail, counters);
        self.burst
    }

    #[inline(always)]
    pub(super) fn ring_at(&mut self, tail: Position, counters: &QueueCounters) {
        barrier::write_combined(); // It covers a ring in host memory too.
        self.rung = tail;
        counters.tx_doorbells.add(1);
        self.doorbell.ring(tail.doorbell());
        barrier::after_doorbell();
    }
}

pub(super) type Loop<L> = fn(L, &mut TxRing, &mut Batch, &mut Cache, &QueueCounters) -> bool;

/// The instance of the loop for a ring and this CPU, chosen once.
#[derive(Clone, Copy)]
pub(super) enum FastPath {
    Baseline(Loop<Baseline>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2, Loop<Avx2>),
}
