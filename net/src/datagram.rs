//! Receiving UDP (RFC 768).

use std::net::{IpAddr, SocketAddr};

use enara_base::frame::checksum;
use enara_base::{Packet, PacketFlags, PacketInternals};

use crate::routes::Routes;
use crate::wire::{
    self, ETHERNET_END, IPV4, IPV4_END, Ip, PLAIN_IPV4, UDP, UDP_HEADER, field, number,
};

/// A UDP datagram with good checksums, still in the packet that it arrived in unless it came in
/// fragments.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    packet: &'a Packet,
    /// From the Ethernet header to the end of the UDP header.
    headers: &'a [u8],
    payload: &'a [u8],
}

impl<'a> Datagram<'a> {
    /// What the sender sent.
    #[inline(always)]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Who sent it.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        SocketAddr::new(self.ip(wire::IPV4_SOURCE, wire::IPV6_SOURCE), self.port(0))
    }

    /// Where it was sent: to one of the host's addresses, to a group, or to a broadcast address.
    #[inline]
    pub fn destination(&self) -> SocketAddr {
        SocketAddr::new(self.ip(wire::IPV4_DESTINATION, wire::IPV6_DESTINATION), self.port(2))
    }

    /// The whole frame, with its timestamp and RSS hash. Of fragments, it is the last to arrive.
    #[inline]
    pub fn packet(&self) -> &'a Packet {
        self.packet
    }

    #[inline(always)]
    pub(super) fn from_parts(packet: &'a Packet, headers: &'a [u8], payload: &'a [u8]) -> Self {
        Self { packet, headers, payload }
    }

    /// The fast path: IPv4 without options to `own`, with a checksum that the device verified.
    #[inline(always)]
    pub(super) fn plain(packet: &'a Packet, own: [u8; 4]) -> Option<Self> {
        const STATUS_FLAGS: PacketFlags = PacketFlags::TRANSPORT
            .union(PacketFlags::L3_ERROR)
            .union(PacketFlags::L4_ERROR)
            .union(PacketFlags::FRAGMENT)
            .union(PacketFlags::L4_CHECKED);
        let (headers, rest) = packet.split_first_chunk::<{ IPV4_END + UDP_HEADER }>()?;
        let udp_len = number(headers, IPV4_END + 4)?;
        let is_plain = packet.flags() & STATUS_FLAGS == PacketFlags::UDP | PacketFlags::L4_CHECKED
            && field(headers, wire::ETHERTYPE)? == IPV4
            && headers[ETHERNET_END] == PLAIN_IPV4
            && field(headers, wire::IPV4_DESTINATION)? == own
            && number(headers, wire::IPV4_LENGTH)? == udp_len + 20;
        let payload = rest.get(..udp_len.wrapping_sub(UDP_HEADER))?;
        is_plain.then_some(Self { packet, headers, payload })
    }

    /// Every other case. The search returns offsets, as they fit in registers.
    #[inline(always)]
    pub(super) fn any(packet: &'a Packet, own: &Routes) -> Option<Self> {
        let (start, end) = find_payload(packet, own)?;
        let (headers, payload) = packet.get(..end.into())?.split_at_checked(start.into())?;
        Some(Self { packet, headers, payload })
    }

    /// Where the UDP header starts in the frame.
    #[inline(always)]
    pub(super) fn udp_offset(&self) -> usize {
        self.headers.len() - UDP_HEADER
    }

    #[inline(always)]
    fn ip(&self, in_v4: usize, in_v6: usize) -> IpAddr {
        match field(self.headers, wire::ETHERTYPE) {
            Some(IPV4) => field::<4>(self.headers, in_v4).unwrap_or_default().into(),
            _ => field::<16>(self.headers, in_v6).unwrap_or_default().into(),
        }
    }

    #[inline(always)]
    fn port(&self, at: usize) -> u16 {
        u16::from_be_bytes(field(self.headers, self.udp_offset() + at).unwrap_or_default())
    }
}

#[cold]
fn find_payload(packet: &Packet, own: &Routes) -> Option<(u16, u16)> {
    // A feed to a group is as plain as one to the first address, and needs no more parsing.
    let to = field(packet, wire::IPV4_DESTINATION)?;
    if let Some(Datagram { headers, payload, .. }) = Datagram::plain(packet, to) {
        let (start, len) = (headers.len() as u16, payload.len() as u16);
        return own.accepts(to.into()).then_some((start, start + len));
    }
    let ip = Ip::parse(packet).filter(|ip| ip.protocol == UDP && own.accepts(ip.destination))?;
    let udp_len = number(&packet[ip.payload.clone()], 4)?;
    let is_sound = udp_len >= UDP_HEADER && udp_len == ip.payload.len();
    (is_sound && checksum::is_valid(packet))
        .then_some(((ip.payload.start + UDP_HEADER) as u16, ip.payload.end as u16))
}
