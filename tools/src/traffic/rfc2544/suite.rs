//! Runs the tests, one size after another.

use std::cell::RefCell;

use super::forecast::Forecast;
use super::results::{BackToBack, Latency, LossStep, Settings, SizeResult, Test, Throughput};
use crate::failure::Failure;
use crate::output::progress;
use crate::stop::Stop;
use crate::traffic::outcome::Outcome;
use crate::traffic::schedule::Plan;
use crate::traffic::search::{Limit, RATE_REACHED, RESOLUTION, SLIP, Search, Trial};
use crate::traffic::sizes::Sizes;
use crate::traffic::tester::Tester;
use crate::units::scaled;

/// Why the tests ended early. A signal has no failure.
struct Halt(Option<Failure>);

struct Suite<'a, 'b> {
    tester: &'a mut Tester<'b>,
    settings: &'a Settings,
    stop: &'a Stop,
    forecast: Forecast,
    /// The size under test, for progress lines.
    label: String,
}

/// Tests each of `sizes`, which have names. Returns what was finished, and any failure.
pub fn run(
    tester: &mut Tester<'_>,
    sizes: Vec<(String, Sizes)>,
    settings: &Settings,
    stop: &Stop,
) -> (Vec<SizeResult>, Option<Failure>) {
    let (count, mut results) = (sizes.len(), Vec::new());
    let forecast = Forecast::new(settings, count);
    progress(format_args!("testing {count} sizes, about {} left", forecast.left()));
    let mut suite = Suite { tester, settings, stop, forecast, label: String::new() };
    let ended = (1..).zip(sizes).try_for_each(|(number, (name, sizes))| {
        suite.label = format!("size {name} ({number} of {count})");
        suite.tester.streams[0].sizes = sizes;
        suite.test_size(name, &mut results)
    });
    (results, ended.err().and_then(|Halt(failure)| failure))
}

impl Suite<'_, '_> {
    fn test_size(&mut self, name: String, results: &mut Vec<SizeResult>) -> Result<(), Halt> {
        let (size, throughput) = (self.tester.streams[0].sizes.mean(), self.throughput()?);
        let (best, first) = (throughput.pps, throughput.trials[0]);
        let (latency, frame_loss, back_to_back) = (None, None, None);
        results.push(SizeResult { name, size, throughput, latency, frame_loss, back_to_back });
        let result = results.last_mut().expect("it was just added");
        for test in &self.settings.tests {
            match test {
                Test::Throughput => {}
                Test::Latency => result.latency = Some(self.latency(best)?),
                Test::Loss => result.frame_loss = Some(self.frame_loss(first)?),
                Test::BackToBack => result.back_to_back = Some(self.back_to_back(first)?),
            }
            self.forecast.advance();
        }
        Ok(())
    }

    /// Section 26.1.
    fn throughput(&mut self) -> Result<Throughput, Halt> {
        let (Settings { trial, loss_tolerance_percent, .. }, stop) = (self.settings, self.stop);
        let mut search =
            Search::new(*trial, self.tester.streams[0].plan().rate, *loss_tolerance_percent);
        let suite = RefCell::new(self);
        let run = |plan| suite.borrow_mut().run(plan);
        let best = search.run(stop, run, |_, trial| suite.borrow().report("throughput", trial));
        let (pps, bps) = (best.pps(), best.bps());
        match (best.failure, search.bottleneck()) {
            (None, Some(limited_by)) if !stop.requested() => {
                Ok(Throughput { pps, bps, limited_by, trials: search.trials })
            }
            (failure, _) => Err(Halt(failure)),
        }
    }

    /// Section 26.2, with every frame timed and not only one.
    fn latency(&mut self, rate: f64) -> Result<Latency, Halt> {
        let (trial, outcome) = self.trial("latency", self.at(rate))?;
        let times = &outcome.replies.round_trips;
        let (samples, percentiles, curve) = (times.samples(), times.percentiles(), times.curve());
        Ok(Latency { pps: trial.pps, samples, lost: trial.lost, percentiles, curve })
    }

    /// Section 26.3: down from the highest rate in tenths, until two trials in a row lose nothing.
    /// The search's `first` trial was at that rate.
    fn frame_loss(&mut self, first: Trial) -> Result<Vec<LossStep>, Halt> {
        let step = |load_percent, trial: Trial| LossStep {
            load_percent,
            loss_percent: trial.loss_percent(),
            trial,
        };
        let mut steps = vec![step(100, first)];
        for percent in (1..10).rev().map(|tenths| tenths * 10) {
            let plan = self.at(first.pps * f64::from(percent) / 100.0);
            steps.push(step(percent, self.trial("frame loss", plan)?.0));
            if steps.iter().rev().take(2).all(|step| step.trial.lost == 0) {
                break;
            }
        }
        Ok(steps)
    }

    /// Section 26.4: the longest burst at the highest rate that loses nothing.
    fn back_to_back(&mut self, first: Trial) -> Result<BackToBack, Halt> {
        let longest = ((first.pps * self.settings.longest_burst().as_secs_f64()) as u64).max(1);
        let mut limited_by = match first.share() {
            Some(RATE_REACHED..) => Limit::Rate,
            _ => Limit::Sender,
        };
        let (mut bursts, mut rates) = (Vec::new(), Vec::new());
        for _ in 0..self.settings.repeats {
            let (mut passes, mut fails, mut count) = (0, longest, longest);
            let mut rate = None;
            while count > passes {
                let plan = Plan {
                    count: Some(count),
                    duration: None,
                    rate: first.offered_pps,
                    ..self.at(0.0)
                };
                match self.trial("back-to-back", plan)?.0 {
                    Trial { lost: 0, pps, .. } => (passes, rate) = (count, Some(pps)),
                    trial => (fails, limited_by) = (count, trial.culprit()),
                }
                let is_close = (fails - passes) as f64 <= fails as f64 * RESOLUTION;
                count = if is_close { passes } else { passes.midpoint(fails) };
            }
            bursts.push(passes);
            rates.extend(rate);
        }
        let frames = bursts.iter().sum::<u64>() as f64 / bursts.len() as f64;
        Ok(BackToBack { frames, bursts, pps: rates.into_iter().reduce(f64::min), limited_by })
    }

    fn at(&self, rate: f64) -> Plan {
        let duration = Some(self.settings.trial);
        Plan { duration, rate: Some(rate), slip: Some(SLIP), ..Plan::default() }
    }

    fn trial(&mut self, test: &str, plan: Plan) -> Result<(Trial, Outcome), Halt> {
        let outcome = self.run(plan);
        if outcome.failure.is_some() || self.stop.requested() {
            return Err(Halt(outcome.failure));
        }
        let trial = Trial::new(plan.rate, &outcome);
        self.report(test, &trial);
        Ok((trial, outcome))
    }

    /// The pause lets the device under test empty its buffers.
    fn run(&mut self, plan: Plan) -> Outcome {
        self.stop.wait(self.settings.pause);
        self.tester.run(|_| plan)
    }

    fn report(&self, test: &str, Trial { pps, sent, lost, .. }: &Trial) {
        let (label, rate, left) = (&self.label, scaled(*pps, "pps"), self.forecast.left());
        progress(format_args!("{label}, {test}: {rate} lost {lost} of {sent}; about {left} left"));
    }
}
