//! The base transport header and the extended headers behind it.

use super::{Extra, Kind, Opcode, Psn, Service, Syndrome};

/// The base transport header's length.
pub(super) const BASE: usize = 12;

/// The default partition, of which we are a full member.
const PARTITION: u16 = 0xffff;
const SOLICITED: u8 = 0x80;
const BACKWARD_CONGESTION: u32 = 1 << 30;
const ACK_REQUEST: u32 = 1 << 31;
const LOW_24: u32 = 0xff_ffff;

/// A range of a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// Where it starts.
    pub address: u64,
    /// The key that opens it.
    pub key: u32,
    /// Its length.
    pub len: u32,
}

/// All the transport headers of a packet. Fields that its opcode lacks are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the packet is.
    pub opcode: Opcode,
    /// The queue pair that it is for.
    pub qp: u32,
    /// Its sequence number.
    pub psn: Psn,
    /// Whether the sender wants an acknowledgement soon.
    pub ack_request: bool,
    /// Whether the receiver should be woken for it.
    pub solicited: bool,
    /// Whether the peer has seen congestion on our packets.
    pub congestion_echo: bool,
    /// The target of a read, an atomic or the first packet of a write.
    pub remote: Remote,
    /// What an atomic swaps in or adds, or the value that it found.
    pub operand: u64,
    /// What a compare-and-swap expects.
    pub compare: u64,
    /// The immediate, or the key to invalidate.
    pub extra: u32,
    /// A response's verdict.
    pub syndrome: Syndrome,
    /// A response's count of messages done.
    pub msn: u32,
    /// A datagram's key.
    pub queue_key: u32,
    /// The queue pair that a datagram came from.
    pub source_qp: u32,
}

/// Which extended headers an opcode has. They come in the order of the fields.
#[derive(Clone, Copy)]
struct Layout {
    datagram: bool,
    remote: bool,
    atomic: bool,
    ack: bool,
    found: bool,
    extra: bool,
    /// A CNP has 16 reserved bytes.
    reserved: bool,
}

impl Layout {
    #[inline(always)]
    fn of(opcode: Opcode) -> Self {
        let kind = opcode.kind;
        Self {
            datagram: opcode.service == Service::Datagram,
            remote: matches!(kind, Kind::Write | Kind::ReadRequest) && opcode.first,
            atomic: matches!(kind, Kind::CompareSwap | Kind::FetchAdd),
            ack: opcode.is_response() && (opcode.first || opcode.last),
            found: kind == Kind::AtomicAck,
            extra: opcode.extra != Extra::None,
            reserved: kind == Kind::Cnp,
        }
    }
}

impl Header {
    /// A header with no flags and no extended fields yet.
    #[inline]
    pub fn new(opcode: Opcode, qp: u32, psn: Psn) -> Self {
        Self {
            opcode,
            qp,
            psn,
            ack_request: false,
            solicited: false,
            congestion_echo: false,
            remote: Remote::default(),
            operand: 0,
            compare: 0,
            extra: 0,
            syndrome: Syndrome::Ack,
            msn: 0,
            queue_key: 0,
            source_qp: 0,
        }
    }

    /// The length on the wire.
    #[inline]
    pub fn size(&self) -> usize {
        let Layout { datagram, remote, atomic, ack, found, extra, reserved } =
            Layout::of(self.opcode);
        let parts =
            [(datagram | found, 8), (remote | reserved, 16), (atomic, 28), (ack, 4), (extra, 4)];
        parts.into_iter().fold(BASE, |size, (present, len)| size + usize::from(present) * len)
    }

    /// Splits a packet without its ICRC into headers and payload, with the padding removed.
    #[inline]
    pub(super) fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let mut bytes = Reader(packet);
        let [opcode, flags, partition @ ..] = bytes.take::<4>()?;
        let (opcode, qp, psn) = (Opcode::from_byte(opcode)?, bytes.u32()?, bytes.u32()?);
        if flags & 0xf != 0 || u16::from_be_bytes(partition) | 0x8000 != PARTITION {
            return None;
        }
        let mut header = Self::new(opcode, qp & LOW_24, Psn::new(psn.into()));
        header.solicited = flags & SOLICITED != 0;
        header.congestion_echo = qp & BACKWARD_CONGESTION != 0;
        header.ack_request = psn & ACK_REQUEST != 0;
        let layout = Layout::of(opcode);
        if layout.datagram {
            (header.queue_key, header.source_qp) = (bytes.u32()?, bytes.u32()? & LOW_24);
        }
        if layout.remote {
            header.remote = Remote { address: bytes.u64()?, key: bytes.u32()?, len: bytes.u32()? };
        }
        if layout.atomic {
            header.remote = Remote { address: bytes.u64()?, key: bytes.u32()?, len: 8 };
            (header.operand, header.compare) = (bytes.u64()?, bytes.u64()?);
        }
        if layout.ack {
            let word = bytes.u32()?;
            (header.syndrome, header.msn) =
                (Syndrome::from_byte((word >> 24) as u8)?, word & LOW_24);
        }
        if layout.found {
            header.operand = bytes.u64()?;
        }
        if layout.extra {
            header.extra = bytes.u32()?;
        }
        if layout.reserved {
            bytes.take::<16>()?;
        }
        let payload = bytes.0.get(..bytes.0.len().checked_sub(usize::from(flags >> 4 & 3))?)?;
        let may_have_payload = matches!(opcode.kind, Kind::Send | Kind::Write | Kind::ReadResponse);
        (packet.len().is_multiple_of(4) && (may_have_payload || payload.is_empty()))
            .then_some((header, payload))
    }

    /// Writes the headers at the start of `packet`, for a payload with `padding` bytes behind it.
    #[inline]
    pub(super) fn emit(&self, padding: usize, packet: &mut [u8]) -> Option<()> {
        let mut bytes = Writer(packet);
        let flags = if self.solicited { SOLICITED } else { 0 } | (padding as u8) << 4;
        let [high, low] = PARTITION.to_be_bytes();
        bytes.put([self.opcode.byte(), flags, high, low])?;
        bytes.put(
            (self.qp & LOW_24 | if self.congestion_echo { BACKWARD_CONGESTION } else { 0 })
                .to_be_bytes(),
        )?;
        bytes
            .put((self.psn.get() | if self.ack_request { ACK_REQUEST } else { 0 }).to_be_bytes())?;
        let layout = Layout::of(self.opcode);
        if layout.datagram {
            bytes.put(self.queue_key.to_be_bytes())?;
            bytes.put((self.source_qp & LOW_24).to_be_bytes())?;
        }
        if layout.remote || layout.atomic {
            bytes.put(self.remote.address.to_be_bytes())?;
            bytes.put(self.remote.key.to_be_bytes())?;
        }
        if layout.remote {
            bytes.put(self.remote.len.to_be_bytes())?;
        }
        if layout.ack {
            bytes.put((u32::from(self.syndrome.byte()) << 24 | self.msn & LOW_24).to_be_bytes())?;
        }
        if layout.atomic || layout.found {
            bytes.put(self.operand.to_be_bytes())?;
        }
        if layout.atomic {
            bytes.put(self.compare.to_be_bytes())?;
        }
        if layout.extra {
            bytes.put(self.extra.to_be_bytes())?;
        }
        if layout.reserved {
            bytes.put([0; 16])?;
        }
        Some(())
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline(always)]
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    #[inline(always)]
    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    #[inline(always)]
    fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_be_bytes)
    }
}

struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    #[inline(always)]
    fn put<const N: usize>(&mut self, value: [u8; N]) -> Option<()> {
        let (field, rest) = std::mem::take(&mut self.0).split_first_chunk_mut()?;
        (*field, self.0) = (value, rest);
        Some(())
    }
}
