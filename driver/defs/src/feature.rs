//! The bodies and buffers of get-feature and set-feature commands.

use crate::Address;

open_enum! {
    /// A feature, and its bit in [`Features`].
    pub enum FeatureId: u8 {
        /// [`DeviceAttributes`]. Always available.
        DEVICE_ATTRIBUTES = 1,
        /// [`OldQueueLimits`].
        OLD_QUEUE_LIMITS = 2,
        /// [`Hints`].
        HINTS = 3,
        /// [`Llq`].
        LLQ = 4,
        /// [`QueueLimits`].
        QUEUE_LIMITS = 7,
        /// [`FragmentBypass`].
        FRAGMENT_BYPASS = 8,
        /// [`RssFunction`], with an [`RssKey`] buffer.
        RSS_FUNCTION = 10,
        /// [`Offloads`].
        OFFLOADS = 11,
        /// [`RssTable`], with a buffer of [`RssSlot`]s.
        RSS_TABLE = 12,
        /// [`Mtu`].
        MTU = 14,
        /// [`RssInput`], with an [`RssFields`] buffer.
        RSS_INPUT = 18,
        /// [`Moderation`].
        MODERATION = 20,
        /// [`AenqConfig`].
        AENQ = 26,
        /// [`Link`].
        LINK = 27,
        /// [`HostAttributes`].
        HOST_ATTRIBUTES = 28,
        /// [`Phc`].
        PHC = 29,
        /// [`Steering`], with a [`FlowRule`] buffer; the reply is [`SteeringReply`].
        STEERING = 30,
        /// [`Timestamps`].
        TIMESTAMPS = 31,
    }

    /// The `os` of a [`HostPage`].
    pub enum Os: u32 {
        LINUX = 1,
        WINDOWS = 2,
        DPDK = 3,
        FREEBSD = 4,
        IPXE = 5,
    }

    /// What a [`Steering`] command does.
    pub enum SteeringAction: u8 {
        ADD = 1,
        REMOVE = 2,
        REMOVE_ALL = 3,
    }

    /// The packets that a [`FlowRule`] applies to.
    pub enum FlowType: u8 {
        IPV4 = 1,
        IPV6 = 2,
        TCP4 = 3,
        TCP6 = 4,
        UDP4 = 5,
        UDP6 = 6,
    }

    /// An index into the arrays of [`RssFields`].
    pub enum RssProtocol: u8 {
        TCP4 = 0,
        UDP4 = 1,
        TCP6 = 2,
        UDP6 = 3,
        IPV4 = 4,
        IPV6 = 5,
        IPV4_FRAGMENT = 6,
        NOT_IP = 7,
        TCP6_EXTENDED = 8,
        IPV6_EXTENDED = 9,
    }
}

impl FeatureId {
    /// The version to get the feature at. A get at version 0 leaves newer fields zero.
    pub const fn version(self) -> u8 {
        matches!(self, Self::LLQ | Self::QUEUE_LIMITS | Self::RSS_TABLE | Self::TIMESTAMPS) as u8
    }
}

flags! {
    /// What a device can do, besides its features.
    pub struct Capabilities: u32 {
        ENI_STATS = 1 << 0,
        EXPRESS_STATS = 1 << 1,
        CUSTOMER_METRICS = 1 << 2,
        EXTENDED_RESET_REASONS = 1 << 3,
        /// The must-be-zero bits of completions are meaningful.
        MUST_BE_ZERO = 1 << 4,
    }

    /// Where an LLQ takes packet headers.
    pub struct HeaderPlace: u16 {
        INLINE = 1,
        OWN_RING = 2,
    }

    /// The size of an LLQ entry.
    pub struct EntrySize: u16 {
        BYTES_128 = 1,
        BYTES_192 = 2,
        BYTES_256 = 4,
    }

    /// How many descriptors an LLQ entry holds when it continues a packet.
    pub struct Stride: u16 {
        SINGLE = 1,
        MULTIPLE = 2,
    }

    /// What an LLQ asks of the driver.
    pub struct LlqFlags: u16 {
        /// Every packet needs a meta descriptor.
        NO_META_CACHING = 1 << 0,
        BURST_LIMIT = 1 << 1,
    }

    /// Transmit offloads. A partial checksum starts from a seed that the driver puts in the packet.
    pub struct TxOffloads: u32 {
        IPV4_HEADER = 1 << 0,
        L4_IPV4_PARTIAL = 1 << 1,
        L4_IPV4_FULL = 1 << 2,
        L4_IPV6_PARTIAL = 1 << 3,
        L4_IPV6_FULL = 1 << 4,
        TSO_IPV4 = 1 << 5,
        TSO_IPV6 = 1 << 6,
        TSO_ECN = 1 << 7,
    }

    /// Receive offloads.
    pub struct RxOffloads: u32 {
        IPV4_HEADER = 1 << 0,
        L4_IPV4 = 1 << 1,
        L4_IPV6 = 1 << 2,
        HASH = 1 << 3,
    }

    /// RSS hash functions.
    pub struct HashFunctions: u32 {
        TOEPLITZ = 1 << 1,
        CRC32 = 1 << 2,
    }

    /// Which pairs are put in order before hashing.
    pub struct HashSorting: u16 {
        ADDRESSES = 1 << 1,
        PORTS = 1 << 2,
    }

    /// Header fields that go into the hash. The upper half of the word is reserved.
    pub struct HashFields: u32 {
        DESTINATION_MAC = 1 << 0,
        SOURCE_MAC = 1 << 1,
        DESTINATION_IP = 1 << 2,
        SOURCE_IP = 1 << 3,
        DESTINATION_PORT = 1 << 4,
        SOURCE_PORT = 1 << 5,
    }

    /// What a driver declares in its [`HostPage`]. What the device offers can depend on it.
    pub struct DriverFeatures: u32 {
        RX_OFFSET = 1 << 1,
        MODERATION = 1 << 2,
        RX_MIRRORING = 1 << 3,
        RSS_KEY = 1 << 4,
        PAGE_REUSE = 1 << 6,
        TX_IPV6_CHECKSUM = 1 << 7,
        PHC = 1 << 8,
        EXTENDED_DEBUG_AREA = 1 << 9,
    }

    /// Which parts of a [`PhcReply`] are invalid.
    pub struct PhcErrors: u32 {
        TIME = 1 << 0,
        ERROR_BOUND = 1 << 1,
    }
}

impl EntrySize {
    /// The size in bytes, if exactly one size is named.
    pub const fn bytes(self) -> Option<usize> {
        match self {
            Self::BYTES_128 => Some(128),
            Self::BYTES_192 => Some(192),
            Self::BYTES_256 => Some(256),
            _ => None,
        }
    }
}

layout! {
    /// The features that a device offers.
    pub struct Features: 4 {
        pub bits: u32,
    }

    /// Who the device is and what it offers.
    pub struct DeviceAttributes: 36 {
        pub implementation: u32,
        pub version: u32,
        pub features: Features,
        pub capabilities: Capabilities,
        pub physical_address_bits: u32,
        pub virtual_address_bits: u32,
        pub mac: [u8; 6],
        pub steering_slots: u16,
        pub max_mtu: u32,
    }

    /// How many queues there can be, and how deep.
    pub struct QueueLimits: 44 {
        /// Must be 1.
        pub version: u8,
        pub reserved: [u8; 3],
        pub tx_sqs: u32,
        pub tx_cqs: u32,
        pub rx_sqs: u32,
        pub rx_cqs: u32,
        pub tx_sq_depth: u32,
        pub tx_cq_depth: u32,
        pub rx_sq_depth: u32,
        pub rx_cq_depth: u32,
        pub tx_header_bytes: u32,
        /// Per packet, the meta descriptor included.
        pub tx_descriptors: u16,
        /// Per packet.
        pub rx_descriptors: u16,
    }

    /// What devices without [`QueueLimits`] give instead.
    pub struct OldQueueLimits: 32 {
        pub sqs: u32,
        pub sq_depth: u32,
        pub cqs: u32,
        pub cq_depth: u32,
        pub legacy_llqs: u32,
        pub legacy_llq_depth: u32,
        pub tx_header_bytes: u32,
        pub tx_descriptors: u16,
        pub rx_descriptors: u16,
    }

    /// Tx rings in device memory. A get fills the supported masks; a set picks one bit of each.
    pub struct Llq: 36 {
        /// Zero if there is no LLQ.
        pub queues: u32,
        pub depth: u32,
        pub header_places: HeaderPlace,
        pub header_place: HeaderPlace,
        pub entry_sizes: EntrySize,
        pub entry_size: EntrySize,
        /// A mask of the counts 1, 2, 4 and 8.
        pub descriptors_before_header_choices: u16,
        pub descriptors_before_header: u16,
        pub strides: Stride,
        pub stride: Stride,
        pub version: u8,
        /// The bits of an [`EntrySize`].
        pub recommended_entry_size: u8,
        /// The depth with 256-byte entries; 0 means half of `depth`.
        pub wide_depth: u16,
        pub flags: LlqFlags,
        /// The most bytes of entries between two doorbells.
        pub burst_bytes: u16,
        pub reserved: u32,
    }

    /// The largest frame, without its Ethernet header.
    pub struct Mtu: 4 {
        pub mtu: u32,
    }

    /// The work that the device can take over.
    pub struct Offloads: 12 {
        pub tx: TxOffloads,
        pub rx: RxOffloads,
        pub rx_enabled: RxOffloads,
    }

    /// The RSS hash function.
    pub struct RssFunction: 12 {
        pub supported: HashFunctions,
        pub selected: HashFunctions,
        pub initial_value: u32,
    }

    /// The buffer of [`RssFunction`].
    pub struct RssKey: 48 {
        /// Always [`RssKey::WORDS`].
        pub words: u32,
        pub reserved: u32,
        /// The device reads these bytes from last to first.
        pub reversed_key: [u8; 40],
    }

    /// The sorting of the hash's input.
    pub struct RssInput: 4 {
        pub supported: HashSorting,
        pub enabled: HashSorting,
    }

    /// The buffer of [`RssInput`], indexed by [`RssProtocol`].
    pub struct RssFields: 256 {
        pub supported: [HashFields; 16],
        pub selected: [HashFields; 16],
        pub reserved: [u32; 32],
    }

    /// The size of the RSS table. Sizes are base-2 logarithms.
    pub struct RssTable: 16 {
        pub min_log_size: u16,
        pub max_log_size: u16,
        pub log_size: u16,
        /// Bit 0: single entries can be updated.
        pub flags: u8,
        pub reserved: u8,
        /// The entry to update, or [`RssTable::WHOLE`].
        pub inline_index: u32,
        pub inline_slot: RssSlot,
    }

    /// An entry of the RSS table.
    pub struct RssSlot: 4 {
        /// The index that the device gave an Rx SQ, although Amazon's header calls it a CQ.
        pub sq: u16,
        pub reserved: u16,
    }

    /// Which events the device may send.
    pub struct AenqConfig: 8 {
        pub supported: crate::aenq::Groups,
        pub enabled: crate::aenq::Groups,
    }

    /// The link's speed. EC2 does not offer it.
    pub struct Link: 12 {
        pub megabits: u32,
        pub speeds: u32,
        /// Bit 0: autonegotiation. Bit 1: full duplex.
        pub flags: u32,
    }

    /// Memory that describes the host. It must stay mapped until a reset.
    pub struct HostAttributes: 20 {
        /// 4 KiB that start with a [`HostPage`].
        pub host_page: Address,
        pub debug_area: Address,
        pub debug_area_len: u32,
    }

    /// Who the driver is. Firmware reads it, and refuses queues to a major version below 2.
    pub struct HostPage: 196 {
        pub os: Os,
        pub distribution_name: [u8; 128],
        pub distribution: u32,
        pub kernel_name: [u8; 32],
        pub kernel: u32,
        pub driver_major: u8,
        pub driver_minor: u8,
        pub driver_subminor: u8,
        pub driver_kind: u8,
        pub os_features: [u32; 2],
        /// Always [`HostPage::SPECIFICATION`].
        pub specification: u16,
        /// PCI bus (bits 15:8), device (7:3) and function (2:0).
        pub function: u16,
        pub cpus: u16,
        pub reserved: u16,
        pub driver_features: DriverFeatures,
    }

    /// The device's advice on timeouts. Zero keeps the driver's default.
    pub struct Hints: 32 {
        pub register_read_ms: u16,
        /// May be [`Hints::NEVER`].
        pub keep_alive_ms: u16,
        /// May be [`Hints::NEVER`].
        pub tx_completion_ms: u16,
        pub late_completions_before_reset: u16,
        pub admin_ms: u16,
        pub tx_watchdog_ms: u16,
        pub tx_segments: u16,
        pub rx_segments: u16,
        pub reserved: [u16; 8],
    }

    /// The unit of interrupt delays.
    pub struct Moderation: 4 {
        /// Read 0 as 1.
        pub unit_us: u16,
        pub reserved: u16,
    }

    /// Adds or removes a flow steering rule.
    pub struct Steering: 12 {
        pub action: SteeringAction,
        pub flow_type: FlowType,
        /// The driver's own Rx queue number, from 0. It is not an SQ index.
        pub queue: u16,
        /// May be [`Steering::ANY_SLOT`].
        pub slot: u16,
        pub reserved: u16,
        pub flags: u32,
    }

    /// Where a rule was put.
    pub struct SteeringReply: 4 {
        pub slot: u16,
        pub reserved: u16,
    }

    /// The buffer of [`Steering`]. Bits that are set in a mask are compared.
    ///
    /// Addresses are in wire order, with IPv4 in the first four bytes. Ports are plain numbers.
    pub struct FlowRule: 128 {
        pub destination_ip: [u8; 16],
        pub destination_ip_mask: [u8; 16],
        pub source_ip: [u8; 16],
        pub source_ip_mask: [u8; 16],
        pub destination_port: u16,
        pub destination_port_mask: u16,
        pub source_port: u16,
        pub source_port_mask: u16,
        pub tos: u8,
        pub tos_mask: u8,
        pub reserved: [u8; 54],
    }

    /// The hardware clock. A get gives the doorbell and timeouts; a set gives the reply buffer.
    pub struct Phc: 28 {
        /// Must be 0.
        pub version: u8,
        pub reserved: [u8; 3],
        /// An offset in BAR0 that takes a 16-bit request id.
        pub doorbell: u32,
        /// How long a read may take; 0 means 10.
        pub expiry_us: u32,
        /// How long to hold off after a late or failed read; 0 means 1,000.
        pub back_off_us: u32,
        pub reply: Address,
        pub reply_len: u32,
    }

    /// A reading of the hardware clock.
    pub struct PhcReply: 64 {
        pub id: u16,
        pub reserved: [u8; 6],
        pub nanoseconds: u64,
        pub reserved_middle: u64,
        pub error_bound_ns: u32,
        pub errors: PhcErrors,
        pub reserved_tail: [u8; 32],
    }

    /// Packet timestamps: 0 for none and 1 for all. They need the long completions.
    pub struct Timestamps: 3 {
        pub version: u8,
        pub tx: u8,
        pub rx: u8,
    }

    /// Lifts the cap on the rate of outgoing IP fragments.
    pub struct FragmentBypass: 4 {
        pub enable: u8,
        pub reserved: [u8; 3],
    }
}

impl Features {
    /// Whether the device offers `id`.
    pub const fn contains(self, id: FeatureId) -> bool {
        id.0 == FeatureId::DEVICE_ATTRIBUTES.0 || (id.0 < 32 && self.bits >> id.0 & 1 != 0)
    }
}

impl FromIterator<FeatureId> for Features {
    fn from_iter<I: IntoIterator<Item = FeatureId>>(ids: I) -> Self {
        let bit = |id: FeatureId| 1u32.checked_shl(id.0.into()).unwrap_or(0);
        Self { bits: ids.into_iter().fold(0, |bits, id| bits | bit(id)) }
    }
}

impl RssKey {
    /// The key's length in 32-bit words.
    pub const WORDS: u32 = 10;
}

impl RssTable {
    /// The buffer holds the whole table.
    pub const WHOLE: u32 = u32::MAX;
}

impl HostPage {
    /// The bytes that the device may read.
    pub const LEN: usize = 4096;
    /// Version 2.0 of the ENA specification.
    pub const SPECIFICATION: u16 = 0x0200;
}

impl Hints {
    /// Turns a check off.
    pub const NEVER: u16 = u16::MAX;
}

impl Steering {
    /// Lets the device pick the slot.
    pub const ANY_SLOT: u16 = u16::MAX;
}

impl Phc {
    /// The most reads that the device answers in a second.
    pub const READS_PER_SECOND: u32 = 125;
}
