//! Counts UDP that is not delivered, by cause.

use std::net::IpAddr;

use enara_base::frame::Headers;
use enara_base::{Protocol, QueueCounters};

use crate::reassembly::Fragment;
use crate::routes::Routes;
use crate::wire::{ETHERNET_END, IPV6_END, UDP, field, number};

/// Counts a frame that is no valid datagram for this host, if it starts a datagram to a port that is
/// `ours`.
pub fn count(frame: &[u8], own: &Routes, counters: &QueueCounters, ours: impl Fn(u16) -> bool) {
    let Some(headers) = Headers::parse(frame).filter(|it| has_udp_header(frame, it)) else {
        return;
    };
    let port = number(frame, headers.network.end + headers.fragment_header + 2);
    let to = match headers.ipv6 {
        true => field::<16>(frame, headers.destination.start).map(IpAddr::from),
        false => field::<4>(frame, headers.destination.start).map(IpAddr::from),
    };
    let Some(to) = to.filter(|_| port.is_none_or(|port| ours(port as u16))) else { return };
    let has_extensions = headers.ipv6 && headers.network.end != IPV6_END;
    let counter = if headers.network.start != ETHERNET_END || has_extensions {
        &counters.rx_udp_unsupported
    } else if !own.accepts(to) {
        if to.is_multicast() { &counters.rx_udp_not_joined } else { &counters.rx_udp_other_host }
    } else if Fragment::parse(frame).is_some() {
        &counters.rx_udp_unread
    } else {
        &counters.rx_udp_errors
    };
    counter.add(1);
}

/// Of a datagram's fragments only the first has one, so the datagram counts once.
fn has_udp_header(frame: &[u8], headers: &Headers) -> bool {
    if let Some(transport) = headers.transport {
        return transport.protocol == Protocol::Udp;
    }
    let (protocol, offset, mask) = match (headers.ipv6, headers.fragment_header) {
        (false, _) => (headers.network.start + 9, headers.network.start + 6, 0x1fff),
        (true, 0) => return false,
        (true, _) => (headers.network.end, headers.network.end + 2, 0xfff8),
    };
    frame.get(protocol) == Some(&UDP) && number(frame, offset).is_some_and(|it| it & mask == 0)
}
