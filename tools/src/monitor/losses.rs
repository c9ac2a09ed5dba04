//! Explains the loss counters: each one's cause and remedy.

use enara_monitor::protocol::Snapshot;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    Ring,
    Pool,
    Allowance,
    Host,
    Other,
}

use Cause::{Allowance, Host, Other, Pool, Ring};

const EXPLANATIONS: [(Cause, &str, &str); 25] = [
    (Ring, "rx_overruns", "frames found no Rx buffer: poll more often, or deepen the Rx ring"),
    (Ring, "rx_drops", "frames dropped on the way in; on older devices, for lack of an Rx buffer"),
    (Ring, "tx_queue_stop", "sends met a full Tx ring: pace them, or send the rest again"),
    (
        Pool,
        "rx_page_alloc_fail",
        "refills left the Rx ring short: hold fewer packets, or add buffers",
    ),
    (Pool, "alloc_fail", "allocations failed: hold fewer packets, or add buffers"),
    (Allowance, "pps_allowance_exceeded", "packets over the packet rate: send fewer and larger"),
    (Allowance, "bw_in_allowance_exceeded", "packets over the inbound bandwidth: pace the senders"),
    (Allowance, "bw_out_allowance_exceeded", "packets over the outbound bandwidth: pace the sends"),
    (Allowance, "conntrack_allowance_exceeded", "packets of too many tracked flows: use fewer"),
    (Allowance, "linklocal_allowance_exceeded", "packets over the rate for DNS and time: ask less"),
    (Host, "rx_backlog_drops", "frames found too many waiting for their reader: read more often"),
    (Host, "rx_udp_not_joined", "datagrams to a group that is not joined: join it if it is wanted"),
    (Host, "rx_udp_other_host", "datagrams to another address: check the port's and its prefix"),
    (
        Host,
        "rx_udp_unsupported",
        "datagrams with a VLAN tag or IPv6 extension: read them as frames",
    ),
    (Host, "rx_udp_errors", "datagrams with a bad checksum or length: look at them in a capture"),
    (Host, "rx_udp_unread", "datagrams that nothing read: register their port, and read datagrams"),
    (Host, "rx_frag_timeouts", "datagrams lacked a fragment after 5 s: look for loss on the path"),
    (Host, "rx_frag_evictions", "datagrams gave way to newer fragments: look for loss or a flood"),
    (Host, "rx_frag_errors", "datagrams had overlapping or malformed fragments: check the sender"),
    (
        Other,
        "tx_prepare_ctx_err",
        "packets were refused permanently: check their length and headers",
    ),
    (
        Other,
        "tx_drops",
        "frames dropped on the way out: over an allowance, or with a bad source or length",
    ),
    (Other, "tx_abandoned", "packets were in the Tx ring at a reset or resize"),
    (Other, "rx_length_errors", "frames did not fit a buffer: raise the MTU or the buffer size"),
    (Other, "listen_overflows", "TCP segments met a full backlog: accept sooner, or raise it"),
    (Other, "bytes_lost", "bytes written to TCP were unacknowledged when their connection ended"),
];

/// One loss counter.
#[derive(Debug, Serialize)]
pub struct Loss {
    pub cause: &'static str,
    pub counter: &'static str,
    pub count: u64,
    pub explanation: &'static str,
}

/// Every loss counter, including those at zero, in a fixed order.
pub fn losses(port: &Snapshot) -> impl Iterator<Item = Loss> {
    EXPLANATIONS.into_iter().map(|(cause, counter, explanation)| Loss {
        cause: match cause {
            Ring => "ring",
            Pool => "pool",
            Allowance => "allowance",
            Host => "host",
            Other => "other",
        },
        counter,
        count: [&port.counters, &port.total, &port.tcp.counters]
            .into_iter()
            .find_map(|counters| counters.get(counter).copied())
            .unwrap_or(0),
        explanation,
    })
}

#[cfg(test)]
mod tests {
    use enara::tcp::StackStats;
    use enara::{DeviceStats, QueueStats};

    use super::*;

    #[test]
    fn the_library_has_every_counter_that_is_explained() {
        let counters = DeviceStats::default().iter().chain(QueueStats::default().iter());
        let counters = counters.chain(StackStats::default().iter());
        let names: Vec<_> = counters.map(|(name, _)| name).collect();
        for (_, counter, _) in EXPLANATIONS {
            assert!(names.contains(&counter), "{counter}");
        }
    }
}
