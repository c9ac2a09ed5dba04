//! Writes LLQ entries: a packet's descriptors, then the first bytes of its frame.

use enara_base::{CACHE_LINE, Disposition, Fencing, LocalPacket, Protocol};
use enara_defs::io::tx;
use enara_hal::barrier;
use enara_hal::llq::{BLOCK, Ipv4Class, Lanes, MAX_ENTRY, MIN_INLINE, Slot, Window};
use zerocopy::IntoBytes;

use super::descriptor::{self, Descriptor, Offload};
use super::{LlqConfig, offload};

/// Writes the LLQ entries of one burst.
pub(super) struct Writer<'a, L> {
    pub lanes: L,
    pub phase: u32,
    pub with_buffers: &'a mut usize,
}

/// A request for the checksums of a class of packets.
#[derive(Clone, Copy)]
pub(super) struct Checksums {
    /// A copy, so that a loop can keep it in registers.
    pub class: Ipv4Class,
    offload: Offload,
}

impl Checksums {
    /// For packets like `frame`.
    #[inline(always)]
    pub fn like(frame: &[u8]) -> Option<Self> {
        let class = Ipv4Class::candidate(frame)?;
        Some(Self { class: *class, offload: offload::plain(class) })
    }
}

impl<L: Lanes> Writer<'_, L> {
    /// Writes the packet's entry to `slot`, unless it needs the general path or is not of the class
    /// of `checksums`. It must be no shorter than that class allows.
    #[inline(always)]
    pub fn write<const N: usize, const META: bool>(
        &mut self,
        slot: &Slot<N>,
        id: u16,
        mut packet: LocalPacket<'_>,
        checksums: Option<&Checksums>,
    ) -> Option<Disposition> {
        let (lanes, len) = (self.lanes, packet.len());
        let (start, offload) = match checksums {
            Some(it) => (lanes.load_seeded(&it.class, packet.start(), len)?, it.offload),
            None => (lanes.load_start(packet.start()), Offload::default()),
        };
        let meta = META || checksums.is_some();
        let header = EntryHeader { id, offload, meta, phase: self.phase };
        // The device will not read the buffer of a frame that is wholly inline: it is free at once.
        if len <= Slot::<N>::INLINE {
            let descriptors = header.descriptors(descriptor::data(0, 0), len);
            let filled = if checksums.is_some() { BLOCK } else { 0 };
            slot.write_whole(lanes, descriptors, start, filled, &packet);
            return Some(Disposition::Freed);
        }
        // Of a longer frame, only the cache lines with headers are pushed. The device has to read the
        // buffer anyway, and more lines would be more misses.
        let is_udp = match checksums {
            Some(it) => it.class.protocol == Protocol::Udp,
            None => offload::is_plain_udp(packet.start()),
        };
        if is_udp {
            let descriptors = header.before_buffer(&packet, CACHE_LINE);
            slot.write_header(lanes, descriptors, start, CACHE_LINE, &packet);
        } else if checksums.is_some() || offload::headers_surely_fit(&packet, MIN_INLINE) {
            let descriptors = header.before_buffer(&packet, MIN_INLINE);
            slot.write_header(lanes, descriptors, start, MIN_INLINE, &packet);
        } else {
            return None;
        }
        *self.with_buffers += 1;
        Some(Disposition::Lent(id))
    }
}

#[derive(Clone, Copy)]
struct EntryHeader {
    id: u16,
    offload: Offload,
    meta: bool,
    phase: u32,
}

impl EntryHeader {
    /// The descriptors of a packet whose bytes after the first `inline` stay in its buffer.
    #[inline(always)]
    fn before_buffer(self, packet: &LocalPacket<'_>, inline: usize) -> [Descriptor; 2] {
        self.descriptors(
            descriptor::data(packet.bus_address() + inline as u64, packet.len() - inline),
            inline,
        )
    }

    /// An entry's two descriptors, for `inline` bytes and then `data`.
    #[inline(always)]
    fn descriptors(self, data: Descriptor, inline: usize) -> [Descriptor; 2] {
        let data = descriptor::leading(data, self.id, inline, self.offload);
        if self.meta {
            let meta = descriptor::flagged(self.offload.meta(), self.phase);
            [meta, descriptor::flagged(descriptor::flagged(data, tx::LAST), self.phase)]
        } else {
            [descriptor::flagged(data, self.phase | tx::FIRST | tx::LAST), [0; 2]]
        }
    }
}

/// Writes an entry of any layout, which is first assembled in memory.
pub(super) fn write_entry(
    window: &Window,
    llq: &LlqConfig,
    index: usize,
    phase: u32,
    descriptors: &[Descriptor],
    header: &[u8],
) {
    let mut entry: [Descriptor; MAX_ENTRY / size_of::<Descriptor>()] = [[0; 2]; _];
    for (slot, &descriptor) in entry.iter_mut().zip(descriptors) {
        *slot = descriptor::flagged(descriptor, phase);
    }
    let Some(entry) = entry.as_mut_bytes().get_mut(..llq.entry_size) else { return };
    let header_at = llq.entry_size - llq.inline_bytes();
    if let Some(place) = entry.get_mut(header_at..header_at + header.len()) {
        place.copy_from_slice(header);
    }
    if llq.fencing == Fencing::PerEntry {
        barrier::write_combined();
    }
    window.write(index, entry);
}
