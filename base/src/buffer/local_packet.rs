//! The packets that the fast paths accept.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::{Buffer, DmaRange, MIN_ROOM, NEAR, Packet, PacketFlags, PacketInternals};

/// The packets that a fast path accepts.
#[derive(Clone, Copy)]
pub enum PacketFilter {
    /// Those of any length in a range.
    Between {
        /// A packet with any of these flags is rejected.
        unwanted: PacketFlags,
        /// So is one that lacks any of these.
        wanted: PacketFlags,
        /// The shortest frame and the longest.
        lens: [u16; 2],
    },
    /// Those with just these flags and this length. All that depends on it is then constant in a loop.
    Exactly(PacketFlags, u16),
}

impl PacketFilter {
    pub(super) const ANY: Self = Self::Between {
        unwanted: PacketFlags::empty(),
        wanted: PacketFlags::empty(),
        lens: [0, u16::MAX],
    };

    /// The length of a packet that passes, and that has not moved.
    #[inline(always)]
    fn check(self, packet: &Packet) -> Option<usize> {
        let above_len =
            |flags: PacketFlags| usize::from((flags - PacketFlags::MOVED).bits()) << u16::BITS;
        match self {
            Self::Exactly(flags, len) => {
                let word = packet.len_unless(PacketFlags::from_bits_retain(u16::MAX));
                (word == above_len(flags) | usize::from(len)).then_some(len.into())
            }
            Self::Between { unwanted, wanted, lens: [min, max] } => {
                let len = packet
                    .len_unless(unwanted | wanted | PacketFlags::MOVED)
                    .wrapping_sub(above_len(wanted));
                (len >= min.into() && len <= max.into()).then_some(len)
            }
        }
    }
}

/// A packet from the queue's own pool that has not [moved](PacketFlags::MOVED). The device can access it,
/// and its buffer's address is found by rounding down.
pub struct LocalPacket<'a> {
    /// Borrowed so that the frame is ours, and never lent on, as it could then be moved or swapped.
    packet: &'a mut Packet,
    data: NonNull<u8>,
    len: usize,
    dma_range: DmaRange<'a>,
}

impl<'a> LocalPacket<'a> {
    #[inline(always)]
    pub(super) fn new(
        packet: &'a mut Packet,
        dma_range: DmaRange<'a>,
        filter: PacketFilter,
    ) -> Option<Self> {
        let len = filter.check(packet)?;
        let data = packet.data();
        dma_range.covers(data.addr().get()).then_some(Self { packet, data, len, dma_range })
    }

    /// The packet's flags.
    #[inline(always)]
    pub fn flags(&self) -> PacketFlags {
        self.packet.flags()
    }

    /// The first byte. At least `MIN_ROOM - NEAR` bytes of the buffer follow it.
    #[inline(always)]
    pub fn data(&self) -> NonNull<u8> {
        self.data
    }

    /// The first `N` bytes from [`LocalPacket::data`] on, which may be more than the frame.
    #[inline(always)]
    pub fn start<const N: usize>(&mut self) -> &mut [u8; N] {
        const { assert!(NEAR + N <= MIN_ROOM) }
        // SAFETY: the bytes are in the packet's own buffer, and pool pages are always initialised.
        unsafe { self.data.cast().as_mut() }
    }

    /// The bus address of the first byte.
    #[inline(always)]
    pub fn bus_address(&self) -> u64 {
        // SAFETY: `new` found the packet in the pool.
        unsafe { self.dma_range.translate(self.data.addr().get()) }
    }

    #[inline(always)]
    pub(super) fn buffer(&self) -> Buffer {
        // SAFETY: `new` found that the packet has not moved.
        unsafe { Buffer::around(self.data) }
    }
}

impl Deref for LocalPacket<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: these are the packet's own bytes: `new` would have refused any other length.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.len) }
    }
}

impl DerefMut for LocalPacket<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the packet is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.data.as_ptr(), self.len) }
    }
}

/// What [`Cache::consume`](super::Cache::consume) does with a packet's buffer.
pub enum Disposition {
    /// The buffer returns to the cache.
    Freed,
    /// The buffer is lent to the device under this request id.
    Lent(u16),
}
