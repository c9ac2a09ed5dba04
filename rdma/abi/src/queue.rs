//! The attributes of queue pairs, shared receive queues and address handles.

use std::ffi::{c_int, c_void};

use crate::{ibv_cq, ibv_gid, ibv_srq};

declare! {
    constants {
        u32 {
            IBV_QPT_RC = 2,
            IBV_QPT_UC = 3,
            IBV_QPT_UD = 4,
        }
        u32 {
            IBV_QPS_RESET = 0,
            IBV_QPS_INIT = 1,
            IBV_QPS_RTR = 2,
            IBV_QPS_RTS = 3,
            IBV_QPS_SQD = 4,
            IBV_QPS_ERR = 6,
        }
        c_int {
            IBV_QP_STATE = 1,
            IBV_QP_CUR_STATE = 1 << 1,
            IBV_QP_ACCESS_FLAGS = 1 << 3,
            IBV_QP_PKEY_INDEX = 1 << 4,
            IBV_QP_PORT = 1 << 5,
            IBV_QP_QKEY = 1 << 6,
            IBV_QP_AV = 1 << 7,
            IBV_QP_PATH_MTU = 1 << 8,
            IBV_QP_TIMEOUT = 1 << 9,
            IBV_QP_RETRY_CNT = 1 << 10,
            IBV_QP_RNR_RETRY = 1 << 11,
            IBV_QP_RQ_PSN = 1 << 12,
            IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
            IBV_QP_ALT_PATH = 1 << 14,
            IBV_QP_MIN_RNR_TIMER = 1 << 15,
            IBV_QP_SQ_PSN = 1 << 16,
            IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
            IBV_QP_PATH_MIG_STATE = 1 << 18,
            IBV_QP_DEST_QPN = 1 << 20,
            IBV_QP_RATE_LIMIT = 1 << 25,
            IBV_SRQ_MAX_WR = 1,
            IBV_SRQ_LIMIT = 1 << 1,
        }
    }

    records {
        struct ibv_srq_attr {
            max_wr: u32,
            max_sge: u32,
            srq_limit: u32,
        }

        struct ibv_srq_init_attr {
            srq_context: *mut c_void,
            attr: ibv_srq_attr,
        }

        struct ibv_qp_cap {
            max_send_wr: u32,
            max_recv_wr: u32,
            max_send_sge: u32,
            max_recv_sge: u32,
            max_inline_data: u32,
        }

        struct ibv_qp_init_attr {
            qp_context: *mut c_void,
            send_cq: *mut ibv_cq,
            recv_cq: *mut ibv_cq,
            srq: *mut ibv_srq,
            cap: ibv_qp_cap,
            qp_type: u32,
            sq_sig_all: c_int,
        }

        struct ibv_qp_attr {
            qp_state: u32,
            cur_qp_state: u32,
            path_mtu: u32,
            path_mig_state: u32,
            qkey: u32,
            rq_psn: u32,
            sq_psn: u32,
            dest_qp_num: u32,
            qp_access_flags: u32,
            cap: ibv_qp_cap,
            ah_attr: ibv_ah_attr,
            alt_ah_attr: ibv_ah_attr,
            pkey_index: u16,
            alt_pkey_index: u16,
            en_sqd_async_notify: u8,
            sq_draining: u8,
            max_rd_atomic: u8,
            max_dest_rd_atomic: u8,
            min_rnr_timer: u8,
            port_num: u8,
            timeout: u8,
            retry_cnt: u8,
            rnr_retry: u8,
            alt_port_num: u8,
            alt_timeout: u8,
            rate_limit: u32,
        }

        struct ibv_global_route {
            dgid: ibv_gid,
            flow_label: u32,
            sgid_index: u8,
            hop_limit: u8,
            traffic_class: u8,
        }

        struct ibv_ah_attr {
            grh: ibv_global_route,
            dlid: u16,
            sl: u8,
            src_path_bits: u8,
            static_rate: u8,
            is_global: u8,
            port_num: u8,
        }

        /// What a datagram's receive starts with. Over IPv4 only its last 20 bytes, the IP header, are set.
        struct ibv_grh {
            version_tclass_flow: u32,
            paylen: u16,
            next_hdr: u8,
            hop_limit: u8,
            sgid: ibv_gid,
            dgid: ibv_gid,
        }
    }
}
