//! The transmit ring.
//!
//! `fast_path` sends frames of one buffer and one LLQ entry. `post` sends everything else, a frame
//! at a time. Both write through `llq_entry`. `in_flight` handles completions, with the ids in
//! `request_table`.

mod config;
mod descriptor;
mod fast_path;
mod gather;
mod in_flight;
mod llq_entry;
mod offload;
mod post;
mod request_table;
mod ring;

use std::collections::VecDeque;

use enara_base::driver::chain_parts;
use enara_base::{Batch, Cache, Chain, QueueCounters, Refusal, ResetCause, SharedMemory};
use enara_hal::Doorbell;

pub(crate) use config::{LlqConfig, TxConfig};
pub(crate) use descriptor::MAX_DEPTH as MAX_TX_DEPTH;
pub(crate) use in_flight::TxTimeout;
pub(crate) use ring::{Submissions, TxRing};

use self::in_flight::InFlight;
use self::ring::{Budget, FastPath, SqTail};

use super::position::Position;

/// Completions are collected once per this many packets sent, to amortise the work.
const REAP_EVERY: usize = 64;

impl TxRing {
    pub fn new(
        config: TxConfig,
        submissions: Submissions,
        completions: SharedMemory,
        doorbell: Doorbell,
    ) -> Self {
        let sq = SqTail {
            doorbell,
            tail: Position::default(),
            rung: Position::default(),
            burst: config.llq.and_then(|llq| llq.burst_entries).unwrap_or(config.depth),
        };
        let (plain, general) = (FastPath::plain(&config), FastPath::general(&config));
        let in_flight = InFlight::new(&config, completions);
        let external = VecDeque::with_capacity(config.depth);
        Self {
            config,
            submissions,
            sq,
            plain,
            general,
            budget: Budget::default(),
            in_flight,
            external,
        }
    }

    /// Whether there are `packets`, and they can go with no preparation.
    #[inline(always)]
    pub(super) fn has_budget_for(&self, packets: usize) -> bool {
        packets.wrapping_sub(1) < self.budget.len
    }

    /// Recomputes the fast paths' budget, with `packets` waiting.
    #[inline(always)]
    pub(super) fn update_budget(&mut self, packets: usize) {
        let (depth, in_flight) = (self.config.depth, &self.in_flight);
        let to_the_end = depth - self.sq.tail.index(depth).max(in_flight.next_place());
        let to_reaping = REAP_EVERY.saturating_sub(in_flight.sent_since_reaping()).max(packets);
        let len = in_flight.room().min(to_the_end).min(to_reaping);
        self.budget = Budget { len, phase: self.sq.tail.phase(depth) };
    }

    /// Whether completions should be collected before `entries` more are written.
    #[inline(always)]
    pub(super) fn wants_reaping(&self, entries: usize) -> bool {
        self.in_flight.sent_since_reaping() >= REAP_EVERY || self.in_flight.room() < entries
    }

    /// Whether a completion is waiting.
    #[inline(always)]
    pub(super) fn has_completions(&self) -> bool {
        self.in_flight.is_ready()
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub(super) fn newest_ids(&self) -> impl Iterator<Item = u16> {
        self.in_flight.newest_ids()
    }

    #[inline(always)]
    pub(super) fn reap(&mut self, cache: &mut Cache) -> Result<(), ResetCause> {
        self.in_flight.reap(cache)
    }

    /// Ages what is in flight. Call it once a second, straight after [`TxRing::reap`].
    pub(super) fn audit(
        &mut self,
        tx_timeout: TxTimeout,
        counters: &QueueCounters,
    ) -> Result<(), ResetCause> {
        self.in_flight.audit(tx_timeout, counters)
    }

    /// Takes back every buffer. The caller has proof that the device is done with the ring.
    pub(super) fn reclaim(&mut self, cache: &mut Cache, counters: &QueueCounters) {
        self.in_flight.reclaim(cache, counters);
        self.external.clear();
        self.budget.len = 0;
    }

    /// Sends packets from the front of `batch` on the fast path. Unless it returns `true`, meaning
    /// all were sent, [`TxRing::send_rest`] must follow. The caller holds the gate.
    #[inline(always)]
    pub(super) fn send_plain(
        &mut self,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> bool {
        self.plain.run(self, batch, cache, counters)
    }

    /// Sends from the front of `batch` until it is empty or a packet is refused. The caller holds
    /// the gate.
    pub(super) fn send_rest(
        &mut self,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Option<Refusal> {
        // The first run may have ended at the ring's end, or at a change of class.
        if batch.len() > 1 {
            self.update_budget(batch.len());
            self.plain.run(self, batch, cache, counters);
        }
        while !batch.is_empty() {
            let waiting = batch.len();
            self.update_budget(waiting);
            self.general.run(self, batch, cache, counters);
            if batch.len() == waiting {
                break;
            }
        }
        let refusal = self.post_each(batch, cache, counters);
        self.sq.ring(counters);
        refusal
    }

    fn post_each(
        &mut self,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Option<Refusal> {
        let mut packets = batch.drain();
        while let Some(packet) = packets.peek_mut() {
            match self.post(std::slice::from_mut(packet), 0, None, cache, counters) {
                Ok(posted) => posted.take_over(packets.next(), &mut self.in_flight, cache),
                Err(refusal) => return Some(refusal),
            }
        }
        None
    }

    /// Sends one chain, or leaves it unsent. The caller holds the gate.
    pub(super) fn send_chain(
        &mut self,
        chain: &mut Chain,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Result<(), Refusal> {
        let (segments, mss) = chain_parts(chain);
        let posted = self.post(segments, mss, None, cache, counters)?;
        posted.take_over(segments.drain(), &mut self.in_flight, cache);
        chain.request_segmentation(0);
        self.sq.ring(counters);
        Ok(())
    }
}
