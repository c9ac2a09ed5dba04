//! Start-up time, memory, and how long a reset or a resize pauses a queue.
//!
//! The model runs in virtual time, so the device's own delays are excluded. Its CPU time is
//! included, so these are upper bounds on the driver's share.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use enara::{Batch, Config, Port};
use enara_model::Model;

use crate::case::{Case, Work};
use crate::frames::{Expected, Frames};
use crate::report::{Figure, Report};
use crate::testbed::{self, Job};
use crate::timing::median;
use crate::{cpu, ours};

const MICROSECONDS: &str = "microseconds";
const MAX_PAUSE: f64 = 1000.0;
const PAUSES: usize = 201;
const STARTS: usize = 11;
const MAX_QUEUES: usize = 32;

pub fn run() -> Result<Report> {
    cpu::pin(0)?;
    let mut report = Report::default();
    report.add(memory()?); // First, while the heap has nothing to reuse.
    for queues in [1, MAX_QUEUES] {
        report.add([Figure::new(
            &format!("open-{queues}"),
            ours::NAME,
            MICROSECONDS,
            open(queues)?,
        )]);
    }
    let reset = pause(|port, _| port.reset())?;
    let resize = pause(|port, turn| port.reconfigure(|it| it.rx_ring([512, 1024][turn % 2])))?;
    for (case, micros) in [("reset", reset), ("resize", resize)] {
        report.add([Figure::new(case, ours::NAME, MICROSECONDS, micros)]);
        report.gate(&format!("the pause of a {case} in microseconds"), micros, MAX_PAUSE);
    }
    Ok(report)
}

fn model() -> Result<Model> {
    Ok(testbed::model().virtual_time().build()?)
}

fn open(queues: usize) -> Result<f64> {
    let samples = (0..STARTS).map(|_| {
        let (model, start) = (model()?, Instant::now());
        let _port = Port::open_model(&model.into(), Config::new().queues(queues))?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    });
    Ok(median(samples.collect::<Result<_>>()?))
}

/// What each queue adds to the resident set, and the packet buffers that are most of it.
fn memory() -> Result<[Figure; 2]> {
    let (model, before) = (model()?, resident_kib()?);
    let port = Port::open_model(&model.into(), Config::new().queues(MAX_QUEUES))?;
    let all = (resident_kib()? - before) / MAX_QUEUES as f64;
    let buffers = port.info().buffers as f64 / MAX_QUEUES as f64;
    Ok([("resident_kib", all), ("buffers", buffers)]
        .map(|(metric, value)| Figure::new("per-queue", ours::NAME, metric, value)))
}

pub fn resident_kib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(line.context("the kernel does not say how much memory is in use")?.trim().parse()?)
}

/// From the start of `change` until the queue has filled its new Rx ring and sent a frame.
fn pause(change: impl Fn(&Port, usize) -> Result<(), enara::Error>) -> Result<f64> {
    const LONE: Case = Case::new(Work::Tx, 64, 1);
    let model = model()?;
    let port = Port::open_model(&model.clone().into(), Config::new())?;
    let (mut queue, mut batch) = (port.take_queue(0)?, Batch::new());
    let frames = Frames::new(LONE.len, 1024)?;
    let job = Job::new(&frames, LONE, 1, 0);
    let samples = (0..PAUSES).map(|turn| {
        let start = Instant::now();
        change(&port, turn)?;
        queue.recv(&mut batch)?;
        let sent = ours::transmit::<false>(&mut queue, &mut batch, &job)?;
        let micros = start.elapsed().as_secs_f64() * 1e6;
        ensure!(sent == 1, "the queue did not resume");
        testbed::step(&model)?;
        Expected::head_of(frames.clone(), false, 0..1).sent_by(&model)?;
        port.tick(); // The watchdog frees the old rings.
        Ok(micros)
    });
    Ok(median(samples.collect::<Result<_>>()?))
}
