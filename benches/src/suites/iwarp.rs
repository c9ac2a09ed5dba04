//! iWARP across a veth pair, against a bare TCP socket on the same pair.
//!
//! Both ends spin, on non-blocking sockets with Nagle's algorithm off. The subjects take short turns.
//! Spinning on a full socket is not always the fastest way to fill it, so a sender that blocks is timed too.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use enara_rdma::{
    Config, Domain, Endpoint, Event, Frozen, QpOptions, Region, RemoteRegion, Request, Rights,
};

use crate::ends::{Connection, WRITE, pattern, progress, spin, spinning, write_all};
use crate::namespaces::{self, ip};
use crate::report::{Figure, Report};
use crate::timing::{median, percentiles};

const SUBJECTS: [&str; 3] = ["iwarp", "iwarp-crc", "tcp"];
const BARE: usize = 2;
const STREAMERS: [&str; 4] = ["iwarp", "iwarp-crc", "tcp", "tcp-blocking"];

/// The server's modes besides echoing for a subject: read the bare socket's stream, or stop.
const SINK: usize = SUBJECTS.len();
const DONE: usize = SINK + 1;

const CLIENT: u8 = 1;
const SERVER: u8 = 2;

const MESSAGE: usize = 64;
const ECHO_TURNS: usize = 200;
const TRIPS_A_TURN: usize = 250;
/// Not measured: at the start of a turn, the caches hold another subject's data.
const WARM_UP: usize = 25;

/// The bare socket's maximum read, which equals the endpoint's.
const READ: usize = 256 << 10;
const WRITE_TURNS: usize = 31;
const WRITES_A_TURN: usize = 64;

/// As percentages of the bare socket's: the most for a round trip, and the least for bandwidth.
const ROUND_TRIP_GATE: f64 = 115.0;
const BANDWIDTH_GATE: f64 = 85.0;

pub fn run() -> Result<Report> {
    let mode = &AtomicUsize::new(BARE);
    namespaces::run(1, || measure(mode), || serve(mode), || mode.store(DONE, Ordering::Relaxed))
}

/// Brings this end's interface up, and returns where the server listens for each subject.
fn join(end: u8) -> Result<[SocketAddr; 3]> {
    ip(&format!("address add 198.18.0.{end}/24 dev veth0"))?;
    ip("link set veth0 up")?;
    Ok([7000, 7001, 7002].map(|port| (Ipv4Addr::new(198, 18, 0, SERVER), port).into()))
}

fn open(subject: usize) -> Result<Endpoint> {
    Ok(Endpoint::open("tcp", Config::new().mpa_crc(subject == 1))?)
}

fn serve(mode: &AtomicUsize) -> Result<()> {
    let addresses = join(SERVER)?;
    let mut endpoints = [open(0)?, open(1)?];
    endpoints.iter_mut().zip(addresses).try_for_each(|(it, at)| it.listen(at).map(drop))?;
    let listener = TcpListener::bind(addresses[BARE])?;
    listener.set_nonblocking(true)?;
    let socket = spinning(spin(|| Ok(listener.accept().ok()))?.0)?;
    let accepted = endpoints.map(|mut endpoint| -> Result<(Connection, Region)> {
        let Event::Incoming(incoming) = spin(|| Ok(endpoint.poll()?))? else { bail!("no client") };
        let memory = endpoint.alloc(WRITE)?;
        let region = endpoint.register(Domain::default(), memory, Rights::WRITE)?;
        let qp = endpoint.accept(incoming, &QpOptions::new(), &region.remote().to_bytes())?;
        endpoint.flush()?;
        Ok((Connection::new(endpoint, qp, MESSAGE)?, region))
    });
    let mut connections = accepted.into_iter().collect::<Result<Vec<_>>>()?;
    let (mut memory, mut filled) = (vec![0; WRITE], 0);
    loop {
        match mode.load(Ordering::Relaxed) {
            DONE => break,
            BARE => {
                let len = progress((&socket).read(&mut memory[..MESSAGE]))?;
                write_all(&socket, &memory[..len])?;
            }
            SINK => {
                let start = filled % WRITE;
                filled += progress((&socket).read(&mut memory[start..WRITE.min(start + READ)]))?;
                if filled == WRITES_A_TURN * WRITE {
                    write_all(&socket, &memory[..MESSAGE])?;
                    filled = 0;
                }
            }
            subject => {
                let (connection, _) = &mut connections[subject];
                if let Some(message) = connection.try_receive()? {
                    connection.send(&message)?;
                    connection.endpoint.post_receive(connection.qp, message)?;
                }
            }
        }
    }
    let expected = pattern();
    ensure!(memory == expected, "tcp changed its data");
    for (_, region) in connections {
        region.read_at(0, &mut memory)?;
        ensure!(memory == expected, "iWARP changed its data");
    }
    Ok(())
}

struct Client {
    socket: TcpStream,
    /// Each connection, with its source buffer and its target region.
    connections: Vec<(Connection, Frozen, RemoteRegion)>,
    data: Vec<u8>,
}

impl Client {
    fn connect() -> Result<Self> {
        let (addresses, data) = (join(CLIENT)?, pattern());
        let socket = spinning(spin(|| Ok(TcpStream::connect(addresses[BARE]).ok()))?)?;
        let connections = (0..BARE).map(|subject| {
            let mut endpoint = open(subject)?;
            let qp = endpoint.connect(addresses[subject], &QpOptions::new(), b"")?;
            let Event::Connected { data: named, .. } = spin(|| Ok(endpoint.poll()?))? else {
                bail!("{} did not connect", SUBJECTS[subject])
            };
            let region = RemoteRegion::from_bytes(&named[..RemoteRegion::ENCODED_LEN])?;
            let source = endpoint.alloc_from(&data)?.freeze();
            Ok((Connection::new(endpoint, qp, MESSAGE)?, source, region))
        });
        Ok(Self { socket, connections: connections.collect::<Result<_>>()?, data })
    }

    /// From before the message is written until it has been read back and compared.
    fn round_trip(&mut self, subject: usize, message: &[u8; MESSAGE]) -> Result<Duration> {
        let start = Instant::now();
        match self.connections.get_mut(subject) {
            Some((connection, ..)) => connection.send(message)?,
            None => write_all(&self.socket, message)?,
        }
        self.await_echo(subject, message).map(|()| start.elapsed())
    }

    /// From before the first write until the server has said that it has the last.
    fn stream(&mut self, subject: usize) -> Result<Duration> {
        let (start, first) = (Instant::now(), *self.data.first_chunk().context("no data")?);
        if let Some((connection, source, region)) = self.connections.get_mut(subject) {
            for _ in 0..WRITES_A_TURN {
                connection
                    .endpoint
                    .post(connection.qp, Request::write(source.clone(), *region).unsignalled())?;
            }
            connection.send(&first)?;
        } else {
            self.socket.set_nonblocking(subject == BARE)?;
            (0..WRITES_A_TURN).try_for_each(|_| write_all(&self.socket, &self.data))?;
            self.socket.set_nonblocking(true)?;
        }
        self.await_echo(subject, &first).map(|()| start.elapsed())
    }

    fn await_echo(&mut self, subject: usize, expected: &[u8; MESSAGE]) -> Result<()> {
        let is_intact = if let Some((connection, ..)) = self.connections.get_mut(subject) {
            let echo = spin(|| connection.try_receive())?;
            let is_intact = *echo == *expected;
            connection.endpoint.post_receive(connection.qp, echo).map(|_| is_intact)?
        } else {
            let (mut echo, mut filled) = ([0; MESSAGE], 0);
            spin(|| {
                filled += progress((&self.socket).read(&mut echo[filled..]))?;
                Ok((filled == MESSAGE).then_some(echo == *expected))
            })?
        };
        ensure!(is_intact, "{} changed a message", STREAMERS[subject]);
        Ok(())
    }
}

fn measure(mode: &AtomicUsize) -> Result<Report> {
    let (mut client, mut report) = (Client::connect()?, Report::default());
    let turns = |count: usize, of: usize| (0..count * of).map(move |turn| (turn, turn % of));

    let (case, mut samples) = ("echo-64", SUBJECTS.map(|_| Vec::new()));
    for (turn, subject) in turns(ECHO_TURNS, SUBJECTS.len()) {
        mode.store(subject, Ordering::Relaxed);
        for trip in 0..WARM_UP + TRIPS_A_TURN {
            let time = client.round_trip(subject, &[turn as u8; MESSAGE])?;
            samples[subject].extend((trip >= WARM_UP).then_some(time));
        }
    }
    for (subject, samples) in SUBJECTS.into_iter().zip(samples) {
        report.add(percentiles(case, subject, samples));
    }
    let [ours, _, theirs] = SUBJECTS.map(|subject| report.value(case, subject, "p50_ns"));
    let what = "the median round trip as a percentage of the socket's";
    report.gate(what, 100.0 * ours? / theirs?, ROUND_TRIP_GATE);

    let (case, mut samples) = ("write-1MiB", STREAMERS.map(|_| Vec::new()));
    for (_, subject) in turns(WRITE_TURNS, STREAMERS.len()) {
        // The server leaves `BARE` mode in the first of these turns, so it never echoes the stream.
        mode.store(if subject >= BARE { SINK } else { subject }, Ordering::Relaxed);
        let bits = (8 * WRITES_A_TURN * WRITE) as f64;
        samples[subject].push(bits / client.stream(subject)?.as_nanos() as f64);
    }
    let rates = samples.map(median);
    report.add(STREAMERS.iter().zip(rates).map(|(it, rate)| Figure::new(case, it, "Gbps", rate)));
    let what = "the percentage by which bandwidth falls short of the socket's";
    report.gate(
        what,
        100.0 - 100.0 * rates[0] / rates[BARE].max(rates[BARE + 1]),
        100.0 - BANDWIDTH_GATE,
    );
    Ok(report)
}
