//! What the UDP layer adds to a raw frame, and what `enara pktgen` pays for one.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use enara::net::{Host, UdpTemplate};
use enara::{Batch, Error, Port, Queue};
use enara_generator::{FCS, FlowTable, Generator, Marking, Stamp};

use crate::case::{Case, Work};
use crate::frames::{self, Expected, FrameCheck, HEAD, HEADERS, LOCAL, LOCAL_PORT, NUMBER, PEER};
use crate::report::Report;
use crate::testbed::{self, Driver, Job, Shape, Testbed};
use crate::trial::{Mode, Trial};
use crate::{callgrind, dpdk, ours, timing};

const TX: Case = Case::new(Work::Tx, HEAD as u16, 32);
const RX: Case = Case::new(Work::Rx, HEAD as u16, 32);
const PAYLOAD: usize = HEAD - HEADERS;
const FIRST_FLOW: u16 = 49152;
const FLOWS: u16 = 256;
/// The most instructions that the layer may add to a packet.
const GATE: f64 = 40.0;

/// The ways to make a frame, other than the plain one of `ours`.
#[derive(Clone, Copy)]
enum Layer {
    /// A raw frame that asks for the same checksums as a datagram does.
    Checksums,
    Udp,
    Pktgen,
    /// pktgen with ranges of addresses and ports, a VLAN tag and a DSCP.
    Streams,
}

impl Layer {
    fn name(self) -> &'static str {
        match self {
            Self::Checksums => "checksums",
            Self::Udp => "udp",
            Self::Pktgen => "pktgen",
            Self::Streams => "streams",
        }
    }

    fn trials<const N: usize>(self, cases: [Case; N]) -> Result<Vec<Trial>> {
        let model = testbed::model().build()?;
        let port = Port::open_model(&model.clone().into(), ours::config())?;
        let host = Host::new(&port, [format!("{LOCAL}/24").parse()?], [])?;
        let template =
            host.udp_template(LOCAL_PORT, (PEER, LOCAL_PORT).into(), [2, 0, 0, 0, 0, 2])?;
        let flows = FIRST_FLOW..=FIRST_FLOW + FLOWS - 1;
        let sizes = [(HEAD + FCS) as u16];
        let generator = match self {
            Self::Streams => Generator::of_table(ranges(&host), &sizes, 0),
            _ => Generator::new(template.clone(), &sizes, flows, 0),
        };
        let (queue, batch) = (port.take_queue(0)?, Batch::new());
        let program = Program { layer: self, queue, batch, host, template, generator };
        Ok(Testbed::new(model, program).trials(self.name(), cases))
    }
}

/// As many flows as the plain generator has, in which every address and port varies.
fn ranges(host: &Host) -> FlowTable {
    let end = |network, digits: u16| {
        SocketAddr::from((Ipv4Addr::new(198, network, 0, digits as u8 % 4), 1 + digits / 4))
    };
    let flows: Vec<_> = (0..FLOWS).map(|flow| [end(18, flow % 16), end(19, flow / 16)]).collect();
    let marking = Marking { tag: Some(7), dscp: 46, ..Marking::default() };
    FlowTable::new(host.mac(), [2, 0, 0, 0, 0, 2], marking, FIRST_FLOW, &flows)
}

pub fn run() -> Result<Report> {
    let mut report = Report::default();
    report.add(callgrind::instructions(|| {
        let mut trials = ours::testbed(ours::config())?.trials(ours::NAME, [TX, RX]);
        trials.extend(Layer::Checksums.trials([TX])?);
        trials.extend(Layer::Udp.trials([TX, RX])?);
        trials.extend(Layer::Pktgen.trials([TX])?);
        trials.extend(Layer::Streams.trials([TX])?);
        Ok(trials)
    })?);
    for (case, raw) in [(TX, Layer::Checksums.name()), (RX, ours::NAME)] {
        let cost = |subject| report.value(&case.to_string(), subject, Mode::Instructions.metric());
        let added = cost(Layer::Udp.name())? - cost(raw)?;
        report.gate(&format!("what UDP adds to {case}"), added, GATE);
    }
    Ok(report)
}

/// Building and sending pktgen's frames, against DPDK's bare transmit.
pub fn pktgen() -> Result<Report> {
    let mut trials = Layer::Pktgen.trials([TX])?;
    trials.extend(Layer::Streams.trials([TX])?);
    trials.extend(dpdk::testbed(Shape::Standard)?.trials(dpdk::NAME, [TX]));
    let mut report = Report::default();
    report.add(timing::ticks(&mut trials, &[Mode::Warm, Mode::Cold], timing::TURNS)?);
    Ok(report)
}

struct Program {
    layer: Layer,
    queue: Queue,
    batch: Batch,
    host: Host,
    template: UdpTemplate,
    generator: Generator,
}

impl Driver for Program {
    fn run(&mut self, job: &Job) -> usize {
        let moved = match (job.case.work, self.layer) {
            (Work::Rx, _) => self.receive(job, |datagram| datagram.payload().len() == PAYLOAD),
            (_, Layer::Checksums) => ours::transmit::<true>(&mut self.queue, &mut self.batch, job),
            (_, Layer::Udp) => self.transmit(job),
            (_, Layer::Pktgen | Layer::Streams) => self.generate(job),
        };
        moved.unwrap_or(0)
    }

    fn inspect(&mut self, job: &Job, expected: &mut Expected) -> usize {
        self.receive(job, |datagram| expected.check(datagram.packet())).unwrap_or(0)
    }

    fn frame_check(&self) -> Option<FrameCheck> {
        Some(match self.layer {
            Layer::Checksums | Layer::Udp => |frame, number| {
                valid_payload(frame).is_some_and(|it| it.ends_with(&number.to_ne_bytes()))
            },
            Layer::Pktgen | Layer::Streams => |frame, number| {
                valid_payload(frame).and_then(Stamp::read).is_some_and(|stamp| {
                    let flow = u64::from(stamp.flow.wrapping_sub(FIRST_FLOW));
                    stamp.sequence * u64::from(FLOWS) + flow == u64::from(number)
                })
            },
        })
    }
}

impl Program {
    #[inline(never)]
    fn transmit(&mut self, job: &Job) -> Result<usize, Error> {
        let (mut number, mut sent) = (job.first_number, 0);
        for _ in 0..job.calls {
            self.queue.alloc_batch(&mut self.batch, job.case.burst.into());
            for packet in &mut self.batch {
                if let Ok(payload) = self.template.write(packet, PAYLOAD) {
                    payload[NUMBER - HEADERS..].copy_from_slice(&number.to_ne_bytes());
                    number += 1;
                }
            }
            sent += self.queue.send(&mut self.batch)?.count();
        }
        Ok(sent)
    }

    #[inline(never)]
    fn generate(&mut self, job: &Job) -> Result<usize, Error> {
        let mut sent = 0;
        for _ in 0..job.calls {
            // Frames that were not built show as missing.
            let _ =
                self.generator.fill(&mut self.queue, &mut self.batch, job.case.burst.into(), 0, 1);
            sent += self.queue.send(&mut self.batch)?.count();
        }
        Ok(sent)
    }

    #[inline(never)]
    fn receive(
        &mut self,
        job: &Job,
        mut accept: impl FnMut(enara::net::Datagram<'_>) -> bool,
    ) -> Result<usize, Error> {
        let mut accepted = 0;
        for _ in 0..job.calls {
            self.host
                .recv(&mut self.queue, &mut self.batch, |it| accepted += usize::from(accept(it)))?;
        }
        Ok(accepted)
    }
}

/// The payload of a frame that has the right size and valid checksums.
fn valid_payload(frame: &[u8]) -> Option<&[u8]> {
    frames::valid_payload(frame).filter(|_| frame.len() == HEAD)
}
