//! enara's side: the loops that a program would write, on the public API.

use anyhow::{Context, Result};
use enara::{Batch, Config, Error, Flow, Packet, Port, Queue};

use crate::case::{Case, Extra, IMIX, Work};
use crate::frames::{self, Expected, HEAD, HEADERS, NUMBER};
use crate::testbed::{self, Driver, Job, RING, Testbed};
use crate::trial::Trial;

pub const NAME: &str = "enara";

/// The default configuration, with the ring depth used for the comparison.
pub fn config() -> Config {
    Config::new().rx_ring(RING).tx_ring(RING)
}

pub fn testbed(config: Config) -> Result<Testbed> {
    let model = testbed::model().build()?;
    let port = Port::open_model(&model.clone().into(), config)?;
    Ok(Testbed::new(model, Ours::new(&port)?))
}

/// Forwarding one frame (`fwd-64-b32`), as a reference for a higher layer's cost in `case`.
pub fn forwarding(case: &str) -> Result<Trial> {
    let mut trials = testbed(config())?.trials("enara-forward", [Case::new(Work::Forward, 64, 32)]);
    let mut trial = trials.remove(0);
    trial.case = case.into();
    Ok(trial)
}

struct Ours {
    queues: Vec<Queue>,
    peer_ports: Vec<u16>,
    /// Its capacity is the burst size.
    batch: Batch,
}

impl Ours {
    fn new(port: &Port) -> Result<Self> {
        let indices = 0..port.info().queues;
        Ok(Self {
            queues: indices
                .clone()
                .map(|index| port.take_queue(index))
                .collect::<Result<_, _>>()?,
            peer_ports: indices.map(|index| peer_port(port, index)).collect::<Result<_>>()?,
            batch: Batch::new(),
        })
    }

    #[inline(always)]
    fn parts(&mut self, job: &Job) -> (&mut Queue, &mut Batch) {
        if self.batch.capacity() != usize::from(job.case.burst) {
            self.batch = Batch::with_capacity(job.case.burst.into());
        }
        (&mut self.queues[job.queue as usize], &mut self.batch)
    }
}

impl Driver for Ours {
    fn peer_ports(&self) -> Vec<u16> {
        self.peer_ports.clone()
    }

    fn run(&mut self, job: &Job) -> usize {
        let (queue, batch) = self.parts(job);
        let moved = match (job.case.work, job.case.extra) {
            (Work::Tx, Extra::Checksums) if job.case.len == IMIX => {
                transmit_mix::<true>(queue, batch, job)
            }
            (Work::Tx, _) if job.case.len == IMIX => transmit_mix::<false>(queue, batch, job),
            (Work::Tx, Extra::Checksums) => transmit::<true>(queue, batch, job),
            (Work::Tx, _) => transmit::<false>(queue, batch, job),
            (Work::Rx, Extra::Nothing) => receive(queue, batch, job, |_| true),
            (Work::Rx, Extra::Checksums) => receive(queue, batch, job, Packet::checksum_verified),
            (Work::Rx, Extra::Read) => receive(queue, batch, job, is_for_us),
            (Work::Forward, Extra::Checksums) => forward::<true>(queue, batch, job),
            (Work::Forward, _) => forward::<false>(queue, batch, job),
        };
        moved.unwrap_or(0)
    }

    fn inspect(&mut self, job: &Job, expected: &mut Expected) -> usize {
        let (queue, batch) = self.parts(job);
        receive(queue, batch, job, |packet| expected.check(packet)).unwrap_or(0)
    }
}

#[inline(never)]
pub fn transmit<const CHECKSUMS: bool>(
    queue: &mut Queue,
    batch: &mut Batch,
    job: &Job,
) -> Result<usize, Error> {
    let len = HEAD.max(job.case.len.into());
    transmit_with::<CHECKSUMS>(queue, batch, job, || (&job.head, len))
}

#[inline(never)]
fn transmit_mix<const CHECKSUMS: bool>(
    queue: &mut Queue,
    batch: &mut Batch,
    job: &Job,
) -> Result<usize, Error> {
    let mut next = 0;
    transmit_with::<CHECKSUMS>(queue, batch, job, || {
        if next >= job.mix.len() {
            next = 0;
        }
        let template = &job.mix[next];
        next += 1;
        (&template.head, template.len.into())
    })
}

#[inline(always)]
fn transmit_with<'a, const CHECKSUMS: bool>(
    queue: &mut Queue,
    batch: &mut Batch,
    job: &Job,
    mut next_frame: impl FnMut() -> (&'a [u8; HEAD], usize),
) -> Result<usize, Error> {
    let (mut number, mut sent) = (job.first_number, 0);
    for _ in 0..job.calls {
        queue.alloc_batch(batch, job.case.burst.into());
        for packet in &mut *batch {
            let (template, len) = next_frame();
            if let Ok(frame) = packet.append_stale(len)
                && let Some(head) = frame.first_chunk_mut::<HEAD>()
            {
                *head = *template;
                head[NUMBER..].copy_from_slice(&number.to_ne_bytes());
                number += 1;
            }
            if CHECKSUMS {
                packet.request_checksums();
            }
        }
        sent += queue.send(batch)?.count();
    }
    Ok(sent)
}

/// Returns how many packets `accept` accepted.
#[inline(never)]
fn receive(
    queue: &mut Queue,
    batch: &mut Batch,
    job: &Job,
    mut accept: impl FnMut(&Packet) -> bool,
) -> Result<usize, Error> {
    let mut accepted = 0;
    for _ in 0..job.calls {
        queue.recv(batch)?;
        accepted += batch.iter().filter(|packet| accept(packet)).count();
        queue.recycle(batch);
    }
    Ok(accepted)
}

/// Whether the frame is UDP over IPv4, to our port.
#[inline(always)]
fn is_for_us(packet: &Packet) -> bool {
    packet.first_chunk::<HEADERS>().is_some_and(|headers| {
        headers[12..14] == [8, 0]
            && headers[23] == 17
            && headers[36..38] == frames::LOCAL_PORT.to_be_bytes()
    })
}

#[inline(never)]
pub fn forward<const CHECKSUMS: bool>(
    queue: &mut Queue,
    batch: &mut Batch,
    job: &Job,
) -> Result<usize, Error> {
    let mut sent = 0;
    for _ in 0..job.calls {
        queue.recv(batch)?;
        for packet in &mut *batch {
            if let ([to, from, ..], _) = packet.as_chunks_mut::<6>() {
                std::mem::swap(to, from);
            }
            if CHECKSUMS {
                packet.request_checksums();
            }
        }
        sent += queue.send(batch)?.count();
    }
    Ok(sent)
}

fn peer_port(port: &Port, queue: usize) -> Result<u16> {
    let predictor = port.predictor();
    let reaches = |&peer_port: &u16| {
        let flow =
            Flow::udp((frames::PEER, peer_port).into(), (frames::LOCAL, frames::LOCAL_PORT).into());
        predictor.queue(flow) == Ok(queue)
    };
    (1024..u16::MAX).find(reaches).with_context(|| format!("no flow reaches queue {queue}"))
}
