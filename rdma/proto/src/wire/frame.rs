//! RoCEv2 frames (IBTA annex A17): the Ethernet, IP and UDP headers around a transport packet, and
//! the ICRC (IBTA 7.8.1).
//!
//! The ICRC covers eight bytes of ones and then everything from the IP header on, with the fields
//! that routers change set to ones. A receiver writes those ones into the frame, so that the CRC is
//! one pass. A sender caches the CRC of its outer headers, which depends only on the length.

use std::cell::Cell;
use std::net::IpAddr;

use crc32fast::Hasher;

use super::Header;
use super::header::BTH_LEN;

/// RoCEv2's UDP port.
pub const PORT: u16 = 4791;

/// The length of an 802.1Q tag.
pub const VLAN_TAG: usize = 4;

pub(super) const ETHERNET: usize = 14;
pub(super) const IPV4_END: usize = ETHERNET + 20;
pub(super) const IPV6_END: usize = ETHERNET + 40;
pub(super) const UDP: usize = 8;
pub(super) const ICRC: usize = 4;
/// Where the ICRC starts: the eight bytes in front of the IP header.
pub(super) const COVERED: usize = ETHERNET - 8;

pub(super) const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
pub(super) const ETHERTYPE_IPV6: [u8; 2] = [0x86, 0xdd];
pub(super) const ETHERTYPE_VLAN: [u8; 2] = [0x81, 0x00];
pub(super) const PROTOCOL_UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;
const HOP_LIMIT: u8 = 64;
const ECN_CAPABLE: u8 = 0b10;
pub(super) const ECN_CONGESTED: u8 = 0b11;

/// The two ends of a stream of frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The sender's address.
    pub from: IpAddr,
    /// The receiver's address, of the same family.
    pub to: IpAddr,
    /// The UDP source port, which picks the path through the network.
    pub source_port: u16,
    /// The sender's Ethernet address.
    pub from_mac: [u8; 6],
    /// The next hop's Ethernet address.
    pub to_mac: [u8; 6],
}

impl Route {
    /// A route whose Ethernet addresses are the kernel's affair.
    pub fn of_socket(from: IpAddr, source_port: u16, to: IpAddr) -> Self {
        Self { from, to, source_port, from_mac: [0; 6], to_mac: [0; 6] }
    }
}

/// The marks by which a network sorts packets into classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Marks {
    /// IP's traffic class, whose high six bits are the DSCP. The ECN bits are ignored.
    pub traffic_class: u8,
    /// The VLAN priority (PCP), from 0 to 7. Verbs calls it the service level.
    pub priority: u8,
}

impl Marks {
    /// The DS field, which declares the packet ECN-capable.
    pub fn ds_field(self) -> u8 {
        self.traffic_class & !ECN_CONGESTED | ECN_CAPABLE
    }

    /// The 802.1Q tag that carries the priority and names no VLAN.
    pub fn priority_tag(self) -> [u8; VLAN_TAG] {
        [ETHERTYPE_VLAN[0], ETHERTYPE_VLAN[1], self.priority << 5, 0]
    }
}

/// The Ethernet, IP and UDP headers of a [`Route`], complete except for their lengths.
#[derive(Clone, Debug)]
pub struct HeaderTemplate {
    bytes: [u8; IPV6_END + UDP],
    ipv6: bool,
    /// The IPv4 header's sum without its length.
    partial_sum: u32,
    /// The length of the last frame, and its CRC up to the BTH.
    last: Cell<(usize, u32)>,
}

impl HeaderTemplate {
    /// The most bytes in front of the BTH.
    pub const MAX_SIZE: usize = IPV6_END + UDP;

    /// An IPv4 address beside an IPv6 one is taken as mapped.
    pub fn new(route: &Route) -> Self {
        let mut bytes = [0; Self::MAX_SIZE];
        let mut at = 0;
        let mut put = |field: &[u8]| {
            bytes[at..at + field.len()].copy_from_slice(field);
            at += field.len();
        };
        put(&route.to_mac);
        put(&route.from_mac);
        let ipv6 = if let (IpAddr::V4(from), IpAddr::V4(to)) = (route.from, route.to) {
            // The id is 0, which is also what Linux gives a datagram from an unconnected socket.
            put(&ETHERTYPE_IPV4);
            put(&[0x45, ECN_CAPABLE, 0, 0, 0, 0, DONT_FRAGMENT, 0, HOP_LIMIT, PROTOCOL_UDP, 0, 0]);
            put(&from.octets());
            put(&to.octets());
            false
        } else {
            put(&ETHERTYPE_IPV6);
            put(&[0x60, ECN_CAPABLE << 4, 0, 0, 0, 0, PROTOCOL_UDP, HOP_LIMIT]);
            put(&gid(route.from));
            put(&gid(route.to));
            true
        };
        put(&route.source_port.to_be_bytes());
        put(&PORT.to_be_bytes());
        Self { partial_sum: ipv4_sum(&bytes), last: Cell::new((0, 0)), bytes, ipv6 }
    }

    /// Sets the DSCP, which the ICRC does not cover.
    pub fn set_traffic_class(&mut self, marks: Marks) {
        let (field, ip) = (marks.ds_field(), &mut self.bytes[ETHERNET..]);
        let start = if self.ipv6 { [0x60 | field >> 4, field << 4] } else { [0x45, field] };
        ip[..2].copy_from_slice(&start);
        self.partial_sum = ipv4_sum(&self.bytes);
    }

    /// A frame around a datagram from a socket, which had this IPv4 id.
    pub(super) fn enclose(mut self, datagram: &[u8], id: u8) -> Vec<u8> {
        if !self.ipv6 {
            self.bytes[ETHERNET + 5] = id;
            self.partial_sum = ipv4_sum(&self.bytes);
        }
        let mut frame = [&self.bytes[..self.size()], datagram].concat();
        self.write_outer(&mut frame, self.size() + datagram.len());
        frame
    }

    #[inline]
    pub(super) fn is_ipv6(&self) -> bool {
        self.ipv6
    }

    /// Moves to another path through the network.
    pub fn set_source_port(&mut self, port: u16) {
        let at = self.size() - UDP;
        self.bytes[at..at + 2].copy_from_slice(&port.to_be_bytes());
        self.last.take();
    }

    /// The bytes in front of the BTH.
    #[inline]
    pub fn size(&self) -> usize {
        UDP + if self.ipv6 { IPV6_END } else { IPV4_END }
    }

    /// The bytes behind a payload of `len`: its padding and the ICRC.
    #[inline]
    pub fn trailer_size(len: usize) -> usize {
        len.wrapping_neg() % 4 + ICRC
    }

    /// Writes the headers and trailer of a frame whose payload is `len` bytes long.
    ///
    /// `frame` has room for the outer headers, `header`, the start of the payload, which is in
    /// place, and the trailer. `spliced` is the rest of the payload, which the device gathers
    /// before the trailer.
    #[inline(always)]
    pub fn emit(
        &self,
        header: &Header,
        len: usize,
        frame: &mut [u8],
        spliced: &[u8],
    ) -> Option<()> {
        let (total, padding) = (frame.len() + spliced.len(), Self::trailer_size(len) - ICRC);
        self.write_outer(frame, total)?;
        let packet = frame.get_mut(self.size()..)?;
        header.emit(padding, packet)?;
        append_icrc(self.outer_crc(total), packet, spliced, padding)
    }

    /// The CRC up to the BTH of a frame that is `total` bytes long.
    #[inline(always)]
    pub(super) fn outer_crc(&self, total: usize) -> u32 {
        if self.last.get().0 != total {
            self.resize(total);
        }
        self.last.get().1
    }

    #[inline(never)]
    fn resize(&self, total: usize) {
        let mut start = [0; Self::MAX_SIZE + BTH_LEN];
        self.write_outer(&mut start, total).and_then(|()| mask(&mut start, self.ipv6));
        self.last.set((total, crc32fast::hash(&start[COVERED..self.size()])));
    }

    /// Writes the outer headers of a frame that is `total` bytes long.
    #[inline(always)]
    pub fn write_outer(&self, frame: &mut [u8], total: usize) -> Option<()> {
        let udp_len = (total.checked_sub(self.size() - UDP)? as u16).to_be_bytes();
        if self.ipv6 {
            let out = frame.first_chunk_mut()?;
            *out = self.bytes;
            out[ETHERNET + 4..][..2].copy_from_slice(&udp_len);
            out[IPV6_END + 4..][..2].copy_from_slice(&udp_len);
        } else {
            let out = frame.first_chunk_mut::<{ IPV4_END + UDP }>()?;
            let ip_len = (total - ETHERNET) as u16;
            let sum = self.partial_sum + u32::from(ip_len);
            let checksum = !(sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16;
            out.copy_from_slice(&self.bytes[..IPV4_END + UDP]);
            out[ETHERNET + 2..][..2].copy_from_slice(&ip_len.to_be_bytes());
            out[ETHERNET + 10..][..2].copy_from_slice(&checksum.to_be_bytes());
            out[IPV4_END + 4..][..2].copy_from_slice(&udp_len);
        }
        Some(())
    }
}

fn ipv4_sum(frame: &[u8]) -> u32 {
    let words = frame[ETHERNET..IPV4_END].as_chunks().0;
    words.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum()
}

/// Fills in the padding and the ICRC at the end of `packet`, which starts at the BTH. `spliced`
/// goes in front of the padding.
#[inline(always)]
pub(super) fn append_icrc(
    outer_crc: u32,
    packet: &mut [u8],
    spliced: &[u8],
    padding: usize,
) -> Option<()> {
    let (head, trailer) = packet.split_at_mut_checked(packet.len().checked_sub(padding + ICRC)?)?;
    let variant = std::mem::replace(head.get_mut(VARIANT)?, 0xff);
    let mut crc = Hasher::new_with_initial(outer_crc);
    crc.update(head);
    head[VARIANT] = variant;
    if !spliced.is_empty() {
        crc.update(spliced);
    }
    if padding > 0 {
        *trailer.first_chunk_mut()? = [0; ICRC];
        crc.update(&trailer[..padding]);
    }
    *trailer.last_chunk_mut()? = crc.finalize().to_le_bytes();
    Some(())
}

/// The GID of an IP address.
pub fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The BTH byte with FECN and BECN, which switches may change.
pub(super) const VARIANT: usize = 4;

/// Sets what the ICRC ignores to ones, and returns what the [`VARIANT`] byte was.
#[inline(always)]
pub(super) fn mask(frame: &mut [u8], ipv6: bool) -> Option<u8> {
    let udp_on = if ipv6 {
        let start = frame.first_chunk_mut::<{ IPV6_END + UDP + BTH_LEN }>()?;
        start[COVERED..ETHERNET + 4].fill(0xff);
        start[ETHERNET] = 0x6f;
        start[ETHERNET + 7] = 0xff; // The hop limit.
        &mut start[IPV6_END..]
    } else {
        let start = frame.first_chunk_mut::<{ IPV4_END + UDP + BTH_LEN }>()?;
        start[COVERED..ETHERNET].fill(0xff);
        start[ETHERNET + 1] = 0xff; // The TOS.
        start[ETHERNET + 8] = 0xff; // The TTL.
        start[ETHERNET + 10..][..2].fill(0xff);
        &mut start[IPV4_END..]
    };
    udp_on[6..UDP].fill(0xff);
    Some(std::mem::replace(&mut udp_on[UDP + VARIANT], 0xff))
}
