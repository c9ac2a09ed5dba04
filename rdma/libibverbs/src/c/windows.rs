//! Memory windows. A window's handle is its first rkey.

use enara_rdma_abi::*;
use enara_rdma_engine::{MwBind, MwType};

use super::*;
use crate::convert::{WorkRequest, rights};
use crate::require;

pub(super) unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, r#type: u32) -> *mut ibv_mw {
    // SAFETY: the contract covers `pd`.
    unsafe {
        null_or(call(|adapter| {
            require(matches!(r#type, IBV_MW_TYPE_1 | IBV_MW_TYPE_2), Errno::INVAL)?;
            let kind = if r#type == IBV_MW_TYPE_1 { MwType::Type1 } else { MwType::Type2 };
            let domain = adapter.domain(handle(pd)?)?;
            let rkey = adapter.allocate_window(domain, kind)?;
            create(|_| Ok(ibv_mw { context: (*pd).context, pd, rkey, handle: rkey, r#type }))
        }))
    }
}

pub(super) unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the contract covers `mw`.
    unsafe { errno_or_zero(destroy(mw, |adapter| adapter.deallocate_window(input(mw)?.handle))) }
}

/// For type 1. The window gets its next rkey at once.
pub(super) unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    given: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the contract covers `qp`, `mw` and `given`.
    unsafe {
        errno_or_zero(call_on(handle(qp).unwrap_or(0), |shard| {
            let ibv_mw_bind { wr_id, send_flags: flags, bind_info } = input(given)?;
            let old = input(mw)?.rkey;
            let rkey = (old & !0xff) | (old.wrapping_add(1) & 0xff);
            let bind = Some(MwBind { kind: MwType::Type1, ..binding(mw, rkey, bind_info)? });
            let request =
                WorkRequest { wr_id, opcode: IBV_WR_BIND_MW, flags, bind, ..Default::default() };
            shard.post_send(handle(qp)?, &request)?;
            (*mw).rkey = rkey;
            Ok(())
        }))
    }
}

/// What a work request asks of a window of type 2.
pub(super) unsafe fn binding(mw: *mut ibv_mw, rkey: u32, to: ibv_mw_bind_info) -> Result<MwBind> {
    // SAFETY: the contract covers `mw` and the region.
    let (window, region) = unsafe { (input(mw)?.handle, input(to.mr).map_or(0, |mr| mr.handle)) };
    Ok(MwBind {
        window,
        kind: MwType::Type2,
        rkey,
        region,
        address: to.addr,
        len: to.length,
        rights: rights(to.mw_access_flags),
        is_zero_based: to.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0,
    })
}
