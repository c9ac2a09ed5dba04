//! The BTH's opcode (IBTA 9.2.1), decoded into fields.

use std::fmt;

/// The kind of a queue pair.
// `enara-rdma` exports this type, so all that is public on it is stable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Service {
    /// RC: connected, acknowledged and in order, with every operation.
    #[default]
    Reliable,
    /// UC: connected, with sends and writes. A message with a lost packet is lost.
    Unreliable,
    /// UD: sends of up to one path MTU, to any peer. They may be lost.
    Datagram,
}

/// The operation that a packet belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are the standard's")]
pub enum Kind {
    Send,
    Write,
    ReadRequest,
    ReadResponse,
    Ack,
    AtomicAck,
    CompareSwap,
    FetchAdd,
    /// A congestion notification packet.
    Cnp,
    /// The multipath transport's probe of the path MTU, or the answer to one.
    MtuProbe,
    /// A part of a multipath packet that is too long for the path.
    Fragment,
}

/// The 32-bit header that the last packet of a message may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extra {
    /// Nothing.
    #[default]
    None,
    /// ImmDt: a value for the receiver's completion.
    Immediate,
    /// IETH: an rkey for the receiver to invalidate.
    Invalidate,
}

/// The range that an opcode is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum OpcodeSet {
    /// InfiniBand's own opcodes.
    Standard = 0,
    /// The [multipath transport](crate::multipath)'s, in the manufacturer-specific range.
    Multipath = 0xc0,
    /// The same, with a report in front of the payload.
    MultipathReport = 0xe0,
}

/// A valid opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode {
    /// The kind of queue pair.
    pub service: Service,
    /// The set of opcodes.
    pub set: OpcodeSet,
    /// The operation.
    pub kind: Kind,
    /// Whether the packet is the first of its message.
    pub first: bool,
    /// Whether the packet is the last of its message.
    pub last: bool,
    /// The ImmDt or IETH, if any.
    pub extra: Extra,
}

const CNP: u8 = 0x81;
const MTU_PROBE: u8 = 0xd8;
const FRAGMENT: u8 = 0xd9;

static OPCODES: [Option<Opcode>; 256] = {
    let (mut table, mut byte) = ([None; 256], 0);
    while byte < table.len() {
        table[byte] = Opcode::decode(byte as u8);
        byte += 1;
    }
    table
};

impl Opcode {
    /// A packet that is a whole message.
    #[inline(always)]
    pub const fn only(service: Service, kind: Kind) -> Self {
        let set = OpcodeSet::Standard;
        Self { service, set, kind, first: true, last: true, extra: Extra::None }
    }

    /// A packet of the multipath transport's own, with no report.
    pub const fn multipath(kind: Kind) -> Self {
        Self { set: OpcodeSet::Multipath, ..Self::only(Service::Reliable, kind) }
    }

    /// `None` for unsupported services and operations.
    #[inline(always)]
    pub fn from_byte(byte: u8) -> Option<Self> {
        OPCODES[usize::from(byte)]
    }

    /// The opcode as on the wire.
    #[inline(always)]
    pub fn byte(self) -> u8 {
        let (first, immediate) = (u8::from(self.first), u8::from(self.extra == Extra::Immediate));
        let place = if self.last { 2 + 2 * first + immediate } else { 1 - first };
        let operation = match self.kind {
            Kind::Send if self.extra == Extra::Invalidate => 22 + first,
            Kind::Send => place,
            Kind::Write => 6 + place,
            Kind::ReadRequest => 12,
            Kind::ReadResponse => 13 + if self.last { 2 + first } else { 1 - first },
            Kind::Ack => 17,
            Kind::AtomicAck => 18,
            Kind::CompareSwap => 19,
            Kind::FetchAdd => 20,
            Kind::Cnp => return CNP,
            Kind::MtuProbe => return MTU_PROBE,
            Kind::Fragment => return FRAGMENT,
        };
        match self.service {
            Service::Reliable => self.set as u8 | operation,
            Service::Unreliable => 0x20 | operation,
            Service::Datagram => 0x60 | operation,
        }
    }

    /// Whether the packet answers a request.
    #[inline(always)]
    pub fn is_response(self) -> bool {
        matches!(self.kind, Kind::ReadResponse | Kind::Ack | Kind::AtomicAck)
    }

    const fn decode(byte: u8) -> Option<Self> {
        let operation = byte & 0x1f;
        let service = match (byte >> 5, operation) {
            _ if byte == CNP => return Some(Self::only(Service::Reliable, Kind::Cnp)),
            _ if byte == MTU_PROBE => return Some(Self::multipath(Kind::MtuProbe)),
            _ if byte == FRAGMENT => return Some(Self::multipath(Kind::Fragment)),
            (0 | 6 | 7, _) => Service::Reliable,
            (1, ..12) => Service::Unreliable,
            (3, 4 | 5) => Service::Datagram,
            _ => return None,
        };
        let (kind, first, last, extra) = match operation {
            0..12 => {
                let (kind, place) =
                    (if operation < 6 { Kind::Send } else { Kind::Write }, operation % 6);
                let extra = if matches!(place, 3 | 5) { Extra::Immediate } else { Extra::None };
                (kind, matches!(place, 0 | 4 | 5), place >= 2, extra)
            }
            12 => (Kind::ReadRequest, true, true, Extra::None),
            13..17 => {
                (Kind::ReadResponse, matches!(operation, 13 | 16), operation >= 15, Extra::None)
            }
            17 => (Kind::Ack, true, true, Extra::None),
            18 => (Kind::AtomicAck, true, true, Extra::None),
            19 => (Kind::CompareSwap, true, true, Extra::None),
            20 => (Kind::FetchAdd, true, true, Extra::None),
            22 | 23 => (Kind::Send, operation == 23, true, Extra::Invalidate),
            _ => return None,
        };
        let set = match byte >> 5 {
            6 => OpcodeSet::Multipath,
            7 => OpcodeSet::MultipathReport,
            _ => OpcodeSet::Standard,
        };
        Some(Self { service, set, kind, first, last, extra })
    }
}

/// The customary name, such as `RC_WRITE_LAST_IMM`.
impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let service = match self.service {
            _ if self.set != OpcodeSet::Standard => "EXT",
            Service::Reliable => "RC",
            Service::Unreliable => "UC",
            Service::Datagram => "UD",
        };
        let (kind, has_parts) = match self.kind {
            Kind::Send => ("SEND", true),
            Kind::Write => ("WRITE", true),
            Kind::ReadRequest => ("READ_REQ", false),
            Kind::ReadResponse => ("READ_RESP", true),
            Kind::Ack => ("ACK", false),
            Kind::AtomicAck => ("ATOMIC_ACK", false),
            Kind::CompareSwap => ("CMP_SWAP", false),
            Kind::FetchAdd => ("FETCH_ADD", false),
            Kind::MtuProbe => ("MTU_PROBE", false),
            Kind::Fragment => ("FRAGMENT", false),
            Kind::Cnp => return f.pad("CNP"),
        };
        let part = match (self.first, self.last) {
            _ if !has_parts => "",
            (true, true) => "_ONLY",
            (true, false) => "_FIRST",
            (false, false) => "_MIDDLE",
            (false, true) => "_LAST",
        };
        let extra = match self.extra {
            Extra::None => "",
            Extra::Immediate => "_IMM",
            Extra::Invalidate => "_INV",
        };
        f.pad(&format!("{service}_{kind}{part}{extra}"))
    }
}
