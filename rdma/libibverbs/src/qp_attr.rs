//! Queue pair attributes: the rules of `ibv_modify_qp`, and what they mean to the engine.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use enara_rdma_abi::*;
use enara_rdma_engine::{Capability, QpAddress, QpAttributes, QpOptions, Rights, Service};
use enara_rdma_proto::transport::MAX_READS;
use enara_rdma_proto::wire::{Marks, RnrDelay};
use rustix::io::Errno;

use crate::convert::rights;
use crate::device::{Device, MAX_DEPTH, MAX_INLINE, MAX_PIECES, PORT};
use crate::{Result, require};

/// The peer's number, in the attributes of a queue pair that the connection manager connects. It is
/// that of the management queue pair, which nothing can connect to.
pub const MANAGED: u32 = 1;

/// A peer in software can be off the CPU for far longer than timeouts that are chosen for cards.
const MIN_PEER_TIMEOUT: Duration = Duration::from_secs(4);
pub const FOR_EVER: u8 = 7;
pub const MAX_24_BITS: u32 = 0xff_ffff;

/// rdma_cm's local ACK timeout, about 1 s, and its retries. A silent peer fails after 8 s.
const CM_TIMEOUT: u8 = 18;
const CM_RETRIES: u8 = 7;

/// What rdma_cm has settled so far for a queue pair.
#[derive(Clone, Copy)]
pub struct Terms {
    pub access: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    /// The local ACK timeout, as verbs encodes it.
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            access: 0,
            responder_resources: MAX_READS,
            initiator_depth: MAX_READS,
            timeout: CM_TIMEOUT,
            retry_count: CM_RETRIES,
            rnr_retry: FOR_EVER,
        }
    }
}

/// The attributes that a move needs, and those that it also allows.
fn masks(service: Service, from: u32, to: u32) -> Result<(c_int, c_int)> {
    let only = |wanted: bool, mask: c_int| if wanted { mask } else { 0 };
    let reliable = |mask| only(service == Service::Reliable, mask);
    let connected = |mask| only(service != Service::Datagram, mask);
    let guard = if service == Service::Datagram { IBV_QP_QKEY } else { IBV_QP_ACCESS_FLAGS };
    let first = IBV_QP_PKEY_INDEX | IBV_QP_PORT | guard;
    let running = IBV_QP_CUR_STATE | guard | reliable(IBV_QP_MIN_RNR_TIMER);
    Ok(match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => (first, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, first),
        (IBV_QPS_INIT, IBV_QPS_RTR) => {
            let path = connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN);
            let serving = reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
            (path | serving, IBV_QP_PKEY_INDEX | guard)
        }
        (IBV_QPS_RTR, IBV_QPS_RTS) => {
            let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
            (IBV_QP_SQ_PSN | reliable(retries | IBV_QP_MAX_QP_RD_ATOMIC), running)
        }
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, running),
        (IBV_QPS_RTS, IBV_QPS_SQD) => return Err(Errno::OPNOTSUPP),
        (IBV_QPS_RESET, IBV_QPS_ERR) => return Err(Errno::INVAL),
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        _ => return Err(Errno::INVAL),
    })
}

/// The attributes after `ibv_modify_qp`, if it is allowed.
pub fn modify(
    old: ibv_qp_attr,
    service: Service,
    given: &ibv_qp_attr,
    mask: c_int,
) -> Result<ibv_qp_attr> {
    let new = merge(old, given, mask);
    let unsupported = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE | IBV_QP_RATE_LIMIT;
    require(mask & unsupported == 0, Errno::OPNOTSUPP)?;
    let (needed, allowed) = masks(service, old.qp_state, new.qp_state)?;
    let is_possible = mask & needed == needed
            && mask & !(needed | allowed | IBV_QP_STATE) == 0
            && (mask & IBV_QP_CUR_STATE == 0 || given.cur_qp_state == old.qp_state)
            && (mask & IBV_QP_PORT == 0 || new.port_num == PORT)
            && (mask & IBV_QP_PATH_MTU == 0 || (1..=IBV_MTU_4096).contains(&new.path_mtu))
            && new.pkey_index == 0
            && new.dest_qp_num <= MAX_24_BITS
            // `max_rd_atomic` may be more: perftest passes on what its peer serves, and we make fewer.
            && new.max_dest_rd_atomic <= MAX_READS
            && new.timeout.max(new.min_rnr_timer) < 32
            && new.retry_cnt.max(new.rnr_retry) <= FOR_EVER;
    require(is_possible, Errno::INVAL).map(|()| new)
}

fn merge(mut attributes: ibv_qp_attr, given: &ibv_qp_attr, mask: c_int) -> ibv_qp_attr {
    macro_rules! take {
        ($($flag:ident => $field:ident,)+) => {$(
            if mask & $flag != 0 {
                attributes.$field = given.$field;
            }
        )+};
    }
    take! {
        IBV_QP_STATE => qp_state,
        IBV_QP_ACCESS_FLAGS => qp_access_flags,
        IBV_QP_PKEY_INDEX => pkey_index,
        IBV_QP_PORT => port_num,
        IBV_QP_QKEY => qkey,
        IBV_QP_AV => ah_attr,
        IBV_QP_PATH_MTU => path_mtu,
        IBV_QP_TIMEOUT => timeout,
        IBV_QP_RETRY_CNT => retry_cnt,
        IBV_QP_RNR_RETRY => rnr_retry,
        IBV_QP_RQ_PSN => rq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic,
        IBV_QP_MIN_RNR_TIMER => min_rnr_timer,
        IBV_QP_SQ_PSN => sq_psn,
        IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
        IBV_QP_DEST_QPN => dest_qp_num,
    }
    attributes.rq_psn &= MAX_24_BITS;
    attributes.sq_psn &= MAX_24_BITS;
    attributes
}

/// The timeout and retry count say only when to give up: resending follows measured round trips.
fn peer_timeout(timeout: u8, retries: u8) -> Duration {
    match timeout {
        0 => Duration::MAX,
        _ => {
            (Duration::from_nanos(4096 << timeout) * (u32::from(retries) + 1)).max(MIN_PEER_TIMEOUT)
        }
    }
}

/// As in Linux, the low three bits of the service level are the VLAN priority.
pub fn marks(vector: &ibv_ah_attr) -> Marks {
    Marks { traffic_class: vector.grh.traffic_class, priority: vector.sl & 7 }
}

/// The engine's settings for a queue pair that sends from `source`.
pub fn for_engine(qp: &ibv_qp_attr, source: IpAddr) -> (QpOptions, QpAttributes) {
    let rnr_retries = Some(qp.rnr_retry).filter(|&retries| retries != FOR_EVER);
    let options = QpOptions::new()
        .first_psn(qp.sq_psn)
        .queue_key(qp.qkey)
        .traffic_class(marks(&qp.ah_attr).traffic_class)
        .priority(marks(&qp.ah_attr).priority)
        .peer_timeout(peer_timeout(qp.timeout, qp.retry_cnt))
        .rnr_retries(rnr_retries.map(u32::from))
        .rnr_delay(RnrDelay::from_code(qp.min_rnr_timer).duration());
    (options, QpAttributes { access: granted(qp), source: Some(source), cm: None })
}

fn granted(qp: &ibv_qp_attr) -> Rights {
    let mut access = rights(qp.qp_access_flags);
    // It has no responder resources. Before RTR it has not been told how many it has.
    if qp.max_dest_rd_atomic == 0 && qp.qp_state != IBV_QPS_INIT {
        access -= Rights::READ | Rights::ATOMIC;
    }
    access
}

/// The peer's rights on a queue pair that rdma_cm is about to connect. Packets may come before the
/// queue pair is moved to RTR, so until then they are those that it will be given.
pub fn first_rights(qp: &ibv_qp_attr, terms: Terms) -> Rights {
    if qp.qp_state >= IBV_QPS_RTR {
        return granted(qp);
    }
    let (qp_access_flags, max_dest_rd_atomic) = (terms.access, terms.responder_resources);
    granted(&ibv_qp_attr { qp_state: IBV_QPS_RTR, qp_access_flags, max_dest_rd_atomic, ..*qp })
}

/// The engine's settings for such a queue pair. `rnr_retries` is for the peer's sends.
pub fn for_connection(timeout: u8, rnr_retries: u8) -> QpOptions {
    let mut options = QpOptions::new().peer_timeout(peer_timeout(timeout, CM_RETRIES));
    if rnr_retries < FOR_EVER {
        // Linux's rdma_cm leaves the RNR timer at code 0, 655 ms, and counts are chosen for that.
        options = options.rnr_delay(RnrDelay::from_code(0).duration());
    }
    options
}

/// What moves a queue pair of rdma_cm's to `state`. The QPNs and PSNs that the two ends exchange are
/// not among them, as those never leave the engine.
pub fn managed(
    device: &Device,
    service: Service,
    peer: Option<SocketAddr>,
    terms: Terms,
    state: u32,
) -> Result<(ibv_qp_attr, c_int)> {
    require((IBV_QPS_INIT..=IBV_QPS_RTS).contains(&state), Errno::INVAL)?;
    let attributes = ibv_qp_attr {
        qp_state: state,
        qp_access_flags: terms.access,
        qkey: RDMA_UDP_QKEY,
        port_num: PORT,
        ah_attr: peer.map(|peer| device.vector(peer.ip())).unwrap_or_default(),
        path_mtu: device.mtu(),
        dest_qp_num: MANAGED,
        max_rd_atomic: terms.initiator_depth,
        max_dest_rd_atomic: terms.responder_resources,
        timeout: terms.timeout,
        retry_cnt: terms.retry_count,
        rnr_retry: terms.rnr_retry,
        ..Default::default()
    };
    Ok((attributes, IBV_QP_STATE | masks(service, state - 1, state)?.0))
}

/// The service of an RC, UC or UD queue pair, if the device has it.
pub fn service(qp_type: u32, device: &Device) -> Result<Service> {
    let (service, capability) = match qp_type {
        IBV_QPT_RC => (Service::Reliable, Capability::Reliable),
        IBV_QPT_UC => (Service::Unreliable, Capability::Unreliable),
        _ => (Service::Datagram, Capability::Datagram),
    };
    require(device.capabilities.has(capability), Errno::OPNOTSUPP).map(|()| service)
}

pub fn peer(device: &Device, qp: &ibv_qp_attr) -> Result<QpAddress> {
    let mut peer = QpAddress::new(device.destination(&qp.ah_attr)?, qp.dest_qp_num, qp.rq_psn);
    peer.path_mtu = 128 << qp.path_mtu;
    Ok(peer)
}

/// The limits that a queue pair gets, which are at least those that it asked for.
pub fn grant(mut limits: ibv_qp_cap, has_srq: bool) -> Result<ibv_qp_cap> {
    if has_srq {
        limits = ibv_qp_cap { max_recv_wr: 0, max_recv_sge: 0, ..limits };
    }
    let fits = limits.max_send_wr.max(limits.max_recv_wr) <= MAX_DEPTH
        && limits.max_send_sge.max(limits.max_recv_sge) <= MAX_PIECES
        && limits.max_inline_data <= MAX_INLINE;
    require(fits, Errno::INVAL)?;
    // Cards round their queues up, and programs have come to rely on the slack.
    let round =
        |depth: u32| if depth == 0 { 0 } else { (depth + 1).next_power_of_two().min(MAX_DEPTH) };
    Ok(ibv_qp_cap {
        max_send_wr: round(limits.max_send_wr),
        max_recv_wr: round(limits.max_recv_wr),
        max_send_sge: limits.max_send_sge.max(1),
        max_recv_sge: limits.max_recv_sge.max((!has_srq).into()),
        max_inline_data: MAX_INLINE,
    })
}
