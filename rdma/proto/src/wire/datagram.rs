//! RoCE packets on a UDP socket, where the kernel writes and hides headers that the ICRC covers.
//!
//! All of those are known except the IPv4 id. GSO numbers the segments of a call from 0, so a sender
//! knows it. A multipath packet repeats it in the BTH's reserved bits, for the receiver.

use std::net::IpAddr;

use crc32fast::Hasher;

use super::frame::{ICRC, VARIANT, append_icrc};
use super::icrc::id_effect;
use super::ip_id::{IpIds, MAX_SEGMENTS};
use super::{Header, HeaderTemplate, Invalid, OpcodeSet, Route, RxPacket};

/// The BTH byte that has AckReq and seven reserved bits.
const RESERVED: usize = 8;

static ID_EFFECTS: [u32; MAX_SEGMENTS] = {
    let (mut table, mut id) = ([0; MAX_SEGMENTS], 0);
    while id < MAX_SEGMENTS {
        table[id] = id_effect(id as u8);
        id += 1;
    }
    table
};

/// As [`HeaderTemplate::emit`], for a `packet` that starts at the BTH and is segment `id` of its call.
#[inline]
pub fn seal_datagram(
    template: &HeaderTemplate,
    id: u8,
    header: &Header,
    len: usize,
    packet: &mut [u8],
    spliced: &[u8],
) -> Option<()> {
    let padding = HeaderTemplate::trailer_size(len) - ICRC;
    header.emit(padding, packet)?;
    if header.opcode.set != OpcodeSet::Standard {
        *packet.get_mut(RESERVED)? |= id;
    }
    append_icrc(outer_crc(template, packet.len() + spliced.len(), id), packet, spliced, padding)
}

/// The frame that carried a datagram, as far as a socket shows it.
pub fn enclose(route: &Route, datagram: &[u8]) -> Vec<u8> {
    HeaderTemplate::new(route).enclose(datagram, stated_id(datagram).unwrap_or(0))
}

#[inline]
fn outer_crc(template: &HeaderTemplate, datagram: usize, id: u8) -> u32 {
    let effect = if template.is_ipv6() { 0 } else { ID_EFFECTS[usize::from(id) % MAX_SEGMENTS] };
    template.outer_crc(template.size() + datagram) ^ effect
}

#[inline]
fn stated_id(datagram: &[u8]) -> Option<u8> {
    let is_multipath = *datagram.first()? >= OpcodeSet::Multipath as u8;
    is_multipath.then_some(datagram.get(RESERVED)? % MAX_SEGMENTS as u8)
}

/// Checks the ICRC of datagrams, and parses them.
#[derive(Clone, Debug)]
pub struct DatagramParser {
    ids: IpIds,
    route: Route,
    template: HeaderTemplate,
}

impl Default for DatagramParser {
    fn default() -> Self {
        let nowhere = IpAddr::from([0; 4]);
        let route = Route::of_socket(nowhere, 0, nowhere);
        Self { ids: IpIds::new(), template: HeaderTemplate::new(&route), route }
    }
}

impl DatagramParser {
    /// Sets where the next datagrams come from.
    #[inline]
    pub fn set_route(&mut self, route: Route) {
        if route != self.route {
            self.route = route;
            self.template = HeaderTemplate::new(&route);
        }
    }

    /// `congested` is whether the datagram came with ECN's CE mark.
    #[inline]
    pub fn parse<'a>(
        &mut self,
        datagram: &'a mut [u8],
        congested: bool,
    ) -> Result<RxPacket<'a>, Invalid> {
        let id = stated_id(datagram);
        let outer = outer_crc(&self.template, datagram.len(), id.unwrap_or(0));
        let (packet, icrc) = datagram.split_last_chunk_mut::<ICRC>().ok_or(Invalid::Malformed)?;
        let variant = std::mem::replace(packet.get_mut(VARIANT).ok_or(Invalid::Malformed)?, 0xff);
        let mut crc = Hasher::new_with_initial(outer);
        crc.update(packet);
        packet[VARIANT] = variant;
        let difference = crc.finalize() ^ u32::from_le_bytes(*icrc);
        let is_good = match self.route.from {
            IpAddr::V4(from) if id.is_none() => self.ids.accepts(from, difference, packet.len()),
            _ => difference == 0,
        };
        if !is_good {
            return Err(Invalid::BadIcrc);
        }
        let (header, payload) = Header::parse(packet).ok_or(Invalid::Malformed)?;
        Ok(RxPacket { route: self.route, congested, header, payload })
    }
}
