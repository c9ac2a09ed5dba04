//! The LLQ window: the stores that put a Tx entry in device memory.
//!
//! An entry is built in registers and stored whole, in ascending 32-byte blocks, so that the CPU's
//! write-combining buffers are flushed as full cache lines. The window is never read.

mod checksum;
mod lanes;
mod size;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::ptr::NonNull;

pub use checksum::{IPV4_HEADER, Ipv4Class, PLAIN_IPV4};
use enara_base::{CACHE_LINE, LocalPacket, MIN_ROOM, NEAR, SharedMemory};
#[cfg(target_arch = "x86_64")]
pub use lanes::Avx2;
pub use lanes::{Baseline, Lanes};
pub use size::{BLOCK, MAX_ENTRY, MIN_INLINE, SHORT_FRAME};
use zerocopy::FromZeros;

const TWO_LINES: usize = 2 * CACHE_LINE;

/// Any window on this is a run of ones, then zeros: the mask for a frame of some length.
static TAIL_MASKS: [[u8; MAX_ENTRY]; 2] = [[0xff; MAX_ENTRY], [0; MAX_ENTRY]];

/// One queue's part of the LLQ window.
#[derive(Debug)]
pub struct Window(SharedMemory);

impl Window {
    /// `None` if `memory` is not aligned for whole blocks.
    pub fn new(memory: SharedMemory) -> Option<Self> {
        memory.as_ptr().cast::<Slot<BLOCK>>().is_aligned().then_some(Self(memory))
    }

    /// The window as entries of `N` bytes.
    #[inline(always)]
    pub fn slots<const N: usize>(&self) -> &[Slot<N>] {
        let len = self.0.len() / size_of::<Slot<N>>();
        // SAFETY: `new` checked the alignment, and slots are cells that are never read.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast().as_ptr(), len) }
    }

    /// Stores entry number `index`, which was built in memory and is whole blocks long.
    pub fn write(&self, index: usize, entry: &[u8]) {
        // With the usual length as a constant, the loop unrolls.
        match entry.as_array::<MAX_ENTRY>() {
            Some(entry) => self.write_blocks(index, entry),
            None => self.write_blocks(index, entry),
        }
    }

    #[inline(always)]
    fn write_blocks(&self, index: usize, entry: &[u8]) {
        let (blocks, _) = entry.as_chunks::<BLOCK>();
        let slots = self.slots::<BLOCK>().get(index * blocks.len()..);
        let Some(slots) = slots.and_then(|slots| slots.get(..blocks.len())) else { return };
        for (slot, block) in slots.iter().zip(blocks) {
            // SAFETY: both are one block long, and the slot is aligned.
            unsafe { Baseline.store(slot.start(), Baseline.load(block.as_ptr())) };
        }
    }
}

/// One entry of the window.
#[repr(C, align(32))]
pub struct Slot<const N: usize>(UnsafeCell<[u8; N]>);

impl<const N: usize> Slot<N> {
    /// The bytes of a frame that fit behind the first block.
    pub const INLINE: usize = N - BLOCK;

    /// Stores two descriptors, then the whole frame, then zeros. `start` is the frame's first blocks,
    /// of which it is known to fill `filled` bytes.
    #[inline(always)]
    pub fn write_whole<L: Lanes>(
        &self,
        lanes: L,
        descriptors: [[u64; 2]; 2],
        start: [L::Block; 2],
        filled: usize,
        packet: &LocalPacket<'_>,
    ) {
        // No cache line beyond the frame's is read, but for the last of the longest frames.
        match packet.len() {
            ..=SHORT_FRAME => self.write(lanes, descriptors, start, packet, filled..SHORT_FRAME),
            ..=TWO_LINES => self.write(lanes, descriptors, start, packet, SHORT_FRAME..TWO_LINES),
            _ => self.write(lanes, descriptors, start, packet, TWO_LINES..Self::INLINE),
        }
    }

    /// As [`Slot::write_whole`], with only the first `pushed` bytes of a longer frame. That is a
    /// constant number of blocks.
    #[inline(always)]
    pub fn write_header<L: Lanes>(
        &self,
        lanes: L,
        descriptors: [[u64; 2]; 2],
        start: [L::Block; 2],
        pushed: usize,
        packet: &LocalPacket<'_>,
    ) {
        self.write(lanes, descriptors, start, packet, pushed..pushed);
    }

    /// Copies the frame up to `masked.end`. In `masked`, bytes past its length are zeroed. The range
    /// is constant, so the loop unrolls.
    #[inline(always)]
    fn write<L: Lanes>(
        &self,
        lanes: L,
        descriptors: [[u64; 2]; 2],
        start: [L::Block; 2],
        packet: &LocalPacket<'_>,
        masked: Range<usize>,
    ) {
        const { assert!(N.is_multiple_of(BLOCK) && N > MIN_INLINE && N <= MAX_ENTRY) }
        const { assert!(NEAR + N <= MIN_ROOM) }
        let len = packet.len().min(MAX_ENTRY);
        // SAFETY: the first block of an aligned slot.
        unsafe { lanes::store_descriptors(self.start(), descriptors) };
        for at in (0..Self::INLINE / BLOCK).map(|block| block * BLOCK) {
            // SAFETY: a packet that has not moved has `N` bytes of its own buffer to read, the masks
            // are read within their table, and the store is to an aligned block of the slot.
            unsafe {
                let mut block = match start.get(at / BLOCK) {
                    Some(&block) => block,
                    None if at < masked.end => lanes.load(packet.data().add(at).as_ptr()),
                    None => L::Block::new_zeroed(),
                };
                if masked.contains(&at) {
                    let masks = TAIL_MASKS.as_ptr().cast::<u8>();
                    block = lanes.and(block, lanes.load(masks.add(MAX_ENTRY + at).sub(len)));
                }
                lanes.store(self.start().add(BLOCK + at), block);
            }
        }
    }

    #[inline(always)]
    fn start(&self) -> NonNull<u8> {
        NonNull::from(&self.0).cast()
    }
}
