//! Polling and arming a shard's part of a completion queue.

use std::mem::MaybeUninit;

use enara_rdma_abi::ibv_wc;
use enara_rdma_engine::{Event, Notify};
use rustix::io::Errno;

use super::{Handle, Shard};
use crate::Result;
use crate::convert::work_completion;

impl Shard {
    /// Fills the start of `into`, and returns how far. It first does a burst if nothing is waiting
    /// or posts are held back. Otherwise the device is left to the progress thread.
    #[inline]
    pub fn poll(&mut self, cq: Handle, into: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        let cq = self.cqs.get(cq)?.queue;
        let drives =
            self.engine.cq_len(cq).map_err(|_| Errno::OVERFLOW)? == 0 || self.holds_posts();
        if drives {
            self.drive();
        }
        let mut count = 0;
        while let Some(slot) = into.get_mut(count)
            && let Some(Event::Completed(done)) = self.engine.next_event(cq)
        {
            slot.write(work_completion(&done));
            count += 1;
        }
        if drives {
            self.progress.on_poll(count == 0);
        }
        Ok(count)
    }

    pub fn arm_cq(&mut self, cq: Handle, wanted: Notify) -> Result<()> {
        let cq = self.cqs.get(cq)?;
        if let Some(waker) = &cq.notifier {
            self.engine.notify(cq.queue, wanted, waker).map_err(|_| Errno::OVERFLOW)?;
        }
        self.progress.on_arm();
        Ok(())
    }
}
