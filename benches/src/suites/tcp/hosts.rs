//! A client and a server, with one connection of ours and one of the kernel's.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use enara::net::{Address, Host};
use enara::tcp::{Stack, Stream, StreamStats};
use enara::{Config, Port};

use crate::ends::{WRITE, pattern, progress, spin, spinning};
use crate::suites::network::link::{Link, PORT};

pub const SUBJECTS: [&str; 2] = ["enara", "kernel"];
pub const OURS: usize = 0;
pub const KERNEL: usize = 1;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The longest read.
const READ: usize = 256 << 10;
/// Long enough for a delayed acknowledgement of ours.
const SETTLE: Duration = Duration::from_millis(2);

/// What the two threads share outside the network.
#[derive(Default)]
pub struct Control {
    subject: AtomicUsize,
    is_sink: AtomicBool,
    is_done: AtomicBool,
    /// The bytes that each subject's sink has read.
    sunk: [AtomicUsize; 2],
}

impl Control {
    pub fn stop(&self) {
        self.is_done.store(true, Relaxed);
    }
}

struct End {
    stack: Stack,
    ours: Stream,
    kernel: TcpStream,
}

impl End {
    fn new(stack: Stack, mut ours: Stream, kernel: TcpStream) -> Result<Self> {
        ours.set_timeout(Duration::ZERO);
        Ok(Self { stack, ours, kernel: spinning(kernel)? })
    }

    fn read(&mut self, subject: usize, into: &mut [u8]) -> Result<usize> {
        progress(match subject {
            OURS => self.stack.poll().and_then(|_| self.ours.read(into)),
            _ => self.kernel.read(into),
        })
    }

    fn write(&mut self, subject: usize, bytes: &[u8]) -> io::Result<usize> {
        if subject == OURS { self.ours.write(bytes) } else { self.kernel.write(bytes) }
    }

    /// There is always room for a message, as its answer is awaited before the next.
    fn send(&mut self, subject: usize, message: &[u8]) -> Result<()> {
        ensure!(self.write(subject, message)? == message.len(), "a short write");
        Ok(())
    }
}

fn stack(interface: &str, ip: [u8; 4]) -> Result<Stack> {
    let port = Port::open(&format!("xdp:{interface},tcp={PORT},61000-61999"), Config::new())?;
    Ok(Stack::new(port.take_queue(0)?, Host::new(&port, [Address::new(ip, 24)?], [])?))
}

pub fn serve(control: &Control, links: [Link; 2]) -> Result<()> {
    let stack = stack(&links[OURS].server_interface(), links[OURS].server())?;
    let mut ours = stack.listen(PORT, 1)?;
    let listener = TcpListener::bind(SocketAddr::from((links[KERNEL].server(), PORT)))?;
    listener.set_nonblocking(true)?;
    let (kernel, _) = spin(|| Ok(listener.accept().ok()))?;
    let mut end = End::new(stack, ours.accept(TIMEOUT)?.context("no client")?, kernel)?;
    let (mut memory, mut message) = ([vec![0; WRITE], vec![0; WRITE]], [0; 1024]);
    while !control.is_done.load(Relaxed) {
        let subject = control.subject.load(Relaxed);
        if control.is_sink.load(Relaxed) {
            let start = control.sunk[subject].load(Relaxed) % WRITE;
            let len = end.read(subject, &mut memory[subject][start..WRITE.min(start + READ)])?;
            control.sunk[subject].fetch_add(len, Relaxed);
        } else if let len @ 1.. = end.read(subject, &mut message)? {
            end.send(subject, &message[..len])?;
        }
    }
    for (subject, memory) in memory.iter().enumerate() {
        let is_unused = control.sunk[subject].load(Relaxed) == 0;
        ensure!(is_unused || *memory == pattern(), "{} changed its data", SUBJECTS[subject]);
    }
    Ok(())
}

pub struct Client<'a> {
    control: &'a Control,
    end: End,
    source: Vec<u8>,
}

impl<'a> Client<'a> {
    pub fn connect(control: &'a Control, links: [Link; 2]) -> Result<Self> {
        let server = |subject: usize| SocketAddr::from((links[subject].server(), PORT));
        let kernel = (0..100).find_map(|_| {
            sleep(Duration::from_millis(50));
            TcpStream::connect(server(KERNEL)).ok()
        });
        let kernel = kernel.context("the server did not start")?;
        let stack = stack(&links[OURS].client_interface(), links[OURS].client())?;
        let ours = stack.connect(server(OURS), TIMEOUT)?;
        Ok(Self { control, end: End::new(stack, ours, kernel)?, source: pattern() })
    }

    /// From before the message is written until it has been read back and compared.
    pub fn round_trip(&mut self, subject: usize, message: &[u8]) -> Result<Duration> {
        self.control.subject.store(subject, Relaxed);
        let (mut echo, mut filled) = ([0; 1024], 0);
        let start = Instant::now();
        self.end.send(subject, message)?;
        let is_intact = spin(|| {
            filled += self.end.read(subject, &mut echo[filled..message.len()])?;
            Ok((filled == message.len()).then(|| echo.starts_with(message)))
        })?;
        ensure!(is_intact, "{} changed a message", SUBJECTS[subject]);
        Ok(start.elapsed())
    }

    /// The Gb/s of writing for `time`, until all has arrived.
    pub fn stream(&mut self, subject: usize, blocks: bool, time: Duration) -> Result<f64> {
        self.control.is_sink.store(true, Relaxed);
        self.control.subject.store(subject, Relaxed);
        self.end.kernel.set_nonblocking(!blocks)?;
        let sunk = &self.control.sunk[subject];
        let (start, before, mut written) = (Instant::now(), sunk.load(Relaxed), 0usize);
        loop {
            let elapsed = start.elapsed();
            ensure!(elapsed < time + TIMEOUT, "the stream stalled");
            if elapsed < time || !written.is_multiple_of(WRITE) {
                written += progress(self.end.write(subject, &self.source[written % WRITE..]))?;
            } else if sunk.load(Relaxed) == before + written {
                return Ok(8.0 * written as f64 / elapsed.as_nanos() as f64);
            }
            if subject == OURS {
                self.end.stack.poll()?;
            }
        }
    }

    /// Lets our connection fall idle, since nothing polls it in the kernel's turn.
    pub fn settle(&mut self) -> Result<()> {
        self.control.subject.store(OURS, Relaxed);
        let start = Instant::now();
        while start.elapsed() < SETTLE || self.end.ours.unacknowledged() > 0 {
            self.end.stack.poll()?;
        }
        Ok(())
    }

    pub fn stats(&self) -> StreamStats {
        self.end.ours.stats()
    }
}
