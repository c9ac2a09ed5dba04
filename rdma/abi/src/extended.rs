//! The extended verbs, which programs reach through tables of functions and never by a symbol.

use std::ffi::{c_int, c_uint, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use crate::{
    Unused, ibv_ah, ibv_comp_channel, ibv_context, ibv_cq, ibv_device_attr, ibv_mw,
    ibv_mw_bind_info, ibv_pd, ibv_port_attr, ibv_qp, ibv_qp_cap, ibv_sge, ibv_srq, ibv_srq_attr,
};

/// Makes an object from its extended attributes, or sets errno.
pub type Create<Attributes, Object> =
    unsafe extern "C" fn(*mut ibv_context, *mut Attributes) -> *mut Object;
pub type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int;
pub type QueryDevice =
    unsafe extern "C" fn(*mut ibv_context, *const u32, *mut ibv_device_attr_ex, usize) -> c_int;
/// Reads something of the completion that a queue is at.
pub type Reader<T> = unsafe extern "C" fn(*mut ibv_cq_ex) -> T;

declare! {
    constants {
        u32 {
            IBV_CQ_INIT_ATTR_MASK_FLAGS = 1,
            IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1,
            IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN = 1 << 1,
            IBV_WC_STANDARD_FLAGS = 0x7f,
        }
        u32 {
            IBV_QP_INIT_ATTR_PD = 1,
            IBV_QP_INIT_ATTR_CREATE_FLAGS = 1 << 2,
            IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
        }
        u32 {
            IBV_QP_EX_WITH_RDMA_WRITE = 1,
            IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1,
            IBV_QP_EX_WITH_SEND = 1 << 2,
            IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
            IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
            IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5,
            IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6,
            IBV_QP_EX_WITH_LOCAL_INV = 1 << 7,
            IBV_QP_EX_WITH_BIND_MW = 1 << 8,
            IBV_QP_EX_WITH_SEND_WITH_INV = 1 << 9,
        }
        u32 {
            IBV_SRQ_INIT_ATTR_TYPE = 1,
            IBV_SRQ_INIT_ATTR_PD = 1 << 1,
            IBV_SRQT_BASIC = 0,
        }
        u32 {
            IBV_REG_MR_MASK_IOVA = 1,
            IBV_REG_MR_MASK_ADDR = 1 << 1,
            IBV_REG_MR_MASK_FD = 1 << 2,
            IBV_REG_MR_MASK_BUF = 1 << 5,
        }
    }

    records {
        /// It grows at the front, and `sz` says how much of it there is.
        #[expect(non_snake_case, reason = "C's names")]
        struct verbs_context {
            free_buf: Unused,
            alloc_buf: Unused,
            dm_export_dmabuf_fd: Unused,
            reg_mr_ex: Unused,
            dealloc_dmah: Unused,
            alloc_dmah: Unused,
            query_port: Option<QueryPort>,
            advise_mr: Unused,
            alloc_null_mr: Unused,
            read_counters: Unused,
            attach_counters_point_flow: Unused,
            create_counters: Unused,
            destroy_counters: Unused,
            reg_dm_mr: Unused,
            alloc_dm: Unused,
            free_dm: Unused,
            modify_flow_action_esp: Unused,
            destroy_flow_action: Unused,
            create_flow_action_esp: Unused,
            modify_qp_rate_limit: Unused,
            alloc_parent_domain: Unused,
            dealloc_td: Unused,
            alloc_td: Unused,
            modify_cq: Unused,
            post_srq_ops: Unused,
            destroy_rwq_ind_table: Unused,
            create_rwq_ind_table: Unused,
            destroy_wq: Unused,
            modify_wq: Unused,
            create_wq: Unused,
            query_rt_values: Unused,
            create_cq_ex: Option<Create<ibv_cq_init_attr_ex, ibv_cq_ex>>,
            r#priv: Unused,
            query_device_ex: Option<QueryDevice>,
            ibv_destroy_flow: Unused,
            ABI_placeholder2: Unused,
            ibv_create_flow: Unused,
            ABI_placeholder1: Unused,
            open_qp: Unused,
            create_qp_ex: Option<Create<ibv_qp_init_attr_ex, ibv_qp>>,
            get_srq_num: Unused,
            create_srq_ex: Unused,
            open_xrcd: Unused,
            close_xrcd: Unused,
            _ABI_placeholder3: u64,
            sz: usize,
            context: ibv_context,
        }

        /// Each of the nested structs is an array of its size here.
        struct ibv_device_attr_ex {
            orig_attr: ibv_device_attr,
            comp_mask: u32,
            odp_caps: [u64; 3],
            completion_timestamp_mask: u64,
            hca_core_clock: u64,
            device_cap_flags_ex: u64,
            tso_caps: [u32; 2],
            rss_caps: [u64; 4],
            max_wq_type_rq: u32,
            packet_pacing_caps: [u32; 3],
            raw_packet_caps: u32,
            tm_caps: [u32; 5],
            cq_mod_caps: [u16; 2],
            max_dm_size: u64,
            pci_atomic_caps: [u16; 3],
            xrc_odp_caps: u32,
            phys_port_cnt_ex: u32,
        }

        struct ibv_mr_init_attr {
            length: usize,
            access: c_int,
            comp_mask: u64,
            iova: u64,
            addr: *mut c_void,
            fd: c_int,
            fd_offset: u64,
            dmah: Unused,
            buf: Unused,
        }

        struct ibv_cq_init_attr_ex {
            cqe: u32,
            cq_context: *mut c_void,
            channel: *mut ibv_comp_channel,
            comp_vector: u32,
            wc_flags: u64,
            comp_mask: u32,
            flags: u32,
            parent_domain: *mut ibv_pd,
        }

        /// It starts as an `ibv_cq` does.
        struct ibv_cq_ex {
            context: *mut ibv_context,
            channel: *mut ibv_comp_channel,
            cq_context: *mut c_void,
            handle: u32,
            cqe: c_int,
            mutex: pthread_mutex_t,
            cond: pthread_cond_t,
            comp_events_completed: u32,
            async_events_completed: u32,
            comp_mask: u32,
            status: u32,
            wr_id: u64,
            start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut u32) -> c_int>,
            next_poll: Option<Reader<c_int>>,
            end_poll: Option<Reader<()>>,
            read_opcode: Option<Reader<u32>>,
            read_vendor_err: Option<Reader<u32>>,
            read_byte_len: Option<Reader<u32>>,
            read_imm_data: Option<Reader<u32>>,
            read_qp_num: Option<Reader<u32>>,
            read_src_qp: Option<Reader<u32>>,
            read_wc_flags: Option<Reader<c_uint>>,
            read_slid: Option<Reader<u32>>,
            read_sl: Option<Reader<u8>>,
            read_dlid_path_bits: Option<Reader<u8>>,
            read_completion_ts: Unused,
            read_cvlan: Unused,
            read_flow_tag: Unused,
            read_tm_info: Unused,
            read_completion_wallclock_ns: Unused,
        }

        /// It starts as an `ibv_qp_init_attr` does.
        struct ibv_qp_init_attr_ex {
            qp_context: *mut c_void,
            send_cq: *mut ibv_cq,
            recv_cq: *mut ibv_cq,
            srq: *mut ibv_srq,
            cap: ibv_qp_cap,
            qp_type: u32,
            sq_sig_all: c_int,
            comp_mask: u32,
            pd: *mut ibv_pd,
            xrcd: Unused,
            create_flags: u32,
            max_tso_header: u16,
            rwq_ind_tbl: Unused,
            rx_hash_conf: [u64; 3],
            source_qpn: u32,
            send_ops_flags: u64,
        }

        /// It starts as an `ibv_srq_init_attr` does.
        struct ibv_srq_init_attr_ex {
            srq_context: *mut c_void,
            attr: ibv_srq_attr,
            comp_mask: u32,
            srq_type: u32,
            pd: *mut ibv_pd,
            xrcd: Unused,
            cq: *mut ibv_cq,
            tm_cap: [u32; 2],
        }

        struct ibv_data_buf {
            addr: *mut c_void,
            length: usize,
        }

        struct ibv_qp_ex {
            qp_base: ibv_qp,
            comp_mask: u64,
            wr_id: u64,
            wr_flags: c_uint,
            wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64)>,
            wr_atomic_fetch_add: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64)>,
            wr_bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_mw, u32, *const ibv_mw_bind_info)>,
            wr_local_inv: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
            wr_rdma_read: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
            wr_rdma_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
            wr_rdma_write_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
            wr_send: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
            wr_send_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
            wr_send_inv: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
            wr_send_tso: Unused,
            wr_set_ud_addr: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32)>,
            wr_set_xrc_srqn: Unused,
            wr_set_inline_data: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut c_void, usize)>,
            wr_set_inline_data_list:
                Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_data_buf)>,
            wr_set_sge: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
            wr_set_sge_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge)>,
            wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
            wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
            wr_abort: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
            wr_atomic_write: Unused,
            wr_flush: Unused,
        }
    }
}
