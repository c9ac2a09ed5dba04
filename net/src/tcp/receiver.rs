//! The receiving half: reassembly, the advertised window, and when to acknowledge.

use std::mem;
use std::ops::Range;

use super::buffer::Buffer;
use super::context::{Context, Pools};
use super::settings::{MILLISECOND, Micros, NEVER};

/// How long an acknowledgement waits for a reply to carry it. Linux waits 40 ms, which stalls a
/// peer that uses Nagle's algorithm, and delays its loss probes.
pub const ACK_DELAY: Micros = MILLISECOND;

/// However short they are, this many segments are acknowledged at once: the peer tracks each.
const MAX_UNACKED: u8 = 16;

/// The window grows from this by what the program reads, so a peer that is not being read from can
/// make us hold no more.
const INITIAL_CAPACITY: u32 = u16::MAX as u32;
/// The most separate runs of data beyond a gap. A segment that would start another is dropped.
const MAX_RANGES: usize = 512;
/// The segment size that every path carries (RFC 9293 section 3.7.1).
const DEFAULT_MSS: u32 = 536;
const NO_FIN: u64 = u64::MAX;

pub struct Receiver {
    /// RCV.NXT.
    pub next: u64,
    /// Last.ACK.sent of RFC 7323.
    pub acked: u64,
    /// The furthest right edge that has been advertised.
    edge: u64,
    /// The sequence number of the peer's FIN.
    fin: u64,
    /// From the first unread byte on, gaps included.
    buffer: Buffer,
    /// The bytes of `buffer` before the first gap.
    readable: u32,
    capacity: u32,
    /// What has arrived beyond a gap, with the most recently changed last.
    ranges: Vec<Range<u64>>,
    /// What arrived twice, for the next acknowledgement to report (RFC 2883).
    duplicate: Range<u64>,
    /// When an acknowledgement must go out.
    pub ack_at: Micros,
    /// The segments beyond a gap since the last one did.
    pub out_of_order: u8,
    /// The segments in order since then.
    in_order: u8,
    /// The longest payload so far, which stands for the peer's segment size.
    mss: u16,
    pub shift: u8,
}

impl Receiver {
    pub fn new(window: u32) -> Self {
        Self {
            next: 0,
            acked: 0,
            edge: 0,
            fin: NO_FIN,
            buffer: Buffer::default(),
            readable: 0,
            capacity: window.min(INITIAL_CAPACITY),
            ranges: Vec::new(),
            duplicate: 0..0,
            ack_at: NEVER,
            out_of_order: 0,
            in_order: 0,
            mss: DEFAULT_MSS as u16,
            shift: 0,
        }
    }

    /// Starts after the peer's SYN.
    pub fn synchronize(&mut self, syn: u64) {
        self.next = syn + 1;
        self.acked = self.next;
        self.edge = self.next + u64::from(self.capacity);
    }

    /// The window for a SYN, which is never scaled.
    pub fn initial_window(&self) -> u16 {
        self.capacity as u16
    }

    /// The first check of RFC 9293 section 3.10.7.4. As in Linux, a segment that only touches the
    /// window passes too, so that its acknowledgement is seen even when the window is closed.
    #[inline(always)]
    pub fn is_acceptable(&self, seq: u64, len: u64) -> bool {
        seq + len >= self.acked && seq <= self.edge.max(self.next)
    }

    /// Whether the peer's FIN and all before it have arrived.
    #[inline(always)]
    pub fn is_finished(&self) -> bool {
        self.next > self.fin
    }

    #[inline(always)]
    pub fn readable(&self) -> &[u8] {
        self.buffer.as_slice().get(..self.readable as usize).unwrap_or_default()
    }

    /// Takes in an acceptable segment's data and FIN.
    #[inline(always)]
    pub fn receive(&mut self, seq: u64, payload: &[u8], fin: bool, cx: &mut Context<'_>) {
        let end = seq + payload.len() as u64;
        if seq != self.next
            || end > self.edge
            || fin
            || self.fin != NO_FIN
            || !self.ranges.is_empty()
        {
            return self.reassemble(seq, payload, fin, cx);
        }
        self.buffer.append(payload, &mut cx.pools.blocks);
        self.advance(end, cx);
        self.mss = self.mss.max(payload.len() as u16);
        // RFC 5681 section 4.2: at least every second full segment is acknowledged. Output follows a
        // whole burst of input, so one acknowledgement serves the burst.
        self.in_order = self.in_order.wrapping_add(1);
        let is_due = self.next - self.acked > self.mss.into() || self.in_order >= MAX_UNACKED;
        self.ack_at = if is_due { 0 } else { self.ack_at.min(cx.now + ACK_DELAY) };
    }

    /// Every case but the next data with no gap behind it. All are acknowledged at once.
    #[inline(never)]
    fn reassemble(&mut self, seq: u64, payload: &[u8], fin: bool, cx: &mut Context<'_>) {
        self.ack_at = 0;
        let end = seq + payload.len() as u64;
        self.note_duplicate(seq..end + u64::from(fin));
        let is_last = || end >= self.next && self.ranges.iter().all(|range| range.end <= end);
        if fin && self.fin == NO_FIN && end <= self.edge && is_last() {
            self.fin = end;
        }
        let data = seq.max(self.next)..end.min(self.edge).min(self.fin);
        let mut new = data.start..data.end + u64::from(fin && end == self.fin);
        let touches =
            |new: &Range<u64>, old: &Range<u64>| old.start <= new.end && new.start <= old.end;
        let is_beyond_gap = new.start > self.next;
        if new.is_empty()
            || (is_beyond_gap
                && self.ranges.len() == MAX_RANGES
                && !self.ranges.iter().any(|old| touches(&new, old)))
        {
            return;
        }
        if !data.is_empty() {
            let offset = self.readable as usize + (data.start - self.next) as usize;
            let bytes = &payload[(data.start - seq) as usize..(data.end - seq) as usize];
            self.buffer.write_at(offset, bytes, &mut cx.pools.blocks);
        }
        self.ranges.retain(|old| {
            let is_merged = touches(&new, old);
            if is_merged {
                new = new.start.min(old.start)..new.end.max(old.end);
            }
            !is_merged
        });
        if is_beyond_gap {
            if self.ranges.capacity() == 0 {
                self.ranges = cx.pools.ranges.take();
            }
            self.ranges.push(new);
            self.out_of_order = self.out_of_order.saturating_add(1);
            cx.counters.rcv_ooopack.add(1);
        } else {
            self.advance(new.end.min(self.fin), cx);
            self.next = new.end;
            if self.ranges.is_empty() && self.ranges.capacity() > 0 {
                cx.pools.ranges.put(mem::take(&mut self.ranges));
            }
        }
    }

    #[inline(always)]
    fn advance(&mut self, end: u64, cx: &Context<'_>) {
        let len = end - self.next;
        self.readable += len as u32;
        self.next = end;
        cx.counters.bytes_received.add(len as usize);
    }

    /// Records the first part of `arrived` that we had already.
    pub fn note_duplicate(&mut self, arrived: Range<u64>) {
        let held = std::iter::once(0..self.next).chain(self.ranges.iter().cloned());
        let overlaps = held.map(|held| held.start.max(arrived.start)..held.end.min(arrived.end));
        if let Some(first) = overlaps.filter(|it| !it.is_empty()).min_by_key(|it| it.start) {
            self.duplicate = first;
        }
    }

    /// Whether there is a gap or a duplicate to report.
    #[inline(always)]
    pub fn has_sack_blocks(&self) -> bool {
        !self.ranges.is_empty() || !self.duplicate.is_empty()
    }

    /// A duplicate first, and then the most recent data (RFC 2018 and 2883, section 4 of each).
    pub fn sack_blocks(&self) -> impl Iterator<Item = Range<u64>> {
        let duplicate = Some(self.duplicate.clone()).filter(|it| !it.is_empty());
        duplicate.into_iter().chain(self.ranges.iter().rev().cloned())
    }

    /// The window field for the next segment.
    #[inline(always)]
    pub fn window(&self) -> u16 {
        let free = self.capacity.saturating_sub(self.readable);
        // RFC 9293 section 3.8.6.2.2: a window too small for a useful segment is not opened.
        let useful = if free < u32::from(self.mss).min(self.capacity / 2) { 0 } else { free };
        let promised = self.edge.saturating_sub(self.next) as u32;
        (useful.max(promised) >> self.shift).min(u16::MAX.into()) as u16
    }

    /// Records that a segment has carried our acknowledgement and `window`.
    #[inline(always)]
    pub fn acknowledged(&mut self, window: u16) {
        self.acked = self.next;
        self.in_order = 0;
        self.edge = self.edge.max(self.next + (u64::from(window) << self.shift));
        self.ack_at = NEVER;
    }

    /// Records that the SACK blocks have been sent.
    pub fn reported(&mut self) {
        self.duplicate = 0..0;
        self.out_of_order = 0;
    }

    /// Removes `len` readable bytes, of which the program has a copy.
    #[inline(always)]
    pub fn consume(&mut self, len: usize, window: u32, pools: &mut Pools) {
        self.buffer.consume(len, &mut pools.blocks);
        self.open_window(len, window);
    }

    /// Moves the readable bytes to the end of `other`, without a copy if that is possible.
    pub fn move_to(&mut self, other: &mut Buffer, window: u32, pools: &mut Pools) {
        let len = self.readable as usize;
        if other.len() == 0 && self.buffer.len() == len {
            mem::swap(&mut self.buffer, other);
            self.open_window(len, window);
        } else {
            other.append(self.readable(), &mut pools.blocks);
            self.consume(len, window, pools);
        }
    }

    #[inline(always)]
    fn open_window(&mut self, read: usize, most: u32) {
        self.readable -= read as u32;
        self.capacity = most.min(self.capacity + read as u32);
        // As in Linux, a segment is spent on an update only if that at least doubles the window.
        let known = self.edge.saturating_sub(self.next);
        if 2 * known <= self.capacity.into() && !self.is_finished() {
            let window = u64::from(self.window()) << self.shift;
            if window > 0 && window >= 2 * known {
                self.ack_at = 0;
            }
        }
    }

    /// Frees everything, for a connection that nobody will read.
    pub fn discard(&mut self, pools: &mut Pools) {
        self.buffer.consume(usize::MAX, &mut pools.blocks);
        self.readable = 0;
    }
}
