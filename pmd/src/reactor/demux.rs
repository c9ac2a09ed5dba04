//! Sorts a shared queue's frames among its registrations, and keeps their timers.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use enara_base::frame::{ETHERNET_HEADER, Headers};
use enara_base::wake::Wakeup;
use enara_base::{BatchInternals, fail, lock};
use enara_net::Fragmented;

use crate::net::Host;
use crate::{Batch, Error, Protocol, Queue};

/// The frames that may wait for one registration. Further ones are dropped, as by a full ring.
const BACKLOG: usize = 256;
const BURST: usize = 64;

/// A kind of frame. Each frame goes to the most specific selector that is registered.
///
/// Only the protocol and the port are looked at. Checking addresses and checksums is left to the
/// receiver. Fragmented UDP for the host is reassembled first, and only
/// [`Registration::recv_datagrams`](super::Registration::recv_datagrams) can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Selector {
    /// TCP, and ICMP errors about it.
    Tcp,
    /// UDP to this port. RoCE's is 4791. It includes frames whose tag has only a priority.
    UdpPort(u16),
    /// UDP to any other port.
    Udp,
    /// Whatever no other selector takes and the host does not answer, including other IP fragments
    /// and frames with a VLAN tag.
    Other,
}

#[derive(Clone)]
pub(super) struct SharedDemux(Arc<Mutex<Demux>>);

impl SharedDemux {
    pub fn new(demux: Demux) -> Self {
        Self(Arc::new(Mutex::new(demux)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Demux> {
        lock(&self.0)
    }

    /// The queue and the host, if this is the last handle.
    pub fn into_inner(self) -> Result<(Queue, Host), Self> {
        let demux = Arc::try_unwrap(self.0).map_err(Self)?;
        let Demux { queue, host, .. } = demux.into_inner().unwrap_or_else(PoisonError::into_inner);
        Ok((queue, host))
    }
}

pub(super) struct Demux {
    pub queue: Queue,
    pub host: Host,
    /// By a registration's slot. Each slot is reused once it is `None`.
    clients: Vec<Option<Client>>,
    selectors: Vec<(Selector, usize)>,
    arrivals: Batch,
    replies: Batch,
    /// For `Reactor::wait`, once it has been called.
    waiter: Option<Arc<Wakeup>>,
}

/// The reactor's side of a registration.
struct Client {
    backlog: Batch,
    missed: u64,
    timer: Option<Instant>,
    wakeup: Arc<Wakeup>,
}

impl Demux {
    pub fn new(queue: Queue, host: Host) -> Self {
        Self {
            queue,
            host,
            clients: Vec::new(),
            selectors: Vec::new(),
            arrivals: Batch::with_capacity(BURST),
            replies: Batch::with_capacity(BURST),
            waiter: None,
        }
    }

    /// Returns the new registration's slot, and what it sleeps on.
    pub fn add(&mut self, selectors: &[Selector]) -> Result<(usize, Arc<Wakeup>), Error> {
        if let Some(taken) = selectors.iter().find(|&&selector| self.slot_of(selector).is_some()) {
            fail!(InUse, "{taken:?} is already registered on this queue: drop its user first");
        }
        let wakeup = Arc::new(Wakeup::new(self.queue.as_fd())?);
        let slot = self.clients.iter().position(Option::is_none).unwrap_or(self.clients.len());
        self.clients.resize_with(self.clients.len().max(slot + 1), || None);
        let backlog = Batch::with_capacity(BACKLOG);
        self.clients[slot] =
            Some(Client { backlog, missed: 0, timer: None, wakeup: wakeup.clone() });
        self.selectors.extend(selectors.iter().map(|&selector| (selector, slot)));
        Ok((slot, wakeup))
    }

    pub fn remove(&mut self, slot: usize) {
        self.selectors.retain(|&(_, owner)| owner != slot);
        self.clients[slot] = None;
    }

    /// Appends the frames for `slot` to `batch`, and returns how many.
    pub fn recv(&mut self, slot: usize, batch: &mut Batch) -> Result<usize, Error> {
        self.host.poll_timers(&mut self.queue);
        // A receiver that is behind leaves frames in the ring, where there is more room.
        let polled =
            if self.waiting(slot) < batch.room().min(BURST) { self.sort(slot) } else { Ok(()) };
        match self.clients[slot].as_mut().map_or(0, |it| batch.fill(it.backlog.drain(), Some)) {
            0 => polled.map(|()| 0),
            count => Ok(count),
        }
    }

    /// The number of frames that wait for `slot`.
    pub fn waiting(&self, slot: usize) -> usize {
        self.clients[slot].as_ref().map_or(0, |client| client.backlog.len())
    }

    pub fn missed(&self, slot: usize) -> u64 {
        self.clients[slot].as_ref().map_or(0, |client| client.missed)
    }

    pub fn set_timer(&mut self, slot: usize, delay: Option<Duration>) {
        let Some(client) = &mut self.clients[slot] else { return };
        let timer = delay.and_then(|delay| Instant::now().checked_add(delay));
        let is_sooner = timer.is_some_and(|new| client.timer.is_none_or(|old| new < old));
        client.timer = timer;
        if is_sooner && let Some(waiter) = &self.waiter {
            waiter.wake();
        }
    }

    /// Arms the queue for one sleeper, and returns whether that may sleep.
    pub fn arm(&mut self, wakeup: &Wakeup) -> Result<bool, Error> {
        let armed = self.queue.arm();
        if matches!(armed, Ok(true)) {
            wakeup.arm();
        } else {
            // This may have consumed the interrupt that other sleepers are waiting for.
            let clients = self.clients.iter().flatten().map(|client| &client.wakeup);
            clients.chain(&self.waiter).for_each(|sleeper| sleeper.wake());
        }
        armed
    }

    /// What to sleep on for all registrations and for how long, or `None` if there is work.
    pub fn arm_all(&mut self) -> Result<Option<(Arc<Wakeup>, Duration)>, Error> {
        let first_timer = self.clients.iter().flatten().filter_map(|client| client.timer).min();
        let delay = first_timer.map_or(Duration::MAX, |timer| timer.duration_since(Instant::now()));
        let delay = self.host.poll_delay(&self.queue).map_or(delay, |hosts| hosts.min(delay));
        if delay.is_zero() || self.clients.iter().flatten().any(|it| !it.backlog.is_empty()) {
            return Ok(None);
        }
        let waiter = match &self.waiter {
            Some(waiter) => waiter.clone(),
            None => self.waiter.insert(Arc::new(Wakeup::new(self.queue.as_fd())?)).clone(),
        };
        Ok(self.arm(&waiter)?.then_some((waiter, delay)))
    }

    /// Receives a burst on behalf of the registration in slot `caller`, and sorts it.
    fn sort(&mut self, caller: usize) -> Result<(), Error> {
        self.queue.recv(&mut self.arrivals)?;
        self.arrivals.reverse();
        while let Some(mut packet) = self.arrivals.pop() {
            let mut slot = self.classify(&packet);
            if slot.is_none() {
                if self.host.answer_on(&self.queue, &mut packet) {
                    let _ = self.replies.push(packet); // It is as large as a burst.
                    continue;
                }
                match self.host.add_fragment(&self.queue, &packet) {
                    Fragmented::No => {}
                    Fragmented::Complete(port) => slot = self.slot_of_udp(port),
                    Fragmented::Consumed => {
                        self.queue.recycle_packet(packet);
                        continue;
                    }
                }
            }
            let slot = slot.or_else(|| self.slot_of(Selector::Other));
            let Some(client) = slot.and_then(|slot| self.clients[slot].as_mut()) else {
                self.host.count_unread(&self.queue, &packet);
                self.queue.recycle_packet(packet);
                continue;
            };
            if client.backlog.is_empty() && slot != Some(caller) {
                // A sleeper takes the lock before it looks, so it cannot be too early.
                client.wakeup.wake();
                if let Some(waiter) = &self.waiter {
                    waiter.wake();
                }
            }
            if let Err(packet) = client.backlog.push(packet) {
                client.missed += 1;
                self.host.drop_for_backlog(&mut self.queue, packet);
            }
        }
        if self.replies.is_empty() {
            return Ok(());
        }
        let sent = self.queue.send(&mut self.replies);
        self.queue.recycle(&mut self.replies); // The peer repeats a request that gets no reply.
        sent.map(drop)
    }

    /// The slot that has registered for a TCP or UDP frame.
    fn classify(&self, frame: &[u8]) -> Option<usize> {
        let headers = Headers::parse(frame)?;
        let is_untagged = headers.network.start == ETHERNET_HEADER;
        #[cfg(feature = "tcp")]
        if headers.transport.is_none() && enara_net::tcp::IcmpError::parse(frame).is_some() {
            return self.slot_of(Selector::Tcp);
        }
        if headers.transport?.protocol == Protocol::Tcp {
            return self.slot_of(Selector::Tcp).filter(|_| is_untagged);
        }
        let port = u16::from_be_bytes(*frame.get(headers.network.end + 2..)?.first_chunk()?);
        if !is_untagged {
            let has_no_vlan = frame[ETHERNET_HEADER] & 0x0f == 0 && frame[ETHERNET_HEADER + 1] == 0;
            return self.slot_of(Selector::UdpPort(port)).filter(|_| has_no_vlan);
        }
        self.slot_of_udp(port)
    }

    fn slot_of_udp(&self, port: u16) -> Option<usize> {
        self.slot_of(Selector::UdpPort(port)).or_else(|| self.slot_of(Selector::Udp))
    }

    fn slot_of(&self, wanted: Selector) -> Option<usize> {
        self.selectors.iter().find(|(selector, _)| *selector == wanted).map(|&(_, slot)| slot)
    }
}
