//! ARP for IPv4 over Ethernet (RFC 826).

use std::net::Ipv4Addr;

use enara_base::Packet;

use crate::Mac;
use crate::neighbours::Neighbours;
use crate::routes::Routes;
use crate::wire::{ARP, BROADCAST_MAC, ETHERTYPE, field, is_unicast_mac};

/// Ethernet and IPv4, and the lengths of their addresses.
const KINDS: [u8; 6] = [0, 1, 8, 0, 6, 4];
const REQUEST: [u8; 2] = [0, 1];
const REPLY: [u8; 2] = [0, 2];

type Party = (Mac, Ipv4Addr);

pub fn request(packet: &mut Packet, own: Party, target: Ipv4Addr) -> Option<()> {
    write(packet, BROADCAST_MAC, REQUEST, own, ([0; 6], target))
}

/// Updates the neighbour cache from an ARP frame, and turns a request for a local address into its
/// reply.
pub fn answer(packet: &mut Packet, own: &Routes, neighbours: &Neighbours) -> Option<()> {
    if field(packet, ETHERTYPE)? != ARP || field(packet, 14)? != KINDS {
        return None;
    }
    let sender: Party = (field(packet, 22)?, field(packet, 28)?.into());
    let target = Ipv4Addr::from(field(packet, 38)?);
    neighbours.learn(sender.1.into(), sender.0);
    if field(packet, 20)? != REQUEST || !own.has(target.into()) || !is_unicast_mac(sender.0) {
        return None;
    }
    write(packet, sender.0, REPLY, (own.mac, target), sender)
}

fn write(packet: &mut Packet, to: Mac, kind: [u8; 2], sender: Party, target: Party) -> Option<()> {
    let (from, about) = (sender.1.octets(), target.1.octets());
    let parts: [&[u8]; _] =
        [&to, &sender.0, &ARP, &KINDS, &kind, &sender.0, &from, &target.0, &about];
    packet.clear();
    parts.into_iter().try_for_each(|part| packet.extend_from_slice(part)).ok()
}
