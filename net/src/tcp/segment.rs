//! Reading a segment (RFC 9293 section 3.1).

use std::hash::{Hash, Hasher};
use std::iter;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use enara_base::frame::{Headers, checksum};
use enara_base::{Packet, PacketFlags, PacketInternals, Protocol, Timestamp};

use crate::Mac;
use crate::wire::{self, ETHERNET_END, IPV4, IPV4_END, PLAIN_IPV4, TCP, field, number};

/// The length of a header with no options.
pub const HEADER: usize = 20;

pub const END_OF_OPTIONS: u8 = 0;
pub const NOP: u8 = 1;
pub const MSS: u8 = 2;
pub const WINDOW_SCALE: u8 = 3;
pub const SACK_PERMITTED: u8 = 4;
pub const SACK: u8 = 5;
pub const TIMESTAMPS: u8 = 8;

/// How nearly every stack starts the timestamps option (RFC 7323 appendix A).
pub const ALIGNED_TIMESTAMPS: [u8; 4] = [NOP, NOP, TIMESTAMPS, 10];
/// The length of the option, so aligned.
pub const TIMESTAMPS_LEN: usize = 12;

/// The ECN field's value for congestion experienced (RFC 3168 section 5).
const CE: u8 = 3;

bitflags::bitflags! {
    /// The control bits. URG is left out: urgent data is read like any other (RFC 6093).
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// No more data from the sender.
        const FIN = 0x01;
        /// Synchronize sequence numbers.
        const SYN = 0x02;
        /// Reset the connection.
        const RST = 0x04;
        /// Push.
        const PSH = 0x08;
        /// The acknowledgement number is significant.
        const ACK = 0x10;
        /// ECN-Echo.
        const ECE = 0x40;
        /// Congestion window reduced.
        const CWR = 0x80;
    }
}

/// An IPv6 address, or an IPv4 one mapped into IPv6. Its bytes lie in two words, which are quicker to
/// move and compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address(pub [u64; 2]);

impl Address {
    const MAPPED: u64 = 0xffff_0000;

    #[inline(always)]
    fn ipv4(octets: [u8; 4]) -> Self {
        Self([0, Self::MAPPED | u64::from(u32::from_le_bytes(octets)) << 32])
    }

    #[inline(always)]
    fn ipv6(octets: [u8; 16]) -> Self {
        let bits = u128::from_le_bytes(octets);
        Self([bits as u64, (bits >> 64) as u64])
    }

    #[inline(always)]
    pub fn is_ipv4(self) -> bool {
        self.0[0] == 0 && self.0[1] as u32 == Self::MAPPED as u32
    }

    #[inline(always)]
    pub fn ipv4_octets(self) -> [u8; 4] {
        ((self.0[1] >> 32) as u32).to_le_bytes()
    }

    #[inline(always)]
    pub fn ipv6_octets(self) -> [u8; 16] {
        (u128::from(self.0[1]) << 64 | u128::from(self.0[0])).to_le_bytes()
    }

    pub fn with_port(self, port: u16) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.ipv6_octets()).to_canonical(), port)
    }
}

/// A connection's addresses and ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FourTuple {
    pub(super) local_ip: Address,
    pub(super) remote_ip: Address,
    pub(super) local_port: u16,
    pub(super) remote_port: u16,
}

impl FourTuple {
    /// The two addresses are of one family.
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        let [local_ip, remote_ip] = [local, remote].map(|end| match end.ip() {
            IpAddr::V4(ip) => Address::ipv4(ip.octets()),
            IpAddr::V6(ip) => Address::ipv6(ip.octets()),
        });
        Self { local_ip, remote_ip, local_port: local.port(), remote_port: remote.port() }
    }

    /// Our end.
    pub fn local(&self) -> SocketAddr {
        self.local_ip.with_port(self.local_port)
    }

    /// The peer's end.
    pub fn remote(&self) -> SocketAddr {
        self.remote_ip.with_port(self.remote_port)
    }

    #[inline(always)]
    pub(super) fn is_ipv4(&self) -> bool {
        self.local_ip.is_ipv4()
    }

    /// The bytes of an IP header and a TCP header, with no options.
    pub(super) fn header_len(&self) -> u16 {
        HEADER as u16 + if self.is_ipv4() { 20 } else { 40 }
    }
}

impl Hash for FourTuple {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        for word in [self.local_ip.0, self.remote_ip.0].as_flattened() {
            state.write_u64(*word);
        }
        state.write_u32(u32::from(self.local_port) << 16 | u32::from(self.remote_port));
    }
}

/// The timestamps option (RFC 7323 section 3.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timestamps {
    /// TSval.
    pub value: u32,
    /// TSecr.
    pub echo: u32,
}

/// What a SYN offers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub mss: Option<u16>,
    pub window_shift: Option<u8>,
    pub sack: bool,
    pub ecn: bool,
}

/// A segment that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    /// The connection that it is for.
    pub tuple: FourTuple,
    /// SEG.SEQ.
    pub seq: u32,
    /// SEG.ACK.
    pub ack: u32,
    /// The control bits.
    pub flags: Flags,
    /// SEG.WND, not yet scaled.
    pub window: u16,
    /// The data.
    pub payload: &'a [u8],
    pub(super) timestamps: Option<Timestamps>,
    /// Whether a router marked it with ECN.
    pub(super) is_marked: bool,
    /// When its packet arrived.
    pub(super) arrived: Option<Timestamp>,
    /// All the options, unless there is none but `timestamps`.
    options: &'a [u8],
    frame: &'a [u8],
}

impl<'a> Segment<'a> {
    /// The segment in a received packet, if its checksums are good.
    #[inline(always)]
    pub fn of(packet: &'a Packet) -> Option<Self> {
        let is_verified =
            packet.checksum_verified() && !packet.flags().contains(PacketFlags::L3_ERROR);
        let segment = Self::parse(packet).filter(|_| is_verified || checksum::is_valid(packet))?;
        Some(Self { arrived: packet.timestamp(), ..segment })
    }

    /// The segment in an untagged Ethernet frame. Checksums are not looked at.
    #[inline(always)]
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let ip = match Ip::plain(frame) {
            Some(ip) => ip,
            None => Ip::any(frame)?,
        };
        let (header, rest) = ip.payload.split_first_chunk::<HEADER>()?;
        let options_len = (usize::from(header[12] >> 4) * 4).checked_sub(HEADER)?;
        let (mut options, payload) = rest.split_at_checked(options_len)?;
        let timestamps = match options.strip_prefix(&ALIGNED_TIMESTAMPS) {
            Some(body) if options.len() == TIMESTAMPS_LEN => {
                options = &[];
                Timestamps::read(body)
            }
            _ => find_option(options, TIMESTAMPS).and_then(Timestamps::read),
        };
        Some(Self {
            tuple: FourTuple {
                local_ip: ip.destination,
                remote_ip: ip.source,
                remote_port: u16::from_be_bytes(field(header, 0)?),
                local_port: u16::from_be_bytes(field(header, 2)?),
            },
            seq: u32::from_be_bytes(field(header, 4)?),
            ack: u32::from_be_bytes(field(header, 8)?),
            flags: Flags::from_bits_truncate(header[13]),
            window: u16::from_be_bytes(field(header, 14)?),
            payload,
            timestamps,
            is_marked: ip.ecn == CE,
            arrived: None,
            options,
            frame,
        })
    }

    /// SEG.LEN: the sequence numbers that it takes. A SYN and a FIN take one each.
    #[inline(always)]
    pub(super) fn sequence_len(&self) -> u64 {
        self.payload.len() as u64
            + u64::from(self.has(Flags::SYN))
            + u64::from(self.has(Flags::FIN))
    }

    #[inline(always)]
    pub(super) fn has(&self, flags: Flags) -> bool {
        self.flags.contains(flags)
    }

    /// The peer, or the router that it came through.
    pub(super) fn last_hop(&self) -> Mac {
        field(self.frame, 6).unwrap_or_default()
    }

    /// Whether it may have SACK blocks.
    #[inline(always)]
    pub(super) fn has_options(&self) -> bool {
        !self.options.is_empty()
    }

    /// The left and right edges of its SACK blocks (RFC 2018 section 3).
    pub(super) fn sack_blocks(&self) -> impl Iterator<Item = [u32; 2]> {
        let (edges, _) = find_option(self.options, SACK).unwrap_or_default().as_chunks::<4>();
        edges.as_chunks::<2>().0.iter().map(|block| block.map(u32::from_be_bytes))
    }

    /// What it offers, as a SYN or a SYN-ACK.
    pub(super) fn offer(&self) -> Offer {
        /// RFC 7323 section 2.3.
        const MAX_SHIFT: u8 = 14;
        let find = |kind| find_option(self.options, kind);
        // RFC 3168 section 6.1.1: a SYN asks with both bits, and a SYN-ACK agrees with ECE alone.
        let ecn = if self.has(Flags::ACK) { Flags::ECE } else { Flags::ECE | Flags::CWR };
        Offer {
            mss: find(MSS).and_then(|body| body.try_into().ok()).map(u16::from_be_bytes),
            window_shift: find(WINDOW_SCALE).and_then(|it| Some(MAX_SHIFT.min(*it.first()?))),
            sack: find(SACK_PERMITTED).is_some(),
            ecn: self.flags & (Flags::ECE | Flags::CWR) == ecn,
        }
    }
}

impl Timestamps {
    #[inline(always)]
    fn read(body: &[u8]) -> Option<Self> {
        let (value, echo) = (field(body, 0)?, field(body, 4)?);
        Some(Self { value: u32::from_be_bytes(value), echo: u32::from_be_bytes(echo) })
    }
}

/// The 64-bit sequence number that is nearest to `near` and has these low bits.
#[inline(always)]
pub fn extend(low: u32, near: u64) -> u64 {
    near.wrapping_add_signed(low.wrapping_sub(near as u32).cast_signed().into())
}

/// A 64-bit initial sequence number, high enough that `extend` never goes below zero.
pub fn initial(low: u32) -> u64 {
    1 << 32 | u64::from(low)
}

/// Whether one wrapping 32-bit timestamp or sequence number is before another.
#[inline(always)]
pub fn is_before(earlier: u32, later: u32) -> bool {
    earlier.wrapping_sub(later).cast_signed() < 0
}

/// The body of the first option of a kind. A malformed option ends the list.
fn find_option(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    let mut all = iter::from_fn(|| {
        while let [NOP, rest @ ..] = options {
            options = rest;
        }
        let &[kind, len] = options.first_chunk().filter(|[kind, _]| *kind != END_OF_OPTIONS)?;
        let body = options.get(2..len.into())?;
        options = &options[len.into()..];
        Some((kind, body))
    });
    all.find_map(|(kind, body)| (kind == wanted).then_some(body))
}

/// What TCP needs of an IP packet.
struct Ip<'a> {
    source: Address,
    destination: Address,
    ecn: u8,
    payload: &'a [u8],
}

impl<'a> Ip<'a> {
    /// IPv4 with no options.
    #[inline(always)]
    fn plain(frame: &'a [u8]) -> Option<Self> {
        let header = frame.first_chunk::<IPV4_END>()?;
        let is_plain = field(header, wire::ETHERTYPE)? == IPV4
            && header[ETHERNET_END] == PLAIN_IPV4
            && header[wire::IPV4_PROTOCOL] == TCP
            && number(header, wire::IPV4_FRAGMENT)? & 0x3fff == 0;
        let address = |at| field(header, at).map(Address::ipv4);
        is_plain.then_some(Self {
            source: address(wire::IPV4_SOURCE)?,
            destination: address(wire::IPV4_DESTINATION)?,
            ecn: header[ETHERNET_END + 1] & CE,
            payload: frame.get(IPV4_END..ETHERNET_END + number(header, wire::IPV4_LENGTH)?)?,
        })
    }

    #[cold]
    fn any(frame: &'a [u8]) -> Option<Self> {
        let headers = Headers::parse(frame).filter(|it| it.network.start == ETHERNET_END)?;
        headers.transport.filter(|transport| transport.protocol == Protocol::Tcp)?;
        let address = |at| match headers.ipv6 {
            // A mapped address on the wire must not pass for IPv4 (RFC 4942 section 2.2).
            true => field(frame, at).map(Address::ipv6).filter(|ip| !ip.is_ipv4()),
            false => field(frame, at).map(Address::ipv4),
        };
        Some(Self {
            source: address(headers.source.start)?,
            destination: address(headers.destination.start)?,
            ecn: frame[ETHERNET_END + 1] >> if headers.ipv6 { 4 } else { 0 } & CE,
            payload: frame.get(headers.network.end..headers.end)?,
        })
    }
}
