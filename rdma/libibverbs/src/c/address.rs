//! Address handles.

use enara_rdma_abi::*;
use enara_rdma_engine::QpAddress;
use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice};

use super::*;

use crate::device::PORT;
use crate::require;

#[repr(C)]
struct AddressHandle {
    c: ibv_ah,
    /// With no queue pair number or Q_Key.
    to: QpAddress,
}

#[inline]
pub(super) unsafe fn destination(ah: *const ibv_ah, number: u32, key: u32) -> Option<QpAddress> {
    // SAFETY: by the contract, `ah` is null or one of ours.
    let mut to = unsafe { ah.cast::<AddressHandle>().as_ref() }?.to;
    to.number = number & 0xff_ffff;
    to.queue_key = key;
    Some(to)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, vector: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the contract covers `pd` and `vector`.
    unsafe {
        null_or(call(|adapter| {
            let c = ibv_ah { context: input(pd)?.context, pd, handle: 0 };
            let vector = input(vector)?;
            let mut to = QpAddress::new(adapter.device.destination(&vector)?, 0, 0);
            to.marks = crate::qp_attr::marks(&vector);
            Ok(Box::into_raw(Box::new(AddressHandle { c, to })))
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the contract covers `ah`.
    unsafe { errno_or_zero(input(ah).map(|_| drop(Box::from_raw(ah.cast::<AddressHandle>())))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_init_ah_from_wc(
    _: *mut ibv_context,
    port: u8,
    entry: *mut ibv_wc,
    header: *mut ibv_grh,
    out: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the contract covers `entry`, `header` and `out`.
    unsafe {
        minus_one_or_zero(call(|adapter| {
            require(port == PORT && input(entry)?.wc_flags & IBV_WC_GRH != 0, Errno::INVAL)?;
            let header = input(header.cast::<[u8; size_of::<ibv_grh>()]>())?;
            let v6 = Ipv6HeaderSlice::from_slice(&header).map(|it| it.source_addr().into()).ok();
            let v4 = || {
                Ipv4HeaderSlice::from_slice(&header[20..]).map(|it| it.source_addr().into()).ok()
            };
            output(out, adapter.device.vector(v6.or_else(v4).ok_or(Errno::INVAL)?))
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    entry: *mut ibv_wc,
    header: *mut ibv_grh,
    port: u8,
) -> *mut ibv_ah {
    let mut vector = ibv_ah_attr::default();
    // SAFETY: the contract covers `pd`, `entry` and `header`.
    unsafe {
        match ibv_init_ah_from_wc(ptr::null_mut(), port, entry, header, &mut vector) {
            0 => ibv_create_ah(pd, &mut vector),
            _ => ptr::null_mut(),
        }
    }
}
