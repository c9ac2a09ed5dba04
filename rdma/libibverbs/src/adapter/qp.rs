//! Queue pairs and shared receive queues.

use std::collections::hash_map::Entry;
use std::ffi::c_int;

use enara_rdma_abi::*;
use enara_rdma_engine::{Engine, Failure, Qp, QpInit, QpOptions, QpState, Service};
use rustix::io::Errno;

use super::channel::Source;
use super::shard::{QueuePair, Shard, Srq};
use super::{Adapter, Handle, Shards, Token, shard_of};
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
        let source = self.source(context, context, token)?;
        let homes = [self.cqs.get(recv_cq)?.home(), self.cqs.get(send_cq)?.home()];
        let options = QpOptions::new().service(service).domain(domain);
        let options = options.send_depth(cap.max_send_wr.max(1) as usize);
        let options = match srq {
            Some(srq) => options.receive_queue(self.shards.of(srq).srqs.get(srq)?.queue),
            None => options.receive_depth(cap.max_recv_wr.max(1) as usize),
        };
        let home = srq.map(shard_of).or(homes[0]).or(homes[1]);
        let index = home.unwrap_or_else(|| self.choose_shard());
        self.extend_cq(send_cq, index)?;
        self.extend_cq(recv_cq, index)?;
        let Shard { engine, cqs, qps, .. } = self.shards.get(index);
        let cqs = Some((cqs.get(send_cq)?.queue, cqs.get(recv_cq)?.queue));
        let handle = qps.insert_in(index, |owner| {
            let init = QpInit { cqs, user_data: owner, persistent: true, verbs_datagrams: true };
            // On TCP, another shard may have drawn the same number.
            let qp = loop {
                let qp = engine.create_qp(&options, init).map_err(errno)?;
                if let Entry::Vacant(entry) = self.qp_numbers.entry(Engine::qp_number(qp)) {
                    entry.insert(owner);
                    break qp;
                }
                engine.destroy_qp(qp);
            };
            Ok(QueuePair {
                source: Source { owner, ..source },
                qp,
                service,
                signals_all: wanted.sq_sig_all != 0,
                has_srq: srq.is_some(),
                attributes: ibv_qp_attr { cap, ..Default::default() },
                id: 0,
            })
        })?;
        let number = Engine::qp_number(qps.get(handle)?.qp);
        self.shards.loads[index] += 1;
        Ok((handle, number, cap))
    }

    /// The queues share a shard if no other can be opened.
    fn choose_shard(&mut self) -> usize {
        let (least, wants_another) = self.shards.least_loaded();
        let opened = wants_another.then(|| self.open_shard());
        self.shards.can_grow &= !matches!(opened, Some(Err(_)));
        let index = opened.and_then(Result::ok).unwrap_or(least);
        Shards::remember_choice(index);
        index
    }

    pub(super) fn qp(&mut self, handle: Handle) -> Result<&mut QueuePair> {
        self.shards.of(handle).qps.get(handle)
    }

    /// Its attributes, and whether it signals every request.
    pub fn query_qp(&mut self, handle: Handle) -> Result<(ibv_qp_attr, bool)> {
        self.serve(shard_of(handle));
        let &mut QueuePair { attributes, signals_all, .. } = self.qp(handle)?;
        Ok((ibv_qp_attr { cur_qp_state: attributes.qp_state, ..attributes }, signals_all))
    }

    /// Returns the new state. On an error the state has not changed.
    pub fn modify_qp(&mut self, handle: Handle, given: &ibv_qp_attr, mask: c_int) -> Result<u32> {
        let &mut QueuePair { qp, service, attributes: old, .. } = self.qp(handle)?;
        let new = qp_attr::modify(old, service, given, mask)?;
        if new.qp_state == IBV_QPS_ERR {
            self.stop_qp((qp, handle), Engine::close);
            return Ok(IBV_QPS_ERR);
        } else if new.qp_state == IBV_QPS_RESET {
            self.stop_qp((qp, handle), Engine::reset_qp);
            self.qp(handle)?.attributes = ibv_qp_attr { cap: old.cap, ..Default::default() };
            return Ok(IBV_QPS_RESET);
        }
        let source = self.device.address(new.ah_attr.grh.sgid_index.into());
        let (options, attributes) = qp_attr::for_engine(&new, source);
        let engine = &mut self.shards.of(handle).engine;
        engine.modify_qp(qp, options, attributes);
        match (old.qp_state, new.qp_state) {
            _ if new.dest_qp_num == MANAGED => {}
            (IBV_QPS_INIT, IBV_QPS_RTR) if service == Service::Datagram => {
                engine.activate(qp).map_err(explain)?
            }
            (IBV_QPS_INIT, IBV_QPS_RTR) => {
                engine.establish(qp, qp_attr::peer(&self.device, &new)?).map_err(explain)?;
            }
            (IBV_QPS_RTR, IBV_QPS_RTS) => engine.start_sending(qp, new.max_rd_atomic),
            _ => {}
        }
        self.qp(handle)?.attributes = new;
        Ok(new.qp_state)
    }

    pub fn destroy_qp(&mut self, handle: Handle) -> Result<()> {
        self.qp(handle)?;
        self.check_acknowledged(handle).map(|()| self.remove_qp(handle))
    }

    pub(super) fn remove_qp(&mut self, handle: Handle) {
        let Ok(&mut QueuePair { qp, id, .. }) = self.qp(handle) else { return };
        self.report_disconnection(id);
        // The reset comes first, so that its identifier hears of the disconnection.
        self.stop_qp((qp, handle), Engine::reset_qp);
        let shard = self.shards.of(handle);
        shard.engine.destroy_qp(qp);
        let _ = shard.qps.remove(handle).map(|pair| pair.source.channel.withdraw(handle));
        self.qp_numbers.remove(&Engine::qp_number(qp));
        self.shards.loads[shard_of(handle)] -= 1;
    }

    /// What the program has posted leaves first, as it would have left a card.
    pub(super) fn stop_qp(&mut self, (qp, handle): (Qp, Handle), stop: fn(&mut Engine, Qp)) {
        self.shards.of(handle).flush();
        self.dispatch_events();
        stop(&mut self.shards.of(handle).engine, qp);
        self.flush();
    }

    /// Raises the asynchronous events of a queue pair that has entered the error state.
    pub(super) fn on_qp_closed(&mut self, handle: Handle, reason: Option<Failure>) {
        let shard = self.shards.of(handle);
        if let Ok(QueuePair { source, qp, has_srq, attributes, .. }) = shard.qps.get(handle)
            && let Some(status) = shard.engine.qp_status(*qp)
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
        let index = self.choose_shard();
        let shard = self.shards.get(index);
        let queue = shard.engine.create_srq(domain, wanted.max_wr as usize).map_err(errno)?;
        let make = |owner| Ok(Srq { source: Source { owner, ..source }, queue, attributes });
        shard.srqs.insert_in(index, make).inspect(|_| self.shards.loads[index] += 1)
    }

    pub fn query_srq(&mut self, handle: Handle) -> Result<ibv_srq_attr> {
        let shard = self.shards.of(handle);
        let srq = shard.srqs.get(handle)?;
        Ok(ibv_srq_attr { srq_limit: shard.engine.srq_limit(srq.queue) as u32, ..srq.attributes })
    }

    /// On an error nothing has changed.
    pub fn modify_srq(&mut self, handle: Handle, given: ibv_srq_attr, mask: c_int) -> Result<()> {
        let Shard { engine, srqs, .. } = self.shards.of(handle);
        let srq = srqs.get(handle)?;
        require(mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == 0, Errno::OPNOTSUPP)?;
        let depth = if mask & IBV_SRQ_MAX_WR == 0 { srq.attributes.max_wr } else { given.max_wr };
        let limit = (mask & IBV_SRQ_LIMIT != 0).then_some(given.srq_limit);
        require((1..=MAX_DEPTH).contains(&depth) && limit <= Some(depth), Errno::INVAL)?;
        require(engine.resize_srq(srq.queue, depth as usize), Errno::INVAL)?;
        srq.attributes.max_wr = depth;
        if let Some(limit) = limit {
            let waker = srq.source.waker(IBV_EVENT_SRQ_LIMIT_REACHED);
            engine.arm_srq(srq.queue, limit as usize, waker);
        }
        Ok(())
    }

    pub fn destroy_srq(&mut self, handle: Handle) -> Result<()> {
        let shard = self.shards.of(handle);
        require(!shard.engine.is_in_use(shard.srqs.get(handle)?.queue), Errno::BUSY)?;
        self.check_acknowledged(handle).map(|()| self.remove_srq(handle))
    }

    pub(super) fn remove_srq(&mut self, handle: Handle) {
        let shard = self.shards.of(handle);
        let Ok(srq) = shard.srqs.remove(handle) else { return };
        shard.engine.destroy_srq(srq.queue);
        srq.source.channel.withdraw(handle);
        self.shards.loads[shard_of(handle)] -= 1;
    }
}
