//! Packetization-layer path MTU discovery (RFC 8899), which needs no ICMP.
//!
//! A connection starts with the packets that its two links allow. When a long one keeps being lost,
//! rounds of padded probes try the usual MTUs, and the longest that is answered becomes the limit.
//! Longer packets are then [fragmented](super::Fragmenter), and later rounds try to raise the limit.

use std::net::IpAddr;

use super::{MILLISECOND, NEVER, Nanos, overhead};
use crate::transport::MultipathTerms;
use crate::wire::{BTH_LEN, Header, Kind, Opcode, Psn};

/// The first version that has probes and fragments.
const SINCE_VERSION: u8 = 2;

/// The MTUs of common links and tunnels. The last is taken for granted.
const PLATEAUS: [u16; 11] = [9000, 8500, 4096, 1500, 1460, 1420, 1400, 1360, 1280, 1024, 576];

/// The copies of a round's longest probe, so that ordinary loss is not taken for a limit.
const COPIES: usize = 3;

/// The retransmissions of one packet that start a search, and the rounds that end one.
const RETRIES: u8 = 3;
const ROUNDS: u8 = 3;

/// The answers of a search that has paused for this long say nothing of the path now.
const STALE: Nanos = 2000 * MILLISECOND;

/// The first wait before trying to raise the limit, and how often that doubles.
const FIRST_RAISE: Nanos = 100 * MILLISECOND;
const DOUBLINGS: u8 = 9;

/// Sizes are those of IP packets.
pub(super) struct Pmtud {
    is_agreed: bool,
    /// The IP and UDP headers, and the ICRC.
    outer: u16,
    /// The connection's longest packet, and the longest that is sent whole.
    full: u16,
    limit: u16,
    search: Search,
    /// The probes of this round that have yet to be sent, and the size that they must exceed.
    unsent: u8,
    above: u16,
    raise_at: Nanos,
    raises: u8,
    /// The PSN of the peer's longest probe that is unanswered.
    answer: Option<Psn>,
}

#[derive(Default)]
struct Search {
    /// Tells its answers from those of earlier searches.
    id: u8,
    /// The size that the scoreboard has for the packet that is stuck, or 0 if there is no search.
    stuck: u32,
    rounds: u8,
    next_round: Nanos,
    longest_answered: u16,
}

impl Pmtud {
    pub fn new(terms: MultipathTerms, peer: IpAddr) -> Self {
        let full = terms.payload + overhead(peer) as u16;
        Self {
            is_agreed: terms.version >= SINCE_VERSION,
            outer: if peer.is_ipv4() { 20 } else { 40 } + 8 + 4,
            full,
            limit: full,
            search: Search::default(),
            unsent: 0,
            above: 0,
            raise_at: NEVER,
            raises: 0,
            answer: None,
        }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.limit < self.full || self.unsent > 0 || self.answer.is_some()
    }

    pub fn longest_packet(&self) -> usize {
        (self.limit - self.outer).into()
    }

    /// A packet of `bytes` is sent again.
    #[cold]
    pub fn on_retransmit(&mut self, now: Nanos, bytes: u32, retries: u8, rtt: Nanos) {
        let is_suspect = retries >= RETRIES && bytes > PLATEAUS[PLATEAUS.len() - 1].into();
        if !self.is_agreed || !is_suspect || now < self.search.next_round {
            return;
        } else if now - self.search.next_round > STALE {
            self.end_search();
        }
        if self.search.rounds >= ROUNDS && self.search.longest_answered > 0 {
            self.limit = self.search.longest_answered;
            self.raises = 0;
            self.raise_at = now + FIRST_RAISE;
            self.end_search();
        } else {
            self.search.stuck = self.search.stuck.max(bytes);
            self.search.rounds = self.search.rounds.saturating_add(1);
            self.start_round(0);
        }
        self.search.next_round = now + (2 * rtt).clamp(MILLISECOND / 4, STALE / 4);
    }

    /// A packet of `bytes` has arrived. If that is as long as the stuck one, size is not the trouble.
    #[inline]
    pub fn on_delivered(&mut self, bytes: u32) {
        if self.search.stuck != 0 && bytes >= self.search.stuck {
            self.end_search();
        }
    }

    /// Handles a probe, which has AckReq and `len` bytes of padding, or the answer to one. Returns
    /// whether that advances a search.
    pub fn on_probe(&mut self, header: &Header, len: usize) -> bool {
        let [_, id, high, low] = header.psn.get().to_be_bytes();
        let size = u16::from_be_bytes([high, low]);
        if header.ack_request {
            let is_longest = self.answer.is_none_or(|it| it.get() < header.psn.get());
            if is_longest && usize::from(size) == usize::from(self.outer) + BTH_LEN + len {
                self.answer = Some(header.psn);
            }
        } else if id != self.search.id || !self.sizes().any(|probed| probed == size) {
        } else if size >= self.limit {
            self.limit = size;
            self.search = Search { id, next_round: self.search.next_round, ..Search::default() };
        } else if self.search.rounds > 0 {
            self.search.longest_answered = self.search.longest_answered.max(size);
            return true;
        }
        false
    }

    /// The next probe or answer, and the length of its padding.
    pub fn poll_transmit(&mut self, now: Nanos, qp: u32) -> Option<(Header, usize)> {
        let header = |psn| Header::new(Opcode::multipath(Kind::MtuProbe), qp, psn);
        if let Some(psn) = self.answer.take() {
            return Some((header(psn), 0));
        } else if self.limit < self.full && self.unsent == 0 && now >= self.raise_at {
            self.raises = (self.raises + 1).min(DOUBLINGS);
            self.raise_at = now + (FIRST_RAISE << self.raises);
            self.start_round(self.limit);
        }
        self.unsent = self.unsent.checked_sub(1)?;
        let size = self.sizes().rev().filter(|&size| size > self.above).nth(self.unsent.into())?;
        let psn = Psn::new(u64::from(self.search.id) << 16 | u64::from(size));
        Some((
            Header { ack_request: true, ..header(psn) },
            usize::from(size - self.outer) - BTH_LEN,
        ))
    }

    /// The probes of a round, longest first.
    fn sizes(&self) -> impl DoubleEndedIterator<Item = u16> {
        [self.full; COPIES].into_iter().chain(PLATEAUS.into_iter().filter(|&it| it < self.full))
    }

    fn start_round(&mut self, above: u16) {
        self.above = above;
        self.unsent = self.sizes().filter(|&size| size > above).count() as u8;
    }

    fn end_search(&mut self) {
        let Search { id, next_round, .. } = self.search;
        self.search = Search { id: id.wrapping_add(1), next_round, ..Search::default() };
    }
}
