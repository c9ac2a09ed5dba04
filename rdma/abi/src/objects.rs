//! The verbs objects, work requests and completions. They all point at each other, through a
//! context's table of operations.

use std::ffi::{c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use crate::{Unused, ibv_device};

pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
/// Posts a list. It returns zero, or a positive errno and the first request that it did not take.
pub type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;
pub type PostSend = Post<ibv_qp, ibv_send_wr>;
pub type PostRecv = Post<ibv_qp, ibv_recv_wr>;

declare! {
    constants {
        u32 {
            IBV_WR_RDMA_WRITE = 0,
            IBV_WR_RDMA_WRITE_WITH_IMM = 1,
            IBV_WR_SEND = 2,
            IBV_WR_SEND_WITH_IMM = 3,
            IBV_WR_RDMA_READ = 4,
            IBV_WR_ATOMIC_CMP_AND_SWP = 5,
            IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
            IBV_WR_LOCAL_INV = 7,
            IBV_WR_BIND_MW = 8,
            IBV_WR_SEND_WITH_INV = 9,
        }
        u32 {
            IBV_MW_TYPE_1 = 1,
            IBV_MW_TYPE_2 = 2,
        }
        u32 {
            IBV_SEND_FENCE = 1,
            IBV_SEND_SIGNALED = 1 << 1,
            IBV_SEND_SOLICITED = 1 << 2,
            IBV_SEND_INLINE = 1 << 3,
        }
        u32 {
            IBV_WC_SUCCESS = 0,
            IBV_WC_LOC_LEN_ERR = 1,
            IBV_WC_LOC_QP_OP_ERR = 2,
            IBV_WC_LOC_PROT_ERR = 4,
            IBV_WC_WR_FLUSH_ERR = 5,
            IBV_WC_MW_BIND_ERR = 6,
            IBV_WC_BAD_RESP_ERR = 7,
            IBV_WC_LOC_ACCESS_ERR = 8,
            IBV_WC_REM_INV_REQ_ERR = 9,
            IBV_WC_REM_ACCESS_ERR = 10,
            IBV_WC_REM_OP_ERR = 11,
            IBV_WC_RETRY_EXC_ERR = 12,
            IBV_WC_RNR_RETRY_EXC_ERR = 13,
            IBV_WC_REM_INV_RD_REQ_ERR = 15,
            IBV_WC_REM_ABORT_ERR = 16,
            IBV_WC_FATAL_ERR = 19,
            IBV_WC_RESP_TIMEOUT_ERR = 20,
            IBV_WC_GENERAL_ERR = 21,
        }
        u32 {
            IBV_WC_SEND = 0,
            IBV_WC_RDMA_WRITE = 1,
            IBV_WC_RDMA_READ = 2,
            IBV_WC_COMP_SWAP = 3,
            IBV_WC_FETCH_ADD = 4,
            IBV_WC_BIND_MW = 5,
            IBV_WC_LOCAL_INV = 6,
            IBV_WC_RECV = 128,
            IBV_WC_RECV_RDMA_WITH_IMM = 129,
        }
        u32 {
            IBV_WC_GRH = 1,
            IBV_WC_WITH_IMM = 1 << 1,
            IBV_WC_WITH_INV = 1 << 3,
        }
    }

    records {
        struct ibv_context_ops {
            _compat_query_device: Unused,
            _compat_query_port: Unused,
            _compat_alloc_pd: Unused,
            _compat_dealloc_pd: Unused,
            _compat_reg_mr: Unused,
            _compat_rereg_mr: Unused,
            _compat_dereg_mr: Unused,
            alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
            bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int>,
            dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
            _compat_create_cq: Unused,
            poll_cq: Option<PollCq>,
            req_notify_cq: Option<ReqNotifyCq>,
            _compat_cq_event: Unused,
            _compat_resize_cq: Unused,
            _compat_destroy_cq: Unused,
            _compat_create_srq: Unused,
            _compat_modify_srq: Unused,
            _compat_query_srq: Unused,
            _compat_destroy_srq: Unused,
            post_srq_recv: Option<Post<ibv_srq, ibv_recv_wr>>,
            _compat_create_qp: Unused,
            _compat_query_qp: Unused,
            _compat_modify_qp: Unused,
            _compat_destroy_qp: Unused,
            post_send: Option<PostSend>,
            post_recv: Option<PostRecv>,
            _compat_create_ah: Unused,
            _compat_destroy_ah: Unused,
            _compat_attach_mcast: Unused,
            _compat_detach_mcast: Unused,
            _compat_async_event: Unused,
        }

        struct ibv_context {
            device: *mut ibv_device,
            ops: ibv_context_ops,
            cmd_fd: c_int,
            async_fd: c_int,
            num_comp_vectors: c_int,
            mutex: pthread_mutex_t,
            abi_compat: *mut c_void,
        }

        struct ibv_pd {
            context: *mut ibv_context,
            handle: u32,
        }

        struct ibv_mr {
            context: *mut ibv_context,
            pd: *mut ibv_pd,
            addr: *mut c_void,
            length: usize,
            handle: u32,
            lkey: u32,
            rkey: u32,
        }

        struct ibv_mw {
            context: *mut ibv_context,
            pd: *mut ibv_pd,
            rkey: u32,
            handle: u32,
            r#type: u32,
        }

        struct ibv_comp_channel {
            context: *mut ibv_context,
            fd: c_int,
            refcnt: c_int,
        }

        struct ibv_cq {
            context: *mut ibv_context,
            channel: *mut ibv_comp_channel,
            cq_context: *mut c_void,
            handle: u32,
            cqe: c_int,
            mutex: pthread_mutex_t,
            cond: pthread_cond_t,
            comp_events_completed: u32,
            async_events_completed: u32,
        }

        struct ibv_srq {
            context: *mut ibv_context,
            srq_context: *mut c_void,
            pd: *mut ibv_pd,
            handle: u32,
            mutex: pthread_mutex_t,
            cond: pthread_cond_t,
            events_completed: u32,
        }

        struct ibv_qp {
            context: *mut ibv_context,
            qp_context: *mut c_void,
            pd: *mut ibv_pd,
            send_cq: *mut ibv_cq,
            recv_cq: *mut ibv_cq,
            srq: *mut ibv_srq,
            handle: u32,
            qp_num: u32,
            state: u32,
            qp_type: u32,
            mutex: pthread_mutex_t,
            cond: pthread_cond_t,
            events_completed: u32,
        }

        struct ibv_ah {
            context: *mut ibv_context,
            pd: *mut ibv_pd,
            handle: u32,
        }

        struct ibv_sge {
            addr: u64,
            length: u32,
            lkey: u32,
        }

        struct ibv_recv_wr {
            wr_id: u64,
            next: *mut ibv_recv_wr,
            sg_list: *mut ibv_sge,
            num_sge: c_int,
        }

        struct ibv_send_wr {
            wr_id: u64,
            next: *mut ibv_send_wr,
            sg_list: *mut ibv_sge,
            num_sge: c_int,
            opcode: u32,
            send_flags: u32,
            /// Big-endian. It is also `invalidate_rkey`, in the host's order.
            imm_data: u32,
            wr: ibv_send_target,
            qp_type: u32,
            bind_mw: ibv_send_bind,
        }

        union ibv_send_target in "struct ibv_send_wr" => "wr" {
            rdma: ibv_send_rdma,
            atomic: ibv_send_atomic,
            ud: ibv_send_ud,
        }

        struct ibv_send_rdma in "struct ibv_send_wr" => "wr.rdma" {
            remote_addr: u64,
            rkey: u32,
        }

        struct ibv_send_atomic in "struct ibv_send_wr" => "wr.atomic" {
            remote_addr: u64,
            compare_add: u64,
            swap: u64,
            rkey: u32,
        }

        struct ibv_send_ud in "struct ibv_send_wr" => "wr.ud" {
            ah: *mut ibv_ah,
            remote_qpn: u32,
            remote_qkey: u32,
        }

        struct ibv_send_bind in "struct ibv_send_wr" => "bind_mw" {
            mw: *mut ibv_mw,
            rkey: u32,
            bind_info: ibv_mw_bind_info,
        }

        struct ibv_mw_bind {
            wr_id: u64,
            send_flags: u32,
            bind_info: ibv_mw_bind_info,
        }

        struct ibv_mw_bind_info {
            mr: *mut ibv_mr,
            addr: u64,
            length: u64,
            mw_access_flags: u32,
        }

        /// After a failure only `wr_id`, `status`, `vendor_err` and `qp_num` are set.
        struct ibv_wc {
            wr_id: u64,
            status: u32,
            opcode: u32,
            vendor_err: u32,
            byte_len: u32,
            /// Big-endian. It is also `invalidated_rkey`, in the host's order.
            imm_data: u32,
            qp_num: u32,
            src_qp: u32,
            wc_flags: u32,
            pkey_index: u16,
            slid: u16,
            sl: u8,
            dlid_path_bits: u8,
        }
    }
}
