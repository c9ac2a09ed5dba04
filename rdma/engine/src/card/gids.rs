//! Which of a port's GIDs to send from. The first in the table is usually link-local, and no use.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use enara_rdma_abi::{IBV_GID_TYPE_ROCE_V1, ibv_ah_attr, ibv_gid, ibv_global_route};
use enara_rdma_proto::wire::{Marks, PORT, gid};

/// Gives an address vector the marks that are set. Otherwise the connection manager's stay.
pub(super) fn mark(path: &mut ibv_ah_attr, marks: Marks) {
    if marks != Marks::default() {
        path.grh.traffic_class = marks.traffic_class;
        path.sl = marks.priority;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gid {
    pub index: u8,
    pub ip: IpAddr,
    pub kind: u32,
    /// Zero if it belongs to no interface.
    pub interface: u32,
}

impl Gid {
    /// The address vector from this GID to `peer`.
    pub fn path_to(self, peer: IpAddr, port: u8) -> ibv_ah_attr {
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: gid(peer) },
            sgid_index: self.index,
            hop_limit: 64,
            ..Default::default()
        };
        ibv_ah_attr { grh, is_global: 1, port_num: port, ..Default::default() }
    }

    pub fn can_reach(self, peer: IpAddr) -> bool {
        self.ip.is_ipv4() == peer.is_ipv4() && is_link_local(self.ip) == is_link_local(peer)
    }

    /// Lower is better. RoCEv1 crosses no router.
    fn rank(self) -> impl Ord {
        (self.kind == IBV_GID_TYPE_ROCE_V1, is_link_local(self.ip), self.ip.is_ipv6(), self.index)
    }
}

/// The GID to advertise before the peer's address is known.
pub(super) fn home(table: &[Gid]) -> Option<Gid> {
    table.iter().copied().min_by_key(|gid| gid.rank())
}

/// The GID for `peer`: that of `source` if the port has it, or else the best that could reach it.
pub(super) fn towards(table: &[Gid], peer: IpAddr, source: Option<IpAddr>) -> Option<Gid> {
    let usable = table.iter().copied().filter(|gid| gid.ip.is_ipv4() == peer.is_ipv4());
    usable.min_by_key(|gid| (Some(gid.ip) != source, !gid.can_reach(peer), gid.rank()))
}

/// The address that the kernel's routes would send from. Asking sends nothing.
pub(super) fn routed_source(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, PORT)).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}
