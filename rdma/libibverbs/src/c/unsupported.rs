//! What we do not offer. The system's libraries would take our objects for their own and crash, so
//! each of these is answered here. None looks at its arguments, which C lets a callee ignore.

use super::*;

macro_rules! refuse {
    ($($type:ty = $answer:expr => $($name:ident)+;)+) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            set_errno(Errno::OPNOTSUPP);
            $answer
        }
    )+)+};
}

refuse! {
    *mut c_void = ptr::null_mut() =>
        ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm ibv_reg_dmabuf_mr
        ibv_alloc_dmah ibv_create_comp_cntr;
    c_int = libc::EOPNOTSUPP =>
        ibv_attach_mcast ibv_detach_mcast ibv_query_ece ibv_set_ece ibv_query_port_speed
        ibv_qp_attach_comp_cntr _ibv_query_comp_cntr_caps;
    c_int = -libc::EOPNOTSUPP =>
        ibv_resolve_eth_l2_from_gid;
    c_int = -1 =>
        rdma_join_multicast rdma_join_multicast_ex rdma_leave_multicast rdma_set_local_ece
        rdma_get_remote_ece rdma_reject_ece rdma_resolve_addrinfo rdma_query_addrinfo
        rdma_write_cm_event;
    () = () =>
        ibv_unimport_pd ibv_unimport_mr;
}
