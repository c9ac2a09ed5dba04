//! A burst of packets.

use std::iter::FusedIterator;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use super::Packet;

/// Up to a fixed number of packets, in order. It allocates once, when it is made.
///
/// Receiving appends to a batch, and sending takes from its front, so the capacity is the largest
/// burst. It derefs to a slice of packets.
#[derive(Debug)]
pub struct Batch(Vec<Packet>);

impl Batch {
    /// An empty batch with room for 32 packets.
    pub fn new() -> Self {
        Self::with_capacity(32)
    }

    /// An empty batch with room for `capacity` packets.
    ///
    /// # Panics
    /// As [`Vec::with_capacity`] does, if that is more than memory could hold.
    pub fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    /// The most packets that the batch holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// How many more packets fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.capacity() - self.len()
    }

    /// Adds a packet at the back.
    ///
    /// # Errors
    /// If the batch is full, the packet comes back.
    #[inline]
    pub fn push(&mut self, packet: Packet) -> Result<(), Packet> {
        if self.room() == 0 {
            return Err(packet);
        }
        self.0.push(packet);
        Ok(())
    }

    /// Removes the last packet.
    #[inline]
    pub fn pop(&mut self) -> Option<Packet> {
        self.0.pop()
    }

    /// Removes the first packet, which after a send is the one that was refused.
    pub fn pop_front(&mut self) -> Option<Packet> {
        self.drain().next()
    }

    /// Removes packets from the front, one at a time. Those not reached stay in the batch.
    #[inline(always)]
    pub fn drain(&mut self) -> Drain<'_> {
        let (next, len) = (self.0.as_mut_ptr(), self.len());
        // SAFETY: the drain owns the packets from here on, so forgetting it only leaks them.
        let end = unsafe {
            self.0.set_len(0);
            next.add(len)
        };
        Drain { batch: &mut self.0, next, end }
    }

    /// Keeps the packets that `keep` accepts, in order, and moves the others to `rest`. What does
    /// not fit there is dropped.
    #[inline]
    pub fn retain_into(&mut self, rest: &mut Self, mut keep: impl FnMut(&mut Packet) -> bool) {
        for packet in self.0.extract_if(.., |packet| !keep(packet)) {
            let _ = rest.push(packet);
        }
    }

    /// Passes the packets to `take`, and forgets as many from the front as it returns. If `take`
    /// panics, all are leaked.
    #[inline(always)]
    pub(super) fn forget_front(&mut self, take: impl FnOnce(&mut [Packet]) -> usize) -> usize {
        let (first, len) = (self.0.as_mut_ptr(), self.len());
        self.forget_all();
        // SAFETY: the packets are ours now that the batch is empty, and those not taken go back.
        unsafe {
            let count = take(slice::from_raw_parts_mut(first, len));
            if count < len {
                keep(first.add(count), len - count, &mut self.0);
            }
            count
        }
    }

    #[inline(always)]
    pub(super) fn forget_all(&mut self) {
        // SAFETY: this can only leak.
        unsafe { self.0.set_len(0) };
    }

    /// Drops every packet. Recycling the batch on a queue is cheaper.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// Batch operations for drivers only.
#[doc(hidden)]
pub trait BatchInternals {
    /// A batch whose storage is an array of `capacity` slots, with packets in the first `len`.
    ///
    /// # Safety
    /// The array outlives the batch and is not otherwise used. The batch is never dropped or replaced.
    unsafe fn in_array(first: *mut Packet, len: usize, capacity: usize) -> ManuallyDrop<Self>;

    /// Appends `make(item)` for each item, until one gives `None` or the batch is full, and returns
    /// the count. One index drives the whole loop.
    fn fill<I: Iterator>(&mut self, items: I, make: impl FnMut(I::Item) -> Option<Packet>)
    -> usize;

    /// As `fill`, with `N` packets for each item, so that the loop is unrolled. `make` also gets each
    /// packet's number in its group. It stops short of a group that would not fit.
    fn fill_groups<const N: usize, I: Iterator>(
        &mut self,
        items: I,
        make: impl FnMut(&mut I::Item, usize) -> Option<Packet>,
    ) -> usize;
}

#[doc(hidden)]
impl BatchInternals for Batch {
    #[inline(always)]
    unsafe fn in_array(first: *mut Packet, len: usize, capacity: usize) -> ManuallyDrop<Self> {
        // SAFETY: a batch never changes its capacity, and this one is never dropped. So the allocator
        // never sees the pointer.
        ManuallyDrop::new(Self(unsafe { Vec::from_raw_parts(first, len, capacity) }))
    }

    #[inline(always)]
    fn fill<I: Iterator>(
        &mut self,
        items: I,
        mut make: impl FnMut(I::Item) -> Option<Packet>,
    ) -> usize {
        let mut count = 0;
        for (slot, item) in self.0.spare_capacity_mut().iter_mut().zip(items) {
            let Some(packet) = make(item) else { break };
            slot.write(packet);
            count += 1;
        }
        // SAFETY: the first `count` spare slots were just written.
        unsafe { self.0.set_len(self.0.len() + count) };
        count
    }

    #[inline(always)]
    fn fill_groups<const N: usize, I: Iterator>(
        &mut self,
        items: I,
        mut make: impl FnMut(&mut I::Item, usize) -> Option<Packet>,
    ) -> usize {
        let (groups, _) = self.0.spare_capacity_mut().as_chunks_mut::<N>();
        let mut count = 0;
        'groups: for (slots, mut item) in groups.iter_mut().zip(items) {
            for (at, slot) in slots.iter_mut().enumerate() {
                let Some(packet) = make(&mut item, at) else { break 'groups };
                slot.write(packet);
                count += 1;
            }
        }
        // SAFETY: the first `count` spare slots were just written.
        unsafe { self.0.set_len(self.0.len() + count) };
        count
    }
}

impl Default for Batch {
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for Batch {
    type Target = [Packet];

    #[inline(always)]
    fn deref(&self) -> &[Packet] {
        &self.0
    }
}

impl DerefMut for Batch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Packet] {
        &mut self.0
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = &'a Packet;
    type IntoIter = slice::Iter<'a, Packet>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a> IntoIterator for &'a mut Batch {
    type Item = &'a mut Packet;
    type IntoIter = slice::IterMut<'a, Packet>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

/// The iterator of [`Batch::drain`].
#[derive(Debug)]
#[must_use = "a drain removes only the packets that are taken from it"]
pub struct Drain<'a> {
    batch: &'a mut Vec<Packet>,
    /// `next..end` are the packets not yet taken, still in the batch's storage.
    next: *mut Packet,
    end: *mut Packet,
}

// SAFETY: a drain is an exclusive borrow of a batch, which is `Send + Sync`.
unsafe impl Send for Drain<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Drain<'_> {}

impl Drain<'_> {
    /// The next packet, left in place. It is for the drivers, and not stable.
    #[doc(hidden)]
    #[inline(always)]
    pub fn peek_mut(&mut self) -> Option<&mut Packet> {
        // SAFETY: short of `end`, `next` is a packet that we own.
        (self.next != self.end).then(|| unsafe { &mut *self.next })
    }
}

impl Iterator for Drain<'_> {
    type Item = Packet;

    #[inline(always)]
    fn next(&mut self) -> Option<Packet> {
        // SAFETY: the packet is ours, and stepping past it means that it is read only once.
        unsafe {
            let packet = ptr::read(self.peek_mut()?);
            self.next = self.next.add(1);
            Some(packet)
        }
    }

    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        // SAFETY: both point into the batch's storage, in order.
        let len = unsafe { self.end.offset_from_unsigned(self.next) };
        (len, Some(len))
    }
}

impl ExactSizeIterator for Drain<'_> {}

impl FusedIterator for Drain<'_> {}

impl Drop for Drain<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.next != self.end {
            // SAFETY: these are the packets that we still own.
            unsafe { keep(self.next, self.len(), self.batch) };
        }
    }
}

/// Moves packets to the front of the empty `batch`.
///
/// # Safety
/// The caller owns `len` packets at `rest`, in the batch's storage, and gives them up.
#[cold]
unsafe fn keep(rest: *mut Packet, len: usize, batch: &mut Vec<Packet>) {
    // SAFETY: as the caller guarantees.
    unsafe {
        rest.copy_to(batch.as_mut_ptr(), len);
        batch.set_len(len);
    }
}
