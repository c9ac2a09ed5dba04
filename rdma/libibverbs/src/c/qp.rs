//! Making, changing and destroying queue pairs and shared receive queues.

use enara_rdma_abi::*;

use super::builder::{self, Batch, QueuePair};
use super::*;

use crate::require;

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the contract covers `pd` and `wanted`.
    unsafe { null_or(new_pair(pd, wanted, None)) }
}

pub(super) unsafe extern "C" fn create_qp_ex(
    _: *mut ibv_context,
    wanted: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the contract covers `wanted`.
    unsafe {
        null_or(
            extensions(wanted).and_then(|(pd, operations)| new_pair(pd, wanted.cast(), operations)),
        )
    }
}

/// The domain, or null, and the operations wanted of `ibv_wr_*`. The struct has grown over time, so
/// only the fields that its mask names are read.
pub(super) unsafe fn extensions(
    wanted: *const ibv_qp_init_attr_ex,
) -> Result<(*mut ibv_pd, Option<u64>)> {
    require(!wanted.is_null(), Errno::INVAL)?;
    // SAFETY: the contract covers `wanted`.
    unsafe {
        let has = |field| (*wanted).comp_mask & field != 0;
        let known =
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        let has_flags = has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && (*wanted).create_flags != 0;
        require(!has(!known) && !has_flags, Errno::OPNOTSUPP)?;
        let pd = if has(IBV_QP_INIT_ATTR_PD) { (*wanted).pd } else { ptr::null_mut() };
        Ok((pd, has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*wanted).send_ops_flags)))
    }
}

pub(super) unsafe fn new_pair(
    pd: *mut ibv_pd,
    wanted: *mut ibv_qp_init_attr,
    operations: Option<u64>,
) -> Result<*mut ibv_qp> {
    // SAFETY: the contract covers `pd` and `wanted`.
    unsafe {
        let init @ ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, .. } =
            input(wanted)?;
        require(matches!(qp_type, IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD), Errno::OPNOTSUPP)?;
        let c = operations.map(builder::functions).transpose()?.unwrap_or_default();
        let (parents, shared) =
            ([handle(pd)?, handle(send_cq)?, handle(recv_cq)?], handle(srq).ok());
        let pair = create(|token| {
            let (handle, qp_num, limits) =
                call(|adapter| adapter.create_qp(token, parents, shared, &init))?;
            (*wanted).cap = limits;
            let context = (*pd).context;
            let qp_base = ibv_qp {
                context,
                qp_context,
                pd,
                send_cq,
                recv_cq,
                srq,
                handle,
                qp_num,
                qp_type,
                ..Default::default()
            };
            Ok(QueuePair { c: ibv_qp_ex { qp_base, ..c }, batch: Batch::default() })
        });
        pair.map(<*mut QueuePair>::cast)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    // SAFETY: the contract covers `qp`.
    unsafe {
        let is_extended = !qp.is_null() && (*qp.cast::<ibv_qp_ex>()).wr_start.is_some();
        null_or(require(is_extended, Errno::OPNOTSUPP).map(|()| qp))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, given: *mut ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: the contract covers `qp` and `given`.
    unsafe {
        errno_or_zero(call(|adapter| {
            (*qp).state = adapter.modify_qp(handle(qp)?, &input(given)?, mask)?;
            Ok(())
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    out: *mut ibv_qp_attr,
    _mask: c_int,
    made_with: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the contract covers `qp`, `out` and `made_with`.
    unsafe {
        errno_or_zero(call(|adapter| {
            let (attributes, signals_all) = adapter.query_qp(handle(qp)?)?;
            (*qp).state = attributes.qp_state;
            let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
            let (cap, sq_sig_all) = (attributes.cap, signals_all.into());
            output(out, attributes)?;
            output(
                made_with,
                ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all },
            )
        }))
    }
}

/// A message's end lands last, but the rest of it in any order, so this promises nothing.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: *mut ibv_qp, _opcode: u32, _flags: u32) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the contract covers `qp`.
    unsafe {
        errno_or_zero(destroy(qp.cast::<QueuePair>(), |adapter| adapter.destroy_qp(handle(qp)?)))
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    wanted: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: the contract covers `pd` and `wanted`.
    unsafe {
        null_or(create(|token| {
            let ibv_srq_init_attr { srq_context, attr } = input(wanted)?;
            let handle = call(|adapter| adapter.create_srq(token, handle(pd)?, attr))?;
            (*wanted).attr.max_sge = attr.max_sge.max(1);
            Ok(ibv_srq { context: (*pd).context, srq_context, pd, handle, ..Default::default() })
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    given: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the contract covers `srq` and `given`.
    unsafe { errno_or_zero(call(|adapter| adapter.modify_srq(handle(srq)?, input(given)?, mask))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, out: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the contract covers `srq` and `out`.
    unsafe { errno_or_zero(call(|adapter| output(out, adapter.query_srq(handle(srq)?)?))) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the contract covers `srq`.
    unsafe { errno_or_zero(destroy(srq, |adapter| adapter.destroy_srq(handle(srq)?))) }
}
