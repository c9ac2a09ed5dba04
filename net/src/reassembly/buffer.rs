//! The bytes of one datagram, and which of them have come.

use std::ops::Range;

use enara_base::frame::checksum::{fold, sum};

use super::fragment::Fragment;
use crate::wire::{self, IPV4_END, IPV6_END, UDP, UDP_HEADER, number};

/// The longest IP payload.
const MAX_LEN: usize = u16::MAX as usize;
/// Offsets count in blocks of this many bytes.
const BLOCK: usize = 8;
const BLOCKS: usize = MAX_LEN.div_ceil(BLOCK);

/// A fragment overlaps another, or contradicts the datagram's length.
pub struct Conflict;

pub struct Buffer {
    /// The Ethernet and IP headers, and then the datagram up to the furthest fragment.
    frame: Vec<u8>,
    /// Where the UDP header starts in `frame`.
    start: usize,
    /// A bit for each block that has come.
    blocks: [u64; BLOCKS / 64],
    received: usize,
    has_last: bool,
}

impl Buffer {
    /// It has room for any datagram, so nothing later allocates.
    pub fn new() -> Self {
        let frame = Vec::with_capacity(IPV6_END + MAX_LEN);
        Self { frame, start: 0, blocks: [0; _], received: 0, has_last: false }
    }

    /// Empties the buffer, for a datagram with these Ethernet and IP headers.
    pub fn reset(&mut self, headers: &[u8]) {
        self.frame.clear();
        self.frame.extend_from_slice(headers);
        self.start = headers.len();
        self.blocks.fill(0);
        self.received = 0;
        self.has_last = false;
    }

    /// Overlaps are refused (RFC 5722). A copy of what has come already is only ignored, as a network
    /// may duplicate a packet.
    pub fn add(
        &mut self,
        &Fragment { offset, data, is_last, .. }: &Fragment<'_>,
    ) -> Result<(), Conflict> {
        let (end, furthest) = (offset + data.len(), self.udp().len());
        let limit = if self.start == IPV4_END { MAX_LEN - 20 } else { MAX_LEN };
        let fits = if is_last { end >= furthest } else { data.len() % BLOCK == 0 };
        if data.is_empty() || end > limit || !fits || self.has_last && end > furthest {
            return Err(Conflict);
        }
        let blocks = offset / BLOCK..end.div_ceil(BLOCK);
        let known = words(blocks.clone()).map(|(at, mask)| (self.blocks[at] & mask).count_ones());
        match known.sum::<u32>() as usize {
            0 => {}
            all if all == blocks.len() && self.udp().get(offset..end) == Some(data) => {
                return Ok(());
            }
            _ => return Err(Conflict),
        }
        words(blocks).for_each(|(at, mask)| self.blocks[at] |= mask);
        self.frame.resize(self.start + end.max(furthest), 0);
        self.frame[self.start + offset..self.start + end].copy_from_slice(data);
        self.received += data.len();
        self.has_last |= is_last;
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.has_last && self.received == self.udp().len()
    }

    /// The destination port of a complete datagram, if its length and checksum are right.
    pub fn checked_port(&self) -> Option<u16> {
        let (udp, is_ipv4) = (self.udp(), self.start == IPV4_END);
        let addresses = if is_ipv4 { wire::IPV4_SOURCE } else { wire::IPV6_SOURCE }..self.start;
        let pseudo_header =
            sum(&self.frame[addresses]) + ((udp.len() as u64 + u64::from(UDP)) << 8);
        let is_intact = match number(udp, 6)? {
            0 => is_ipv4, // The sender computed none, which only IPv4 allows.
            _ => fold(pseudo_header + sum(udp)) == u16::MAX,
        };
        (is_intact && number(udp, 4)? == udp.len()).then_some(number(udp, 2)? as u16)
    }

    /// All the headers of a checked datagram, and its payload.
    #[inline(always)]
    pub fn parts(&self) -> (&[u8], &[u8]) {
        self.frame.split_at_checked(self.start + UDP_HEADER).unwrap_or_default()
    }

    fn udp(&self) -> &[u8] {
        &self.frame[self.start..]
    }
}

/// Each word of a bitmap that has some of `bits`, and their mask in it. `bits` is not empty.
fn words(bits: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (bits.start / 64..bits.end.div_ceil(64)).map(move |at| {
        let (first, end) = (bits.start.max(at * 64), bits.end.min(at * 64 + 64));
        (at, u64::MAX >> (64 - (end - first)) << (first % 64))
    })
}
