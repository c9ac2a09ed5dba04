//! `enara compare`

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use crate::bounded::{self, output_file};
use crate::compare::difference::{self, Row, Setting};
use crate::compare::overlay;
use crate::compare::stored::Stored;
use crate::failure::Failure;
use crate::output::{Report, progress, table};
use crate::units;

#[derive(clap::Args)]
pub struct Args {
    /// From 2 to 64 results of --json; the first is the baseline
    #[arg(value_name = "FILE", num_args = 2..=64, required = true)]
    files: Vec<PathBuf>,

    /// Plot the results' curves together
    #[arg(long, value_name = "FILE.svg", value_parser = output_file)]
    plot: Option<PathBuf>,

    /// Exit with 1 if a rate, the loss, p50, p90 or p99 is worse than the baseline's by over this
    #[arg(long, value_name = "PERCENT", value_parser = units::percent)]
    max_regression: Option<f64>,
}

pub fn run(args: &Args) -> Result<Comparison, Failure> {
    let results =
        args.files.iter().map(|path| Stored::read(path)).collect::<Result<Vec<_>, _>>()?;
    // As after `--plot *.json`, where the first result takes the place of the plot's name.
    if let Some(path) = args.plot.as_ref().filter(|it| it.is_file() && Stored::read(it).is_ok()) {
        let path = path.display();
        return Err(Failure::usage(format!(
            "--plot would overwrite the result in {path}: name another file"
        )));
    }
    let first = &results[0];
    if let Some(other) = results.iter().find(|other| other.kind != first.kind) {
        let mismatch = format!(
            "{} is from {}, and {} from {}",
            first.file, first.kind, other.file, other.kind
        );
        if [first.kind, other.kind].contains(&"rfc2544") {
            return Err(Failure::usage(format!("{mismatch}: give results of one command")));
        }
        tracing::warn!("{mismatch}");
    }
    let metrics = difference::rows(&results);
    if !metrics.iter().any(|row| row.values[0].is_some()) {
        return Err(Failure::usage(format!("{} has no figures: repeat that run", first.file)));
    }
    for (result, flaw) in results.iter().filter_map(|it| Some((it, it.flaw()?))) {
        tracing::warn!("the run of {} {flaw}", result.file);
    }
    if let Some(path) = &args.plot {
        bounded::save_report(path, overlay::svg(&results)?.as_bytes())?;
    }

    let mut regressions = Vec::new();
    for (column, result) in results.iter().enumerate() {
        let Some(percent) = args.max_regression else { break };
        let worse = metrics.iter().filter(|row| row.has_regressed(column, percent));
        let names = worse.map(|row| row.name.clone()).chain(result.flaw().map(|_| "run".into()));
        regressions.extend(names.map(|metric| Regression {
            file: result.file.clone(),
            metric,
            column,
        }));
    }
    let error = regressions.first().zip(args.max_regression).map(|(it, percent)| {
        if it.metric == "run" {
            return format!("the run of {} failed or was interrupted: repeat it", it.file);
        }
        let more = match regressions.len() - 1 {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        format!(
            "{} is over {percent}% worse than {}, or incomplete, in {}{more}: find the cause, or \
             raise --max-regression",
            it.file, first.file, it.metric
        )
    });
    error.iter().for_each(|error| progress(format_args!("error: {error}")));
    Ok(Comparison {
        settings: difference::settings(&results),
        results,
        metrics,
        regressions,
        error,
    })
}

#[derive(Serialize)]
pub struct Comparison {
    results: Vec<Stored>,
    /// Those that differ.
    settings: Vec<Setting>,
    metrics: Vec<Row>,
    regressions: Vec<Regression>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Regression {
    file: String,
    /// Or `run`, if it failed or was interrupted.
    metric: String,
    #[serde(skip)]
    column: usize,
}

impl Report for Comparison {
    fn passed(&self) -> bool {
        self.error.is_none()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Each result but the first has a second column, for its change.
        let line = |name: &str, cells: &dyn Fn(usize) -> [String; 2]| -> Vec<String> {
            let others = (1..self.results.len()).flat_map(cells);
            [name.into(), cells(0)[0].clone()].into_iter().chain(others).collect()
        };
        let worse: HashSet<_> = self.regressions.iter().map(|it| (&it.metric, it.column)).collect();
        let headings = line("", &|column| [self.results[column].file.clone(), "change".into()]);
        let metrics = self.metrics.iter().map(|row| {
            line(&row.name, &|column| {
                let mark = if worse.contains(&(&row.name, column)) { " REGRESSED" } else { "" };
                [row.value(column), row.change(column) + mark]
            })
        });
        let settings = (self.settings.iter())
            .map(|it| line(&it.name, &|column| [it.values[column].clone(), String::new()]));
        table(f, [headings].into_iter().chain(metrics).chain(settings))
    }
}
