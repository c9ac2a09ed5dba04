//! The `ibv_wr_*` calls, which build a batch of requests that is posted whole or not at all.

use std::ops::Range;

use enara_rdma_abi::*;

use super::*;
use crate::convert::WorkRequest;
use crate::device::MAX_PIECES;
use crate::require;

const OPERATIONS: u32 = IBV_QP_EX_WITH_SEND
    | IBV_QP_EX_WITH_SEND_WITH_IMM
    | IBV_QP_EX_WITH_SEND_WITH_INV
    | IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | IBV_QP_EX_WITH_RDMA_READ
    | IBV_QP_EX_WITH_BIND_MW
    | IBV_QP_EX_WITH_LOCAL_INV
    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;

/// Every queue pair is an extended one, which starts as a plain one does.
#[repr(C)]
#[derive(Default)]
pub(super) struct QueuePair {
    pub c: ibv_qp_ex,
    /// `c.qp_base.mutex` is held from the batch's start to its end.
    pub batch: Batch,
}

/// Its vectors are used again, so a queue pair soon stops allocating.
#[derive(Default)]
pub(super) struct Batch {
    drafts: Vec<(WorkRequest<'static>, Data)>,
    pieces: Vec<ibv_sge>,
    bytes: Vec<u8>,
    /// The setters return nothing, so their first mistake is kept for the end.
    mistake: Option<Errno>,
}

/// A range of the batch's pieces, or of its bytes.
enum Data {
    Keyed(Range<usize>),
    Inline(Range<usize>),
}

impl Batch {
    fn requests(&self) -> impl Iterator<Item = WorkRequest<'_>> {
        self.drafts.iter().map(|(work, data)| match data {
            Data::Keyed(range) => {
                WorkRequest { pieces: &self.pieces[range.clone()], ..work.clone() }
            }
            Data::Inline(range) => {
                WorkRequest { inline: Some(self.bytes[range.clone()].into()), ..work.clone() }
            }
        })
    }

    fn set_data(&mut self, data: Data) -> Result<()> {
        self.drafts.last_mut().map(|draft| draft.1 = data).ok_or(Errno::INVAL)
    }
}

pub(super) fn functions(operations: u64) -> Result<ibv_qp_ex> {
    require(operations & !u64::from(OPERATIONS) == 0, Errno::OPNOTSUPP)?;
    Ok(ibv_qp_ex {
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(abort),
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_send_inv: Some(send_inv),
        wr_rdma_write: Some(write),
        wr_rdma_write_imm: Some(write_imm),
        wr_rdma_read: Some(read),
        wr_atomic_cmp_swp: Some(compare_swap),
        wr_atomic_fetch_add: Some(fetch_add),
        wr_bind_mw: Some(bind),
        wr_local_inv: Some(invalidate),
        wr_set_ud_addr: Some(set_destination),
        wr_set_sge: Some(set_piece),
        wr_set_sge_list: Some(set_pieces),
        wr_set_inline_data: Some(set_inline),
        wr_set_inline_data_list: Some(set_inline_list),
        ..Default::default()
    })
}

unsafe fn batch<'a>(qp: *mut ibv_qp_ex) -> &'a mut Batch {
    // SAFETY: the contract covers `qp`, and this thread has started the batch.
    unsafe { &mut (*qp.cast::<QueuePair>()).batch }
}

unsafe fn edit(qp: *mut ibv_qp_ex, change: impl FnOnce(&mut Batch) -> Result<()>) {
    // SAFETY: the contract covers `qp`, and this thread has started the batch.
    unsafe {
        let batch = batch(qp);
        batch.mistake = batch.mistake.or_else(|| change(batch).err());
    }
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the contract covers `qp`.
    unsafe { libc::pthread_mutex_lock(&raw mut (*qp).qp_base.mutex) };
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the contract covers `qp`, and this thread has started the batch.
    unsafe {
        let outcome = call_on((*qp).qp_base.handle, |shard| {
            let (pair, batch) = ((*qp).qp_base.handle, &*batch(qp));
            batch.mistake.map_or(Ok(()), Err)?;
            for (ahead, work) in batch.requests().enumerate() {
                let (qp, _) = shard.validate(pair, &work)?;
                require(
                    shard.engine.send_queue_room(qp).is_none_or(|room| ahead < room),
                    Errno::NOMEM,
                )?;
            }
            let outcome = batch.requests().try_for_each(|work| shard.post_send(pair, &work));
            shard.ring_doorbell();
            outcome
        });
        abort(qp);
        errno_or_zero(outcome)
    }
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the contract covers `qp`, and this thread has started the batch.
    unsafe {
        let batch = batch(qp);
        batch.drafts.clear();
        batch.pieces.clear();
        batch.bytes.clear();
        batch.mistake = None;
        libc::pthread_mutex_unlock(&raw mut (*qp).qp_base.mutex);
    }
}

/// Defines the calls that start a request: each gives its opcode, and fields of the [`WorkRequest`].
macro_rules! starters {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = $opcode:ident { $($field:ident: $value:expr),* })+) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: by the contract, `qp` is ours and this thread has started its batch.
            let (wr_id, flags, batch) = unsafe { ((*qp).wr_id, (*qp).wr_flags, batch(qp)) };
            let request = WorkRequest { wr_id, flags, opcode: $opcode, $($field: $value,)* ..Default::default() };
            batch.drafts.push((request, Data::Keyed(0..0)));
        }
    )+};
}

starters! {
    fn send() = IBV_WR_SEND {}
    fn send_imm(immediate: u32) = IBV_WR_SEND_WITH_IMM { extra: immediate }
    fn send_inv(key: u32) = IBV_WR_SEND_WITH_INV { extra: key }
    fn invalidate(key: u32) = IBV_WR_LOCAL_INV { extra: key }
    fn start_bind() = IBV_WR_BIND_MW {}
    fn write(key: u32, to: u64) = IBV_WR_RDMA_WRITE { remote: at(key, to, 0, 0) }
    fn write_imm(key: u32, to: u64, immediate: u32) =
        IBV_WR_RDMA_WRITE_WITH_IMM { remote: at(key, to, 0, 0), extra: immediate }
    fn read(key: u32, from: u64) = IBV_WR_RDMA_READ { remote: at(key, from, 0, 0) }
    fn compare_swap(key: u32, to: u64, compare: u64, swap: u64) =
        IBV_WR_ATOMIC_CMP_AND_SWP { remote: at(key, to, compare, swap) }
    fn fetch_add(key: u32, to: u64, add: u64) =
        IBV_WR_ATOMIC_FETCH_AND_ADD { remote: at(key, to, add, 0) }
}

fn at(rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) -> ibv_send_atomic {
    ibv_send_atomic { remote_addr, rkey, compare_add, swap }
}

unsafe extern "C" fn bind(
    qp: *mut ibv_qp_ex,
    mw: *mut ibv_mw,
    rkey: u32,
    to: *const ibv_mw_bind_info,
) {
    // SAFETY: the contract covers `qp`, `mw` and `to`.
    unsafe {
        start_bind(qp);
        edit(qp, |batch| {
            let (work, _) = batch.drafts.last_mut().ok_or(Errno::INVAL)?;
            work.bind = Some(windows::binding(mw, rkey, input(to)?)?);
            Ok(())
        });
    }
}

unsafe extern "C" fn set_destination(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, number: u32, key: u32) {
    // SAFETY: the contract covers `qp` and `ah`, and this thread has started the batch.
    unsafe {
        edit(qp, |batch| {
            let (work, _) = batch.drafts.last_mut().ok_or(Errno::INVAL)?;
            work.destination = address::destination(ah, number, key);
            Ok(())
        });
    }
}

unsafe extern "C" fn set_piece(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    // SAFETY: the contract covers `qp`, and this thread has started the batch.
    unsafe { set_pieces(qp, 1, &ibv_sge { addr, length, lkey }) };
}

unsafe extern "C" fn set_pieces(qp: *mut ibv_qp_ex, count: usize, pieces: *const ibv_sge) {
    // SAFETY: the contract covers `qp` and `pieces`, and this thread has started the batch.
    unsafe {
        edit(qp, |batch| {
            require(count <= MAX_PIECES as usize, Errno::INVAL)?;
            let start = batch.pieces.len();
            batch.pieces.extend_from_slice(array(pieces, count)?);
            batch.set_data(Data::Keyed(start..batch.pieces.len()))
        });
    }
}

unsafe extern "C" fn set_inline(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    // SAFETY: the contract covers `qp` and `addr`, and this thread has started the batch.
    unsafe { set_inline_list(qp, 1, &ibv_data_buf { addr, length }) };
}

unsafe extern "C" fn set_inline_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf) {
    // SAFETY: the contract covers `qp` and `list`, and this thread has started the batch.
    unsafe {
        edit(qp, |batch| {
            let start = batch.bytes.len();
            let pieces = array(list, count)?.iter().map(|piece| (piece.addr.cast(), piece.length));
            batch.bytes.extend_from_slice(&post::inline(pieces)?);
            batch.set_data(Data::Inline(start..batch.bytes.len()))
        });
    }
}
