//! The search of RFC 2544, section 26.1, for the highest rate at which no frame is lost.

use std::time::Duration;

use serde::Serialize;

use super::outcome::{Outcome, OwnDrops};
use super::schedule::Plan;
use super::supervisor::NO_REPLY_HINT;
use crate::failure::Failure;
use crate::stop::Stop;

/// The search ends when the rates that pass and fail are this close.
pub const RESOLUTION: f64 = 0.01;
/// A trial with fewer frames than this says nothing about a rate.
const MIN_FRAMES: f64 = 10.0;
/// Limits the catch-up burst after a sender stall. A longer burst would cause loss that looks like
/// the network's.
pub const SLIP: Duration = Duration::from_millis(2);

const LEARNING_RATE: f64 = 100.0;
const LEARNING_TIME: Duration = Duration::from_millis(50);
/// A trial that sent less than this share of its rate did not test that rate.
pub const RATE_REACHED: f64 = 0.99;
/// Below this share the sender is too slow rather than stalled, so no higher rate is tried.
const SENDER_TOO_SLOW: f64 = 0.9;

/// What kept the result from being higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    /// Frames were lost just above the result, so it is the no-drop rate.
    Loss,
    /// The result is the given `--rate`.
    Rate,
    /// The sender could go no faster.
    Sender,
    /// One of the instance's allowances dropped the frames.
    Allowance,
    /// The tester's own Rx ring dropped them.
    Receiver,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Trial {
    /// Null for as fast as possible.
    pub offered_pps: Option<f64>,
    pub pps: f64,
    pub sent: u64,
    pub lost: u64,
    #[serde(flatten)]
    pub own_drops: OwnDrops,
}

impl Trial {
    pub fn new(offered_pps: Option<f64>, outcome: &Outcome) -> Self {
        let Outcome { sent, own_drops, .. } = *outcome;
        Self { offered_pps, pps: outcome.pps(), sent, lost: outcome.lost(), own_drops }
    }

    /// The fraction of the offered rate that was sent.
    pub fn share(&self) -> Option<f64> {
        self.offered_pps.map(|offered| self.pps / offered)
    }

    pub fn loss_percent(&self) -> f64 {
        100.0 * self.lost as f64 / self.sent.max(1) as f64
    }

    /// Where most of the lost frames were lost.
    pub fn culprit(&self) -> Limit {
        let OwnDrops { dropped_by_allowance, dropped_by_receiver } = self.own_drops;
        if 2 * (dropped_by_allowance + dropped_by_receiver) < self.lost {
            Limit::Loss
        } else if dropped_by_allowance >= dropped_by_receiver {
            Limit::Allowance
        } else {
            Limit::Receiver
        }
    }
}

pub struct Search {
    duration: Duration,
    /// The percentage of its frames that a trial may lose and pass.
    tolerance: f64,
    /// The rate to try next, if there is a ceiling or a trial has failed.
    rate: Option<f64>,
    passes: f64,
    fails: Option<f64>,
    pub trials: Vec<Trial>,
}

impl Search {
    /// Trials last for `duration`, and the first is at `ceiling`.
    pub fn new(duration: Duration, ceiling: Option<f64>, tolerance: f64) -> Self {
        Self { duration, tolerance, rate: ceiling, passes: 0.0, fails: None, trials: Vec::new() }
    }

    /// Runs the trials, and shows `report` each with its number. Returns the fastest trial that
    /// passed, or the last if none did.
    pub fn run(
        &mut self,
        stop: &Stop,
        mut run: impl FnMut(Plan) -> Outcome,
        mut report: impl FnMut(usize, &Trial),
    ) -> Outcome {
        if let Some(failure) = run(self.learning_frames()).failure {
            return Outcome { failure: Some(failure), ..Outcome::default() };
        }
        let mut best = Outcome::default();
        while let Some(plan) = self.plan() {
            let mut outcome = run(plan);
            if stop.requested() || outcome.failure.is_some() {
                let failure = outcome.failure.take();
                return Outcome { failure, ..if self.best().is_some() { best } else { outcome } };
            }
            let trial = self.record(&outcome);
            report(self.trials.len(), &trial);
            if outcome.replies.received == 0 && self.best().is_none() {
                let failure = Failure::new(format!("the peer sent nothing back: {NO_REPLY_HINT}"));
                return Outcome { failure: Some(failure), ..outcome };
            } else if self.best().is_none_or(|best| self.passed(&trial) && best == trial.pps) {
                best = outcome;
            }
        }
        let all_lossy = "every trial lost frames: look for loss that is not caused by the rate";
        Outcome { failure: self.best().is_none().then(|| Failure::new(all_lossy)), ..best }
    }

    fn passed(&self, trial: &Trial) -> bool {
        trial.loss_percent() <= self.tolerance
    }

    /// A few slow, uncounted frames before the first trial, so that a router can resolve its
    /// neighbours (RFC 2544, section 23).
    fn learning_frames(&self) -> Plan {
        let rate = self.rate.map_or(LEARNING_RATE, |rate| rate.min(LEARNING_RATE));
        Plan { duration: Some(LEARNING_TIME), rate: Some(rate), ..Plan::default() }
    }

    /// The next trial, if one is needed.
    fn plan(&self) -> Option<Plan> {
        let last = self.trials.last().filter(|trial| self.passed(trial));
        if last.and_then(Trial::share).is_some_and(|share| share < SENDER_TOO_SLOW) {
            return None;
        }
        let is_open = self.fails.map_or(self.trials.is_empty(), |fails| {
            fails - self.passes > fails * RESOLUTION
                && fails * self.duration.as_secs_f64() >= 2.0 * MIN_FRAMES
        });
        let (duration, slip) = (Some(self.duration), Some(SLIP));
        is_open.then_some(Plan { duration, rate: self.rate, slip, ..Plan::default() })
    }

    /// Records the result of the planned trial.
    fn record(&mut self, outcome: &Outcome) -> Trial {
        let trial = Trial::new(self.rate, outcome);
        if self.passed(&trial) {
            self.passes = self.rate.unwrap_or(trial.pps);
        } else {
            self.fails = Some(self.rate.unwrap_or(trial.pps));
        }
        self.rate = self.fails.map(|fails| (self.passes + fails) / 2.0);
        self.trials.push(trial);
        trial
    }

    /// The highest measured sending rate that passed.
    pub fn best(&self) -> Option<f64> {
        let clean = self.trials.iter().filter(|trial| self.passed(trial) && trial.sent > 0);
        clean.map(|trial| trial.pps).reduce(f64::max)
    }

    /// Loss, the rate or the sender. Trials that pass have increasing rates, so the last decides.
    pub fn limit(&self) -> Option<Limit> {
        let highest = self.trials.iter().rfind(|trial| self.passed(trial))?;
        Some(match highest.share() {
            Some(RATE_REACHED..) if self.fails.is_some() => Limit::Loss,
            Some(RATE_REACHED..) => Limit::Rate,
            _ => Limit::Sender,
        })
    }

    /// As [`Search::limit`], but loss at the tester's own ports is told apart. A sender that stalled
    /// was not the limit if frames were lost at little more than the rate that it reached.
    pub fn bottleneck(&self) -> Option<Limit> {
        let (best, limit) = (self.best()?, self.limit()?);
        let slowest_failure = self.trials.iter().rfind(|trial| !self.passed(trial));
        let is_close = |trial: &&Trial| limit == Limit::Loss || best >= trial.pps * SENDER_TOO_SLOW;
        Some(slowest_failure.filter(is_close).map_or(limit, Trial::culprit))
    }
}

#[cfg(test)]
mod tests {
    use enara::model::Model;
    use enara::net::Host;
    use enara::{Config, Port};

    use super::*;
    use crate::traffic::load::Load;
    use crate::traffic::streams::{Stream, Surroundings, spec};
    use crate::traffic::workers::Task;

    const STEP: Duration = Duration::from_micros(100);

    /// Searches a model in virtual time, which makes the result exact.
    fn search(allowance: u64, ceiling: f64) -> Search {
        let model = Model::builder().virtual_time().packet_allowance(allowance).build().unwrap();
        let port = Port::open_model(&model, Config::new()).unwrap();
        let host = Host::new(&port, ["192.0.2.1/24".parse().unwrap()], []).unwrap();
        let around = Surroundings { mtu: 1500, senders: 4, takes: &|_| true };
        let mut streams = Stream::all(vec![spec::parse("to=192.0.2.2").unwrap()], &around).unwrap();
        streams[0].next_hop = [2; 6];
        let mut queues = [port.take_queue(0).unwrap()];
        let mut search = Search::new(Duration::from_secs(1), Some(ceiling), 0.0);
        while let Some(plan) = search.plan() {
            let first_run = search.trials.len() as u16;
            let load = Load { streams: &streams, plans: &[plan], first_run, capture: None };
            let mut tasks = load.tasks(&host, &mut queues, true, true, None).unwrap();
            for step in 0..11_000 {
                tasks[0].poll(&|| (STEP * step).as_nanos() as u64, true).unwrap();
                model.advance(STEP);
            }
            search.record(&Outcome::of(load.outcomes(tasks, None, Duration::ZERO)));
        }
        search
    }

    #[test]
    fn finds_the_allowance_of_a_model() {
        // Each frame counts twice, going and coming, and the 10 ms burst is worth 1% more.
        let search = search(14_000, 50_000.0);
        let found = search.best().unwrap();
        assert_eq!(search.limit(), Some(Limit::Loss));
        assert!((7_000.0..=7_070.0).contains(&found), "{found}");
    }

    #[test]
    fn ends_at_a_ceiling_that_passes_and_when_nothing_does() {
        let easy = search(14_000, 5_000.0);
        assert_eq!((easy.trials.len(), easy.best().map(f64::round)), (1, Some(5_000.0)));
        assert_eq!(easy.limit(), Some(Limit::Rate));
        assert_eq!(search(0, 100.0).best(), None);
    }

    #[test]
    fn a_tolerance_raises_the_result_and_the_tester_owns_up_to_its_drops() {
        for (tolerance, allowance, receiver, found, limit) in [
            (0.0, 0, 0, 50_000.0, Limit::Loss),
            (20.0, 1, 0, 62_500.0, Limit::Allowance),
            (0.0, 0, 1, 50_000.0, Limit::Receiver),
        ] {
            let mut search = Search::new(Duration::from_secs(1), Some(100_000.0), tolerance);
            while let Some(Plan { rate: Some(rate), .. }) = search.plan() {
                let mut outcome = Outcome { sent: rate as u64, seconds: 1.0, ..Outcome::default() };
                outcome.replies.received = outcome.sent.min(50_000);
                outcome.own_drops.dropped_by_allowance = allowance * outcome.lost();
                outcome.own_drops.dropped_by_receiver = receiver * outcome.lost();
                search.record(&outcome);
            }
            assert_eq!((search.best(), search.bottleneck()), (Some(found), Some(limit)));
        }
    }

    #[test]
    fn a_trial_that_fell_short_of_its_rate_shows_that_the_sender_was_the_limit() {
        for (share, most_trials) in [(0.3, 2), (0.95, 9)] {
            let mut search = Search::new(Duration::from_secs(1), Some(100_000.0), 0.0);
            while let Some(Plan { rate: Some(rate), .. }) = search.plan() {
                let mut outcome =
                    Outcome { sent: (rate * share) as u64, seconds: 1.0, ..Outcome::default() };
                outcome.replies.received = outcome.sent - u64::from(rate > 70_000.0);
                search.record(&outcome);
            }
            assert_eq!(search.limit(), Some(Limit::Sender));
            assert!(search.trials.len() <= most_trials, "{:?}", search.trials);
        }
    }
}
