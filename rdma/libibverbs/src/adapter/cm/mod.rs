//! rdma_cm's identifiers, and what the program asks of them.

mod events;
pub(super) mod id;
mod linger;
mod ports;
mod resolve;
mod sidr;

use std::ffi::c_int;
use std::time::Instant;

use enara_rdma_abi::*;
use enara_rdma_engine::{
    CmOptions, ConnParam, Engine, Incoming, Qp, QpAttributes, QpInit, QpOptions, QpState, Rights,
    Service,
};
use enara_rdma_proto::cm::{
    ACCEPT_DATA, PortSpace, REJECT_DATA, REQUEST_DATA, SIDR_REPLY_DATA, SidrReply,
};
use enara_rdma_proto::transport::MAX_READS;
use rustix::io::Errno;

use self::id::{Id, Parameters, State};
use super::channel::Source;
use super::{Adapter, Handle, Shard, Shards, Token, shard_of};
use crate::qp_attr::{FOR_EVER, Terms};
use crate::{Result, errno, explain, qp_attr, require};

/// `RDMA_MAX_RESP_RES` and `RDMA_MAX_INIT_DEPTH`: as many reads as there can be.
const MOST_READS: u8 = 0xff;

impl Adapter {
    pub fn create_id(&mut self, token: Token, channel: Handle, space: PortSpace) -> Result<Handle> {
        require(space == PortSpace::Tcp || !self.device.settings.is_iwarp, Errno::OPNOTSUPP)?;
        let source = self.source(0, channel, token)?;
        self.ids.insert(|owner| {
            let mut id = Id::new(Source { owner, ..source }, space, Terms::default());
            // Programs that are written for iWARP need not set the rights again once connected.
            if self.device.settings.is_iwarp {
                id.grant_access();
            }
            Ok(id)
        })
    }

    pub fn destroy_id(&mut self, id: Handle) -> Result<()> {
        self.ids.get(id)?;
        self.check_acknowledged(id).map(|()| self.remove_id(id))
    }

    pub fn set_timeout(&mut self, id: Handle, timeout: u8) -> Result<()> {
        require(timeout < 32, Errno::INVAL)?;
        self.ids.get(id).map(|id| id.terms.timeout = timeout)
    }

    pub fn set_traffic_class(&mut self, id: Handle, class: u8) -> Result<()> {
        self.ids.get(id).map(|id| id.traffic_class = class)
    }

    /// `rdma_init_qp_attr`: the attributes and mask that move a queue pair to `state`.
    pub fn managed_attributes(&mut self, id: Handle, state: u32) -> Result<(ibv_qp_attr, c_int)> {
        let id = self.ids.get(id)?;
        let pair = id.qp.and_then(|(_, handle)| self.shards.of(handle).qps.get(handle).ok());
        let service = match id.space {
            PortSpace::Tcp => pair.map_or(Service::Reliable, |pair| pair.service),
            PortSpace::Udp => Service::Datagram,
        };
        qp_attr::managed(&self.device, service, id.ends.peer, id.terms, state)
    }

    pub fn connect(&mut self, handle: Handle, parameters: &Parameters) -> Result<()> {
        let id = self.ids.get(handle)?;
        let to = id.ends.peer.filter(|_| id.state == State::RouteResolved).ok_or(Errno::INVAL)?;
        if id.space == PortSpace::Udp {
            return self.send_sidr_req(handle, to, parameters);
        }
        require(parameters.data.len() <= REQUEST_DATA, Errno::INVAL)?;
        let param = offer(parameters, Terms::default())?;
        id.terms.retry_count = param.retry_count;
        id.terms.responder_resources = param.responder_resources;
        id.grant_access();
        id.attempt.get_or_insert_with(|| (parameters.clone(), Instant::now() + linger::LINGER));
        let is_iwarp = self.device.settings.is_iwarp;
        if is_iwarp {
            id.from = id.ends.local.map(|local| local.ip().to_canonical());
        }
        let (source_port, is_ephemeral) = id.port.unwrap_or_default();
        let cm = CmOptions { param, source_port, holds_rtu: parameters.own.is_none() };
        let mut attempt = |cm, fail: fn(_) -> Errno| {
            self.start(handle, parameters.own, cm, State::Connecting, |shards, _, (qp, owner)| {
                shards.of(owner).engine.connect(qp, to, &parameters.data).map_err(fail)
            })
        };
        // A socket may have the port that we chose, and then the kernel chooses.
        if is_iwarp && is_ephemeral {
            attempt(cm, errno).or_else(|_| attempt(CmOptions { source_port: 0, ..cm }, explain))
        } else {
            attempt(cm, explain)
        }
    }

    pub fn accept(&mut self, handle: Handle, parameters: &Parameters) -> Result<()> {
        let id = self.ids.get(handle)?;
        if id.space == PortSpace::Udp {
            return self.accept_sidr_req(handle, parameters);
        }
        require(id.request.is_some() && parameters.data.len() <= ACCEPT_DATA, Errno::INVAL)?;
        let param = offer(parameters, id.terms)?;
        id.terms.responder_resources = param.responder_resources;
        id.terms.initiator_depth = param.initiator_depth;
        let cm = CmOptions { param, ..CmOptions::default() };
        self.start(handle, parameters.own, cm, State::Accepting, |shards, id, (qp, owner)| {
            let request = id.request.take().ok_or(Errno::INVAL)?;
            id.state = State::Ended;
            if shard_of(owner) == 0 {
                return shards.first().engine.accept(qp, request, &parameters.data).map_err(errno);
            }
            let request = shards.first().engine.hand_over(request).map_err(errno)?;
            let engine = &mut shards.of(owner).engine;
            engine
                .take_over(request)
                .and_then(|it| engine.accept(qp, it, &parameters.data))
                .map_err(errno)
        })
    }

    /// The C struct and state of an identifier's queue pair.
    pub fn qp_of(&mut self, id: Handle) -> Result<(Token, u32)> {
        let (_, handle) = self.ids.get(id)?.qp.ok_or(Errno::INVAL)?;
        self.qp(handle).map(|pair| (pair.source.token, pair.attributes.qp_state))
    }

    pub fn reject(&mut self, handle: Handle, data: &[u8]) -> Result<()> {
        let id = self.ids.get(handle)?;
        let most = if id.space == PortSpace::Udp { SIDR_REPLY_DATA } else { REJECT_DATA };
        require(data.len() <= most, Errno::INVAL)?;
        match (id.state, id.connection(), id.request.take()) {
            (State::Connected, ..) => return self.disconnect(handle),
            (State::Responded, Some((qp, owner)), _) => {
                self.shards.of(owner).engine.reject_reply(qp, data)
            }
            (.., Some(request)) => self.reject_request(request, data),
            _ => return Err(Errno::INVAL),
        }
        self.ids.get(handle)?.state = State::Ended;
        self.flush();
        Ok(())
    }

    fn reject_request(&mut self, request: Incoming, data: &[u8]) {
        match request.service() {
            Service::Datagram => self.decline_sidr_req(request, SidrReply::REJECTED, data),
            _ => _ = self.shards.first().engine.reject(request, data),
        }
    }

    /// Tells a client that nothing listens on its port.
    fn refuse(&mut self, request: Incoming) {
        match request.service() {
            Service::Datagram => self.decline_sidr_req(request, SidrReply::UNSUPPORTED, b""),
            _ => self.shards.first().engine.refuse(request),
        }
    }

    /// iWARP has no RTU to hold, so there the connection is up already.
    pub fn establish(&mut self, id: Handle) -> Result<()> {
        let id = self.ids.get(id)?;
        let (State::Responded, Some((qp, owner))) = (id.state, id.connection()) else {
            return require(matches!(id.state, State::Connected | State::Ended), Errno::INVAL);
        };
        id.state = State::Connected;
        self.shards.of(owner).engine.confirm(qp);
        self.flush();
        Ok(())
    }

    pub fn disconnect(&mut self, id: Handle) -> Result<()> {
        self.report_disconnection(id);
        let id = self.ids.get(id)?;
        require(id.connection().is_some() || id.state == State::Ended, Errno::INVAL)?;
        // After the peer's DREQ, this is what moves the queue pair to the error state.
        if let Some((qp, owner)) = id.qp
            && let Some(status) = self.shards.of(owner).engine.qp_status(qp)
            && (id.connection().is_some()
                || status.state == QpState::Disconnected
                || id.space == PortSpace::Udp)
        {
            self.stop_qp((qp, owner), Engine::close);
        }
        Ok(())
    }

    pub(super) fn remove_id(&mut self, handle: Handle) {
        self.unbind(handle);
        let Ok(id) = self.ids.remove(handle) else { return };
        for (request, _) in id.source.channel.withdraw(handle).iter().filter_map(|it| it.request) {
            self.remove_id(request);
        }
        match (id.connection(), id.request, id.state) {
            (Some(qp), ..) => self.stop_qp(qp, Engine::close),
            (_, Some(request), _) => self.reject_request(request, b""),
            (.., State::Asking(request)) => {
                self.sidr_requests.remove(&request);
                self.shards.first().engine.cancel_sidr_req(request);
            }
            _ => {}
        }
        self.flush();
    }

    /// Has `step` connect or accept on `own`, on the queue pair that `cm` names, or on one of ours.
    fn start(
        &mut self,
        handle: Handle,
        own: Option<Handle>,
        mut cm: CmOptions,
        state: State,
        step: impl FnOnce(&mut Shards, &mut Id, (Qp, Handle)) -> Result<()>,
    ) -> Result<()> {
        let named = self.qp_numbers.get(&cm.param.qp_num).copied();
        // UCX names a UD queue pair only to have a number that is unique.
        let named =
            named.filter(|&it| self.qp(it).is_ok_and(|pair| pair.service != Service::Datagram));
        let owner = own.or(named).unwrap_or(0);
        let id = self.ids.get(handle)?;
        let Shard { engine, qps, progress, .. } = self.shards.of(owner);
        let (qp, access) = if owner == 0 {
            let init = QpInit { user_data: handle, persistent: true, ..QpInit::default() };
            let options = QpOptions::new().send_depth(1).receive_depth(1);
            (engine.create_qp(&options, init).map_err(errno)?, Rights::empty())
        } else {
            let pair = qps.get(owner)?;
            let is_new = engine.qp_status(pair.qp).is_some_and(|it| it.state == QpState::Init);
            require(is_new && pair.service != Service::Datagram, Errno::INVAL)?;
            pair.id = handle;
            cm.param.qp_num = 0;
            cm.param.srq = pair.has_srq;
            (pair.qp, qp_attr::first_rights(&pair.attributes, id.terms))
        };
        let options = qp_attr::for_connection(id.terms.timeout, cm.param.rnr_retry_count);
        let attributes = QpAttributes { access, source: id.from, cm: Some(cm) };
        engine.modify_qp(qp, options.traffic_class(id.traffic_class), attributes);
        progress.on_arm();
        let outcome = step(&mut self.shards, id, (qp, owner));
        if outcome.is_ok() {
            id.state = state;
            id.qp = Some((qp, owner));
            if let (State::Accepting, Some(own)) = (state, own) {
                self.make_ready(handle, own);
            }
        } else if owner == 0 {
            self.shards.first().engine.destroy_qp(qp);
        }
        self.flush();
        outcome
    }

    /// Moves a queue pair on to RTS, as librdmacm does. One that the program has moved stays there.
    fn make_ready(&mut self, id: Handle, qp: Handle) {
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let attributes = self.managed_attributes(id, state);
            let _ = attributes.and_then(|(given, mask)| self.modify_qp(qp, &given, mask));
        }
    }
}

/// What we tell the peer. `most` has the depths for a program that names none.
fn offer(parameters: &Parameters, most: Terms) -> Result<ConnParam> {
    let none = ConnParam {
        responder_resources: MOST_READS,
        initiator_depth: MOST_READS,
        ..ConnParam::default()
    };
    let given = parameters.param.or(parameters.own.map(|_| none)).ok_or(Errno::INVAL)?;
    let depth = |given, most| match given {
        MOST_READS => Ok(most),
        ..=MAX_READS => Ok(given),
        _ => Err(Errno::INVAL),
    };
    Ok(ConnParam {
        responder_resources: depth(given.responder_resources, most.responder_resources)?,
        initiator_depth: depth(given.initiator_depth, most.initiator_depth)?,
        retry_count: given.retry_count.min(FOR_EVER),
        rnr_retry_count: given.rnr_retry_count.min(FOR_EVER),
        qp_num: given.qp_num & qp_attr::MAX_24_BITS,
        ..given
    })
}
