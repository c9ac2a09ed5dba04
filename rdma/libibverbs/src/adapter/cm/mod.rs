//! rdma_cm's identifiers, and what the program asks of them.

mod events;
mod linger;

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;

use enara_rdma_abi::*;
use enara_rdma_engine::{Engine, Qp, QpInit, QpOptions, QpState, Service};
use enara_rdma_proto::cm::{ACCEPT_DATA, REJECT_DATA};
use rustix::io::Errno;

use super::channel::Source;
use super::{Adapter, Ends, Handle, Id, Parameters, State, Token};
use crate::{Result, errno, explain, qp_attr, require};

impl Id {
    fn new(source: Source, timeout: u8) -> Self {
        let (state, ends) = (State::Idle, Ends::default());
        Self {
            source,
            state,
            ends,
            from: None,
            request: None,
            qp: None,
            timeout,
            traffic_class: 0,
            attempt: None,
        }
    }

    /// Its queue pair, while that has a connection or is making one.
    pub fn connection(&self) -> Option<Qp> {
        let is_live = matches!(self.state, State::Connecting | State::Accepting | State::Connected);
        self.qp.filter(|_| is_live).map(|(qp, _)| qp)
    }

    pub fn is_on_device(&self) -> bool {
        self.source.token != 0 && self.ends.local.is_some()
    }

    /// The address that the engine listens on for it.
    fn port(&self) -> Option<SocketAddr> {
        self.ends.local.filter(|_| matches!(self.state, State::Bound | State::Listening))
    }
}

impl Adapter {
    pub fn create_id(&mut self, token: Token, channel: Handle) -> Result<Handle> {
        let source = self.source(0, channel, token)?;
        self.ids.insert(|owner| Ok(Id::new(Source { owner, ..source }, qp_attr::CM_TIMEOUT)))
    }

    pub fn destroy_id(&mut self, id: Handle) -> Result<()> {
        self.ids.get(id)?;
        self.check_acknowledged(id).map(|()| self.remove_id(id))
    }

    pub fn set_timeout(&mut self, id: Handle, timeout: u8) -> Result<()> {
        require(timeout < 32, Errno::INVAL)?;
        self.ids.get(id).map(|id| id.timeout = timeout)
    }

    pub fn set_traffic_class(&mut self, id: Handle, class: u8) -> Result<()> {
        self.ids.get(id).map(|id| id.traffic_class = class)
    }

    pub fn bind(&mut self, id: Handle, address: SocketAddr) -> Result<Ends> {
        require(self.is_idle(id)?, Errno::INVAL)?;
        let port = self.open_port(self.device.bindable(address)?)?;
        let id = self.ids.get(id)?;
        id.state = State::Bound;
        id.ends.local = Some(port);
        Ok(id.ends)
    }

    pub fn listen(&mut self, handle: Handle) -> Result<Ends> {
        if self.is_idle(handle)? {
            self.bind(handle, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let id = self.ids.get(handle)?;
        let (port, ends) = (id.port().ok_or(Errno::INVAL)?, id.ends);
        id.state = State::Listening;
        self.deliver_early_requests(port.port());
        Ok(ends)
    }

    pub fn is_idle(&mut self, id: Handle) -> Result<bool> {
        self.ids.get(id).map(|id| id.state == State::Idle)
    }

    /// The next hop is looked for when the connection is made, so this only picks our address.
    pub fn resolve_address(&mut self, handle: Handle, to: SocketAddr) -> Result<()> {
        let id = self.ids.get(handle)?;
        require(matches!(id.state, State::Idle | State::Bound), Errno::INVAL)?;
        let is_usable =
            |ip: &IpAddr| !ip.is_unspecified() && ip.is_ipv4() == to.ip().to_canonical().is_ipv4();
        id.from = id.port().map(|bound| bound.ip().to_canonical()).filter(is_usable);
        let Some(ours) = id.from.or_else(|| self.device.route(to)) else {
            self.notify(handle, RDMA_CM_EVENT_ADDR_ERROR, -libc::ENETUNREACH, Vec::new());
            return Ok(());
        };
        let port = id.port().inspect(|&port| self.engine.stop_listening(port));
        let is_us = to.ip().is_unspecified() || (to.ip().is_loopback() && !ours.is_loopback());
        id.ends.peer = Some(if is_us { SocketAddr::new(ours, to.port()) } else { to });
        id.ends.local = Some(SocketAddr::new(ours, port.map_or(0, |port| port.port())));
        id.state = State::AddressResolved;
        self.notify(handle, RDMA_CM_EVENT_ADDR_RESOLVED, 0, Vec::new());
        Ok(())
    }

    pub fn resolve_route(&mut self, handle: Handle) -> Result<()> {
        let id = self.ids.get(handle)?;
        require(id.state == State::AddressResolved, Errno::INVAL)?;
        id.state = State::RouteResolved;
        self.notify(handle, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, Vec::new());
        Ok(())
    }

    /// `rdma_init_qp_attr`: the attributes and mask that move a queue pair to `state`.
    pub fn managed_attributes(&mut self, id: Handle, state: u32) -> Result<(ibv_qp_attr, c_int)> {
        let id = self.ids.get(id)?;
        let pair = id.qp.and_then(|(_, handle)| self.qps.get(handle).ok());
        let service = pair.map_or(Service::Reliable, |pair| pair.service);
        qp_attr::managed(&self.device, service, id.ends.peer, id.timeout, state)
    }

    pub fn connect(&mut self, handle: Handle, parameters: &Parameters) -> Result<()> {
        let id = self.ids.get(handle)?;
        let to = id.ends.peer.filter(|_| id.state == State::RouteResolved).ok_or(Errno::INVAL)?;
        id.attempt.get_or_insert_with(|| (parameters.clone(), Instant::now() + linger::LINGER));
        self.start(handle, parameters, State::Connecting, |engine, _, qp| {
            engine.connect(qp, to, &parameters.data).map_err(explain)
        })
    }

    pub fn accept(&mut self, handle: Handle, parameters: &Parameters) -> Result<()> {
        require(parameters.data.len() <= ACCEPT_DATA, Errno::INVAL)?;
        self.start(handle, parameters, State::Accepting, |engine, id, qp| {
            let request = id.request.take().ok_or(Errno::INVAL)?;
            id.state = State::Ended;
            engine.accept(qp, request, &parameters.data).map_err(errno)
        })
    }

    /// The C struct and state of an identifier's queue pair.
    pub fn qp_of(&mut self, id: Handle) -> Result<(Token, u32)> {
        let (_, handle) = self.ids.get(id)?.qp.ok_or(Errno::INVAL)?;
        self.qps.get(handle).map(|pair| (pair.source.token, pair.attributes.qp_state))
    }

    pub fn reject(&mut self, handle: Handle, data: &[u8]) -> Result<()> {
        require(data.len() <= REJECT_DATA, Errno::INVAL)?;
        let id = self.ids.get(handle)?;
        if id.state == State::Connected {
            return self.disconnect(handle); // A client that does not like the REP.
        }
        let _ = self.engine.reject(id.request.take().ok_or(Errno::INVAL)?, data);
        id.state = State::Ended;
        self.flush();
        Ok(())
    }

    /// The engine has already sent the RTU.
    pub fn establish(&mut self, id: Handle) -> Result<()> {
        require(matches!(self.ids.get(id)?.state, State::Connected | State::Ended), Errno::INVAL)
    }

    pub fn disconnect(&mut self, id: Handle) -> Result<()> {
        self.report_disconnection(id);
        let id = self.ids.get(id)?;
        require(id.connection().is_some() || id.state == State::Ended, Errno::INVAL)?;
        // After the peer's DREQ, this is what moves the queue pair to the error state.
        if let Some((qp, _)) = id.qp
            && let Some(status) = self.engine.qp_status(qp)
            && (id.connection().is_some() || status.state == QpState::Disconnected)
        {
            self.stop_qp(qp, Engine::close);
        }
        Ok(())
    }

    pub(super) fn remove_id(&mut self, handle: Handle) {
        let Ok(id) = self.ids.remove(handle) else { return };
        for (request, _) in id.source.channel.withdraw(handle).iter().filter_map(|it| it.request) {
            self.remove_id(request);
        }
        match (id.port(), id.connection(), id.request) {
            (Some(port), ..) if id.state == State::Listening => self.linger.keep_open(port),
            (Some(port), ..) => self.engine.stop_listening(port),
            (_, Some(qp), _) => self.stop_qp(qp, Engine::close),
            (.., Some(request)) => _ = self.engine.reject(request, b""),
            _ => {}
        }
        self.flush();
    }

    /// Has `step` connect or accept on the queue pair that `parameters` name, or on one of our own.
    fn start(
        &mut self,
        handle: Handle,
        parameters: &Parameters,
        state: State,
        step: impl FnOnce(&mut Engine, &mut Id, Qp) -> Result<()>,
    ) -> Result<()> {
        let named = self.engine.find_qp(parameters.number).and_then(|qp| self.engine.qp_status(qp));
        // UCX names a UD queue pair only to have a number that is unique.
        let named = named
            .map(|status| status.user_data)
            .filter(|&it| self.qps.get(it).is_ok_and(|pair| pair.service != Service::Datagram));
        let owner = parameters.own.or(named).unwrap_or(0);
        let id = self.ids.get(handle)?;
        let (qp, access) = if owner == 0 {
            let init = QpInit { user_data: handle, persistent: true, ..QpInit::default() };
            let options = QpOptions::new().send_depth(1).receive_depth(1);
            (self.engine.create_qp(&options, init).map_err(errno)?, 0)
        } else {
            let pair = self.qps.get(owner)?;
            let is_new = self.engine.qp_status(pair.qp).is_some_and(|it| it.state == QpState::Init);
            require(is_new && pair.service != Service::Datagram, Errno::INVAL)?;
            pair.id = handle;
            (pair.qp, pair.attributes.qp_access_flags)
        };
        let (options, attributes) =
            qp_attr::for_connection(access, id.from, id.timeout, parameters.rnr_retries);
        self.engine.modify_qp(qp, options.traffic_class(id.traffic_class), attributes);
        let outcome = step(&mut self.engine, id, qp);
        if outcome.is_ok() {
            id.state = state;
            id.qp = Some((qp, owner));
            if let (State::Accepting, Some(own)) = (state, parameters.own) {
                self.make_ready(handle, own);
            }
        } else if owner == 0 {
            self.engine.destroy_qp(qp);
        }
        self.progress.on_arm();
        self.flush();
        outcome
    }

    /// Moves a queue pair on to RTS, as librdmacm does. One that the program has moved stays there.
    fn make_ready(&mut self, id: Handle, qp: Handle) {
        for state in [IBV_QPS_RTR, IBV_QPS_RTS] {
            let attributes = self.managed_attributes(id, state);
            let _ = attributes.and_then(|(given, mask)| self.modify_qp(qp, &given, mask));
        }
    }
}
