//! A device's capabilities and the negotiated settings.

use std::fmt;

use crate::Fencing;
use crate::rss::HashFunction;

/// A port's negotiated settings, followed by the device's limits and features.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// The device's name, such as `0000:00:06.0` or `model:nitro-v4`.
    pub name: String,
    /// The address that frames must come from.
    pub mac: [u8; 6],
    /// The device's NUMA node, where known.
    pub numa_node: Option<u32>,
    /// Whether the device has reported its link up.
    pub link_up: bool,
    /// The largest frame without its Ethernet header.
    pub mtu: usize,
    /// The number of queues.
    pub queues: usize,
    /// The depth of each Rx ring.
    pub rx_ring: usize,
    /// The depth of each Tx ring.
    pub tx_ring: usize,
    /// The bytes that a new packet has room for.
    pub buffer_size: usize,
    /// The buffers in the pool.
    pub buffers: usize,
    /// The most buffers that each queue's page cache keeps: `Config::lpc_size` times 1,024, or
    /// fewer in a small pool.
    pub lpc_buffers: usize,
    /// The LLQ, or `None` if transmit descriptors are in host memory.
    pub llq: Option<LlqInfo>,
    /// How the port is attached, if it is an AF_XDP one.
    pub xdp: Option<XdpInfo>,
    /// The RSS function in use.
    pub rss_function: HashFunction,
    /// Whether the RSS key is the device's own and cannot be set.
    pub rss_key_fixed: bool,
    /// The entries in the RSS table, or 0 if the device has none.
    pub rss_table_size: usize,
    /// The largest MTU.
    pub max_mtu: usize,
    /// The most queues.
    pub max_queues: usize,
    /// The deepest Rx ring.
    pub max_rx_ring: usize,
    /// The deepest Tx ring with the present LLQ entry size.
    pub max_tx_ring: usize,
    /// The most segments in a chain that is sent.
    pub max_tx_segments: usize,
    /// The LLQ entry sizes on offer, in bytes.
    pub llq_entry_sizes: Vec<usize>,
    /// The work that the device takes over.
    pub offloads: Offloads,
    /// The flow steering rules that the device has room for.
    pub steering_slots: usize,
    /// Whether the device can interrupt. If not, a sleeping queue is woken every millisecond.
    pub interrupts: bool,
    /// Whether the device has a clock that can be read.
    pub hardware_clock: bool,
    /// Whether the device can timestamp received frames.
    pub hardware_timestamps: bool,
    /// Whether it can timestamp sent frames.
    pub tx_timestamps: bool,
    /// Whether the device can lift EC2's limit on the rate of outgoing IP fragments.
    pub fragment_bypass: bool,
}

/// A Tx ring in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LlqInfo {
    /// How the CPU maps it.
    pub mapping: LlqMapping,
    /// The bytes in an entry.
    pub entry_size: usize,
    /// The bytes of a frame that go in its entry. All headers must fit.
    pub inline_bytes: usize,
    /// Whether each packet carries a meta descriptor.
    pub meta_per_packet: bool,
    /// The most entries between two doorbells, if the device has a limit.
    pub burst_entries: Option<usize>,
    /// How often stores are fenced.
    pub fencing: Fencing,
}

/// A port's attachment to a kernel interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct XdpInfo {
    /// Where the XDP program runs.
    pub mode: XdpMode,
    /// Whether the interface reads and writes packets in place. If not, the kernel copies them.
    pub zero_copy: bool,
    /// Whether only chosen ports are taken, and the kernel keeps the rest.
    pub shared: bool,
}

/// What a device computes itself. The library does missing checksums in software.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offloads {
    /// Fills in IPv4 header checksums.
    pub tx_ipv4_header: bool,
    /// Fills in TCP and UDP checksums over IPv4.
    pub tx_l4_ipv4: bool,
    /// Fills in TCP and UDP checksums over IPv6.
    pub tx_l4_ipv6: bool,
    /// Checks TCP and UDP checksums over IPv4.
    pub rx_l4_ipv4: bool,
    /// Checks TCP and UDP checksums over IPv6.
    pub rx_l4_ipv6: bool,
    /// Segments TCP over IPv4.
    pub tso_ipv4: bool,
    /// Segments TCP over IPv6.
    pub tso_ipv6: bool,
}

/// How the CPU maps the LLQ window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LlqMapping {
    /// Write-combining, as the kernel confirms. This is the fast path.
    WriteCombined,
    /// Uncached: correct, but each store is a PCIe transaction of its own.
    Uncached,
    /// Write-combining was asked for, but the kernel's answer could not be read.
    Unverified,
    /// Ordinary memory of the device model.
    Model,
}

impl fmt::Display for LlqMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::WriteCombined => "write-combined",
            Self::Uncached => "uncached",
            Self::Unverified => "unverified",
            Self::Model => "model",
        })
    }
}

/// Where an XDP program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum XdpMode {
    /// In the interface's driver.
    Native,
    /// In the network stack, which works for any interface but is slower on a real one.
    Generic,
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Native => "native",
            Self::Generic => "generic",
        })
    }
}
