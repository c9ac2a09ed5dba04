//! The names of enums' values, and the conversions of `ibv_rate`. Programs and scripts match on
//! libibverbs' own words.

use std::ffi::{CStr, c_char, c_int};

macro_rules! names {
    ($(fn $function:ident from $first:literal or $unknown:literal { $($name:literal)+ })+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function(value: c_int) -> *const c_char {
            const NAMES: &[&CStr] = &[$($name),+];
            let index = (value as usize).wrapping_sub($first);
            NAMES.get(index).unwrap_or(&$unknown).as_ptr()
        }
    )+};
}

names! {
    fn ibv_wc_status_str from 0 or c"unknown" {
        c"success" c"local length error" c"local QP operation error"
        c"local EE context operation error" c"local protection error" c"Work Request Flushed Error"
        c"memory management operation error" c"bad response error" c"local access error"
        c"remote invalid request error" c"remote access error" c"remote operation error"
        c"transport retry counter exceeded" c"RNR retry counter exceeded"
        c"local RDD violation error" c"remote invalid RD request" c"aborted error"
        c"invalid EE context number" c"invalid EE context state" c"fatal error"
        c"response timeout error" c"general error" c"TM error" c"TM software rendezvous"
    }
    fn ibv_event_type_str from 0 or c"unknown" {
        c"CQ error" c"local work queue catastrophic error" c"invalid request local work queue error"
        c"local access violation work queue error" c"communication established"
        c"send queue drained" c"path migrated" c"path migration request error"
        c"local catastrophic error" c"port active" c"port error" c"LID change" c"P_Key change"
        c"SM change" c"SRQ catastrophic error" c"SRQ limit reached" c"last WQE reached"
        c"client reregistration" c"GID table change" c"WQ fatal" c"Device link speed change"
    }
    fn ibv_node_type_str from 1 or c"unknown" {
        c"InfiniBand channel adapter" c"InfiniBand switch" c"InfiniBand router" c"iWARP NIC"
        c"usNIC" c"usNIC UDP" c"unspecified"
    }
    fn ibv_port_state_str from 0 or c"unknown" {
        c"no state change (NOP)" c"down" c"init" c"armed" c"active" c"active defer"
    }
    fn ibv_wr_opcode_str from 0 or c"unknown" {
        c"rdma-write" c"rdma-write-with-imm" c"send" c"send-with-imm" c"rdma-read"
        c"atomic-cmp-and-swp" c"atomic-fetch-and-add" c"local-inv" c"bind-mw" c"send-with-inv"
        c"tso" c"driver1" c"unknown" c"unknown" c"flush" c"atomic-write"
    }
    fn rdma_event_str from 0 or c"UNKNOWN EVENT" {
        c"RDMA_CM_EVENT_ADDR_RESOLVED" c"RDMA_CM_EVENT_ADDR_ERROR" c"RDMA_CM_EVENT_ROUTE_RESOLVED"
        c"RDMA_CM_EVENT_ROUTE_ERROR" c"RDMA_CM_EVENT_CONNECT_REQUEST"
        c"RDMA_CM_EVENT_CONNECT_RESPONSE" c"RDMA_CM_EVENT_CONNECT_ERROR"
        c"RDMA_CM_EVENT_UNREACHABLE" c"RDMA_CM_EVENT_REJECTED" c"RDMA_CM_EVENT_ESTABLISHED"
        c"RDMA_CM_EVENT_DISCONNECTED" c"RDMA_CM_EVENT_DEVICE_REMOVAL"
        c"RDMA_CM_EVENT_MULTICAST_JOIN" c"RDMA_CM_EVENT_MULTICAST_ERROR"
        c"RDMA_CM_EVENT_ADDR_CHANGE" c"RDMA_CM_EVENT_TIMEWAIT_EXIT"
        c"RDMA_CM_EVENT_ADDRINFO_RESOLVED" c"RDMA_CM_EVENT_ADDRINFO_ERROR"
    }
}

/// For each `ibv_rate` from [`FIRST_RATE`] on: its multiple of 2.5 Gb/s or -1, and its Mb/s.
const MULTIPLES: [c_int; 23] =
    [1, 4, 12, 2, 8, 16, 24, 32, 48, -1, -1, -1, -1, -1, -1, -1, -1, 11, 20, 160, 240, 320, 480];
const MBPS: [c_int; 23] = [
    2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_062, 56_250, 112_500,
    168_750, 25_781, 103_125, 206_250, 309_375, 28_125, 53_125, 425_000, 637_500, 850_000,
    1_275_000,
];
const FIRST_RATE: usize = 2;

fn from_rate(table: &[c_int], rate: c_int) -> c_int {
    *table.get((rate as usize).wrapping_sub(FIRST_RATE)).unwrap_or(&-1)
}

/// 0 is `IBV_RATE_MAX`.
fn to_rate(table: &[c_int], value: c_int) -> c_int {
    table.iter().position(|&it| it == value && it > 0).map_or(0, |at| (at + FIRST_RATE) as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mult(rate: c_int) -> c_int {
    from_rate(&MULTIPLES, rate)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
    from_rate(&MBPS, rate)
}

#[unsafe(no_mangle)]
extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    to_rate(&MULTIPLES, multiple)
}

#[unsafe(no_mangle)]
extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    to_rate(&MBPS, mbps)
}
