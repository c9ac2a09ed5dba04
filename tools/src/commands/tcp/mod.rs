//! `enara tcp`

mod measure;
mod serve;

use std::process::ExitCode;

use crate::output::Format;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the server for bw and lat
    Serve(Box<serve::Args>),
    /// Measure one stream's bandwidth; with no flags, for 2 s between two models
    Bw(Box<measure::Args>),
    /// Time round trips, one at a time; with no flags, of 64 bytes for 2 s between two models
    Lat(Box<measure::Args>),
}

impl Command {
    pub fn run(self, format: Format) -> ExitCode {
        match self {
            Self::Serve(args) => format.finish(serve::run(&args)),
            Self::Bw(args) => format.finish(measure::bandwidth(&args)),
            Self::Lat(args) => format.finish(measure::latency(&args)),
        }
    }
}
