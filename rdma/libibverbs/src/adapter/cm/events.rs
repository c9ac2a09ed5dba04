//! rdma_cm's events.

use std::ffi::c_int;
use std::net::SocketAddr;

use enara_rdma_abi::*;
use enara_rdma_engine::{ConnParam, Failure, Incoming, Service};
use enara_rdma_proto::cm::PortSpace;

use super::id::{Id, State};
use crate::Result;
use crate::adapter::channel::Source;
use crate::adapter::{Adapter, Ends, Handle, Notice, Token};
use crate::convert::cm_event;
use crate::qp_attr::Terms;

/// A listener whose channel holds this many events rejects requests. A client that withdraws its
/// request frees its place in the engine's backlog, but not its event.
const MAX_WAITING_EVENTS: usize = 1 << 15;

impl Adapter {
    /// Gives the identifier of a request its C struct.
    pub fn adopt(&mut self, id: Handle, token: Token) -> Result<()> {
        self.ids.get(id).map(|id| id.source.token = token)
    }

    /// Moves an identifier to another channel, with the events that are waiting.
    pub fn migrate(&mut self, id: Handle, channel: Handle) -> Result<()> {
        let new = self.channels.get(channel)?;
        let old = std::mem::replace(&mut self.ids.get(id)?.source.channel, new.clone());
        for notice in old.withdraw(id) {
            if let Some((request, _)) = notice.request {
                self.ids.get(request)?.source.channel = new.clone();
            }
            new.post(notice);
        }
        Ok(())
    }

    /// Whether an event of the identifier is waiting, and whether another thread reads its channel.
    pub fn has_event(&mut self, id: Handle) -> Result<(bool, bool)> {
        self.report_disconnection(id);
        self.ids.get(id).map(|it| it.source.channel.has_event(id))
    }

    /// Raises an event that says nothing of the identifier's state.
    pub fn write_event(&mut self, id: Handle, kind: u32, status: c_int, arg: u64) -> Result<()> {
        self.ids.get(id)?;
        self.post_event(id, Notice { kind, status, arg, ..Notice::default() });
        Ok(())
    }

    pub(in crate::adapter) fn notify(
        &mut self,
        owner: Handle,
        kind: u32,
        status: c_int,
        data: Vec<u8>,
    ) {
        self.post_event(owner, Notice { kind, status, data, ..Notice::default() });
    }

    pub(super) fn post_event(&mut self, owner: Handle, notice: Notice) {
        if let Ok(Id { source, ends, .. }) = self.ids.get(owner) {
            source.channel.post(Notice { owner, token: source.token, ends: *ends, ..notice });
        }
    }

    pub(in crate::adapter) fn on_incoming(&mut self, incoming: Incoming) {
        let (space, qp_type) = match incoming.service() {
            Service::Reliable => (PortSpace::Tcp, IBV_QPT_RC),
            Service::Datagram => (PortSpace::Udp, IBV_QPT_UD),
            _ => (PortSpace::Tcp, IBV_QPT_UC),
        };
        let listener = self.listener(space, incoming.local()).and_then(|id| self.ids.get(id).ok());
        let Some((listener, timeout)) = listener.map(|id| (id.source.clone(), id.terms.timeout))
        else {
            return self.hold_or_refuse(incoming);
        };
        if listener.channel.lock().0.len() >= MAX_WAITING_EVENTS {
            return self.reject_request(incoming, b"");
        }
        let ends = Ends { local: Some(incoming.local()), peer: Some(incoming.peer()) };
        let (data, offer) = (incoming.data().to_vec(), ConnParam::from(&incoming));
        let terms = Terms { timeout, retry_count: offer.retry_count, ..Terms::default() };
        let mut id = Id {
            state: State::Requested,
            ends,
            request: Some(incoming),
            ..Id::new(listener.clone(), space, terms)
        };
        let param = (space == PortSpace::Tcp).then(|| id.hear(offer));
        let id = self
            .ids
            .insert(|owner| Ok(Id { source: Source { owner, token: 0, ..id.source }, ..id }));
        let Source { owner, token, channel, .. } = listener;
        let request = id.ok().map(|id| (id, qp_type));
        let kind = RDMA_CM_EVENT_CONNECT_REQUEST;
        channel.post(Notice {
            kind,
            owner,
            token,
            data,
            ends,
            param,
            request,
            ..Notice::default()
        });
    }

    /// `reply` and `data` are the listener's, if this is the client.
    pub(in crate::adapter) fn on_connected(
        &mut self,
        handle: Handle,
        local: Option<SocketAddr>,
        reply: ConnParam,
        data: Vec<u8>,
    ) {
        let Ok(id) = self.ids.get(handle) else { return };
        id.ends.local = local.or(id.ends.local);
        id.state = State::Connected;
        let mut notice = Notice { kind: RDMA_CM_EVENT_ESTABLISHED, data, ..Notice::default() };
        if let Some((client, _)) = id.attempt.take() {
            self.linger.last_server = id.ends.peer;
            notice.param = Some(id.hear(reply));
            if let Some(own) = client.own {
                self.make_ready(handle, own);
            } else {
                // The program moves its queue pair through the states itself.
                notice.kind = RDMA_CM_EVENT_CONNECT_RESPONSE;
                if !self.device.settings.is_iwarp {
                    id.state = State::Responded;
                }
            }
        }
        self.post_event(handle, notice);
    }

    pub(in crate::adapter) fn on_disconnected(
        &mut self,
        handle: Handle,
        reason: Option<Failure>,
        reject_reason: Option<u16>,
        data: Vec<u8>,
    ) {
        let Some(id) = self.ids.get(handle).ok().filter(|id| id.connection().is_some()) else {
            return;
        };
        let is_by_peer = reason.is_some();
        let reason = match (std::mem::replace(&mut id.state, State::Ended), reason) {
            // The client sent its RTU and has left already, and only the second message got here.
            (State::Connected, _)
            | (State::Accepting | State::Responded, Some(Failure::Disconnected | Failure::Reset)) => {
                None
            }
            _ => reason,
        };
        let (kind, status) = cm_event(reason, self.device.settings.is_iwarp);
        if is_by_peer && kind == RDMA_CM_EVENT_DISCONNECTED && self.has_completions(handle) {
            return self.defer_disconnection(handle);
        }
        match kind {
            RDMA_CM_EVENT_REJECTED => {
                self.notify(handle, kind, reject_reason.map_or(status, c_int::from), data)
            }
            _ => self.notify(handle, kind, status, Vec::new()),
        }
    }
}
