//! How a driver constructs and inspects the public types. These are functions because `enara`
//! would export methods along with their types.

use std::time::{Duration, SystemTime};

pub use crate::gather::{ExternalBuffer, completed, gather_parts};
pub use crate::registered::{bus_addresses, page_count, register};
use crate::rss::{Flavour, Key, Predictor, Unpredictable};
use crate::{
    Batch, Chain, ClockReading, DeviceStats, Event, Fencing, LlqInfo, LlqMapping, QueueStats,
    ResetCause, Rule, RuleFields, RuleId, Stats, TxTimestamp, XdpInfo, XdpMode,
};

/// [`Event::DeviceWarning`].
pub const DEVICE_WARNING: Event = Event::DeviceWarning;
/// [`Event::DeviceError`].
pub const DEVICE_ERROR: Event = Event::DeviceError;

/// An [`Event::Reset`].
pub fn reset_event(cause: ResetCause, gap: Duration) -> Event {
    Event::Reset { cause, gap }
}

/// An [`Event::Advisory`].
pub fn advisory_event(code: u8) -> Event {
    Event::Advisory { code }
}

/// A chain's segments, and the requested MSS or 0.
#[inline]
pub fn chain_parts(chain: &mut Chain) -> (&mut Batch, u16) {
    (&mut chain.segments, chain.mss)
}

/// A reading that came from the device itself.
pub fn clock_reading(time: SystemTime, error_bound: Option<Duration>) -> ClockReading {
    ClockReading { time, error_bound, interpolated: false }
}

/// The timestamp of a queue's frame with this number.
pub fn tx_timestamp(number: u64, nanoseconds: u64) -> TxTimestamp {
    TxTimestamp { number, time: SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds) }
}

/// The description of an LLQ.
pub fn llq_info(
    mapping: LlqMapping,
    entry_size: usize,
    inline_bytes: usize,
    meta_per_packet: bool,
    burst_entries: Option<usize>,
    fencing: Fencing,
) -> LlqInfo {
    LlqInfo { mapping, entry_size, inline_bytes, meta_per_packet, burst_entries, fencing }
}

/// The predictor for a hash, a non-empty RSS table and steering rules.
pub fn predictor(
    hash: Result<(Flavour, Key), Unpredictable>,
    table: Vec<usize>,
    rules: Vec<Rule>,
) -> Predictor {
    Predictor { hash, table, rules }
}

/// The predictor for a port whose RSS settings are unknown.
pub fn opaque_predictor(queues: usize) -> Predictor {
    predictor(Err(Unpredictable::Opaque), (0..queues).collect(), Vec::new())
}

/// What a rule matches, and its queue.
pub fn rule_fields(rule: &Rule) -> &RuleFields {
    &rule.0
}

/// The id of a port's rule with this serial number.
pub fn rule_id(number: u64) -> RuleId {
    RuleId(number)
}

/// Undoes [`rule_id`].
pub fn rule_number(id: RuleId) -> u64 {
    id.0
}

/// A port's counters, with their total.
pub fn stats(device: DeviceStats, queues: Vec<QueueStats>, buffers_free: usize) -> Stats {
    let total = queues.iter().copied().fold(QueueStats::default(), crate::Accumulate::plus);
    Stats { device, queues, total, buffers_free }
}

/// A port's attachment to a kernel interface.
pub fn xdp_info(mode: XdpMode, zero_copy: bool, shared: bool) -> XdpInfo {
    XdpInfo { mode, zero_copy, shared }
}
