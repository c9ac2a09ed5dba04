//! The floor under any driver's time: loops that only touch the cache lines that a driver must.
//!
//! Nothing is checked, counted or allocated, and there is no device. The lines that one would write
//! are flushed before a cold round, as for a real driver.

use std::hint::black_box;
use std::ops::Range;

use enara_base::{CACHE_LINE, prefetch_lines};
use enara_hal::barrier;

use crate::case::{Case, Extra, Work};
use crate::testbed::{RING, ROUND, Shape};
use crate::trial::Trial;

pub const NAME: &str = "floor";

/// The lines from one buffer to the next, as in a default pool.
const STRIDE: usize = 33;
/// The bytes of LLQ entries between two doorbells on `nitro-v4`.
const BURST_BYTES: usize = 2048;
/// How many frames ahead are prefetched.
const LOOK_AHEAD: usize = 8;
/// The bytes of descriptors at the start of an LLQ entry.
const DESCRIPTORS: usize = 32;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([u64; 8]);

struct Memory {
    case: Case,
    entry_lines: usize,
    /// The lines of a frame that go into its entry: all if it fits, and otherwise the headers'.
    inline_lines: usize,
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
    let fits = DESCRIPTORS + usize::from(case.len) <= shape.entry_bytes();
    let mut memory = Memory {
        case,
        inline_lines: if fits { usize::from(case.len).div_ceil(CACHE_LINE).max(1) } else { 1 },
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

    fn round(&mut self) -> usize {
        // The first fetch is the only one that a round has to wait for.
        if self.case.work != Work::Tx {
            prefetch_all(&self.rx_completions[self.start..][..ROUND]);
        }
        if self.case.work != Work::Rx {
            prefetch_all(&self.tx_completions[self.start..][..ROUND]);
        }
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
        self.rx_descriptors[burst.clone()].copy_from_slice(&self.rx_completions[burst.clone()]);
        black_box(&self.rx_descriptors);
        let lines = if self.case.work == Work::Forward { self.inline_lines } else { 1 };
        if self.case.work == Work::Forward || self.case.extra == Extra::Read {
            let ahead = burst.start + LOOK_AHEAD..burst.end + LOOK_AHEAD;
            for at in (burst.start..ahead.start).filter(|_| burst.start == self.start).chain(ahead)
            {
                prefetch_lines(self.buffers.as_ptr().wrapping_add(at * STRIDE).cast(), 0..lines);
            }
        }
        if self.case.extra == Extra::Read {
            black_box(burst.fold(0, |sum, at| sum ^ self.buffers[at * STRIDE].0[0]));
        }
    }

    fn send(&mut self, burst: Range<usize>) {
        // A sender builds its frames in the few buffers that it has just freed.
        let first = if self.case.work == Work::Tx { 0 } else { burst.start };
        let mut buffers = self.buffers[first * STRIDE..].chunks_exact_mut(STRIDE);
        let mut completions = self.tx_completions[burst.clone()].iter();
        let window = &mut self.llq[burst.start * self.entry_lines..burst.end * self.entry_lines];
        for entries in window.chunks_mut(BURST_BYTES / CACHE_LINE) {
            let mut rest = entries;
            while let Some(entry) = rest.split_off_mut(..self.entry_lines)
                && let (Some(buffer), Some(&completion)) = (buffers.next(), completions.next())
            {
                buffer[0].0[0] = completion;
                // One store to a line is enough to make the CPU own it.
                let word = buffer[self.inline_lines - 1].0[1];
                entry.iter_mut().for_each(|line| line.0[0] = word);
            }
            barrier::write_combined();
        }
        black_box(&self.llq);
    }
}

fn prefetch_all<T>(items: &[T]) {
    prefetch_lines(items.as_ptr().cast(), 0..size_of_val(items) / CACHE_LINE);
}
