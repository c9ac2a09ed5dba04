//! What each generation of the device advertises.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use enara_base::LlqMapping;
use enara_defs::aenq::Groups;
use enara_defs::feature::{
    Capabilities, EntrySize, FeatureId, HashFunctions, Hints, RxOffloads, Stride, TxOffloads,
};
use enara_defs::stats::ExpressMode;

/// The properties of a device. The named ones are plausible, not a catalogue: vary any field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// The name in a device string.
    pub name: &'static str,
    /// Queue pairs, up to [`Profile::MAX_QUEUES`].
    pub queues: u16,
    /// The size of the MSI-X table.
    pub vectors: u16,
    /// The deepest Tx ring in host memory, and the deepest Tx completion queue.
    pub tx_depth: u16,
    /// The deepest Rx ring.
    pub rx_depth: u16,
    /// Descriptors in one outgoing packet.
    pub tx_descriptors: u16,
    /// Buffers in one incoming frame.
    pub rx_descriptors: u16,
    /// The largest header length of a packet in host memory.
    pub tx_header_bytes: u8,
    /// The largest MTU.
    pub max_mtu: u32,
    /// Tx rings in device memory.
    pub llq: Option<LlqProfile>,
    /// Whether Tx rings may be in host memory.
    pub host_tx: bool,
    /// Whether the limits come as feature 2 rather than feature 7.
    pub old_queue_limits: bool,
    /// Whether registers can be read by readless requests.
    pub readless: bool,
    /// The width of bus addresses.
    pub dma_bits: u8,
    /// The NUMA node that the in-process bus reports.
    pub numa_node: Option<u32>,
    /// How long each phase of a reset takes.
    pub reset_time: Duration,
    /// Statistics and other abilities. `EXPRESS_STATS` reports `express`.
    pub capabilities: Capabilities,
    /// The events that can be enabled.
    pub event_groups: Groups,
    /// Transmit offloads.
    pub tx_offloads: TxOffloads,
    /// Whether IPv6 checksums appear only to a driver that declares them.
    pub gates_ipv6_checksum: bool,
    /// Receive offloads.
    pub rx_offloads: RxOffloads,
    /// The RSS functions to choose from. None means a fixed key and a symmetric 16-bit hash.
    pub hash_functions: HashFunctions,
    /// Whether the hash's input can be chosen.
    pub hash_input: bool,
    /// The base-2 logarithms of the RSS table sizes allowed.
    pub rss_table_log_sizes: RangeInclusive<u16>,
    /// Flow steering rules. Zero means no steering.
    pub steering_slots: u16,
    /// How many of the lowest steering slots belong to the instance's other interfaces.
    pub foreign_steering_slots: u16,
    /// Features that are advertised but cannot be set.
    pub refused_features: &'static [FeatureId],
    /// Microseconds in a unit of interrupt delay, if there is moderation.
    pub moderation_unit_us: Option<u16>,
    /// Timeouts to suggest.
    pub hints: Option<Hints>,
    /// Whether there is a hardware clock.
    pub clock: bool,
    /// Whether received frames can be timestamped.
    pub rx_timestamps: bool,
    /// Whether sent frames can be.
    pub tx_timestamps: bool,
    /// Whether the cap on outgoing fragments can be lifted.
    pub fragment_bypass: bool,
    /// How ENA Express is configured.
    pub express: ExpressMode,
    /// Whether a frame that finds the Rx ring empty is an overrun rather than a drop.
    pub counts_overruns: bool,
}

/// The properties of a device's LLQ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LlqProfile {
    /// How the in-process bus says BAR2 is mapped. `None` leaves BAR2 out, though LLQ is offered.
    pub window: Option<LlqMapping>,
    /// The deepest ring.
    pub depth: u16,
    /// The deepest ring of 256-byte entries. Zero is advertised as such, and means half.
    pub wide_depth: u16,
    /// The entry sizes to choose from.
    pub entry_sizes: EntrySize,
    /// The entry size to recommend.
    pub recommended: EntrySize,
    /// A mask of how many descriptors may come before the header: 1, 2, 4 and 8.
    pub descriptors_before_header: u16,
    /// The strides to choose from.
    pub strides: Stride,
    /// Whether every packet needs a meta descriptor.
    pub meta_on_every_packet: bool,
    /// The most bytes of entries between two doorbells.
    pub burst_bytes: Option<u16>,
}

impl Profile {
    /// The most queue pairs that BAR0 has registers for.
    pub const MAX_QUEUES: u16 = 128;

    /// The five named profiles, oldest first.
    pub fn all() -> [Self; 5] {
        [Self::no_llq(), Self::nitro_v3(), Self::nitro_v4(), Self::nitro_v5(), Self::nitro_v6()]
    }

    /// Like r4 and t4g: Tx in host memory, a fixed RSS key and no Rx checksums.
    pub fn no_llq() -> Self {
        Self {
            name: "no-llq",
            queues: 8,
            vectors: 9,
            tx_depth: 1024,
            rx_depth: 1024,
            tx_descriptors: 17,
            rx_descriptors: 17,
            tx_header_bytes: 96,
            max_mtu: 9216,
            llq: None,
            host_tx: true,
            old_queue_limits: true,
            readless: true,
            dma_bits: 48,
            numa_node: None,
            reset_time: Duration::from_micros(10),
            capabilities: Capabilities::empty(),
            event_groups: Groups::LINK
                | Groups::FATAL_ERROR
                | Groups::WARNING
                | Groups::NOTIFICATION
                | Groups::KEEP_ALIVE
                | Groups::RESET_REQUEST,
            tx_offloads: TxOffloads::IPV4_HEADER | TxOffloads::L4_IPV4_PARTIAL,
            gates_ipv6_checksum: true,
            rx_offloads: RxOffloads::HASH,
            hash_functions: HashFunctions::empty(),
            hash_input: false,
            rss_table_log_sizes: 7..=7,
            steering_slots: 0,
            foreign_steering_slots: 0,
            refused_features: &[],
            moderation_unit_us: None,
            hints: None,
            clock: false,
            rx_timestamps: false,
            tx_timestamps: false,
            fragment_bypass: false,
            express: ExpressMode::empty(),
            counts_overruns: false,
        }
    }

    /// Like c5n: an optional LLQ of 128-byte entries that caches meta descriptors.
    pub fn nitro_v3() -> Self {
        Self {
            name: "nitro-v3",
            rx_depth: 8192,
            llq: Some(LlqProfile::narrow()),
            old_queue_limits: false,
            capabilities: Capabilities::ENI_STATS,
            rx_offloads: RxOffloads::all(),
            hash_functions: HashFunctions::TOEPLITZ,
            moderation_unit_us: Some(1),
            ..Self::no_llq()
        }
    }

    /// Like c6in: 256-byte entries, a meta descriptor on every packet and a burst limit.
    pub fn nitro_v4() -> Self {
        let older = Self::nitro_v3();
        Self {
            name: "nitro-v4",
            queues: 32,
            vectors: 33,
            rx_depth: 16384,
            llq: Some(LlqProfile::wide(512)),
            capabilities: Capabilities::all(),
            event_groups: Groups::all(),
            tx_offloads: older.tx_offloads | TxOffloads::L4_IPV6_PARTIAL,
            counts_overruns: true,
            ..older
        }
    }

    /// Adds deep wide rings, flow steering, the hardware clock, timestamps and ENA Express.
    pub fn nitro_v5() -> Self {
        Self {
            name: "nitro-v5",
            llq: Some(LlqProfile::wide(1024)),
            hash_functions: HashFunctions::all(),
            steering_slots: 64,
            clock: true,
            rx_timestamps: true,
            fragment_bypass: true,
            express: ExpressMode::ENABLED | ExpressMode::UDP,
            ..Self::nitro_v4()
        }
    }

    /// Like m8i: an LLQ is required, and there are 128 queues. Tx timestamps, the larger RSS table
    /// and the delay unit are unusual on purpose.
    pub fn nitro_v6() -> Self {
        Self {
            name: "nitro-v6",
            queues: Self::MAX_QUEUES,
            vectors: Self::MAX_QUEUES + 1,
            host_tx: false,
            tx_timestamps: true,
            rss_table_log_sizes: 7..=9,
            moderation_unit_us: Some(2),
            ..Self::nitro_v5()
        }
    }

    /// The PCI revision id.
    pub fn revision(&self) -> u8 {
        if self.readless { 0 } else { enara_defs::pci::REVISION_NO_READLESS }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::nitro_v4()
    }
}

impl LlqProfile {
    fn narrow() -> Self {
        Self {
            window: Some(LlqMapping::Model),
            depth: 1024,
            wide_depth: 0,
            entry_sizes: EntrySize::BYTES_128 | EntrySize::BYTES_256,
            recommended: EntrySize::BYTES_128,
            descriptors_before_header: 2,
            strides: Stride::all(),
            meta_on_every_packet: false,
            burst_bytes: None,
        }
    }

    fn wide(wide_depth: u16) -> Self {
        Self {
            wide_depth,
            recommended: EntrySize::BYTES_256,
            meta_on_every_packet: true,
            burst_bytes: Some(2048),
            ..Self::narrow()
        }
    }

    /// The deepest ring of entries of this size.
    pub(crate) fn depth_for(&self, entry_bytes: usize) -> u16 {
        match (entry_bytes, self.wide_depth) {
            (256, 0) => self.depth / 2,
            (256, wide) => wide,
            _ => self.depth,
        }
    }

    /// The bytes of BAR2 that each queue has.
    pub(crate) fn queue_bytes(&self) -> usize {
        let sizes = self.entry_sizes.iter().filter_map(EntrySize::bytes);
        sizes.map(|bytes| bytes * usize::from(self.depth_for(bytes))).max().unwrap_or(0)
    }
}

/// A name that is not a [`Profile`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "there is no profile {0:?}; choose from {names}",
    names = Profile::all().map(|profile| profile.name).join(", ")
)]
pub struct UnknownProfile(String);

impl FromStr for Profile {
    type Err = UnknownProfile;

    fn from_str(name: &str) -> Result<Self, UnknownProfile> {
        let named = |profile: &Self| profile.name.eq_ignore_ascii_case(name.trim());
        Self::all().into_iter().find(named).ok_or_else(|| UnknownProfile(name.into()))
    }
}
