//! Socket addresses in identifiers.

use std::net::SocketAddr;

use enara_rdma_proto::wire::gid;
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use socket2::SockAddr;

use super::*;
use crate::adapter::Ends;
use crate::device::PORT;

/// `None` if there is no address, or it has no family.
pub(super) unsafe fn read(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    // SAFETY: the contract covers `address`.
    unsafe {
        let size =
            match address.as_ref().map_or(libc::AF_UNSPEC, |address| address.sa_family.into()) {
                libc::AF_UNSPEC => return Ok(None),
                libc::AF_INET => size_of::<sockaddr_in>(),
                libc::AF_INET6 => size_of::<sockaddr_in6>(),
                _ => return Err(Errno::AFNOSUPPORT),
            };
        let copied = SockAddr::try_init(|storage, len| {
            storage.cast::<u8>().copy_from(address.cast(), size);
            len.write(size as socklen_t);
            Ok(())
        });
        Ok(copied.ok().and_then(|((), address)| address.as_socket()))
    }
}

unsafe fn write(address: SocketAddr, to: *mut sockaddr_storage) -> ibv_gid {
    let c = SockAddr::from(address);
    // SAFETY: the contract covers `to`.
    unsafe {
        to.cast::<u8>().copy_from(c.as_ptr().cast(), c.len() as usize);
        ibv_gid { raw: gid(address.ip()) }
    }
}

/// Copies in the addresses. A peer, or an address of the device's, ties the identifier to the device.
pub(super) unsafe fn set_ends(
    adapter: &mut Adapter,
    id: *mut rdma_cm_id,
    ends: Ends,
) -> Result<()> {
    // SAFETY: the contract covers `id`.
    unsafe {
        let route = &raw mut (*id).route.addr;
        if let Some(peer) = ends.peer {
            (*route).addr.dgid = write(peer, &raw mut (*route).dst_storage);
        }
        let Some(local) = ends.local else { return Ok(()) };
        (*route).addr.sgid = write(local, &raw mut (*route).src_storage);
        if (ends.peer.is_some() || adapter.device.claims(local.ip())) && (*id).verbs.is_null() {
            let pd = shared(adapter)?;
            (*id).verbs = (*pd).context;
            (*id).pd = pd;
            (*id).port_num = PORT;
            (*route).addr.pkey = u16::MAX;
        }
        Ok(())
    }
}

pub(super) unsafe fn set_path(adapter: &Adapter, id: *mut rdma_cm_id) {
    // SAFETY: the contract covers `id`.
    unsafe {
        let rdma_ib_addr { sgid, dgid, pkey } = (*id).route.addr.addr;
        let path = &raw mut (*id.cast::<Id>()).path;
        let mtu = adapter.device.mtu() as u8;
        *path = ibv_sa_path_rec {
            sgid,
            dgid,
            pkey,
            mtu,
            hop_limit: 64,
            reversible: 1,
            numb_path: 1,
            ..Default::default()
        };
        (*id).route.path_rec = path;
        (*id).route.num_paths = 1;
    }
}

/// In network order.
unsafe fn port(address: *const sockaddr_storage) -> u16 {
    // SAFETY: the contract covers `address`.
    unsafe { read(address.cast()).ok().flatten().map_or(0, |address| address.port().to_be()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the contract covers `id`.
    unsafe { handle(id).map_or(0, |_| port(&raw const (*id).route.addr.src_storage)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the contract covers `id`.
    unsafe { handle(id).map_or(0, |_| port(&raw const (*id).route.addr.dst_storage)) }
}
