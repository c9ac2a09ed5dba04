//! The InfiniBand communication manager (CM, IBTA 12), with the IP addressing of Linux's `rdma_cm`.

mod addressing;
mod connection;
mod layout;
mod message;
mod sidr;

pub use addressing::PortSpace;
pub use connection::{CmEvent, Connection, Established, Timeouts};
pub use message::{Answered, Body, Message, QpParams, Reason, Request};
pub use sidr::{SidrReply, SidrRequest};

use crate::wire::{Header, Kind, Opcode, Psn, Service};

/// QP1, which management datagrams go to.
pub const QP: u32 = 1;
/// QP1's Q_Key.
pub const QUEUE_KEY: u32 = 0x8001_0000;
/// The length of a management datagram.
pub const MESSAGE_SIZE: usize = 256;

/// The private data of a REQ. On the wire it is always padded to this length.
pub const REQUEST_DATA: usize = 56;
/// The private data of a REP.
pub const ACCEPT_DATA: usize = 196;
/// The private data of a REJ.
pub const REJECT_DATA: usize = 148;
/// The private data of a SIDR_REQ.
pub const SIDR_REQUEST_DATA: usize = 180;
/// The private data of a SIDR_REP.
pub const SIDR_REPLY_DATA: usize = 136;

/// The transport headers of a management datagram.
pub fn header(psn: Psn) -> Header {
    let header = Header::new(Opcode::only(Service::Datagram, Kind::Send), QP, psn);
    Header { queue_key: QUEUE_KEY, source_qp: QP, ..header }
}
