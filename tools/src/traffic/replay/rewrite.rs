//! Readdresses an IP packet, and keeps its checksums good.

use std::net::IpAddr;

use enara_ena::frame::Headers;
use enara_ena::frame::checksum::{fold, sum};
use etherparse::{IpNumber, Ipv6ExtensionSlice, LaxNetSlice, LaxSlicedPacket};

use crate::units::Peer;

/// Makes `frame` come from `from` and go to `to`, or returns `None` if it is not IP of their family.
pub fn readdress(frame: &mut [u8], from: IpAddr, to: Peer) -> Option<()> {
    let headers = Headers::parse(frame).filter(|headers| headers.ipv6 == to.ip.is_ipv6())?;
    let transport = transport(frame);
    let mut change = replace(frame, headers.source.start, &octets(from));
    change += replace(frame, headers.destination.start, &octets(to.ip));
    // With a routing header, the first hop is not the destination that the checksum covers.
    replace(frame, headers.source.end, &octets(to.ip));
    if let Some((protocol, start)) = transport {
        let checksum_at = match protocol {
            IpNumber::UDP => Some(6),
            IpNumber::TCP => Some(16),
            IpNumber::IPV6_ICMP => Some(2),
            _ => None,
        };
        if let Some(at) = checksum_at.map(|at| start + at).filter(|at| at + 2 <= frame.len()) {
            if let Some(port) = to.port.filter(|_| protocol != IpNumber::IPV6_ICMP) {
                change += replace(frame, start + 2, &port.to_be_bytes());
            }
            adjust(&mut frame[at..at + 2], change, protocol);
        }
    }
    // A capture made on the sender has unfinished checksums, so those that can be are made afresh.
    enara::checksum::fill(frame);
    Some(())
}

/// The protocol above IP and where its header starts, unless that is in an earlier fragment.
fn transport(frame: &[u8]) -> Option<(IpNumber, usize)> {
    let net = LaxSlicedPacket::from_ethernet(frame).ok()?.net?;
    let is_later = match &net {
        LaxNetSlice::Ipv4(ip) => ip.header().fragments_offset().value() != 0,
        LaxNetSlice::Ipv6(ip) => ip.extensions().clone().into_iter().any(|extension| {
            matches!(extension, Ipv6ExtensionSlice::Fragment(it) if it.fragment_offset().value() != 0)
        }),
        LaxNetSlice::Arp(_) => return None,
    };
    let above = net.ip_payload_ref().filter(|_| !is_later)?;
    Some((above.ip_number, above.payload.as_ptr().addr().checked_sub(frame.as_ptr().addr())?))
}

/// Returns what the change adds to a sum over the frame.
fn replace(frame: &mut [u8], at: usize, new: &[u8]) -> u64 {
    let field = &mut frame[at..at + new.len()];
    let change = u64::from(!fold(sum(field))) + sum(new);
    field.copy_from_slice(new);
    change
}

/// RFC 1624, which needs none of the other fragments. In UDP, zero means that there is no checksum.
fn adjust(field: &mut [u8], change: u64, protocol: IpNumber) {
    let old = fold(sum(field));
    let new = match !fold(u64::from(!old) + change) {
        _ if protocol == IpNumber::UDP && old == 0 => 0,
        0 if protocol == IpNumber::UDP => u16::MAX,
        new => new,
    };
    field.copy_from_slice(&new.to_le_bytes());
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
