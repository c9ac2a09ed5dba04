//! Counters, under the names that `ethtool -S` shows for Linux's driver where it has them.

use std::sync::Arc;

use crate::{CacheCounters, Counter};

/// Adds two sets of counters, field by field.
#[doc(hidden)]
pub trait Accumulate {
    /// The sums, which saturate.
    fn plus(self, other: Self) -> Self;
}

/// A struct of counts that can list its fields and be summed.
macro_rules! counts {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $name { $($(#[$field_doc])* pub $field: u64,)+ }

        impl $name {
            /// Each field's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($field), self.$field),)+].into_iter()
            }
        }

        #[doc(hidden)]
        impl Accumulate for $name {
            fn plus(self, other: Self) -> Self {
                Self { $($field: self.$field.saturating_add(other.$field),)+ }
            }
        }
    };
}

/// [`QueueStats`], and the live counters behind it.
macro_rules! queue_counts {
    (
        queue { $($(#[$doc:meta])* $field:ident,)+ }
        cache { $($(#[$cache_doc:meta])* $cache_field:ident,)+ }
    ) => {
        counts! {
            /// What one queue has done since it was made. Resets do not clear it.
            ///
            /// A counter that Linux's driver also has goes by its name in `ethtool -S`.
            QueueStats { $($(#[$doc])* $field,)+ $($(#[$cache_doc])* $cache_field,)+ }
        }

        /// Written by a queue's owner alone, on cache lines of their own.
        #[derive(Debug, Default)]
        #[repr(C, align(128))]
        pub struct QueueCounters {
            $($(#[$doc])* pub $field: Counter,)+
            /// The page cache's.
            pub cache: Arc<CacheCounters>,
        }

        impl QueueCounters {
            /// The counts so far.
            pub fn read(&self) -> QueueStats {
                QueueStats {
                    $($field: self.$field.get(),)+
                    $($cache_field: self.cache.$cache_field.get(),)+
                }
            }
        }
    };
}

queue_counts! {
    queue {
        /// Packets handed to the device. It may still drop them over an allowance.
        tx_cnt,
        /// Their bytes.
        tx_bytes,
        /// Tx doorbells rung.
        tx_doorbells,
        /// Frames received.
        rx_cnt,
        /// Their bytes.
        rx_bytes,
        /// Sends that met a full ring.
        tx_queue_stop,
        /// Packets refused for good: too long, too short, or with headers that do not fit.
        tx_prepare_ctx_err,
        /// Packets copied because their buffer was of another pool.
        tx_copied,
        /// Packets whose TCP or UDP checksum was filled in by software.
        tx_csum_software,
        /// Packets whose completion was overdue.
        tx_missed_tx,
        /// Packets still in the ring when it was reset or replaced. They may not have left.
        tx_abandoned,
        /// Frames that the device split and the driver joined.
        rx_joined,
        /// Frames dropped because they were empty, or too long for the packet or chain given.
        rx_length_errors,
        /// Refills of the Rx ring that the pool could not meet.
        rx_page_alloc_fail,
        /// Allocations by the program that the pool could not meet.
        alloc_fail,
        /// Times that the interrupt was armed.
        unmask_interrupt,
        /// Frames dropped because too many were waiting for a reactor's registration, for
        /// `Stack::datagrams`, or among an AF_XDP port's copies of the kernel's frames.
        rx_backlog_drops,
        /// Datagrams to a multicast group that the host has not joined.
        rx_udp_not_joined,
        /// Datagrams to an address that is not the host's.
        rx_udp_other_host,
        /// Datagrams with a VLAN tag or an IPv6 extension header.
        rx_udp_unsupported,
        /// Datagrams with a bad checksum or length.
        rx_udp_errors,
        /// Datagrams for the host that nothing was there to read, or to reassemble.
        rx_udp_unread,
        /// Datagrams given up because a fragment did not come in time.
        rx_frag_timeouts,
        /// Datagrams given up to make room for the fragments of another.
        rx_frag_evictions,
        /// Datagrams refused because a fragment overlapped another, or was malformed.
        rx_frag_errors,
    }
    cache {
        /// Buffers fetched from the shared pool because the page cache had too few.
        lpc_warm_up,
        /// Buffers passed on to the shared pool because the page cache was full.
        lpc_full,
        /// Buffers seen that are not on the device's NUMA node.
        lpc_wrong_numa,
    }
}

counts! {
    /// What the device and the watchdog have counted. What a device does not report stays 0.
    ///
    /// The device's own counts restart at a reset; these carry on from the last reading.
    DeviceStats {
        /// Frames that the device dropped on the way in. On older devices: the Rx ring was empty.
        rx_drops,
        /// Frames lost because the Rx ring was empty.
        rx_overruns,
        /// Frames that the device dropped on the way out.
        tx_drops,
        /// Packets over the instance's inbound bandwidth allowance.
        bw_in_allowance_exceeded,
        /// Packets over the instance's outbound bandwidth allowance.
        bw_out_allowance_exceeded,
        /// Packets over the instance's packet rate allowance.
        pps_allowance_exceeded,
        /// Packets dropped because too many connections were tracked.
        conntrack_allowance_exceeded,
        /// Packets over the allowance for link-local services such as DNS.
        linklocal_allowance_exceeded,
        /// Connections that can still be tracked. A level, not a count.
        conntrack_allowance_available,
        /// ENA Express: bit 0 is on, bit 1 for UDP too, bit 2 UDP unordered. Not a count.
        ena_srd_mode,
        /// Packets sent by ENA Express.
        ena_srd_tx_pkts,
        /// Packets that ENA Express could have sent.
        ena_srd_eligible_tx_pkts,
        /// Packets received by ENA Express.
        ena_srd_rx_pkts,
        /// The percentage of ENA Express's resources in use. A level, not a count.
        ena_srd_resource_utilization,
        /// Resets that succeeded.
        total_resets,
        /// Attempts to reset that failed.
        reset_fail,
        /// Resets for lost keep-alives.
        wd_expired,
        /// Resets for an unanswered admin command.
        admin_to,
        /// Resets that the device asked for.
        device_request_reset,
        /// Resets for missing Tx completions.
        missing_tx_cmpl,
        /// Resets for a bad Tx id.
        bad_tx_req_id,
        /// Resets for a bad Rx id.
        bad_rx_req_id,
        /// Resets for a frame in too many pieces.
        bad_rx_desc_num,
        /// Resets for a malformed Tx completion.
        tx_desc_malformed,
        /// Resets for a malformed Rx completion.
        rx_desc_malformed,
    }
}

/// Every counter of a port at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The device's and the watchdog's.
    pub device: DeviceStats,
    /// Each queue's.
    pub queues: Vec<QueueStats>,
    /// The sum over all queues, including those since removed.
    pub total: QueueStats,
    /// The buffers in the shared pool: not in a ring, a page cache or a packet.
    pub buffers_free: usize,
}

impl Stats {
    /// Every counter as `ethtool -S` would name it, such as `queue_0_rx_cnt`.
    pub fn iter(&self) -> impl Iterator<Item = (String, u64)> {
        let device = self.device.iter().map(|(name, value)| (name.to_owned(), value));
        device.chain(self.queues.iter().enumerate().flat_map(|(index, queue)| {
            queue.iter().map(move |(name, value)| {
                // Linux files the page cache under Rx, and the interrupt under Tx.
                let side = match name {
                    "unmask_interrupt" => "tx_",
                    _ if name.starts_with("lpc_") => "rx_",
                    _ => "",
                };
                (format!("queue_{index}_{side}{name}"), value)
            })
        }))
    }
}
