//! Byte queues that hold memory only while they hold data.

use std::mem;

/// The capacity of the smallest block. Each class doubles it.
const SMALLEST: usize = 2048;
/// Enough for four times the largest window.
const CLASSES: usize = 21;
/// The most bytes of spare blocks that are kept.
const SPARE_BYTES: usize = 64 << 20;

/// A queue of bytes that lie in one piece. When it empties, its block goes back to the stack's pool.
#[derive(Debug, Default)]
pub struct Buffer {
    block: Vec<u8>,
    /// The bytes at the front of `block` that have been consumed.
    start: u32,
    /// The class that the last block's contents needed, so that a busy queue starts large enough.
    class: u8,
}

impl Buffer {
    /// The bytes in the queue.
    #[inline(always)]
    pub fn as_slice(&self) -> &[u8] {
        self.block.get(self.start as usize..).unwrap_or_default()
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.block.len() - self.start as usize
    }

    #[inline(always)]
    pub(super) fn append(&mut self, bytes: &[u8], blocks: &mut Blocks) {
        self.reserve(bytes.len(), blocks);
        self.block.extend_from_slice(bytes);
    }

    /// Writes `bytes` at `offset` from the front. A gap before them is filled with zeros.
    pub(super) fn write_at(&mut self, offset: usize, bytes: &[u8], blocks: &mut Blocks) {
        let more = (offset + bytes.len()).saturating_sub(self.len());
        self.reserve(more, blocks);
        self.block.resize(self.block.len() + more, 0);
        self.block[self.start as usize + offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Removes up to `len` bytes from the front.
    #[inline(always)]
    pub(super) fn consume(&mut self, len: usize, blocks: &mut Blocks) {
        if len < self.len() {
            self.start += len as u32;
        } else if self.block.capacity() > 0 {
            self.start = 0;
            self.class = class_for(self.block.len());
            blocks.put(mem::take(&mut self.block));
        }
    }

    #[inline(always)]
    fn reserve(&mut self, more: usize, blocks: &mut Blocks) {
        if more <= self.block.capacity() - self.block.len() {
            return;
        }
        if self.block.capacity() == 0 {
            self.block = blocks.take(self.class.max(class_for(more)));
        } else {
            self.relocate(more, blocks);
        }
    }

    /// Moves the bytes to a block with as much room again, so that a byte moves once on average.
    #[cold]
    fn relocate(&mut self, more: usize, blocks: &mut Blocks) {
        let mut block = blocks.take(class_for(2 * (self.len() + more)));
        block.extend_from_slice(self.as_slice());
        blocks.put(mem::replace(&mut self.block, block));
        self.start = 0;
    }
}

/// A stack's spare blocks, by class.
#[derive(Default)]
pub struct Blocks {
    classes: [Vec<Vec<u8>>; CLASSES],
    bytes: usize,
}

impl Blocks {
    #[inline(always)]
    fn take(&mut self, class: u8) -> Vec<u8> {
        match self.classes.get_mut(usize::from(class)).and_then(Vec::pop) {
            Some(block) => {
                self.bytes -= block.capacity();
                block
            }
            None => Vec::with_capacity(SMALLEST << class),
        }
    }

    #[inline(always)]
    fn put(&mut self, mut block: Vec<u8>) {
        let spares = self.classes.get_mut(usize::from(class_for(block.capacity())));
        if let Some(spares) = spares.filter(|_| self.bytes < SPARE_BYTES) {
            self.bytes += block.capacity();
            block.clear();
            spares.push(block);
        }
    }
}

#[inline(always)]
fn class_for(len: usize) -> u8 {
    if len <= SMALLEST { 0 } else { len.div_ceil(SMALLEST).next_power_of_two().ilog2() as u8 }
}

/// Spare values of state that a connection needs only while data is on its way.
#[derive(Default)]
pub struct Spares<T>(Vec<T>);

impl<T: Default> Spares<T> {
    const MOST: usize = 4096;

    #[inline(always)]
    pub fn take(&mut self) -> T {
        self.0.pop().unwrap_or_default()
    }

    #[inline(always)]
    pub fn put(&mut self, spare: T) {
        if self.0.len() < Self::MOST {
            self.0.push(spare);
        }
    }
}
