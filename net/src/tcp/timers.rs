//! Every connection's next deadline.
//!
//! Deadlines move with nearly every segment, and nearly always to later. So an entry is added only
//! for a deadline that is sooner than the connection's entries, and one that fires early costs a
//! look at the connection. Distant entries have a heap of their own, so that idle connections,
//! which only wait for a keep-alive, do not slow the busy ones.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::settings::{Micros, NEVER, SECOND};

const DISTANT: Micros = SECOND;

/// The times of one connection's entries in the two heaps.
#[derive(Clone, Copy)]
pub struct Scheduled([Micros; 2]);

impl Scheduled {
    pub const NONE: Self = Self([NEVER; 2]);

    /// Forgets an entry that has fired. Returns `false` if a sooner one had replaced it.
    pub fn clear(&mut self, at: Micros) -> bool {
        self.0.iter_mut().find(|entry| **entry == at).map(|entry| *entry = NEVER).is_some()
    }
}

pub struct Timers {
    heaps: [BinaryHeap<Reverse<(Micros, u32)>>; 2],
    /// The earliest entry's time.
    next: Micros,
}

impl Timers {
    pub fn new() -> Self {
        Self { heaps: Default::default(), next: NEVER }
    }

    #[inline(always)]
    pub fn next(&self) -> Micros {
        self.next
    }

    /// Makes sure that `slot` fires no later than `deadline`.
    #[inline(always)]
    pub fn schedule(
        &mut self,
        slot: u32,
        scheduled: &mut Scheduled,
        deadline: Micros,
        now: Micros,
    ) {
        if deadline < scheduled.0[0].min(scheduled.0[1]) {
            let heap = usize::from(deadline > now + DISTANT);
            scheduled.0[heap] = deadline;
            self.heaps[heap].push(Reverse((deadline, slot)));
            self.next = self.next.min(deadline);
        }
    }

    /// The time and the slot of an entry that is due.
    pub fn pop(&mut self, now: Micros) -> Option<(Micros, u32)> {
        let first =
            |heap: &BinaryHeap<Reverse<(Micros, u32)>>| heap.peek().map_or(NEVER, |it| it.0.0);
        let Reverse(entry) = self.heaps.iter_mut().find(|heap| first(heap) <= now)?.pop()?;
        self.next = first(&self.heaps[0]).min(first(&self.heaps[1]));
        Some(entry)
    }
}
