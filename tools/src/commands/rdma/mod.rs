//! `enara rdma`

pub mod decode;
mod devices;
mod measure;
mod run;
mod serve;

use std::process::ExitCode;

use crate::output::Format;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List this machine's RDMA devices and their capabilities
    Devices,
    /// Run the server for bw and lat
    Serve(Box<serve::Args>),
    /// Measure bandwidth; with no flags, of 64 KiB writes for 2 s between two models
    Bw(Box<measure::BwArgs>),
    /// Time round trips, one at a time; with no flags, of 64-byte sends for 2 s between two models
    Lat(Box<measure::Args>),
    /// Run a program that uses libibverbs or librdmacm on a software device
    Run(run::Args),
    /// List the RoCE frames of a capture, and check their ICRCs
    Decode(decode::Args),
}

impl Command {
    pub fn run(self, format: Format) -> ExitCode {
        match self {
            Self::Devices => format.finish(Ok(devices::run())),
            Self::Serve(args) => format.finish(serve::run(&args)),
            Self::Bw(args) => format.finish(measure::bandwidth(&args)),
            Self::Lat(args) => format.finish(measure::latency(&args)),
            Self::Run(args) => run::run(&args).unwrap_or_else(|failure| format.abort(&failure)),
            Self::Decode(args) => format.finish(decode::run(&args)),
        }
    }
}
