//! The UDP that arrives on a stack's queue, kept for the program.

use std::mem;

use enara_base::frame::{ETHERNET_HEADER, Headers};

use crate::net::Host;
use crate::{Batch, Packet, Protocol};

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

    /// Keeps a packet if it is UDP for `host` and there is room. Otherwise it comes back.
    pub fn offer(&mut self, packet: Packet, host: &Host) -> Result<(), Packet> {
        if !is_udp_for(&packet, host) {
            return Err(packet);
        }
        self.waiting.push(packet).inspect_err(|_| self.missed += 1)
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

fn is_udp_for(frame: &[u8], host: &Host) -> bool {
    Headers::parse(frame).is_some_and(|headers| {
        let to = &frame[headers.destination];
        headers.network.start == ETHERNET_HEADER
            && headers.transport.is_some_and(|transport| transport.protocol == Protocol::Udp)
            && host.addresses().iter().any(|own| match own.ip() {
                std::net::IpAddr::V4(ip) => ip.octets() == to,
                std::net::IpAddr::V6(ip) => ip.octets() == to,
            })
    })
}
