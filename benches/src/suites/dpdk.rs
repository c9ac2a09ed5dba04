//! enara against DPDK's ENA driver, on the same model in one pinned run.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use enara::TxMode;

use crate::case::{Case, Extra, IMIX, Work};
use crate::report::{Figure, Report};
use crate::testbed::Shape;
use crate::trial::{Mode, Trial};
use crate::{callgrind, chart, dpdk, floor, ours, timing};

/// Cold comes first, as DMA does not leave a core's caches warm.
const MODES: [Mode; 2] = [Mode::Cold, Mode::Warm];

#[derive(clap::Args)]
pub struct Arguments {
    /// Measure nothing: only check that DPDK forwards frames on the model and breaks no rule.
    #[arg(long)]
    check: bool,
    /// Draw the cold 64-byte cases as an SVG file.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["check", "only"])]
    chart: Option<PathBuf>,
    /// Run only the cases with one of these in their names.
    #[arg(long, value_name = "TEXT", value_delimiter = ',', allow_hyphen_values = true)]
    only: Vec<String>,
    /// The turns that each subject takes in each case.
    #[arg(long, default_value_t = 21)]
    turns: usize,
    /// Count no instructions.
    #[arg(long)]
    time_only: bool,
    /// A process can start DPDK only once, so each shape of port is measured in a child.
    #[arg(long, hide = true)]
    shape: Option<Shape>,
}

pub fn run(arguments: &Arguments) -> Result<Report> {
    let mut report = Report::default();
    if arguments.check {
        report.add(check()?);
    } else if let Some(shape) = arguments.shape {
        if !arguments.time_only {
            report.add(callgrind::instructions(|| arguments.trials(shape))?);
        }
        let mut trials = arguments.trials(shape)?;
        trials.extend(arguments.cases(shape).map(|case| named(floor::trial(case, shape), shape)));
        report.add(timing::ticks(&mut trials, &MODES, arguments.turns)?);
        report.add(ratios(&report, arguments.cases(shape).map(|case| name(case, shape)))?);
    } else {
        for &shape in Shape::value_variants() {
            if arguments.cases(shape).next().is_some() {
                report.add(run_child(shape)?);
            }
        }
        if let Some(path) = &arguments.chart {
            chart::draw(&report, path)?;
        }
    }
    Ok(report)
}

impl Arguments {
    fn cases(&self, shape: Shape) -> impl Iterator<Item = Case> {
        let lens: &[u16] = match shape {
            Shape::Standard => &[64, 128, 256, 512, 1500, IMIX],
            Shape::Jumbo => &[9000],
            Shape::Llq128 => &[64, 128, 1500],
        };
        // The size of an entry means nothing to a receiver.
        Case::of(lens).filter(move |case| shape != Shape::Llq128 || case.work != Work::Rx).filter(
            move |&case| {
                self.only.is_empty() || self.only.iter().any(|it| name(case, shape).contains(it))
            },
        )
    }

    /// Each case of ours, followed by the same case of DPDK's.
    fn trials(&self, shape: Shape) -> Result<Vec<Trial>> {
        let mode = if shape == Shape::Llq128 { TxMode::Llq128 } else { TxMode::Llq256 };
        let config = ours::config().mtu(shape.mtu()).tx_mode(mode);
        let ours = ours::testbed(config)?.trials(ours::NAME, self.cases(shape));
        let theirs = dpdk::testbed(shape)?.trials(dpdk::NAME, self.cases(shape));
        let pairs = ours.into_iter().zip(theirs).flat_map(<[Trial; 2]>::from);
        Ok(pairs.map(|trial| named(trial, shape)).collect())
    }
}

fn name(case: impl ToString, shape: Shape) -> String {
    case.to_string() + if shape == Shape::Llq128 { "-llq128" } else { "" }
}

fn named(mut trial: Trial, shape: Shape) -> Trial {
    trial.case = name(trial.case, shape);
    trial
}

fn run_child(shape: Shape) -> Result<Vec<Figure>> {
    let mut words = callgrind::command_line()?.into_iter().filter(|word| word != "--json");
    let shape = shape.to_possible_value().context("the shape has no name")?;
    let output = Command::new(words.next().context("the command line is empty")?)
        .args(words)
        .args(["--json", "--shape", shape.get_name()])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the run on a {} port failed", shape.get_name());
    Ok(String::from_utf8(output.stdout)?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?)
}

/// DPDK's time over ours.
fn ratios(report: &Report, cases: impl Iterator<Item = String>) -> Result<Vec<Figure>> {
    let cells = cases.flat_map(|case| MODES.map(|mode| (case.clone(), mode.metric())));
    let ratio = |(case, metric): (String, _)| {
        let ticks = |subject| report.value(&case, subject, metric);
        Ok(Figure::new(&case, "ratio", metric, ticks(dpdk::NAME)? / ticks(ours::NAME)?))
    };
    cells.map(ratio).collect()
}

fn check() -> Result<Vec<Figure>> {
    /// Enough to pass the wrap of the 16-bit doorbells.
    const LAPS: usize = 150;
    let cases = [
        Case::new(Work::Forward, 64, 32),
        Case::new(Work::Forward, 1500, 32),
        Case::new(Work::Tx, IMIX, 32).with(Extra::Checksums),
    ];
    let trials = dpdk::testbed(Shape::Standard)?.trials(dpdk::NAME, cases);
    let figures = trials.into_iter().map(|mut trial| {
        let packets = trial.run(Mode::Unmeasured, LAPS)?.packets as f64;
        Ok(Figure::new(&trial.case, trial.subject, Mode::Unmeasured.metric(), packets))
    });
    figures.collect()
}
