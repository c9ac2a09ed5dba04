//! The LLQ window: the stores that put a Tx entry in device memory.
//!
//! An entry is built in registers and stored whole, in ascending 32-byte blocks, so that the CPU's
//! write-combining buffers are flushed as full cache lines. The window is never read.

mod lanes;

use std::cell::UnsafeCell;
use std::ptr::NonNull;

use enara_base::{LocalPacket, MIN_ROOM, NEAR, SharedMemory};
#[cfg(target_arch = "x86_64")]
pub use lanes::Avx2;
pub use lanes::{Baseline, Lanes};
use zerocopy::FromZeros;

/// The bytes in one store.
pub const BLOCK: usize = 32;

/// A frame up to this long is copied with the fewest loads.
pub const SHORT_FRAME: usize = 2 * BLOCK;

/// The largest entry.
pub const MAX_ENTRY: usize = 256;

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

    /// Stores two descriptors, then as much of the frame as fits, then zeros.
    #[inline(always)]
    pub fn write<L: Lanes>(&self, lanes: L, descriptors: [[u64; 2]; 2], packet: &LocalPacket<'_>) {
        const { assert!(N.is_multiple_of(BLOCK) && N > 2 * BLOCK && N <= MAX_ENTRY) }
        const { assert!(NEAR + N <= MIN_ROOM) }
        let (data, len) = (packet.data(), packet.len());
        // SAFETY: the first block of an aligned slot.
        unsafe { lanes::store_descriptors(self.start(), descriptors) };
        // SAFETY: a packet that has not moved has `N` bytes of its own buffer to read.
        unsafe {
            match len {
                ..=SHORT_FRAME => self.copy(lanes, data, SHORT_FRAME, Some(len)),
                _ if len < Self::INLINE => self.copy(lanes, data, Self::INLINE, Some(len)),
                _ => self.copy(lanes, data, Self::INLINE, None),
            }
        }
    }

    /// Fills the slot behind its first block with `span` bytes from `data`, zeroing
    /// those from `len` on, and then with zeros. All but `len` is constant, so the loop unrolls.
    ///
    /// # Safety
    /// `span` bytes at `data` are readable, and `len` is within them.
    #[inline(always)]
    unsafe fn copy<L: Lanes>(&self, lanes: L, data: NonNull<u8>, span: usize, len: Option<usize>) {
        for at in (0..Self::INLINE / BLOCK).map(|block| block * BLOCK) {
            // SAFETY: the frame is read below `span`, the masks within their table, and the store
            // is to an aligned block of the slot.
            unsafe {
                let mut block = L::Block::new_zeroed();
                if at < span {
                    block = lanes.load(data.add(at).as_ptr());
                    if let Some(len) = len {
                        let masks = TAIL_MASKS.as_ptr().cast::<u8>();
                        block = lanes.and(block, lanes.load(masks.add(MAX_ENTRY + at).sub(len)));
                    }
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
