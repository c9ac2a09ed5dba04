//! A queue's local page cache: a stack of free buffers in front of the shared pool.
//!
//! Last in, first out keeps the working set small, and a buffer that a program holds for long is
//! simply not on the stack, so it blocks nothing.

use std::sync::Arc;

use super::pool::{GROUP, Store};
use super::{
    Batch, BatchInternals, Buffer, Disposition, DmaBuffer, DmaBuffers, DmaRange, LocalPacket,
    MappedPool, Packet, PacketFilter, PacketFlags, PacketInternals, Pool,
};
use crate::Counter;

/// The unroll factor of the loops over buffers.
pub const UNROLLED: usize = 8;

/// The page cache's counters, named as in Linux's driver.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct CacheCounters {
    /// Buffers fetched from the shared pool because the cache had too few.
    pub lpc_warm_up: Counter,
    /// Buffers passed on to the shared pool because the cache was full.
    pub lpc_full: Counter,
    /// Buffers seen that are not on the device's NUMA node.
    pub lpc_wrong_numa: Counter,
}

/// The free buffers of one queue.
pub struct Cache {
    /// Distinct buffers of the pool. There is capacity for all of them, so a push needs no check.
    free: Vec<Buffer>,
    limit: usize,
    mapped: MappedPool,
    counters: Arc<CacheCounters>,
}

impl Cache {
    /// An empty cache that keeps up to `limit` buffers between calls. 0 turns it off.
    pub fn new(mapped: MappedPool, limit: usize, counters: Arc<CacheCounters>) -> Self {
        Self { free: Vec::with_capacity(mapped.pool.capacity()), limit, mapped, counters }
    }

    /// The pool behind the cache.
    pub fn pool(&self) -> &Pool {
        &self.mapped.pool
    }

    /// Whether the cache holds no buffers.
    pub fn is_empty(&self) -> bool {
        self.free.is_empty()
    }

    /// Changes how many buffers the cache keeps between calls.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        self.trim();
    }

    /// The pool's addresses on the device's bus.
    #[inline(always)]
    pub fn dma_range(&self) -> DmaRange<'_> {
        self.mapped.dma_range()
    }

    /// Starts to fetch the first `lines` cache lines of the buffer that will be handed out next.
    #[inline(always)]
    pub fn prefetch_next(&self, lines: usize) {
        if let Some(buffer) = self.free.last() {
            crate::prefetch_lines(buffer.0.as_ptr(), 0..lines);
        }
    }

    /// One empty packet, unless the pool is dry.
    #[inline]
    pub fn alloc(&mut self) -> Option<Packet> {
        let mut packet = None;
        // SAFETY: `take` gives us the buffer.
        self.take(1, |buffers, _| packet = buffers.first().map(|&buffer| unsafe { empty(buffer) }));
        packet
    }

    /// Appends up to `count` empty packets, and returns how many.
    #[inline(always)]
    pub fn alloc_batch(&mut self, batch: &mut Batch, count: usize) -> usize {
        self.take(count.min(batch.room()), |buffers, _| {
            // SAFETY: `take` gives us the buffers.
            batch.fill(buffers.iter(), |&buffer| Some(unsafe { empty(buffer) }));
        })
    }

    /// Appends `count` empty packets and returns `true`, if the cache holds that many and they fit.
    #[inline(always)]
    pub fn alloc_cached(&mut self, batch: &mut Batch, count: usize) -> bool {
        // A single packet skips the loop.
        if count == 1
            && batch.room() > 0
            && let Some(buffer) = self.free.pop()
        {
            self.pool().store().mark_in_use(&[buffer]);
            // SAFETY: the buffer has left the stack.
            return batch.push(unsafe { empty(buffer) }).is_ok();
        }
        let possible = count <= self.free.len() && count <= batch.room();
        if possible {
            self.alloc_batch(batch, count);
        }
        possible
    }

    /// As [`Cache::lend`], with [`UNROLLED`] buffers for each request, as far as the cache itself
    /// lasts. `post` also gets each buffer's number in its group.
    #[inline(always)]
    pub fn lend_groups<I: ExactSizeIterator<Item: Copy>>(
        &mut self,
        requests: I,
        mut post: impl FnMut(I::Item, usize, DmaBuffer, u64),
    ) -> usize {
        let groups = requests.len().min(self.free.len() / UNROLLED);
        self.take_cached(groups * UNROLLED, |buffers, dma_range| {
            for (group, request) in buffers.as_chunks::<UNROLLED>().0.iter().zip(requests) {
                for (at, &buffer) in group.iter().enumerate() {
                    // SAFETY: the cache holds buffers of its own pool only.
                    post(request, at, DmaBuffer::new(buffer), unsafe {
                        dma_range.translate(buffer.address())
                    });
                }
            }
        })
    }

    /// Lends the device one buffer for each of `requests` until the pool is empty, and returns how
    /// many. `post` gets the request, the buffer and its bus address.
    #[inline(always)]
    pub fn lend<I: ExactSizeIterator>(
        &mut self,
        requests: I,
        mut post: impl FnMut(I::Item, DmaBuffer, u64),
    ) -> usize {
        self.take(requests.len(), move |buffers, dma_range| {
            for (&buffer, request) in buffers.iter().zip(requests) {
                // SAFETY: the cache holds buffers of its own pool only.
                post(request, DmaBuffer::new(buffer), unsafe {
                    dma_range.translate(buffer.address())
                });
            }
        })
    }

    /// Frees one packet.
    #[inline]
    pub fn put(&mut self, packet: Packet) {
        self.with_recycler(|recycler| recycler.put(packet));
    }

    /// Frees every packet of `batch`.
    #[inline(always)]
    pub fn recycle(&mut self, batch: &mut Batch) {
        match self.take_single(batch, PacketFilter::ANY, |_| Some(())) {
            // SAFETY: `take_single` gave us the buffer.
            Some((buffer, ())) => unsafe { self.push(buffer) },
            None => self.recycle_many(batch),
        }
    }

    #[inline(never)]
    fn recycle_many(&mut self, batch: &mut Batch) {
        self.with_recycler(|recycler| {
            batch.forget_front(|packets| recycler.put_groups(packets));
            batch.drain().for_each(|packet| recycler.put(packet));
        });
    }

    /// Takes a packet from the front of `batch` for each of `items`, and returns how many. It stops
    /// at a packet that is not a [`LocalPacket`], that `filter` rejects, or for which `decide` returns
    /// `None`.
    #[inline(always)]
    pub fn consume<I: Iterator>(
        &mut self,
        batch: &mut Batch,
        items: I,
        filter: PacketFilter,
        dma_buffers: &mut DmaBuffers,
        mut decide: impl FnMut(LocalPacket<'_>, I::Item) -> Option<Disposition>,
    ) -> usize {
        self.with_recycler(
            #[inline(always)]
            |recycler| {
                batch.forget_front(
                    #[inline(always)]
                    |packets| {
                        let mut count = 0;
                        for (packet, item) in packets.iter_mut().zip(items) {
                            let Some(packet) = LocalPacket::new(packet, recycler.dma_range, filter)
                            else {
                                break;
                            };
                            let buffer = packet.buffer();
                            match decide(packet, item) {
                                // SAFETY: it is of our pool, and its packet will be forgotten.
                                Some(Disposition::Freed) => unsafe { recycler.push(buffer) },
                                Some(Disposition::Lent(id)) => {
                                    dma_buffers.insert(id, DmaBuffer::new(buffer))
                                }
                                None => break,
                            }
                            count += 1;
                        }
                        count
                    },
                )
            },
        )
    }

    /// As [`Cache::consume`] for a batch of one, without the loop.
    #[inline(always)]
    pub fn consume_single(
        &mut self,
        batch: &mut Batch,
        filter: PacketFilter,
        dma_buffers: &mut DmaBuffers,
        decide: impl FnOnce(LocalPacket<'_>) -> Option<Disposition>,
    ) -> Option<()> {
        match self.take_single(batch, filter, decide)? {
            // SAFETY: `take_single` gave us the buffer.
            (buffer, Disposition::Freed) => unsafe { self.push(buffer) },
            (buffer, Disposition::Lent(id)) => dma_buffers.insert(id, DmaBuffer::new(buffer)),
        }
        Some(())
    }

    /// Takes the buffer of a batch's only packet, if that is [`LocalPacket`] and `accept` agrees.
    #[inline(always)]
    fn take_single<R>(
        &self,
        batch: &mut Batch,
        filter: PacketFilter,
        accept: impl FnOnce(LocalPacket<'_>) -> Option<R>,
    ) -> Option<(Buffer, R)> {
        let [packet] = &mut **batch else { return None };
        let packet = LocalPacket::new(packet, self.dma_range(), filter)?;
        let taken = (packet.buffer(), accept(packet)?);
        batch.forget_all();
        Some(taken)
    }

    /// # Safety
    /// As for [`Recycler::push`].
    #[inline(always)]
    unsafe fn push(&mut self, buffer: Buffer) {
        self.pool().store().mark_free(&[buffer]);
        let len = self.free.len();
        // SAFETY: the stack has room for every buffer of the pool, and this one was not on it.
        unsafe {
            self.free.as_mut_ptr().add(len).write(buffer);
            self.free.set_len(len + 1);
        }
        self.trim();
    }

    /// Runs a loop that frees packets, with the top of the stack held in a register.
    #[inline(always)]
    pub fn with_recycler<R>(&mut self, work: impl FnOnce(&mut Recycler<'_>) -> R) -> R {
        let (bottom, before) = (self.free.as_mut_ptr(), self.free.len());
        let mut recycler = Recycler {
            top: bottom.wrapping_add(before),
            dma_range: self.mapped.dma_range(),
            mapped: &self.mapped,
            counters: &self.counters,
        };
        let result = work(&mut recycler);
        // SAFETY: `Recycler::put` wrote every slot up to `top`.
        unsafe { self.free.set_len(recycler.top.offset_from_unsigned(bottom)) };
        self.pool().store().mark_free(self.free.get(before..).unwrap_or_default());
        self.trim();
        result
    }

    /// Hands up to `wanted` buffers to `consume`, which owns them from then on.
    #[inline(always)]
    fn take(&mut self, wanted: usize, consume: impl FnOnce(&[Buffer], DmaRange<'_>)) -> usize {
        if self.free.len() < wanted {
            return self.take_fetching(wanted, consume);
        }
        self.take_cached(wanted, consume)
    }

    #[cold]
    #[inline(never)]
    fn take_fetching(
        &mut self,
        wanted: usize,
        consume: impl FnOnce(&[Buffer], DmaRange<'_>),
    ) -> usize {
        self.fetch(wanted);
        let count = self.take_cached(wanted, consume);
        self.trim();
        count
    }

    #[inline(always)]
    fn take_cached(
        &mut self,
        wanted: usize,
        consume: impl FnOnce(&[Buffer], DmaRange<'_>),
    ) -> usize {
        let count = wanted.min(self.free.len());
        let kept = self.free.len() - count;
        // SAFETY: cuts buffers off the top of the stack, and then looks at just those.
        let taken = unsafe {
            self.free.set_len(kept);
            std::slice::from_raw_parts(self.free.as_ptr().add(kept), count)
        };
        self.pool().store().mark_in_use(taken);
        consume(taken, self.mapped.dma_range());
        count
    }

    #[cold]
    fn fetch(&mut self, wanted: usize) {
        let before = self.free.len();
        self.mapped.pool.take(&mut self.free, wanted);
        let fetched = self.free.get(before..).unwrap_or_default();
        if self.limit > 0 {
            self.counters.lpc_warm_up.add(fetched.len());
        }
        if self.mapped.node.is_some() {
            let store = self.mapped.pool.store();
            let remote = fetched.iter().filter(|&&buffer| self.mapped.is_remote(store, buffer));
            self.counters.lpc_wrong_numa.add(remote.count());
        }
    }

    #[inline(always)]
    fn trim(&mut self) {
        if self.free.len() > self.limit {
            self.spill();
        }
    }

    /// Returns whole groups to the pool where possible, which takes the fewest atomics.
    #[cold]
    fn spill(&mut self) {
        let count = (self.free.len() - self.limit).next_multiple_of(GROUP).min(self.free.len());
        if self.limit > 0 {
            self.counters.lpc_full.add(count);
        }
        self.return_to_pool(count);
    }

    fn return_to_pool(&mut self, count: usize) {
        let kept = self.free.len() - count;
        self.mapped.pool.put(self.free.get(kept..).unwrap_or_default());
        self.free.truncate(kept);
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.return_to_pool(self.free.len());
    }
}

/// Frees packets into a [`Cache`] during [`Cache::with_recycler`].
pub struct Recycler<'a> {
    top: *mut Buffer,
    dma_range: DmaRange<'a>,
    mapped: &'a MappedPool,
    counters: &'a Arc<CacheCounters>,
}

impl Recycler<'_> {
    /// Frees a packet: into the cache if it is of this pool, and otherwise to its own.
    #[inline(always)]
    pub fn put(&mut self, packet: Packet) {
        let buffer = packet.into_buffer();
        if self.dma_range.covers(buffer.address()) {
            // SAFETY: the packet gave us the buffer.
            unsafe { self.push(buffer) };
        } else {
            // SAFETY: the packet gave us the buffer.
            free_foreign(unsafe { empty(buffer) }, self.mapped, self.counters);
        }
    }

    /// Frees whole groups of [`LocalPacket`] packets from the front, and returns how many packets the
    /// caller must now forget.
    #[inline(always)]
    fn put_groups(&mut self, packets: &[Packet]) -> usize {
        let (groups, _) = packets.as_chunks::<UNROLLED>();
        for (done, group) in groups.iter().enumerate() {
            if Packet::any_has_moved(group) {
                return done * UNROLLED;
            }
            let top = self.top;
            for packet in group {
                if !self.dma_range.covers(packet.data().addr().get()) {
                    self.top = top;
                    return done * UNROLLED;
                }
                // SAFETY: it is of our pool and has not moved, and it is either forgotten or taken
                // off the stack again.
                unsafe { self.push(Buffer::around(packet.data())) };
            }
        }
        groups.len() * UNROLLED
    }

    /// # Safety
    /// The caller owns `buffer`, which is of this pool, and gives it up.
    #[inline(always)]
    unsafe fn push(&mut self, buffer: Buffer) {
        // SAFETY: the stack has room for every buffer of the pool, and this one was not on it.
        unsafe {
            self.top.write(buffer);
            self.top = self.top.add(1);
        }
    }
}

#[cold]
fn free_foreign(packet: Packet, mapped: &MappedPool, counters: &Arc<CacheCounters>) {
    // SAFETY: the packet owns its buffer until it is dropped, after this.
    let store = unsafe { Store::of(packet.data()) };
    debug_assert!(!packet.flags().contains(PacketFlags::MOVED));
    counters.lpc_wrong_numa.add(mapped.is_remote(store, Buffer(packet.data())).into());
}

/// # Safety
/// The caller owns `buffer` and gives it up.
#[inline(always)]
unsafe fn empty(buffer: Buffer) -> Packet {
    // SAFETY: an empty frame at the buffer's address keeps the packet's invariant.
    unsafe { Packet::from_parts(buffer.0, 0, PacketFlags::empty()) }
}
