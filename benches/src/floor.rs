//! The floor under any driver's time: loops that only touch the cache lines that a driver must.
//!
//! Nothing is checked, counted or allocated, and there is no device. The lines that one would write
//! are flushed before a cold round, as for a real driver.

use std::hint::black_box;
use std::ops::Range;

use enara_base::{CACHE_LINE, prefetch};
use enara_hal::barrier;

use crate::case::{Case, Extra, IMIX, MIX, Work};
use crate::testbed::{RING, ROUND, Shape};
use crate::trial::Trial;

pub const NAME: &str = "floor";

/// The lines from one buffer to the next, as in a default pool.
const STRIDE: usize = 33;
/// The bytes of LLQ entries between two doorbells on `nitro-v4`.
const BURST_BYTES: usize = 2048;
/// The bytes of descriptors at the start of an LLQ entry.
const DESCRIPTORS: usize = 32;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([u64; 8]);

struct Memory {
    case: Case,
    entry_lines: usize,
    /// The ring index of this round's first packet.
    start: usize,
    buffers: Vec<Line>,
    llq: Vec<Line>,
    tx_completions: Vec<u64>,
    rx_completions: Vec<[u64; 2]>,
    rx_descriptors: Vec<[u64; 2]>,
}

pub fn trial(case: Case, shape: Shape) -> Trial {
    let entry_lines = shape.entry_bytes() / CACHE_LINE;
    let mut memory = Memory {
        case,
        entry_lines,
        start: 0,
        buffers: vec![Line([1; 8]); RING * STRIDE],
        llq: vec![Line([1; 8]); RING * entry_lines],
        tx_completions: vec![1; RING],
        rx_completions: vec![[1; 2]; RING],
        rx_descriptors: vec![[1; 2]; RING],
    };
    Trial::new(case, NAME, RING / ROUND, move |meter| {
        memory.start = (memory.start + ROUND) % RING;
        let written = memory.written();
        meter.measure(|| written, &mut || memory.round());
        Ok(())
    })
}

impl Memory {
    /// What a device would have written for this round.
    fn written(&self) -> Vec<Range<usize>> {
        fn addresses<T>(items: &[T]) -> Range<usize> {
            items.as_ptr().addr()..items.as_ptr_range().end.addr()
        }
        let round = self.start..self.start + ROUND;
        let mut written = vec![
            addresses(&self.tx_completions[round.clone()]),
            addresses(&self.rx_completions[round.clone()]),
        ];
        if self.case.work != Work::Tx {
            written.extend(
                round.map(|at| addresses(&self.buffers[at * STRIDE..][..self.entry_lines])),
            );
        }
        written
    }

    /// The lines of packet `at` that go into its entry: all if it fits, and otherwise the headers'.
    fn inline_lines(&self, at: usize) -> usize {
        let len =
            usize::from(if self.case.len == IMIX { MIX[at % MIX.len()] } else { self.case.len });
        if DESCRIPTORS + len <= self.entry_lines * CACHE_LINE {
            len.div_ceil(CACHE_LINE)
        } else {
            1
        }
    }

    fn round(&mut self) -> usize {
        let burst = usize::from(self.case.burst);
        for first in (self.start..self.start + ROUND).step_by(burst) {
            if self.case.work != Work::Tx {
                self.receive(first..first + burst);
            }
            if self.case.work != Work::Rx {
                self.send(first..first + burst);
            }
        }
        ROUND
    }

    fn receive(&mut self, burst: Range<usize>) {
        let mut sum = 0;
        for at in burst.clone() {
            self.rx_descriptors[at] = self.rx_completions[at];
            if self.case.work == Work::Forward || self.case.extra == Extra::Read {
                prefetch(self.buffers[at * STRIDE].0.as_ptr().cast());
            }
        }
        if self.case.extra == Extra::Read {
            burst.for_each(|at| sum ^= self.buffers[at * STRIDE].0[0]);
        }
        black_box((sum, &self.rx_descriptors));
    }

    fn send(&mut self, burst: Range<usize>) {
        let per_doorbell = BURST_BYTES / CACHE_LINE / self.entry_lines;
        for at in burst.clone() {
            // A sender builds its frames in the few buffers that it has just freed.
            let buffer = STRIDE * if self.case.work == Work::Tx { at - burst.start } else { at };
            self.buffers[buffer].0[0] = self.tx_completions[at];
            let inline = self.inline_lines(at);
            // One store to a line is enough to make the CPU own it.
            for line in 0..self.entry_lines {
                let word = if line < inline { self.buffers[buffer + line].0[0] } else { 0 };
                self.llq[at * self.entry_lines + line].0[0] = word;
            }
            if (at + 1) & (per_doorbell - 1) == 0 || at + 1 == burst.end {
                barrier::write_combined();
            }
        }
        black_box(&self.llq);
    }
}
