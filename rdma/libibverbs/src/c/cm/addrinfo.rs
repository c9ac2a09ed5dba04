//! Looking names up: `rdma_getaddrinfo`, and its form that ends in an event.

use std::ffi::c_char;

use libc::socklen_t;

use super::*;
use crate::require;

/// It gives the resolver's first answer. Everything in it comes from `malloc`, as programs swap
/// parts of it for their own.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    out: *mut *mut rdma_addrinfo,
) -> c_int {
    let is_named = !node.is_null() || !service.is_null();
    if out.is_null() || (!is_named && hints.is_null()) {
        return minus_one_or_zero(Err(Errno::INVAL));
    }
    // SAFETY: the contract covers `node`, `service`, `hints` and `out`.
    unsafe {
        let hints = input(hints).unwrap_or_default();
        let is_datagram =
            hints.ai_qp_type == IBV_QPT_UD as c_int || hints.ai_port_space == RDMA_PS_UDP as c_int;
        let (kind, space) =
            if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
        let or = |given: c_int, default: u32| if given == 0 { default as c_int } else { given };
        let mut info = rdma_addrinfo {
            ai_flags: hints.ai_flags,
            ai_family: hints.ai_family,
            ai_qp_type: or(hints.ai_qp_type, kind),
            ai_port_space: or(hints.ai_port_space, space),
            ..Default::default()
        };
        let (mut source, mut target) =
            ((hints.ai_src_addr, hints.ai_src_len), (hints.ai_dst_addr, hints.ai_dst_len));
        let mut found = ptr::null_mut();
        if is_named {
            let flag = |ours, theirs| if hints.ai_flags & ours == 0 { 0 } else { theirs };
            let wanted = libc::addrinfo {
                ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                    | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
                ai_family: if hints.ai_family == libc::AF_INET6 || hints.ai_family == libc::AF_INET
                {
                    hints.ai_family
                } else {
                    libc::AF_UNSPEC
                },
                ai_socktype: libc::SOCK_STREAM,
                ..std::mem::zeroed()
            };
            match shielded(|| Ok(libc::getaddrinfo(node, service, &wanted, &mut found))) {
                Ok(0) => info.ai_family = (*found).ai_family,
                failure => return failure.unwrap_or(libc::EAI_FAIL),
            }
            let end = if hints.ai_flags & RAI_PASSIVE == 0 { &mut target } else { &mut source };
            *end = ((*found).ai_addr, (*found).ai_addrlen);
        }
        (info.ai_src_addr, info.ai_src_len) = duplicate(source);
        (info.ai_dst_addr, info.ai_dst_len) = duplicate(target);
        if is_named {
            libc::freeaddrinfo(found);
        }
        *out = duplicate((&raw mut info, size_of_val(&info) as socklen_t)).0;
        minus_one_or_zero(require(!(*out).is_null(), Errno::NOMEM))
    }
}

/// A copy from `malloc` and its length, or null and zero.
unsafe fn duplicate<T>((original, len): (*mut T, socklen_t)) -> (*mut T, socklen_t) {
    // SAFETY: the contract covers every pointer that this follows.
    unsafe {
        let copy = if original.is_null() || len == 0 {
            ptr::null_mut()
        } else {
            libc::malloc(len as usize)
        };
        if copy.is_null() {
            return (ptr::null_mut(), 0);
        }
        (libc::memcpy(copy, original.cast(), len as usize).cast(), len)
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_freeaddrinfo(mut next: *mut rdma_addrinfo) {
    // SAFETY: the contract covers `next`.
    unsafe {
        while let Ok(info) = input(next) {
            let addresses = [info.ai_src_addr.cast(), info.ai_dst_addr.cast()];
            let names = [info.ai_src_canonname.cast(), info.ai_dst_canonname.cast()];
            let rest = [info.ai_route, info.ai_connect, next.cast()];
            addresses.into_iter().chain(names).chain(rest).for_each(|part| libc::free(part));
            next = info.ai_next;
        }
    }
}

/// As in librdmacm, the look-up is over when this returns, and a failed one has no event.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_addrinfo(
    id: *mut rdma_cm_id,
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
) -> c_int {
    // SAFETY: the contract covers `id`, `node`, `service` and `hints`.
    unsafe {
        let resolved = handle(id).and_then(|handle| {
            // Only InfiniBand has a subnet administrator.
            require(input(hints).unwrap_or_default().ai_flags & RAI_SA == 0, Errno::OPNOTSUPP)?;
            let mut info = ptr::null_mut();
            require(rdma_getaddrinfo(node, service, hints, &mut info) == 0, Errno::ADDRNOTAVAIL)?;
            let stored = call(|adapter| {
                let kept = &raw mut (*id.cast::<Id>()).addrinfo;
                require((*kept).is_null(), Errno::BUSY)?;
                adapter.write_event(handle, RDMA_CM_EVENT_ADDRINFO_RESOLVED, 0, 0)?;
                *kept = info;
                Ok(())
            });
            stored.inspect_err(|_| rdma_freeaddrinfo(info))
        });
        minus_one_or_zero(resolved.and_then(|()| events::complete(id)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_query_addrinfo(
    id: *mut rdma_cm_id,
    out: *mut *mut rdma_addrinfo,
) -> c_int {
    // SAFETY: the contract covers `id` and `out`.
    unsafe {
        minus_one_or_zero(call(|_| {
            require(!id.is_null() && !out.is_null(), Errno::INVAL)?;
            let info = (&raw mut (*id.cast::<Id>()).addrinfo).replace(ptr::null_mut());
            require(!info.is_null(), Errno::NOENT).and_then(|()| output(out, info))
        }))
    }
}
