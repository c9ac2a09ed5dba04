//! Estimates the time left. It starts from typical numbers of trials, and learns from each size.

use std::time::{Duration, Instant};

use super::results::{Settings, Test};

pub struct Forecast {
    /// The tests of one size, in order, and how long each takes.
    tests: Vec<(Test, Duration)>,
    sizes_after: usize,
    current: usize,
    began: Instant,
    trial: Duration,
}

impl Forecast {
    pub fn new(settings: &Settings, sizes: usize) -> Self {
        let wait = settings.linger + settings.pause;
        let trial = settings.trial + wait;
        let guess = |&test| match test {
            Test::Throughput => (test, trial * 10),
            Test::Latency => (test, trial),
            Test::Loss => (test, trial * 7),
            Test::BackToBack => {
                (test, (wait + settings.longest_burst() / 6) * 12 * settings.repeats)
            }
        };
        let tests = settings.tests.iter().map(guess).collect();
        Self { tests, sizes_after: sizes - 1, current: 0, began: Instant::now(), trial }
    }

    /// Moves on to the next test, or to the next size's first.
    pub fn advance(&mut self) {
        self.tests[self.current].1 = self.began.elapsed();
        self.began = Instant::now();
        self.current = (self.current + 1) % self.tests.len();
        self.sizes_after = self.sizes_after.saturating_sub((self.current == 0).into());
    }

    /// Such as `2m 10s`.
    pub fn left(&self) -> String {
        let seconds =
            |tests: &[(Test, Duration)]| tests.iter().map(|it| it.1.as_secs_f64()).sum::<f64>();
        let now = self.tests[self.current].1.saturating_sub(self.began.elapsed());
        let left = now.max(self.trial / 2).as_secs_f64()
            + seconds(&self.tests[self.current + 1..])
            + seconds(&self.tests) * self.sizes_after as f64;
        humantime::format_duration(Duration::from_secs(left.ceil() as u64)).to_string()
    }
}
