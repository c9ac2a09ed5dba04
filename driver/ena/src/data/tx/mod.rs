//! The transmit ring.
//!
//! `push` is the tight loop for a frame in one buffer and one LLQ entry. `post` takes everything
//! else, a frame at a time. `flight` keeps track of what the device has not yet completed.

mod descriptor;
mod flight;
mod offload;
mod post;
mod push;
mod refusal;
mod splice;

use enara_defs::feature::TxOffloads;
use enara_defs::io::DESCRIPTOR_BYTES;
use enara_hal::llq::Window;
use enara_hal::{Batch, Cache, Doorbell, Ring, SharedMemory, barrier};

pub(crate) use descriptor::MAX_DEPTH as MAX_TX_DEPTH;
pub(crate) use flight::Patience;
pub use refusal::{Refusal, Sent};
pub use splice::Splice;

use self::flight::Flight;
use self::push::Kernel;
use self::splice::Splices;
use super::Chain;
use super::position::Position;
use crate::{Fencing, QueueCounters, ResetCause};

/// Completions are collected once per this many packets sent, so that the work is shared out.
const REAP_EVERY: usize = 32;

/// What was negotiated for every Tx ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TxShape {
    pub depth: usize,
    pub max_frame: usize,
    pub max_segments: usize,
    /// The most bytes of headers: those that go inline, where there is an LLQ.
    pub max_headers: usize,
    pub offloads: TxOffloads,
    pub checks_must_be_zero: bool,
    pub llq: Option<LlqShape>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LlqShape {
    pub entry_size: usize,
    pub descriptors_before_header: usize,
    /// In each entry that continues a packet.
    pub descriptors_per_entry: usize,
    pub meta_per_packet: bool,
    pub burst_entries: Option<usize>,
    pub fencing: Fencing,
}

impl LlqShape {
    pub fn inline_bytes(&self) -> usize {
        self.entry_size - self.descriptors_before_header * DESCRIPTOR_BYTES
    }

    /// The entries that a packet with so many descriptors takes.
    pub fn entries(&self, descriptors: usize) -> usize {
        let overflow = descriptors.saturating_sub(self.descriptors_before_header);
        1 + overflow.div_ceil(self.descriptors_per_entry.max(1))
    }
}

/// Where descriptors are written.
pub(crate) enum Submissions {
    Llq(Window),
    Host(Ring<DESCRIPTOR_BYTES>),
}

pub(crate) struct TxRing {
    shape: TxShape,
    submissions: Submissions,
    bell: Bell,
    kernel: Kernel,
    flight: Flight,
    splices: Splices,
}

/// The ring's tail, and how much of it the device has been told of.
struct Bell {
    doorbell: Doorbell,
    tail: Position,
    rung: Position,
    /// The most entries between two doorbells.
    burst: usize,
    write_combined: bool,
}

impl Bell {
    /// The entries that may still be written before the next doorbell.
    #[inline(always)]
    fn budget(&self) -> usize {
        self.burst - self.tail.since(self.rung)
    }

    #[inline(always)]
    fn ring(&mut self, counters: &QueueCounters) {
        if self.tail == self.rung {
            return;
        }
        if self.write_combined {
            barrier::write_combined()
        } else {
            barrier::write()
        }
        self.rung = self.tail;
        counters.tx_doorbells.add(1);
        self.doorbell.ring(self.tail.doorbell());
    }
}

impl TxRing {
    pub fn new(
        shape: TxShape,
        submissions: Submissions,
        completions: SharedMemory,
        doorbell: Doorbell,
    ) -> Self {
        let bell = Bell {
            doorbell,
            tail: Position::default(),
            rung: Position::default(),
            burst: shape.llq.and_then(|llq| llq.burst_entries).unwrap_or(shape.depth),
            write_combined: shape.llq.is_some(),
        };
        let (kernel, flight) = (Kernel::choose(&shape), Flight::new(&shape, completions));
        Self {
            shape,
            submissions,
            bell,
            kernel,
            flight,
            splices: Splices::with_capacity(shape.depth),
        }
    }

    /// Whether completions should be collected before `entries` more are written.
    #[inline(always)]
    pub(super) fn wants_reaping(&self, entries: usize) -> bool {
        self.flight.sent_since_reaping() >= REAP_EVERY || self.flight.room() < entries
    }

    /// Whether a completion is waiting.
    #[inline(always)]
    pub(super) fn has_completions(&self) -> bool {
        self.flight.is_ready()
    }

    pub(super) fn in_flight(&self) -> usize {
        self.flight.len()
    }

    #[inline(always)]
    pub(super) fn reap(&mut self, cache: &mut Cache) -> Result<(), ResetCause> {
        self.flight.reap(cache)
    }

    /// Ages what is in flight. Call it once a second, straight after [`TxRing::reap`].
    pub(super) fn audit(
        &mut self,
        patience: Patience,
        counters: &QueueCounters,
    ) -> Result<(), ResetCause> {
        self.flight.audit(patience, counters)
    }

    /// Takes back every buffer. The caller has proof that the device is done with the ring.
    pub(super) fn reclaim(&mut self, cache: &mut Cache, counters: &QueueCounters) {
        self.flight.reclaim(cache, counters);
    }

    /// Sends from the front of `batch` until it is empty or a packet is refused. The caller holds
    /// the gate.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Option<Refusal> {
        self.push::<false>(batch, cache, counters);
        let refusal = if batch.is_empty() { None } else { self.send_rest(batch, cache, counters) };
        self.bell.ring(counters);
        refusal
    }

    #[inline(never)]
    fn send_rest(
        &mut self,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Option<Refusal> {
        self.push::<true>(batch, cache, counters);
        let mut packets = batch.drain();
        while let Some(packet) = packets.peek_mut() {
            match self.post(std::slice::from_mut(packet), 0, None, cache, counters) {
                Ok(posted) => posted.take_over(packets.next(), &mut self.flight, cache),
                Err(refusal) => return Some(refusal),
            }
        }
        None
    }

    /// Sends one chain whole, or leaves it be. The caller holds the gate.
    pub(super) fn send_chain(
        &mut self,
        chain: &mut Chain,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Result<(), Refusal> {
        let posted = self.post(&mut chain.segments, chain.mss, None, cache, counters)?;
        posted.take_over(chain.segments.drain(), &mut self.flight, cache);
        chain.mss = 0;
        self.bell.ring(counters);
        Ok(())
    }
}
