//! Queue pairs and shared receive queues.

use std::ffi::c_int;

use enara_rdma_abi::*;
use enara_rdma_engine::{Engine, Failure, Qp, QpInit, QpOptions, QpState, Service};
use rustix::io::Errno;

use super::channel::Source;
use super::{Adapter, Handle, QueuePair, Srq, Token};
use crate::convert::qp_event;
use crate::device::{MAX_DEPTH, MAX_PIECES};
use crate::qp_attr::{self, MANAGED};
use crate::{Result, errno, explain, require};

impl Adapter {
    /// Returns the queue pair, its number and its actual limits.
    pub fn create_qp(
        &mut self,
        token: Token,
        [domain, send_cq, recv_cq]: [Handle; 3],
        srq: Option<Handle>,
        wanted: &ibv_qp_init_attr,
    ) -> Result<(Handle, u32, ibv_qp_cap)> {
        let service = qp_attr::service(wanted.qp_type, &self.device)?;
        let cap = qp_attr::grant(wanted.cap, srq.is_some())?;
        let (context, domain) = *self.domains.get(domain)?;
        let cqs = Some((self.cqs.get(send_cq)?.queue, self.cqs.get(recv_cq)?.queue));
        let options = QpOptions::new().service(service).domain(domain);
        let options = options.send_depth(cap.max_send_wr.max(1) as usize);
        let options = match srq {
            Some(srq) => options.receive_queue(self.srqs.get(srq)?.queue),
            None => options.receive_depth(cap.max_recv_wr.max(1) as usize),
        };
        let source = self.source(context, context, token)?;
        let handle = self.qps.insert(|owner| {
            let init = QpInit { cqs, user_data: owner, persistent: true, verbs_datagrams: true };
            Ok(QueuePair {
                source: Source { owner, ..source },
                qp: self.engine.create_qp(&options, init).map_err(errno)?,
                service,
                signals_all: wanted.sq_sig_all != 0,
                has_srq: srq.is_some(),
                attributes: ibv_qp_attr { cap, ..Default::default() },
                id: 0,
            })
        })?;
        Ok((handle, Engine::qp_number(self.qps.get(handle)?.qp), cap))
    }

    /// Its attributes, and whether it signals every request.
    pub fn query_qp(&mut self, handle: Handle) -> Result<(ibv_qp_attr, bool)> {
        let &mut QueuePair { attributes, signals_all, .. } = self.qps.get(handle)?;
        Ok((ibv_qp_attr { cur_qp_state: attributes.qp_state, ..attributes }, signals_all))
    }

    /// Returns the new state. On an error the state has not changed.
    pub fn modify_qp(&mut self, handle: Handle, given: &ibv_qp_attr, mask: c_int) -> Result<u32> {
        let &mut QueuePair { qp, service, attributes: old, .. } = self.qps.get(handle)?;
        let new = qp_attr::modify(old, service, given, mask)?;
        if new.qp_state == IBV_QPS_ERR {
            self.stop_qp(qp, Engine::close);
            return Ok(IBV_QPS_ERR);
        } else if new.qp_state == IBV_QPS_RESET {
            self.stop_qp(qp, Engine::reset_qp);
            self.qps.get(handle)?.attributes = ibv_qp_attr { cap: old.cap, ..Default::default() };
            return Ok(IBV_QPS_RESET);
        }
        let source = self.device.address(new.ah_attr.grh.sgid_index.into());
        let (options, attributes) = qp_attr::for_engine(&new, source);
        self.engine.modify_qp(qp, options, attributes);
        match (old.qp_state, new.qp_state) {
            _ if new.dest_qp_num == MANAGED => {}
            (IBV_QPS_INIT, IBV_QPS_RTR) if service == Service::Datagram => {
                self.engine.activate(qp).map_err(explain)?
            }
            (IBV_QPS_INIT, IBV_QPS_RTR) => {
                self.engine.establish(qp, qp_attr::peer(&self.device, &new)?).map_err(explain)?;
            }
            (IBV_QPS_RTR, IBV_QPS_RTS) => self.engine.start_sending(qp, new.max_rd_atomic),
            _ => {}
        }
        self.qps.get(handle)?.attributes = new;
        Ok(new.qp_state)
    }

    pub fn destroy_qp(&mut self, handle: Handle) -> Result<()> {
        self.qps.get(handle)?;
        self.check_acknowledged(handle).map(|()| self.remove_qp(handle))
    }

    pub(super) fn remove_qp(&mut self, handle: Handle) {
        let Ok(&mut QueuePair { qp, id, .. }) = self.qps.get(handle) else { return };
        self.report_disconnection(id);
        // The reset comes first, so that its identifier hears of the disconnection.
        self.stop_qp(qp, Engine::reset_qp);
        self.engine.destroy_qp(qp);
        let _ = self.qps.remove(handle).map(|pair| pair.source.channel.withdraw(handle));
    }

    /// What the program has posted leaves first, as it would have left a card.
    pub(super) fn stop_qp(&mut self, qp: Qp, stop: fn(&mut Engine, Qp)) {
        self.flush();
        stop(&mut self.engine, qp);
        self.flush();
    }

    /// Raises the asynchronous events of a queue pair that has entered the error state.
    pub(super) fn on_qp_closed(&mut self, handle: Handle, reason: Option<Failure>) {
        if let Ok(QueuePair { source, qp, has_srq, attributes, .. }) = self.qps.get(handle)
            && let Some(status) = self.engine.qp_status(*qp)
            && status.state == QpState::Error
            && attributes.qp_state != IBV_QPS_ERR
        {
            let was_sending =
                std::mem::replace(&mut attributes.qp_state, IBV_QPS_ERR) == IBV_QPS_RTS;
            let cause = qp_event(reason, status, was_sending && self.device.settings.is_iwarp);
            for kind in cause.into_iter().chain(has_srq.then_some(IBV_EVENT_QP_LAST_WQE_REACHED)) {
                source.raise(kind);
            }
        }
    }

    pub fn create_srq(&mut self, token: Token, pd: Handle, wanted: ibv_srq_attr) -> Result<Handle> {
        let (context, domain) = *self.domains.get(pd)?;
        let fits = (1..=MAX_DEPTH).contains(&wanted.max_wr) && wanted.max_sge <= MAX_PIECES;
        require(fits, Errno::INVAL)?;
        let attributes = ibv_srq_attr { max_sge: wanted.max_sge.max(1), ..wanted };
        let source = self.source(context, context, token)?;
        let queue = self.engine.create_srq(domain, wanted.max_wr as usize).map_err(errno)?;
        self.srqs.insert(|owner| Ok(Srq { source: Source { owner, ..source }, queue, attributes }))
    }

    pub fn query_srq(&mut self, handle: Handle) -> Result<ibv_srq_attr> {
        let srq = self.srqs.get(handle)?;
        Ok(ibv_srq_attr { srq_limit: self.engine.srq_limit(srq.queue) as u32, ..srq.attributes })
    }

    pub fn modify_srq(&mut self, handle: Handle, limit: u32, mask: c_int) -> Result<()> {
        let srq = self.srqs.get(handle)?;
        require(mask & !IBV_SRQ_LIMIT == 0, Errno::OPNOTSUPP)?;
        if mask != 0 {
            require(limit <= srq.attributes.max_wr, Errno::INVAL)?;
            let waker = srq.source.waker(IBV_EVENT_SRQ_LIMIT_REACHED);
            self.engine.arm_srq(srq.queue, limit as usize, waker);
        }
        Ok(())
    }

    pub fn destroy_srq(&mut self, handle: Handle) -> Result<()> {
        require(!self.engine.is_in_use(self.srqs.get(handle)?.queue), Errno::BUSY)?;
        self.check_acknowledged(handle)?;
        let srq = self.srqs.remove(handle)?;
        self.engine.destroy_srq(srq.queue);
        srq.source.channel.withdraw(handle);
        Ok(())
    }
}
