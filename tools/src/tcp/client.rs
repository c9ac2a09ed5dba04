//! The client of `bw` and `lat`: sends messages to a server, and counts those that it confirms.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use enara::tcp::StreamStats;

use super::network::{Network, News, Socket, unless_blocked};
use super::protocol::{Answer, Mode, Receipt};
use crate::failure::Failure;
use crate::histogram::RoundTrips;
use crate::measure::pattern;
use crate::stop::Stop;

/// How long the server has to confirm what is in flight, after a signal or the duration.
const LINGER: Duration = Duration::from_secs(1);

pub struct Plan {
    pub to: SocketAddr,
    pub mode: Mode,
    pub size: usize,
    /// Whether each message waits for the last one's echo, and is timed.
    pub one_at_a_time: bool,
    pub verify: bool,
    pub count: u64,
    pub duration: Duration,
    /// For the handshake and the server's answer.
    pub connect_timeout: Duration,
    pub timeout: Duration,
}

/// The results of a run, complete or not.
#[derive(Default)]
pub struct Measured {
    pub has_begun: bool,
    pub completed: u64,
    /// From the first write until the last of those messages was confirmed.
    pub time: Duration,
    pub round_trips: RoundTrips,
    pub connection: Option<StreamStats>,
}

impl Plan {
    /// A `--duration` that was given also bounds the wait for the server.
    pub fn connect_timeout(timeout: Duration, duration: Option<Duration>) -> Duration {
        duration.map_or(timeout, |duration| duration.max(LINGER).min(timeout))
    }
}

pub fn run(
    network: &mut dyn Network,
    plan: &Plan,
    stop: &Stop,
    measured: &mut Measured,
) -> Result<(), Failure> {
    let socket = network.connect(plan.to).map_err(|error| Failure::from_input(error.into()))?;
    let reply_len = if plan.mode == Mode::Echo { plan.size } else { size_of::<Receipt>() };
    let mut client = Client {
        network,
        socket,
        news: Vec::new(),
        plan,
        stop,
        message: vec![0; plan.size],
        reply: vec![0; reply_len],
        started: 0,
        unsent: 0,
        reply_filled: 0,
        confirmed: 0,
        start: Instant::now(),
        started_at: Instant::now(),
        has_shut_down: false,
        has_server_closed: false,
        measured,
    };
    let outcome = client.greet().and_then(|go_on| if go_on { client.repeat() } else { Ok(()) });
    client.finish(outcome.is_ok());
    outcome
}

struct Client<'a> {
    network: &'a mut dyn Network,
    socket: Box<dyn Socket>,
    news: Vec<News>,
    plan: &'a Plan,
    stop: &'a Stop,
    message: Vec<u8>,
    /// An echo or a receipt.
    reply: Vec<u8>,
    /// The messages so far, and the bytes at the end of the last that are still to be written.
    started: u64,
    unsent: usize,
    reply_filled: usize,
    /// The bytes that the server has echoed, or given a receipt for.
    confirmed: u64,
    /// When the first message was started, and the latest.
    start: Instant,
    started_at: Instant,
    has_shut_down: bool,
    has_server_closed: bool,
    measured: &'a mut Measured,
}

impl Client<'_> {
    /// Returns `false` if a signal came first.
    fn greet(&mut self) -> Result<bool, Failure> {
        let Plan { to, mode, connect_timeout, .. } = *self.plan;
        let (start, mut hello, mut answer) = (Instant::now(), mode.hello(), Vec::new());
        let foreign =
            || Failure::new(format!("{to} is not `enara tcp serve`: start that, or check --to"));
        while !self.stop.requested() {
            let mut chunk = [0; 64];
            let moved = if hello.is_empty() {
                let read = unless_blocked(self.socket.read(&mut chunk))?;
                read.inspect(|&len| answer.extend(&chunk[..len]))
            } else {
                unless_blocked(self.socket.write(&hello))?.inspect(|&len| drop(hello.drain(..len)))
            };
            match Answer::parse(&answer) {
                Some(Answer::Welcome) => return Ok(true),
                Some(Answer::Refused(reason)) => {
                    return Err(Failure::new(format!("cannot connect to {to}: {reason}")));
                }
                Some(Answer::Foreign) => return Err(foreign()),
                None if moved == Some(0) => return Err(foreign()),
                None if moved.is_none() && start.elapsed() >= connect_timeout => {
                    let check = match hello.is_empty() {
                        true => "that it is `enara tcp serve`, and running",
                        false => "that it is up, the addresses and gateway, and the firewalls",
                    };
                    return Err(Failure::new(format!(
                        "{to} did not answer within {connect_timeout:?}: check {check}"
                    )));
                }
                None => self.network.next_news(moved.is_some(), &mut self.news)?,
            }
        }
        Ok(false)
    }

    fn repeat(&mut self) -> Result<(), Failure> {
        let Plan { count, duration, timeout, .. } = *self.plan;
        self.measured.has_begun = true;
        self.start = Instant::now();
        let (mut wanted, mut ending_at, mut heard) = (count, None, (self.start, 0));
        loop {
            let has_read = self.receive()?;
            let now = Instant::now();
            if self.confirmed != heard.1 {
                heard = (now, self.confirmed);
            }
            let is_late = self.started > 0 && now - self.start >= duration;
            if ending_at.is_none() && (is_late || self.stop.requested()) {
                (wanted, ending_at) = (self.started, Some(now));
            }
            if self.measured.completed == wanted {
                return Ok(());
            } else if self.has_server_closed {
                return Err(self.failure("closed the connection early"));
            } else if now - heard.0 >= timeout {
                return Err(self.silence(timeout));
            } else if let Some(ending_at) = ending_at.filter(|&at| now - at >= LINGER) {
                // A slow path still has a result, but a stall must not pass for one.
                let has_stalled = heard.0 <= ending_at && !self.stop.requested();
                return if has_stalled { Err(self.silence(LINGER)) } else { Ok(()) };
            }
            let has_written = self.send(wanted)?;
            self.network.next_news(has_read || has_written, &mut self.news)?;
        }
    }

    /// Makes at most one write, and returns whether there may be more to do at once.
    fn send(&mut self, wanted: u64) -> Result<bool, Failure> {
        let Plan { mode, size, one_at_a_time, verify, .. } = *self.plan;
        if self.unsent == 0 {
            if self.started == wanted && mode == Mode::Sink && !self.has_shut_down {
                self.has_shut_down = true;
                self.socket.shutdown()?; // That asks for the last receipt.
            }
            if self.started == wanted || one_at_a_time && self.measured.completed < self.started {
                return Ok(false);
            } else if verify {
                pattern::fill(&mut self.message, self.started);
            }
            (self.started, self.unsent, self.started_at) = (self.started + 1, size, Instant::now());
        }
        let written = unless_blocked(self.socket.write(&self.message[size - self.unsent..]))?;
        self.unsent -= written.unwrap_or(0);
        Ok(written.is_some())
    }

    /// Makes one read, and returns whether there may be more.
    fn receive(&mut self) -> Result<bool, Failure> {
        let read = unless_blocked(self.socket.read(&mut self.reply[self.reply_filled..]))?;
        let Some(len) = read else { return Ok(false) };
        self.has_server_closed = len == 0;
        self.reply_filled = (self.reply_filled + len) % self.reply.len();
        let is_whole = len > 0 && self.reply_filled == 0;
        let confirmed = match (self.plan.mode, self.reply.first_chunk()) {
            (Mode::Echo, _) => self.confirmed + len as u64,
            (Mode::Sink, Some(&receipt)) if is_whole => u64::from_be_bytes(receipt),
            (Mode::Sink, _) => self.confirmed,
        };
        self.confirm(confirmed).map(|()| true)
    }

    fn confirm(&mut self, bytes: u64) -> Result<(), Failure> {
        let Plan { size, one_at_a_time, verify, .. } = *self.plan;
        if !(self.confirmed..=self.started * size as u64 - self.unsent as u64).contains(&bytes) {
            return Err(self.failure("answered for other data than was sent"));
        }
        self.confirmed = bytes;
        let (nth, completed) = (self.measured.completed, bytes / size as u64);
        if completed == nth {
            return Ok(());
        }
        let now = Instant::now();
        if verify && let Some(at) = pattern::first_difference(&self.reply, nth) {
            let message = format!("message {nth} failed verification: byte {at} is wrong");
            return Err(Failure::new(message));
        } else if one_at_a_time {
            self.measured.round_trips.record((now - self.started_at).as_nanos() as u64);
        }
        (self.measured.completed, self.measured.time) = (completed, now - self.start);
        Ok(())
    }

    /// Closes in order if all was confirmed, and otherwise resets, so that nothing waits for the peer.
    fn finish(mut self, has_succeeded: bool) {
        let is_whole = self.measured.has_begun && self.measured.completed == self.started;
        let has_closed = has_succeeded && is_whole && matches!(self.await_close(), Ok(true));
        self.measured.connection = self.socket.stats();
        if !has_closed {
            self.socket.abort();
        }
    }

    /// Returns whether the server has closed, and has acknowledged all that it confirmed.
    fn await_close(&mut self) -> Result<bool, Failure> {
        if !self.has_shut_down {
            self.socket.shutdown()?;
        }
        let start = Instant::now();
        while !self.has_server_closed && start.elapsed() < LINGER {
            let has_read = self.receive()?;
            self.network.next_news(has_read, &mut self.news)?;
        }
        Ok(self.has_server_closed && self.socket.close().is_ok())
    }

    fn silence(&self, time: Duration) -> Failure {
        self.failure(&format!("has confirmed nothing for {time:?}"))
    }

    fn failure(&self, what: &str) -> Failure {
        Failure::new(format!("{} {what}: check the server, and the path to it", self.plan.to))
    }
}
