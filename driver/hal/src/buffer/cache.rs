//! A queue's local page cache: a stack of free buffers in front of the shared pool.
//!
//! Last in, first out keeps the working set small, and a buffer that a program holds for long is
//! simply not on the stack, so it blocks nothing.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;

use super::pool::{GROUP, Store};
use super::{Batch, BatchInternals, Buffer, Loan, Marks, Packet, PacketInternals, Pool};
use crate::{Counter, HUGE_PAGE};

/// A pool, and where one device finds it.
#[derive(Clone, Debug)]
pub struct MappedPool {
    pool: Pool,
    /// For each page, its bus address less its virtual address.
    shifts: Arc<[u64]>,
    start: usize,
    len: usize,
    node: Option<u32>,
}

impl MappedPool {
    /// `pages` are the bus addresses of the pool's pages, and `node` is the device's NUMA node.
    pub fn new(pool: Pool, pages: &[u64], node: Option<u32>) -> io::Result<Self> {
        let (start, len) = (pool.memory().as_ptr().addr().get(), pool.memory().len());
        if pages.len() != len / HUGE_PAGE {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let addresses = (start as u64..).step_by(HUGE_PAGE);
        let shifts = pages.iter().zip(addresses).map(|(bus, cpu)| bus.wrapping_sub(cpu)).collect();
        Ok(Self { pool, shifts, start, len, node })
    }

    /// The pool itself.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline(always)]
    fn reach(&self) -> Reach<'_> {
        let shifts = self.shifts.as_ptr().wrapping_sub(self.start / HUGE_PAGE);
        Reach { shifts, start: self.start, len: self.len, pool: PhantomData }
    }

    fn is_remote(&self, store: &Store, buffer: Buffer) -> bool {
        matches!((self.node, store.node_of(buffer)), (Some(ours), Some(its)) if ours != its)
    }
}

/// The memory that a device can reach, in a form that stays in registers.
#[derive(Clone, Copy)]
pub struct Reach<'a> {
    /// [`MappedPool::shifts`], offset so that an address's page number indexes it.
    shifts: *const u64,
    start: usize,
    len: usize,
    pool: PhantomData<&'a MappedPool>,
}

impl Reach<'_> {
    /// The bus address of the packet's first byte, if the device can reach it.
    #[inline(always)]
    pub fn bus_address(self, packet: &Packet) -> Option<u64> {
        let address = packet.data().addr().get();
        // SAFETY: the address was just found to be in the pool.
        self.covers(address).then(|| unsafe { self.translate(address) })
    }

    #[inline(always)]
    fn covers(self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.len
    }

    /// # Safety
    /// `address` is in the pool.
    #[inline(always)]
    unsafe fn translate(self, address: usize) -> u64 {
        // SAFETY: there is a shift for each page of the pool.
        (address as u64).wrapping_add(unsafe { *self.shifts.wrapping_add(address / HUGE_PAGE) })
    }
}

/// What a cache counts, under the names of the Linux driver's counters.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct CacheCounters {
    /// Buffers fetched from the shared pool because the cache had too few.
    pub lpc_warm_up: Counter,
    /// Buffers passed on to the shared pool because the cache was full.
    pub lpc_full: Counter,
    /// Buffers met that are not on the device's NUMA node.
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

    /// How many buffers the cache holds.
    pub fn len(&self) -> usize {
        self.free.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.free.is_empty()
    }

    /// Changes how many buffers the cache keeps between calls.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        self.trim();
    }

    /// Where the device finds the pool.
    #[inline(always)]
    pub fn reach(&self) -> Reach<'_> {
        self.mapped.reach()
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

    /// Lends one buffer for each of `requests`, as far as the pool lasts, and returns how many.
    /// `post` gets the request, the loan and the buffer's bus address.
    #[inline(always)]
    pub fn lend<I: ExactSizeIterator>(
        &mut self,
        requests: I,
        mut post: impl FnMut(I::Item, Loan, u64),
    ) -> usize {
        self.take(requests.len(), |buffers, reach| {
            for (&buffer, request) in buffers.iter().zip(requests) {
                // SAFETY: the cache holds buffers of its own pool only.
                post(request, Loan::new(buffer), unsafe { reach.translate(buffer.address()) });
            }
        })
    }

    /// Frees one packet.
    pub fn put(&mut self, packet: Packet) {
        self.with_returns(|returns| returns.put(packet));
    }

    /// Frees every packet of `batch`.
    #[inline(always)]
    pub fn recycle(&mut self, batch: &mut Batch) {
        self.with_returns(|returns| batch.drain().for_each(|packet| returns.put(packet)));
    }

    /// Runs a loop that frees packets, with the top of the stack held in a register.
    #[inline(always)]
    pub fn with_returns<R>(&mut self, work: impl FnOnce(&mut Returns<'_>) -> R) -> R {
        let bottom = self.free.as_mut_ptr();
        let mut returns = Returns {
            top: bottom.wrapping_add(self.free.len()),
            reach: self.mapped.reach(),
            mapped: &self.mapped,
            counters: &self.counters,
        };
        let result = work(&mut returns);
        // SAFETY: `Returns::put` wrote every slot up to `top`.
        unsafe { self.free.set_len(returns.top.offset_from_unsigned(bottom)) };
        self.trim();
        result
    }

    /// Hands up to `wanted` buffers to `consume`, which owns them from then on.
    #[inline(always)]
    fn take(&mut self, wanted: usize, consume: impl FnOnce(&[Buffer], Reach<'_>)) -> usize {
        let short = self.free.len() < wanted;
        if short {
            self.fetch(wanted);
        }
        let count = wanted.min(self.free.len());
        let kept = self.free.len() - count;
        self.free.truncate(kept);
        // SAFETY: these are the buffers that were just cut off the top of the stack.
        let taken = unsafe { std::slice::from_raw_parts(self.free.as_ptr().add(kept), count) };
        consume(taken, self.mapped.reach());
        if short {
            self.trim();
        }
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

    /// Gives up whole groups where it can, as those cost the pool least.
    #[cold]
    fn spill(&mut self) {
        let count = (self.free.len() - self.limit).next_multiple_of(GROUP).min(self.free.len());
        if self.limit > 0 {
            self.counters.lpc_full.add(count);
        }
        self.give_up(count);
    }

    fn give_up(&mut self, count: usize) {
        let kept = self.free.len() - count;
        self.mapped.pool.put(self.free.get(kept..).unwrap_or_default());
        self.free.truncate(kept);
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.give_up(self.free.len());
    }
}

/// The way into a [`Cache`] during [`Cache::with_returns`].
pub struct Returns<'a> {
    top: *mut Buffer,
    reach: Reach<'a>,
    mapped: &'a MappedPool,
    counters: &'a Arc<CacheCounters>,
}

impl<'a> Returns<'a> {
    /// Where the device finds the pool.
    #[inline(always)]
    pub fn reach(&self) -> Reach<'a> {
        self.reach
    }

    /// Frees a packet: into the cache if it is of this pool, and otherwise to its own.
    #[inline(always)]
    pub fn put(&mut self, packet: Packet) {
        let buffer = packet.into_buffer();
        if self.reach.covers(buffer.address()) {
            // SAFETY: the buffer is of our pool and was not on the stack, so there is room for it.
            unsafe {
                self.top.write(buffer);
                self.top = self.top.add(1);
            }
        } else {
            // SAFETY: the packet gave us the buffer.
            send_away(unsafe { empty(buffer) }, self.mapped, self.counters);
        }
    }
}

#[cold]
fn send_away(packet: Packet, mapped: &MappedPool, counters: &Arc<CacheCounters>) {
    // SAFETY: the packet owns its buffer until it is dropped, after this.
    let store = unsafe { Store::of(packet.data()) };
    debug_assert!(!packet.marks().contains(Marks::MOVED));
    counters.lpc_wrong_numa.add(mapped.is_remote(store, Buffer(packet.data())).into());
}

/// # Safety
/// The caller owns `buffer` and gives it up.
#[inline(always)]
unsafe fn empty(buffer: Buffer) -> Packet {
    // SAFETY: an empty frame at the buffer's address keeps the packet's invariant.
    unsafe { Packet::from_parts(buffer.0, 0, Marks::empty(), 0) }
}
