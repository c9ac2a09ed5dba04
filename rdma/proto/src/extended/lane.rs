//! The sending end of a lane: what has become of each packet that is not yet acknowledged.

use std::collections::VecDeque;

use super::Nanos;
use super::report::Map;
use crate::wire::Psn;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Sent,
    Resent,
    /// It waits to be sent again, and is not counted as in the network.
    Lost,
    /// The peer has it, but not all that come before it.
    Arrived,
}

/// The latest copy of a packet.
#[derive(Clone, Copy)]
pub(super) struct Flight {
    /// No two of a connection are the same, so this also gives their order.
    pub sent_at: Nanos,
    pub bytes: u32,
    pub path: u8,
    pub state: State,
}

impl Flight {
    #[inline]
    pub fn is_flying(&self) -> bool {
        matches!(self.state, State::Sent | State::Resent)
    }
}

pub(super) struct Lane {
    /// The count of the oldest packet that is not acknowledged, and of the first never sent.
    pub first: u64,
    pub next: u64,
    flights: VecDeque<Flight>,
    /// The packets that are [`State::Lost`], in the order to send them.
    lost: VecDeque<u64>,
    /// Whether one packet may leave whatever the window.
    pub probing: bool,
}

impl Lane {
    pub fn new(first: Psn) -> Self {
        let (first, flights, lost) = (first.first_count(), VecDeque::new(), VecDeque::new());
        Self { first, next: first, flights, lost, probing: false }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.flights.len()
    }

    /// The packet to send again next.
    #[inline]
    pub fn next_lost(&self) -> Option<u64> {
        self.lost.front().copied()
    }

    /// Records the packet that is [lost](Lane::next_lost), or else the next.
    #[inline(always)]
    pub fn on_sent(&mut self, flight: Flight) {
        self.probing = false;
        if let Some(count) = self.lost.pop_front() {
            self.flights[(count - self.first) as usize] = Flight { state: State::Resent, ..flight };
        } else {
            self.flights.push_back(flight);
            self.next += 1;
        }
    }

    /// Takes the peer's word that it has all before `expected`, which is no later than `next`, and
    /// those of `map`. `arrived` is shown each for which that is news.
    #[inline(always)]
    pub fn on_report(&mut self, expected: u64, map: Map<'_>, mut arrived: impl FnMut(Flight)) {
        if expected > self.first {
            let done = self.flights.drain(..(expected - self.first) as usize);
            done.filter(|flight| flight.state != State::Arrived).for_each(&mut arrived);
            self.first = expected;
        }
        for place in map.arrived() {
            let index = (expected + place as u64).wrapping_sub(self.first) as usize;
            if let Some(flight) =
                self.flights.get_mut(index).filter(|it| it.state != State::Arrived)
            {
                arrived(*flight);
                flight.state = State::Arrived;
            }
        }
        if !self.lost.is_empty() {
            let Self { lost, flights, first, .. } = self;
            let flight = |count: u64| flights.get(count.wrapping_sub(*first) as usize);
            lost.retain(|&count| flight(count).is_some_and(|flight| flight.state == State::Lost));
        }
    }

    /// Shows `is_lost` each packet in the network that left before `time`.
    #[inline]
    pub fn judge(&mut self, time: Nanos, mut is_lost: impl FnMut(Flight) -> bool) {
        for (flight, count) in self.flights.iter_mut().zip(self.first..) {
            if flight.sent_at >= time && flight.state == State::Sent {
                break; // All that follow left later still.
            } else if flight.sent_at < time && flight.is_flying() && is_lost(*flight) {
                flight.state = State::Lost;
                self.lost.push_back(count);
            }
        }
    }

    /// Lets a packet go again at once, if any is missing. Returns the bytes that are thereby no
    /// longer counted as in the network.
    pub fn probe(&mut self) -> u32 {
        let mut freed = 0;
        if self.lost.is_empty()
            && let Some(index) = self.flights.iter().position(Flight::is_flying)
        {
            (self.flights[index].state, freed) = (State::Lost, self.flights[index].bytes);
            self.lost.push_back(self.first + index as u64);
        }
        self.probing = !self.lost.is_empty();
        freed
    }
}
