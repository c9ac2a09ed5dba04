//! Field offsets in an untagged Ethernet frame.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use crate::Mac;

pub const ETHERNET_END: usize = 14;
pub const IPV4_END: usize = ETHERNET_END + 20;
pub const IPV6_END: usize = ETHERNET_END + 40;
pub const UDP_HEADER: usize = 8;

pub const ETHERTYPE: usize = 12;
pub const IPV4_LENGTH: usize = 16;
pub const IPV4_IDENTIFICATION: usize = 18;
pub const IPV4_FRAGMENT: usize = 20;
pub const IPV4_TTL: usize = 22;
pub const IPV4_PROTOCOL: usize = 23;
pub const IPV4_SOURCE: usize = 26;
pub const IPV4_DESTINATION: usize = 30;
pub const IPV6_LENGTH: usize = 18;
pub const IPV6_NEXT_HEADER: usize = 20;
pub const IPV6_HOP_LIMIT: usize = 21;
pub const IPV6_SOURCE: usize = 22;
pub const IPV6_DESTINATION: usize = 38;

pub const IPV4: [u8; 2] = [0x08, 0x00];
pub const ARP: [u8; 2] = [0x08, 0x06];
pub const IPV6: [u8; 2] = [0x86, 0xdd];
/// Version 4, and a header with no options.
pub const PLAIN_IPV4: u8 = 0x45;
/// In the first byte of IPv4's fragment field.
pub const DONT_FRAGMENT: u8 = 0x40;
/// In that whole field: More Fragments, and the offset.
pub const IS_FRAGMENT: usize = 0x3fff;
/// That of the packets that we send.
pub const HOP_LIMIT: u8 = 64;

pub const BROADCAST_MAC: Mac = [0xff; 6];

pub const ICMP: u8 = 1;
#[cfg(feature = "tcp")]
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;

/// The header of an IP packet that is not cut short.
pub struct Ip {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// Within the frame.
    pub payload: Range<usize>,
}

impl Ip {
    /// `None` for an IPv4 fragment. An IPv6 one has the Fragment header as its protocol.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let is_whole = number(frame, IPV4_FRAGMENT)? & IS_FRAGMENT == 0;
        Self::parse_any(frame).filter(|ip| is_whole || ip.source.is_ipv6())
    }

    pub fn parse_any(frame: &[u8]) -> Option<Self> {
        let ip = match field(frame, ETHERTYPE)? {
            IPV4 => Self::parse_v4(frame.first_chunk()?)?,
            IPV6 => Self::parse_v6(frame.first_chunk()?)?,
            _ => return None,
        };
        frame.get(ip.payload.clone()).map(|_| ip)
    }

    fn parse_v4(header: &[u8; IPV4_END]) -> Option<Self> {
        let first = header[ETHERNET_END];
        if !(PLAIN_IPV4..=0x4f).contains(&first) {
            return None;
        }
        let start = ETHERNET_END + usize::from(first & 0xf) * 4;
        Some(Self {
            source: field::<4>(header, IPV4_SOURCE)?.into(),
            destination: field::<4>(header, IPV4_DESTINATION)?.into(),
            protocol: header[IPV4_PROTOCOL],
            payload: start..ETHERNET_END + number(header, IPV4_LENGTH)?,
        })
    }

    fn parse_v6(header: &[u8; IPV6_END]) -> Option<Self> {
        (header[ETHERNET_END] >> 4 == 6).then_some(Self {
            source: field::<16>(header, IPV6_SOURCE)?.into(),
            destination: field::<16>(header, IPV6_DESTINATION)?.into(),
            protocol: header[IPV6_NEXT_HEADER],
            payload: IPV6_END..IPV6_END + number(header, IPV6_LENGTH)?,
        })
    }
}

#[inline(always)]
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// A 16-bit field in network order.
#[inline(always)]
pub fn number(bytes: &[u8], at: usize) -> Option<usize> {
    field(bytes, at).map(|bytes| u16::from_be_bytes(bytes).into())
}

#[inline(always)]
pub fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}

/// Swaps the `N` bytes at `at` with the `N` after them.
#[inline(always)]
pub fn swap<const N: usize>(bytes: &mut [u8], at: usize) {
    let (first, second) = bytes[at..at + 2 * N].split_at_mut(N);
    first.swap_with_slice(second);
}

/// Addresses an IP frame to its sender. No checksum changes.
#[inline(always)]
pub fn turn_around(frame: &mut [u8], own: Mac) {
    frame.copy_within(6..12, 0);
    put(frame, 6, own);
    match field(frame, ETHERTYPE) {
        Some(IPV4) => swap::<4>(frame, IPV4_SOURCE),
        _ => swap::<16>(frame, IPV6_SOURCE),
    }
}

/// Whether one host, and only one, can have this address.
#[inline(always)]
pub fn is_unicast(ip: IpAddr) -> bool {
    !(ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST)
}

/// The Ethernet address of a multicast group (RFC 1112, section 6.4; RFC 2464, section 7).
pub fn group_mac(group: IpAddr) -> Mac {
    match group {
        IpAddr::V4(group) => {
            let [_, b, c, d] = group.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}

#[inline(always)]
pub fn is_unicast_mac(mac: Mac) -> bool {
    mac[0] & 1 == 0
}
