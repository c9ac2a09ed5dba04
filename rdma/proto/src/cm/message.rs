//! The CM's messages (IBTA 12.6), parsed and built.

use std::net::SocketAddr;
use std::time::Duration;

use zerocopy::{FromBytes, FromZeros, transmute};

use super::addressing::{self, PortSpace};
use super::layout::{self, BODY, Datagram, Plain};
use super::{ACCEPT_DATA, MESSAGE_SIZE, REJECT_DATA, REQUEST_DATA, SidrReply, SidrRequest};
use crate::wire::{Marks, PathMtu, Psn, Service, gid};

/// Base version 1, the communication management class at version 2, and the method "send".
const KIND: [u8; 4] = [1, 7, 2, 3];

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

// Times are 4.096 µs times two to the power given.
/// About 1 s: the CM response timeout of both sides.
const RESPONSE_TIME: u32 = 18;
/// About 270 ms: the local ACK timeout. With seven retries the peer allows us 2 s without polling.
const ACK_TIMEOUT: u8 = 16;
/// About 4 s: the MRA's service timeout, for a program to decide on a request.
const DECISION_TIME: u32 = 20;
/// About 34 s: the same for a reply, as a client may be slow to take its events.
const ESTABLISH_TIME: u32 = 23;
/// About 1 ms: the target ACK delay.
const ACK_DELAY: u8 = 8;

/// One management datagram (MAD).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The transaction id, which ties a reply to its request.
    pub transaction: u64,
    /// The sender's communication id.
    pub sender_id: u32,
    /// The receiver's communication id, or 0 if the sender does not know it.
    pub receiver_id: u32,
    /// The attribute.
    pub body: Body,
}

/// The attribute of a [`Message`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    /// REQ.
    Req(Request),
    /// A REQ that no listener could serve, with the reason to reject it.
    BadReq(Reason),
    /// MRA: the answer may take this much longer.
    Mra(Answered, Duration),
    /// REJ, with its private data.
    Rej(Reason, [u8; REJECT_DATA]),
    /// REP, with its private data.
    Rep(QpParams, [u8; ACCEPT_DATA]),
    /// RTU.
    Rtu,
    /// DREQ, naming the receiver's queue pair.
    Dreq(u32),
    /// DREP.
    Drep,
    /// SIDR_REQ, whose request id is the sender's id. It is boxed, as every connection holds a body.
    SidrReq(Box<SidrRequest>),
    /// A SIDR_REQ for this service id, which is no port of rdma_cm's.
    BadSidrReq(u64),
    /// SIDR_REP, whose request id is the receiver's id. The sender has none.
    SidrRep(SidrReply),
}

/// The message that an MRA answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answered {
    /// A REQ.
    Req = 0,
    /// A REP.
    Rep = 1,
}

/// What a REQ or REP says of its sender's queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpParams {
    /// The QPN.
    pub qp: u32,
    /// The starting PSN, which is the first that the other end sends.
    pub psn: Psn,
    /// The outstanding reads and atomics that the sender serves.
    pub responder_resources: u8,
    /// The outstanding reads and atomics that the sender makes.
    pub initiator_depth: u8,
    /// The retry count for both ends. A REP has none.
    pub retries: u8,
    /// The RNR retry count for the other end. 7 is infinite.
    pub rnr_retries: u8,
    /// Whether the sender offers end-to-end flow control.
    pub flow_control: bool,
    /// Whether it receives from an SRQ.
    pub srq: bool,
    /// The CA GUID. With `qp` it tells a new connection from a stale one.
    pub guid: u64,
}

/// A REQ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The client.
    pub from: SocketAddr,
    /// The listener.
    pub to: SocketAddr,
    /// RC or UC.
    pub service: Service,
    /// The path MTU, which the listener takes or rejects.
    pub mtu: PathMtu,
    /// The path's traffic class and service level.
    pub marks: Marks,
    /// The client's queue pair.
    pub offer: QpParams,
    /// Private data.
    pub data: [u8; REQUEST_DATA],
}

/// A REJ's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The listener has no room.
    NoResources,
    /// The sender gave up waiting. Linux finds the connection by the [GUID](QpParams::guid) given here.
    Timeout(u64),
    /// There is no such connection.
    UnknownConnection,
    /// Nothing listens on the port.
    NoListener,
    /// The kind of queue pair is not served.
    BadService,
    /// The request is a late copy, from a connection that is over.
    Stale,
    /// The path MTU is too large, and this is the largest possible if the sender said.
    BadMtu(Option<PathMtu>),
    /// Consumer reject: the program turned the request down.
    Program,
    /// Consumer reject of a REP. Linux finds the connection only if the REJ says so.
    ProgramAtRep,
    /// Any other code.
    Other(u16),
}

impl Reason {
    /// Its code (IBTA 12.6.7.2).
    pub fn code(self) -> u16 {
        match self {
            Self::NoResources => 3,
            Self::Timeout(_) => 4,
            Self::UnknownConnection => 6,
            Self::NoListener => 8,
            Self::BadService => 9,
            Self::Stale => 10,
            Self::BadMtu(_) => 26,
            Self::Program | Self::ProgramAtRep => 28,
            Self::Other(code) => code,
        }
    }

    fn from_code(code: u16, mtu: Option<PathMtu>, guid: u64) -> Self {
        use Reason::{
            BadMtu, BadService, NoListener, NoResources, Program, Stale, Timeout, UnknownConnection,
        };
        let known = [
            NoResources,
            Timeout(guid),
            UnknownConnection,
            NoListener,
            BadService,
            Stale,
            BadMtu(mtu),
            Program,
        ];
        known.into_iter().find(|reason| reason.code() == code).unwrap_or(Self::Other(code))
    }
}

impl Message {
    /// A reply to this message, from communication id `id`.
    pub fn answer(&self, id: u32, body: Body) -> Self {
        Self { transaction: self.transaction, sender_id: id, receiver_id: self.sender_id, body }
    }

    /// `None` for anything but the messages that make and end connections, and SIDR's.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let datagram =
            Datagram::read_from_bytes(payload).ok().filter(|datagram| datagram.kind == KIND)?;
        let plain: Plain = transmute!(datagram.body);
        let body = match datagram.attribute.get() {
            REQ => parse_request(&transmute!(datagram.body)).map_or_else(Body::BadReq, Body::Req),
            MRA => {
                let word = plain.word.get();
                let answered = if word >> 30 == 1 { Answered::Rep } else { Answered::Req };
                Body::Mra(answered, Duration::from_nanos(4096 << (word >> 19 & 0x1f)))
            }
            REJ => {
                let reject: layout::Reject = transmute!(datagram.body);
                let mtu = PathMtu::from_code(reject.detail[0] >> 4)
                    .filter(|_| reject.detail_len >> 1 > 0);
                let guid = u64::from_be_bytes(*reject.detail.first_chunk()?);
                let reason = match Reason::from_code(reject.reason.get(), mtu, guid) {
                    Reason::Program if reject.about >> 6 == 1 => Reason::ProgramAtRep,
                    reason => reason,
                };
                Body::Rej(reason, reject.data)
            }
            REP => {
                let reply: layout::Accept = transmute!(datagram.body);
                let offer = QpParams {
                    qp: reply.qp.get() >> 8,
                    psn: Psn::new((reply.psn.get() >> 8).into()),
                    responder_resources: reply.responder_resources,
                    initiator_depth: reply.initiator_depth,
                    retries: 0,
                    rnr_retries: reply.rnr_retries >> 5,
                    flow_control: reply.ack_delay & 1 != 0,
                    srq: reply.rnr_retries >> 4 & 1 != 0,
                    guid: reply.guid.get(),
                };
                Body::Rep(offer, reply.data)
            }
            RTU => Body::Rtu,
            DREQ => Body::Dreq(plain.word.get() >> 8),
            DREP => Body::Drep,
            SIDR_REQ => SidrRequest::parse(&transmute!(datagram.body))
                .map_or_else(Body::BadSidrReq, |request| Body::SidrReq(Box::new(request))),
            SIDR_REP => Body::SidrRep(SidrReply::parse(&transmute!(datagram.body))),
            _ => return None,
        };
        let (sender_id, receiver_id) = match datagram.attribute.get() {
            REQ | SIDR_REQ => (plain.ids[0].get(), 0),
            SIDR_REP => (0, plain.ids[0].get()),
            _ => (plain.ids[0].get(), plain.ids[1].get()),
        };
        Some(Self { transaction: datagram.transaction.get(), sender_id, receiver_id, body })
    }

    /// The datagram's payload.
    pub fn emit(&self) -> [u8; MESSAGE_SIZE] {
        let ids = [self.sender_id.into(), self.receiver_id.into()];
        let plain = |word: u32| transmute!(Plain { ids, word: word.into(), rest: [0; _] });
        let (attribute, body): (u16, [u8; BODY]) = match &self.body {
            Body::Req(request) => (REQ, transmute!(emit_request(self.sender_id, request))),
            Body::BadReq(_) => (REQ, plain(0)),
            Body::Mra(Answered::Req, _) => (MRA, plain(DECISION_TIME << 19)),
            Body::Mra(Answered::Rep, _) => (MRA, plain(1 << 30 | ESTABLISH_TIME << 19)),
            Body::Rej(reason, data) => {
                let mut reject = layout::Reject {
                    ids,
                    reason: reason.code().into(),
                    data: *data,
                    ..FromZeros::new_zeroed()
                };
                match reason {
                    Reason::BadMtu(Some(mtu)) => {
                        reject.detail_len = 1 << 1;
                        reject.detail[0] = mtu.code() << 4;
                    }
                    Reason::UnknownConnection | Reason::ProgramAtRep => reject.about = 1 << 6, // A REP.
                    Reason::Timeout(guid) => {
                        reject.about = 2 << 6; // No message in particular.
                        reject.detail_len = 8 << 1;
                        reject.detail[..8].copy_from_slice(&guid.to_be_bytes());
                    }
                    _ => {}
                }
                (REJ, transmute!(reject))
            }
            Body::Rep(offer, data) => (
                REP,
                transmute!(layout::Accept {
                    ids,
                    qp: (offer.qp << 8).into(),
                    psn: (offer.psn.get() << 8).into(),
                    responder_resources: offer.responder_resources,
                    initiator_depth: offer.initiator_depth,
                    ack_delay: ACK_DELAY << 3 | u8::from(offer.flow_control),
                    rnr_retries: offer.rnr_retries << 5 | u8::from(offer.srq) << 4,
                    guid: offer.guid.into(),
                    data: *data,
                    ..FromZeros::new_zeroed()
                }),
            ),
            Body::Rtu => (RTU, plain(0)),
            Body::Dreq(qp) => (DREQ, plain(qp << 8)),
            Body::Drep => (DREP, plain(0)),
            Body::SidrReq(request) => (SIDR_REQ, transmute!(request.emit(self.sender_id))),
            Body::BadSidrReq(_) => (SIDR_REQ, plain(0)),
            Body::SidrRep(reply) => (SIDR_REP, transmute!(reply.emit(self.receiver_id))),
        };
        let (transaction, attribute) = (self.transaction.into(), attribute.into());
        transmute!(Datagram { kind: KIND, transaction, attribute, body, ..FromZeros::new_zeroed() })
    }
}

impl Body {
    /// The standard's name, such as `REQ`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Req(_) | Self::BadReq(_) => "REQ",
            Self::Mra(..) => "MRA",
            Self::Rej(..) => "REJ",
            Self::Rep(..) => "REP",
            Self::Rtu => "RTU",
            Self::Dreq(_) => "DREQ",
            Self::Drep => "DREP",
            Self::SidrReq(_) | Self::BadSidrReq(_) => "SIDR_REQ",
            Self::SidrRep(_) => "SIDR_REP",
        }
    }

    /// A rejection with no private data.
    pub fn reject(reason: Reason) -> Self {
        Self::Rej(reason, [0; _])
    }
}

fn parse_request(request: &layout::Request) -> Result<Request, Reason> {
    let (from, to) = addressing::parse(PortSpace::Tcp, request.service_id.get(), &request.ip)
        .ok_or(Reason::NoListener)?;
    Ok(Request {
        from,
        to,
        service: match request.service.get() >> 1 & 3 {
            0 => Service::Reliable,
            1 => Service::Unreliable,
            _ => return Err(Reason::BadService),
        },
        mtu: PathMtu::from_code(request.mtu_and_rnr_retries >> 4).ok_or(Reason::BadMtu(None))?,
        marks: Marks {
            traffic_class: request.path.traffic_class,
            priority: request.path.service_level >> 4 & 7,
        },
        offer: QpParams {
            qp: request.qp_and_reads_served.get() >> 8,
            psn: Psn::new((request.psn_and_retries.get() >> 8).into()),
            responder_resources: request.qp_and_reads_served.get() as u8,
            initiator_depth: request.initiator_depth.get() as u8,
            retries: request.psn_and_retries.get() as u8 & 7,
            rnr_retries: request.mtu_and_rnr_retries & 7,
            flow_control: request.service.get() & 1 != 0,
            srq: request.cm_retries >> 3 & 1 != 0,
            guid: request.guid.get(),
        },
        data: request.data,
    })
}

fn emit_request(id: u32, request: &Request) -> layout::Request {
    let Request { from, to, service, mtu, marks, offer, data } = *request;
    layout::Request {
        local_id: id.into(),
        service_id: PortSpace::Tcp.service_id(to.port()).into(),
        guid: offer.guid.into(),
        qp_and_reads_served: (offer.qp << 8 | u32::from(offer.responder_resources)).into(),
        initiator_depth: u32::from(offer.initiator_depth).into(),
        service: (RESPONSE_TIME << 3
            | u32::from(service == Service::Unreliable) << 1
            | u32::from(offer.flow_control))
        .into(),
        psn_and_retries: (offer.psn.get() << 8 | RESPONSE_TIME << 3 | u32::from(offer.retries))
            .into(),
        partition: u16::MAX.into(),
        mtu_and_rnr_retries: mtu.code() << 4 | offer.rnr_retries,
        cm_retries: 15 << 4 | u8::from(offer.srq) << 3,
        path: layout::Path {
            lids: u32::MAX.into(), // The permissive ones: Ethernet has none.
            local_gid: gid(from.ip()),
            remote_gid: gid(to.ip()),
            traffic_class: marks.traffic_class,
            hop_limit: 64,
            service_level: marks.priority << 4,
            ack_timeout: ACK_TIMEOUT << 3,
            ..FromZeros::new_zeroed()
        },
        ip: addressing::emit(from, to.ip()),
        data,
        ..FromZeros::new_zeroed()
    }
}
