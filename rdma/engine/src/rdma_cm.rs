//! What librdmacm needs of a connection manager, beyond what `enara-rdma` shows.

use std::net::SocketAddr;

use enara_rdma_proto::cm::{PortSpace, QpParams};
use enara_rdma_proto::iwarp::MpaFrame;
use enara_rdma_proto::transport::MAX_READS;

use crate::config::RNR_WITHOUT_END;

/// One end's `rdma_conn_param`, without the private data. iWARP carries only the first two fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnParam {
    /// The outstanding reads and atomics that it serves.
    pub responder_resources: u8,
    /// Those that it makes.
    pub initiator_depth: u8,
    /// A client's retry count for both ends, up to 7.
    pub retry_count: u8,
    /// Its limit on the other end's RNR retries. 7 is without end.
    pub rnr_retry_count: u8,
    /// Whether it offers end-to-end flow control.
    pub flow_control: bool,
    /// Whether it receives from an SRQ.
    pub srq: bool,
    /// Its queue pair. In our own, any but 0 stands in for the real one, which then gets no traffic.
    pub qp_num: u32,
}

impl Default for ConnParam {
    fn default() -> Self {
        Self {
            responder_resources: MAX_READS,
            initiator_depth: MAX_READS,
            retry_count: 7,
            rnr_retry_count: RNR_WITHOUT_END,
            flow_control: false,
            srq: false,
            qp_num: 0,
        }
    }
}

impl From<QpParams> for ConnParam {
    fn from(offer: QpParams) -> Self {
        Self {
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            retry_count: offer.retries,
            rnr_retry_count: offer.rnr_retries,
            flow_control: offer.flow_control,
            srq: offer.srq,
            qp_num: offer.qp,
        }
    }
}

impl From<&MpaFrame> for ConnParam {
    fn from(frame: &MpaFrame) -> Self {
        let depth = |count: u16| count.min(MAX_READS.into()) as u8;
        frame.enhanced.map_or_else(Self::default, |enhanced| Self {
            responder_resources: depth(enhanced.ird),
            initiator_depth: depth(enhanced.ord),
            ..Self::default()
        })
    }
}

/// How rdma_cm connects a queue pair.
#[derive(Clone, Copy, Debug, Default)]
pub struct CmOptions {
    /// What the peer is told. The peer in turn limits our RNR retries.
    pub param: ConnParam,
    /// A client's port, or 0 for any.
    pub source_port: u16,
    /// Whether a RoCE client's RTU waits for [`Engine::confirm`](crate::Engine::confirm).
    pub holds_rtu: bool,
}

/// How the listener or its client last answered a queue pair.
#[derive(Clone, Copy, Debug, Default)]
pub struct CmAnswer {
    /// The listener's, once it has accepted.
    pub param: ConnParam,
    /// The reason code of a REJ.
    pub reject_reason: Option<u16>,
}

/// An address that [`Engine::bind`](crate::Engine::bind) takes requests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The port space. Only software RoCE has UDP's.
    pub space: PortSpace,
    /// The address and port.
    pub address: SocketAddr,
    /// Whether a wildcard takes only its own family.
    pub afonly: bool,
}

impl From<SocketAddr> for Binding {
    fn from(address: SocketAddr) -> Self {
        Self { space: PortSpace::Tcp, address, afonly: false }
    }
}
