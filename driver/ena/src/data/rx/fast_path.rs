//! The receive fast path: whole frames, each in one buffer and with no timestamp.

use enara_base::{Batch, Packet, QueueCounters};
use enara_hal::{Entry, barrier};

use super::RxRing;
use super::cqe_filter::LINE;
use super::layout::{ID, LEN, STATUS};
use crate::data::position::PHASE;

/// How far ahead completions are prefetched while the ring is busy.
const LOOK_AHEAD: usize = 32;

/// How far ahead frames are prefetched for a program that takes fewer than this at a time.
const FRAMES_AHEAD: usize = 8;

impl RxRing {
    /// Appends frames to `batch` until a completion needs the general path.
    #[inline(always)]
    pub(in crate::data) fn take_plain(
        &mut self,
        batch: &mut Batch,
        counters: &QueueCounters,
    ) -> usize {
        let (index, phase) =
            (self.head.index(self.config.depth), self.head.phase(self.config.depth));
        let (true, Some(mut completions), Some(ids)) =
            (self.plain, self.completions.entries().get(index..), self.ids.get_mut(index..))
        else {
            return 0;
        };
        if !barrier::STRONGLY_ORDERED {
            // Every phase is checked first, so that one barrier does for all.
            let ready = |next: &&Entry<16>| next.load_phase::<u32, STATUS>() & PHASE == phase;
            let ready = completions.iter().take(batch.room()).take_while(ready).count();
            completions = completions.get(..ready).unwrap_or_default();
            barrier::read();
        }
        let (count, bytes) =
            self.cqe_filter.take_run(completions, ids, phase, &mut self.dma_buffers, batch);
        if barrier::STRONGLY_ORDERED {
            barrier::read(); // For the compiler, which must not read a frame before its completion.
        }
        self.head.advance(count);
        counters.rx_cnt.add(count);
        counters.rx_bytes.add(bytes);
        count
    }

    /// Whether at most one completion is waiting. It is only a hint, so it needs no barrier.
    #[inline(always)]
    pub(in crate::data) fn is_nearly_empty(&self) -> bool {
        let second = self.completions.entries().get(self.head.index(self.config.depth) + 1);
        let phase = self.head.phase(self.config.depth);
        self.plain && second.is_some_and(|it| it.load_phase::<u32, STATUS>() & PHASE != phase)
    }

    /// As [`RxRing::take_plain`] for one frame, where latency counts and a loop's set-up would show.
    #[inline(always)]
    pub(in crate::data) fn take_single(&mut self, counters: &QueueCounters) -> Option<Packet> {
        let (index, phase) =
            (self.head.index(self.config.depth), self.head.phase(self.config.depth));
        let completion =
            if self.plain { self.completions.entries().get(index)? } else { return None };
        let free_id = self.ids.get_mut(index)?;
        let status = completion.load_phase::<u32, STATUS>();
        barrier::read();
        let (packet, len) =
            self.cqe_filter.take(completion, status, phase, &mut self.dma_buffers, free_id)?;
        self.head.advance(1);
        counters.rx_cnt.add(1);
        counters.rx_bytes.add(len);
        Some(packet)
    }

    /// After a burst that filled the batch, starts to fetch what the next ones will need.
    #[inline(always)]
    pub(in crate::data) fn prefetch_ahead(&self, burst: usize) {
        let ahead = self.head.index(self.config.depth) + FRAMES_AHEAD;
        let Some(ahead) = self.completions.entries().get(ahead) else { return };
        if burst >= FRAMES_AHEAD {
            // Frames had time to reach the cache while the rest of their burst was taken.
            (0..LOOK_AHEAD / LINE).for_each(|line| ahead.prefetch(line * LINE));
            return;
        }
        ahead.prefetch(LOOK_AHEAD);
        // Only a hint, so it needs neither barrier nor check.
        let word = ahead.load_phase::<u64, STATUS>();
        if word as u32 & PHASE == self.head.phase(self.config.depth) {
            let (len, id) = ((word >> (8 * LEN)) as u16, (word >> (8 * ID)) as u16);
            // Of a longer frame, as much as usually goes inline if it is sent on.
            if len > 64 {
                self.dma_buffers.prefetch(id, 2)
            } else {
                self.dma_buffers.prefetch(id, 1)
            }
        }
    }
}
