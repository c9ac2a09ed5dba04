//! The tight transmit loop: one buffer, one LLQ entry, built in registers.
//!
//! Ring space, the burst limit and the wrap are settled once for a run of packets. The loop stops
//! at the first packet that needs more, and leaves it in the batch.

use enara_defs::io::tx;
#[cfg(target_arch = "x86_64")]
use enara_hal::llq::Avx2;
use enara_hal::llq::{BLOCK, Baseline, Lanes, Slot};
use enara_hal::{Batch, Cache, Drain, Marks, PacketInternals, Returns, barrier};

use super::descriptor::{self, Offload};
use super::flight::{Ledger, Record};
use super::{Submissions, TxRing, TxShape, offload};
use crate::frame::ETHERNET_HEADER;
use crate::{Fencing, QueueCounters};

/// The copy of the loop that suits a ring and this CPU, chosen once.
#[derive(Clone, Copy)]
pub(super) enum Kernel {
    None,
    Baseline(Layout),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2, Layout),
}

#[derive(Clone, Copy)]
pub(super) enum Layout {
    Narrow,
    NarrowWithMeta,
    Wide,
    WideWithMeta,
}

impl Kernel {
    pub fn choose(shape: &TxShape) -> Self {
        let layout = match shape.llq.filter(|llq| llq.entry_size - llq.inline_bytes() == BLOCK) {
            Some(llq) if llq.entry_size == 128 && llq.meta_per_packet => Layout::NarrowWithMeta,
            Some(llq) if llq.entry_size == 128 => Layout::Narrow,
            Some(llq) if llq.entry_size == 256 && llq.meta_per_packet => Layout::WideWithMeta,
            Some(llq) if llq.entry_size == 256 => Layout::Wide,
            _ => return Self::None,
        };
        #[cfg(target_arch = "x86_64")]
        if let Some(lanes) = Avx2::detect() {
            return Self::Avx2(lanes, layout);
        }
        Self::Baseline(layout)
    }
}

impl TxRing {
    /// Sends what it can from the front of `batch`. With `OFFLOAD` that includes packets that ask
    /// for checksums, which have a loop of their own so that the others do not pay for them.
    #[inline(always)]
    pub(super) fn push<const OFFLOAD: bool>(
        &mut self,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) {
        if OFFLOAD && !self.shape.offloads.contains(offload::PLAIN) {
            return;
        }
        macro_rules! run {
            ($lanes:expr, $layout:expr) => {
                match $layout {
                    Layout::WideWithMeta => run!($lanes, 256, true),
                    Layout::Wide => run!($lanes, 256, false),
                    Layout::NarrowWithMeta => run!($lanes, 128, true),
                    Layout::Narrow => run!($lanes, 128, false),
                }
            };
            ($lanes:expr, $size:literal, $meta:literal) => {
                $lanes.run(
                    (self, batch, cache, counters),
                    #[inline(always)]
                    |lanes, ring, batch, cache, counters| {
                        ring.push_runs::<_, $size, $meta, OFFLOAD>(lanes, batch, cache, counters)
                    },
                )
            };
        }
        match self.kernel {
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx2(lanes, layout) => run!(lanes, layout),
            Kernel::Baseline(layout) => run!(Baseline, layout),
            Kernel::None => {}
        }
    }

    #[inline(always)]
    fn push_runs<L: Lanes, const N: usize, const META: bool, const OFFLOAD: bool>(
        &mut self,
        lanes: L,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) {
        let Self { shape, submissions: Submissions::Llq(window), bell, flight, .. } = self else {
            return;
        };
        let fence_each = shape.llq.is_some_and(|llq| llq.fencing == Fencing::PerEntry);
        cache.with_returns(
            #[inline(always)]
            |returns| {
                let mut packets = batch.drain();
                loop {
                    let mut limit = flight.room().min(bell.budget());
                    if fence_each {
                        barrier::write_combined();
                        limit = limit.min(1);
                    }
                    let slots =
                        window.slots::<N>().get(bell.tail.index(shape.depth)..).unwrap_or_default();
                    let (ids, ledger) = flight.next_ids();
                    let limit = limit.min(slots.len()).min(ids.len()).min(packets.len());
                    let run = Run {
                        lanes,
                        phase: bell.tail.phase(shape.depth),
                        max_frame: shape.max_frame,
                    };
                    let (mut count, mut bytes) = (0, 0);
                    for (slot, &id) in slots[..limit].iter().zip(&ids[..limit]) {
                        let Some(len) =
                            run.push::<N, META, OFFLOAD>(slot, id, &mut packets, ledger, returns)
                        else {
                            break;
                        };
                        (count, bytes) = (count + 1, bytes + len);
                    }
                    bell.tail.advance(count);
                    flight.launch(count, count);
                    counters.tx_cnt.add(count);
                    counters.tx_bytes.add(bytes);
                    if bell.budget() == 0 {
                        bell.ring(counters);
                    }
                    if count == 0 || packets.len() == 0 {
                        break;
                    }
                }
            },
        );
    }
}

/// What is the same for every packet of a run.
#[derive(Clone, Copy)]
struct Run<L> {
    lanes: L,
    phase: u32,
    max_frame: usize,
}

impl<L: Lanes> Run<L> {
    /// Writes the next packet to `slot` and returns its length, or leaves it.
    #[inline(always)]
    fn push<const N: usize, const META: bool, const OFFLOAD: bool>(
        self,
        slot: &Slot<N>,
        id: u16,
        packets: &mut Drain<'_>,
        ledger: &mut Ledger,
        returns: &mut Returns<'_>,
    ) -> Option<usize> {
        let packet = packets.peek_mut()?;
        let (len, marks) = (packet.len(), packet.marks());
        let unsuited = if OFFLOAD { Marks::MOVED } else { Marks::MOVED | Marks::FILL_CHECKSUMS };
        if marks.intersects(unsuited) {
            return None;
        }
        let wants_offload = OFFLOAD && marks.contains(Marks::FILL_CHECKSUMS);
        let offload = if wants_offload { offload::plain(packet)? } else { Offload::default() };
        let descriptors = |data, inline| {
            let data = descriptor::leading(data, id, inline, offload);
            let ([a, b], [c, d]) = if META || wants_offload {
                let meta = descriptor::flagged(offload.meta(), self.phase);
                (meta, descriptor::flagged(data, self.phase | tx::LAST))
            } else {
                (descriptor::flagged(data, self.phase | tx::FIRST | tx::LAST), [0; 2])
            };
            [a, b, c, d]
        };

        let inline = Slot::<N>::INLINE;
        // No MTU is so small as to forbid a frame of 64 bytes.
        if (ETHERNET_HEADER..=64).contains(&len) || (65..=inline.min(self.max_frame)).contains(&len)
        {
            // The device will not read the buffer, so it is free at once.
            slot.write(self.lanes, descriptors(descriptor::data(0, 0), len), packet);
            ledger.open(id, Record::INLINE);
            returns.put(packets.next()?);
        } else if len > inline
            && len <= self.max_frame
            && offload::headers_surely_fit(packet, inline)
        {
            let rest = descriptor::data(
                returns.reach().bus_address(packet)? + inline as u64,
                len - inline,
            );
            slot.write(self.lanes, descriptors(rest, inline), packet);
            ledger.open(id, Record::BUFFERED);
            ledger.lend(id, 0, packets.next()?.lend());
        } else {
            return None;
        }
        Some(len)
    }
}
