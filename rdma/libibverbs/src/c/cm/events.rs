//! Event channels and events.

use super::*;

use crate::require;

#[repr(C)]
struct Event {
    c: rdma_cm_event,
    /// It owns the private data.
    notice: Notice,
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    // SAFETY: the contract covers every pointer that this follows.
    unsafe {
        null_or(create(|_| {
            let open = |adapter: &mut Adapter| {
                shared(adapter).and_then(|_| adapter.create_channel(Some(0)))
            };
            let (handle, fd) = shielded(|| runtime::open(open))?;
            Ok(Channel { c: rdma_event_channel { fd }, handle })
        }))
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: the contract covers `channel`.
    let _ = unsafe {
        destroy(channel.cast::<Channel>(), |adapter| adapter.destroy_channel(handle(channel)?))
    };
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_event,
) -> c_int {
    // SAFETY: the contract covers `channel` and `out`.
    unsafe {
        let event = require(!out.is_null(), Errno::INVAL).and_then(|()| next(channel));
        minus_one_or_zero(event.and_then(|event| output(out, event)))
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: the contract covers `event`.
    unsafe {
        minus_one_or_zero(call(|adapter| {
            require(!event.is_null(), Errno::INVAL)?;
            adapter.acknowledge(Box::from_raw(event.cast::<Event>()).notice.owner, 1);
            Ok(())
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_write_cm_event(
    id: *mut rdma_cm_id,
    kind: u32,
    status: c_int,
    arg: u64,
) -> c_int {
    // SAFETY: the contract covers `id`.
    unsafe {
        minus_one_or_zero(call(|adapter| {
            require(kind == RDMA_CM_EVENT_USER, Errno::INVAL)?;
            adapter.write_event(handle(id)?, kind, status, arg)
        }))
    }
}

pub(super) unsafe fn next(channel: *mut rdma_event_channel) -> Result<*mut rdma_cm_event> {
    // SAFETY: the contract covers `channel`.
    unsafe {
        let event =
            next_event(handle(channel)?, |adapter, notice| describe(adapter, notice, channel))?;
        let listener = (*event).listen_id;
        if !listener.is_null() && (*listener.cast::<Id>()).is_synchronous {
            migrate((*event).id, ptr::null_mut())?;
        }
        Ok(event)
    }
}

/// If the identifier is synchronous, waits for the event that its last call leads to.
pub(super) unsafe fn complete(id: *mut rdma_cm_id) -> Result<()> {
    // SAFETY: the contract covers `id`.
    unsafe {
        if !(*id.cast::<Id>()).is_synchronous {
            return Ok(());
        }
        release(id);
        (*id).event = next((*id).channel)?;
        match *(*id).event {
            rdma_cm_event { status: 0, .. } => Ok(()),
            rdma_cm_event { status: status @ ..0, .. } => Err(Errno::from_raw_os_error(-status)),
            _ => Err(Errno::CONNREFUSED),
        }
    }
}

/// Acknowledges the event that a synchronous identifier holds.
pub(super) unsafe fn release(id: *mut rdma_cm_id) {
    // SAFETY: the contract covers `id`.
    unsafe {
        if !(*id).event.is_null() {
            rdma_ack_cm_event((&raw mut (*id).event).replace(ptr::null_mut()));
        }
    }
}

/// With no channel, the identifier becomes synchronous.
pub(super) unsafe fn migrate(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> Result<()> {
    // SAFETY: the contract covers `id` and `channel`.
    unsafe {
        let (ours, is_synchronous) = (handle(id)?, channel.is_null());
        let (old, was_synchronous) = ((*id).channel, (*id.cast::<Id>()).is_synchronous);
        require(!(is_synchronous && was_synchronous), Errno::INVAL)?;
        let channel = if is_synchronous { non_null(rdma_create_event_channel())? } else { channel };
        call(|adapter| {
            adapter.migrate(ours, handle(channel)?)?;
            (*id).channel = channel;
            (*id.cast::<Id>()).is_synchronous = is_synchronous;
            Ok(())
        })?;
        if was_synchronous {
            release(id);
            rdma_destroy_event_channel(old);
        }
        Ok(())
    }
}

/// Makes the event, and brings its identifier up to date.
unsafe fn describe(
    adapter: &mut Adapter,
    notice: Notice,
    channel: *mut rdma_event_channel,
) -> Result<*mut rdma_cm_event> {
    let mut id = from_token::<rdma_cm_id>(notice.token);
    // SAFETY: the contract covers `channel`.
    unsafe {
        if let Some((handle, qp_type)) = notice.request {
            // A request's new identifier inherits from its listener.
            let c = rdma_cm_id {
                channel,
                context: (*id).context,
                ps: (*id).ps,
                qp_type,
                ..Default::default()
            };
            id = create(|token| {
                adapter.adopt(handle, token).map(|()| Id { c, handle, ..Id::default() })
            })?
            .cast();
        }
        let mut c =
            rdma_cm_event { id, event: notice.kind, status: notice.status, ..Default::default() };
        let is_request = notice.kind == RDMA_CM_EVENT_CONNECT_REQUEST;
        let is_up =
            matches!(notice.kind, RDMA_CM_EVENT_ESTABLISHED | RDMA_CM_EVENT_CONNECT_RESPONSE);
        if is_request || is_up || notice.kind == RDMA_CM_EVENT_ADDR_RESOLVED {
            addresses::set_ends(adapter, id, notice.ends)?;
        }
        if is_request || notice.kind == RDMA_CM_EVENT_ROUTE_RESOLVED {
            addresses::set_path(adapter, id);
        }
        if is_request {
            c.listen_id = from_token(notice.token);
        }
        if let Some(param) = notice.param {
            c.param.conn = rdma_conn_param {
                responder_resources: param.responder_resources,
                initiator_depth: param.initiator_depth,
                flow_control: param.flow_control.into(),
                retry_count: param.retry_count,
                rnr_retry_count: param.rnr_retry_count,
                srq: param.srq.into(),
                qp_num: param.qp_num,
                ..Default::default()
            };
        }
        if let Some(&(ah_attr, qp_num, qkey)) = notice.service.as_deref() {
            c.param.ud = rdma_ud_param { ah_attr, qp_num, qkey, ..Default::default() };
        }
        if notice.kind == RDMA_CM_EVENT_USER {
            c.param.arg = notice.arg;
        }
        if is_up || notice.kind == RDMA_CM_EVENT_REJECTED {
            refresh_state(adapter, id);
        }
        // The private data is at the same place in both kinds of parameters.
        if !notice.data.is_empty() {
            c.param.conn.private_data = notice.data.as_ptr().cast();
            c.param.conn.private_data_len = notice.data.len().try_into().unwrap_or(u8::MAX);
        }
        Ok(Box::into_raw(Box::new(Event { c, notice })).cast())
    }
}
