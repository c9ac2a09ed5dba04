//! Identifiers: making them, and the steps of a connection.

use std::time::Duration;

use enara_rdma_engine::ConnParam;
use enara_rdma_proto::cm::PortSpace;

use super::events::{self, complete};
use super::*;
use crate::adapter::Parameters;
use crate::require;

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    // SAFETY: the contract covers `channel`, `out` and `context`.
    unsafe {
        let id = require(!out.is_null(), Errno::INVAL).and_then(|()| new_id(channel, context, ps));
        minus_one_or_zero(id.and_then(|id| output(out, id)))
    }
}

pub(super) unsafe fn new_id(
    channel: *mut rdma_event_channel,
    context: *mut c_void,
    ps: u32,
) -> Result<*mut rdma_cm_id> {
    let (space, qp_type) = match ps {
        RDMA_PS_TCP => (PortSpace::Tcp, IBV_QPT_RC),
        RDMA_PS_UDP => (PortSpace::Udp, IBV_QPT_UD),
        _ => return Err(Errno::OPNOTSUPP),
    };
    let is_synchronous = channel.is_null();
    // SAFETY: the contract covers `channel` and `context`.
    unsafe {
        let channel =
            if is_synchronous { non_null(events::rdma_create_event_channel())? } else { channel };
        let id = create(|token| {
            let handle = call(|adapter| adapter.create_id(token, handle(channel)?, space))?;
            let c = rdma_cm_id { channel, context, ps, qp_type, ..Default::default() };
            Ok(Id { c, handle, is_synchronous, ..Id::default() })
        });
        if id.is_err() && is_synchronous {
            events::rdma_destroy_event_channel(channel);
        }
        id.map(<*mut Id>::cast)
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the contract covers `id`.
    unsafe {
        minus_one_or_zero(handle(id).and_then(|handle| {
            events::release(id);
            shielded(|| let_events_be_taken(handle))?;
            let own = (*id.cast::<Id>()).is_synchronous.then_some((*id).channel);
            let unasked = (*id.cast::<Id>()).addrinfo;
            destroy(id.cast::<Id>(), |adapter| adapter.destroy_id(handle))?;
            addrinfo::rdma_freeaddrinfo(unasked);
            if let Some(channel) = own {
                events::rdma_destroy_event_channel(channel);
            }
            Ok(())
        }))
    }
}

/// A thread that has seen its channel become readable would block for ever if the event were then
/// withdrawn. rping has that race, and our disconnections come quickly enough to meet it.
fn let_events_be_taken(id: Handle) -> Result<()> {
    const GRACE_MS: usize = 200;
    for _ in 0..GRACE_MS {
        if runtime::with(|adapter| adapter.has_event(id))? != (true, true) {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    // SAFETY: the contract covers `id` and `channel`.
    unsafe { minus_one_or_zero(events::migrate(id, channel)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    option: c_int,
    value: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the contract covers `id` and `value`.
    unsafe {
        minus_one_or_zero(call(|adapter| match (level, option, array(value.cast::<u8>(), len)?) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[timeout]) => {
                adapter.set_timeout(handle(id)?, timeout)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[class]) => {
                adapter.set_traffic_class(handle(id)?, class)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, int @ &[_, _, _, _]) => {
                adapter.set_reuseaddr(handle(id)?, int != [0; 4])
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, int @ &[_, _, _, _]) => {
                adapter.set_afonly(handle(id)?, int != [0; 4])
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => {
                Err(Errno::INVAL)
            }
            _ => Err(Errno::OPNOTSUPP),
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut libc::sockaddr) -> c_int {
    // SAFETY: the contract covers `id` and `address`.
    unsafe { minus_one_or_zero(bind(id, address)) }
}

pub(super) unsafe fn bind(id: *mut rdma_cm_id, address: *mut libc::sockaddr) -> Result<()> {
    // SAFETY: the contract covers `id` and `address`.
    unsafe {
        call(|adapter| {
            let ends = adapter.bind(handle(id)?, addresses::read(address)?.ok_or(Errno::INVAL)?)?;
            addresses::set_ends(adapter, id, ends)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, _backlog: c_int) -> c_int {
    // SAFETY: the contract covers `id`.
    unsafe {
        minus_one_or_zero(call(|adapter| {
            let ends = adapter.listen(handle(id)?)?;
            addresses::set_ends(adapter, id, ends)
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    from: *mut libc::sockaddr,
    to: *mut libc::sockaddr,
    timeout_ms: c_int,
) -> c_int {
    // SAFETY: the contract covers `id`, `from` and `to`.
    unsafe { minus_one_or_zero(resolve_address(id, from, to, timeout_ms)) }
}

pub(super) unsafe fn resolve_address(
    id: *mut rdma_cm_id,
    from: *mut libc::sockaddr,
    to: *mut libc::sockaddr,
    timeout_ms: c_int,
) -> Result<()> {
    // SAFETY: the contract covers `id`, `from` and `to`.
    unsafe {
        call(|adapter| {
            let (from, to) = (addresses::read(from)?, addresses::read(to)?.ok_or(Errno::INVAL)?);
            let timeout = Duration::from_millis(timeout_ms.try_into().unwrap_or(0));
            adapter.resolve_address(handle(id)?, from, to, timeout)
        })?;
        complete(id)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_route(id: *mut rdma_cm_id, _timeout: c_int) -> c_int {
    // SAFETY: the contract covers `id`.
    unsafe { minus_one_or_zero(resolve_route(id)) }
}

pub(super) unsafe fn resolve_route(id: *mut rdma_cm_id) -> Result<()> {
    // SAFETY: the contract covers `id`.
    unsafe { call(|adapter| adapter.resolve_route(handle(id)?)).and_then(|()| complete(id)) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_connect(
    id: *mut rdma_cm_id,
    offer: *mut rdma_conn_param,
) -> c_int {
    // SAFETY: the contract covers `id` and `offer`.
    unsafe { minus_one_or_zero(take_step(id, offer, Adapter::connect).and_then(|()| complete(id))) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(id: *mut rdma_cm_id, offer: *mut rdma_conn_param) -> c_int {
    // SAFETY: the contract covers `id` and `offer`.
    unsafe {
        minus_one_or_zero(take_step(id, offer, Adapter::accept).and_then(|()| {
            if (*id).ps == RDMA_PS_TCP {
                return complete(id);
            }
            // No event follows a SIDR_REP.
            events::release(id);
            Ok(())
        }))
    }
}

unsafe fn take_step(
    id: *mut rdma_cm_id,
    offer: *mut rdma_conn_param,
    step: impl Fn(&mut Adapter, Handle, &Parameters) -> Result<()> + Copy,
) -> Result<()> {
    // SAFETY: the contract covers `id` and `offer`.
    unsafe {
        call(|adapter| {
            let offer = input(offer).ok();
            let data = offer.and_then(|it| array(it.private_data.cast(), it.private_data_len).ok());
            let param = offer.map(|offer| ConnParam {
                responder_resources: offer.responder_resources,
                initiator_depth: offer.initiator_depth,
                retry_count: offer.retry_count,
                rnr_retry_count: offer.rnr_retry_count,
                flow_control: offer.flow_control & 1 != 0,
                srq: offer.srq != 0,
                qp_num: offer.qp_num,
            });
            let data = data.unwrap_or_default().to_vec();
            let parameters = Parameters { own: handle((*id).qp).ok(), param, data };
            step(adapter, handle(id)?, &parameters)?;
            refresh_state(adapter, id);
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_reject(
    id: *mut rdma_cm_id,
    data: *const c_void,
    len: u8,
) -> c_int {
    // SAFETY: the contract covers `id` and `data`.
    unsafe {
        let data = array(data.cast(), len).unwrap_or_default();
        minus_one_or_zero(call(|adapter| adapter.reject(handle(id)?, data)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the contract covers `id`.
    unsafe { minus_one_or_zero(call(|adapter| adapter.establish(handle(id)?))) }
}

/// The engine sees for itself when traffic overtakes the RTU.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    // SAFETY: the contract covers `id`.
    unsafe { minus_one_or_zero(handle(id).and(require(event == IBV_EVENT_COMM_EST, Errno::INVAL))) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the contract covers `id`.
    unsafe {
        let has_event = call(|adapter| {
            adapter.disconnect(handle(id)?)?;
            refresh_state(adapter, id);
            adapter.has_event(handle(id)?).map(|(has_event, _)| has_event)
        });
        minus_one_or_zero(
            has_event.and_then(|has_event| if has_event { complete(id) } else { Ok(()) }),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    out: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: the contract covers `id`, `out` and `mask`.
    unsafe {
        minus_one_or_zero(call(|adapter| {
            require(!out.is_null(), Errno::INVAL)?;
            let (attributes, needed) = adapter.managed_attributes(handle(id)?, (*out).qp_state)?;
            output(out, attributes).and(output(mask, needed))
        }))
    }
}
