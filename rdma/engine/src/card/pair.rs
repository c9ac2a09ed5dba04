//! One queue pair: its state, and what it admits.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use enara_rdma_abi::*;
use enara_rdma_proto::transport::{Operation, Work};
use enara_rdma_proto::wire::{Extra, PathMtu, RnrDelay};

use super::completions::Reservation;
use super::device::Card;
use super::gids::{Gid, mark};
use super::receives::Receives;
use super::sends::{Destination, Sends};
use super::sys::{Ah, Fault, Link, Pd, QpParams, QueuePair};
use crate::objects::ConnectRequest;
use crate::request::measure;
use crate::{
    Capabilities, Capability, Error, Failure, Qp, QpAddress, QpOptions, Refusal, Request, Service,
    WireProtocol,
};

/// The most address handles that a datagram queue pair keeps.
const HANDLES: usize = 4096;

pub(super) enum State {
    /// Made by hand, and not yet established.
    Created,
    /// Finding the peer, and then waiting for its answer.
    Connecting(Box<ConnectRequest>),
    /// The client is answered at the next poll, when the program has posted its receives.
    Answering(QpParams),
    /// Waiting for the client's RTU.
    Answered,
    Open,
    /// It has ended, but the device may still hold a receive of its shared queue for it.
    Draining,
}

pub(super) struct Pair {
    /// Its number is our token for it, since the device's numbers are reused.
    pub qp: Qp,
    pub state: State,
    /// It is before the queues, so that it is destroyed before their memory goes.
    pub device: QueuePair,
    pub link: Option<Link>,
    pub sends: Sends,
    pub receives: Receives,
    pub pd: Arc<Pd>,
    pub options: QpOptions,
    pub reservations: Vec<Reservation>,
    /// Its first PSN, path MTU and queue key, and the rest once they are known.
    pub address: QpAddress,
    /// The GID that the program has been given for it.
    pub told: Option<Gid>,
    /// Ours and the peer's.
    pub ends: Option<(SocketAddr, SocketAddr)>,
    /// When to give up connecting, draining, or waiting for the port to come back.
    pub deadline: Option<Duration>,
    /// The first failure that the device reported, or a flush until it says more.
    pub failure: Option<Failure>,
    /// Whether the device has said that it holds no more receives of the shared queue for it.
    pub is_drained: bool,
    /// Whether it is in the ready list.
    pub is_scheduled: bool,
    /// By addresses that untrusted peers may choose, so with a keyed hash.
    pub handles: HashMap<IpAddr, Arc<Ah>>,
}

impl Pair {
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Whether the program may use it by this name.
    #[inline]
    pub fn is_live(&self, qp: Qp) -> bool {
        self.qp == qp && !matches!(self.state, State::Draining)
    }

    #[inline]
    pub fn schedule(&mut self, ready: &mut Vec<u32>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            ready.push(self.qp.number);
        }
    }

    pub fn fail(&mut self, failure: Failure) {
        if matches!(self.failure, None | Some(Failure::Flushed)) {
            self.failure = Some(failure);
        }
    }

    /// The work that `request` is for the device, if this queue pair can take it now.
    #[inline]
    pub fn admit(&self, request: &Request, offered: &Capabilities) -> Result<Work, Refusal> {
        let (service, mut work) = (self.options.requester.service, request.work);
        let most = match service {
            Service::Datagram => offered.path_mtu,
            _ => offered.max_message,
        };
        let (len, addressed) = (request.payload.checked_len(), request.to.is_some());
        work.len = measure(&work, len, request.limit, addressed, service, most)?;
        let needs =
            |capability| offered.has(capability).then_some(()).ok_or(Refusal::Lacks(capability));
        match (work.operation, work.extra.0) {
            (Operation::CompareSwap { .. } | Operation::FetchAdd { .. }, _) => {
                needs(Capability::Atomics)?
            }
            (_, Extra::Immediate) => needs(Capability::Immediate)?,
            (_, Extra::Invalidate) => needs(Capability::Invalidate)?,
            _ => {}
        }
        // Only reads make a fence mean anything, and EFA refuses both flags.
        work.fenced &= service == Service::Reliable;
        work.solicited &= offered.has(Capability::Reliable);
        if self.sends.has_room() { Ok(work) } else { Err(Refusal::Full) }
    }

    /// Sets `error` if there is no route to `to`.
    #[inline]
    pub fn destination(
        &mut self,
        card: &Card,
        to: QpAddress,
        error: &mut Option<Error>,
    ) -> Destination {
        let ip = to.ip.to_canonical();
        let known = self.handles.get(&ip).cloned();
        (known.or_else(|| self.add_handle(card, ip).map_err(|cause| *error = Some(cause)).ok()), to)
    }

    #[cold]
    fn add_handle(&mut self, card: &Card, ip: IpAddr) -> Result<Arc<Ah>, Error> {
        if self.handles.len() >= HANDLES.min(super::limits::count(card.device.max_ah) / 2) {
            self.handles.clear();
        }
        let mut path = card.gid_towards(ip)?.path_to(ip, card.port);
        mark(&mut path, self.options.marks);
        let handle = Ah::new(&self.pd, path)?;
        self.handles.insert(ip, handle.clone());
        Ok(handle)
    }

    /// Readies it for receives, and a datagram queue pair for everything.
    pub fn start(&mut self, card: &Card, access: u32) -> Result<(), Fault> {
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: card.port,
            qkey: self.address.queue_key,
            sq_psn: self.address.first_psn,
            qp_access_flags: access,
            ..Default::default()
        };
        let on_port = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        match (self.options.requester.service, card.protocol) {
            (_, WireProtocol::Iwarp) => {
                self.device.modify(attr, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS)
            }
            (Service::Reliable, _) => self.device.modify(attr, on_port | IBV_QP_ACCESS_FLAGS),
            (Service::Unreliable, _) => {
                let attr = ibv_qp_attr { qp_access_flags: IBV_ACCESS_REMOTE_WRITE, ..attr };
                self.device.modify(attr, on_port | IBV_QP_ACCESS_FLAGS)
            }
            _ => {
                self.device.modify(attr, on_port | IBV_QP_QKEY)?;
                self.device.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, IBV_QP_STATE)?;
                let ready = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr };
                self.device.modify(ready, IBV_QP_STATE | IBV_QP_SQ_PSN)?;
                self.state = State::Open;
                Ok(())
            }
        }
    }

    /// Connects it to a peer that was named by hand.
    pub fn establish(
        &mut self,
        path: ibv_ah_attr,
        peer: QpAddress,
        mtu: PathMtu,
        reads: (u8, u8),
    ) -> Result<(), Fault> {
        let attr = ibv_qp_attr {
            path_mtu: mtu.code().into(),
            ah_attr: path,
            dest_qp_num: peer.number,
            rq_psn: peer.first_psn & 0xff_ffff,
            sq_psn: self.address.first_psn,
            max_dest_rd_atomic: reads.0,
            max_rd_atomic: reads.1,
            ..Default::default()
        };
        let (mut to_receive, mut to_send) = (
            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
            IBV_QP_STATE | IBV_QP_SQ_PSN,
        );
        if self.options.requester.service == Service::Reliable {
            to_receive |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
            to_send |=
                IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        }
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, to_receive)?;
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr }, to_send)
    }

    /// Connects it as the connection manager has agreed, with no more reads than `reads`.
    pub fn follow_link(&mut self, reads: (u8, u8)) -> Result<(), Fault> {
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let Some(link) = &self.link else { break };
            let (mut attr, mask) = link.attributes(state)?;
            attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.min(reads.0);
            attr.max_rd_atomic = attr.max_rd_atomic.min(reads.1);
            self.modify(attr, mask)?;
        }
        Ok(())
    }

    /// The timers are ours. The connection manager would have a peer wait 655 ms for a receive.
    fn modify(&mut self, mut attr: ibv_qp_attr, mask: i32) -> Result<(), Fault> {
        mark(&mut attr.ah_attr, self.options.marks);
        const TRIES: u32 = 8;
        const WITHOUT_END: u8 = 7;
        let requester = &self.options.requester;
        // A device waits as long for each try, 4.096 µs times a power of two.
        let wait = (requester.peer_timeout / TRIES).max(requester.ack_timeout);
        let timeout = (1..31).find(|power| 4096 << power >= wait.as_nanos()).unwrap_or(31);
        let attr = ibv_qp_attr {
            timeout,
            retry_cnt: TRIES as u8 - 1,
            rnr_retry: requester.rnr_retries.map_or(WITHOUT_END, |retries| retries.min(6) as u8),
            min_rnr_timer: RnrDelay::at_least(self.options.rnr_delay).code(),
            ..attr
        };
        if let Some(mtu) =
            PathMtu::from_code(attr.path_mtu as u8).filter(|_| mask & IBV_QP_PATH_MTU != 0)
        {
            self.address.path_mtu = mtu.bytes() as u16;
        }
        self.device.modify(attr, mask)
    }

    /// Stops the device, and tells the peer. Neither is needed for it to be destroyed.
    pub fn stop(&self, protocol: WireProtocol) {
        let halt = || {
            let attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
            _ = self.device.modify(attr, IBV_QP_STATE);
        };
        // iWARP's close is orderly only if it starts before the error state.
        if protocol != WireProtocol::Iwarp {
            halt();
        }
        if let (Some(link), State::Answered | State::Open) = (&self.link, &self.state) {
            link.disconnect();
        }
        if protocol == WireProtocol::Iwarp {
            halt();
        }
    }
}
