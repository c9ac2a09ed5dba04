//! The SACK scoreboard of one sequence space: the state of each unacknowledged packet.

use std::collections::VecDeque;

use super::Nanos;
use super::report::SackBitmap;
use crate::wire::Psn;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Sent,
    Resent,
    /// Waiting for retransmission, and not counted as in flight.
    Lost,
    /// Selectively acknowledged.
    Arrived,
}

/// The latest transmission of a packet.
#[derive(Clone, Copy)]
pub(super) struct SentPacket {
    /// Unique within a connection, so it also gives the order of sending.
    pub sent_at: Nanos,
    pub bytes: u32,
    pub path: u8,
    pub state: State,
    /// How often it has been retransmitted.
    pub retries: u8,
}

impl SentPacket {
    #[inline]
    pub fn is_in_flight(&self) -> bool {
        matches!(self.state, State::Sent | State::Resent)
    }
}

pub(super) struct Scoreboard {
    /// The oldest unacknowledged 64-bit PSN, and the first never sent.
    pub first: u64,
    pub next: u64,
    packets: VecDeque<SentPacket>,
    /// The packets that are [`State::Lost`], in the order to send them.
    lost: VecDeque<u64>,
    /// Whether one packet may leave whatever the window.
    pub probing: bool,
}

impl Scoreboard {
    pub fn new(first: Psn) -> Self {
        let (first, packets, lost) = (first.first_count(), VecDeque::new(), VecDeque::new());
        Self { first, next: first, packets, lost, probing: false }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.packets.len()
    }

    /// The next packet to retransmit.
    #[inline]
    pub fn next_lost(&self) -> Option<u64> {
        self.lost.front().copied()
    }

    /// Records the packet that is [lost](Scoreboard::next_lost), or else the next. Returns its retries.
    #[inline(always)]
    pub fn on_sent(&mut self, packet: SentPacket) -> u8 {
        self.probing = false;
        if let Some(count) = self.lost.pop_front() {
            let slot = &mut self.packets[(count - self.first) as usize];
            *slot = SentPacket {
                state: State::Resent,
                retries: slot.retries.saturating_add(1),
                ..packet
            };
            slot.retries
        } else {
            self.packets.push_back(packet);
            self.next += 1;
            0
        }
    }

    /// Applies a cumulative ACK, which is no later than `next`, and a SACK bitmap. `arrived` is
    /// called for each newly acknowledged packet.
    #[inline(always)]
    pub fn on_report(
        &mut self,
        expected: u64,
        map: SackBitmap<'_>,
        mut arrived: impl FnMut(SentPacket),
    ) {
        if expected > self.first {
            let done = self.packets.drain(..(expected - self.first) as usize);
            done.filter(|packet| packet.state != State::Arrived).for_each(&mut arrived);
            self.first = expected;
        }
        for place in map.arrived() {
            let index = (expected + place as u64).wrapping_sub(self.first) as usize;
            if let Some(packet) =
                self.packets.get_mut(index).filter(|it| it.state != State::Arrived)
            {
                arrived(*packet);
                packet.state = State::Arrived;
            }
        }
        if !self.lost.is_empty() {
            let Self { lost, packets, first, .. } = self;
            let packet = |count: u64| packets.get(count.wrapping_sub(*first) as usize);
            lost.retain(|&count| packet(count).is_some_and(|packet| packet.state == State::Lost));
        }
    }

    /// Asks `is_lost` about each packet in flight that was sent before `time`.
    #[inline]
    pub fn detect_loss(&mut self, time: Nanos, mut is_lost: impl FnMut(SentPacket) -> bool) {
        for (packet, count) in self.packets.iter_mut().zip(self.first..) {
            if packet.sent_at >= time && packet.state == State::Sent {
                break; // All that follow left later still.
            } else if packet.sent_at < time && packet.is_in_flight() && is_lost(*packet) {
                packet.state = State::Lost;
                self.lost.push_back(count);
            }
        }
    }

    /// Queues the oldest packet in flight as a tail loss probe. Returns the bytes that no longer
    /// count as in flight.
    pub fn probe(&mut self) -> u32 {
        let mut freed = 0;
        if self.lost.is_empty()
            && let Some(index) = self.packets.iter().position(SentPacket::is_in_flight)
        {
            self.packets[index].state = State::Lost;
            freed = self.packets[index].bytes;
            self.lost.push_back(self.first + index as u64);
        }
        self.probing = !self.lost.is_empty();
        freed
    }
}
