//! IGMP and MLD on the wire: queries are read, and reports are written.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use enara_base::frame::checksum;
use enara_base::{NoRoom, Packet};

use crate::wire::{self, ICMPV6, IPV4, IPV6, Ip, field, number, put};
use crate::{Mac, icmp};

/// Every IPv4 host is a member, and never reports it.
pub const ALL_SYSTEMS: IpAddr = IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1));
/// The same for IPv6.
pub const ALL_NODES: IpAddr = IpAddr::V6(icmp::ALL_NODES);
/// This many records fit the smallest MTU of each family.
pub const MAX_RECORDS: usize = 60;

const IGMP: u8 = 2;
const HOP_BY_HOP: u8 = 0;
const IGMP_QUERY: u8 = 0x11;
const MLD_QUERY: u8 = 130;
/// The last byte of the link-local groups that routers listen to.
const ALL_ROUTERS: u8 = 2;
const REPORT_ROUTERS: u8 = 22;

const PAD1: u8 = 0;
const ROUTER_ALERT: u8 = 5;

/// MLDv1 is IGMPv2 for IPv6, and MLDv2 is IGMPv3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    IgmpV1,
    IgmpV2,
    IgmpV3,
}

/// What a report says of a group, by its record type. No record lists a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// MODE_IS_EXCLUDE.
    Member = 2,
    /// CHANGE_TO_INCLUDE_MODE.
    Left = 3,
    /// CHANGE_TO_EXCLUDE_MODE.
    Joined = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    pub version: Version,
    /// Unspecified in a General Query.
    pub group: IpAddr,
    pub max_response: Duration,
    /// The querier's Robustness Variable, or 0 if it gives none.
    pub robustness: u8,
}

impl Query {
    /// The query in `packet`, if it is valid and `accepts` its destination. Its sources are not
    /// kept: the answer for the whole group covers them (RFC 3376, section 9.1).
    pub fn parse(packet: &Packet, accepts: impl Fn(IpAddr) -> bool) -> Option<Self> {
        let mut ip = Ip::parse(packet)?;
        let (query, hop_limit) = match (ip.source, ip.protocol) {
            (IpAddr::V4(_), IGMP) if checksum::is_valid(packet) => {
                (Self::igmp(&packet[ip.payload.clone()])?, packet[wire::IPV4_TTL])
            }
            // RFC 3810, section 6.2.
            (IpAddr::V6(source), HOP_BY_HOP) if source.is_unicast_link_local() => {
                ip.payload.start += router_alert_len(&packet[ip.payload.clone()])?;
                (Self::mld(&packet[ip.payload.clone()])?, packet[wire::IPV6_HOP_LIMIT])
            }
            _ => return None,
        };
        // No router forwards to All Systems, so there alone the TTL need not show that the querier
        // is on the link.
        let is_on_link = hop_limit == 1 || ip.destination == ALL_SYSTEMS;
        let is_well_addressed = wire::is_unicast(ip.destination)
            || [ALL_SYSTEMS, ALL_NODES, query.group].contains(&ip.destination);
        (is_on_link && is_well_addressed && accepts(ip.destination) && icmp::is_intact(packet, &ip))
            .then_some(query)
    }

    /// The length tells the version (RFC 3376, section 7.1).
    fn igmp(message: &[u8]) -> Option<Self> {
        let [IGMP_QUERY, code] = *message.first_chunk()? else { return None };
        let group = field::<4>(message, 4)?.into();
        let (version, group, tenths, robustness) = match (message.len(), code) {
            (8, 0) => (Version::IgmpV1, Ipv4Addr::UNSPECIFIED.into(), 100, 0),
            (8, _) => (Version::IgmpV2, group, code.into(), 0),
            (len, _) if len >= 12 + 4 * number(message, 10)? => {
                (Version::IgmpV3, group, decode(code.into(), 4), message[8] & 7)
            }
            _ => return None,
        };
        Some(Self { version, group, max_response: Duration::from_millis(100 * tenths), robustness })
    }

    /// RFC 3810, section 8.1.
    fn mld(message: &[u8]) -> Option<Self> {
        let [MLD_QUERY] = *message.first_chunk()? else { return None };
        let (code, group) = (number(message, 4)? as u64, field::<16>(message, 8)?.into());
        let (version, millis, robustness) = match message.len() {
            24 => (Version::IgmpV2, code, 0),
            len if len >= 28 + 16 * number(message, 26)? => {
                (Version::IgmpV3, decode(code, 12), message[24] & 7)
            }
            _ => return None,
        };
        Some(Self { version, group, max_response: Duration::from_millis(millis), robustness })
    }
}

/// A Max Resp Code. With its top bit set, it has 3 bits of exponent and then a mantissa (RFC 3376,
/// section 4.1.1; RFC 3810, section 5.1.3).
fn decode(code: u64, mantissa_bits: u32) -> u64 {
    let implied = 1 << mantissa_bits;
    if code < 8 * implied {
        return code;
    }
    (implied | (code % implied)) << ((code >> mantissa_bits & 7) + 3)
}

/// The length of a Hop-by-Hop Options header that has a Router Alert and leads to ICMPv6.
fn router_alert_len(header: &[u8]) -> Option<usize> {
    let [ICMPV6, units] = *header.first_chunk()? else { return None };
    let len = (usize::from(units) + 1) * 8;
    let mut options = header.get(2..len)?;
    loop {
        match *options {
            [ROUTER_ALERT, 2, _, _, ..] => return Some(len),
            [PAD1, ..] => options = &options[1..],
            [_, skipped, ..] => options = options.get(2 + usize::from(skipped)..)?,
            _ => return None,
        }
    }
}

/// Writes a report from `from`, whose family the groups have. An older version's has one record.
pub fn write_report(
    packet: &mut Packet,
    (mac, from): (Mac, IpAddr),
    version: Version,
    records: &[(Record, IpAddr)],
) -> Option<()> {
    let &(record, group) = records.first()?;
    let routers = |last: u8| match from {
        IpAddr::V4(_) => IpAddr::from([224, 0, 0, last]),
        IpAddr::V6(_) => Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, last.into()).into(),
    };
    let (to, igmp_type, mld_type) = match (version, record) {
        (Version::IgmpV3, _) => (routers(REPORT_ROUTERS), 0x22, 143),
        (_, Record::Left) => (routers(ALL_ROUTERS), 0x17, 132),
        (Version::IgmpV2, _) => (group, 0x16, 131),
        (Version::IgmpV1, _) => (group, 0x12, 131),
    };
    write_headers(packet, (mac, from), to).ok()?;
    let start = packet.len();
    packet.extend_from_slice(&[if from.is_ipv4() { igmp_type } else { mld_type }, 0, 0, 0]).ok()?;
    write_body(packet, version, records).ok()?;

    let (len_at, counted_from) = match from {
        IpAddr::V4(_) => (wire::IPV4_LENGTH, wire::ETHERNET_END),
        IpAddr::V6(_) => (wire::IPV6_LENGTH, wire::IPV6_END),
    };
    let end = packet.len();
    put(packet, len_at, ((end - counted_from) as u16).to_be_bytes());
    checksum::fill(packet);
    let ip = Ip { payload: start..end, ..Ip::parse(packet)? };
    icmp::fill_checksum(packet, &ip);
    Some(())
}

/// With a hop limit of 1 and a Router Alert, as every version asks or allows.
fn write_headers(
    packet: &mut Packet,
    (mac, from): (Mac, IpAddr),
    to: IpAddr,
) -> Result<(), NoRoom> {
    let (ethertype, fixed, options): (_, &[u8], &[u8]) = if from.is_ipv4() {
        (IPV4, &[0x46, 0xc0, 0, 0, 0, 0, wire::DONT_FRAGMENT, 0, 1, IGMP, 0, 0], &[0x94, 4, 0, 0])
    } else {
        (IPV6, &[0x60, 0, 0, 0, 0, 0, HOP_BY_HOP, 1], &[ICMPV6, 0, ROUTER_ALERT, 2, 0, 0, 1, 0])
    };
    packet.clear();
    let parts: [&[u8]; _] = [&wire::group_mac(to), &mac, &ethertype, fixed];
    parts.into_iter().try_for_each(|part| packet.extend_from_slice(part))?;
    append_ip(packet, from)?;
    append_ip(packet, to)?;
    packet.extend_from_slice(options)
}

fn write_body(
    packet: &mut Packet,
    version: Version,
    records: &[(Record, IpAddr)],
) -> Result<(), NoRoom> {
    if version == Version::IgmpV3 {
        packet.extend_from_slice(&(records.len() as u32).to_be_bytes())?;
    }
    for &(record, group) in records {
        if version == Version::IgmpV3 {
            packet.extend_from_slice(&[record as u8, 0, 0, 0])?;
        } else if group.is_ipv6() {
            packet.append(4)?; // The Maximum Response Delay, and a reserved field.
        }
        append_ip(packet, group)?;
    }
    Ok(())
}

fn append_ip(packet: &mut Packet, ip: IpAddr) -> Result<(), NoRoom> {
    match ip {
        IpAddr::V4(ip) => packet.extend_from_slice(&ip.octets()),
        IpAddr::V6(ip) => packet.extend_from_slice(&ip.octets()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn response_codes_span_the_ranges_that_the_rfcs_give() {
        assert_eq!([0, 127, 128, 129, 255].map(|it| decode(it, 4)), [0, 127, 128, 136, 31_744]);
        assert_eq!([32_767, 32_768, 65_535].map(|it| decode(it, 12)), [32_767, 32_768, 8_387_584]);
    }
}
