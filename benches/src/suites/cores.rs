//! Two cores with a queue each, against one.
//!
//! The model serves one queue at a time, so the cores run in lockstep: the model is stepped, and
//! then both send at once. In other rounds each sends alone.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::{hint, thread};

use anyhow::{Result, ensure};
use enara::{Batch, Port, Queue};
use enara_model::Model;

use crate::case::{Case, Work};
use crate::frames::Frames;
use crate::report::{Figure, Report};
use crate::testbed::{self, Job, ROUND};
use crate::timing::median;
use crate::{cpu, ours};

const TX: Case = Case::new(Work::Tx, 64, 32);
const ROUNDS: usize = 3000;

/// One core's ticks per packet.
#[derive(Default)]
struct Samples {
    alone: Vec<f64>,
    together: Vec<f64>,
}

/// Releases two threads at the same moment, which a sleeping barrier cannot do.
#[derive(Default)]
#[repr(align(128))]
struct SpinBarrier(AtomicUsize);

impl SpinBarrier {
    fn wait(&self) {
        let both = (self.0.fetch_add(1, SeqCst) | 1) + 1;
        while self.0.load(SeqCst) < both {
            hint::spin_loop();
        }
    }

    /// Disables the barrier, so that a thread that fails does not hang the other.
    fn abandon(&self) {
        self.0.store(usize::MAX / 2, SeqCst);
    }
}

pub fn run() -> Result<Report> {
    let model = testbed::model().build()?;
    let port = Port::open_model(&model.clone().into(), ours::config().queues(2))?;
    let (barrier, (results, outcomes)) = (SpinBarrier::default(), channel());
    let queues = [port.take_queue(0)?, port.take_queue(1)?];
    thread::scope(|scope| {
        for queue in queues {
            let (model, barrier, results) = (&model, &barrier, results.clone());
            scope.spawn(move || {
                results.send(poll(queue, model, barrier).inspect_err(|_| barrier.abandon()))
            });
        }
    });
    let (mut alone, mut together) = (0.0, 0.0);
    for samples in outcomes.try_iter() {
        let samples = samples?;
        alone += 0.5 / median(samples.alone);
        together += 1.0 / median(samples.together);
    }
    let mut report = Report::default();
    report.add([
        Figure::new("tx-one-core", ours::NAME, "ticks", 1.0 / alone),
        Figure::new("tx-two-cores", ours::NAME, "ticks", 2.0 / together),
        Figure::new("tx-two-cores", ours::NAME, "speed_up", together / alone),
    ]);
    Ok(report)
}

fn poll(mut queue: Queue, model: &Model, barrier: &SpinBarrier) -> Result<Samples> {
    const BOTH: usize = 2;
    let own = queue.index();
    cpu::pin(own)?;
    let job = Job::new(&Frames::new(TX.len, 1024)?, TX, ROUND, 0);
    let (mut batch, mut samples) = (Batch::new(), Samples::default());
    // Both threads draw the same random turns. A fixed order would give each kind of turn a
    // different cache state.
    let mut turns = fastrand::Rng::with_seed(1);
    for _ in 0..ROUNDS {
        let turn = turns.usize(..=BOTH);
        barrier.wait();
        if turn == own || turn == BOTH {
            let send = &mut || ours::transmit::<false>(&mut queue, &mut batch, &job).unwrap_or(0);
            let (sent, ticks) = cpu::time(send);
            ensure!(sent == ROUND, "{sent} packets of {ROUND} were sent");
            let samples = if turn == BOTH { &mut samples.together } else { &mut samples.alone };
            samples.push(ticks / ROUND as f64);
        }
        barrier.wait();
        if own == 0 {
            testbed::step(model)?;
            let (mut seen, wanted) = (0, if turn == BOTH { 2 * ROUND } else { ROUND });
            model.drain_sent(|frame| seen += usize::from(frame.len() == usize::from(TX.len)));
            ensure!(seen == wanted, "the model did not send every frame");
        }
    }
    Ok(samples)
}
