//! librdmacm.

mod addresses;
mod addrinfo;
mod events;
mod ids;
mod queues;

use enara_rdma_abi::*;

use super::*;

#[repr(C)]
#[derive(Default)]
struct Channel {
    c: rdma_event_channel,
    handle: Handle,
}

#[repr(C)]
#[derive(Default)]
struct Id {
    c: rdma_cm_id,
    handle: Handle,
    /// It has a channel of its own, and each call waits for its event.
    is_synchronous: bool,
    path: ibv_sa_path_rec,
    /// For a listener: the queue pair that each request is given.
    template: Option<ibv_qp_init_attr>,
    /// What `rdma_resolve_addrinfo` found, until the program asks for it. The adapter's lock guards it.
    addrinfo: *mut rdma_addrinfo,
}

impl Object for rdma_event_channel {
    unsafe fn handle(this: *const Self) -> Handle {
        // SAFETY: the contract covers `this`.
        unsafe { (*this.cast::<Channel>()).handle }
    }
}

impl Object for rdma_cm_id {
    unsafe fn handle(this: *const Self) -> Handle {
        // SAFETY: the contract covers `this`.
        unsafe { (*this.cast::<Id>()).handle }
    }
}

/// The context that all identifiers share, and its default domain. They are never closed.
unsafe fn shared(adapter: &mut Adapter) -> Result<*mut ibv_pd> {
    // SAFETY: the contract covers every pointer that this follows.
    unsafe {
        if adapter.default_domain.is_none() {
            let context = device::new_context(adapter)?;
            adapter.default_domain =
                Some(memory::new_domain(adapter, context)?.expose_provenance());
        }
        adapter.default_domain.map(from_token).ok_or(Errno::NODEV)
    }
}

/// Copies in the state that the connection manager has moved the queue pair to. A program may have
/// destroyed that without telling the identifier, so the adapter is asked for it.
unsafe fn refresh_state(adapter: &mut Adapter, id: *mut rdma_cm_id) {
    // SAFETY: the contract covers `id`.
    unsafe {
        if let Ok((token, state)) = handle(id).and_then(|id| adapter.qp_of(id)) {
            (*from_token::<ibv_qp>(token)).state = state;
        }
    }
}

fn non_null<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(last_errno()) } else { Ok(object) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    // SAFETY: the contract covers `count`.
    unsafe {
        let domain = shielded(|| runtime::open(|adapter| shared(adapter)));
        device::list_of(domain.map(|pd| (*pd).context), count)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    // SAFETY: the contract covers `list`.
    unsafe { device::free_list(list) };
}
