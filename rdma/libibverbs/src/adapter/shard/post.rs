//! Posting work requests, and the doorbell.

use enara_rdma_abi::{IBV_QPS_ERR, IBV_QPS_RESET, IBV_QPS_RTS, ibv_sge};
use enara_rdma_engine::{Qp, Refusal, SendWr};
use rustix::io::Errno;

use super::{Handle, Shard};
use crate::convert::WorkRequest;
use crate::{Result, require};

/// This many doorbells in a row each send at once. After a longer run, only the first does.
const PROMPT_DOORBELLS: u32 = 4;

impl Shard {
    /// Checks that `request` suits the queue pair, and translates it.
    #[inline]
    pub fn validate<'a>(
        &mut self,
        handle: Handle,
        request: &'a WorkRequest<'_>,
    ) -> Result<(Qp, SendWr<'a>)> {
        let pair = self.qps.get(handle)?;
        let wr = request.translate(pair.service, &pair.attributes, pair.signals_all)?;
        require(matches!(pair.attributes.qp_state, IBV_QPS_RTS | IBV_QPS_ERR), Errno::INVAL)?;
        require(pair.attributes.cap.max_send_wr > 0, Errno::NOMEM).map(|()| (pair.qp, wr))
    }

    /// Queues a request. Call [`Shard::ring_doorbell`] after the last.
    #[inline]
    pub fn post_send(&mut self, handle: Handle, request: &WorkRequest<'_>) -> Result<()> {
        let (qp, wr) = self.validate(handle, request)?;
        let outcome = match request.local() {
            Some(local) => self.engine.post_local(qp, wr.id, local, wr.work.signalled),
            None => self.engine.post_send(qp, &wr),
        };
        outcome.map_err(refusal)
    }

    /// Once a program that keeps polling has rung a few times in a row, the rest of its requests
    /// wait for the next poll, so that they leave as a burst.
    #[inline]
    pub fn ring_doorbell(&mut self) {
        self.doorbells = self.doorbells.saturating_add(1);
        if !self.holds_posts() || !self.progress.is_program_polling() {
            self.flush();
        }
    }

    #[inline]
    pub(super) fn holds_posts(&self) -> bool {
        self.doorbells > if self.is_streaming { 1 } else { PROMPT_DOORBELLS }
    }

    #[inline]
    pub(super) fn reset_doorbells(&mut self) {
        if let run @ 1.. = std::mem::take(&mut self.doorbells) {
            self.is_streaming = run > PROMPT_DOORBELLS;
        }
    }

    #[inline]
    pub fn post_recv(&mut self, handle: Handle, wr_id: u64, sges: &[ibv_sge]) -> Result<()> {
        let pair = self.qps.get(handle)?;
        let is_open = pair.attributes.qp_state != IBV_QPS_RESET && !pair.has_srq;
        require(is_open && sges.len() <= pair.attributes.cap.max_recv_sge as usize, Errno::INVAL)?;
        require(pair.attributes.cap.max_recv_wr > 0, Errno::NOMEM)?;
        self.engine.post_recv(pair.qp, wr_id, sges).map_err(refusal)
    }

    #[inline]
    pub fn post_srq_recv(&mut self, handle: Handle, wr_id: u64, sges: &[ibv_sge]) -> Result<()> {
        let srq = self.srqs.get(handle)?;
        require(sges.len() <= srq.attributes.max_sge as usize, Errno::INVAL)?;
        self.engine.post_srq_recv(srq.queue, wr_id, sges).map_err(refusal)
    }
}

fn refusal(refusal: Refusal) -> Errno {
    if matches!(refusal, Refusal::Full | Refusal::Unregistered) {
        Errno::NOMEM
    } else {
        Errno::INVAL
    }
}
