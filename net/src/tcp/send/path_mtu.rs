//! The largest segment that the path carries.
//!
//! A router may report it by ICMP (RFC 1191 and 8201). Such reports are often filtered, so repeated
//! timeouts also lower the size, and probes then search upwards again (RFC 4821).

use std::ops::Range;

use crate::tcp::settings::{Micros, SECOND};

/// The MTUs to fall back to, in turn. IPv6 promises the first.
const FALLBACKS: [u16; 3] = [1280, 576, 256];
/// A search ends when it has narrowed the size to this many bytes.
const PRECISION: u16 = 8;
/// A probe may also be lost by chance, so a size is given up only after this many.
const TRIES: u8 = 2;
/// A segment that is lost this often while later ones arrive is taken to be too long.
const OVERTAKEN: u8 = 4;
/// How long the result of a search or a report is trusted (RFC 1191 section 6.3).
const TRUSTED: Micros = 600 * SECOND;

pub struct PathMtu {
    mss: u16,
    /// What the peer and our own interface allow.
    ceiling: u16,
    /// The largest size that is not known to fail.
    search_high: u16,
    /// The bytes of headers and options in a packet.
    overhead: u16,
    /// The length of the probe in flight, or 0, and the sequence number after it.
    probe_len: u16,
    probe_end: u64,
    search_at: Micros,
    failures: u8,
    /// The low bits of the first unacknowledged number, and how often it has been overtaken.
    overtaken: (u32, u8),
    is_ipv4: bool,
}

impl PathMtu {
    pub fn new(mss: u16, overhead: u16, is_ipv4: bool) -> Self {
        Self {
            mss,
            ceiling: mss,
            search_high: mss,
            overhead,
            probe_len: 0,
            probe_end: 0,
            search_at: 0,
            failures: 0,
            overtaken: (0, 0),
            is_ipv4,
        }
    }

    #[inline(always)]
    pub fn mss(&self) -> u32 {
        self.mss.into()
    }

    /// The most data for a new segment. If that is over the MSS, the segment is a probe.
    #[inline(always)]
    pub fn limit(&self, now: Micros) -> u32 {
        if self.mss == self.ceiling || self.probe_len > 0 || now < self.search_at {
            return self.mss();
        }
        // The ceiling is tried first: most timeouts have nothing to do with size.
        let halfway = self.mss + (self.search_high - self.mss).div_ceil(2);
        if self.search_high == self.ceiling { self.ceiling } else { halfway }.into()
    }

    pub fn on_probe(&mut self, probe: Range<u64>) {
        self.probe_len = (probe.end - probe.start) as u16;
        self.probe_end = probe.end;
    }

    #[inline(always)]
    pub fn on_ack(&mut self, unacked: u64, now: Micros) {
        if self.probe_len > 0 && unacked >= self.probe_end {
            self.mss = self.probe_len;
            self.failures = 0;
            self.end_probe(now);
        }
    }

    /// A probe that has to be retransmitted has failed.
    pub fn on_retransmit(&mut self, range: &Range<u64>, now: Micros) {
        let probe_start = self.probe_end - u64::from(self.probe_len);
        if self.probe_len > 0 && range.start < self.probe_end && probe_start < range.end {
            self.failures = (self.failures + 1) % TRIES;
            if self.failures == 0 {
                self.search_high = self.probe_len - 1;
            }
            self.end_probe(now);
        }
    }

    fn end_probe(&mut self, now: Micros) {
        self.probe_len = 0;
        if self.search_high - self.mss < PRECISION {
            self.search_from(now + TRUSTED);
        }
    }

    /// Takes a router's report. Returns whether segments in flight may be too long.
    pub fn on_too_big(&mut self, mtu: u32, now: Micros) -> bool {
        let least = self.fallbacks().last().unwrap_or(self.mss);
        let mss = mtu.saturating_sub(self.overhead.into()).max(least.into());
        if mss >= self.mss.max(self.probe_len).into() {
            return false;
        }
        self.mss = mss as u16;
        self.search_from(now + TRUSTED);
        true
    }

    /// Notes that the first unacknowledged segment was lost again, though a later one arrived. While
    /// short segments keep arriving there is no timeout to reveal a black hole.
    pub fn on_overtaken(&mut self, first: &Range<u64>, now: Micros) {
        let (start, times) = self.overtaken;
        let times = if start == first.start as u32 { times + 1 } else { 1 };
        self.overtaken = (first.start as u32, times % OVERTAKEN);
        if times == OVERTAKEN {
            self.on_black_hole((first.end - first.start) as u32, now);
        }
    }

    /// A full segment's worth that arrives shows that losses are not for size. Under a limit on
    /// packets, shorter segments would only lose more.
    pub fn on_delivery(&mut self, bytes: u32) {
        if bytes >= self.mss() {
            self.overtaken.1 = 0;
        }
    }

    /// Falls back, as a segment of `len` bytes does not get through.
    pub fn on_black_hole(&mut self, len: u32, now: Micros) {
        if let Some(mss) = self.fallbacks().find(|&mss| u32::from(mss) < len.min(self.mss())) {
            self.mss = mss;
            self.search_from(now);
        }
    }

    fn search_from(&mut self, at: Micros) {
        self.search_at = at;
        self.search_high = self.ceiling;
        self.probe_len = 0;
        self.failures = 0;
    }

    fn fallbacks(&self) -> impl Iterator<Item = u16> + use<> {
        let (count, overhead) = (if self.is_ipv4 { FALLBACKS.len() } else { 1 }, self.overhead);
        FALLBACKS.into_iter().take(count).map(move |mtu| mtu - overhead)
    }
}
