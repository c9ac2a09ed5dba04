//! Runs Linux's packetdrill scripts, which the lab fetches.
//!
//! `packetdrill linux FOLDER` runs them on the kernel, to prove the interpreter.
//! `packetdrill ours FOLDER` runs them on our TCP.

mod interpreter;
mod linux;
mod ours;
mod packet;
mod script;
mod target;
mod verdicts;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs, thread};

use linux::Linux;
use ours::Ours;
use script::Script;
use verdicts::{DIFFERENCES, INAPPLICABLE, LINUX_FAULTS};

/// The kernel runs in real time, so a busy machine can spoil a run.
const TRIES: usize = 10;
/// The runs on the kernel mostly sleep.
const AT_ONCE: usize = 4;

struct Case {
    name: String,
    script: Script,
    ipv6: bool,
}

impl Case {
    fn load(folder: &str, name: &str, ipv6: bool) -> Self {
        let text = fs::read_to_string(Path::new(folder).join(format!("tcp_{name}.pkt"))).unwrap();
        Self { name: name.into(), script: Script::parse(&text).expect(name), ipv6 }
    }

    /// Scripts expect an MSS of 1,460 in both versions.
    fn mtu(&self) -> u16 {
        self.script.mtu.unwrap_or(if self.ipv6 { 1520 } else { 1500 })
    }

    fn version(&self) -> &str {
        if self.ipv6 { "ipv6" } else { "ipv4" }
    }

    /// Whether it passes on the kernel, which gets a new namespace for each try.
    fn passes_on_linux(&self, folder: &str) -> bool {
        let mut command = Command::new("unshare");
        command.arg("--net").arg(env::current_exe().unwrap());
        command.args(["linux", folder, &self.name, self.version()]);
        (0..TRIES).any(|_| command.status().unwrap().success())
    }

    /// Whether our TCP passes it, or differs just where the table says.
    fn is_as_listed(&self) -> bool {
        let target = Ours::new(&self.script, self.ipv6, self.mtu());
        let departure = interpreter::run(&self.script, self.ipv6, target).err();
        let listed = DIFFERENCES.iter().find(|it| it.0 == self.name);
        let is_as_listed = departure.as_ref().map(|it| it.0) == listed.map(|it| it.1);
        if !is_as_listed {
            println!("{} {}: {departure:?}, but listed as {listed:?}", self.name, self.version());
        }
        is_as_listed
    }
}

fn cases(folder: &str) -> Vec<Case> {
    let files = fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name());
    let mut files: Vec<_> = files.map(|it| it.into_string().unwrap()).collect();
    files.retain(|file| file.ends_with(".pkt"));
    files.sort();
    let total = files.len();
    files.retain(|file| !INAPPLICABLE.iter().any(|part| file.contains(part)));
    println!("{} of {total} scripts apply", files.len());
    let names = files.iter().map(|file| &file["tcp_".len()..file.len() - ".pkt".len()]);
    let all = names.flat_map(|name| [false, true].map(|ipv6| Case::load(folder, name, ipv6)));
    let cases: Vec<_> =
        all.filter(|it| it.script.ipv6.is_none_or(|only| only == it.ipv6)).collect();
    assert!(!cases.is_empty());
    for (name, ..) in DIFFERENCES {
        assert!(cases.iter().any(|case| case.name == *name), "{name} is listed and does not run");
    }
    cases
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let failures = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["ours", folder] => cases(folder).iter().filter(|case| !case.is_as_listed()).count(),
        ["linux", folder] => {
            let cases = cases(folder);
            let work = |first| {
                let share = cases.iter().skip(first).step_by(AT_ONCE);
                let failed = share.filter(|case| !case.passes_on_linux(folder));
                failed.inspect(|case| println!("FAILED: {} {}", case.name, case.version())).count()
            };
            thread::scope(|scope| {
                let workers = Vec::from_iter((0..AT_ONCE).map(|it| scope.spawn(move || work(it))));
                workers.into_iter().map(|worker| worker.join().unwrap()).sum()
            })
        }
        ["linux", folder, name, version] => {
            let case = Case::load(folder, name, version == "ipv6");
            let defaults = fs::read_to_string(Path::new(folder).join("defaults.sh")).unwrap();
            let target = Linux::new(&case.script, &defaults, case.mtu());
            let departure = interpreter::run(&case.script, case.ipv6, target).err();
            let is_fault = |(line, how): (usize, String)| {
                let is_excused = LINUX_FAULTS.contains(&(name, line));
                let excuse = if is_excused { ", a known fault of Linux's" } else { "" };
                println!("{name} {version}:{line}: {how}{excuse}");
                !is_excused
            };
            departure.is_some_and(is_fault).into()
        }
        _ => panic!("usage: packetdrill linux|ours FOLDER"),
    };
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
