//! The cost of a request and its reply at each end, on two joined models in virtual time.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use enara::Port;
use enara::net::Host;
use enara::tcp::{Config, Ready, Stack, Stream};
use enara_model::Model;

use crate::report::{Figure, Report};
use crate::suites::control::resident_kib;
use crate::trial::{Meter, Mode, Trial};
use crate::{callgrind, ours, testbed, timing};

const ENDS: [&str; 2] = ["enara-client", "enara-server"];
const MESSAGE: [u8; 200] = [7; _];
const BURST: usize = 32;
const ONE_WAY: Duration = Duration::from_micros(10);
/// One port has too few source ports to be dialled from.
const PORTS: [u16; 4] = [7, 8, 9, 10];

/// The most instructions for either end, with one connection and with a burst of them busy.
const GATES: [(usize, f64); 2] = [(1, 3100.0), (BURST, 2700.0)];

#[derive(clap::Args)]
pub struct Arguments {
    /// The idle connections in the last case.
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=200_000))]
    idle: u32,
}

pub fn run(&Arguments { idle }: &Arguments) -> Result<Report> {
    let (mut report, idle) = (Report::default(), idle as usize);
    report.add(callgrind::instructions(|| Ok(trials(idle)?.0))?);
    let (mut trials, bytes) = trials(idle)?;
    let ticks = timing::ticks(&mut trials, &[Mode::Warm], timing::TURNS)?;
    report.add(ticks.into_iter().map(|figure| Figure { metric: "ticks".into(), ..figure }));
    report.add([Figure::new(&name(1, idle), ENDS[0], "bytes_each", bytes)]);
    report.gate("the bytes of an idle connection", bytes, 1024.0);
    for end in ENDS {
        let cost = |report: &Report, busy, idle| {
            report.value(&name(busy, idle), end, Mode::Instructions.metric())
        };
        for (busy, most) in GATES {
            report.gate(
                &format!("the instructions of {end} in {}", name(busy, 0)),
                cost(&report, busy, 0)?,
                most,
            );
        }
        let added = cost(&report, 1, idle)? / cost(&report, 1, 0)? - 1.0;
        report.gate(
            &format!("the percentage that idle connections add to {end}"),
            100.0 * added,
            5.0,
        );
    }
    Ok(report)
}

fn name(busy: usize, idle: usize) -> String {
    format!("echo-200-c{busy}") + &if idle > 0 { format!("-idle-{idle}") } else { String::new() }
}

/// The trials, and the resident bytes of one end of an idle connection.
fn trials(idle: usize) -> Result<(Vec<Trial>, f64)> {
    let (mut few, mut many) = (Ends::new()?, Ends::new()?);
    few.open(BURST)?;
    many.open(testbed::RING)?; // So that every buffer in the rings has been touched.
    let before = resident_kib()?;
    many.open(idle)?;
    let bytes = 1024.0 * (resident_kib()? - before) / (2 * idle) as f64;
    let [few, many] = [few, many].map(|ends| Rc::new(RefCell::new(ends)));
    let mut trials = Vec::new();
    for (ends, busy, idle) in [(&few, 1, 0), (&few, BURST, 0), (&many, 1, idle)] {
        trials.extend(ENDS.into_iter().enumerate().map(|(end, subject)| {
            let ends = ends.clone();
            let round = move |meter: &mut Meter| ends.borrow_mut().round(busy, end, meter);
            Trial::new(name(busy, idle), subject, (testbed::RING / 8 / busy).max(4), round)
        }));
    }
    Ok((trials, bytes))
}

struct End {
    stack: Stack,
    /// By id.
    streams: Vec<Stream>,
}

struct Ends {
    model: Model,
    client: End,
    server: End,
}

impl End {
    fn new(model: &Model, address: &str) -> Result<Self> {
        let port = Port::open_model(&model.clone().into(), ours::config())?;
        let host = Host::new(&port, [address.parse()?], [])?;
        let config = Config::new().source_ports(1024..=u16::MAX);
        Ok(Self {
            stack: Stack::with_config(port.take_queue(0)?, host, config),
            streams: Vec::new(),
        })
    }

    fn add(&mut self, mut stream: Stream) -> Result<()> {
        ensure!(stream.id().index() == self.streams.len(), "ids are not in order");
        stream.set_timeout(Duration::ZERO);
        self.streams.push(stream);
        Ok(())
    }

    /// Polls, and reads a message from each stream that has news. Returns how many.
    fn serve<const ECHO: bool>(&mut self, message: &mut [u8; MESSAGE.len()]) -> Result<usize> {
        let mut count = 0;
        self.stack.poll()?;
        while let Some(Ready::Stream(id)) = self.stack.next_ready(Duration::ZERO)? {
            let stream = &mut self.streams[id.index()];
            count += usize::from(stream.read(message)? == MESSAGE.len());
            if ECHO {
                stream.write_all(message)?;
            }
        }
        Ok(count)
    }
}

impl Ends {
    fn new() -> Result<Self> {
        let builder = || testbed::model().virtual_time();
        let (model, far) = builder().join(builder().mac([2, 0, 0, 0, 0, 2]))?;
        Ok(Self {
            client: End::new(&model, "192.0.2.1/24")?,
            server: End::new(&far, "192.0.2.2/24")?,
            model,
        })
    }

    fn open(&mut self, count: usize) -> Result<()> {
        let listen = |port| self.server.stack.listen(port, BURST);
        let mut listeners = PORTS.into_iter().map(listen).collect::<Result<Vec<_>, _>>()?;
        for (done, turn) in (0..count).step_by(BURST).zip((0..PORTS.len()).cycle()) {
            for _ in done..count.min(done + BURST) {
                let to = SocketAddr::from(([192, 0, 2, 2], PORTS[turn]));
                self.client.add(self.client.stack.start_connect(to)?)?;
            }
            for _ in 0..100 {
                self.step()?;
                while let Some(stream) = listeners[turn].accept(Duration::ZERO)? {
                    self.server.add(stream)?;
                }
                if self.server.streams.len() == self.client.streams.len() {
                    break;
                }
            }
            for end in [&self.client, &self.server] {
                while end.stack.next_ready(Duration::ZERO)?.is_some() {}
            }
            self.server
                .streams
                .get(self.client.streams.len() - 1)
                .context("a connection failed")?;
        }
        Ok(())
    }

    fn step(&self) -> Result<()> {
        for end in [&self.server, &self.client] {
            cross(&self.model);
            end.stack.poll()?;
        }
        Ok(())
    }

    /// An exchange on each of `busy` connections. Only the calls of end number `end` are measured.
    fn round(&mut self, busy: usize, end: usize, meter: &mut Meter) -> Result<()> {
        let Self { model, client, server } = self;
        let (mut request, mut reply) = ([0; MESSAGE.len()], [0; MESSAGE.len()]);
        meter.measure_if(end == 0, &mut || {
            client.streams[..busy].iter_mut().try_for_each(|stream| stream.write_all(&MESSAGE))?;
            Ok(0)
        })?;
        let mut replies = 0;
        for _ in 0..4 {
            cross(model);
            meter.measure_if(end == 1, &mut || server.serve::<true>(&mut request))?;
            cross(model);
            replies += meter.measure_if(end == 0, &mut || client.serve::<false>(&mut reply))?;
            if replies == busy {
                break;
            }
        }
        ensure!(replies == busy && reply == MESSAGE, "{replies} replies of {busy} came");
        meter.packets += busy;
        model.violations().first().map_or(Ok(()), |violation| bail!("{violation}"))
    }
}

/// A stack that is dropped would wait for its peer, which this thread no longer polls.
impl Drop for End {
    fn drop(&mut self) {
        self.streams.drain(..).for_each(Stream::abort);
    }
}

/// Carries what each end has sent to the other.
fn cross(model: &Model) {
    model.advance(ONE_WAY);
    model.step();
}
