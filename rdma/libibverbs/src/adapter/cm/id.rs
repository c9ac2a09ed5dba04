//! The state of an rdma_cm identifier.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use enara_rdma_abi::*;
use enara_rdma_engine::{Binding, ConnParam, Incoming, Qp};
use enara_rdma_proto::cm::PortSpace;
use enara_rdma_proto::transport::MAX_READS;

use crate::adapter::channel::{Ends, Source};
use crate::adapter::table::Handle;
use crate::qp_attr::Terms;

/// What `rdma_connect` or `rdma_accept` is given.
#[derive(Clone)]
pub struct Parameters {
    /// The identifier's queue pair. Without one, `qp_num` may name another, or none at all for a
    /// program that only wants the private data carried.
    pub own: Option<Handle>,
    pub param: Option<ConnParam>,
    pub data: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::adapter) enum State {
    Idle,
    Bound,
    Listening,
    Resolving,
    AddressResolved,
    RouteResolved,
    Requested,
    /// Its SIDR_REQ has this id.
    Asking(u32),
    Connecting,
    /// It has had `CONNECT_RESPONSE`, and the RTU waits for `rdma_establish`.
    Responded,
    Accepting,
    Connected,
    Ended,
}

pub(in crate::adapter) struct Id {
    /// Its token is 0 until the program has taken the request that made it.
    pub source: Source,
    pub space: PortSpace,
    pub state: State,
    pub ends: Ends,
    /// The port that it is bound to, and whether we chose that.
    pub port: Option<(u16, bool)>,
    /// What the engine listens on for it, which keeps other processes off the port.
    pub held: Option<Binding>,
    /// The address to connect from, if the program named one.
    pub from: Option<IpAddr>,
    pub request: Option<Incoming>,
    /// The engine's queue pair, and the program's handle for it or 0.
    pub qp: Option<(Qp, Handle)>,
    pub terms: Terms,
    /// From `rdma_set_option`. AFONLY gets its default at the bind.
    pub traffic_class: u8,
    pub reuseaddr: bool,
    pub afonly: Option<bool>,
    /// What `rdma_connect` was given, and when to stop retrying it.
    pub attempt: Option<(Parameters, Instant)>,
}

impl Id {
    pub fn new(source: Source, space: PortSpace, terms: Terms) -> Self {
        Self {
            source,
            space,
            state: State::Idle,
            ends: Ends::default(),
            port: None,
            held: None,
            from: None,
            request: None,
            qp: None,
            terms,
            traffic_class: 0,
            reuseaddr: false,
            afonly: None,
            attempt: None,
        }
    }

    /// Its queue pair, while that has a connection or is making one.
    pub fn connection(&self) -> Option<(Qp, Handle)> {
        use State::{Accepting, Connected, Connecting, Responded};
        let is_live = matches!(self.state, Connecting | Responded | Accepting | Connected);
        self.qp.filter(|_| is_live)
    }

    pub fn is_on_device(&self) -> bool {
        self.source.token != 0 && self.ends.local.is_some()
    }

    /// Its own address, as the rules for ports see it.
    pub fn binding(&self) -> Option<Binding> {
        let (local, (port, _)) = (self.ends.local?, self.port?);
        let mut address = local; // It keeps its scope.
        address.set_ip(local.ip().to_canonical());
        address.set_port(port);
        Some(Binding { space: self.space, address, afonly: self.afonly? })
    }

    /// Whether it listens for requests to `to`.
    pub fn takes(&self, to: SocketAddr) -> bool {
        let covers = |Binding { address, afonly, .. }| {
            let is_of_family = !afonly || address.is_ipv4() == to.is_ipv4();
            address.ip() == to.ip() || (address.ip().is_unspecified() && is_of_family)
        };
        self.state == State::Listening && self.binding().is_some_and(covers)
    }

    /// Takes the terms of the peer's request or reply. Returns them as an event gives them, in which
    /// the depths are ours: we serve what the peer makes.
    pub fn hear(&mut self, peer: ConnParam) -> ConnParam {
        let (responder_resources, initiator_depth) =
            (peer.initiator_depth, peer.responder_resources);
        self.terms.responder_resources = responder_resources.min(MAX_READS);
        self.terms.initiator_depth = initiator_depth.min(MAX_READS);
        self.terms.rnr_retry = peer.rnr_retry_count;
        self.grant_access();
        ConnParam { responder_resources, initiator_depth, ..peer }
    }

    /// As in Linux, the peer may write, and may read only if we have responder resources.
    pub fn grant_access(&mut self) {
        let reads = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        let serves = self.terms.responder_resources > 0;
        self.terms.access = IBV_ACCESS_REMOTE_WRITE | if serves { reads } else { 0 };
    }
}
