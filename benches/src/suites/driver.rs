//! Instructions per packet, and their gates.

use anyhow::Result;

use crate::case::{Case, Extra, Work};
use crate::report::Report;
use crate::trial::Mode;
use crate::{c_api, callgrind, ours};

const GATES: [(Case, f64); 13] = [
    (Case::new(Work::Tx, 64, 32), 90.0),
    (Case::new(Work::Rx, 64, 32), 60.0),
    (Case::new(Work::Forward, 64, 32), 145.0),
    (Case::new(Work::Tx, 64, 1), 210.0),
    (Case::new(Work::Rx, 64, 1), 190.0),
    (Case::new(Work::Forward, 64, 1), 380.0),
    (Case::new(Work::Tx, 64, 32).with(Extra::Checksums), 110.0),
    (Case::new(Work::Tx, 128, 32), 160.0),
    (Case::new(Work::Tx, 128, 32).with(Extra::Checksums), 160.0),
    (Case::new(Work::Tx, 256, 32), 160.0),
    (Case::new(Work::Tx, 256, 32).with(Extra::Checksums), 160.0),
    (Case::new(Work::Tx, 512, 32), 160.0),
    (Case::new(Work::Tx, 512, 32).with(Extra::Checksums), 160.0),
];

/// What C may cost beyond Rust, as a ratio.
const C_RATIO: f64 = 1.1;
/// The same for single packets, in instructions. Their two calls, which Rust inlines and need not
/// check, take more than the ratio allows.
const C_CALLS: f64 = 50.0;

pub fn run() -> Result<Report> {
    let mut report = Report::default();
    let trials = || {
        let cases = GATES.map(|(case, _)| case);
        let mut trials = ours::testbed(ours::config())?.trials(ours::NAME, cases);
        trials.extend(c_api::testbed(ours::config())?.trials(c_api::NAME, c_cases()));
        Ok(trials)
    };
    report.add(callgrind::instructions(trials)?);
    for (case, most) in GATES {
        let value = report.value(&case.to_string(), ours::NAME, Mode::Instructions.metric())?;
        report.gate(&format!("the instruction count of {case}"), value, most);
    }
    gate_c(&mut report)?;
    Ok(report)
}

/// Short frames, where the boundary's share of the work is greatest.
fn c_cases() -> impl Iterator<Item = Case> {
    Case::all().filter(|case| case.len == 64)
}

fn gate_c(report: &mut Report) -> Result<()> {
    for case in c_cases() {
        let count = |subject| report.value(&case.to_string(), subject, Mode::Instructions.metric());
        let (rust, c) = (count(ours::NAME)?, count(c_api::NAME)?);
        let most = if case.burst == 1 { rust + C_CALLS } else { rust * C_RATIO };
        report.gate(&format!("the instruction count of {case} in C"), c, most);
    }
    Ok(())
}
