//! Sending UDP.

use std::net::{IpAddr, SocketAddr};

use enara_base::{NoRoom, Packet};

use crate::Mac;
use crate::wire::{
    self, DONT_FRAGMENT, IPV4, IPV4_END, IPV6, IPV6_END, PLAIN_IPV4, UDP, UDP_HEADER, put,
};

const OVER_IPV4: usize = IPV4_END + UDP_HEADER;
const OVER_IPV6: usize = IPV6_END + UDP_HEADER;

/// The Ethernet, IP and UDP headers for one destination, from `Host::udp_template` or
/// `Host::multicast_template`.
///
/// Writing them to a packet leaves room for the payload, which the program fills in place. The
/// checksums are filled in when the packet is sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UdpTemplate {
    headers: [u8; OVER_IPV6],
    ipv6: bool,
    source: SocketAddr,
}

impl UdpTemplate {
    /// `source` and `to` are of one family.
    pub(super) fn new(
        own: Mac,
        next_hop: Mac,
        source: SocketAddr,
        to: SocketAddr,
        hop_limit: u8,
    ) -> Self {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let (ethertype, ip): (_, &[u8]) = match to {
            SocketAddr::V4(_) => {
                (IPV4, &[PLAIN_IPV4, 0, 0, 0, 0, 0, DONT_FRAGMENT, 0, hop_limit, UDP, 0, 0])
            }
            SocketAddr::V6(_) => (IPV6, &[0x60, 0, 0, 0, 0, 0, UDP, hop_limit]),
        };
        let addresses = [octets(source.ip()), octets(to.ip())].concat();
        let ports = [source.port(), to.port()].map(u16::to_be_bytes);
        let known =
            [&next_hop[..], &own, &ethertype, ip, &addresses, ports.as_flattened()].concat();
        let mut headers = [0; OVER_IPV6];
        headers[..known.len()].copy_from_slice(&known);
        Self { headers, ipv6: to.is_ipv6(), source }
    }

    /// The address and port that datagrams come from.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        self.source
    }

    /// The bytes of a frame that come before its payload: 42 over IPv4, and 62 over IPv6.
    #[inline]
    pub fn header_len(&self) -> usize {
        if self.ipv6 { OVER_IPV6 } else { OVER_IPV4 }
    }

    /// Replaces whatever `packet` held with a datagram of `len` zero bytes, and returns those.
    ///
    /// # Errors
    /// If they do not fit. The packet is then empty.
    #[inline(always)]
    pub fn write<'p>(&self, packet: &'p mut Packet, len: usize) -> Result<&'p mut [u8], NoRoom> {
        self.write_from(packet, self.source.port(), len)
    }

    /// As [`UdpTemplate::write`], from another source port.
    ///
    /// # Errors
    /// As for [`UdpTemplate::write`].
    #[inline(always)]
    pub fn write_from<'p>(
        &self,
        packet: &'p mut Packet,
        source_port: u16,
        len: usize,
    ) -> Result<&'p mut [u8], NoRoom> {
        let payload = self.write_stale_from(packet, source_port, len)?;
        payload.fill(0);
        Ok(payload)
    }

    /// As [`UdpTemplate::write_from`], but the payload is **whatever an earlier frame left in the
    /// buffer**. Overwrite it all, or that frame's contents go out on the wire.
    ///
    /// # Errors
    /// As for [`UdpTemplate::write`].
    #[inline(always)]
    pub fn write_stale_from<'p>(
        &self,
        packet: &'p mut Packet,
        source_port: u16,
        len: usize,
    ) -> Result<&'p mut [u8], NoRoom> {
        if self.ipv6 {
            self.write_headers::<OVER_IPV6>(packet, source_port, len)
        } else {
            self.write_headers::<OVER_IPV4>(packet, source_port, len)
        }
    }

    #[inline(always)]
    fn write_headers<'p, const N: usize>(
        &self,
        packet: &'p mut Packet,
        source_port: u16,
        len: usize,
    ) -> Result<&'p mut [u8], NoRoom> {
        packet.clear();
        packet.request_checksums();
        let (headers, payload) = packet.append_stale(len.saturating_add(N))?.split_at_mut(N);
        headers.copy_from_slice(&self.headers[..N]);
        // No buffer is so large that these overflow.
        let udp_len = (UDP_HEADER + len) as u16;
        match N {
            OVER_IPV4 => put(headers, wire::IPV4_LENGTH, (udp_len + 20).to_be_bytes()),
            _ => put(headers, wire::IPV6_LENGTH, udp_len.to_be_bytes()),
        }
        put(headers, N - UDP_HEADER, source_port.to_be_bytes());
        put(headers, N - UDP_HEADER + 4, udp_len.to_be_bytes());
        Ok(payload)
    }
}
