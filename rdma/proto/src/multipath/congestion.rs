//! Delay-based congestion control and pacing.
//!
//! As in Swift, delay above a target shrinks cwnd in proportion, once a round trip. The delay is
//! the least of the round, so only a queue that every path meets counts. Growth goes with the
//! square root of cwnd, so flows that share a queue settle on equal windows, and the queue deepens
//! only slowly with their number.
//!
//! A flow that ignores delay, such as CUBIC, would take such a link for itself. So a deep queue that
//! stays while cwnd is small is taken for other flows'. The target then allows us nearly as much of
//! the queue as they have, and a loss cuts cwnd as it cuts theirs.

use super::{MICROSECOND, MILLISECOND, NEVER, Nanos};

const INITIAL: f32 = 65_536.0;
/// Delay alone takes the window no lower than this, and loss no lower than `SMALLEST`. A window of
/// less than a packet works through pacing.
const SMALL: f32 = 8192.0;
const SMALLEST: f32 = 512.0;

/// The queueing delay allowed beyond a quarter of the base RTT.
const ALLOWANCE: Nanos = 30 * MICROSECOND;
/// The same for hosts that work in batches, of which a few must be on their way to keep both busy.
const BATCH_ALLOWANCE: Nanos = 200 * MICROSECOND;

/// A queue longer than this is deep. Flows like ours do not build one.
const DEEP: Nanos = 500 * MICROSECOND;

/// The rounds between two measurements of the other flows' queue, each of which costs a round.
const COMPETING_ROUNDS: u8 = 16;

/// Above this share, loss is taken for a queue too shallow to show as delay.
const HEAVY_LOSS: f32 = 0.1;
/// The packets that the loss rate is averaged over.
const LOSS_MEMORY: f32 = 64.0;

/// If the delay is above the target for this long, the route has become longer.
const REBASE_AFTER: Nanos = 2000 * MILLISECOND;

/// The slowest pace, in time for each byte. An RTT sample that spans a NIC's reset would otherwise
/// put seconds between packets, and so between the samples that could correct it.
const SLOWEST_PACE: Nanos = 10 * MICROSECOND;

/// One RTT sample.
#[derive(Clone, Copy)]
pub(super) struct RttSample {
    pub whole: Nanos,
    /// The sample less the time that the packets may have waited for a poll.
    pub network: Nanos,
}

struct Round {
    began_at: Nanos,
    least: RttSample,
    arrived: u32,
    lost: u32,
    marked: bool,
    /// Whether cwnd or pacing held a packet back.
    limited: bool,
}

impl Round {
    fn new(now: Nanos) -> Self {
        let least = RttSample { whole: NEVER, network: NEVER };
        Self { began_at: now, least, arrived: 0, lost: 0, marked: false, limited: false }
    }
}

pub(super) struct Congestion {
    pub window: u32,
    largest: f32,
    pub is_batching: bool,
    starting: bool,
    loss: f32,
    round: Round,
    /// The base RTT, and the least RTT of the last round.
    pub base: Nanos,
    previous: Nanos,
    /// The current network RTT, and since when it has been above the target.
    delay: Nanos,
    high_since: Nanos,
    /// The queueing delay of other flows, if it is deep, and the rounds since it was measured.
    foreign: Nanos,
    competed: u8,
    /// While that is measured with a small cwnd, the one to go back to.
    suspended: Option<u32>,
    /// When the next packet may leave, and the time that each byte adds to that, in 65,536ths.
    pub paced_until: Nanos,
    pace: Nanos,
}

impl Congestion {
    pub fn new(largest: usize) -> Self {
        Self {
            window: INITIAL as u32,
            largest: INITIAL.max(largest as f32),
            is_batching: false,
            starting: true,
            loss: 0.0,
            round: Round::new(0),
            base: NEVER,
            previous: 0,
            delay: 0,
            high_since: NEVER,
            foreign: 0,
            competed: 0,
            suspended: None,
            paced_until: 0,
            pace: 0,
        }
    }

    #[inline]
    pub fn allows(&mut self, now: Nanos, in_flight: u32) -> bool {
        let allowed = in_flight < self.window && self.paced_until <= now;
        if !allowed {
            self.round.limited = true;
        }
        allowed
    }

    /// Limits the burst after an idle time to a quarter of an RTT's worth.
    #[inline]
    pub fn on_turn(&mut self, now: Nanos) {
        self.paced_until = self.paced_until.max(now.saturating_sub(self.delay / 4));
    }

    #[inline]
    pub fn on_sent(&mut self, bytes: u32) {
        self.paced_until += (Nanos::from(bytes) * self.pace) >> 16;
    }

    #[inline]
    pub fn on_arrived(&mut self, packets: u32) {
        self.round.arrived = self.round.arrived.saturating_add(packets);
    }

    /// Light loss says little about queues, so it costs only half of what was lost.
    pub fn on_lost(&mut self, bytes: u32) {
        self.round.lost = self.round.lost.saturating_add(1);
        self.window -= (bytes / 2).min(self.window / 8).min(self.window - SMALLEST as u32);
    }

    pub fn on_marked(&mut self) {
        self.round.marked = true;
    }

    #[inline]
    pub fn on_round_trip(&mut self, now: Nanos, rtt: RttSample) {
        let least = &mut self.round.least;
        *least = RttSample {
            whole: least.whole.min(rtt.whole),
            network: least.network.min(rtt.network),
        };
        if now.saturating_sub(rtt.whole) >= self.round.began_at {
            self.end_round(now);
        }
    }

    fn end_round(&mut self, now: Nanos) {
        let Round { least, arrived, lost, marked, limited, .. } =
            std::mem::replace(&mut self.round, Round::new(now));
        self.track_delay(least);
        self.track_other_flows(limited);
        let target = self.find_target(now);
        let packets = arrived as f32 + lost as f32;
        self.loss += (lost as f32 - packets * self.loss) / packets.max(LOSS_MEMORY);

        let (window, excess) = (self.window as f32, self.delay.saturating_sub(target));
        let overflowing = lost > 0 && (self.loss > HEAVY_LOSS || self.delay - self.base > DEEP);
        self.starting &= excess == 0 && !overflowing && !marked;
        let is_clear = lost == 0 && self.delay - self.base <= (target - self.base) / 2;
        let growth = if overflowing {
            -0.3 * window
        } else if marked {
            -window / 8.0
        } else if !limited {
            0.0
        } else if self.starting {
            window
        } else if is_clear {
            (window / 8.0).max(16.0 * window.sqrt())
        } else {
            16.0 * window.sqrt()
        };
        let cut = window / 2.0 * excess as f32 / self.delay.max(1) as f32;
        let floor = if self.loss > HEAVY_LOSS / 10.0 { SMALLEST } else { SMALL.min(window) };
        self.window = (window + growth - cut).clamp(floor, self.largest) as u32;
        if self.competed == COMPETING_ROUNDS {
            self.suspended = Some(self.window);
            self.window = self.window.min(SMALL as u32);
        }
        let gain = if self.starting { 2.0 } else { 1.25 };
        // Hosts that were not polling showed nothing of the network, and have their own bursts.
        let spread = if window < SMALL { self.delay } else { least.network };
        let pace = spread as f32 * 65_536.0 / (gain * self.window as f32);
        self.pace = (pace as Nanos).min(SLOWEST_PACE << 16);
    }

    fn track_delay(&mut self, least: RttSample) {
        // A thread that is preempted just after reading the clock makes one round look too short.
        self.base = self.base.min(least.whole.max(self.previous));
        self.previous = least.whole;
        self.delay = least.network.max(self.base);
    }

    /// While cwnd is small, whatever queue there is belongs to others.
    fn track_other_flows(&mut self, limited: bool) {
        let queue = Some(self.delay - self.base).filter(|&queue| queue > DEEP).unwrap_or(0);
        if self.window <= 2 * SMALL as u32 && (limited || self.suspended.is_some()) {
            self.starting |= self.foreign == 0 && queue > 0;
            self.foreign = queue;
            self.competed = 0;
        } else {
            self.foreign = self.foreign.min(queue);
            self.competed = if self.foreign > 0 { self.competed + 1 } else { 0 };
        }
        self.window = self.suspended.take().unwrap_or(self.window);
    }

    fn find_target(&mut self, now: Nanos) -> Nanos {
        // A long base RTT may be a queue that was there before us. Our share of a known one is less
        // than the others', so that flows like ours give it back once they are alone.
        let (foreign, least) =
            (self.foreign, if self.is_batching { BATCH_ALLOWANCE } else { ALLOWANCE });
        let allowance = |base: Nanos| base / 4 + base.saturating_sub(DEEP) / 2 + least;
        let target = |base: Nanos| base + foreign + allowance(base).max(foreign - foreign / 8);
        self.high_since =
            if self.delay > target(self.base) { self.high_since.min(now) } else { NEVER };
        if now.saturating_sub(self.high_since) > REBASE_AFTER {
            self.base = self.base.midpoint(self.delay);
            self.high_since = now;
        }
        target(self.base)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trips_of_seconds_do_not_put_seconds_between_packets() {
        const STALL: Nanos = 5000 * MILLISECOND;
        let mut congestion = Congestion::new(1 << 20);
        for round in 1..=20 {
            congestion.on_lost(9000);
            congestion.on_round_trip(round * STALL, RttSample { whole: STALL, network: STALL });
        }
        let now = 20 * STALL;
        congestion.paced_until = now;
        congestion.on_sent(9000);
        assert!(!congestion.allows(now, 0) && congestion.allows(now + 100 * MILLISECOND, 0));
    }
}
