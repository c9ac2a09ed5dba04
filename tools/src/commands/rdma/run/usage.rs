//! `--expect-use`: waits for the program, to see whether it used the device.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus};

use nix::libc::SI_KERNEL;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tempfile::NamedTempFile;

use crate::failure::Failure;

/// Names the file to which each process's library appends `o` when it opens the device, and `u` when
/// that first carries a packet.
const VARIABLE: &str = "ENARA_USAGE";

/// Returns the program's exit status, unless that is a success without the device. The record is
/// kept beside `library`.
pub fn watch(
    mut command: Command,
    library: &Path,
    cannot_run: impl FnOnce(std::io::Error) -> Failure,
) -> Result<ExitCode, Failure> {
    let mut record = NamedTempFile::new_in(library.with_file_name(""))?;
    record.as_file().set_permissions(Permissions::from_mode(0o622))?; // It may drop its privileges.
    let signals = SignalsInfo::new(forwarded().chain([SIGCHLD]))?;
    let status = wait(command.env(VARIABLE, record.path()).spawn().map_err(cannot_run)?, signals)?;
    let mut marks = Vec::new();
    record.read_to_end(&mut marks)?;
    if let Some(outer) = std::env::var_os(VARIABLE) {
        let _ = File::options().append(true).open(outer).and_then(|mut it| it.write_all(&marks));
    }
    if !status.success() || marks.contains(&b'u') {
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        return Ok(ExitCode::from(code.unwrap_or(1) as u8));
    }
    let name = command.get_program().display();
    Err(Failure::new(if marks.is_empty() {
        format!(
            "`{name}` never opened the RDMA device: check that it was built with RDMA, is told to use it, and is not linked statically"
        )
    } else {
        format!(
            "`{name}` opened the RDMA device, and sent nothing by it: it chose another transport, so tell it to use verbs"
        )
    }))
}

/// A signal that is ignored stays so, for the program to inherit.
fn forwarded() -> impl Iterator<Item = i32> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    let all = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter();
    all.filter(move |signal| ignored & (1 << (signal - 1)) == 0)
}

/// Passes signals on. The terminal's have reached the program already.
fn wait(mut child: Child, mut signals: SignalsInfo<WithRawSiginfo>) -> Result<ExitStatus, Failure> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let sent = signals.wait().filter(|it| it.si_signo != SIGCHLD && it.si_code != SI_KERNEL);
        for signal in sent.filter_map(|it| Signal::from_named_raw(it.si_signo)) {
            kill_process(Pid::from_child(&child), signal)?;
        }
    }
}
