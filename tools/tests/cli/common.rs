//! Runs the built `enara` command.

use std::io::{BufRead, BufReader, Lines};
use std::net::Ipv4Addr;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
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

/// A loopback address that no other test, in this process or another, has.
pub fn new_address() -> Ipv4Addr {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let nth = NEXT.fetch_add(1, Ordering::Relaxed);
    Ipv4Addr::from_bits(0x7f40_0000 | (std::process::id() & 0xffff) << 6 | nth)
}

/// Waits for `child` to exit by itself.
#[track_caller]
pub fn exit_code(child: &mut Child) -> i32 {
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < Duration::from_secs(120) {
        thread::sleep(Duration::from_millis(5));
    }
    let _ = child.kill();
    child.wait().unwrap().code().expect("the command did not end")
}

/// A command in the background. It is killed when dropped.
pub struct Running {
    pub child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { log: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Starts `command`, and waits until it prints `text`.
    #[track_caller]
    pub fn until(command: &mut Command, text: &str) -> Self {
        let mut running = Self::start(command);
        running.wait_for(text);
        running
    }

    /// The next line of standard error that has `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        let line = self.log.by_ref().map(Result::unwrap).find(|line| line.contains(text));
        line.unwrap_or_else(|| panic!("{text:?} was never printed"))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the end, checks the exit status, and returns what `--json` printed.
    #[track_caller]
    pub fn report(mut self, status: i32) -> Value {
        let stdout = self.child.stdout.take().unwrap();
        let report = thread::spawn(|| serde_json::from_reader(stdout));
        let code = exit_code(&mut self.child);
        let report: Value = report.join().unwrap().unwrap();
        assert_eq!(code, status, "{report}");
        report
    }

    #[track_caller]
    pub fn stop(self, signal: Signal, status: i32) -> Value {
        self.signal(signal);
        self.report(status)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
