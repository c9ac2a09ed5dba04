//! ICMP echo (RFC 792 and 4443), and IPv6 neighbour discovery (RFC 4861).

use std::net::{IpAddr, Ipv6Addr};

use enara_base::Packet;
use enara_base::frame::checksum::{self, fold, sum};

use crate::Mac;
use crate::neighbours::Neighbours;
use crate::routes::Routes;
use crate::wire::{self, ICMP, ICMPV6, IPV6, IPV6_END, Ip, field, put};

const ECHO_REPLY: u8 = 0;
const ECHO_REQUEST: u8 = 8;
const ECHO_REQUEST_V6: u8 = 128;
const ECHO_REPLY_V6: u8 = 129;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
/// No router has forwarded a packet that still has this hop limit.
const ON_LINK: u8 = 255;
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// Updates the neighbour cache from an ICMP message, and turns a request for us into its reply.
pub fn answer(packet: &mut Packet, own: &Routes, neighbours: &Neighbours) -> Option<()> {
    let ip = Ip::parse(packet)?;
    let [kind, code, ..] = *packet[ip.payload.clone()].first_chunk::<8>()?;
    let icmp = if ip.source.is_ipv4() { ICMP } else { ICMPV6 };
    if ip.protocol != icmp || code != 0 || !is_intact(packet, &ip) {
        return None;
    }
    match (icmp, kind) {
        (ICMP, ECHO_REQUEST) if checksum::is_valid(packet) => echo(packet, &ip, own, ECHO_REPLY),
        (ICMPV6, ECHO_REQUEST_V6) => echo(packet, &ip, own, ECHO_REPLY_V6),
        (ICMPV6, SOLICITATION | ADVERTISEMENT) => discover(packet, &ip, own, neighbours),
        _ => None,
    }
}

pub fn solicit(packet: &mut Packet, own: (Mac, Ipv6Addr), target: Ipv6Addr) -> Option<()> {
    let to = multicast(solicited_node(target));
    write(packet, own, to, [SOLICITATION, 0, SOURCE_MAC_OPTION], target)
}

/// The group that solicitations for `target` go to (RFC 4291, section 2.7.1).
pub fn solicited_node(target: Ipv6Addr) -> Ipv6Addr {
    let [.., a, b, c] = target.octets();
    [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c].into()
}

fn echo(frame: &mut [u8], ip: &Ip, own: &Routes, reply: u8) -> Option<()> {
    if !own.has(ip.destination) || !wire::is_unicast(ip.source) {
        return None;
    }
    wire::turn_around(frame, own.mac);
    frame[ip.payload.start] = reply;
    fill_checksum(frame, ip);
    Some(())
}

fn discover(packet: &mut Packet, ip: &Ip, own: &Routes, neighbours: &Neighbours) -> Option<()> {
    let message = &packet[ip.payload.clone()];
    let (target, options) = (Ipv6Addr::from(field(message, 8)?), message.get(24..)?);
    let IpAddr::V6(asker) = ip.source else { return None };
    if packet[wire::IPV6_HOP_LIMIT] != ON_LINK {
        return None;
    }
    let link_source = field(packet, 6)?;
    if message[0] == ADVERTISEMENT {
        let mac = mac_option(options, TARGET_MAC_OPTION).unwrap_or(link_source);
        neighbours.learn(target.into(), mac);
        return None;
    }
    if !own.has(target.into()) {
        return None;
    }
    // An unspecified source means duplicate address detection (RFC 4861, section 7.2.4).
    let (to, flags) = if asker.is_unspecified() {
        (multicast(ALL_NODES), OVERRIDE)
    } else {
        let mac = mac_option(options, SOURCE_MAC_OPTION).unwrap_or(link_source);
        neighbours.learn(asker.into(), mac);
        ((mac, asker), SOLICITED | OVERRIDE)
    };
    write(packet, (own.mac, target), to, [ADVERTISEMENT, flags, TARGET_MAC_OPTION], target)
}

fn mac_option(mut options: &[u8], wanted: u8) -> Option<Mac> {
    loop {
        match *options.first_chunk()? {
            [_, 0] => return None,
            [kind, 1] if kind == wanted => return field(options, 2),
            [_, words] => options = options.get(usize::from(words) * 8..)?,
        }
    }
}

fn multicast(group: Ipv6Addr) -> (Mac, Ipv6Addr) {
    (wire::group_mac(group.into()), group)
}

/// A solicitation or an advertisement, with our MAC as its one option.
fn write(
    packet: &mut Packet,
    from: (Mac, Ipv6Addr),
    to: (Mac, Ipv6Addr),
    [kind, flags, option]: [u8; 3],
    target: Ipv6Addr,
) -> Option<()> {
    let link: [&[u8]; _] = [&to.0, &from.0, &IPV6];
    let ip: [&[u8]; _] =
        [&[0x60, 0, 0, 0, 0, 32, ICMPV6, ON_LINK], &from.1.octets(), &to.1.octets()];
    let icmp: [&[u8]; _] =
        [&[kind, 0, 0, 0, flags, 0, 0, 0], &target.octets(), &[option, 1], &from.0];
    packet.clear();
    let mut parts = link.into_iter().chain(ip).chain(icmp);
    parts.try_for_each(|part| packet.extend_from_slice(part)).ok()?;
    let ip = Ip::parse(packet)?;
    fill_checksum(packet, &ip);
    Some(())
}

/// Whether the checksum of the ICMP or IGMP message in `frame` is right.
pub fn is_intact(frame: &[u8], ip: &Ip) -> bool {
    total(frame, ip) == u16::MAX
}

pub fn fill_checksum(frame: &mut [u8], ip: &Ip) {
    let at = ip.payload.start + 2;
    put(frame, at, [0, 0]);
    put(frame, at, (!total(frame, ip)).to_le_bytes());
}

/// The sum of all that the checksum covers, which is all ones if the checksum is right.
fn total(frame: &[u8], ip: &Ip) -> u16 {
    let pseudo_header = match ip.source {
        IpAddr::V4(_) => 0,
        IpAddr::V6(_) => {
            let rest = ip.payload.len() as u64 + u64::from(ICMPV6);
            sum(&frame[wire::IPV6_SOURCE..IPV6_END]) + (rest << 8)
        }
    };
    fold(pseudo_header + sum(&frame[ip.payload.clone()]))
}
