//! Path selection: a connection's UDP source ports, each of which ECMP hashes to a path.
//!
//! ACKs return by the peer's path of the same number, and a sender cannot tell which direction is
//! bad. So when it replaces a port it changes that path's tag, and the peer replaces its port too.

use super::congestion::RttSample;
use super::report::TAG;
use super::{MICROSECOND, NEVER, Nanos};

pub(super) const PATHS: usize = 8;

/// Each path has a range of this many ports to itself.
const RANGE: u16 = 2048;

/// The bytes sent on one path before moving to the next. A connection with less than this in flight
/// stays on one path, and so in order.
const STRIDE: u32 = 16 << 10;

/// A port is replaced after losses in this many round trips with no delivery in between, or after
/// this many slow round trips in a row.
const MAX_LOSSES: u8 = 3;
const MAX_SLOW_RTTS: u8 = 8;

/// The ports that may replace `port`, starting with the next.
pub fn alternatives(port: u16) -> impl Iterator<Item = u16> {
    (1..RANGE).map(move |step| port & !(RANGE - 1) | (port.wrapping_add(step) % RANGE))
}

#[derive(Clone, Copy, Default)]
struct Path {
    port: u16,
    /// The path's number, and above it a generation that changes with the port. `peer_tag` is the
    /// peer's.
    tag: u8,
    peer_tag: u8,
    /// The latest round trip.
    rtt: Nanos,
    losses: u8,
    slow: u8,
    /// Losses of packets sent before this time have already been counted.
    counted_until: Nanos,
    /// When the port was last replaced.
    left_at: Nanos,
    /// Whether the port ended an outage, and so may be the only one that works.
    is_proven: bool,
}

pub(super) struct Paths {
    paths: [Path; PATHS],
    pub current: u8,
    /// The bytes sent since moving to the current path.
    pub run: u32,
    /// [`STRIDE`], or the size of a batch.
    pub stride: u32,
    /// The path that is trying another port, and a count that picks the port.
    trial: Option<u8>,
    trials: u8,
    pub changes: u32,
}

impl Paths {
    /// `home` is 49,152 or above, and so are all the others.
    pub fn new(home: u16) -> Self {
        let path = |index| {
            let (port, tag) = (home ^ (index as u16 * RANGE), index as u8);
            Path { port, tag, peer_tag: tag, rtt: NEVER, ..Path::default() }
        };
        let paths = std::array::from_fn(path);
        Self { paths, current: 0, run: 0, stride: STRIDE, trial: None, trials: 0, changes: 0 }
    }

    /// The port and the tag of a path, which may be named by any tag of its own.
    #[inline]
    pub fn get(&self, path: u8) -> (u16, u8) {
        let Path { port, tag, .. } = self.paths[usize::from(path) % PATHS];
        (port, tag)
    }

    /// Changes our port for a path when the peer's tag for it has changed.
    #[inline]
    pub fn follow(&mut self, tag: u8) {
        let path = &mut self.paths[usize::from(tag) % PATHS];
        path.port ^= u16::from(std::mem::replace(&mut path.peer_tag, tag) ^ tag) << 5;
    }

    #[inline]
    pub fn on_sent(&mut self, bytes: u32, in_flight: u32) {
        self.run += bytes;
        if self.run >= self.stride {
            self.run = 0;
            if in_flight >= STRIDE {
                self.turn();
            }
        }
    }

    pub fn turn(&mut self) {
        self.current = (self.current + 1) % PATHS as u8;
        self.run = 0;
    }

    /// Every path may be dead one way or the other, so the current one tries another pair of ports.
    /// The trial before it is undone, and so an outage moves one port at most.
    pub fn try_another_port(&mut self) {
        if let Some(failed) = self.trial.replace(self.current) {
            self.toggle_trial(failed);
        }
        self.trials = self.trials % u8::MAX + 1;
        self.toggle_trial(self.current);
    }

    /// Keeps a port that is on trial, since the peer has answered.
    pub fn on_answer(&mut self) {
        if let Some(path) = self.trial.take() {
            self.paths[usize::from(path) % PATHS].is_proven = true;
            self.changes += 1;
        }
    }

    #[inline]
    pub fn on_arrived(&mut self, path: u8) {
        self.paths[usize::from(path) % PATHS].losses = 0;
    }

    /// Records a lost packet. Only one that others overtook counts, so an outage replaces no port.
    /// Returns whether the path is at fault and not a queue: it has delivered nothing since an
    /// earlier round's loss.
    pub fn on_lost(&mut self, path: u8, sent_at: Nanos, now: Nanos) -> bool {
        let lossy = &mut self.paths[usize::from(path) % PATHS];
        let is_path_fault =
            sent_at < lossy.left_at || lossy.losses > u8::from(sent_at < lossy.counted_until);
        if sent_at >= lossy.counted_until {
            lossy.losses += 1;
            lossy.counted_until = now;
        }
        if lossy.losses >= MAX_LOSSES {
            self.leave(path, now);
        }
        if path == self.current {
            self.turn();
        }
        is_path_fault
    }

    /// `base` is the base RTT. A queue that all paths share raises every path's RTT, and so counts
    /// against none.
    #[inline]
    pub fn on_round_trip(&mut self, tag: u8, rtt: RttSample, base: Nanos, now: Nanos) {
        let is_worse = |other: Nanos| rtt.network / 2 > other.saturating_add(100 * MICROSECOND);
        let is_slow = is_worse(base) && self.paths.iter().any(|other| is_worse(other.rtt));
        let path = &mut self.paths[usize::from(tag) % PATHS];
        if path.tag == tag {
            path.rtt = rtt.whole;
            path.slow = if is_slow { path.slow + 1 } else { 0 };
        }
        if path.slow >= MAX_SLOW_RTTS {
            self.leave(tag, now);
        }
        if is_worse(base) && tag % PATHS as u8 == self.current {
            self.turn(); // With a small window, nothing else would try the others.
        }
    }

    /// Moves to the port that the peer advises for its range. That only saves the peer a hand-off
    /// between queues, so a proven port stays.
    pub fn steer(&mut self, port: u16) {
        let same_range = |path: &&mut Path| path.port / RANGE == port / RANGE && !path.is_proven;
        self.paths.iter_mut().filter(same_range).for_each(|path| path.port = port);
    }

    /// The new tag moves the peer's port too.
    fn toggle_trial(&mut self, path: u8) {
        let path = &mut self.paths[usize::from(path) % PATHS];
        path.port ^= u16::from(self.trials);
        path.tag ^= (self.trials % 7 + 1) * PATHS as u8;
    }

    fn leave(&mut self, path: u8, now: Nanos) {
        let path = &mut self.paths[usize::from(path) % PATHS];
        let port = alternatives(path.port).next().unwrap_or(path.port);
        let tag = (path.tag + PATHS as u8) & TAG as u8;
        *path = Path {
            port,
            tag,
            losses: 0,
            slow: 0,
            counted_until: now,
            left_at: now,
            is_proven: false,
            ..*path
        };
        self.changes += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOME: u16 = 50_000;

    #[test]
    fn what_went_by_a_port_that_was_left_is_still_blamed_on_it() {
        let mut paths = Paths::new(HOME);
        let blamed = [10, 20, 30].map(|sent_at| paths.on_lost(0, sent_at, sent_at + 5));
        assert_eq!((blamed, paths.changes), ([false, true, true], 1));
        assert!(paths.on_lost(0, 31, 36) && !paths.on_lost(0, 40, 45));
    }

    #[test]
    fn an_outage_moves_one_port_and_advice_does_not_move_it_back() {
        let mut paths = Paths::new(HOME);
        let ports =
            |paths: &Paths| (0..PATHS as u8).map(|path| paths.get(path).0).collect::<Vec<_>>();
        let before = ports(&paths);
        for _ in 0..20 {
            paths.turn();
            paths.try_another_port();
        }
        paths.on_answer();
        before.iter().for_each(|&port| paths.steer(port));
        let moved = before.iter().zip(ports(&paths)).filter(|&(&old, new)| old != new).count();
        assert_eq!((moved, paths.changes), (1, 1));
    }
}
