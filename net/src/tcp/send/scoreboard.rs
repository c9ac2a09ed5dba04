//! The segments that await acknowledgement, and which of them are lost (RFC 8985 section 6).
//!
//! RACK's rule is about time and not sequence: a segment is lost if one sent after it has been
//! delivered, and it has itself had a round trip and the reordering window to arrive.

use std::collections::VecDeque;
use std::ops::Range;

use crate::tcp::settings::{Micros, NEVER};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    InFlight,
    Lost,
    Sacked,
}

#[derive(Clone, Copy)]
struct Sent {
    start: u64,
    len: u32,
    fate: Fate,
    is_retransmitted: bool,
    /// The time and the serial number of its latest transmission.
    at: Micros,
    serial: u64,
}

impl Sent {
    #[inline(always)]
    fn end(&self) -> u64 {
        self.start + u64::from(self.len)
    }
}

/// What one acknowledgement delivered.
pub struct Delivery {
    pub now: Micros,
    pub least_rtt: Micros,
    /// The latest time at which the segment that it answers can have been sent, or `NEVER`.
    pub echoed_by: Micros,
    pub bytes: u32,
    /// When the first segment that was sent only once was sent, or `NEVER`.
    pub sent_at: Micros,
    /// Whether any was sent more than once.
    pub has_retransmitted: bool,
    /// Whether any was sent only once, and had been overtaken.
    pub has_reordered: bool,
}

#[derive(Default)]
pub struct Scoreboard {
    /// In sequence order, which for first transmissions is the order in time too.
    segments: VecDeque<Sent>,
    /// The start and serial number of retransmissions, in time order. Some may be out of date.
    retransmissions: VecDeque<(u64, u64)>,
    /// The bytes in flight: RFC 6675's pipe.
    pub pipe: u32,
    lost_bytes: u32,
    pub sacked_segments: u32,
    /// Duplicate acknowledgements from a peer without SACK, each for a segment that has arrived.
    pub duplicate_acks: u32,
    /// No first transmission before this is still in flight, and no segment before that is lost.
    examined: u64,
    lost_from: u64,
    /// The last acknowledgement's SACK blocks. The next one's mostly repeat them.
    known_blocks: [Range<u64>; 4],
    serial: u64,
    /// RACK.segment, RACK.rtt and RACK.fack.
    newest_delivered: u64,
    newest_rtt: Micros,
    highest_delivered: u64,
}

impl Scoreboard {
    /// Readies it for another connection.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.segments.clear();
        self.retransmissions.clear();
        self.pipe = 0;
        self.lost_bytes = 0;
        self.sacked_segments = 0;
        self.duplicate_acks = 0;
        self.examined = 0;
        self.known_blocks = Default::default();
        self.highest_delivered = 0;
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.segments.len()
    }

    #[inline(always)]
    pub fn has_lost(&self) -> bool {
        self.lost_bytes > 0
    }

    /// Whether anything but in-order delivery has happened.
    #[inline(always)]
    pub fn is_disordered(&self) -> bool {
        self.sacked_segments + self.duplicate_acks > 0 || !self.retransmissions.is_empty()
    }

    pub fn first_len(&self) -> u32 {
        self.segments.front().map_or(0, |first| first.len)
    }

    #[inline(always)]
    pub fn on_send(&mut self, start: u64, len: u32, at: Micros) {
        self.serial += 1;
        let (fate, serial) = (Fate::InFlight, self.serial);
        self.segments.push_back(Sent { start, len, fate, is_retransmitted: false, at, serial });
        self.pipe += len;
    }

    /// Records a retransmission of a segment, or of its start if the MSS has shrunk.
    pub fn on_retransmit(&mut self, range: &Range<u64>, at: Micros) {
        let (index, len) = (self.index_of(range.start), (range.end - range.start) as u32);
        let whole = self.segments[index];
        if len < whole.len {
            self.segments[index].len = len;
            self.segments
                .insert(index + 1, Sent { start: range.end, len: whole.len - len, ..whole });
        }
        self.set_fate(index, Fate::InFlight);
        self.serial += 1;
        let sent = &mut self.segments[index];
        *sent = Sent { is_retransmitted: true, at, serial: self.serial, ..*sent };
        self.retransmissions.push_back((range.start, self.serial));
    }

    /// Removes what is before `ack`.
    #[inline(always)]
    pub fn acknowledge(&mut self, ack: u64, delivery: &mut Delivery) {
        while let Some(first) = self.segments.front_mut().filter(|first| first.start < ack) {
            let mut acked = *first;
            if ack < first.end() {
                acked.len = (ack - first.start) as u32;
                first.start = ack;
                first.len -= acked.len;
            } else {
                self.segments.pop_front();
                self.sacked_segments -= u32::from(acked.fate == Fate::Sacked);
            }
            match acked.fate {
                Fate::InFlight => self.pipe -= acked.len,
                Fate::Lost => self.lost_bytes -= acked.len,
                Fate::Sacked => continue,
            }
            self.deliver(&acked, delivery);
        }
    }

    /// Marks the segments that lie wholly in SACK blocks.
    pub fn sack(&mut self, blocks: [Range<u64>; 4], delivery: &mut Delivery) {
        delivery.echoed_by = NEVER; // Beyond a gap, the peer echoes the last timestamp before it.
        let mut in_order = blocks.clone();
        in_order.sort_unstable_by_key(|block| block.start); // Or their order would pass for the path's.
        for block in in_order {
            let mut index = self.index_of(block.start);
            while let Some(&sent) = self.segments.get(index).filter(|it| it.end() <= block.end) {
                let covers =
                    |known: &&Range<u64>| known.start <= sent.start && sent.end() <= known.end;
                if let Some(known) = self.known_blocks.iter().find(covers) {
                    index = self.index_of(known.end);
                    continue;
                }
                if sent.start >= block.start && sent.fate != Fate::Sacked {
                    self.set_fate(index, Fate::Sacked);
                    self.deliver(&sent, delivery);
                }
                index += 1;
            }
        }
        self.known_blocks = blocks;
    }

    /// Steps 1 to 3 of section 6.2.
    #[inline(always)]
    fn deliver(&mut self, sent: &Sent, delivery: &mut Delivery) {
        let rtt = delivery.now - sent.at;
        delivery.bytes += sent.len;
        if sent.is_retransmitted {
            delivery.has_retransmitted = true;
        } else {
            delivery.sent_at = delivery.sent_at.min(sent.at);
            delivery.has_reordered |= sent.end() < self.highest_delivered;
        }
        self.highest_delivered = self.highest_delivered.max(sent.end());
        // An answer that is quicker than any round trip, or that echoes an older timestamp, is to an
        // earlier transmission.
        let is_ambiguous =
            sent.is_retransmitted && (rtt < delivery.least_rtt || delivery.echoed_by < sent.at);
        if sent.serial > self.newest_delivered && !is_ambiguous {
            self.newest_delivered = sent.serial;
            self.newest_rtt = rtt;
        }
    }

    /// Step 5. Returns whether a segment of at most `mss` bytes was newly lost, and when to look
    /// again. The loss of a longer one tells of the path's MTU, and not of congestion.
    pub fn detect_losses(&mut self, window: Micros, mss: u32, now: Micros) -> (bool, Micros) {
        let (mut is_congested, mut again_at) = (false, NEVER);
        let mut expire = |board: &mut Self, index: usize| {
            let sent = board.segments[index];
            let deadline = sent.at + board.newest_rtt + window;
            if sent.serial >= board.newest_delivered {
                return false;
            } else if deadline > now {
                again_at = again_at.min(deadline);
                return false;
            }
            board.set_fate(index, Fate::Lost);
            is_congested |= sent.len <= mss + 1; // A FIN counts as a byte.
            true
        };
        for index in self.index_of(self.examined)..self.segments.len() {
            let sent = self.segments[index];
            if sent.fate == Fate::InFlight && !sent.is_retransmitted && !expire(self, index) {
                break;
            }
            self.examined = sent.end();
        }
        while let Some(&(start, serial)) = self.retransmissions.front() {
            let index = self.index_of(start);
            let is_current = |sent: &Sent| sent.serial == serial && sent.fate == Fate::InFlight;
            if self.segments.get(index).is_some_and(is_current) && !expire(self, index) {
                break;
            }
            self.retransmissions.pop_front();
        }
        (is_congested, again_at)
    }

    /// NewReno's rule, for a peer without SACK (RFC 6582). Returns whether the segment is newly lost.
    pub fn lose_first(&mut self) -> bool {
        self.retransmissions.clear();
        let is_new = |first: &Sent| first.fate == Fate::InFlight && !first.is_retransmitted;
        self.segments.front().is_some_and(is_new).then(|| self.set_fate(0, Fate::Lost)).is_some()
    }

    /// Gives up on what is in flight and longer than `len`.
    pub fn lose_longer_than(&mut self, len: u32) {
        self.change_fates(Fate::Lost, |sent| sent.fate == Fate::InFlight && sent.len > len);
    }

    /// Gives up on all that is in flight. If the first segment was SACKed and still not acknowledged,
    /// the peer has reneged, and no SACK counts any more (RFC 2018 section 8).
    pub fn lose_all(&mut self) {
        let has_reneged = self.segments.front().is_some_and(|first| first.fate == Fate::Sacked);
        self.change_fates(Fate::Lost, |sent| has_reneged || sent.fate == Fate::InFlight);
        self.known_blocks = Default::default();
        self.retransmissions.clear();
        self.duplicate_acks = 0;
    }

    /// Takes back the verdict on first transmissions that are not yet retransmitted.
    pub fn undo_losses(&mut self) {
        self.change_fates(Fate::InFlight, |sent| sent.fate == Fate::Lost && !sent.is_retransmitted);
        self.examined = 0;
    }

    /// The first segment that needs retransmitting.
    pub fn first_lost(&mut self) -> Option<Range<u64>> {
        let mut later = self.segments.range(self.index_of(self.lost_from)..);
        let lost = later.find(|sent| sent.fate == Fate::Lost)?;
        self.lost_from = lost.start;
        Some(lost.start..lost.end())
    }

    /// The segment for a probe to repeat: the last that is not SACKed, or without SACK the first.
    pub fn to_probe(&self, with_sack: bool) -> Option<Range<u64>> {
        let mut unsacked = self.segments.iter().filter(|sent| sent.fate != Fate::Sacked);
        if with_sack { unsacked.next_back() } else { unsacked.next() }.map(|it| it.start..it.end())
    }

    fn change_fates(&mut self, fate: Fate, is_chosen: impl Fn(&Sent) -> bool) {
        for index in 0..self.segments.len() {
            if is_chosen(&self.segments[index]) {
                self.set_fate(index, fate);
            }
        }
    }

    fn set_fate(&mut self, index: usize, fate: Fate) {
        let sent = &mut self.segments[index];
        match std::mem::replace(&mut sent.fate, fate) {
            Fate::InFlight => self.pipe -= sent.len,
            Fate::Lost => self.lost_bytes -= sent.len,
            Fate::Sacked => self.sacked_segments -= 1,
        }
        match fate {
            Fate::InFlight => self.pipe += sent.len,
            Fate::Lost => {
                let is_first = self.lost_bytes == 0 || sent.start < self.lost_from;
                self.lost_from = if is_first { sent.start } else { self.lost_from };
                self.lost_bytes += sent.len;
            }
            Fate::Sacked => self.sacked_segments += 1,
        }
    }

    /// The index of the first segment that ends after `seq`.
    fn index_of(&self, seq: u64) -> usize {
        self.segments.partition_point(|sent| sent.end() <= seq)
    }
}
