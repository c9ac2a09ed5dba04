//! Making and destroying completion queues. Each has a part in every shard that has a queue pair of it.

use std::sync::Arc;

use enara_rdma_abi::IBV_EVENT_CQ_ERR;
use rustix::io::Errno;

use super::channel::Source;
use super::shard::{self, Shard};
use super::table::members;
use super::{Adapter, Cq, Handle, Parts, Token};
use crate::device::MAX_COMPLETIONS;
use crate::{Result, require};

impl Cq {
    /// The first shard that has had a queue pair of it.
    pub(super) fn home(&self) -> Option<usize> {
        members(self.parts.shards()).next()
    }

    fn add_part(&self, shard: &mut Shard) {
        let limit = (MAX_COMPLETIONS as usize, self.source.waker(IBV_EVENT_CQ_ERR));
        let queue = shard.engine.create_cq(Some(limit));
        let parts = self.parts.clone();
        let notifier = self.channel.as_ref().map(|it| it.waker_if(0, move || parts.disarm()));
        shard.cqs.insert_as(self.source.owner, shard::Cq { queue, notifier });
    }
}

impl Adapter {
    /// The queue outgrows `size` where a card's would overrun.
    pub fn create_cq(
        &mut self,
        token: Token,
        context: Handle,
        size: u32,
        channel: Option<Handle>,
    ) -> Result<(Handle, Arc<Parts>)> {
        require((1..=MAX_COMPLETIONS).contains(&size), Errno::INVAL)?;
        let source = self.source(context, context, token)?;
        let channel = channel.map(|it| self.source(context, it, token)).transpose()?;
        let parts = Arc::<Parts>::default();
        let handle = self.cqs.insert(|owner| {
            let channel = channel.map(|channel| Source { owner, ..channel });
            let cq = Cq { source: Source { owner, ..source }, channel, parts: parts.clone() };
            cq.add_part(self.shards.first());
            Ok(cq)
        })?;
        Ok((handle, parts))
    }

    /// Readies a CQ for a queue pair of the shard with this index.
    pub(super) fn extend_cq(&mut self, handle: Handle, index: usize) -> Result<()> {
        let cq = self.cqs.get(handle)?;
        let shard = self.shards.get(index);
        if shard.cqs.get(handle).is_err() {
            cq.add_part(shard);
        }
        cq.parts.add(index).map_or(Ok(()), |wanted| shard.arm_cq(handle, wanted))
    }

    pub fn resize_cq(&mut self, handle: Handle, size: u32) -> Result<()> {
        let mut len = 0;
        for index in members(self.cqs.get(handle)?.parts.shards()) {
            let shard = self.shards.get(index);
            len +=
                shard.engine.cq_len(shard.cqs.get(handle)?.queue).map_err(|_| Errno::OVERFLOW)?;
        }
        require((len.max(1)..=MAX_COMPLETIONS as usize).contains(&(size as usize)), Errno::INVAL)
    }

    pub fn destroy_cq(&mut self, handle: Handle) -> Result<()> {
        for index in members(self.cqs.get(handle)?.parts.shards()) {
            let shard = self.shards.get(index);
            require(!shard.engine.is_in_use(shard.cqs.get(handle)?.queue), Errno::BUSY)?;
        }
        self.check_acknowledged(handle).map(|()| self.remove_cq(handle))
    }

    pub(super) fn remove_cq(&mut self, handle: Handle) {
        let Ok(Cq { source, channel, parts }) = self.cqs.remove(handle) else { return };
        for index in members(parts.shards() | 1) {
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
