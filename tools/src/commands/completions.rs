//! `enara completions`

use std::fmt;

use clap_complete::Shell;
use serde::Serialize;

use crate::failure::Failure;
use crate::output::Report;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(Serialize)]
pub struct Completions {
    script: String,
}

pub fn run(args: &Args, mut grammar: clap::Command) -> Result<Completions, Failure> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut grammar, "enara", &mut script);
    Ok(Completions { script: String::from_utf8(script)? })
}

impl Report for Completions {}

impl fmt::Display for Completions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.script)
    }
}
