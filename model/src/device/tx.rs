//! The transmit path: reads descriptors, sends frames and completes them.

use std::ops::Range;
use std::time::Duration;

use enara_defs::admin::Direction;
use enara_defs::feature::Capabilities;
use enara_defs::io::{LongTxCompletion, TxCompletion, TxDescriptor, TxMeta, tx, tx_done};
use zerocopy::{IntoBytes, transmute};

use super::context::Context;
use super::llq_format::Slot;
use super::offload;
use super::queue::{Completion, Queue};
use super::ring::phase;
use super::tx_source::Source;
use crate::net::Ip;
use crate::violation::Broken;
use crate::{Fault, Quirks};

/// The largest TSO packet, with room for its link header.
const MAX_PACKET: usize = (64 << 10) + 256;

pub struct TxQueue {
    pub queue: Queue,
    source: Source,
    /// When the device will fetch the submitted descriptors.
    fetch_at: Duration,
    /// The largest MTU that a waiting packet was submitted under.
    mtu: u32,
    cached_meta: Option<TxMeta>,
    packet: Packet,
    frame: Vec<u8>,
}

/// The packet being read. It is kept only so that its buffers are reused.
struct Packet {
    first_slot: Slot,
    later_slot: Slot,
    meta: Option<TxMeta>,
    data: Vec<TxDescriptor>,
}

impl TxQueue {
    pub fn new(mut queue: Queue, source: Source) -> Self {
        queue.state.llq_entry_bytes = source.llq().map(|format| format.entry_bytes);
        let (slot, data) = (Slot::default(), Vec::with_capacity(32));
        Self {
            queue,
            source,
            fetch_at: Duration::ZERO,
            mtu: 0,
            cached_meta: None,
            packet: Packet { first_slot: slot, later_slot: slot, meta: None, data },
            frame: Vec::with_capacity(MAX_PACKET),
        }
    }

    /// The ring, if it is in host memory.
    pub fn span(&self) -> Option<Range<u64>> {
        if let Source::Host(ring) = &self.source { Some(ring.span()) } else { None }
    }

    /// `single` means that this is one doorbell, rather than several that may have merged.
    pub fn ring_doorbell(
        &mut self,
        cx: &mut Context,
        value: u32,
        single: bool,
    ) -> Result<(), Broken> {
        if self.queue.head == self.queue.tail {
            self.fetch_at = cx.due(Quirks::LATE_TX);
            self.mtu = 0;
        }
        self.mtu = self.mtu.max(cx.settings.mtu);
        let entries = self.queue.ring_doorbell(cx, value)?;
        if let Some(burst) = self.source.llq().filter(|_| single).map(|format| format.burst) {
            advise!(cx.log, entries <= burst, BurstLimit, "{entries} entries, over {burst}");
        }
        self.serve(cx);
        Ok(())
    }

    pub fn serve(&mut self, cx: &mut Context) {
        if cx.frozen() {
            return;
        }
        if !self.queue.halted && cx.reached(self.fetch_at) {
            self.queue.halted = self.send_all(cx).is_err();
        }
        if !cx.faults.has(Fault::LostTxCompletions) {
            self.queue.flush(cx, Direction::TX);
        }
    }

    /// An error means that the ring is invalid. A bad packet in a valid ring is only dropped.
    fn send_all(&mut self, cx: &mut Context) -> Result<(), Broken> {
        while self.queue.head != self.queue.tail {
            let Some(slots) = self.read_packet(cx)? else {
                broken!(cx.log, DoorbellSplitsPacket, "at {}", self.queue.tail);
                break;
            };
            let id = self.packet.data[0].id();
            self.queue.claim(cx, "Tx", id)?;
            if !self.queue.may_access(id) || self.send(cx).is_err() {
                cx.meter.basic.tx_drops += 1;
            }
            for _ in 0..slots {
                self.source.release(cx, self.queue.head, self.queue.state.depth);
                self.queue.head = self.queue.head.wrapping_add(1);
            }
            self.queue.state.packets += 1;
            self.complete(cx, id, slots);
        }
        Ok(())
    }

    /// Reads the descriptors of the next packet, and returns its slots if all are submitted.
    fn read_packet(&mut self, cx: &mut Context) -> Result<Option<u16>, Broken> {
        let Packet { first_slot, later_slot, meta, data } = &mut self.packet;
        let (head, depth) = (self.queue.head, self.queue.state.depth);
        *meta = None;
        data.clear();
        for slots in 0..self.queue.tail.wrapping_sub(head) {
            let count = head.wrapping_add(slots);
            let slot = if slots == 0 { &mut *first_slot } else { &mut *later_slot };
            let room = self.source.read(cx, (count, depth), slots == 0, slot)?;
            for descriptor in &slot[..room] {
                let in_phase = (descriptor.control & tx::PHASE != 0) == phase(count, depth);
                require!(cx.log, in_phase, Phase, "Tx slot {count}");
                if add_descriptor(cx, meta, data, *descriptor)? {
                    return Ok(Some(slots + 1));
                }
            }
        }
        Ok(None)
    }

    fn send(&mut self, cx: &mut Context) -> Result<(), Broken> {
        let Packet { meta, data, .. } = &self.packet;
        let (buffers, limit) = (data.len(), usize::from(cx.options.profile.tx_descriptors));
        self.cached_meta = meta.or(self.cached_meta);
        require!(cx.log, buffers <= limit, TooManySegments, "{buffers} buffers, over {limit}");
        advise!(cx.log, meta.is_none() || buffers < limit, NoRoomForMeta, "{buffers} buffers");
        let needs_meta = self.source.llq().is_some_and(|format| format.needs_meta);
        require!(cx.log, meta.is_some() || !needs_meta, MetaMissing, "every packet needs one");
        let first_piece = self.gather(cx)?;
        if first_piece < self.frame.len() {
            let headers = Ip::parse(&self.frame).map_or(0, |ip| ip.headers_end(&self.frame));
            let fit = headers <= first_piece;
            require!(cx.log, fit, HeadersSplit, "{first_piece} of {headers} bytes come first");
        }
        offload::send(cx, &mut self.frame, self.packet.data[0].offload, self.cached_meta, self.mtu)
    }

    /// Joins the packet's bytes, and returns how many were inline or in the first buffer.
    fn gather(&mut self, cx: &mut Context) -> Result<usize, Broken> {
        let Packet { first_slot, data, .. } = &self.packet;
        let header_len = usize::from(data[0].header_len);
        let inline = self.source.llq().map(|format| format.inline(first_slot));
        let limit = inline.map_or(cx.options.profile.tx_header_bytes.into(), <[u8]>::len);
        require!(cx.log, header_len <= limit, HeaderTooLong, "{header_len} bytes, over {limit}");
        self.frame.clear();
        self.frame.extend_from_slice(inline.map_or(&[], |inline| &inline[..header_len]));
        let len = |descriptor: &TxDescriptor| tx::LEN.get(descriptor.control) as usize;
        for descriptor in data.iter().filter(|descriptor| len(descriptor) != 0) {
            let (start, end) = (self.frame.len(), self.frame.len() + len(descriptor));
            require!(cx.log, end <= MAX_PACKET, FrameSize, "a packet of {end} bytes or more");
            self.frame.resize(end, 0);
            cx.dma.read(&mut cx.log, descriptor.address(), &mut self.frame[start..])?;
        }
        Ok(if inline.is_some() { header_len } else { len(&data[0]) })
    }

    fn complete(&mut self, cx: &mut Context, id: u16, slots: u16) {
        let shown_id = if cx.faults.triggers(Fault::BadTxId) { self.queue.state.depth } else { id };
        let mut status = tx_done::ID.put(shown_id.into());
        if cx.faults.triggers(Fault::MalformedTxCompletion) {
            status |= tx_done::MUST_BE_ZERO.mask;
        } else if !cx.options.profile.capabilities.contains(Capabilities::MUST_BE_ZERO) {
            status |= cx.noise() & tx_done::MUST_BE_ZERO.mask;
        }
        let base = TxCompletion { status, queue: cx.noise() as u16, sq_head: self.queue.head };
        let nanoseconds = if cx.settings.tx_timestamps { cx.nanoseconds() } else { 0 };
        let entry = LongTxCompletion { base, nanoseconds };
        let completion = Completion::new(entry.as_bytes(), id, slots, cx.due(Quirks::LATE_TX));
        self.queue.complete(cx, completion, Fault::RepeatedTxId);
        let waiting = &mut self.queue.completions;
        if waiting.len() > 1 && cx.quirk(Quirks::REORDERED_TX) {
            waiting.swap(cx.rng.usize(..waiting.len() - 1), waiting.len() - 1);
        }
    }
}

/// Adds a descriptor to a packet. Returns whether it is the last.
fn add_descriptor(
    cx: &mut Context,
    meta: &mut Option<TxMeta>,
    data: &mut Vec<TxDescriptor>,
    descriptor: TxDescriptor,
) -> Result<bool, Broken> {
    const MARKS: u32 = tx::FIRST | tx::COMPLETION;
    let (control, leads) = (descriptor.control, meta.is_none() && data.is_empty());
    if control & tx::META != 0 {
        let sound = leads && control & (TxMeta::CONTROL | MARKS | tx::LAST) == TxMeta::CONTROL;
        require!(cx.log, sound, DescriptorFlags, "a meta descriptor has {control:#010x}");
        *meta = Some(transmute!(descriptor));
        return Ok(false);
    }
    let marks = if leads { MARKS } else { tx::COMPLETION * u32::from(data.is_empty()) };
    let place = data.len();
    require!(
        cx.log,
        control & MARKS == marks,
        DescriptorFlags,
        "buffer {place} has {control:#010x}"
    );
    advise!(cx.log, descriptor.reserved == 0, ReservedBits, "{descriptor:x?}");
    data.push(descriptor);
    Ok(control & tx::LAST != 0)
}
