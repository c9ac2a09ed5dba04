//! Requests to the kernel's routing netlink.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::link::LinkMessage;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

use super::{Network, Settings, route};

/// The network stack of the namespace that we run in.
pub struct Kernel;

impl Network for Kernel {
    fn settings(&self, index: u32) -> io::Result<Settings> {
        let (mut addresses, mut routes) = (Vec::new(), Vec::new());
        for request in [Message::GetAddress(<_>::default()), Message::GetRoute(<_>::default())] {
            for reply in ask(request, NLM_F_DUMP)? {
                match reply {
                    Message::NewAddress(address) => addresses.push(address),
                    Message::NewRoute(route) => routes.push(route),
                    _ => {}
                }
            }
        }
        Ok(Settings::pick(&link(index)?, addresses, routes))
    }

    fn way_out(&self, from: IpAddr, to: IpAddr) -> Option<u32> {
        let mut query = RouteMessage::default();
        let (family, bits) =
            if to.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
        query.header.address_family = family;
        (query.header.source_prefix_length, query.header.destination_prefix_length) = (bits, bits);
        query.attributes =
            vec![RouteAttribute::Source(from.into()), RouteAttribute::Destination(to.into())];
        match ask(Message::GetRoute(query), NLM_F_ACK).ok()?.pop()? {
            Message::NewRoute(answer) => route::hops(&answer).first().map(|hop| hop.index),
            _ => None,
        }
    }
}

pub fn link(index: u32) -> io::Result<LinkMessage> {
    let mut query = LinkMessage::default();
    query.header.index = index;
    match ask(Message::GetLink(query), NLM_F_ACK)?.pop() {
        Some(Message::NewLink(link)) => Ok(link),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

/// Sends one request, and gathers replies up to the end of the dump or the acknowledgement.
pub fn ask(request: Message, flags: u16) -> io::Result<Vec<Message>> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;

    let mut replies = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let reply = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get(reply.header.length.next_multiple_of(4) as usize..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(message) => replies.push(message),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(replies),
                _ => {}
            }
        }
    }
}
