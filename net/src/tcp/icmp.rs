//! ICMP errors about a segment of ours (RFC 792, 1191 and 4443).

use std::net::SocketAddr;

use super::segment::FourTuple;
use crate::icmp;
use crate::wire::{self, ETHERNET_END, ICMP, ICMPV6, Ip, TCP, field};

const UNREACHABLE: u8 = 3;
const PORT_UNREACHABLE: u8 = 3;
const FRAGMENTATION_NEEDED: u8 = 4;
const UNREACHABLE_V6: u8 = 1;
const PORT_UNREACHABLE_V6: u8 = 4;
const PACKET_TOO_BIG: u8 = 2;

/// An ICMP error that quotes a TCP segment.
#[derive(Clone, Copy, Debug)]
pub struct IcmpError {
    pub(super) tuple: FourTuple,
    /// The quoted sequence number, which a forger would have to guess (RFC 5927 section 4.1).
    pub(super) seq: u32,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    TooBig { mtu: u32 },
    PortUnreachable,
    Unreachable,
}

impl IcmpError {
    /// The error in an untagged Ethernet frame, if its checksum is good.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let ip = Ip::parse(frame)?;
        let (&[kind, code, _, _, a, b, c, d], quoted) =
            frame[ip.payload.clone()].split_first_chunk()?;
        let kind = match (ip.protocol, ip.source.is_ipv4(), kind, code) {
            (ICMP, true, UNREACHABLE, FRAGMENTATION_NEEDED) => {
                Kind::TooBig { mtu: u16::from_be_bytes([c, d]).into() }
            }
            (ICMPV6, false, PACKET_TOO_BIG, _) => {
                Kind::TooBig { mtu: u32::from_be_bytes([a, b, c, d]) }
            }
            (ICMP, true, UNREACHABLE, PORT_UNREACHABLE)
            | (ICMPV6, false, UNREACHABLE_V6, PORT_UNREACHABLE_V6) => Kind::PortUnreachable,
            (ICMP, true, UNREACHABLE, _) | (ICMPV6, false, UNREACHABLE_V6, _) => Kind::Unreachable,
            _ => return None,
        };
        // We send no IP options and no extension headers, so the offsets are fixed.
        let at = |offset: usize| offset - ETHERNET_END;
        let (protocol, ours, theirs, tcp) = if ip.source.is_ipv4() {
            let address = |offset| field::<4>(quoted, at(offset)).map(Into::into);
            let (from, to) = (address(wire::IPV4_SOURCE)?, address(wire::IPV4_DESTINATION)?);
            (wire::IPV4_PROTOCOL, from, to, wire::IPV4_END)
        } else {
            let address = |offset| field::<16>(quoted, at(offset)).map(Into::into);
            let (from, to) = (address(wire::IPV6_SOURCE)?, address(wire::IPV6_DESTINATION)?);
            (wire::IPV6_NEXT_HEADER, from, to, wire::IPV6_END)
        };
        if quoted[at(protocol)] != TCP || ours != ip.destination || !icmp::is_intact(frame, &ip) {
            return None;
        }
        let port = |offset| field(quoted, at(tcp) + offset).map(u16::from_be_bytes);
        let tuple =
            FourTuple::new(SocketAddr::new(ours, port(0)?), SocketAddr::new(theirs, port(2)?));
        Some(Self { tuple, seq: u32::from_be_bytes(field(quoted, at(tcp) + 4)?), kind })
    }
}
