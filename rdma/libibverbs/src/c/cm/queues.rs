//! The queues that rdma_cm makes for an identifier, and its synchronous helpers.

use super::*;
use crate::require;

/// As in librdmacm.
const RESOLVE_TIMEOUT_MS: c_int = 2000;

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    wanted: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the contract covers `id`, `pd` and `wanted`.
    unsafe { minus_one_or_zero(add_pair(id, pd, wanted, None)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    wanted: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the contract covers `id` and `wanted`.
    unsafe {
        let extensions = qp::extensions(wanted);
        minus_one_or_zero(
            extensions.and_then(|(pd, operations)| add_pair(id, pd, wanted.cast(), operations)),
        )
    }
}

/// `pd`, or else the identifier's own.
unsafe fn domain(id: *mut rdma_cm_id, pd: *mut ibv_pd) -> Result<*mut ibv_pd> {
    // SAFETY: the contract covers `id` and `pd`.
    unsafe {
        require(!id.is_null() && !(*id).verbs.is_null(), Errno::INVAL)?;
        let pd = if pd.is_null() { (*id).pd } else { pd };
        require(input(pd)?.context == (*id).verbs, Errno::INVAL).map(|()| pd)
    }
}

unsafe fn add_pair(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    wanted: *mut ibv_qp_init_attr,
    operations: Option<u64>,
) -> Result<()> {
    // SAFETY: the contract covers `id`, `pd` and `wanted`.
    unsafe {
        let (pd, mut full) = (domain(id, pd)?, input(wanted)?);
        require((*id).qp.is_null(), Errno::INVAL)?;
        let mut build = || {
            if full.send_cq.is_null() {
                (*id).send_cq = new_queue(id, full.cap.max_send_wr)?;
                (*id).send_cq_channel = (*(*id).send_cq).channel;
                full.send_cq = (*id).send_cq;
            }
            if full.recv_cq.is_null() {
                (*id).recv_cq = new_queue(id, full.cap.max_recv_wr)?;
                (*id).recv_cq_channel = (*(*id).recv_cq).channel;
                full.recv_cq = (*id).recv_cq;
            }
            if full.srq.is_null() {
                full.srq = (*id).srq;
            }
            let qp = qp::new_pair(pd, &mut full, operations)?;
            (*id).qp = qp;
            call(|adapter| {
                // A UD queue pair needs no peer to be ready.
                let last = if (*id).ps == RDMA_PS_UDP { IBV_QPS_RTS } else { IBV_QPS_INIT };
                for state in IBV_QPS_INIT..=last {
                    let (attributes, mask) = adapter.managed_attributes(handle(id)?, state)?;
                    (*qp).state = adapter.modify_qp(handle(qp)?, &attributes, mask)?;
                }
                Ok(())
            })
        };
        build().inspect_err(|_| rdma_destroy_qp(id))?;
        (*id).pd = pd;
        output(wanted, full)
    }
}

/// A completion queue with a channel of its own.
unsafe fn new_queue(id: *mut rdma_cm_id, size: u32) -> Result<*mut ibv_cq> {
    // SAFETY: the contract covers `id`.
    unsafe {
        let channel = non_null(completion::ibv_create_comp_channel((*id).verbs))?;
        let queue =
            non_null(completion::ibv_create_cq((*id).verbs, size.max(1), id.cast(), channel, 0));
        queue.inspect_err(|_| _ = completion::ibv_destroy_comp_channel(channel))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: the contract covers `id`.
    unsafe {
        // Each refuses a null.
        if !id.is_null() {
            qp::ibv_destroy_qp((&raw mut (*id).qp).replace(ptr::null_mut()));
            completion::ibv_destroy_cq((&raw mut (*id).send_cq).replace(ptr::null_mut()));
            completion::ibv_destroy_cq((&raw mut (*id).recv_cq).replace(ptr::null_mut()));
            completion::ibv_destroy_comp_channel(
                (&raw mut (*id).send_cq_channel).replace(ptr::null_mut()),
            );
            completion::ibv_destroy_comp_channel(
                (&raw mut (*id).recv_cq_channel).replace(ptr::null_mut()),
            );
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    wanted: *mut ibv_srq_init_attr,
) -> c_int {
    // SAFETY: the contract covers `id`, `pd` and `wanted`.
    unsafe {
        minus_one_or_zero(domain(id, pd).and_then(|pd| {
            require((*id).srq.is_null(), Errno::INVAL)?;
            (*id).srq = non_null(qp::ibv_create_srq(pd, wanted))?;
            (*id).pd = pd;
            Ok(())
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    wanted: *mut ibv_srq_init_attr_ex,
) -> c_int {
    // SAFETY: the contract covers `id` and `wanted`.
    unsafe {
        let pd = require(!wanted.is_null(), Errno::INVAL).and_then(|()| {
            let has = |field| (*wanted).comp_mask & field != 0;
            let is_basic = !has(IBV_SRQ_INIT_ATTR_TYPE) || (*wanted).srq_type == IBV_SRQT_BASIC;
            require(
                is_basic && !has(!(IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD)),
                Errno::OPNOTSUPP,
            )?;
            Ok(if has(IBV_SRQ_INIT_ATTR_PD) { (*wanted).pd } else { ptr::null_mut() })
        });
        pd.map_or_else(
            |errno| minus_one_or_zero(Err(errno)),
            |pd| rdma_create_srq(id, pd, wanted.cast()),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    // SAFETY: the contract covers `id`.
    unsafe {
        if !id.is_null() {
            qp::ibv_destroy_srq((&raw mut (*id).srq).replace(ptr::null_mut()));
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_ep(
    out: *mut *mut rdma_cm_id,
    info: *mut rdma_addrinfo,
    pd: *mut ibv_pd,
    wanted: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the contract covers `out`, `info`, `pd` and `wanted`.
    unsafe {
        minus_one_or_zero(shielded(|| {
            let info = input(info)?;
            let id = ids::new_id(ptr::null_mut(), ptr::null_mut(), info.ai_port_space as u32)?;
            if !wanted.is_null() {
                (*wanted).qp_type = info.ai_qp_type as u32;
            }
            let prepare = || {
                if info.ai_flags & RAI_PASSIVE != 0 {
                    ids::bind(id, info.ai_src_addr)?;
                    (*id).pd = if pd.is_null() { (*id).pd } else { pd };
                    (*id.cast::<Id>()).template = input(wanted).ok();
                } else {
                    ids::resolve_address(
                        id,
                        info.ai_src_addr,
                        info.ai_dst_addr,
                        RESOLVE_TIMEOUT_MS,
                    )?;
                    ids::resolve_route(id)?;
                    input(wanted).map_or(Ok(()), |_| add_pair(id, pd, wanted, None))?;
                }
                output(out, id)
            };
            prepare().inspect_err(|_| rdma_destroy_ep(id))
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    // SAFETY: the contract covers `id`.
    unsafe {
        rdma_destroy_qp(id);
        rdma_destroy_srq(id);
        ids::rdma_destroy_id(id);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    out: *mut *mut rdma_cm_id,
) -> c_int {
    // SAFETY: the contract covers `listener` and `out`.
    unsafe { minus_one_or_zero(next_request(listener).and_then(|id| output(out, id))) }
}

unsafe fn next_request(listener: *mut rdma_cm_id) -> Result<*mut rdma_cm_id> {
    // SAFETY: the contract covers `listener`.
    unsafe {
        require(!listener.is_null() && (*listener.cast::<Id>()).is_synchronous, Errno::INVAL)?;
        events::release(listener);
        let event = events::next((*listener).channel)?;
        let id = (*event).id;
        (*id).event = event;
        require((*event).event == RDMA_CM_EVENT_CONNECT_REQUEST, Errno::NODEV)?;
        if let Some(mut wanted) = (*listener.cast::<Id>()).template {
            add_pair(id, (*listener).pd, &mut wanted, None).inspect_err(|_| rdma_destroy_ep(id))?;
        }
        Ok(id)
    }
}
