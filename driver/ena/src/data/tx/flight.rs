//! Packets that the device has been given and has not completed. Completions are untrusted, and
//! come in any order.

use enara_defs::io::tx_done;
use enara_hal::{Cache, Loan, Loans, Packet, Returns, Ring, SharedMemory, barrier};

use super::TxShape;
use super::descriptor::MAX_DEPTH;
use crate::data::position::{PHASE, Position};
use crate::{QueueCounters, ResetCause};

/// How far ahead completions are prefetched.
const LOOK_AHEAD: usize = 32;

/// When missing completions call for a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Patience {
    /// The audits after which a packet is overdue, if ever.
    pub audits: Option<u16>,
    /// How many may be overdue while others still complete.
    pub overdue: usize,
}

/// What an id stands for: the entries and buffers of its packet, and its age. Zero is a free id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Record(u16);

impl Record {
    /// A frame that went wholly inside its entry.
    pub const INLINE: Self = Self::new(1, 0);
    /// One entry and one buffer.
    pub const BUFFERED: Self = Self::new(1, 1);
    const FREE: Self = Self(0);
    const ONE_AUDIT: u16 = 1 << 11;
    const OLDEST: u16 = u16::MAX / Self::ONE_AUDIT;

    /// Up to 63 entries and 31 buffers.
    pub const fn new(entries: usize, buffers: usize) -> Self {
        Self((entries | buffers << 6) as u16)
    }

    fn entries(self) -> usize {
        usize::from(self.0 & 0x3f)
    }

    fn buffers(self) -> usize {
        usize::from(self.0 >> 6 & 0x1f)
    }

    fn age(self) -> u16 {
        self.0 / Self::ONE_AUDIT
    }
}

/// What each id holds. Like [`Loans`], it has a place for any id that a device could name.
pub(super) struct Ledger {
    records: Box<[u16; 1 << 16]>,
    loans: Loans,
}

impl Ledger {
    #[inline(always)]
    pub fn open(&mut self, id: u16, record: Record) {
        self.records[usize::from(id)] = record.0;
    }

    /// Files a packet's buffer number `index`.
    #[inline(always)]
    pub fn lend(&mut self, id: u16, index: usize, loan: Loan) {
        self.loans.insert(Self::slot(id, index), loan);
    }

    #[inline(always)]
    fn record(&self, id: u16) -> Record {
        Record(self.records[usize::from(id)])
    }

    /// Frees an id that the device is done with.
    #[inline(always)]
    fn close(&mut self, id: u16, buffers: usize, returns: &mut Returns<'_>) {
        self.open(id, Record::FREE);
        for index in 0..buffers {
            if let Some(loan) = self.loans.remove(Self::slot(id, index)) {
                returns.put(finished(loan));
            }
        }
    }

    #[inline(always)]
    fn slot(id: u16, index: usize) -> u16 {
        id | (index * MAX_DEPTH) as u16
    }
}

pub(super) struct Flight {
    depth: usize,
    completions: Ring<8>,
    /// The bits of a completion that must equal the phase.
    checked: u32,
    /// Packets sent and completed, and the first as of the last reaping and the second of the last audit.
    sent: Position,
    head: Position,
    reaped_at: Position,
    audited_at: Position,
    /// Entries in use beyond the first of each packet.
    extra_entries: usize,
    /// Free ids: written at `head` and reused at `sent`. The long wait between the two is what
    /// lets a repeated completion be caught.
    ids: Box<[u16]>,
    pub ledger: Ledger,
}

impl Flight {
    pub fn new(shape: &TxShape, completions: SharedMemory) -> Self {
        let must_be_zero = if shape.checks_must_be_zero { tx_done::MUST_BE_ZERO.mask } else { 0 };
        let records = <[u16; 1 << 16] as zerocopy::FromZeros>::new_box_zeroed()
            .unwrap_or_else(|_| std::alloc::handle_alloc_error(std::alloc::Layout::new::<u16>()));
        Self {
            depth: shape.depth,
            completions: Ring::new(completions),
            checked: PHASE | must_be_zero,
            sent: Position::default(),
            head: Position::default(),
            reaped_at: Position::default(),
            audited_at: Position::default(),
            extra_entries: 0,
            ids: (0..shape.depth as u16).collect(),
            ledger: Ledger { records, loans: Loans::default() },
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.sent.since(self.head)
    }

    /// Whether the device has a packet with this id.
    pub fn holds(&self, id: u16) -> bool {
        self.ledger.record(id) != Record::FREE
    }

    /// The entries that may be written. The device needs one left free.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.depth - 1 - self.len() - self.extra_entries
    }

    #[inline(always)]
    pub fn sent_since_reaping(&self) -> usize {
        self.sent.since(self.reaped_at)
    }

    /// The ids for the next packets, of which [`Flight::room`] are free, and the ledger.
    #[inline(always)]
    pub fn next_ids(&mut self) -> (&[u16], &mut Ledger) {
        (self.ids.get(self.sent.index(self.depth)..).unwrap_or_default(), &mut self.ledger)
    }

    /// Notes that `packets` took the next ids, and `entries` entries between them.
    #[inline(always)]
    pub fn launch(&mut self, packets: usize, entries: usize) {
        self.sent.advance(packets);
        self.extra_entries += entries - packets;
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        let next = self.completions.run(self.head.index(self.depth), 1).first();
        next.is_some_and(|next| next.load_phase::<u32, 0>() & PHASE == self.head.phase(self.depth))
    }

    /// Frees what the device has completed. The id shares a word with the phase, so one load reads
    /// both, and one barrier afterwards keeps the buffers' next writes behind all the loads.
    #[inline(never)]
    pub fn reap(&mut self, cache: &mut Cache) -> Result<(), ResetCause> {
        self.reaped_at = self.sent;
        cache.with_returns(|returns| {
            let outcome = loop {
                match self.reap_lap(returns) {
                    Ok(true) => {}
                    outcome => break outcome.map(drop),
                }
            };
            barrier::read();
            outcome
        })
    }

    /// Reaps up to the end of the ring, and says whether it got there.
    #[inline(always)]
    fn reap_lap(&mut self, returns: &mut Returns<'_>) -> Result<bool, ResetCause> {
        let (index, phase) = (self.head.index(self.depth), self.head.phase(self.depth));
        let ids = self.ids.get_mut(index..).unwrap_or_default();
        let (checked, ledger) = (self.checked, &mut self.ledger);
        let (mut count, mut outcome) = (0, Ok(true));
        for (completion, free_id) in self.completions.run(index, usize::MAX).iter().zip(ids) {
            let status = completion.load_phase::<u32, 0>();
            if status & checked != phase {
                outcome = if status & PHASE == phase {
                    Err(ResetCause::BadTxCompletion)
                } else {
                    Ok(false)
                };
                break;
            }
            let id = tx_done::ID.get(status) as u16;
            let record = ledger.record(id);
            if record == Record::INLINE {
                ledger.close(id, 0, returns);
            } else if record == Record::BUFFERED {
                ledger.close(id, 1, returns);
            } else if record == Record::FREE {
                outcome = Err(ResetCause::BadTxId);
                break;
            } else {
                self.extra_entries -= record.entries() - 1;
                ledger.close(id, record.buffers(), returns);
            }
            completion.prefetch(LOOK_AHEAD);
            *free_id = id;
            count += 1;
        }
        self.head.advance(count);
        outcome
    }

    /// The owner runs audits, so a packet ages only while its queue is polled, and the device is
    /// never blamed for a program that slept.
    pub fn audit(
        &mut self,
        patience: Patience,
        counters: &QueueCounters,
    ) -> Result<(), ResetCause> {
        let progressed = std::mem::replace(&mut self.audited_at, self.head) != self.head;
        let Some(limit) = patience.audits.filter(|_| self.len() > 0) else { return Ok(()) };
        let (limit, mut overdue) = (limit.min(Record::OLDEST - 2), 0);
        for record in self.ledger.records.iter_mut().take(self.depth).filter(|record| **record != 0)
        {
            let age = Record(*record).age();
            if age <= limit {
                *record += Record::ONE_AUDIT;
            }
            counters.tx_missed_tx.add((age == limit).into());
            overdue += usize::from(age >= limit);
        }
        let stuck = overdue > patience.overdue.min(self.depth / 4) || (overdue > 0 && !progressed);
        if stuck { Err(ResetCause::TxStuck) } else { Ok(()) }
    }

    pub fn reclaim(&mut self, cache: &mut Cache, counters: &QueueCounters) {
        let _ = self.reap(cache); // So that only packets never completed count as abandoned.
        counters.tx_abandoned.add(self.len());
        cache.with_returns(|returns| {
            for id in 0..self.depth as u16 {
                self.ledger.close(id, self.ledger.record(id).buffers(), returns);
            }
        });
        (self.sent, self.extra_entries) = (self.head, 0);
    }
}

#[inline(always)]
#[expect(unsafe_code, reason = "reclaims a lent buffer")]
fn finished(loan: Loan) -> Packet {
    // SAFETY: an id is closed only for a completion that names it, or a ring confirmed dead.
    unsafe { loan.reclaim() }
}
