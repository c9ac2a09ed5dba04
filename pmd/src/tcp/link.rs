//! A queue as the place where TCP's frames go.

use std::net::IpAddr;

use enara_net::tcp;

use crate::net::Mac;
use crate::reactor::Registration;
use crate::{Batch, Error, Queue};

pub(super) struct Link {
    pub reactor: Registration,
    /// Frames that have been written, and that the queue has yet to take.
    ready: Batch,
    /// Takes a frame that no buffer holds, after the port's MTU has been lowered. TCP finds the new
    /// size as it would a smaller hop's.
    oversized: Vec<u8>,
}

impl Link {
    pub fn new(reactor: Registration) -> Self {
        Self { reactor, ready: Batch::new(), oversized: Vec::new() }
    }

    #[inline(always)]
    pub fn is_backed_up(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Sends all that the queue takes now.
    #[inline(always)]
    pub fn flush(&mut self) -> Result<(), Error> {
        while !self.ready.is_empty() {
            match self.reactor.with_queue(|queue| queue.send(&mut self.ready))?.refusal() {
                Some(refusal) if !refusal.is_transient() => drop(self.ready.pop_front()),
                _ => break,
            }
        }
        Ok(())
    }

    #[cold]
    fn make_room(&mut self) -> Option<()> {
        self.flush().ok()?; // The flush that follows meets the error again.
        (self.ready.room() > 0).then_some(())
    }

    #[cold]
    fn oversized(&mut self, len: usize) -> &mut [u8] {
        self.oversized.resize(len, 0);
        &mut self.oversized
    }
}

impl tcp::Link for Link {
    #[inline(always)]
    fn frame(&mut self, len: usize) -> Option<&mut [u8]> {
        if self.ready.room() == 0 {
            self.make_room()?;
        }
        let mut packet = self.reactor.with_queue(Queue::alloc)?;
        packet.request_checksums();
        if packet.append_stale(len).is_err() {
            return Some(self.oversized(len));
        }
        self.ready.push(packet).ok()?;
        self.ready.last_mut().map(AsMut::as_mut)
    }

    /// Asks the host, whose table has the answers that came on any queue.
    fn next_hop(&mut self, peer: IpAddr) -> Option<Mac> {
        self.reactor.with_host(|host, queue| host.try_resolve(queue, peer)).ok()?
    }
}
