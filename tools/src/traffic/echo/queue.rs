//! Echoes one queue's packets, reusing the buffers that they arrived in.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use enara::net::Host;
use enara::{Batch, Packet, Queue, checksum};
use enara_base::frame::Headers;
use enara_generator::FCS;

use super::counts::{Counts, Settings};
use crate::failure::Failure;
use crate::traffic::vlan;
use crate::traffic::workers::{Progress, Task};

#[repr(align(128))]
pub struct EchoTask<'a> {
    pub counts: Counts,
    queue: &'a mut Queue,
    host: Host,
    settings: Settings<'a>,
    /// Whether the host is in a multicast group, and so must answer queries.
    is_member: bool,
    replies: Batch,
    others: Batch,
    spent: Batch,
    progress: Progress,
}

impl<'a> EchoTask<'a> {
    pub fn new(queue: &'a mut Queue, host: &Host, settings: Settings<'a>, is_member: bool) -> Self {
        Self {
            counts: Counts::default(),
            queue,
            host: host.clone(),
            settings,
            is_member,
            replies: Batch::new(),
            others: Batch::new(),
            spent: Batch::new(),
            progress: Progress { sending: true, ..Progress::default() },
        }
    }

    fn receive(&mut self, clock: &impl Fn() -> u64) -> Result<(), Failure> {
        let Self { counts, queue, host, settings, .. } = self;
        let count = queue.recv(&mut self.replies)?;
        self.progress.received += count as u64;
        let (task, now) = (queue.index(), if count > 0 { clock() } else { 0 });
        let mut reply = |packet: &mut Packet| {
            let Some(datagram) = host.datagram(packet) else { return host.answer(packet) };
            let (len, to) = (datagram.payload().len(), datagram.destination().ip());
            if let Some(answer) = settings.tally.note(task, datagram.payload(), now) {
                return write_answer(packet, host, to, &answer).is_some() && host.reflect(packet);
            }
            let is_reflected = host.reflect(packet);
            if is_reflected || self.is_member && to.is_multicast() {
                counts.add(len);
            }
            is_reflected && !settings.sink
        };
        self.replies.retain_into(&mut self.others, |packet| vlan::answer(packet, &mut reply));
        if self.is_member {
            // Datagrams that were turned around are no longer for the host, and would count as lost.
            self.others.retain_into(&mut self.spent, |packet| {
                Headers::parse(packet).is_none_or(|headers| headers.transport.is_none())
            });
            queue.recycle(&mut self.spent);
            host.serve(queue, &mut self.others)?;
        }
        queue.recycle(&mut self.others);
        Ok(())
    }

    /// Packets that the queue refuses temporarily are retried on the next poll.
    fn send(&mut self) -> Result<(), Failure> {
        let bytes = |batch: &Batch| batch.iter().map(|it| (it.len() + FCS) as u64).sum::<u64>();
        let offered = bytes(&self.replies);
        let sent = self.queue.send(&mut self.replies)?;
        self.progress.sent += sent.count() as u64;
        self.progress.bytes += offered - bytes(&self.replies);
        if sent.refusal().is_some_and(|refusal| !refusal.is_transient()) {
            self.replies.pop_front();
        }
        Ok(())
    }
}

/// Puts `answer` in place of a question that went `to` the host or a group, and leaves the datagram
/// addressed to the host.
#[cold]
fn write_answer(packet: &mut Packet, host: &Host, to: IpAddr, answer: &[u8]) -> Option<()> {
    let headers = Headers::parse(packet)?;
    packet.get_mut(headers.total_len()..)?.get_mut(..answer.len())?.copy_from_slice(answer);
    if to.is_multicast() {
        let field = packet.get_mut(headers.destination)?;
        match host.addresses().iter().find(|own| own.ip().is_ipv4() == to.is_ipv4())?.ip() {
            IpAddr::V4(own) => field.copy_from_slice(&own.octets()),
            IpAddr::V6(own) => field.copy_from_slice(&own.octets()),
        }
    }
    checksum::fill(packet);
    Some(())
}

impl Task for EchoTask<'_> {
    fn poll(&mut self, clock: &impl Fn() -> u64, may_send: bool) -> Result<(), Failure> {
        self.progress.sending = may_send;
        if may_send && self.replies.is_empty() {
            self.receive(clock)?;
        }
        if self.replies.is_empty() { Ok(()) } else { self.send() }
    }

    fn progress(&self) -> Progress {
        self.progress
    }

    fn wakeup(&self) -> Option<io::Result<OwnedFd>> {
        self.settings.sleep.then(|| self.queue.as_fd().try_clone_to_owned())
    }

    fn arm(&mut self) -> Result<bool, Failure> {
        Ok(self.replies.is_empty() && self.queue.arm()?)
    }
}
