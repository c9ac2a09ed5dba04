//! Everything that a command prints: one report on standard output, the rest on standard error.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use enara_base::lock;
use serde::Serialize;
use serde_json::json;

use crate::bounded::Bounded;
use crate::failure::{Failure, Status};

/// What a command returns. It serialises as a JSON object, and displays as whole lines of text.
pub trait Report: Serialize + Display {
    /// Whether the exit status is 0. A report is printed either way.
    fn passed(&self) -> bool {
        true
    }
}

/// A JSON object with its format version. A version may gain keys, but existing keys never change.
#[derive(Serialize)]
pub struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

impl<T: Serialize> Versioned<T> {
    pub fn new(body: T) -> Self {
        Self { version: 1, body }
    }
}

/// Prints a progress line on standard error, ignoring write errors.
pub fn progress(line: impl Display) {
    let _ = Log.write_all(format!("{line}\n").as_bytes());
}

/// Standard error. Lines are dropped while its reader stalls, so that the run continues.
pub struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        static STDERR: LazyLock<Mutex<Bounded<io::Stderr>>> =
            LazyLock::new(|| Mutex::new(Bounded::new(io::stderr(), Duration::from_secs(1))));
        lock(&STDERR).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Standard output, unbuffered. There is no timeout while the command runs, since the reader may be
/// a pager.
pub fn stdout() -> Bounded<io::Stdout> {
    Bounded::new(io::stdout(), Duration::MAX)
}

/// Writes rows of cells in aligned columns.
pub fn table(
    f: &mut fmt::Formatter<'_>,
    rows: impl IntoIterator<Item: IntoIterator<Item = String>>,
) -> fmt::Result {
    let mut table = Table::new();
    table.load_style(NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    writeln!(f, "{}", table.trim_fmt())
}

/// Text from a file, without the characters that a terminal would obey or XML would refuse.
pub fn printable(text: &str) -> String {
    text.replace(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

/// The format of standard output.
#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    pub fn new(json: bool) -> Self {
        if json { Self::Json } else { Self::Text }
    }

    /// Prints a command's report or error, and returns the exit status.
    pub fn finish(self, outcome: Result<impl Report, Failure>) -> ExitCode {
        let status = outcome.and_then(|report| self.report(&report));
        status.map_or_else(|failure| self.abort(&failure), |status| ExitCode::from(status as u8))
    }

    /// Prints an error, and returns the exit status.
    pub fn abort(self, failure: &Failure) -> ExitCode {
        progress(format_args!("error: {}", failure.message));
        ExitCode::from(self.fail(failure) as u8)
    }

    /// Prints the parser's output when there is no command to run: help, the version or a usage
    /// error.
    pub fn refuse(self, refusal: &clap::Error) -> ExitCode {
        let text = refusal.to_string();
        if matches!(self, Self::Json) && !refusal.use_stderr() {
            let _ = print_json(json!({ "text": text }));
            return ExitCode::SUCCESS;
        }
        let _ = refusal.print();
        if !refusal.use_stderr() {
            return ExitCode::SUCCESS;
        }
        let mistake = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        ExitCode::from(self.fail(&Failure::usage(mistake)) as u8)
    }

    fn report(self, report: &impl Report) -> Result<Status, Failure> {
        let printed = match self {
            Self::Text => print(&report.to_string()),
            Self::Json => print_json(report),
        };
        printed.map_err(|error| Failure::new(format!("cannot print the report: {error}")))?;
        Ok(if report.passed() { Status::Done } else { Status::Failed })
    }

    fn fail(self, failure: &Failure) -> Status {
        if let Self::Json = self {
            // If this fails, standard error and the exit status still report the failure.
            let _ = print_json(json!({ "error": failure.message }));
        }
        failure.status
    }
}

fn print_json(object: impl Serialize) -> io::Result<()> {
    print(&(serde_json::to_string(&Versioned::new(object))? + "\n"))
}

/// A closed pipe, as with `| head`, is not an error.
fn print(text: &str) -> io::Result<()> {
    match stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
