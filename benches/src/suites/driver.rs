//! Instructions per packet, and their gates.

use anyhow::Result;

use crate::case::{Case, Extra, Work};
use crate::report::Report;
use crate::trial::Mode;
use crate::{callgrind, ours};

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

pub fn run() -> Result<Report> {
    let mut report = Report::default();
    let cases = GATES.map(|(case, _)| case);
    let trials = || Ok(ours::testbed(ours::config())?.trials(ours::NAME, cases));
    report.add(callgrind::instructions(trials)?);
    for (case, most) in GATES {
        let value = report.value(&case.to_string(), ours::NAME, Mode::Instructions.metric())?;
        report.gate(&format!("the instruction count of {case}"), value, most);
    }
    Ok(report)
}
