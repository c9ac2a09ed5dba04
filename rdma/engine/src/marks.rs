//! Has the kernel mark a socket's packets.

use std::io;
use std::net::IpAddr;

use enara_rdma_proto::wire::Marks;
use socket2::Socket;

/// The highest `SO_PRIORITY` that needs no privilege.
const HIGHEST_PRIORITY: u32 = 6;

/// `ip` is of the family that the packets have. Without a priority, Linux derives one from IPv4's
/// traffic class. TCP ignores the ECN bits.
pub(crate) fn apply(socket: &Socket, ip: IpAddr, marks: Marks) -> io::Result<()> {
    let field = marks.ds_field().into();
    if ip.is_ipv4() { socket.set_tos_v4(field) } else { socket.set_tclass_v6(field) }?;
    if marks.priority == 0 {
        return Ok(());
    }
    socket.set_priority(marks.priority.into()).or_else(|_| socket.set_priority(HIGHEST_PRIORITY))
}
