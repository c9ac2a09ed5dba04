//! Reading and rewriting the kernel's route messages.

use std::net::IpAddr;

use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute as Attribute, RouteFlags, RouteMessage, RouteNextHopFlags,
};

/// The unit of a dumped route's lifetime.
const TICKS_PER_SECOND: u32 = 100;

/// One way out of a route.
pub struct Hop {
    pub index: u32,
    pub gateway: Option<IpAddr>,
}

/// The routes that compete for the same packets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    pub ipv6: bool,
    pub table: u32,
    /// `None` for a default route.
    pub prefix: Option<(IpAddr, u8)>,
}

/// The first attribute of a kind.
macro_rules! attribute {
    ($attributes:expr, $kind:path) => {
        $attributes.iter().find_map(|it| if let $kind(value) = it { Some(value) } else { None })
    };
}
pub(super) use attribute;

pub fn target(route: &RouteMessage) -> Target {
    let destination = attribute!(route.attributes, Attribute::Destination).and_then(ip);
    let table = attribute!(route.attributes, Attribute::Table).copied();
    Target {
        ipv6: route.header.address_family == AddressFamily::Inet6,
        table: table.unwrap_or(route.header.table.into()),
        prefix: destination.map(|it| (it, route.header.destination_prefix_length)),
    }
}

pub fn metric(route: &RouteMessage) -> u32 {
    attribute!(route.attributes, Attribute::Priority).copied().unwrap_or(0)
}

pub fn hops(route: &RouteMessage) -> Vec<Hop> {
    let hop = |index, attributes: &[Attribute]| Hop {
        index,
        gateway: attribute!(attributes, Attribute::Gateway).and_then(ip),
    };
    let only = attribute!(route.attributes, Attribute::Oif).map(|&it| hop(it, &route.attributes));
    let several = attribute!(route.attributes, Attribute::MultiPath).into_iter().flatten();
    only.into_iter().chain(several.map(|it| hop(it.interface_index, &it.attributes))).collect()
}

/// The route, much as `ip route` would show it.
pub fn describe(route: &RouteMessage) -> String {
    let Target { table, prefix, .. } = target(route);
    let prefix = prefix.map_or("default".into(), |(address, len)| format!("{address}/{len}"));
    let via = hops(route).into_iter().filter_map(|hop| Some(format!(" via {}", hop.gateway?)));
    format!("{prefix}{} table {table} metric {}", via.collect::<String>(), metric(route))
}

/// Turns a dumped route of interface `old` into a request to add it to interface `new`.
pub fn moved(mut route: RouteMessage, old: u32, new: u32) -> RouteMessage {
    let ipv6 = target(&route).ipv6;
    // The other flags report state, and the kernel refuses them in a request.
    route.header.flags &= RouteFlags::Onlink;
    route.attributes.retain_mut(|attribute| {
        match attribute {
            Attribute::Oif(index) => *index = new,
            Attribute::MultiPath(hops) => hops.retain_mut(|hop| {
                let ours = hop.interface_index == old;
                hop.flags &= RouteNextHopFlags::Onlink;
                if ours {
                    hop.interface_index = new;
                }
                // With the interface, IPv4 loses the whole route and IPv6 only its hops.
                ours || !ipv6
            }),
            Attribute::CacheInfo(info) if ipv6 && info.expires.cast_signed() > 0 => {
                *attribute = Attribute::Expires(info.expires.div_ceil(TICKS_PER_SECOND));
            }
            // A next-hop object goes with its interface, but the dump spells its contents out.
            Attribute::CacheInfo(_) | Attribute::NhId(_) => return false,
            _ => {}
        }
        true
    });
    route
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}
