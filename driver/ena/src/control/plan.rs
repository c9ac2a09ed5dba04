//! Checks the settings against the device's features, and derives the configuration. No I/O.

use std::ops::RangeInclusive;
use std::time::Duration;

use enara_base::driver::llq_info;
use enara_base::frame::ETHERNET_HEADER;
use enara_base::settings::{MAX_MTU, MAX_QUEUES, Memory, check_range};
use enara_base::{
    Chain, Error, Info, LlqInfo, LlqMapping, Moderation, Offloads, Settings, TxMode, fail,
};
use enara_defs::feature::{
    self, Capabilities, EntrySize, FeatureId, HeaderPlace, LlqFlags, RxOffloads, Stride,
    Timestamps, TxOffloads,
};
use enara_defs::io::DESCRIPTOR_BYTES;
use enara_hal::Identity;

use super::features::DeviceFeatures;
use super::rss::Rss;
use crate::data::{LlqConfig, MAX_TX_DEPTH, RxConfig, Stamping, TxConfig};

/// Some devices stall or drop flows on a shallower Rx ring.
const MIN_RING: usize = 256;
const MAX_RX_RING: usize = 16_384;
const DEFAULT_RING: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Plan {
    pub queue: QueuePlan,
    /// The LLQ settings to send, if there is to be one.
    pub llq: Option<feature::Llq>,
    pub fragment_bypass: bool,
    pub memory: Memory,
    pub rss: Rss,
    pub info: Info,
}

/// The configuration of every queue. If it changes, the queues are rebuilt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct QueuePlan {
    pub tx: TxConfig,
    pub tx_timestamps: bool,
    pub rx: RxConfig,
    /// `None` if the queues have no vectors.
    pub moderation: Option<Moderation>,
    /// The queues may sleep although they have none, as the watchdog wakes them.
    pub woken_by_timer: bool,
    pub moderation_unit: Option<Duration>,
}

impl Plan {
    /// `window` is how BAR2 is mapped, if the device has one.
    pub fn new(
        settings: &Settings,
        features: &DeviceFeatures,
        identity: &Identity,
        window: Option<LlqMapping>,
    ) -> Result<Self, Error> {
        let llq = LlqPlan::choose(settings, features.llq.filter(|_| window.is_some()))?;
        let limits = Limits::new(settings, features, identity, llq.as_ref())?;
        check_range("the number of queues", settings.queues, 1..=limits.queues)?;
        check_range("the MTU", settings.mtu, limits.mtu.clone())?;
        let fragment_bypass = settings.fragment_bypass;
        if fragment_bypass && !features.has(FeatureId::FRAGMENT_BYPASS) {
            fail!(
                Unsupported,
                "the device has no fragment bypass: leave it off, or use a newer instance type"
            );
        }
        let tx_timestamps = settings.tx_timestamps;
        if tx_timestamps && !features.tx_timestamps {
            fail!(Unsupported, "the device has no Tx timestamps: leave them off");
        }
        let must_be_zero = features.attributes.capabilities.contains(Capabilities::MUST_BE_ZERO);
        let tx = TxConfig {
            depth: ring_depth("Tx", settings.tx_ring, limits.tx_ring)?,
            max_frame: settings.mtu + ETHERNET_HEADER,
            max_segments: limits.tx_segments,
            max_headers: limits.headers,
            offloads: features.offloads.tx,
            checks_must_be_zero: must_be_zero,
            llq: llq.as_ref().map(|llq| llq.config),
        };
        let rx = RxConfig {
            depth: ring_depth("Rx", settings.rx_ring, limits.rx_ring)?,
            max_segments: usize::from(features.limits.rx_descriptors).clamp(1, Chain::MAX_SEGMENTS),
            checks_checksums: features
                .offloads
                .rx
                .intersects(RxOffloads::L4_IPV4 | RxOffloads::L4_IPV6),
            checks_must_be_zero: must_be_zero,
            stamping: match (settings.timestamps, features.rx_timestamps) {
                (false, _) => Stamping::Off,
                (true, false) => Stamping::Software,
                (true, true) => Stamping::Hardware,
            },
        };
        let moderation_unit =
            features.moderation.map(|unit| Duration::from_micros(unit.unit_us.max(1).into()));
        let (memory, rss) = (settings.memory(rx.depth, tx.depth)?, Rss::new(settings, features)?);
        let mut info = Info::default();
        info.name = identity.name.clone();
        info.mac = features.attributes.mac;
        info.numa_node = identity.numa_node;
        info.mtu = settings.mtu;
        info.queues = settings.queues;
        info.rx_ring = rx.depth;
        info.tx_ring = tx.depth;
        info.lpc_buffers = memory.cache_limit;
        info.llq = tx.llq.zip(window).map(|(config, mapping)| describe_llq(config, mapping));
        info.rss_function = rss.function;
        info.rss_key_fixed = rss.key.is_none();
        info.rss_table_size = rss.table.len();
        info.max_mtu = *limits.mtu.end();
        info.max_queues = limits.queues;
        info.max_rx_ring = limits.rx_ring;
        info.max_tx_ring = limits.tx_ring;
        info.max_tx_segments = tx.max_segments;
        info.llq_entry_sizes = features
            .llq
            .iter()
            .flat_map(|llq| llq.entry_sizes.iter())
            .filter_map(EntrySize::bytes)
            .collect();
        info.offloads = describe_offloads(features);
        info.steering_slots = features.steering_slots();
        info.interrupts = io_vectors(identity).is_some();
        info.hardware_clock = features.clock.is_some();
        info.hardware_timestamps = features.rx_timestamps;
        info.tx_timestamps = features.tx_timestamps;
        info.fragment_bypass = features.has(FeatureId::FRAGMENT_BYPASS);

        let moderation = settings.interrupts.filter(|_| info.interrupts);
        let woken_by_timer = settings.interrupts.is_some() && !info.interrupts;
        let queue =
            QueuePlan { tx, tx_timestamps, rx, moderation, woken_by_timer, moderation_unit };
        Ok(Self { queue, llq: llq.map(|llq| llq.request), fragment_bypass, memory, rss, info })
    }

    /// The directions that the device is to stamp.
    pub fn timestamps(&self) -> Timestamps {
        let rx = self.queue.rx.stamping == Stamping::Hardware;
        Timestamps { tx: self.queue.tx_timestamps.into(), rx: rx.into(), ..Timestamps::default() }
    }

    /// Whether going from this plan to `next` changes what can be set only before any queue exists,
    /// or ends the fragment bypass, which Amazon's driver never does by a command.
    pub fn needs_reset_for(&self, next: &Self) -> bool {
        self.llq != next.llq
            || self.timestamps() != next.timestamps()
            || (self.fragment_bypass && !next.fragment_bypass)
    }
}

/// The device's limits, cut down to the driver's.
struct Limits {
    queues: usize,
    mtu: RangeInclusive<usize>,
    rx_ring: usize,
    tx_ring: usize,
    tx_segments: usize,
    headers: usize,
}

impl Limits {
    fn new(
        settings: &Settings,
        features: &DeviceFeatures,
        identity: &Identity,
        llq: Option<&LlqPlan>,
    ) -> Result<Self, Error> {
        let device = &features.limits;
        let (tx_sqs, tx_sq_depth) =
            llq.map_or((device.tx_sqs, device.tx_sq_depth), |llq| (llq.queues, llq.depth));
        let vectors = settings.interrupts.and(io_vectors(identity)).unwrap_or(u32::MAX);
        // Without a table all traffic goes to one queue.
        let rss_queues = features.rss_table.map_or(1, |_| u32::MAX);
        let counts = [tx_sqs, device.tx_cqs, device.rx_sqs, device.rx_cqs, vectors, rss_queues];
        let depth = |sq: u32, cq: u32, most: usize| {
            (sq.min(cq) as usize).min(most).checked_ilog2().map_or(0, |log| 1 << log)
        };
        let limits = Self {
            queues: counts.into_iter().fold(MAX_QUEUES, |least, count| least.min(count as usize)),
            mtu: 128..=(features.attributes.max_mtu as usize).min(MAX_MTU),
            rx_ring: depth(device.rx_sq_depth, device.rx_cq_depth, MAX_RX_RING),
            tx_ring: depth(tx_sq_depth, device.tx_cq_depth, MAX_TX_DEPTH),
            // One descriptor is kept for the meta, and a whole packet must fit one burst.
            tx_segments: (1..usize::from(device.tx_descriptors).min(Chain::MAX_SEGMENTS))
                .rfind(|segments| llq.is_none_or(|llq| llq.fits_a_burst(segments + 1)))
                .unwrap_or(0),
            headers: llq.map_or((device.tx_header_bytes as usize).min(255), |llq| {
                llq.config.inline_bytes()
            }),
        };
        if limits.queues == 0
            || limits.tx_segments == 0
            || limits.mtu.is_empty()
            || limits.rx_ring.min(limits.tx_ring) < MIN_RING
        {
            fail!(
                Device,
                "the device's limits leave no room for a working queue: run `enara selftest` and report it"
            );
        }
        Ok(limits)
    }
}

struct LlqPlan {
    request: feature::Llq,
    config: LlqConfig,
    queues: u32,
    depth: u32,
}

impl LlqPlan {
    fn choose(settings: &Settings, offered: Option<feature::Llq>) -> Result<Option<Self>, Error> {
        let offered = offered.filter(|llq| llq.header_places.contains(HeaderPlace::INLINE));
        let size = match settings.tx_mode {
            TxMode::Host => return Ok(None),
            TxMode::Llq128 => EntrySize::BYTES_128,
            TxMode::Llq256 => EntrySize::BYTES_256,
            _ => {
                let Some(llq) = offered else { return Ok(None) };
                let recommended = EntrySize::from_bits_retain(llq.recommended_entry_size.into());
                let sizes =
                    [recommended, EntrySize::BYTES_128, EntrySize::BYTES_192, EntrySize::BYTES_256];
                return Ok(sizes.into_iter().find_map(|size| Self::with_size(settings, llq, size)));
            }
        };
        match offered.and_then(|llq| Self::with_size(settings, llq, size)) {
            Some(plan) => Ok(Some(plan)),
            None => fail!(
                Unsupported,
                "the device has no LLQ with entries of that size: leave the choice to the driver"
            ),
        }
    }

    fn with_size(settings: &Settings, llq: feature::Llq, size: EntrySize) -> Option<Self> {
        let entry_size = size.bytes().filter(|_| llq.entry_sizes.contains(size))?;
        let before_header = [2, 1, 4, 8].into_iter().find(|&count| {
            llq.descriptors_before_header_choices & count != 0
                && usize::from(count) * DESCRIPTOR_BYTES + 64 <= entry_size
        })?;
        let stride = [Stride::MULTIPLE, Stride::SINGLE]
            .into_iter()
            .find(|&stride| llq.strides.contains(stride))?;
        let config = LlqConfig {
            entry_size,
            descriptors_before_header: before_header.into(),
            descriptors_per_entry: if stride == Stride::MULTIPLE {
                entry_size / DESCRIPTOR_BYTES
            } else {
                1
            },
            meta_per_packet: llq.flags.contains(LlqFlags::NO_META_CACHING),
            burst_entries: (llq.flags.contains(LlqFlags::BURST_LIMIT) && llq.burst_bytes != 0)
                .then(|| usize::from(llq.burst_bytes) / entry_size),
            fencing: settings.fencing,
        };
        let request = feature::Llq {
            header_place: HeaderPlace::INLINE,
            entry_size: size,
            descriptors_before_header: before_header,
            stride,
            flags: LlqFlags::NO_META_CACHING | LlqFlags::BURST_LIMIT, // What we can do, as Linux sends.
            ..feature::Llq::default()
        };
        let depth = match (size, llq.wide_depth) {
            (EntrySize::BYTES_256, 0) => llq.depth / 2,
            (EntrySize::BYTES_256, wide) => llq.depth.min(wide.into()),
            _ => llq.depth,
        };
        Some(Self { request, config, queues: llq.queues, depth })
    }

    fn fits_a_burst(&self, descriptors: usize) -> bool {
        self.config.burst_entries.is_none_or(|burst| self.config.entries(descriptors) <= burst)
    }
}

/// The vectors for queues, if there are any. Vector 0 is the admin queue's.
fn io_vectors(identity: &Identity) -> Option<u32> {
    (identity.vectors > 1).then(|| u32::from(identity.vectors) - 1)
}

fn ring_depth(side: &str, wanted: Option<usize>, most: usize) -> Result<usize, Error> {
    let depth = wanted.unwrap_or(DEFAULT_RING.min(most));
    if !depth.is_power_of_two() || !(MIN_RING..=most).contains(&depth) {
        fail!(
            InvalidInput,
            "the {side} ring cannot be {depth} deep here: choose a power of two from {MIN_RING} to {most}"
        );
    }
    Ok(depth)
}

fn describe_llq(config: LlqConfig, mapping: LlqMapping) -> LlqInfo {
    let LlqConfig { entry_size, meta_per_packet, burst_entries, fencing, .. } = config;
    llq_info(mapping, entry_size, config.inline_bytes(), meta_per_packet, burst_entries, fencing)
}

fn describe_offloads(features: &DeviceFeatures) -> Offloads {
    let (tx, rx) = (features.offloads.tx, features.offloads.rx);
    let mut offloads = Offloads::default();
    offloads.tx_ipv4_header = tx.contains(TxOffloads::IPV4_HEADER);
    offloads.tx_l4_ipv4 = tx.intersects(TxOffloads::L4_IPV4_PARTIAL | TxOffloads::L4_IPV4_FULL);
    offloads.tx_l4_ipv6 = tx.intersects(TxOffloads::L4_IPV6_PARTIAL | TxOffloads::L4_IPV6_FULL);
    offloads.rx_l4_ipv4 = rx.contains(RxOffloads::L4_IPV4);
    offloads.rx_l4_ipv6 = rx.contains(RxOffloads::L4_IPV6);
    offloads.tso_ipv4 = tx.contains(TxOffloads::TSO_IPV4);
    offloads.tso_ipv6 = tx.contains(TxOffloads::TSO_IPV6);
    offloads
}
