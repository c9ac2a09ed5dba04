//! An output file replaces an older one only when it is whole.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::common::json;
use crate::monitor::{Machine, PKTGEN};

const OLD: &[u8] = b"the older file";

/// A folder with one file that all can read, called `old`.
fn with_old_file() -> (Machine, PathBuf) {
    let machine = Machine::new();
    let old = machine.0.path().join("old");
    fs::write(&old, OLD).unwrap();
    fs::set_permissions(&old, Permissions::from_mode(0o644)).unwrap();
    (machine, old)
}

fn mode(path: &PathBuf) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_run_that_is_refused_leaves_the_old_file_and_makes_no_new_one() {
    let (machine, old) = with_old_file();
    for name in ["old", "new"] {
        for command in ["rdma bw -d tcp --to 127.0.0.1", "pktgen --replay /dev/null"] {
            json(&mut machine.enara(&format!("{command} --capture {name}")), 1);
            assert_eq!(fs::read(&old).unwrap(), OLD);
            assert_eq!(fs::read_dir(&machine.0).unwrap().count(), 1);
        }
    }
}

#[test]
fn a_file_that_cannot_be_written_whole_leaves_the_old_one() {
    let (machine, old) = with_old_file();
    let _pktgen = machine.start(PKTGEN, "sending");
    for arguments in [
        "latency -n 100 --plot old",
        "latency -n 100 --hdr-log old",
        "pktgen -n 100 --plot old",
        "pktgen -n 100 --hdr-log old",
        "rfc2544 --sizes 64 --tests throughput --rate 100 --duration 500ms --linger 60s --report old",
        "pktgen -n 100 --capture old",
        "rdma bw -n 1 --capture old",
        "capture -n 100 -w old",
        "selftest --report old",
    ] {
        // With no room for a single byte, as on a full disk.
        let mut limited = Command::new("sh");
        limited.args(["-c", "trap '' XFSZ; ulimit -f 0; exec \"$@\"", "sh"]);
        limited.arg(env!("CARGO_BIN_EXE_enara")).args(arguments.split(' '));
        limited.env("ENARA_MONITOR_DIR", machine.0.path()).current_dir(&machine.0);
        let report = json(&mut limited, 1);
        assert!(report["error"].as_str().unwrap().contains("cannot write"), "{report}");
        assert_eq!(fs::read(&old).unwrap(), OLD, "{arguments}");
        assert_eq!(fs::read_dir(&machine.0).unwrap().count(), 2, "{arguments}");
    }
}

#[test]
fn the_old_file_stays_while_the_new_one_is_written() {
    let (machine, old) = with_old_file();
    let running = machine.start(&format!("{PKTGEN} --capture old --json"), " s  tx");
    assert_eq!(fs::read(&old).unwrap(), OLD);
    let sent = running.stop(Signal::INT, 0)["sent"].as_u64().unwrap();
    assert_eq!(fs::metadata(&old).unwrap().len(), 24 + sent * (16 + 60));
}

#[test]
fn only_their_owner_can_read_captures_and_other_files_keep_their_mode() {
    for command in ["pktgen -n 1 --capture", "rdma bw -n 1 --capture", "capture -n 1 -w"] {
        let (machine, old) = with_old_file();
        let _pktgen = machine.start(PKTGEN, "sending");
        symlink("old", machine.0.path().join("link")).unwrap();
        for name in ["link", "new"] {
            json(&mut machine.enara(&format!("{command} {name}")), 0);
        }
        assert!(machine.0.path().join("link").is_symlink() && fs::read(&old).unwrap() != OLD);
        assert_eq!([mode(&old), mode(&machine.0.path().join("new"))], [0o600; 2]);
    }
    let (machine, old) = with_old_file();
    json(&mut machine.enara("latency -n 10 --plot old"), 0);
    assert!(fs::read(&old).unwrap().starts_with(b"<svg") && mode(&old) == 0o644);
}
