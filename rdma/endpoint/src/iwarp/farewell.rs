//! A socket whose queue pair has closed.
//!
//! Closing a socket that the peer still sends to resets it, and that would lose sends which have
//! completed, or the terminate. So it is kept until the peer has closed too.

use std::time::Duration;

use super::poller::{Flags, Interest, Poller};
use super::socket::Stream;
use crate::commons::Booking;

pub(super) struct Farewell {
    stream: Stream,
    interest: Interest,
    unwritten: Vec<u8>,
    /// How long it is kept at most.
    pub patience: Duration,
    pub booking: Booking,
}

impl Farewell {
    pub fn new(stream: Stream, interest: Interest, unwritten: Vec<u8>, patience: Duration) -> Self {
        Self { stream, interest, unwritten, patience, booking: Booking::default() }
    }

    pub fn end(mut self, poller: &mut Poller) {
        poller.forget(&self.stream, &mut self.interest);
    }

    /// Writes what it can and discards what has come. It says whether there is more to wait for.
    pub fn advance(&mut self, id: u64, poller: &mut Poller, scratch: &mut [u8]) -> bool {
        let mut step = || {
            if !self.unwritten.is_empty() {
                let taken = self.stream.write(&self.unwritten)?;
                self.unwritten.drain(..taken);
            }
            let mut flags = Flags::IN | Flags::OUT;
            if self.unwritten.is_empty() {
                (flags, self.unwritten) = (Flags::IN, Vec::new());
                self.stream.finish()?;
            }
            self.stream.read(scratch)?;
            poller.watch(id, &self.stream, &mut self.interest, flags)
        };
        !self.patience.is_zero() && step().is_ok()
    }
}
