//! enara's benchmarks. `benches/run` starts them, and docs/performance.md explains them.
//!
//! A suite lists [trials](trial::Trial). `callgrind` counts their instructions, `timing` times
//! them in alternation, and `report` prints the figures.

mod callgrind;
mod case;
mod cpu;
mod dpdk;
mod frames;
mod ours;
mod report;
mod rig;
mod suites;
mod timing;
mod trial;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::report::Report;

/// Measures enara on its device model.
#[derive(Parser)]
#[command(name = "benches/run", bin_name = "benches/run")]
struct Arguments {
    #[command(subcommand)]
    suite: Suite,
    /// Print one JSON object a line.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Suite {
    /// Instructions per packet. It fails if any is above its gate.
    Driver,
    /// enara against DPDK, side by side.
    Dpdk(suites::dpdk::Arguments),
}

fn run(arguments: Arguments) -> anyhow::Result<()> {
    let report: Report = match arguments.suite {
        Suite::Driver => suites::driver::run(),
        Suite::Dpdk(arguments) => suites::dpdk::run(&arguments),
    }?;
    report.print(arguments.json)?;
    report.check_gates()
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("benches/run: {error:#}");
            ExitCode::FAILURE
        }
    }
}
