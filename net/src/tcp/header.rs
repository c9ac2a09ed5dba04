//! Writing a segment.

use std::net::IpAddr;
use std::ops::Range;

use super::segment::{
    ALIGNED_TIMESTAMPS, Flags, FourTuple, HEADER, MSS, NOP, Offer, SACK, SACK_PERMITTED, Segment,
    TIMESTAMPS_LEN, Timestamps, WINDOW_SCALE,
};
use crate::Mac;
use crate::wire::{self, DONT_FRAGMENT, ETHERNET_END, HOP_LIMIT, IPV4_END, IPV6_END, TCP, put};

/// The ECN field's value for a transport that understands marks (RFC 3168 section 5).
const ECT: u8 = 2;
const MAX_OPTIONS: usize = 40;

/// Where a stack's frames go.
pub trait Link {
    /// A frame of `len` bytes to overwrite, or `None` if there is no room now. The link fills in the
    /// checksums.
    fn frame(&mut self, len: usize) -> Option<&mut [u8]>;

    /// The MAC address that leads to `peer`. If it is not known, the link asks for it.
    fn next_hop(&mut self, peer: IpAddr) -> Option<Mac>;
}

/// The link has no room. What was not written is written later.
#[derive(Debug)]
pub struct LinkFull;

/// The addresses on a connection's frames.
#[derive(Clone, Copy)]
pub struct Path {
    pub next_hop: Mac,
    pub own: Mac,
    pub tuple: FourTuple,
}

pub struct Header<'a> {
    pub seq: u32,
    pub ack: u32,
    pub flags: Flags,
    pub window: u16,
    /// Whether routers may mark it instead of dropping it.
    pub is_ecn_capable: bool,
    pub timestamps: Option<Timestamps>,
    /// The options that follow the timestamps.
    pub options: &'a [u8],
}

impl Header<'_> {
    pub fn bare(seq: u32, ack: u32, flags: Flags) -> Self {
        Self { seq, ack, flags, window: 0, is_ecn_capable: false, timestamps: None, options: &[] }
    }
}

impl Path {
    /// The way back to the sender of a segment. It needs no ARP, so no peer can make us ask.
    pub fn back(segment: &Segment<'_>, own: Mac) -> Self {
        Self { next_hop: segment.last_hop(), own, tuple: segment.tuple }
    }

    #[inline(always)]
    pub fn send(
        &self,
        link: &mut impl Link,
        header: &Header<'_>,
        payload: &[u8],
    ) -> Result<(), LinkFull> {
        let timestamps_len = if header.timestamps.is_some() { TIMESTAMPS_LEN } else { 0 };
        let header_len = HEADER + timestamps_len + header.options.len();
        let len = header_len + payload.len();
        let ecn = if header.is_ecn_capable { ECT } else { 0 };
        let segment = self.ip_packet(link, len, ecn).ok_or(LinkFull)?;
        let (fixed, mut rest) = segment.split_first_chunk_mut::<HEADER>().ok_or(LinkFull)?;
        put(fixed, 0, self.tuple.local_port.to_be_bytes());
        put(fixed, 2, self.tuple.remote_port.to_be_bytes());
        put(fixed, 4, header.seq.to_be_bytes());
        put(fixed, 8, header.ack.to_be_bytes());
        put(fixed, 12, [((header_len / 4) << 4) as u8, header.flags.bits()]);
        put(fixed, 14, header.window.to_be_bytes());
        put(fixed, 16, [0; 4]); // The checksum and the urgent pointer.
        if let Some(Timestamps { value, echo }) = header.timestamps {
            let option;
            (option, rest) = rest.split_first_chunk_mut::<TIMESTAMPS_LEN>().ok_or(LinkFull)?;
            put(option, 0, ALIGNED_TIMESTAMPS);
            put(option, 4, value.to_be_bytes());
            put(option, 8, echo.to_be_bytes());
        }
        if !header.options.is_empty() {
            let options;
            (options, rest) = rest.split_at_mut(header.options.len());
            options.copy_from_slice(header.options);
        }
        rest.copy_from_slice(payload);
        Ok(())
    }

    /// Starts a frame, and returns the `len` bytes after its IP header.
    #[inline(always)]
    fn ip_packet<'a>(&self, link: &'a mut impl Link, len: usize, ecn: u8) -> Option<&'a mut [u8]> {
        let (source, destination) = (self.tuple.local_ip, self.tuple.remote_ip);
        if self.tuple.is_ipv4() {
            let (ip, rest) = link.frame(IPV4_END + len)?.split_first_chunk_mut::<IPV4_END>()?;
            self.put_ethernet(ip, wire::IPV4);
            put(ip, ETHERNET_END, [wire::PLAIN_IPV4, ecn]);
            put(ip, wire::IPV4_LENGTH, ((IPV4_END - ETHERNET_END + len) as u16).to_be_bytes());
            // A packet that may not be fragmented needs no identification (RFC 6864).
            put(ip, wire::IPV4_LENGTH + 2, [0, 0, DONT_FRAGMENT, 0, HOP_LIMIT, TCP, 0, 0]);
            put(ip, wire::IPV4_SOURCE, source.ipv4_octets());
            put(ip, wire::IPV4_DESTINATION, destination.ipv4_octets());
            Some(rest)
        } else {
            let (ip, rest) = link.frame(IPV6_END + len)?.split_first_chunk_mut::<IPV6_END>()?;
            self.put_ethernet(ip, wire::IPV6);
            put(ip, ETHERNET_END, [0x60, ecn << 4, 0, 0]);
            put(ip, wire::IPV6_LENGTH, (len as u16).to_be_bytes());
            put(ip, wire::IPV6_LENGTH + 2, [TCP, HOP_LIMIT]);
            put(ip, wire::IPV6_SOURCE, source.ipv6_octets());
            put(ip, wire::IPV6_DESTINATION, destination.ipv6_octets());
            Some(rest)
        }
    }

    #[inline(always)]
    fn put_ethernet(&self, frame: &mut [u8], ethertype: [u8; 2]) {
        put(frame, 0, self.next_hop);
        put(frame, 6, self.own);
        put(frame, wire::ETHERTYPE, ethertype);
    }
}

/// Options, each padded to a whole word.
pub struct Options {
    bytes: [u8; MAX_OPTIONS],
    len: usize,
}

impl Options {
    const NONE: Self = Self { bytes: [0; MAX_OPTIONS], len: 0 };

    /// Those of a SYN or a SYN-ACK.
    pub fn offering(offer: &Offer) -> Self {
        let mut options = Self::NONE;
        if let Some([high, low]) = offer.mss.map(u16::to_be_bytes) {
            options.push([MSS, 4, high, low]);
        }
        if offer.sack {
            options.push([NOP, NOP, SACK_PERMITTED, 2]);
        }
        if let Some(shift) = offer.window_shift {
            options.push([NOP, WINDOW_SCALE, 3, shift]);
        }
        options
    }

    /// As many of `blocks` as fit: three beside timestamps, and otherwise four (RFC 2018 section 3).
    pub fn sack(blocks: impl Iterator<Item = Range<u64>>, with_timestamps: bool) -> Self {
        let mut options = Self::NONE;
        for block in blocks.take(if with_timestamps { 3 } else { 4 }) {
            if options.len == 0 {
                options.push([NOP, NOP, SACK, 2]);
            }
            options.push((block.start as u32).to_be_bytes());
            options.push((block.end as u32).to_be_bytes());
            options.bytes[3] += 8;
        }
        options
    }

    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    fn push(&mut self, word: [u8; 4]) {
        put(&mut self.bytes, self.len, word);
        self.len += word.len();
    }
}

/// Answers a segment that belongs to no connection (RFC 9293 section 3.10.7.1).
pub fn reset(link: &mut impl Link, segment: &Segment<'_>, own: Mac) -> Result<(), LinkFull> {
    let header = if segment.has(Flags::ACK) {
        Header::bare(segment.ack, 0, Flags::RST)
    } else {
        let end = segment.seq.wrapping_add(segment.sequence_len() as u32);
        Header::bare(0, end, Flags::RST | Flags::ACK)
    };
    Path::back(segment, own).send(link, &header, &[])
}
