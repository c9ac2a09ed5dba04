//! Completion queues, plain and extended, and their channels.

use std::mem::MaybeUninit;
use std::sync::Arc;

use enara_rdma_abi::*;
use enara_rdma_engine::Notify;

use super::*;
use crate::adapter::Parts;
use crate::{polling, require};

pub(super) const VECTORS: u32 = 1;

#[repr(C)]
#[derive(Default)]
struct Channel {
    c: ibv_comp_channel,
    handle: Handle,
}

impl Object for ibv_comp_channel {
    unsafe fn handle(this: *const Self) -> Handle {
        // SAFETY: the contract covers `this`.
        unsafe { (*this.cast::<Channel>()).handle }
    }
}

/// Every queue is an extended one, which starts as a plain one does.
#[repr(C)]
#[derive(Default)]
struct Queue {
    c: ibv_cq_ex,
    /// The completion that an extended poll is at. `c.mutex` is held from its start to its end.
    current: ibv_wc,
    parts: Arc<Parts>,
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    // SAFETY: the contract covers `context`.
    unsafe {
        null_or(create(|_| {
            let (handle, fd) = call(|adapter| adapter.create_channel(Some(handle(context)?)))?;
            Ok(Channel { c: ibv_comp_channel { context, fd, refcnt: 0 }, handle })
        }))
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the contract covers `channel`.
    unsafe {
        let work = |adapter: &mut Adapter| adapter.destroy_channel(handle(channel)?);
        errno_or_zero(destroy(channel.cast::<Channel>(), work))
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq {
    let mut wanted =
        ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    // SAFETY: the contract covers `context`, `cq_context` and `channel`.
    unsafe { create_cq_ex(context, &mut wanted).cast() }
}

/// Reads one field of the current completion.
macro_rules! reader {
    ($field:ident -> $type:ty) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: by the contract, `cq` is ours and this thread is polling it.
            unsafe { (*cq.cast::<Queue>()).current.$field.into() }
        }
        Some(read)
    }};
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    wanted: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the contract covers `context` and `wanted`.
    unsafe {
        null_or(create(|token| {
            require(!wanted.is_null() && (*wanted).comp_vector < VECTORS, Errno::INVAL)?;
            let ibv_cq_init_attr_ex { cqe, cq_context, channel, wc_flags, comp_mask, .. } = *wanted;
            let flags = if comp_mask == IBV_CQ_INIT_ATTR_MASK_FLAGS { (*wanted).flags } else { 0 };
            let hints = IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
            let is_supported = comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0
                && flags & !hints == 0
                && wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) == 0;
            require(is_supported, Errno::OPNOTSUPP)?;
            let (handle, parts) = call(|adapter| {
                adapter.create_cq(token, handle(context)?, cqe, handle(channel).ok())
            })?;
            let c = ibv_cq_ex {
                context,
                channel,
                cq_context,
                handle,
                cqe: cqe as c_int,
                start_poll: Some(start_poll),
                next_poll: Some(next_poll),
                end_poll: Some(end_poll),
                read_opcode: reader!(opcode -> u32),
                read_vendor_err: reader!(vendor_err -> u32),
                read_byte_len: reader!(byte_len -> u32),
                read_imm_data: reader!(imm_data -> u32),
                read_qp_num: reader!(qp_num -> u32),
                read_src_qp: reader!(src_qp -> u32),
                read_wc_flags: reader!(wc_flags -> u32),
                read_slid: reader!(slid -> u32),
                read_sl: reader!(sl -> u8),
                read_dlid_path_bits: reader!(dlid_path_bits -> u8),
                ..Default::default()
            };
            Ok(Queue { c, current: ibv_wc::default(), parts })
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: u32) -> c_int {
    // SAFETY: the contract covers `cq`.
    unsafe {
        let resized = call(|adapter| adapter.resize_cq(handle(cq)?, cqe));
        errno_or_zero(resized.map(|()| (*cq).cqe = cqe as c_int))
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the contract covers `cq`.
    unsafe { errno_or_zero(destroy(cq.cast::<Queue>(), |adapter| adapter.destroy_cq(handle(cq)?))) }
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, into: *mut ibv_wc) -> c_int {
    // SAFETY: the contract covers `cq` and `into`.
    unsafe {
        let count = shielded(|| {
            let into = match usize::try_from(room) {
                Ok(room @ 1..) if !into.is_null() => {
                    std::slice::from_raw_parts_mut(into.cast(), room)
                }
                Ok(0) => &mut [] as &mut [MaybeUninit<ibv_wc>],
                _ => return Err(Errno::INVAL),
            };
            polling::poll(handle(cq)?, &(*cq.cast::<Queue>()).parts, into)
        });
        count.map_or_else(|errno| -set_errno(errno), |count| count as c_int)
    }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, mask: *mut u32) -> c_int {
    // SAFETY: the contract covers `cq` and `mask`.
    unsafe {
        if input(mask).is_ok_and(|mask| mask != 0) {
            return set_errno(Errno::INVAL);
        }
        libc::pthread_mutex_lock(&raw mut (*cq).mutex);
        let outcome = next_poll(cq);
        if outcome != 0 {
            end_poll(cq);
        }
        outcome
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the contract covers `cq`.
    unsafe {
        let current = &raw mut (*cq.cast::<Queue>()).current;
        match poll_cq(cq.cast(), 1, current) {
            0 => libc::ENOENT,
            1 => {
                (*cq).status = (*current).status;
                (*cq).wr_id = (*current).wr_id;
                0
            }
            error => -error,
        }
    }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the contract covers `cq`.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*cq).mutex) };
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    let wanted = if solicited_only == 0 { Notify::Next } else { Notify::NextSolicited };
    // SAFETY: the contract covers `cq`.
    unsafe {
        errno_or_zero(shielded(|| polling::arm(handle(cq)?, &(*cq.cast::<Queue>()).parts, wanted)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the contract covers `channel`, `cq` and `cq_context`.
    unsafe {
        let queue = handle(channel)
            .and_then(|it| next_event(it, |_, it| Ok(from_token::<ibv_cq>(it.token))));
        minus_one_or_zero(
            queue.and_then(|it| output(cq, it).and(output(cq_context, (*it).cq_context))),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) {
    // SAFETY: the contract covers `cq`.
    let _ = unsafe { call(|adapter| handle(cq).map(|cq| adapter.acknowledge(cq, events))) };
}
