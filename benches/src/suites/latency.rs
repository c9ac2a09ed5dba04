//! The driver's share of a round trip: receiving one frame, swapping its addresses and sending it,
//! on a pinned core.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use enara::{Batch, Port};

use crate::case::{Case, Work};
use crate::frames::{Expected, Frames};
use crate::report::{Figure, Report};
use crate::testbed::{self, Job};
use crate::trial::{Meter, Mode};
use crate::{cpu, ours};

const SAMPLES: u32 = 100_000;
const PERCENTILES: [(&str, f64); 3] = [("p50_ns", 0.5), ("p99_ns", 0.99), ("p999_ns", 0.999)];

pub fn run() -> Result<Report> {
    let model = testbed::model().build()?;
    let mut queue = Port::open_model(&model.clone().into(), ours::config())?.take_queue(0)?;
    cpu::pin(0)?;
    let (mut report, mut batch, ticks_per_ns) = (Report::default(), Batch::new(), ticks_per_ns());
    for (len, mode, caches) in [64, 1500]
        .into_iter()
        .flat_map(|len| [(len, Mode::Warm, "warm"), (len, Mode::Cold, "cold")])
    {
        let mut frames = Frames::new(len, 1024)?;
        let job = Job::new(&frames, Case::new(Work::Forward, len, 1), 1, 0);
        let mut samples = Vec::new();
        for number in 0..SAMPLES {
            model.deliver(frames.numbered(number));
            testbed::step(&model)?;
            let mut meter = Meter::new(mode);
            let echo = &mut || ours::forward::<false>(&mut queue, &mut batch, &job).unwrap_or(0);
            ensure!(
                meter.measure(|| model.written_in_last_step(), echo) == 1,
                "no frame was echoed"
            );
            samples.push(meter.ticks / ticks_per_ns);
            testbed::step(&model)?;
            Expected::whole(frames.clone().with_macs_swapped(), number..number + 1)
                .sent_by(&model)?;
        }
        samples.sort_by(f64::total_cmp);
        report.add(PERCENTILES.map(|(metric, share)| {
            let nanoseconds = samples[(share * samples.len() as f64) as usize];
            Figure::new(&format!("echo-{len}-{caches}"), ours::NAME, metric, nanoseconds)
        }));
    }
    Ok(report)
}

fn ticks_per_ns() -> f64 {
    let (nanoseconds, ticks) = cpu::time(&mut || {
        let start = Instant::now();
        std::thread::sleep(Duration::from_millis(100));
        start.elapsed().as_nanos() as usize
    });
    ticks / nanoseconds as f64
}
