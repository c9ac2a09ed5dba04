//! A socket whose queue pair has closed.
//!
//! Closing a socket that the peer still sends to resets it, and that would lose sends which have
//! completed, or the terminate. So it is kept until the peer has closed too, or for `peer_timeout`.
//! While completed sends are unacknowledged, it is kept for as long as the peer shows signs of life.

use std::time::Duration;

use super::liveness::Liveness;
use super::socket::Stream;
use crate::poller::{Flags, Interest, Poller};
use crate::scheduler::Schedule;

pub(super) struct Lingering {
    pub stream: Stream,
    interest: Interest,
    unwritten: Vec<u8>,
    /// None if there is nobody to wait for.
    liveness: Option<Liveness>,
    /// When `peer_timeout` has passed since the close. Its first turn sets this.
    expiry: Option<Duration>,
    is_shut_down: bool,
    pub schedule: Schedule,
}

impl Lingering {
    pub fn new(
        stream: Stream,
        interest: Interest,
        unwritten: Vec<u8>,
        liveness: Option<Liveness>,
    ) -> Self {
        let schedule = Schedule::default();
        Self { stream, interest, unwritten, liveness, expiry: None, is_shut_down: false, schedule }
    }

    pub fn deregister(&mut self, poller: &mut Poller) {
        poller.deregister(&self.stream, &mut self.interest);
    }

    /// Writes what it can and discards what has come. Returns whether there is more to wait for.
    pub fn advance(&mut self, id: u64, poller: &mut Poller, scratch: &mut [u8]) -> bool {
        let Some(liveness) = &mut self.liveness else { return false };
        let mut step = || {
            if !self.unwritten.is_empty() {
                let taken = self.stream.write(&self.unwritten)?;
                self.unwritten.drain(..taken);
                liveness.count_written(taken);
            }
            if self.unwritten.is_empty() && !self.is_shut_down {
                self.unwritten = Vec::new();
                self.stream.finish()?;
                self.is_shut_down = true;
                liveness.count_written(1); // The kernel counts the FIN as a byte.
            }
            liveness.count_read(self.stream.read(scratch)?);
            let flags = if self.is_shut_down { Flags::IN } else { Flags::IN | Flags::OUT };
            poller.register(id, &self.stream, &mut self.interest, flags)
        };
        step().is_ok()
    }

    /// Whether the peer's kernel has yet to acknowledge a send or write that has completed.
    pub fn is_delivering(&self) -> bool {
        self.liveness.as_ref().is_some_and(|liveness| liveness.has_undelivered(&self.stream))
    }

    pub fn is_overdue(&self, now: Duration) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= now)
    }

    /// When to call this again, or `None` if it is time to close the socket.
    pub fn handle_timeout(&mut self, now: Duration) -> Option<Duration> {
        let is_delivering = self.is_delivering();
        let liveness = self.liveness.as_mut()?;
        let expiry = *self.expiry.get_or_insert(now + liveness.timeout);
        if !is_delivering {
            return (now < expiry).then_some(expiry);
        }
        liveness.start(now);
        if liveness.has_timed_out(now, &self.stream, true) { None } else { liveness.due }
    }
}
