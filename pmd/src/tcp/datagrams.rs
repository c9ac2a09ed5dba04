//! The UDP that arrives on a stack's queue, kept for the program.

use std::mem;

use enara_net::Fragmented;

use crate::reactor::Registration;
use crate::{Batch, Packet};

/// The most datagrams that are kept.
const HELD: usize = 128;

pub(super) struct Datagrams {
    waiting: Batch,
    /// Takes the place of `waiting` while the program reads those.
    spare: Option<Batch>,
    pub missed: u64,
}

impl Datagrams {
    pub fn new() -> Self {
        Self {
            waiting: Batch::with_capacity(HELD),
            spare: Some(Batch::with_capacity(HELD)),
            missed: 0,
        }
    }

    /// Takes a packet if it is UDP for the host. Otherwise it comes back. Of a datagram's fragments,
    /// the one that completes it waits in its place.
    pub fn offer(&mut self, packet: Packet, reactor: &mut Registration) -> Result<(), Packet> {
        let interface = reactor.host().interface();
        if !interface.is_udp_for_host(&packet) {
            if !interface.is_fragment(&packet) {
                return Err(packet);
            }
            // A shared reactor passes on only the fragment that completes a datagram.
            if !reactor.is_shared()
                && reactor.with_host(|host, queue| host.add_fragment(queue, &packet))
                    == Fragmented::Consumed
            {
                reactor.with_queue(|queue| queue.recycle_packet(packet));
                return Ok(());
            }
        }
        if let Err(packet) = self.waiting.push(packet) {
            self.missed += 1;
            reactor.with_host(|host, queue| host.drop_for_backlog(queue, packet));
        }
        Ok(())
    }

    /// The datagrams so far, unless there are none or the program is reading earlier ones.
    pub fn take(&mut self) -> Option<Batch> {
        let spare = self.spare.take_if(|_| !self.waiting.is_empty())?;
        Some(mem::replace(&mut self.waiting, spare))
    }

    /// Takes back the batch from [`Datagrams::take`], emptied.
    pub fn give_back(&mut self, batch: Batch) {
        self.spare = Some(batch);
    }
}
