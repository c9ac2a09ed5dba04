//! The attributes and events of devices and ports.

use std::ffi::{c_char, c_int, c_void};

/// A slot of the table that only old programs call through.
pub type Unused = *mut c_void;

declare! {
    constants {
        i32 {
            IBV_NODE_CA = 1,
            IBV_NODE_RNIC = 4,
        }
        i32 {
            IBV_TRANSPORT_IB = 0,
            IBV_TRANSPORT_IWARP = 1,
            IBV_TRANSPORT_UNSPECIFIED = 4,
        }
        u32 {
            IBV_DEVICE_CURR_QP_STATE_MOD = 1 << 7,
            IBV_DEVICE_SYS_IMAGE_GUID = 1 << 11,
            IBV_DEVICE_RC_RNR_NAK_GEN = 1 << 12,
            IBV_DEVICE_SRQ_RESIZE = 1 << 13,
            IBV_DEVICE_MEM_WINDOW = 1 << 17,
            IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
        }
        u32 {
            IBV_ATOMIC_NONE = 0,
            IBV_ATOMIC_GLOB = 2,
        }
        u32 {
            IBV_MTU_1024 = 3,
            IBV_MTU_4096 = 5,
        }
        u32 {
            IBV_PORT_DOWN = 1,
            IBV_PORT_ACTIVE = 4,
            IBV_PORT_CM_SUP = 1 << 16,
            IBV_PORT_IP_BASED_GIDS = 1 << 26,
        }
        u8 {
            IBV_LINK_LAYER_UNSPECIFIED = 0,
            IBV_LINK_LAYER_ETHERNET = 2,
            IBV_QPF_GRH_REQUIRED = 1,
        }
        u32 {
            IBV_GID_TYPE_IB = 0,
            IBV_GID_TYPE_ROCE_V1 = 1,
            IBV_GID_TYPE_ROCE_V2 = 2,
        }
        u32 {
            IBV_FORK_UNNEEDED = 2,
        }
        u32 {
            IBV_ACCESS_LOCAL_WRITE = 1,
            IBV_ACCESS_REMOTE_WRITE = 1 << 1,
            IBV_ACCESS_REMOTE_READ = 1 << 2,
            IBV_ACCESS_REMOTE_ATOMIC = 1 << 3,
            IBV_ACCESS_MW_BIND = 1 << 4,
            IBV_ACCESS_ZERO_BASED = 1 << 5,
            IBV_ACCESS_HUGETLB = 1 << 7,
            IBV_ACCESS_OPTIONAL_RANGE = 0x3ff << 20,
        }
        c_int {
            IBV_REREG_MR_CHANGE_TRANSLATION = 1,
            IBV_REREG_MR_CHANGE_PD = 1 << 1,
            IBV_REREG_MR_CHANGE_ACCESS = 1 << 2,
            IBV_REREG_MR_FLAGS_SUPPORTED = 7,
        }
        u32 {
            IBV_EVENT_CQ_ERR = 0,
            IBV_EVENT_QP_FATAL = 1,
            IBV_EVENT_QP_REQ_ERR = 2,
            IBV_EVENT_QP_ACCESS_ERR = 3,
            IBV_EVENT_COMM_EST = 4,
            IBV_EVENT_DEVICE_FATAL = 8,
            IBV_EVENT_PORT_ACTIVE = 9,
            IBV_EVENT_PORT_ERR = 10,
            IBV_EVENT_SRQ_ERR = 14,
            IBV_EVENT_SRQ_LIMIT_REACHED = 15,
            IBV_EVENT_QP_LAST_WQE_REACHED = 16,
            IBV_EVENT_GID_CHANGE = 18,
        }
    }

    records {
        struct ibv_device {
            _ops: [Unused; 2],
            node_type: i32,
            transport_type: i32,
            name: [c_char; 64],
            dev_name: [c_char; 64],
            dev_path: [c_char; 256],
            ibdev_path: [c_char; 256],
        }

        struct ibv_device_attr {
            fw_ver: [c_char; 64],
            node_guid: u64,
            sys_image_guid: u64,
            max_mr_size: u64,
            page_size_cap: u64,
            vendor_id: u32,
            vendor_part_id: u32,
            hw_ver: u32,
            max_qp: c_int,
            max_qp_wr: c_int,
            device_cap_flags: u32,
            max_sge: c_int,
            max_sge_rd: c_int,
            max_cq: c_int,
            max_cqe: c_int,
            max_mr: c_int,
            max_pd: c_int,
            max_qp_rd_atom: c_int,
            max_ee_rd_atom: c_int,
            max_res_rd_atom: c_int,
            max_qp_init_rd_atom: c_int,
            max_ee_init_rd_atom: c_int,
            atomic_cap: u32,
            max_ee: c_int,
            max_rdd: c_int,
            max_mw: c_int,
            max_raw_ipv6_qp: c_int,
            max_raw_ethy_qp: c_int,
            max_mcast_grp: c_int,
            max_mcast_qp_attach: c_int,
            max_total_mcast_qp_attach: c_int,
            max_ah: c_int,
            max_fmr: c_int,
            max_map_per_fmr: c_int,
            max_srq: c_int,
            max_srq_wr: c_int,
            max_srq_sge: c_int,
            max_pkeys: u16,
            local_ca_ack_delay: u8,
            phys_port_cnt: u8,
        }

        /// The `ibv_query_port` symbol fills it as far as `flags`.
        struct ibv_port_attr {
            state: u32,
            max_mtu: u32,
            active_mtu: u32,
            gid_tbl_len: c_int,
            port_cap_flags: u32,
            max_msg_sz: u32,
            bad_pkey_cntr: u32,
            qkey_viol_cntr: u32,
            pkey_tbl_len: u16,
            lid: u16,
            sm_lid: u16,
            lmc: u8,
            max_vl_num: u8,
            sm_sl: u8,
            subnet_timeout: u8,
            init_type_reply: u8,
            active_width: u8,
            active_speed: u8,
            phys_state: u8,
            link_layer: u8,
            flags: u8,
            port_cap_flags2: u16,
            active_speed_ex: u32,
        }

        union ibv_gid {
            raw: [u8; 16],
            global: [u64; 2],
        }

        struct ibv_gid_entry {
            gid: ibv_gid,
            gid_index: u32,
            port_num: u32,
            gid_type: u32,
            ndev_ifindex: u32,
        }

        struct ibv_async_event {
            /// A queue pair, a completion queue or a port's number, as the type says.
            element: *mut c_void,
            event_type: u32,
        }
    }
}

impl ibv_gid {
    pub fn octets(self) -> [u8; 16] {
        // SAFETY: both members fill the union, and any bytes are a GID.
        unsafe { self.raw }
    }
}
