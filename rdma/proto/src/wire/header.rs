//! The base transport header (BTH, IBTA 9.2) and the extended transport headers (IBTA 9.3).

use super::{Extra, Kind, Opcode, OpcodeSet, Psn, Service, Syndrome};

/// The length of the BTH.
pub const BTH_LEN: usize = 12;

/// The default P_Key, with full membership.
const DEFAULT_PKEY: u16 = 0xffff;
const SOLICITED: u8 = 0x80;
const BECN: u32 = 1 << 30;
const ACK_REQUEST: u32 = 1 << 31;
const LOW_24: u32 = 0xff_ffff;

/// A range of a peer's memory, as in the RETH (IBTA 9.3.3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The virtual address.
    pub address: u64,
    /// The rkey.
    pub key: u32,
    /// The DMA length.
    pub len: u32,
}

impl Remote {
    /// The range without its first `bytes`.
    #[inline]
    pub fn skip(self, bytes: u32) -> Self {
        let address = self.address.wrapping_add(bytes.into());
        Self { address, len: self.len.saturating_sub(bytes), ..self }
    }
}

/// All the transport headers of a packet. Fields that its opcode lacks are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// BTH: the opcode.
    pub opcode: Opcode,
    /// BTH: the destination QP.
    pub qp: u32,
    /// BTH: the PSN.
    pub psn: Psn,
    /// BTH: AckReq.
    pub ack_request: bool,
    /// BTH: the solicited event bit.
    pub solicited: bool,
    /// BTH: BECN.
    pub congestion_echo: bool,
    /// The RETH, or the address and rkey of the AtomicETH.
    pub remote: Remote,
    /// AtomicETH: the swap or add data. AtomicAckETH: the original value.
    pub operand: u64,
    /// AtomicETH: the compare data.
    pub compare: u64,
    /// The ImmDt, or the IETH's rkey.
    pub extra: u32,
    /// AETH: the syndrome.
    pub syndrome: Syndrome,
    /// AETH: the message sequence number.
    pub msn: u32,
    /// DETH: the Q_Key.
    pub queue_key: u32,
    /// DETH: the source QP.
    pub source_qp: u32,
}

/// The extended header between the BTH and any ImmDt or IETH.
#[derive(Clone, Copy)]
enum Extension {
    None,
    Deth,
    Reth,
    AtomicEth,
    Aeth,
    /// An AETH and then the AtomicAckETH.
    AtomicAckEth,
    /// A CNP's 16 bytes.
    Reserved,
}

impl Extension {
    #[inline(always)]
    fn of(opcode: Opcode) -> Self {
        match opcode.kind {
            Kind::Send if opcode.service == Service::Datagram => Self::Deth,
            Kind::Write | Kind::ReadRequest if opcode.first => Self::Reth,
            Kind::CompareSwap | Kind::FetchAdd => Self::AtomicEth,
            Kind::Ack | Kind::ReadResponse if opcode.first || opcode.last => Self::Aeth,
            Kind::AtomicAck => Self::AtomicAckEth,
            Kind::Cnp => Self::Reserved,
            _ => Self::None,
        }
    }

    #[inline(always)]
    fn size(self) -> usize {
        match self {
            Self::None => 0,
            Self::Aeth => 4,
            Self::Deth => 8,
            Self::AtomicAckEth => 12,
            Self::Reth | Self::Reserved => 16,
            Self::AtomicEth => 28,
        }
    }
}

impl Header {
    /// A header with no flags and no extended fields yet.
    #[inline(always)]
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
    #[inline(always)]
    pub fn size(&self) -> usize {
        BTH_LEN
            + Extension::of(self.opcode).size()
            + if self.opcode.extra == Extra::None { 0 } else { 4 }
    }

    /// Splits a packet without its ICRC into headers and payload, with the padding removed.
    #[inline(always)]
    pub(crate) fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let mut bytes = Reader(packet);
        let [opcode, flags, partition @ ..] = bytes.take::<4>()?;
        let (opcode, qp, psn) = (Opcode::from_byte(opcode)?, bytes.u32()?, bytes.u32()?);
        if flags & 0xf != 0 || u16::from_be_bytes(partition) | 0x8000 != DEFAULT_PKEY {
            return None;
        }
        let mut header = Self::new(opcode, qp & LOW_24, Psn::new(psn.into()));
        header.solicited = flags & SOLICITED != 0;
        header.congestion_echo = qp & BECN != 0;
        header.ack_request = psn & ACK_REQUEST != 0;
        match Extension::of(opcode) {
            Extension::None => {}
            Extension::Deth => {
                header.queue_key = bytes.u32()?;
                header.source_qp = bytes.u32()? & LOW_24;
            }
            Extension::Reth => {
                header.remote =
                    Remote { address: bytes.u64()?, key: bytes.u32()?, len: bytes.u32()? }
            }
            Extension::AtomicEth => {
                header.remote = Remote { address: bytes.u64()?, key: bytes.u32()?, len: 8 };
                header.operand = bytes.u64()?;
                header.compare = bytes.u64()?;
            }
            Extension::Aeth => (header.syndrome, header.msn) = bytes.ack()?,
            Extension::AtomicAckEth => {
                ((header.syndrome, header.msn), header.operand) = (bytes.ack()?, bytes.u64()?)
            }
            Extension::Reserved => _ = bytes.take::<16>()?,
        }
        if opcode.extra != Extra::None {
            header.extra = bytes.u32()?;
        }
        let payload = bytes.0.get(..bytes.0.len().checked_sub(usize::from(flags >> 4 & 3))?)?;
        let may_have_payload = matches!(
            opcode.kind,
            Kind::Send | Kind::Write | Kind::ReadResponse | Kind::MtuProbe | Kind::Fragment
        ) || opcode.set == OpcodeSet::MultipathReport;
        (packet.len().is_multiple_of(4) && (may_have_payload || payload.is_empty()))
            .then_some((header, payload))
    }

    /// Writes the headers at the start of `packet`, for a payload with `padding` bytes behind it.
    #[inline(always)]
    pub(crate) fn emit(&self, padding: usize, packet: &mut [u8]) -> Option<()> {
        let mut bytes = Writer(packet);
        let flags = if self.solicited { SOLICITED } else { 0 } | (padding as u8) << 4;
        let [high, low] = DEFAULT_PKEY.to_be_bytes();
        bytes.put([self.opcode.byte(), flags, high, low])?;
        bytes
            .put((self.qp & LOW_24 | if self.congestion_echo { BECN } else { 0 }).to_be_bytes())?;
        bytes
            .put((self.psn.get() | if self.ack_request { ACK_REQUEST } else { 0 }).to_be_bytes())?;
        let ack = || (u32::from(self.syndrome.byte()) << 24 | self.msn & LOW_24).to_be_bytes();
        let (address, key) = (self.remote.address.to_be_bytes(), self.remote.key.to_be_bytes());
        match Extension::of(self.opcode) {
            Extension::None => {}
            Extension::Deth => {
                _ = bytes
                    .put(self.queue_key.to_be_bytes())?
                    .put((self.source_qp & LOW_24).to_be_bytes())?
            }
            Extension::Reth => {
                _ = bytes.put(address)?.put(key)?.put(self.remote.len.to_be_bytes())?
            }
            Extension::AtomicEth => {
                _ = bytes
                    .put(address)?
                    .put(key)?
                    .put(self.operand.to_be_bytes())?
                    .put(self.compare.to_be_bytes())?
            }
            Extension::Aeth => _ = bytes.put(ack())?,
            Extension::AtomicAckEth => _ = bytes.put(ack())?.put(self.operand.to_be_bytes())?,
            Extension::Reserved => _ = bytes.put([0; 16])?,
        }
        if self.opcode.extra != Extra::None {
            bytes.put(self.extra.to_be_bytes())?;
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

    #[inline(always)]
    fn ack(&mut self) -> Option<(Syndrome, u32)> {
        let word = self.u32()?;
        Some((Syndrome::from_byte((word >> 24) as u8)?, word & LOW_24))
    }
}

struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    #[inline(always)]
    fn put<const N: usize>(&mut self, value: [u8; N]) -> Option<&mut Self> {
        let (field, rest) = std::mem::take(&mut self.0).split_first_chunk_mut()?;
        *field = value;
        self.0 = rest;
        Some(self)
    }
}
