//! The headers of a stream with ranges of addresses or ports, a VLAN tag or a DSCP.
//!
//! Checksums are computed here and not offloaded. A payload is a stamp and zeros, so they take a few
//! additions at any size, where the driver would have to parse a tagged frame.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use enara::net::Mac;
use enara::{NoRoom, Packet};
use enara_base::frame::checksum::{fold, sum};

use crate::stamp::Words;

/// The EtherType of an 802.1Q tag.
pub const VLAN_TAG: [u8; 2] = [0x81, 0x00];
const UDP: u8 = 17;
const UDP_HEADER: usize = 8;
/// Ethernet with a tag, IPv6 and UDP.
const LONGEST: usize = 66;
const SHORTEST_IPV6: usize = 62;

/// The header fields that all frames of a stream share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marking {
    /// The 802.1Q tag's priority and VLAN id.
    pub tag: Option<u16>,
    /// From 0 to 63.
    pub dscp: u8,
    /// Or IPv6's hop limit.
    pub ttl: u8,
}

impl Default for Marking {
    fn default() -> Self {
        Self { tag: None, dscp: 0, ttl: 64 }
    }
}

/// Each flow's addresses and ports, and the headers around them.
#[derive(Debug)]
pub struct FlowTable {
    /// With zeros for the fields that vary.
    headers: [u8; LONGEST],
    len: usize,
    ip_sum: u64,
    udp_sum: u64,
    /// The bits of a group's address that go into its MAC address.
    group_bits: u32,
    first: u16,
    flows: Vec<Flow>,
}

/// Words as they lie in a frame. Of an IPv6 address, only the last varies.
#[derive(Clone, Copy, Debug, Default)]
struct Flow {
    source: u32,
    destination: u32,
    ports: u32,
}

impl FlowTable {
    /// `flows` are sources and destinations, numbered from `first`. They are of one family, and
    /// their addresses differ only in the last 32 bits. A group needs no `next_hop`.
    ///
    /// # Panics
    /// If there is no flow.
    pub fn new(
        own: Mac,
        next_hop: Mac,
        marking: Marking,
        first: u16,
        flows: &[[SocketAddr; 2]],
    ) -> Self {
        let ([from, to], Marking { tag, dscp, ttl }) = (flows[0].map(|it| it.ip()), marking);
        // RFC 1112, section 6.4, and RFC 2464, section 7.
        let (next_hop, group_bits) = match to {
            _ if !to.is_multicast() => (next_hop, [0; 4]),
            IpAddr::V4(_) => ([0x01, 0x00, 0x5e, 0, 0, 0], [0, 0x7f, 0xff, 0xff]),
            IpAddr::V6(_) => ([0x33, 0x33, 0, 0, 0, 0], [0xff; 4]),
        };
        let addresses = [from, to].map(|ip| [split(ip).0, vec![0; 4]].concat()).concat();
        let (ethertype, ip): (_, &[u8]) = match to {
            IpAddr::V4(_) => {
                ([0x08, 0x00], &[0x45, dscp << 2, 0, 0, 0, 0, 0x40, 0, ttl, UDP, 0, 0])
            }
            IpAddr::V6(_) => ([0x86, 0xdd], &[0x60 | dscp >> 2, dscp << 6, 0, 0, 0, 0, UDP, ttl]),
        };
        let tag = tag.map_or(Vec::new(), |tag| [VLAN_TAG, tag.to_be_bytes()].concat());
        let known = [&next_hop[..], &own, &tag, &ethertype, ip, &addresses].concat();
        let mut headers = [0; LONGEST];
        headers[..known.len()].copy_from_slice(&known);
        let flow = |[from, to]: &[SocketAddr; 2]| Flow {
            source: split(from.ip()).1,
            destination: split(to.ip()).1,
            ports: (u32::from(from.port()) << 16 | u32::from(to.port())).swap_bytes(),
        };
        Self {
            headers,
            len: known.len() + UDP_HEADER,
            ip_sum: sum(ip),
            udp_sum: sum(&addresses) + sum(&[0, UDP]),
            group_bits: u32::from_le_bytes(group_bits),
            first,
            flows: flows.iter().map(flow).collect(),
        }
    }

    pub(crate) fn header_len(&self) -> usize {
        self.len
    }

    pub(crate) fn numbers(&self) -> RangeInclusive<u16> {
        self.first..=self.first + (self.flows.len() - 1) as u16
    }

    pub(crate) fn set_next_hop(&mut self, next_hop: Mac) {
        self.headers[..next_hop.len()].copy_from_slice(&next_hop);
    }

    /// Writes the `N` bytes of headers, with checksums for a payload of `stamp` and zeros. Returns
    /// the payload, which is stale.
    #[inline(always)]
    pub(crate) fn write<'p, const N: usize>(
        &self,
        packet: &'p mut Packet,
        stamp: Words,
        len: usize,
    ) -> Result<&'p mut [u8], NoRoom> {
        let index = usize::from(stamp.flow().wrapping_sub(self.first));
        let Flow { source, destination, ports } =
            self.flows.get(index).copied().unwrap_or_default();
        packet.clear();
        let (headers, payload) = packet.append_stale(len + N)?.split_at_mut(N);
        headers.copy_from_slice(&self.headers[..N]);
        if self.group_bits != 0 {
            let mac = u32::from_le_bytes([0, 1, 2, 3].map(|at| self.headers[2 + at]));
            put(headers, 2, (mac | destination & self.group_bits).to_le_bytes());
        }

        let (udp, udp_len) = (N - UDP_HEADER, (UDP_HEADER + len) as u16);
        let addresses = u64::from(source) + u64::from(destination);
        if N >= SHORTEST_IPV6 {
            put(headers, udp - 36, udp_len.to_be_bytes());
            put(headers, udp - 20, source.to_le_bytes());
        } else {
            let ip_len = (udp_len + 20).swap_bytes();
            put(headers, udp - 18, ip_len.to_le_bytes());
            let checksum = !fold(self.ip_sum + addresses + u64::from(ip_len));
            put(headers, udp - 10, checksum.to_le_bytes());
            put(headers, udp - 8, source.to_le_bytes());
        }
        put(headers, udp - 4, destination.to_le_bytes());
        put(headers, udp, ports.to_le_bytes());
        put(headers, udp + 4, udp_len.to_be_bytes());

        // The length counts twice, as the pseudo-header has it too.
        let lengths = 2 * u64::from(udp_len.swap_bytes());
        let total = self.udp_sum + addresses + u64::from(ports) + lengths + sum(&stamp.to_bytes());
        let checksum = match !fold(total) {
            0 => u16::MAX, // Zero would mean "none".
            checksum => checksum,
        };
        put(headers, udp + 6, checksum.to_le_bytes());
        Ok(payload)
    }
}

/// An address without its last word, and that word.
fn split(ip: IpAddr) -> (Vec<u8>, u32) {
    match ip {
        IpAddr::V4(ip) => (Vec::new(), ip.to_bits().swap_bytes()),
        IpAddr::V6(ip) => (ip.octets()[..12].into(), (ip.to_bits() as u32).swap_bytes()),
    }
}

#[inline(always)]
fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}
