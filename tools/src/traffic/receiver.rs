//! The receiving half of a queue: finds the payloads, and answers ARP and its kin.

use enara::net::Host;
use enara::{Batch, Packet, Protocol, Queue, checksum};
use enara_base::frame::Headers;

use super::vlan;
use crate::failure::Failure;

/// Up to a ring of frames is received per poll, so that replies are not lost while sending.
pub const MAX_RX_BURSTS: usize = 32;

pub struct Receiver {
    pub host: Host,
    /// Whether to take UDP to any address and on any VLAN, and not only the host's.
    promiscuous: bool,
    arrived: Batch,
    others: Batch,
}

impl Receiver {
    pub fn new(host: &Host, promiscuous: bool) -> Self {
        Self { host: host.clone(), promiscuous, arrived: Batch::new(), others: Batch::new() }
    }

    /// Receives one burst, and shows `deliver` each UDP payload. Returns whether more may wait.
    #[inline]
    pub fn poll(
        &mut self,
        queue: &mut Queue,
        mut deliver: impl FnMut(&[u8]),
    ) -> Result<bool, Failure> {
        let count = if self.promiscuous {
            self.poll_promiscuous(queue, deliver)?
        } else {
            self.host.recv(queue, &mut self.arrived, |datagram| deliver(datagram.payload()))?
        };
        Ok(count == self.arrived.capacity())
    }

    #[inline(never)]
    fn poll_promiscuous(
        &mut self,
        queue: &mut Queue,
        mut deliver: impl FnMut(&[u8]),
    ) -> Result<usize, Failure> {
        let Self { host, arrived, others, .. } = self;
        let count = queue.recv(arrived)?;
        arrived.retain_into(others, |packet| udp_payload(packet).map(&mut deliver).is_some());
        queue.recycle(arrived);
        others.retain_into(arrived, |packet| vlan::answer(packet, |it| host.answer(it)));
        if !others.is_empty() {
            queue.send(others)?;
            queue.recycle(others);
        }
        host.serve(queue, arrived)?;
        Ok(count)
    }
}

/// The payload of a whole datagram with good checksums.
fn udp_payload(packet: &Packet) -> Option<&[u8]> {
    let headers = Headers::parse(packet)?;
    let is_good = headers.transport?.protocol == Protocol::Udp && checksum::is_valid(packet);
    packet.get(headers.total_len()..headers.end).filter(|_| is_good)
}
