//! The transmit fast path: one buffer and one LLQ entry for each frame.
//!
//! Ring space and the wrap are checked beforehand, in the budget. The loop stops at the first
//! packet that needs the general path, and leaves it in the batch.

use enara_base::frame::ETHERNET_HEADER;
use enara_base::{
    Batch, CACHE_LINE, Cache, Fencing, PacketFilter, PacketFlags, PacketInternals, QueueCounters,
    prefetch_lines,
};
use enara_hal::barrier;
#[cfg(target_arch = "x86_64")]
use enara_hal::llq::Avx2;
use enara_hal::llq::{BLOCK, Baseline, Lanes, MIN_INLINE, SHORT_FRAME, Slot};

use super::in_flight::InFlight;
use super::llq_entry::{Checksums, Writer};
use super::request_table::RequestTable;
use super::ring::{FastPath, SqTail};
use super::{LlqConfig, Submissions, TxConfig, TxRing, offload};
use crate::data::position::Position;

/// The packets that an instance of the loop accepts. The fewer kinds, the more stays in registers.
type FastPathKind = u8;
/// Short frames that ask for nothing. The other kinds add to it.
const SHORT: FastPathKind = 0;
const ANY_LENGTH: FastPathKind = 1;
/// Every packet asks for checksums, and is of the first one's class. Short ones have its length too.
const CHECKSUMS: FastPathKind = 2;
/// Each packet may ask for checksums, and the ring may want a fence for each entry.
const MIXED: FastPathKind = 4;

impl FastPath {
    const IDLE: Self = Self::Baseline(|_, _, _, _, _| false);

    pub fn plain(config: &TxConfig) -> Self {
        let llq = config.llq.filter(|llq| llq.fencing != Fencing::PerEntry);
        llq.map_or(Self::IDLE, Self::choose::<false>)
    }

    pub fn general(config: &TxConfig) -> Self {
        config.llq.map_or(Self::IDLE, Self::choose::<true>)
    }

    /// Returns whether it emptied the batch and rang the doorbell. If not, it rang only where the
    /// burst limit demanded.
    #[inline(always)]
    pub fn run(
        self,
        ring: &mut TxRing,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> bool {
        match self {
            Self::Baseline(run) => run(Baseline, ring, batch, cache, counters),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(lanes, run) => run(lanes, ring, batch, cache, counters),
        }
    }

    fn choose<const GENERAL: bool>(llq: LlqConfig) -> Self {
        match (llq.entry_size, llq.meta_per_packet) {
            _ if llq.entry_size - llq.inline_bytes() != BLOCK => Self::IDLE,
            (128, false) => Self::for_this_cpu::<128, false, GENERAL>(),
            (128, true) => Self::for_this_cpu::<128, true, GENERAL>(),
            (256, false) => Self::for_this_cpu::<256, false, GENERAL>(),
            (256, true) => Self::for_this_cpu::<256, true, GENERAL>(),
            _ => Self::IDLE,
        }
    }

    fn for_this_cpu<const N: usize, const META: bool, const GENERAL: bool>() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(lanes) = Avx2::detect() {
            return Self::Avx2(lanes, compiled::<_, N, META, GENERAL>);
        }
        Self::Baseline(compiled::<_, N, META, GENERAL>)
    }
}

fn compiled<L: Lanes, const N: usize, const META: bool, const GENERAL: bool>(
    lanes: L,
    ring: &mut TxRing,
    batch: &mut Batch,
    cache: &mut Cache,
    counters: &QueueCounters,
) -> bool {
    macro_rules! outlined {
        ($push:ident, $kind:expr, $lanes:expr, $arguments:expr) => {
            $lanes.run(
                $arguments,
                #[inline(always)]
                |lanes, ring: &mut TxRing, batch, cache, counters| {
                    ring.$push::<L, N, META, { $kind }>(lanes, batch, cache, counters).is_some()
                },
            )
        };
    }
    if GENERAL {
        return outlined!(push, MIXED | ANY_LENGTH, lanes, (ring, batch, cache, counters));
    }
    lanes.run(
        (ring, batch, cache, counters),
        #[inline(always)]
        |lanes, ring, batch, cache, counters| {
            if let [packet] = &batch[..] {
                return match (packet.flags().contains(PacketFlags::FILL_CHECKSUMS), packet.len()) {
                    (false, ..=SHORT_FRAME) => ring
                        .push_single::<L, N, META, SHORT>(lanes, batch, cache, counters)
                        .is_some(),
                    (false, _) => {
                        outlined!(push_single, ANY_LENGTH, lanes, (ring, batch, cache, counters))
                    }
                    (true, ..=SHORT_FRAME) => {
                        outlined!(push_single, CHECKSUMS, lanes, (ring, batch, cache, counters))
                    }
                    (true, _) => outlined!(
                        push_single,
                        CHECKSUMS | ANY_LENGTH,
                        lanes,
                        (ring, batch, cache, counters)
                    ),
                };
            }
            lanes.run(
                (ring, batch, cache, counters),
                #[inline(always)]
                |lanes, ring, batch, cache, counters| {
                    macro_rules! push {
                        ($kind:expr) => {
                            outlined!(
                                push,
                                $kind,
                                lanes,
                                (&mut *ring, &mut *batch, &mut *cache, counters)
                            )
                        };
                    }
                    let Some(first) = batch.first() else { return false };
                    let is_short = first.len() <= SHORT_FRAME;
                    if first.flags().contains(PacketFlags::FILL_CHECKSUMS) {
                        is_short && push!(CHECKSUMS) || push!(CHECKSUMS | ANY_LENGTH)
                    } else {
                        is_short && push!(SHORT) || push!(ANY_LENGTH)
                    }
                },
            )
        },
    )
}

impl TxRing {
    #[inline(always)]
    fn push<L: Lanes, const N: usize, const META: bool, const KIND: FastPathKind>(
        &mut self,
        lanes: L,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Option<()> {
        let Self { config, submissions: Submissions::Llq(window), sq, in_flight, budget, .. } =
            self
        else {
            return None;
        };
        // As narrow as a position, so that the sums below are seen not to overflow.
        let limit = usize::from(batch.len().min(budget.len) as u16);
        let (index, place) = (sq.tail.index(config.depth), in_flight.sent.index(config.depth));
        let RequestTable { requests, dma_buffers, with_buffers, .. } = &mut in_flight.table;
        let slots = window.slots::<N>().get(index..index + limit)?;
        let requests = requests.get(place..place + limit)?;
        let (filter, checksums) = accepted::<KIND>(config, batch)?;
        if KIND & ANY_LENGTH != 0 {
            prefetch_inline::<N>(batch);
        }
        let is_mixed = KIND & MIXED != 0;
        let fence_each = is_mixed && config.llq.is_some_and(|llq| llq.fencing == Fencing::PerEntry);
        let mut writer = Writer { lanes, phase: budget.phase, with_buffers };
        let (mut ring_before, mut bytes) = (sq.budget(), 0);
        let entries = slots.iter().zip(requests).zip(0..limit).map(
            #[inline(always)]
            |(entry, at)| {
                if at == ring_before {
                    cold_path();
                    ring_before += sq.ring_full_burst(counters);
                }
                entry
            },
        );
        let count = cache.consume(
            batch,
            entries,
            filter,
            dma_buffers,
            #[inline(always)]
            |packet, (slot, request)| {
                if fence_each {
                    barrier::write_combined();
                }
                let len = packet.len();
                let disposition =
                    if is_mixed && packet.flags().contains(PacketFlags::FILL_CHECKSUMS) {
                        let own =
                            Checksums::like(&packet).filter(|it| len >= it.class.min_len.into())?;
                        writer.write::<N, META>(slot, request.id(), packet, Some(&own))?
                    } else {
                        writer.write::<N, META>(slot, request.id(), packet, checksums.as_ref())?
                    };
                bytes += len;
                Some(disposition)
            },
        );
        if let PacketFilter::Exactly(_, len) = filter {
            bytes = count * usize::from(len); // So that the loop need not add them up.
        }
        record_sent(sq, &mut in_flight.sent, counters, count, bytes);
        budget.len -= count;
        batch.is_empty().then(|| sq.ring(counters))
    }

    /// As [`TxRing::push`] for a batch of one, where latency counts and a loop's set-up would show.
    /// Every call ends with a doorbell, so the burst limit is far off.
    #[inline(always)]
    fn push_single<L: Lanes, const N: usize, const META: bool, const KIND: FastPathKind>(
        &mut self,
        lanes: L,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Option<()> {
        let Self { config, submissions: Submissions::Llq(window), sq, in_flight, budget, .. } =
            self
        else {
            return None;
        };
        let left = budget.len.checked_sub(1)?;
        let slot = window.slots::<N>().get(sq.tail.index(config.depth))?;
        let id = in_flight.table.requests.get(in_flight.sent.index(config.depth))?.id();
        let InFlight { table: RequestTable { dma_buffers, with_buffers, .. }, sent, .. } =
            in_flight;
        let (filter, checksums) = accepted::<KIND>(config, batch)?;
        let mut writer = Writer { lanes, phase: budget.phase, with_buffers };
        cache.consume_single(
            batch,
            filter,
            dma_buffers,
            #[inline(always)]
            |packet| {
                let len = packet.len();
                let disposition = writer.write::<N, META>(slot, id, packet, checksums.as_ref())?;
                record_sent(sq, sent, counters, 1, len);
                budget.len = left;
                Some(disposition)
            },
        )?;
        sq.ring_at(sq.tail, counters);
        if KIND & ANY_LENGTH != 0 {
            // With this buffer lent, the next packet is built in one that is probably not cached.
            cache.prefetch_next(MIN_INLINE.div_ceil(CACHE_LINE));
        }
        Some(())
    }
}

#[inline(always)]
fn record_sent(
    sq: &mut SqTail,
    sent: &mut Position,
    counters: &QueueCounters,
    packets: usize,
    bytes: usize,
) {
    sq.tail.advance(packets);
    sent.advance(packets);
    counters.tx_cnt.add(packets);
    counters.tx_bytes.add(bytes);
}

/// The packets that a loop takes, and the checksums that all of them ask for.
#[inline(always)]
fn accepted<const KIND: FastPathKind>(
    config: &TxConfig,
    batch: &Batch,
) -> Option<(PacketFilter, Option<Checksums>)> {
    // No MTU is so small as to forbid a short frame.
    let max_len = if KIND & ANY_LENGTH == 0 { SHORT_FRAME } else { config.max_frame } as u16;
    let is_offered = config.offloads.contains(offload::PLAIN);
    let (none, asking) = (PacketFlags::empty(), PacketFlags::FILL_CHECKSUMS);
    if KIND & CHECKSUMS == 0 {
        let unwanted = if KIND & MIXED != 0 && is_offered { none } else { asking };
        // A shorter frame may end inside a VLAN tag, which the general path checks.
        let lens = [ETHERNET_HEADER as u16 + 4, max_len];
        return Some((PacketFilter::Between { unwanted, wanted: none, lens }, None));
    }
    let first = batch.first()?;
    let checksums = Checksums::like(first).filter(|_| is_offered)?;
    let min_len = checksums.class.min_len;
    let filter = match KIND & ANY_LENGTH {
        0 => PacketFilter::Exactly(
            first.flags() | asking,
            (first.len() as u16).max(min_len).min(max_len),
        ),
        _ => PacketFilter::Between { unwanted: none, wanted: asking, lens: [min_len, max_len] },
    };
    Some((filter, Some(checksums)))
}

/// Only a frame's first line is likely to be in the cache. The others that go inline can come
/// together. The first frame stands for all.
#[inline(always)]
fn prefetch_inline<const N: usize>(batch: &Batch) {
    let Some(start) = batch.first().and_then(|first| first.first_chunk()) else { return };
    let len = batch.first().map_or(0, |first| first.len());
    if (2 * CACHE_LINE + 1..=Slot::<N>::INLINE).contains(&len) {
        batch.iter().for_each(|packet| prefetch_lines(packet.as_ptr(), 1..N / CACHE_LINE));
    } else if len <= Slot::<N>::INLINE || !offload::is_plain_udp(start) {
        batch.iter().for_each(|packet| prefetch_lines(packet.as_ptr(), 1..2));
    }
}

/// Marks the less common branch, so that the other keeps the registers.
#[cold]
#[inline]
fn cold_path() {}
