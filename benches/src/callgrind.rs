//! Counts instructions, by running this same command again under callgrind.

use std::ffi::{OsStr, OsString};
use std::hint::black_box;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::report::{Figure, Report};
use crate::timing::median;
use crate::trial::{Mode, Trial};

/// Set in the process that is being counted.
const COUNTING: &str = "ENARA_BENCHES_COUNTING";
/// A folder in which to keep the profiles: [`REPEATS`] for each figure, in order.
const KEEP_IN: &str = "ENARA_BENCHES_PROFILES";
const LAPS: usize = 4;
/// Taking the median of these repeats excludes the watchdog's work, which is per second rather than
/// per packet and so would weigh more on a slower machine.
const REPEATS: usize = 5;

/// Returns each trial's instructions per packet. A suite must call this first and only once,
/// because the child process follows the same steps, runs the trials here and exits.
pub fn instructions(trials: impl FnOnce() -> Result<Vec<Trial>>) -> Result<Vec<Figure>> {
    if env::var_os(COUNTING).is_some() {
        run_counted(trials()?)?;
        process::exit(0);
    }
    let scratch = tempfile::tempdir()?;
    let folder = env::var_os(KEEP_IN).unwrap_or_else(|| scratch.path().into());
    let profile = Path::new(&folder).join("callgrind.out");
    let lines = run_again(&profile)?;
    let figures = lines.lines().zip((1..).step_by(REPEATS)).map(|(line, first)| {
        let Figure { case, subject, value: packets, .. } = serde_json::from_str(line)?;
        let totals =
            (first..first + REPEATS).map(|n| total(&profile.with_extension(format!("out.{n}"))));
        let total = median(totals.collect::<Result<_>>()?);
        Ok(Figure::new(&case, &subject, Mode::Instructions.metric(), total / packets))
    });
    figures.collect()
}

/// Runs the trials in the child process, and prints each one's packets per repeat.
fn run_counted(trials: Vec<Trial>) -> Result<()> {
    let mut report = Report::default();
    for mut trial in trials {
        let packets = trial.run(Mode::Instructions, LAPS)?.packets as f64;
        write_profile();
        for _ in 1..REPEATS {
            trial.laps(Mode::Instructions, LAPS)?;
            write_profile();
        }
        report.add([Figure::new(&trial.case, trial.subject, Mode::Unmeasured.metric(), packets)]);
    }
    report.print(true)
}

/// callgrind writes a profile each time this function returns.
#[inline(never)]
fn write_profile() {
    black_box("a body, so that the call is kept");
}

/// This process's command line. Unlike `env::args`, it includes any loader that started us.
pub fn command_line() -> Result<Vec<OsString>> {
    let command = fs::read("/proc/self/cmdline")?;
    let words = command.strip_suffix(&[0]).unwrap_or(&command).split(|&byte| byte == 0);
    Ok(words.map(|word| OsStr::from_bytes(word).into()).collect())
}

fn run_again(profile: &Path) -> Result<String> {
    let output = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--fair-sched=yes", "--dump-instr=yes"])
        .args([
            "--toggle-collect=*::trial::counted",
            "--dump-after=enara_benches::callgrind::write_profile",
        ])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .args(command_line()?)
        .env(COUNTING, "")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot start valgrind")?;
    ensure!(output.status.success(), "the run under callgrind failed");
    Ok(String::from_utf8(output.stdout)?)
}

fn total(profile: &Path) -> Result<f64> {
    let text = fs::read_to_string(profile).context("callgrind left no profile")?;
    let total = text.lines().find_map(|line| line.strip_prefix("summary: ")?.parse().ok());
    total.filter(|&total| total > 0.0).context("callgrind counted nothing")
}
