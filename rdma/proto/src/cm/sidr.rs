//! The messages of service ID resolution (SIDR, IBTA 12.11), which finds the UD queue pair of a port.

use std::net::SocketAddr;

use zerocopy::FromZeros;

use super::addressing::{self, PortSpace};
use super::{SIDR_REPLY_DATA, SIDR_REQUEST_DATA, layout};

/// A SIDR_REQ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SidrRequest {
    /// The client.
    pub from: SocketAddr,
    /// The listener.
    pub to: SocketAddr,
    /// Private data.
    pub data: [u8; SIDR_REQUEST_DATA],
}

/// A SIDR_REP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SidrReply {
    /// One of the constants here, or another of the standard's.
    pub status: u8,
    /// The service that was asked for.
    pub service_id: u64,
    /// Its QPN.
    pub qp: u32,
    /// Its Q_Key.
    pub queue_key: u32,
    /// Private data.
    pub data: [u8; SIDR_REPLY_DATA],
}

impl SidrRequest {
    /// An error is the service id, if that is no port of rdma_cm's.
    pub(super) fn parse(request: &layout::SidrRequest) -> Result<Self, u64> {
        let service_id = request.service_id.get();
        let (from, to) =
            addressing::parse(PortSpace::Udp, service_id, &request.ip).ok_or(service_id)?;
        Ok(Self { from, to, data: request.data })
    }

    pub(super) fn emit(&self, id: u32) -> layout::SidrRequest {
        layout::SidrRequest {
            id: id.into(),
            partition: u16::MAX.into(),
            reserved: 0.into(),
            service_id: PortSpace::Udp.service_id(self.to.port()).into(),
            ip: addressing::emit(self.from, self.to.ip()),
            data: self.data,
        }
    }
}

impl SidrReply {
    /// The QPN and Q_Key are valid.
    pub const VALID: u8 = 0;
    /// Nothing listens on the port.
    pub const UNSUPPORTED: u8 = 1;
    /// The program turned the request down.
    pub const REJECTED: u8 = 2;

    /// One with no queue pair and no private data.
    pub fn new(status: u8, service_id: u64) -> Self {
        Self { status, service_id, qp: 0, queue_key: 0, data: [0; _] }
    }

    pub(super) fn parse(reply: &layout::SidrReply) -> Self {
        Self {
            status: reply.status,
            service_id: reply.service_id.get(),
            qp: reply.qp.get() >> 8,
            queue_key: reply.queue_key.get(),
            data: reply.data,
        }
    }

    pub(super) fn emit(&self, id: u32) -> layout::SidrReply {
        layout::SidrReply {
            id: id.into(),
            status: self.status,
            qp: (self.qp << 8).into(),
            service_id: self.service_id.into(),
            queue_key: self.queue_key.into(),
            data: self.data,
            ..FromZeros::new_zeroed()
        }
    }
}
