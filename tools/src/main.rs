//! The `enara` command.

#![warn(clippy::print_stdout, clippy::print_stderr, reason = "they panic on a closed pipe")]

mod commands;
mod description;
mod failure;
mod host;
mod model_server;
mod monitor;
mod output;
mod rdma;
mod selftest;
mod stop;
mod traffic;
mod units;

use std::process::ExitCode;
use std::{env, io};

use clap::{ArgAction, CommandFactory, Parser};
use tracing::Level;

use crate::commands::Command;
use crate::output::Format;

/// Drive Amazon's Elastic Network Adapter from userspace, or a model of it.
#[derive(Parser)]
#[command(name = "enara", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print exactly one JSON object on standard output
    #[arg(long, global = true, display_order = 100)]
    json: bool,

    /// Log more on standard error; may be repeated
    #[arg(short, long, global = true, action = ArgAction::Count, display_order = 100)]
    verbose: u8,
}

fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(cli) => {
            start_logging(cli.verbose);
            cli.command.run(Format::new(cli.json), Cli::command)
        }
        Err(refusal) => {
            Format::new(env::args_os().any(|argument| argument == "--json")).refuse(&refusal)
        }
    }
}

fn start_logging(verbosity: u8) {
    let level = match verbosity {
        0 => Level::WARN,
        1 => Level::INFO,
        2 => Level::DEBUG,
        _ => Level::TRACE,
    };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .with_target(false)
        .without_time()
        .log_internal_errors(false)
        .init();
}
