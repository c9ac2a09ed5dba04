//! One module per command, each with its `Args` and a `run` that returns a report.

mod completions;

use std::process::ExitCode;

use crate::output::Format;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Command {
    /// `grammar` describes the whole command line.
    pub fn run(self, format: Format, grammar: fn() -> clap::Command) -> ExitCode {
        match self {
            Self::Completions(args) => format.finish(completions::run(&args, grammar())),
        }
    }
}
