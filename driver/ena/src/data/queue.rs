//! One Rx ring, one Tx ring and one page cache, kept across resets.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use enara_base::driver::{bus_addresses, chain_parts, completed};
use enara_base::{
    Batch, Cache, Chain, Error, GatherBatch, Packet, QueueCounters, Refusal, RegisteredMemory,
    ResetCause, Sent, TxTimestamp, fail,
};
use enara_hal::barrier;

use super::shared::NewRings;
use super::{Attention, Generation, QueueShared};

/// The data path of one queue. `enara::Queue` documents the calls.
#[repr(align(128))] // Queues that lie side by side share no cache line.
pub struct Queue {
    rings: Generation,
    cache: Cache,
    shared: Arc<QueueShared>,
    /// The rings before these, while they still hold frames that the program has not seen.
    draining: Option<Box<NewRings>>,
    /// The frames that had been received at the last audit.
    rx_at_audit: u64,
}

#[expect(missing_docs, reason = "documented once, on the public type")]
impl Queue {
    pub(crate) fn new(shared: Arc<QueueShared>, rings: Generation, cache: Cache) -> Self {
        let mut queue = Self { rings, cache, shared, draining: None, rx_at_audit: 0 };
        queue.refill();
        queue
    }

    #[inline(always)]
    pub fn counters(&self) -> &QueueCounters {
        &self.shared.counters
    }

    #[inline]
    pub fn alloc(&mut self) -> Option<Packet> {
        self.poll_requests();
        self.cache.alloc().or_else(|| self.on_empty_pool().then(|| self.cache.alloc())?)
    }

    #[inline(always)]
    pub fn alloc_batch(&mut self, batch: &mut Batch, count: usize) -> usize {
        self.poll_requests();
        match self.cache.alloc_cached(batch, count) {
            true => count,
            false => self.alloc_rest(batch, count),
        }
    }

    #[inline(always)]
    pub fn recycle(&mut self, batch: &mut Batch) {
        self.cache.recycle(batch);
    }

    #[inline]
    pub fn recycle_one(&mut self, packet: Packet) {
        self.cache.put(packet);
    }

    #[inline(always)]
    pub fn recv(&mut self, batch: &mut Batch) -> Result<usize, Error> {
        if !self.rings.gate.is_clear() {
            return self.recv_with_requests(batch);
        }
        let is_single = batch.room() == 1 || self.rings.rx.is_nearly_empty();
        Ok(if is_single { self.receive_single(batch) } else { self.receive(batch) })
    }

    pub fn recv_chain(&mut self, chain: &mut Chain) -> Result<bool, Error> {
        self.cache.recycle(chain_parts(chain).0);
        chain.request_segmentation(0);
        let handled = self.handle_requests();
        if let Some(old) = &mut self.draining {
            let got = old.rings.rx.take_chain(chain, &mut self.cache, &self.shared.counters);
            self.finish_draining();
            if got == Ok(true) {
                return Ok(true);
            }
        }
        let got = self.rings.rx.take_chain(chain, &mut self.cache, &self.shared.counters);
        if self.check(got) == Some(true) {
            self.refill();
            return Ok(true);
        }
        self.idle();
        self.closed_or(handled.map(|_| false))
    }

    #[inline(always)]
    pub fn send(&mut self, batch: &mut Batch) -> Result<Sent, Error> {
        let offered = batch.len();
        let has_budget = self.rings.gate.is_clear() && self.rings.tx.has_budget_for(offered);
        if !has_budget && !self.prepare_to_send(offered)? {
            let refusal = (offered > 0).then_some(Refusal::Resetting);
            return Ok(self.shared.counters.sent(0, refusal));
        }
        if let Some(_pass) = self.rings.gate.enter()
            && self.rings.tx.send_plain(batch, &mut self.cache, &self.shared.counters)
        {
            return Ok(self.shared.counters.sent(offered, None));
        }
        Ok(self.send_rest(batch, offered))
    }

    #[inline(never)]
    fn send_rest(&mut self, batch: &mut Batch, offered: usize) -> Sent {
        let refusal = match self.rings.gate.enter() {
            Some(_pass) => self.rings.tx.send_rest(batch, &mut self.cache, &self.shared.counters),
            None => (offered > 0).then_some(Refusal::Resetting),
        };
        if refusal == Some(Refusal::RingFull) {
            self.reap(); // A packet may need several entries, which `prepare_to_send` cannot know.
        }
        self.shared.counters.sent(offered - batch.len(), refusal)
    }

    pub fn send_chain(&mut self, chain: &mut Chain) -> Result<Sent, Error> {
        let entries = chain.segments().len() + 1;
        let outcome = if self.prepare_to_send(entries)?
            && let Some(_pass) = self.rings.gate.enter()
        {
            self.rings.tx.send_chain(chain, &mut self.cache, &self.shared.counters)
        } else {
            Err(Refusal::Resetting)
        };
        Ok(self.shared.counters.sent(outcome.is_ok().into(), outcome.err()))
    }

    pub fn send_gather(&mut self, batch: &mut GatherBatch) -> Result<Sent, Error> {
        let offered = batch.len();
        let refusal = if self.poll_sent().map(|_| !self.rings.gate.wants(Attention::Stop))?
            && let Some(_pass) = self.rings.gate.enter()
        {
            self.rings.tx.send_gather(
                batch,
                self.shared.device,
                &mut self.cache,
                &self.shared.counters,
            )
        } else {
            (offered > 0).then_some(Refusal::Resetting)
        };
        Ok(self.shared.counters.sent(offered - batch.len(), refusal))
    }

    #[inline]
    pub fn poll_completed(&mut self, batch: &GatherBatch) -> Result<u64, Error> {
        self.poll_sent()?;
        Ok(completed(batch, self.rings.tx.external_buffers()))
    }

    #[inline]
    pub fn in_place_from(&self, memory: &RegisteredMemory) -> Option<usize> {
        bus_addresses(memory, self.shared.device)?;
        self.rings.tx.in_place_from()
    }

    pub fn poll_sent(&mut self) -> Result<usize, Error> {
        if self.handle_requests()? {
            self.reap();
        }
        self.rings.tx.release_external();
        Ok(self.rings.tx.in_flight())
    }

    pub fn next_tx_timestamp(&mut self) -> Option<TxTimestamp> {
        self.poll_requests();
        self.rings.tx_stamps.as_mut()?.pop()
    }

    pub fn arm(&mut self) -> Result<bool, Error> {
        // Cleared first, so that whatever happens after the checks below sets it again.
        self.shared.clear_event();
        let running = self.handle_requests();
        if self.has_frames() {
            return Ok(false);
        }
        if !self.closed_or(running)? {
            return Ok(true); // New rings come with a wake-up.
        }
        self.idle();
        let counters = &self.shared.counters;
        let Some(interrupt) = &mut self.rings.interrupt else {
            fail!(
                Unsupported,
                "the queue has no interrupt to sleep on: turn interrupts on in the port's configuration"
            );
        };
        if let Some(_pass) = self.rings.gate.enter() {
            interrupt.unmask(counters.rx_cnt.get().wrapping_add(counters.tx_cnt.get()));
            counters.unmask_interrupt.add(1);
        }
        barrier::full();
        Ok(!self.rings.rx.is_ready())
    }

    /// Whether [`Queue::recv`] has something to do. It makes no system call.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        self.poll_requests();
        self.refill();
        self.has_frames()
    }

    fn has_frames(&self) -> bool {
        self.rings.rx.is_ready() || self.draining.is_some()
    }

    /// Handles the controller's requests, for the calls that cannot return an error.
    #[inline(always)]
    fn poll_requests(&mut self) {
        if !self.rings.gate.is_clear() {
            let _ = self.handle_requests();
        }
    }

    #[inline(never)]
    fn receive(&mut self, batch: &mut Batch) -> usize {
        let count = self.rings.rx.take_plain(batch, &self.shared.counters);
        self.finish_receiving(batch, count)
    }

    #[inline(never)]
    fn receive_single(&mut self, batch: &mut Batch) -> usize {
        if batch.room() > 0
            && let Some(packet) = self.rings.rx.take_single(&self.shared.counters)
        {
            let _ = batch.push(packet);
            self.rings.rx.prefetch_ahead(1);
            self.refill();
            return 1;
        }
        self.finish_receiving(batch, 0)
    }

    #[inline(always)]
    fn finish_receiving(&mut self, batch: &mut Batch, mut count: usize) -> usize {
        if batch.room() == 0 {
            self.rings.rx.prefetch_ahead(count);
        } else if self.rings.rx.is_ready() {
            count += self.receive_rest(batch);
        } else if count == 0 && self.rings.tx.has_completions() {
            self.reap();
        }
        self.refill();
        count
    }

    #[cold]
    fn receive_rest(&mut self, batch: &mut Batch) -> usize {
        let before = batch.len();
        let outcome = self.rings.rx.take_any(batch, &mut self.cache, &self.shared.counters);
        self.check(outcome);
        batch.len() - before
    }

    #[cold]
    fn recv_with_requests(&mut self, batch: &mut Batch) -> Result<usize, Error> {
        let (running, before) = (self.handle_requests(), batch.len());
        if let Some(old) = &mut self.draining {
            let _ = old.rings.rx.take_any(batch, &mut self.cache, &self.shared.counters);
            self.finish_draining();
        }
        // Stopped rings are read too, as their completed frames are valid.
        self.receive_rest(batch);
        if matches!(running, Ok(true)) {
            self.idle();
        }
        match batch.len() - before {
            0 if !self.has_frames() => self.closed_or(running.map(|_| 0)),
            count => Ok(count),
        }
    }

    /// Frees the queue's buffers once the program has been told that it is closed.
    fn closed_or<T>(&mut self, outcome: Result<T, Error>) -> Result<T, Error> {
        outcome.inspect_err(|_| self.release())
    }

    #[inline(never)]
    fn prepare_to_send(&mut self, entries: usize) -> Result<bool, Error> {
        if !self.rings.gate.is_clear() && !self.handle_requests()? {
            return Ok(false);
        }
        let is_valid = !self.rings.tx.wants_reaping(entries) || self.reap();
        self.rings.tx.update_budget(entries);
        Ok(is_valid)
    }

    /// The housekeeping for when there is nothing to receive.
    fn idle(&mut self) {
        if !self.rings.gate.wants(Attention::Stop) {
            self.reap();
            self.refill();
        }
    }

    #[inline(always)]
    fn refill(&mut self) {
        // Buffers posted to an ended queue would never be taken back.
        if self.rings.rx.wants_buffers() && !self.rings.gate.wants(Attention::Stop) {
            self.rings.rx.refill(&self.rings.gate, &mut self.cache, &self.shared.counters);
        }
    }

    /// Collects Tx completions. Returns `false` if one was invalid.
    #[inline(always)]
    fn reap(&mut self) -> bool {
        let outcome = self.rings.tx.reap(&mut self.cache);
        self.check(outcome).is_some()
    }

    #[inline(always)]
    fn check<T>(&self, outcome: Result<T, ResetCause>) -> Option<T> {
        outcome.inspect_err(|&cause| self.report(cause)).ok()
    }

    #[cold]
    fn report(&self, cause: ResetCause) {
        if !self.rings.gate.wants(Attention::Stop) {
            let _ = self.rings.fault.set(cause);
            self.rings.gate.raise(Attention::Stop);
            self.shared.wake_watchdog();
        }
    }

    #[cold]
    fn alloc_rest(&mut self, batch: &mut Batch, count: usize) -> usize {
        let wanted = count.min(batch.room());
        let got = self.cache.alloc_batch(batch, wanted);
        if got < wanted && self.on_empty_pool() {
            return got + self.cache.alloc_batch(batch, wanted - got);
        }
        got
    }

    /// Collects Tx completions to free buffers. Returns whether any buffer is available.
    #[cold]
    fn on_empty_pool(&mut self) -> bool {
        let _ = self.poll_sent();
        let found = !self.cache.is_empty() || self.cache.pool().available() > 0;
        self.shared.counters.alloc_fail.add((!found).into());
        found
    }

    /// Handles the controller's requests. Returns whether the rings are running.
    #[cold]
    fn handle_requests(&mut self) -> Result<bool, Error> {
        if !self.rings.gate.is_clear() {
            self.serve_requests();
        }
        match self.shared.closed.get() {
            Some(closed) => Err(closed.error.clone()),
            None => Ok(!self.rings.gate.wants(Attention::Stop)),
        }
    }

    #[cold]
    fn serve_requests(&mut self) {
        if self.rings.gate.wants(Attention::Stop)
            && let Some(new_rings) = self.shared.new_rings.pop()
        {
            self.switch_rings(new_rings);
        }
        self.collect_tx_stamps();
        if self.rings.gate.wants(Attention::Retune) {
            self.rings.gate.clear(Attention::Retune);
            self.cache.set_limit(self.shared.cache_limit());
        }
        if self.rings.gate.wants(Attention::Audit) {
            self.rings.gate.clear(Attention::Audit);
            self.audit_rx();
            if self.reap() {
                let outcome = self.rings.tx.audit(self.shared.tx_timeout(), &self.shared.counters);
                self.check(outcome);
            }
        }
    }

    fn collect_tx_stamps(&mut self) {
        if let Some(stamps) = &mut self.rings.tx_stamps {
            stamps.collect(self.shared.counters.tx_cnt.get(), self.rings.tx.newest_ids());
            self.reap();
        }
    }

    fn audit_rx(&mut self) {
        let counters = &self.shared.counters;
        let total = counters.rx_cnt.get().wrapping_add(counters.rx_length_errors.get());
        let frames = total.wrapping_sub(mem::replace(&mut self.rx_at_audit, total));
        self.shared.set_rx_idle(self.rings.rx.is_idle(frames));
    }

    fn switch_rings(&mut self, mut new_rings: Box<NewRings>) {
        self.collect_tx_stamps();
        if let (Some(new), Some(old)) = (&mut new_rings.rings.tx_stamps, &mut self.rings.tx_stamps)
        {
            new.inherit(old);
        }
        mem::swap(&mut self.rings, &mut new_rings.rings);
        if !self.cache.pool().is(new_rings.cache.pool()) {
            mem::swap(&mut self.cache, &mut new_rings.cache);
        }
        self.cache.set_limit(self.shared.cache_limit());
        new_rings.rings.tx.reclaim(&mut self.cache, &self.shared.counters);
        // Older frames come first, so rings that are still draining keep their place.
        if new_rings.rings.rx.is_ready() && self.draining.is_none() {
            self.draining = Some(new_rings);
        } else {
            self.discard(new_rings);
        }
        if self.draining.is_some() {
            // The new ring is filled by `recv`, so a program that only sends keeps its buffers.
            self.rings.gate.raise(Attention::Drain);
        } else {
            self.refill();
        }
    }

    fn finish_draining(&mut self) {
        if let Some(old) = self.draining.take_if(|old| !old.rings.rx.is_ready()) {
            self.discard(old);
            self.rings.gate.clear(Attention::Drain);
        }
    }

    fn discard(&mut self, mut old: Box<NewRings>) {
        old.rings.rx.reclaim(&mut self.cache);
        let _ = self.shared.old_rings.push(old);
    }

    /// Returns every buffer to the pool, except those that the device may still use because it
    /// never confirmed a reset.
    fn release(&mut self) {
        if let Some(old) = self.draining.take() {
            self.discard(old);
        }
        if self.shared.closed.get().is_some_and(|closed| closed.confirmed) {
            self.rings.tx.reclaim(&mut self.cache, &self.shared.counters);
            self.rings.rx.reclaim(&mut self.cache);
        }
        self.shared.set_cache_limit(0);
        self.cache.set_limit(0);
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.event()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.handle_requests(); // Rings in the mailbox prove that the present ones are dead.
        self.release();
    }
}
