//! How rdma_cm puts two socket addresses in a request (IBTA annex A11).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::layout::IpHeader;

/// A set of ports. The value is what precedes the port in a service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PortSpace {
    /// For connections, which a REQ asks for.
    Tcp = 0x106,
    /// For UD queue pairs, which a SIDR_REQ asks for.
    Udp = 0x111,
}

impl PortSpace {
    /// The service id of one of its ports.
    pub fn service_id(self, port: u16) -> u64 {
        (self as u64) << 16 | u64::from(port)
    }
}

/// The client and the listener, if the request is rdma_cm's and for `space`.
pub(super) fn parse(
    space: PortSpace,
    service_id: u64,
    ip: &IpHeader,
) -> Option<(SocketAddr, SocketAddr)> {
    let address = |bytes: [u8; 16]| match ip.ip_version >> 4 {
        4 => Some(Ipv4Addr::from_bits(u128::from_be_bytes(bytes) as u32).into()),
        6 => Some(Ipv6Addr::from(bytes).to_canonical()),
        _ => None,
    };
    let port = Some(service_id as u16)
        .filter(|&it| ip.version == 0 && space.service_id(it) == service_id)?;
    let from = SocketAddr::new(address(ip.source)?, ip.source_port.get());
    Some((from, SocketAddr::new(address(ip.destination)?, port)))
}

pub(super) fn emit(from: SocketAddr, to: IpAddr) -> IpHeader {
    let address = |address: IpAddr| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    };
    IpHeader {
        version: 0,
        ip_version: if to.is_ipv4() { 4 << 4 } else { 6 << 4 },
        source_port: from.port().into(),
        source: address(from.ip()),
        destination: address(to),
    }
}
