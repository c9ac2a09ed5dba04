//! Computes when each frame is due. The schedule is open-loop: a stall delays frames but not their
//! due times, so it shows in their latency. The caller supplies the time.

use std::time::Duration;

/// How long past its end a paced run may still send the frames that were due before it.
const GRACE: f64 = 100e6;

/// How much to send, and how fast.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    pub count: Option<u64>,
    pub duration: Option<Duration>,
    /// Frames a second. With none, each is due as soon as there is room for it.
    pub rate: Option<f64>,
    /// How far sending may fall behind before the schedule slips, instead of catching up in a burst.
    pub slip: Option<Duration>,
    /// Frames that are due together. The rate is then the mean.
    pub burst: Option<u64>,
}

impl Plan {
    /// The part of the plan for a sender with flows `first..end` of `all`. The parts add up
    /// exactly.
    pub fn share(self, first: u64, end: u64, all: u64) -> Self {
        let before =
            |count: u64, flow| (u128::from(count) * u128::from(flow) / u128::from(all)) as u64;
        Self {
            count: self.count.map(|count| before(count, end) - before(count, first)),
            rate: self.rate.map(|rate| rate * (end - first) as f64 / all as f64),
            ..self
        }
    }
}

/// Frames that are due, the first at `due` and the others `gap` apart, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub count: usize,
    pub due: u64,
    pub gap: u64,
}

/// Times are nanoseconds since the run began.
#[derive(Debug)]
pub struct Schedule {
    left: u64,
    /// Nanoseconds between frames, or 0 if unpaced.
    gap: f64,
    next: f64,
    end: f64,
    slip: f64,
    /// The frames in a burst, and those taken of the current one.
    burst: u64,
    taken: u64,
    closed_at: Option<f64>,
    /// As `closed_at`, without the interval after the last frame.
    stopped_at: u64,
}

impl Schedule {
    pub fn new(plan: Plan) -> Self {
        let nanos = |time: Option<Duration>| time.map_or(f64::INFINITY, |it| it.as_nanos() as f64);
        Self {
            left: plan.count.unwrap_or(u64::MAX),
            gap: plan.rate.map_or(0.0, |rate| 1e9 / rate),
            next: 0.0,
            // A frame due exactly at the end is not sent, however the sum of the gaps is rounded.
            end: nanos(plan.duration) - 0.5,
            slip: if plan.rate.is_some() { nanos(plan.slip) } else { 0.0 },
            burst: plan.burst.unwrap_or(1),
            taken: 0,
            closed_at: None,
            stopped_at: 0,
        }
    }

    /// Up to `most` frames that are due by `now`. They stay due until they are taken.
    pub fn due(&mut self, now: u64, most: usize) -> Burst {
        let now = now as f64;
        self.next = self.next.max(now - self.slip);
        let (due, in_bursts) = (self.next_due(), self.burst > 1);
        let count = match now.min(self.end) - due {
            ..0.0 => 0,
            _ if in_bursts => self.burst - self.taken,
            _ if self.gap == 0.0 => u64::MAX,
            late => (late / self.gap) as u64 + 1,
        };
        let count = count.min(self.left).min(most as u64) as usize;
        Burst { count, due: due as u64, gap: if in_bursts { 0 } else { self.gap as u64 } }
    }

    /// The frames of a burst are all due with its first.
    fn next_due(&self) -> f64 {
        self.next - self.taken as f64 * self.gap
    }

    pub fn take(&mut self, count: usize) {
        self.left -= count as u64;
        self.next += count as f64 * self.gap;
        self.taken += count as u64;
        if self.taken >= self.burst {
            self.taken = 0;
        }
    }

    /// Takes one frame that occupies `gaps` intervals of the schedule.
    pub fn take_one(&mut self, gaps: usize) {
        self.left -= 1;
        self.next += gaps as f64 * self.gap;
    }

    /// Whether no more frames will fall due.
    pub fn is_exhausted(&self) -> bool {
        self.left == 0 || self.next_due() > self.end
    }

    /// Whether the grace period has passed, so that even waiting frames are not sent.
    pub fn is_overdue(&self, now: u64) -> bool {
        now as f64 > self.end + GRACE
    }

    /// Ends sending. The interval after the last frame counts as sending time.
    pub fn close(&mut self, now: u64) {
        self.closed_at = Some(self.next.max(now as f64));
        self.stopped_at = now;
    }

    pub fn is_open(&self) -> bool {
        self.closed_at.is_none()
    }

    /// How long sending took.
    pub fn seconds(&self) -> f64 {
        self.closed_at.unwrap_or(self.next) / 1e9
    }

    /// As [`Schedule::seconds`], without the interval after the last frame.
    pub fn active_seconds(&self) -> f64 {
        self.stopped_at as f64 / 1e9
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls every 7 µs, except from 100 to 400 ms. Returns when each frame was due and sent.
    fn run(plan: Plan) -> Vec<(u64, u64)> {
        let (mut schedule, mut frames) = (Schedule::new(plan), Vec::new());
        for now in (0..).step_by(7_000).filter(|now| !(100_000_000..400_000_000).contains(now)) {
            let burst = schedule.due(now, 32);
            schedule.take(burst.count);
            frames.extend((0..burst.count as u64).map(|n| (burst.due + n * burst.gap, now)));
            if schedule.is_exhausted() {
                break;
            }
        }
        frames
    }

    fn one_second(rate: f64) -> Plan {
        Plan { duration: Some(Duration::from_secs(1)), rate: Some(rate), ..Plan::default() }
    }

    #[test]
    fn every_rate_is_met_exactly_and_no_frame_leaves_early() {
        for rate in [3.0, 1_000.0, 148_809.0, 1_488_095.0] {
            let frames = run(one_second(rate));
            assert_eq!(frames.len(), rate as usize);
            for (number, &(due, sent)) in frames.iter().enumerate() {
                assert!(due <= sent && due.abs_diff((number as f64 * 1e9 / rate) as u64) <= 32);
            }
        }
    }

    #[test]
    fn a_stall_delays_every_frame_that_was_due_in_it() {
        let frames = run(one_second(1_000.0));
        assert_eq!(frames.iter().filter(|(due, sent)| sent - due > 500_000).count(), 300);
    }

    #[test]
    fn a_schedule_that_slips_does_not_catch_up() {
        let frames = run(Plan { slip: Some(Duration::from_millis(2)), ..one_second(1_000.0) });
        assert_eq!(frames.len(), 702);
    }

    #[test]
    fn a_burst_is_due_at_once_and_keeps_the_mean_rate() {
        let frames = run(Plan { burst: Some(100), ..one_second(2_000.0) });
        assert_eq!(frames.len(), 2_000);
        for (number, &(due, sent)) in (0..).zip(&frames) {
            assert!(due <= sent && due.abs_diff(number / 100 * 50_000_000) <= 1, "{number}: {due}");
        }
    }

    #[test]
    fn shares_add_up() {
        let plan = Plan { count: Some(1_000), ..Plan::default() };
        let shares = [(0, 2), (2, 4), (4, 7)].map(|(first, end)| plan.share(first, end, 7));
        assert_eq!(shares.map(|share| share.count.unwrap()), [285, 286, 429]);
    }
}
