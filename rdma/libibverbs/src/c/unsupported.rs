//! What we do not offer.

use super::*;

refuse! {
    *mut c_void = ptr::null_mut() =>
        ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm ibv_reg_dmabuf_mr
        ibv_alloc_dmah ibv_create_comp_cntr;
    c_int = libc::EOPNOTSUPP =>
        ibv_attach_mcast ibv_detach_mcast ibv_query_ece ibv_set_ece ibv_query_port_speed
        ibv_qp_attach_comp_cntr _ibv_query_comp_cntr_caps ibv_dealloc_dmah
        ibv_destroy_comp_cntr ibv_inc_comp_cntr ibv_inc_err_comp_cntr ibv_read_comp_cntr
        ibv_read_err_comp_cntr ibv_set_comp_cntr ibv_set_err_comp_cntr;
    c_int = -libc::EOPNOTSUPP =>
        ibv_resolve_eth_l2_from_gid;
    c_int = -1 =>
        ibv_dm_export_dmabuf_fd
        rdma_join_multicast rdma_join_multicast_ex rdma_leave_multicast rdma_set_local_ece
        rdma_get_remote_ece rdma_reject_ece;
    () = () =>
        ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm
        // These convert the kernel's structs, for providers.
        ibv_copy_ah_attr_from_kern ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern
        ibv_copy_qp_attr_from_kern;
}
