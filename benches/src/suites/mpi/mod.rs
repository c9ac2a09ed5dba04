//! Open MPI's round trip on `udp`, through UCX and our library, against its own TCP transport.
//!
//! The links are those of [`network`](super::network). `benches/run` puts the programs on the PATH.

use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::network::link::{CLIENT, Impairment, Link, SERVER};
use crate::ends::spin;
use crate::report::{Figure, Report};
use crate::timing::percentiles;
use crate::{cpu, namespaces};

const AGENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/suites/mpi/ssh");

const SUBJECTS: [(&str, &str); 2] = [
    ("enara", "--mca pml ucx enara rdma run --expect-use --"),
    ("tcp", "--mca pml ob1 --mca btl self,tcp"),
];

/// A name, the link, a message's length, the trips in a turn, and the gate on our figure over TCP's.
const CASES: [(&str, Impairment, usize, usize, &str, f64); 4] = [
    ("echo-8", Impairment::None, 8, 10_000, "p50_ns", 1.0),
    ("echo-1m", Impairment::None, 1 << 20, 200, "p50_ns", 1.25),
    ("echo-8-loss", Impairment::Loss, 8, 3_000, "p99_ns", 0.05),
    ("echo-64k-loss", Impairment::Loss, 64 << 10, 500, "p99_ns", 0.05),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the cases whose names contain this, such as loss.
    filter: Option<String>,
    /// The jobs of each subject, which alternate.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    turns: u16,
}

pub fn run(arguments: &Arguments) -> Result<Report> {
    let mut all = Report::default();
    for (case, impairment, len, trips, metric, gate) in CASES {
        if arguments.filter.as_ref().is_some_and(|filter| !case.contains(filter)) {
            continue;
        }
        let (link, thread, done) =
            (Link { pair: 0, mtu: 1500, impairment }, OnceLock::new(), OnceLock::new());
        let server = || {
            link.set_up_server().and_then(|()| namespaces::ip("link set lo up"))?;
            let _ = thread.set(std::fs::read_link("/proc/thread-self")?);
            done.wait();
            Ok(())
        };
        let client = || {
            link.set_up_client().and_then(|()| namespaces::ip("link set lo up"))?;
            let thread = spin(|| Ok(thread.get()))?.to_string_lossy();
            let mut samples = SUBJECTS.map(|_| Vec::new());
            for turn in 0..2 * usize::from(arguments.turns) {
                samples[turn % 2].extend(job(SUBJECTS[turn % 2].1, &thread, len, trips)?);
            }
            let mut report = Report::default();
            for ((subject, _), samples) in SUBJECTS.into_iter().zip(samples) {
                report.add(percentiles(case, subject, samples));
            }
            Ok(report)
        };
        all.add(namespaces::run(1, client, server, || _ = done.set(()))?.into_figures());
        let ratio = all.value(case, "enara", metric)? / all.value(case, "tcp", metric)?;
        all.add([Figure::new(case, "enara", "ratio", ratio)]);
        all.gate(&format!("the ratio of {case}"), ratio, gate);
    }
    Ok(all)
}

fn job(options: &str, server_thread: &str, len: usize, trips: usize) -> Result<Vec<Duration>> {
    let [client, server] = [CLIENT, SERVER].map(std::net::Ipv4Addr::from);
    let line =
        format!("--allow-run-as-root --bind-to none -n 2 --host {client},{server} {options}");
    let output = Command::new("timeout")
        .args(["120", "mpirun", "--mca", "plm_ssh_agent", AGENT])
        .args(line.split(' '))
        .args(["mpi-echo", &len.to_string(), &trips.to_string()])
        .env("SERVER_THREAD", server_thread)
        .env("SERVER_CORE", cpu::CORES[1].to_string())
        .output()
        .context("cannot run mpirun")?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let times: Vec<_> = printed.lines().flat_map(str::parse).map(Duration::from_nanos).collect();
    ensure!(output.status.success() && times.len() == trips, "the job failed: {output:?}");
    Ok(times)
}
