//! What the kernel knows of this machine's addresses, and of the routes from them.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use enara_rdma_proto::wire::PORT;
use nix::net::if_::InterfaceFlags;
use rustix::net::sockopt;

use super::sys::interface_mtu;

/// How long an answer is used, and the most that are kept.
const LIFETIME: Duration = Duration::from_secs(1);
const CAPACITY: usize = 4096;

/// An address that only a default route leads to (RFC 5737).
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 0);

/// The addresses of the interfaces that are up, except link-local ones. The source of the default
/// route is first, then IPv4 comes before IPv6, and loopback is last.
pub fn machine_addresses() -> Vec<IpAddr> {
    let main = ask(None, ELSEWHERE.into()).ok().map(|hop| hop.source);
    let mut addresses: Vec<_> = interfaces().map(|(ip, _)| ip).collect();
    addresses.sort_by_key(|&ip| (Some(ip) != main, ip.is_loopback(), ip.is_ipv6(), ip));
    addresses.dedup();
    if addresses.is_empty() {
        addresses.push(Ipv4Addr::LOCALHOST.into());
    }
    addresses
}

/// The name of the interface that has `address`.
pub fn interface_of(address: IpAddr) -> Option<String> {
    let has_it = |ip: IpAddr| ip == address || (ip.is_loopback() && address.is_loopback());
    interfaces().find(|&(ip, _)| has_it(ip)).map(|(_, name)| name)
}

/// The MTU of the interface that has `address`.
pub(super) fn link_mtu(address: IpAddr) -> Option<usize> {
    interface_mtu(UnixDatagram::unbound().ok()?.as_fd(), &interface_of(address)?).ok()
}

fn interfaces() -> impl Iterator<Item = (IpAddr, String)> {
    let all = nix::ifaddrs::getifaddrs().into_iter().flatten();
    all.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP)).filter_map(|entry| {
        let address = entry.address?;
        let v6 =
            address.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local());
        let ip = address.as_sockaddr_in().map(|it| it.ip().into()).or(v6.map(IpAddr::V6))?;
        Some((ip, entry.interface_name))
    })
}

/// The start of a route.
#[derive(Clone, Copy)]
pub(crate) struct FirstHop {
    pub source: IpAddr,
    /// The least of the interface's MTU, the route's, and what ICMP has reported.
    pub mtu: usize,
}

#[derive(Default)]
pub(crate) struct Routes(HashMap<(Option<IpAddr>, IpAddr), (Instant, FirstHop)>);

impl Routes {
    /// The route to `to`, from an address of the kernel's choice unless one is given.
    pub fn get(&mut self, from: Option<IpAddr>, to: IpAddr) -> io::Result<FirstHop> {
        if let Some(&(_, hop)) = self.0.get(&(from, to)).filter(|it| it.0.elapsed() < LIFETIME) {
            return Ok(hop);
        } else if self.0.len() == CAPACITY {
            self.0.clear();
        }
        ask(from, to).inspect(|&hop| _ = self.0.insert((from, to), (Instant::now(), hop)))
    }
}

/// Connecting a UDP socket looks the route up, and sends nothing.
fn ask(from: Option<IpAddr>, to: IpAddr) -> io::Result<FirstHop> {
    let any =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((from.unwrap_or(any), 0))?;
    socket.connect((to, PORT))?;
    let mtu = if to.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) };
    // qemu-user lacks the option, which leaves the link's MTU as the bound.
    Ok(FirstHop { source: socket.local_addr()?.ip(), mtu: mtu.unwrap_or(u32::MAX) as usize })
}
