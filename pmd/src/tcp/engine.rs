//! Runs the protocol on a queue: it feeds it segments and the time, and waits for it.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use enara_base::frame::ETHERNET_HEADER;
use enara_net::tcp::{FourTuple, IcmpError, Micros, NEVER, Segment, StreamId, Tcp};

use super::datagrams::Datagrams;
use super::link::Link;
use super::ports::SourcePorts;
use super::{Config, error};
use crate::reactor::Registration;
use crate::{Batch, Error};

const BURST: usize = u32::BITS as usize;
/// Timers wait for the frames that have already arrived, which may cancel them, but for no more
/// than this many full bursts.
const MAX_BURSTS_AHEAD: u8 = 32;

/// How long a stack that may sleep spins first.
const SPIN: Duration = Duration::from_micros(50);
/// How soon it looks again for room in the Tx ring, or for a next hop that another queue hears of.
const RETRY: Duration = Duration::from_micros(200);

/// How long a stack that is being dropped waits when only FINs are unacknowledged.
const FIN_LINGER: Duration = Duration::from_millis(100);
/// How long it waits for data to be acknowledged while nothing arrives at all.
const SILENT_LINGER: Duration = Duration::from_secs(5);

pub(super) struct Engine {
    pub tcp: Tcp,
    pub link: Link,
    pub datagrams: Datagrams,
    /// Frames of any kind, so far.
    pub received: u64,
    /// Those that were TCP.
    segments: u64,
    arrivals: Batch,
    others: Batch,
    bursts_ahead: u8,
    source_ports: SourcePorts,
    may_sleep: bool,
}

impl Engine {
    pub fn new(reactor: Registration, Config { mut settings, source_ports }: Config) -> Self {
        let (port, host, random) = (reactor.port(), reactor.host(), RandomState::new());
        let info = port.info();
        settings.mtu = settings.mtu.min(info.mtu.min(info.buffer_size - ETHERNET_HEADER) as u16);
        let addresses = host.addresses().iter().map(|address| address.ip()).collect();
        let tcp = Tcp::new(host.mac(), addresses, settings, [0, 1].map(|it| random.hash_one(it)));
        #[cfg(feature = "monitor")]
        port.tcp_stacks().add(reactor.queue_index(), tcp.counters());
        Self {
            tcp,
            datagrams: Datagrams::new(),
            received: 0,
            segments: 0,
            arrivals: Batch::with_capacity(BURST),
            others: Batch::with_capacity(BURST),
            bursts_ahead: 0,
            source_ports: SourcePorts::new(port, source_ports, random.hash_one("ports")),
            may_sleep: port.config().settings.interrupts.is_some(),
            link: Link::new(reactor),
        }
    }

    #[inline(always)]
    pub fn now(&self) -> Micros {
        let now = self.link.reactor.port().now();
        now.as_secs() * 1_000_000 + Micros::from(now.subsec_micros())
    }

    /// Readies a SYN.
    pub fn connect(&mut self, to: SocketAddr) -> io::Result<(StreamId, FourTuple)> {
        if to.port() == 0 {
            let message = format!("cannot connect to {to}: give a port other than 0");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let ip = self.link.reactor.host().source(to.ip())?;
        let tuple = |port| FourTuple::new(SocketAddr::new(ip, port), to);
        let is_free = |port| self.tcp.is_free(&tuple(port));
        let tuple = tuple(self.source_ports.choose(&self.link.reactor, ip, to, is_free)?);
        let id = self.tcp.connect(tuple, self.now()).ok_or(io::ErrorKind::AddrInUse)?;
        Ok((id, tuple))
    }

    pub fn poll(&mut self) -> io::Result<usize> {
        let count = self.link.reactor.recv(&mut self.arrivals)?;
        let now = self.now();
        if count > 0 {
            self.sort(now)?;
        }
        if now >= self.tcp.deadline() {
            let is_behind = count == BURST && self.bursts_ahead < MAX_BURSTS_AHEAD;
            self.bursts_ahead = if is_behind { self.bursts_ahead + 1 } else { 0 };
            if !is_behind {
                self.tcp.on_timers(now);
            }
        } else if count == 0 && !self.is_backed_up() {
            return Ok(0);
        }
        self.tcp.transmit(now, &mut self.link);
        self.flush()?;
        Ok(count)
    }

    /// Gives TCP its segments. It copies their data, so no reader can keep the queue's buffers.
    #[inline(always)]
    fn sort(&mut self, now: Micros) -> Result<(), Error> {
        let mut others = 0u32;
        for (at, packet) in self.arrivals.iter().enumerate() {
            match Segment::of(packet) {
                Some(segment) => self.tcp.receive(&segment, now, &mut self.link),
                None => others |= 1 << at,
            }
        }
        self.received += self.arrivals.len() as u64;
        self.segments += self.arrivals.len() as u64;
        if others != 0 {
            return self.sort_others(others, now);
        }
        self.link.reactor.with_queue(|queue| queue.recycle(&mut self.arrivals));
        Ok(())
    }

    /// Handles the frames of the burst whose bits are set in `others`.
    #[inline(never)]
    fn sort_others(&mut self, others: u32, now: Micros) -> Result<(), Error> {
        self.segments -= u64::from(others.count_ones());
        for (at, mut packet) in self.arrivals.drain().enumerate() {
            if others & 1 << at != 0 {
                let Err(unwanted) = self.datagrams.offer(packet, &mut self.link.reactor) else {
                    continue;
                };
                packet = unwanted;
                if let Some(error) = IcmpError::parse(&packet) {
                    self.tcp.receive_error(&error, now);
                }
            }
            let _ = self.others.push(packet); // It is as large as a burst.
        }
        if self.others.is_empty() { Ok(()) } else { self.link.reactor.serve(&mut self.others) }
    }

    /// Sends what a call of the program's has made due.
    #[inline(always)]
    pub fn transmit(&mut self) -> io::Result<()> {
        if self.tcp.has_output() {
            self.tcp.transmit(self.now(), &mut self.link);
            self.flush()?;
        }
        Ok(())
    }

    #[inline(never)]
    pub fn flush(&mut self) -> Result<(), Error> {
        self.link.flush()?;
        if self.link.reactor.is_shared() {
            self.link.reactor.set_timer(self.poll_delay());
        }
        Ok(())
    }

    /// Whether something waits for which no frame need arrive on this queue.
    #[inline(always)]
    fn is_backed_up(&self) -> bool {
        self.tcp.has_output() || self.link.is_backed_up()
    }

    pub fn poll_delay(&self) -> Option<Duration> {
        let deadline = Some(self.tcp.deadline()).filter(|&deadline| deadline != NEVER);
        let timer = deadline.map(|at| Duration::from_micros(at.saturating_sub(self.now())));
        timer.into_iter().chain(self.is_backed_up().then_some(RETRY)).min()
    }

    /// Polls until `attempt` succeeds, or for `timeout`.
    #[inline(always)]
    pub fn until<T>(
        &mut self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Self) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let mut start = None;
        loop {
            let outcome = attempt(self);
            if outcome.is_some() || timeout.is_zero() || !self.advance(timeout, &mut start)? {
                return Ok(outcome);
            }
        }
    }

    /// Polls once, after sleeping if the port allows that and there is nothing to do. Returns `false`
    /// instead if `timeout` has passed since `start`.
    #[inline(never)]
    fn advance(&mut self, timeout: Duration, start: &mut Option<Instant>) -> io::Result<bool> {
        let left = match *start {
            _ if timeout == Duration::MAX => timeout,
            Some(start) => timeout.saturating_sub(start.elapsed()),
            None => {
                *start = Some(Instant::now());
                timeout
            }
        };
        if left.is_zero() {
            return Ok(false);
        }
        if self.may_sleep {
            let sleep = self.poll_delay().map_or(left, |delay| delay.min(left));
            if !sleep.is_zero() {
                self.link.reactor.wait(SPIN, sleep)?;
            }
        }
        self.poll().map(|_| true)
    }

    /// Polls until dropped streams have closed, or for `timeout`, and returns whether they have.
    pub fn settle(&mut self, timeout: Duration) -> io::Result<bool> {
        let settled = |engine: &mut Self| {
            (engine.tcp.is_settled() && !engine.link.is_backed_up()).then_some(())
        };
        Ok(self.until(timeout, settled)?.is_some())
    }
}

/// No kernel will go on sending for us. So the last handle waits for the peers, and as it has no
/// caller to tell, it reports on standard error what it could not deliver.
impl Drop for Engine {
    fn drop(&mut self) {
        let (mut heard_at, mut segments) = (Instant::now(), self.segments);
        while matches!(self.settle(FIN_LINGER), Ok(false)) && self.tcp.undelivered() > 0 {
            if self.segments != segments {
                (heard_at, segments) = (Instant::now(), self.segments);
            } else if heard_at.elapsed() > SILENT_LINGER {
                break;
            }
        }
        let lost = self.tcp.take_unreported_loss() + self.tcp.undelivered() as u64;
        if lost > 0 {
            eprintln!("enara: {}", error::undelivered(lost));
        }
    }
}
