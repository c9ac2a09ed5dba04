//! The cost of a pipelined call at each end, on two joined models that are stepped between the
//! timed calls.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use enara::Port;
use enara_model::Model;
use enara_rdma::Endpoint;
use enara_rpc::{Channel, Config, Server};

use super::hosts::echo_server;
use crate::report::{Figure, Report};
use crate::trial::{Meter, Mode, Trial};
use crate::{callgrind, ours, testbed, timing};

const DEPTH: usize = 32;
const MTU: usize = 4200;
const ENDS: [&str; 2] = ["enara-client", "enara-server"];
/// The length of a body, and the most instructions that a call may cost either end.
const CASES: [(usize, f64); 3] = [(32, 1040.0), (64, 1100.0), (1024, 3700.0)];

pub fn run() -> Result<Report> {
    let mut report = Report::default();
    report.add(callgrind::instructions(trials)?);
    let ticks = timing::ticks(&mut trials()?, &[Mode::Warm], timing::TURNS)?;
    report.add(ticks.into_iter().map(|figure| Figure { metric: "ticks".into(), ..figure }));
    for ((len, gate), end) in CASES.into_iter().flat_map(|case| ENDS.map(|end| (case, end))) {
        let instructions = report.value(&name(len), end, Mode::Instructions.metric())?;
        report.gate(&format!("the instructions of {end} in {}", name(len)), instructions, gate);
    }
    Ok(report)
}

fn name(len: usize) -> String {
    format!("echo-{len}-d{DEPTH}")
}

fn trials() -> Result<Vec<Trial>> {
    let mut trials = vec![ours::forwarding(&name(CASES[0].0))?];
    for (len, _) in CASES {
        let ends = Rc::new(RefCell::new(Ends::new(len)?));
        // The rings wrap about once in the laps of a turn.
        let lap = testbed::RING / 4 / (len * DEPTH).div_ceil(MTU);
        trials.extend(ENDS.into_iter().enumerate().map(|(end, subject)| {
            let ends = ends.clone();
            Trial::new(name(len), subject, lap, move |meter| ends.borrow_mut().round(end, meter))
        }));
    }
    Ok(trials)
}

struct Ends {
    model: Model,
    channel: Channel,
    server: Server,
    body: Vec<u8>,
}

impl Ends {
    fn new(len: usize) -> Result<Self> {
        let (model, far) = testbed::model().join(testbed::model())?;
        let open = |model: &Model, address: &str| -> Result<Config> {
            let port = enara::Config::new().mtu(MTU).rx_ring(testbed::RING);
            let port = Port::open_model(&model.clone().into(), port)?;
            let endpoint =
                Endpoint::on_port(&port, enara_rdma::Config::new().address(address.parse()?))?;
            // Never time out: the other trials run in between, and callgrind is slow.
            Ok(Config::new().peer_timeout(Duration::from_secs(3600)).endpoint(endpoint)?)
        };
        let server = echo_server("192.0.2.2:7".parse()?, &open(&far, "192.0.2.2/24")?)?;
        let channel = Channel::open(server.address(), &open(&model, "192.0.2.1/24")?)?;
        Ok(Self { model, channel, server, body: vec![7; len] })
    }

    /// From the first start to the last reply. Only the calls of end number `end` are measured.
    fn round(&mut self, end: usize, meter: &mut Meter) -> Result<()> {
        let Self { model, channel, server, body } = self;
        meter.measure_if(end == 0, &mut || {
            (0..DEPTH).try_for_each(|_| channel.start("echo", body).map(drop))?;
            channel.flush();
            Ok(0)
        })?;
        while channel.in_flight() > 0 {
            model.step();
            meter.measure_if(end == 1, &mut || Ok(server.poll()?.into()))?;
            model.step();
            meter.measure_if(end == 0, &mut || {
                while channel.in_flight() > 0
                    && let Some(reply) = channel.poll()
                {
                    ensure!(reply.body()? == body, "a reply was not the echo of its call");
                }
                Ok(0)
            })?;
        }
        meter.packets += DEPTH;
        model.violations().first().map_or(Ok(()), |violation| bail!("{violation}"))
    }
}
