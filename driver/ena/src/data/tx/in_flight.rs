//! Tx completions, and the packets that await them. Completions are untrusted, and come in any
//! order.

use enara_base::{Cache, Packet, QueueCounters, Recycler, ResetCause, SharedMemory};
use enara_defs::io::tx_done;
use enara_hal::{Entry, Ring, barrier};

use super::TxConfig;
use super::request_table::{RequestTable, TxRequest};
use crate::data::position::{PHASE, Position};

/// Completions to a cache line.
const LINE: usize = 8;

/// How far ahead completions are prefetched.
const LOOK_AHEAD: usize = 4 * LINE;

/// A few overdue completions are tolerated, as in Amazon's drivers. A program may be waiting for
/// them, so they cause a reset once nothing has completed for this many further audits.
const STALLED_AUDITS: u8 = 25;

/// The limits beyond which missing Tx completions cause a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TxTimeout {
    /// The audits after which a packet is overdue, if ever.
    pub audits: Option<u16>,
    /// How many may be overdue.
    pub overdue: usize,
}

pub(super) struct InFlight {
    depth: usize,
    /// The most entries in use. Amazon's drivers leave one free in host memory, and three in an LLQ.
    capacity: usize,
    completions: Ring<8>,
    /// The bits of a completion that are checked: its id, its phase and any that must be zero.
    checked: u32,
    /// Packets sent. Advancing it is the only bookkeeping for a packet of one entry.
    pub sent: Position,
    /// Packets completed.
    head: Position,
    /// `sent` as of the last reaping, and `head` as of the last audit.
    reaped_at: Position,
    audited_at: Position,
    /// The audits in a row that found a packet overdue and none completed.
    stalled: u8,
    /// Entries in use beyond the first of each packet.
    extra_entries: usize,
    pub table: RequestTable,
}

impl InFlight {
    pub fn new(config: &TxConfig, completions: SharedMemory) -> Self {
        let must_be_zero = if config.checks_must_be_zero { tx_done::MUST_BE_ZERO.mask } else { 0 };
        Self {
            depth: config.depth,
            capacity: config.depth - if config.llq.is_some() { 3 } else { 1 },
            completions: Ring::new(completions),
            checked: tx_done::ID.mask | PHASE | must_be_zero,
            sent: Position::default(),
            head: Position::default(),
            reaped_at: Position::default(),
            audited_at: Position::default(),
            stalled: 0,
            extra_entries: 0,
            table: RequestTable::new(config.depth),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.sent.since(self.head)
    }

    /// Whether the device has a packet with this id.
    pub fn holds(&self, id: u16) -> bool {
        self.place_in_flight(id).is_some()
    }

    fn place_in_flight(&self, id: u16) -> Option<usize> {
        let head = self.head.index(self.depth);
        self.table
            .place(id)
            .filter(|place| place.wrapping_sub(head) & (self.depth - 1) < self.len())
    }

    /// The entries that may be written.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.capacity - self.len() - self.extra_entries
    }

    #[inline(always)]
    pub fn sent_since_reaping(&self) -> usize {
        self.sent.since(self.reaped_at)
    }

    /// The index of the next packet's request. From there on, [`InFlight::room`] are free.
    #[inline(always)]
    pub fn next_place(&self) -> usize {
        self.sent.index(self.depth)
    }

    pub fn next_id(&self) -> Option<u16> {
        Some(self.table.requests.get(self.next_place())?.id())
    }

    /// Records that a packet took the next id and `entries` entries, and lends its `segments` to
    /// the device.
    pub fn record(&mut self, id: u16, entries: usize, segments: impl Iterator<Item = Packet>) {
        let mut buffers = 0;
        for segment in segments {
            self.table.lend(id, buffers, segment.into());
            buffers += 1;
        }
        let place = self.next_place();
        if let Some(request) = self.table.requests.get_mut(place) {
            request.set_extras(entries - 1, buffers.saturating_sub(1));
        }
        self.sent.advance(1);
        self.extra_entries += entries - 1;
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.next_completion().is_some()
    }

    #[inline(always)]
    fn next_completion(&self) -> Option<u32> {
        let next = self.completions.entries().get(self.head.index(self.depth))?;
        Some(next.load_phase::<u32, 0>()).filter(|word| word & PHASE == self.head.phase(self.depth))
    }

    /// Frees what the device has completed. The id shares a word with the phase, so one load reads
    /// both, and one barrier afterwards keeps the buffers' next writes behind all the loads.
    #[inline(always)]
    pub fn reap(&mut self, cache: &mut Cache) -> Result<(), ResetCause> {
        self.reaped_at = self.sent;
        if self.is_ready() { self.reap_ready(cache) } else { Ok(()) }
    }

    #[inline(never)]
    fn reap_ready(&mut self, cache: &mut Cache) -> Result<(), ResetCause> {
        cache.with_recycler(|recycler| {
            let outcome = loop {
                let reaped = self.reap_plain(recycler);
                let Some(word) = self.next_completion() else { break Ok(()) };
                if reaped == 0
                    && let Err(cause) = self.reap_one(word, recycler)
                {
                    break Err(cause);
                }
            };
            barrier::read();
            outcome
        })
    }

    /// Reaps plain packets that complete in order, up to the end of the ring.
    #[inline(always)]
    fn reap_plain(&mut self, recycler: &mut Recycler<'_>) -> usize {
        let (head, phase) = (self.head.index(self.depth), self.head.phase(self.depth));
        let completions = self.completions.run(head, self.len());
        let Some(requests) = self.table.requests.get(head..head + completions.len()) else {
            return 0;
        };
        let checked = self.checked;
        let matches = |(completion, request): &(&Entry<8>, &TxRequest)| {
            request.matches_simple(completion.load_phase::<u32, 0>() & checked ^ phase)
        };
        let mut count = 0;
        for (line, requests) in
            completions.as_chunks::<LINE>().0.iter().zip(requests.as_chunks::<LINE>().0)
        {
            if !(0..LINE).all(|at| matches(&(&line[at], &requests[at]))) {
                break;
            }
            line[0].prefetch(LOOK_AHEAD);
            count += LINE;
        }
        count += completions.iter().zip(requests).skip(count).take_while(matches).count();
        self.table.close_plain(head..head + count, recycler);
        self.head.advance(count);
        count
    }

    /// Handles the next completion in the general way.
    #[inline(never)]
    fn reap_one(&mut self, word: u32, recycler: &mut Recycler<'_>) -> Result<(), ResetCause> {
        if word & self.checked & tx_done::MUST_BE_ZERO.mask != 0 {
            return Err(ResetCause::BadTxCompletion);
        }
        let head = self.head.index(self.depth);
        let place = self.place_in_flight(tx_done::ID.get(word) as u16);
        let request = place.and_then(|place| self.table.close(place, head, recycler));
        self.extra_entries -= request.ok_or(ResetCause::BadTxId)?.extra_entries();
        self.head.advance(1);
        Ok(())
    }

    /// The table indices of the requests in flight.
    fn places(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let (head, depth) = (self.head.index(self.depth), self.depth);
        (head..head + self.len()).map(move |place| place & (depth - 1))
    }

    /// The ids in flight. Those sent since the last completion come first, newest first.
    pub fn newest_ids(&self) -> impl Iterator<Item = u16> {
        self.places().rev().filter_map(|place| Some(self.table.requests.get(place)?.id()))
    }

    /// The polling thread runs audits, so a packet ages only while its queue is polled, and a
    /// program that slept causes no reset.
    pub fn audit(
        &mut self,
        tx_timeout: TxTimeout,
        counters: &QueueCounters,
    ) -> Result<(), ResetCause> {
        let progressed = std::mem::replace(&mut self.audited_at, self.head) != self.head;
        let stalled = std::mem::take(&mut self.stalled);
        let Some(limit) = tx_timeout.audits.filter(|_| self.len() > 0) else { return Ok(()) };
        let (limit, mut overdue) = (limit.min(TxRequest::OLDEST - 1), 0);
        for place in self.places() {
            let Some(request) = self.table.requests.get_mut(place) else { continue };
            let age = request.age();
            if age <= limit {
                request.increment_age();
            }
            counters.tx_missed_tx.add((age == limit).into());
            overdue += usize::from(age >= limit);
        }
        if overdue > 0 && !progressed {
            self.stalled = stalled.saturating_add(1);
        }
        let stuck =
            overdue > tx_timeout.overdue.min(self.depth / 4) || self.stalled > STALLED_AUDITS;
        if stuck { Err(ResetCause::TxStuck) } else { Ok(()) }
    }

    pub fn reclaim(&mut self, cache: &mut Cache, counters: &QueueCounters) {
        let _ = self.reap(cache); // So that only packets never completed count as abandoned.
        counters.tx_abandoned.add(self.len());
        cache.with_recycler(|recycler| {
            for place in self.places() {
                self.table.close(place, place, recycler);
            }
        });
        self.sent = self.head;
        self.extra_entries = 0;
    }
}
