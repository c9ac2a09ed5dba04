//! One stream's queue pair, its buffers, and how it ends.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::net::SocketAddr;
use std::task::Waker;
use std::time::{Duration, Instant};

use enara_rdma::{Buffer, Completion, Endpoint, Error, Operation, Qp, Refusal, Refused, Request};

use crate::fault::Fault;
use crate::flow::{Flow, OURS};
use crate::wire::{Flags, HEADER, Header, MESSAGE, Violation};

/// The buffers for sends. Data never takes the last, so that a header can always be sent.
pub(crate) const SENDS: usize = 32;

/// What a thread or task waits for.
#[derive(Clone, Copy)]
pub(crate) enum Interest {
    Read,
    /// Also the end of connecting.
    Write,
    Shutdown,
}

pub(crate) struct Connection {
    pub flow: Flow,
    /// What it runs on, once it is up.
    pub path: Option<enara_rdma::Connection>,
    /// At a server, the listener's address and the client's.
    pub accepted: Option<(SocketAddr, SocketAddr)>,
    /// While it is closing, when the peer's time is up.
    pub deadline: Option<Instant>,
    peer_timeout: Duration,
    input: VecDeque<u8>,
    /// Messages that wait for credits, each with room for its header. Writes fill the last.
    queued: VecDeque<Buffer>,
    spare: Vec<Buffer>,
    to_repost: Vec<Buffer>,
    /// The flags of the latest send that has completed.
    completed: Flags,
    is_shut_down: bool,
    /// The program has dropped the stream.
    is_released: bool,
    /// The peer had all our data while its program could still read it.
    is_delivered: bool,
    /// The program has been told that data may be lost.
    is_reported: bool,
    /// Why the queue pair has ended.
    fault: Option<Fault>,
    wakers: [Option<Waker>; 3],
}

impl Connection {
    /// Sets aside all the registered memory that it will use, so that no other stream can starve it.
    pub fn new(endpoint: &mut Endpoint, peer_timeout: Duration) -> Result<Self, Error> {
        let receives = (0..OURS.receives).map(|_| endpoint.alloc(MESSAGE));
        let to_repost = receives.collect::<Result<_, _>>()?;
        Ok(Self {
            flow: Flow::default(),
            path: None,
            accepted: None,
            deadline: None,
            peer_timeout,
            input: VecDeque::new(),
            queued: VecDeque::new(),
            spare: (0..SENDS).map(|_| endpoint.alloc_empty(MESSAGE)).collect::<Result<_, _>>()?,
            to_repost,
            completed: Flags::empty(),
            is_shut_down: false,
            is_released: false,
            is_delivered: false,
            is_reported: false,
            fault: None,
            wakers: Default::default(),
        })
    }

    /// Whether the call that waits for this has an outcome.
    pub fn is_ready(&self, interest: Interest) -> bool {
        let seen = self.flow.seen();
        match interest {
            _ if self.fault.is_some() => true,
            Interest::Read => !self.input.is_empty() || seen.contains(Flags::FIN),
            Interest::Write if self.is_shut_down || seen.contains(Flags::STOP) => true,
            Interest::Write => self.path.is_some() && self.room() > 0,
            Interest::Shutdown => seen.intersects(Flags::FIN_ACK | Flags::STOP),
        }
    }

    pub fn waker(&mut self, interest: Interest) -> &mut Option<Waker> {
        &mut self.wakers[interest as usize]
    }

    /// Moves out the wakers of the calls that have an outcome.
    pub fn take_ready(&mut self, woken: &mut Vec<Waker>) {
        for interest in [Interest::Read, Interest::Write, Interest::Shutdown] {
            if self.is_ready(interest) {
                woken.extend(self.waker(interest).take());
            }
        }
    }

    pub fn connect_outcome(&mut self) -> io::Result<enara_rdma::Connection> {
        self.path.clone().ok_or_else(|| self.report())
    }

    /// Gives `take` up to `most` bytes, in pieces. What has arrived comes before any error, and
    /// only the peer's FIN reads as the end.
    pub fn read(&mut self, most: usize, mut take: impl FnMut(&[u8])) -> io::Result<()> {
        if self.input.is_empty() && !self.flow.seen().contains(Flags::FIN) {
            return Err(self.report());
        }
        let (len, (front, back)) = (most.min(self.input.len()), self.input.as_slices());
        take(&front[..len.min(front.len())]);
        take(&back[..len.saturating_sub(front.len())]);
        self.input.drain(..len);
        self.flow.on_read(len);
        Ok(())
    }

    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.is_shut_down {
            let message = "the stream is shut down for writing: write before `shutdown`";
            return Err(io::Error::new(ErrorKind::BrokenPipe, message));
        } else if self.fault.is_some() || self.flow.seen().contains(Flags::STOP) {
            return Err(self.report());
        }
        let mut written = 0;
        for mut bytes in slices.iter().map(|slice| &**slice) {
            while let len @ 1.. = bytes.len().min(self.room()) {
                if self.room_in_last() == 0 {
                    let message = self.empty_message();
                    self.queued.extend(message);
                }
                let Some(message) = self.queued.back_mut() else { break };
                message.extend_from_slice(&bytes[..len])?;
                self.flow.on_written(len);
                (bytes, written) = (&bytes[len..], written + len);
            }
        }
        Ok(written)
    }

    /// Ends our direction. It stays closing until neither end waits for the other.
    pub fn shut_down(&mut self) {
        if self.path.is_some() {
            self.is_shut_down = true;
            self.deadline.get_or_insert_with(|| Instant::now() + self.peer_timeout);
        }
    }

    pub fn shutdown_outcome(&mut self) -> io::Result<()> {
        let has_read_all = self.flow.seen().contains(Flags::STOP) && self.flow.outstanding() == 0;
        if self.is_delivered || has_read_all { Ok(()) } else { Err(self.report()) }
    }

    pub fn release(&mut self) {
        self.shut_down();
        (self.is_released, self.input) = (true, VecDeque::new());
    }

    /// Whether nothing needs it any more.
    pub fn is_finished(&self) -> bool {
        self.is_released && (self.fault.is_some() || self.path.is_none() || self.is_settled())
    }

    /// Logs a loss that no call of the program's has returned.
    pub fn log_loss(&mut self) {
        if let (Some(path), bytes @ 1..) = (&self.path, self.flow.outstanding())
            && !(self.is_delivered || self.is_reported)
        {
            let (peer, cause) = (path.peer, self.report());
            let loss = format!("the last {bytes} bytes for {peer} may be lost: {cause}");
            match tracing::enabled!(tracing::Level::WARN) {
                true => tracing::warn!("{loss}"),
                false => _ = writeln!(io::stderr(), "enara-stream: {loss}"),
            }
        }
    }

    /// A failed completion is ignored, as [`Event::Closed`](enara_rdma::Event::Closed) follows.
    pub fn complete(&mut self, done: Completion) -> Result<(), Violation> {
        if self.fault.is_some() || done.outcome().is_err() {
            return Ok(());
        }
        match (done.operation(), done.byte_len(), done.into_buffer()) {
            (Operation::Send, _, Some(message)) => {
                // Only data is progress, so that a peer cannot keep a stream closing for ever.
                if let Some(deadline) = self.deadline.as_mut().filter(|_| message.len() > HEADER) {
                    *deadline = Instant::now() + self.peer_timeout;
                }
                self.completed = Header::parse(&message)?.0.flags;
                self.spare.push(message);
            }
            (Operation::Receive, len, Some(message)) => {
                let (header, data) = Header::parse(message.get(..len).unwrap_or_default())?;
                self.flow.on_receive(header, data.len())?;
                self.is_delivered |= header.flags.difference(Flags::FIN) == Flags::FIN_ACK;
                if !self.is_released {
                    // Plain doubling could overshoot the window.
                    let held = self.input.len();
                    self.input.reserve_exact((held + data.len()).next_power_of_two() - held);
                    self.input.extend(data);
                }
                self.to_repost.push(message);
            }
            _ => return Err(Violation("a write came in place of a message")),
        }
        Ok(())
    }

    /// Posts receives and sends, and returns whether there were any.
    pub fn transmit(&mut self, endpoint: &mut Endpoint, qp: Qp) -> Result<bool, Fault> {
        let outcome = if self.fault.is_none() { self.post(endpoint, qp) } else { Ok(false) };
        if self.fault.is_some() || (self.deadline.is_some() && self.is_settled()) {
            self.deadline = None;
        }
        outcome.or_else(|refused| match refused.reason() {
            Refusal::Closed => Ok(false), // What arrived before that is still to be polled.
            _ => Err(Fault::new(ErrorKind::Other, refused)),
        })
    }

    /// The first fault stands. What has arrived can still be read.
    pub fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.deadline = None;
        (self.queued, self.spare, self.to_repost) = Default::default();
    }

    fn post(&mut self, endpoint: &mut Endpoint, qp: Qp) -> Result<bool, Refused> {
        let mut any = !self.to_repost.is_empty();
        for receive in self.to_repost.drain(..) {
            endpoint.post_receive(qp, receive)?;
        }
        while let Some(mut message) = self.next_message() {
            message[..HEADER].copy_from_slice(&self.flow.on_send(self.flags()).emit());
            endpoint.post(qp, Request::send(message))?;
            any = true;
        }
        Ok(any)
    }

    fn next_message(&mut self) -> Option<Buffer> {
        if self.flow.may_send() && !self.queued.is_empty() {
            self.queued.pop_front()
        } else if self.flow.must_send(self.flags()) {
            self.empty_message()
        } else {
            None
        }
    }

    fn empty_message(&mut self) -> Option<Buffer> {
        let mut message = self.spare.pop()?;
        message.resize(HEADER).ok().map(|()| message)
    }

    fn flags(&self) -> Flags {
        let mut flags = Flags::empty();
        flags.set(Flags::FIN, self.is_shut_down && self.queued.is_empty());
        flags.set(Flags::FIN_ACK, self.flow.seen().contains(Flags::FIN));
        flags.set(Flags::STOP, self.is_released);
        flags
    }

    /// The bytes that a write can put in one message.
    fn room(&self) -> usize {
        let in_message = match self.room_in_last() {
            0 if self.spare.len() > 1 => MESSAGE - HEADER,
            left => left,
        };
        in_message.min(self.flow.room())
    }

    fn room_in_last(&self) -> usize {
        self.queued.back().map_or(0, |last| MESSAGE - last.len())
    }

    /// Whether our end was answered, and our flags have left. Credits may still be under way.
    fn is_settled(&self) -> bool {
        self.is_ready(Interest::Shutdown) && self.completed == self.flags()
    }

    fn report(&mut self) -> io::Error {
        self.is_reported = true;
        match &self.fault {
            Some(fault) if !self.flow.seen().contains(Flags::STOP | Flags::FIN) => {
                fault.clone().into()
            }
            _ if self.flow.seen().contains(Flags::STOP) => {
                let unread = self.flow.outstanding();
                let message = format!(
                    "the peer closed the stream with {unread} bytes unread: have it read to the end first"
                );
                io::Error::new(ErrorKind::BrokenPipe, message)
            }
            _ => io::Error::new(ErrorKind::TimedOut, "the peer is too slow: call `shutdown` first"),
        }
    }
}
