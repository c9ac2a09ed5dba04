//! Posting lists of work requests.

use std::borrow::Cow;

use enara_rdma_abi::*;

use super::*;
use crate::convert::WorkRequest;
use crate::device::MAX_INLINE;
use crate::require;

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the contract covers `qp`, `next` and `bad`.
    unsafe {
        let pair = handle(qp).unwrap_or(0);
        let outcome = call_on(pair, |shard| {
            let is_datagram = handle(qp).map(|_| (*qp).qp_type == IBV_QPT_UD)?;
            let mut post_all = || {
                while !next.is_null() {
                    shard.post_send(pair, &follow(next, is_datagram)?)?;
                    next = (*next).next;
                }
                Ok(())
            };
            let outcome = post_all();
            shard.ring_doorbell();
            outcome
        });
        errno_or_zero(outcome.inspect_err(|_| _ = output(bad, next)))
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the contract covers `qp`, `first` and `bad`.
    unsafe { post_receives(qp, first, bad, Shard::post_recv) }
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the contract covers `srq`, `first` and `bad`.
    unsafe { post_receives(srq, first, bad, Shard::post_srq_recv) }
}

#[inline]
unsafe fn post_receives(
    queue: *mut impl Object,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    post: impl Fn(&mut Shard, Handle, u64, &[ibv_sge]) -> Result<()>,
) -> c_int {
    // SAFETY: the contract covers `queue`, `next` and `bad`.
    unsafe {
        let queue = handle(queue).unwrap_or(0);
        let outcome = call_on(queue, |shard| {
            while let Some(request) = next.as_ref() {
                post(shard, queue, request.wr_id, array(request.sg_list, request.num_sge)?)?;
                next = request.next;
            }
            Ok(())
        });
        errno_or_zero(outcome.inspect_err(|_| _ = output(bad, next)))
    }
}

/// Programs leave unset whatever the opcode does not need, so that is not read.
#[inline]
unsafe fn follow<'a>(request: *const ibv_send_wr, is_datagram: bool) -> Result<WorkRequest<'a>> {
    // SAFETY: the contract covers `request`.
    unsafe {
        let (wr_id, opcode, flags) = ((*request).wr_id, (*request).opcode, (*request).send_flags);
        let count = if matches!(opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV) {
            0
        } else {
            (*request).num_sge
        };
        let pieces = array((*request).sg_list, count)?;
        let mut work = WorkRequest { wr_id, opcode, flags, pieces, ..WorkRequest::default() };
        let target = &raw const (*request).wr;
        let is_atomic = matches!(opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD);
        if is_datagram {
            let ibv_send_ud { ah, remote_qpn, remote_qkey } = (*target).ud;
            work.destination = address::destination(ah, remote_qpn, remote_qkey);
        } else if opcode == IBV_WR_BIND_MW {
            let ibv_send_bind { mw, rkey, bind_info } = (*request).bind_mw;
            work.bind = Some(windows::binding(mw, rkey, bind_info)?);
        } else if is_atomic {
            work.remote = (*target).atomic;
        } else if matches!(
            opcode,
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_RDMA_READ
        ) {
            work.remote.remote_addr = (*target).rdma.remote_addr;
            work.remote.rkey = (*target).rdma.rkey;
        }
        if matches!(
            opcode,
            IBV_WR_SEND_WITH_IMM
                | IBV_WR_RDMA_WRITE_WITH_IMM
                | IBV_WR_SEND_WITH_INV
                | IBV_WR_LOCAL_INV
        ) {
            work.extra = (*request).imm_data;
        }
        if flags & IBV_SEND_INLINE != 0 && !is_atomic && opcode != IBV_WR_RDMA_READ {
            let pieces =
                pieces.iter().map(|piece| (from_token(piece.addr as usize), piece.length as usize));
            work.inline = Some(inline(pieces)?);
        }
        Ok(work)
    }
}

/// The bytes of an inline request, which need no key. One piece is borrowed.
#[inline]
pub(super) unsafe fn inline<'a>(
    pieces: impl Iterator<Item = (*mut u8, usize)>,
) -> Result<Cow<'a, [u8]>> {
    let mut bytes = Cow::default();
    // SAFETY: the contract covers every pointer that this follows.
    unsafe {
        for (start, len) in pieces {
            require(len <= MAX_INLINE as usize - <[u8]>::len(&bytes), Errno::INVAL)?;
            match array(start, len)? {
                piece if bytes.is_empty() => bytes = Cow::Borrowed(piece),
                piece => bytes.to_mut().extend_from_slice(piece),
            }
        }
        Ok(bytes)
    }
}
