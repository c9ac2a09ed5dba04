//! Runs the built `enara` command.

use std::process::Command;

use serde_json::Value;

/// The command, with `arguments` split at white space.
pub fn enara(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_enara"));
    command.args(arguments.split_whitespace());
    command
}

/// Runs `command` with `--json`, checks its exit status, and returns the one object it printed.
#[track_caller]
pub fn json(command: &mut Command, status: i32) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    let object: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(object.is_object(), "{object}");
    object
}
