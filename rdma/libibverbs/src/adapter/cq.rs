//! Making and destroying completion queues. Each has a part in every shard that has a queue pair of it.

use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;

use enara_rdma_abi::IBV_EVENT_CQ_ERR;
use rustix::io::Errno;

use super::channel::Source;
use super::shard::{self, Shard};
use super::table::members;
use super::{Adapter, Cq, Handle, Token};
use crate::device::MAX_COMPLETIONS;
use crate::{Result, require};

impl Cq {
    /// The shard of its first queue pair.
    pub(super) fn home(&self) -> Option<usize> {
        members(self.shards.load(SeqCst)).next()
    }

    fn add_part(&self, shard: &mut Shard) {
        let limit = (MAX_COMPLETIONS as usize, self.source.waker(IBV_EVENT_CQ_ERR));
        let queue = shard.engine.create_cq(Some(limit));
        let notifier = self.channel.as_ref().map(|channel| channel.waker(0));
        shard.cqs.insert_as(self.source.owner, shard::Cq { queue, notifier, armed: None });
    }
}

impl Adapter {
    /// Returns it and its set of shards. The queue outgrows `size` where a card's would overrun.
    pub fn create_cq(
        &mut self,
        token: Token,
        context: Handle,
        size: u32,
        channel: Option<Handle>,
    ) -> Result<(Handle, Arc<AtomicU16>)> {
        require((1..=MAX_COMPLETIONS).contains(&size), Errno::INVAL)?;
        let source = self.source(context, context, token)?;
        let channel = channel.map(|it| self.source(context, it, token)).transpose()?;
        let shards = Arc::<AtomicU16>::default();
        let handle = self.cqs.insert(|owner| {
            let channel = channel.map(|channel| Source { owner, ..channel });
            let cq = Cq { source: Source { owner, ..source }, channel, shards: shards.clone() };
            cq.add_part(self.shards.first());
            Ok(cq)
        })?;
        Ok((handle, shards))
    }

    /// Readies a CQ for a queue pair of the shard with this index.
    pub(super) fn extend_cq(&mut self, handle: Handle, index: usize) -> Result<()> {
        let cq = self.cqs.get(handle)?;
        let (home, shard) = (cq.home().unwrap_or(0), self.shards.get(index));
        if shard.cqs.get(handle).is_err() {
            cq.add_part(shard);
        }
        // A thread that arms the CQ from here on sees the new part. One that has armed it is seen below.
        if cq.shards.fetch_or(1 << index, SeqCst) & 1 << index == 0
            && let Some(wanted) = self.shards.get(home).cqs.get(handle)?.armed
        {
            self.shards.get(index).arm_cq(handle, wanted)?;
        }
        Ok(())
    }

    pub fn resize_cq(&mut self, handle: Handle, size: u32) -> Result<()> {
        let mut len = 0;
        for index in members(self.cqs.get(handle)?.shards.load(SeqCst)) {
            let shard = self.shards.get(index);
            len +=
                shard.engine.cq_len(shard.cqs.get(handle)?.queue).map_err(|_| Errno::OVERFLOW)?;
        }
        require((len.max(1)..=MAX_COMPLETIONS as usize).contains(&(size as usize)), Errno::INVAL)
    }

    pub fn destroy_cq(&mut self, handle: Handle) -> Result<()> {
        for index in members(self.cqs.get(handle)?.shards.load(SeqCst)) {
            let shard = self.shards.get(index);
            require(!shard.engine.is_in_use(shard.cqs.get(handle)?.queue), Errno::BUSY)?;
        }
        self.check_acknowledged(handle).map(|()| self.remove_cq(handle))
    }

    pub(super) fn remove_cq(&mut self, handle: Handle) {
        let Ok(Cq { source, channel, shards }) = self.cqs.remove(handle) else { return };
        for index in members(shards.load(SeqCst) | 1) {
            let shard = self.shards.get(index);
            if let Ok(part) = shard.cqs.remove(handle) {
                shard.engine.destroy_cq(part.queue);
            }
        }
        for source in channel.into_iter().chain([source]) {
            source.channel.withdraw(handle);
        }
    }
}
