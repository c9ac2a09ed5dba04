//! `enara rdma run`: what the program is given. The lab runs real verbs programs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, geteuid};

use crate::common::{Running, enara, json};

const LIST: &str = "ls /sys/class/infiniband";

fn run(arguments: &str, temporary: &Path) -> Command {
    let mut command = enara(&format!("rdma run {arguments}"));
    command.env("TMPDIR", temporary).env("XDG_CACHE_HOME", temporary.join("cache"));
    command
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_program_gets_the_device_and_the_library_and_keeps_its_own_settings() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = run("--address 192.0.2.1/24 --mtu 9k printenv", folder.path());
    command.args(["ENARA_DEVICE", "FI_PROVIDER", "LD_PRELOAD"]).env("FI_PROVIDER", "verbs");
    let printed =
        printed(command.env("ENARA_DEVICE", "udp,mtu=1500").env("LD_PRELOAD", "libm.so.6"));
    let start = "udp,mtu=1500,address=192.0.2.1/24,mtu=9000\nverbs\nlibm.so.6:";
    let library = printed.strip_prefix(start).unwrap().split(':').next().unwrap();
    assert!(Path::new(library).starts_with(&folder) && library.ends_with("/libenara_verbs.so"));

    // One that is damaged is replaced.
    fs::remove_file(library).unwrap();
    fs::write(library, "").unwrap();
    assert_eq!(self::printed(&mut run(LIST, folder.path())), "enara0\n");
    let elsewhere = folder.path().join("a library.so");
    fs::rename(library, &elsewhere).unwrap();
    let mut command = run("--library", folder.path());
    assert_eq!(self::printed(command.arg(elsewhere).args(LIST.split(' '))), "enara0\n");
}

#[test]
fn nothing_is_loaded_from_a_folder_that_others_can_write() {
    let folder = tempfile::tempdir().unwrap();
    let (open, cache) = (
        folder.path().join(format!("enara-verbs-{}", geteuid().as_raw())),
        folder.path().join("cache"),
    );
    fs::create_dir(&open).unwrap();
    fs::set_permissions(&open, Permissions::from_mode(0o777)).unwrap();
    fs::write(&cache, "").unwrap();
    let refusal = run("true", folder.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("TMPDIR"), "{refusal:?}");

    fs::remove_file(&cache).unwrap();
    let preloads = printed(&mut run("printenv LD_PRELOAD", folder.path()));
    assert!(preloads.trim().split(':').all(|path| Path::new(path).starts_with(&cache)));
    assert_eq!(fs::read_dir(open).unwrap().count(), 0);
}

#[test]
fn the_monitors_folder_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    printed(&mut run("true", folder.path()));
    assert!(!folder.path().join(format!("enara-{}", geteuid().as_raw())).exists());
}

#[test]
fn its_status_is_the_programs() {
    let folder = tempfile::tempdir().unwrap();
    for flag in ["", "--expect-use"] {
        let mut command = run(&format!("{flag} -- sh -c"), folder.path());
        assert_eq!(command.arg("exit 7").output().unwrap().status.code(), Some(7));
    }
}

#[test]
fn a_watched_program_gets_the_commands_signals() {
    let folder = tempfile::tempdir().unwrap();
    let script = "trap 'echo {}; exit 9' TERM; echo ready >&2; read line";
    let mut watched = Running::start(run("--expect-use -- sh -c", folder.path()).arg(script));
    watched.wait_for("ready");
    watched.signal(Signal::TERM);
    watched.report(9);
}

#[test]
fn what_is_missing_comes_with_a_remedy() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, status, remedy) in [
        ("--library nowhere true", 1, "leave out --library"),
        ("no-such-program", 1, "check its name"),
        ("--expect-use no-such-program", 1, "check its name"),
        ("--expect-use true", 1, "never opened the RDMA device"),
        ("-d verbs true", 2, "choose udp"),
        ("-d udp,address=here true", 2, "address=192.0.2.1/24"),
    ] {
        let output = run(arguments, folder.path()).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(remedy), "{output:?}");
    }
    assert!(json(&mut enara("rdma run"), 2)["error"].as_str().unwrap().contains("PROGRAM"));
}
