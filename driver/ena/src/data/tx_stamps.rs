//! Tx timestamps.
//!
//! With timestamps the device writes long completions. This takes the time from each, and copies the
//! rest to a ring of short ones for the Tx ring to check and reap. So the Tx ring knows one layout,
//! and costs a port without timestamps nothing more.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::{io, mem};

use enara_base::driver::tx_timestamp;
use enara_base::{SharedMemory, TxTimestamp};
use enara_defs::io::{LongTxCompletion, TxCompletion, tx_done};
use enara_hal::{Ring, barrier};

use super::position::{PHASE, Position};

/// Timestamps past this many push out the oldest.
const KEPT: usize = 2048;

pub(crate) struct TxStamps {
    long: Ring<{ size_of::<LongTxCompletion>() }>,
    short: Ring<{ size_of::<TxCompletion>() }>,
    head: Position,
    /// The number of the frame in flight under each request id.
    numbers: Box<[Option<u64>]>,
    /// The frames before this number have been in `numbers`.
    numbered: u64,
    unread: VecDeque<TxTimestamp>,
}

impl TxStamps {
    /// `long` is the device's completion ring. The memory returned is the Tx ring's.
    pub fn new(long: SharedMemory, depth: usize) -> io::Result<(Self, SharedMemory)> {
        let short = SharedMemory::anonymous(depth * size_of::<TxCompletion>())?;
        let stamps = Self {
            long: Ring::new(long),
            short: Ring::new(short.clone()),
            head: Position::default(),
            numbers: vec![None; depth].into(),
            numbered: 0,
            unread: VecDeque::with_capacity(KEPT),
        };
        Ok((stamps, short))
    }

    /// Passes on the completions that have come, which must then be reaped. `sent` is the queue's
    /// count of frames, and `ids` are those in flight, newest first.
    pub(super) fn collect(&mut self, sent: u64, ids: impl Iterator<Item = u16>) {
        let new = mem::replace(&mut self.numbered, sent)..sent;
        for (number, id) in new.rev().zip(ids) {
            if let Some(slot) = self.numbers.get_mut(usize::from(id)) {
                *slot = Some(number);
            }
        }
        // At most a lap, so that none is overwritten before it is reaped.
        (0..self.numbers.len()).try_for_each(|_| self.pass_one_on());
    }

    fn pass_one_on(&mut self) -> Option<()> {
        let depth = self.numbers.len();
        let index = self.head.index(depth);
        let (long, short) = (self.long.entries().get(index)?, self.short.entries().get(index)?);
        let status = long.load_phase::<u32, 0>();
        if status & PHASE != self.head.phase(depth) {
            return None;
        }
        barrier::read();
        let nanoseconds = long.load::<u64, { offset_of!(LongTxCompletion, nanoseconds) }>();
        short.store::<u32, 0>(status);
        self.head.advance(1);
        let number = self.numbers.get_mut(tx_done::ID.get(status) as usize).and_then(Option::take);
        // To Linux, a time of 0 is no timestamp.
        if let Some(number) = number.filter(|_| nanoseconds != 0) {
            if self.unread.len() == KEPT {
                self.unread.pop_front();
            }
            self.unread.push_back(tx_timestamp(number, nanoseconds));
        }
        Some(())
    }

    pub(super) fn pop(&mut self) -> Option<TxTimestamp> {
        self.unread.pop_front()
    }

    /// Takes over the unread timestamps of the rings before these.
    pub(super) fn inherit(&mut self, old: &mut Self) {
        mem::swap(&mut self.unread, &mut old.unread);
    }
}
