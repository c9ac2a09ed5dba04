//! The server's side of one connection. It holds one buffer, and reads no more until that is sent.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::network::{Socket, unless_blocked};
use super::protocol::{Answer, HELLO_LEN, Mode, Receipt};

const BUFFER: usize = 64 << 10;
/// The reads and writes that a session may make before the others have their turn.
const CALLS_PER_TURN: usize = 4;
const RECEIPT_INTERVAL: Duration = Duration::from_millis(10);

pub struct Session {
    pub socket: Box<dyn Socket>,
    /// When it connected or, once admitted, when data last moved. So nothing else earns it more time.
    pub active_at: Instant,
    pub is_admitted: bool,
    phase: Phase,
    buffer: Vec<u8>,
    /// The part of `buffer` that is still to be written.
    unsent: Range<usize>,
}

enum Phase {
    Hello {
        len: usize,
    },
    Echo,
    Sink {
        received: u64,
        told_at: Instant,
    },
    /// Closing with input unread would reset the connection, and could lose the reason.
    Refused {
        has_shut_down: bool,
    },
    Closing,
}

/// How a turn ended.
pub enum Turn {
    Blocked,
    /// It can do more at once.
    Busy,
    /// Call [`Session::admit`] or [`Session::refuse`].
    Hello(Result<Mode, &'static str>),
    Closed,
}

impl Session {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self {
            socket,
            active_at: Instant::now(),
            is_admitted: false,
            phase: Phase::Hello { len: 0 },
            buffer: vec![0; HELLO_LEN],
            unsent: 0..0,
        }
    }

    pub fn admit(&mut self, mode: Mode) {
        self.is_admitted = true;
        self.phase = match mode {
            Mode::Echo => Phase::Echo,
            Mode::Sink => Phase::Sink { received: 0, told_at: Instant::now() },
        };
        self.buffer = vec![0; BUFFER];
        self.queue(&Answer::line(None));
    }

    pub fn refuse(&mut self, reason: &str) {
        self.phase = Phase::Refused { has_shut_down: false };
        self.buffer = Answer::line(Some(reason));
        self.unsent = 0..self.buffer.len();
    }

    /// Whether it counts towards `--max-clients`.
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Echo | Phase::Sink { .. })
    }

    pub fn take_turn(&mut self, now: Instant) -> io::Result<Turn> {
        for _ in 0..CALLS_PER_TURN {
            let Some(turn) = unless_blocked(self.step(now))? else { return Ok(Turn::Blocked) };
            if self.is_admitted {
                self.active_at = now;
            }
            if !matches!(turn, Turn::Busy) {
                return Ok(turn);
            }
        }
        Ok(Turn::Busy)
    }

    /// Makes one call on the socket.
    fn step(&mut self, now: Instant) -> io::Result<Turn> {
        if !self.unsent.is_empty() {
            self.unsent.start += self.socket.write(&self.buffer[self.unsent.clone()])?;
            return Ok(Turn::Busy);
        }
        match &mut self.phase {
            Phase::Hello { len } => match self.socket.read(&mut self.buffer[*len..])? {
                0 => return Ok(Turn::Closed),
                read if *len + read < HELLO_LEN => *len += read,
                _ => return Ok(Turn::Hello(Mode::from_hello(&self.buffer))),
            },
            Phase::Refused { has_shut_down: has_shut_down @ false } => {
                self.socket.shutdown()?;
                *has_shut_down = true;
            }
            Phase::Closing => return self.socket.close().map(|()| Turn::Closed),
            _ => {
                let len = self.socket.read(&mut self.buffer)?;
                self.on_read(len, now);
            }
        }
        Ok(Turn::Busy)
    }

    fn on_read(&mut self, len: usize, now: Instant) {
        match &mut self.phase {
            Phase::Echo => self.unsent = 0..len,
            Phase::Sink { received, told_at } => {
                *received += len as u64;
                if len == 0 || now >= *told_at + RECEIPT_INTERVAL {
                    *told_at = now;
                    let receipt: Receipt = received.to_be_bytes();
                    self.queue(&receipt);
                }
            }
            _ => {}
        }
        if len == 0 {
            self.phase = Phase::Closing;
        }
    }

    fn queue(&mut self, bytes: &[u8]) {
        self.unsent = 0..bytes.len();
        self.buffer[..bytes.len()].copy_from_slice(bytes);
    }
}
