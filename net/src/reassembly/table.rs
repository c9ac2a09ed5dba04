//! The datagrams that are being reassembled, bounded in number and in time.

use std::cmp::Reverse;
use std::fmt;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use enara_base::{Packet, QueueCounters, lock};

use super::buffer::Buffer;
use super::fragment::{Fragment, Key};
use crate::Datagram;

const SLOTS: usize = 64;
/// Far below the RFCs' minute, as a fast sender soon reuses IPv4's identifications (RFC 4963).
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Table(Mutex<Vec<Slot>>);

struct Slot {
    entry: Option<Entry>,
    /// `None` while a [`Reassembled`] has it.
    buffer: Option<Box<Buffer>>,
}

#[derive(Clone, Copy)]
struct Entry {
    key: Key,
    state: State,
    expires: Duration,
    /// The entries that its sender has.
    share: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Partial,
    /// It waits for [`Table::take`].
    Complete,
    /// It has been counted, and stays so that its other fragments are dropped too (RFC 5722).
    Refused,
}

/// A whole datagram with a good checksum. Dropping it frees its buffer.
pub struct Reassembled<'a> {
    table: &'a Table,
    slot: usize,
    buffer: Option<Box<Buffer>>,
}

impl Table {
    pub fn new() -> Self {
        let slot = |_| Slot { entry: None, buffer: Some(Box::new(Buffer::new())) };
        Self(Mutex::new((0..SLOTS).map(slot).collect()))
    }

    /// When a datagram whose first fragment comes `now` is given up.
    pub fn expiry(now: Duration) -> Duration {
        now + TIMEOUT
    }

    /// Copies a fragment in. If that completes a good datagram, returns its destination port.
    pub fn add(
        &self,
        fragment: &Fragment<'_>,
        now: Duration,
        counters: &QueueCounters,
    ) -> Option<u16> {
        let mut slots = lock(&self.0);
        let at = find(&slots, fragment.key, false)
            .or_else(|| claim(&mut slots, fragment, now, counters))?;
        let Slot { entry: Some(entry), buffer: Some(buffer) } = &mut slots[at] else { return None };
        if entry.state == State::Refused {
            return None;
        }
        if buffer.add(fragment).is_err() {
            entry.state = State::Refused;
            counters.rx_frag_errors.add(1);
            return None;
        }
        if !buffer.is_complete() {
            return None;
        }
        entry.state = State::Complete;
        let port = buffer.checked_port();
        if port.is_none() {
            counters.rx_udp_errors.add(1);
            release(&mut slots, at);
        }
        port
    }

    /// The complete datagram that `fragment` is part of, unless that has been given up since.
    pub fn take(&self, fragment: &Fragment<'_>) -> Option<Reassembled<'_>> {
        let mut slots = lock(&self.0);
        let slot = find(&slots, fragment.key, true)?;
        release(&mut slots, slot);
        Some(Reassembled { table: self, slot, buffer: slots[slot].buffer.take() })
    }

    /// Gives up the datagrams whose time is over, and returns when the next one's is.
    pub fn expire(&self, now: Duration, counters: &QueueCounters) -> Option<Duration> {
        let mut slots = lock(&self.0);
        for at in 0..slots.len() {
            if slots[at].entry.is_some_and(|entry| entry.expires <= now) {
                match release(&mut slots, at) {
                    Some(State::Partial) => counters.rx_frag_timeouts.add(1),
                    Some(State::Complete) => counters.rx_udp_unread.add(1),
                    _ => {}
                }
            }
        }
        slots.iter().filter_map(|slot| Some(slot.entry?.expires)).min()
    }
}

/// The oldest such entry. A sender may reuse an identification while its last datagram waits.
fn find(slots: &[Slot], key: Key, is_complete: bool) -> Option<usize> {
    let entries =
        slots.iter().enumerate().filter_map(|(at, slot)| Some((at, slot.entry.as_ref()?)));
    entries
        .filter(|(_, entry)| entry.key == key && (entry.state == State::Complete) == is_complete)
        .min_by_key(|(_, entry)| entry.expires)
        .map(|(at, _)| at)
}

/// A slot for a new datagram. With none free, the sender that has the most loses its oldest, so no
/// sender can take from one that has fewer.
fn claim(
    slots: &mut [Slot],
    fragment: &Fragment<'_>,
    now: Duration,
    counters: &QueueCounters,
) -> Option<usize> {
    let sender = fragment.key.source;
    let free = slots.iter().position(|slot| slot.entry.is_none() && slot.buffer.is_some());
    let rank = |entry: &Entry| (entry.share, entry.key.source == sender, Reverse(entry.expires));
    let at = free.or_else(|| {
        let ranks =
            slots.iter().enumerate().filter_map(|(at, it)| Some((rank(&it.entry?), Reverse(at))));
        ranks.max().map(|(_, Reverse(at))| at)
    });
    let is_loss = |at| release(slots, at).is_some_and(|state| state != State::Refused);
    counters.rx_frag_evictions.add(at.is_none_or(is_loss).into());
    let slot = &mut slots[at?];
    slot.buffer.as_mut()?.reset(fragment.headers);
    let (key, expires) = (fragment.key, Table::expiry(now));
    slot.entry = Some(Entry { key, state: State::Partial, expires, share: 0 });
    update_share(slots, sender);
    at
}

/// Frees a slot, and returns the state that it was in.
fn release(slots: &mut [Slot], at: usize) -> Option<State> {
    let entry = slots[at].entry.take()?;
    update_share(slots, entry.key.source);
    Some(entry.state)
}

fn update_share(slots: &mut [Slot], sender: IpAddr) {
    let is_senders = |entry: &Entry| entry.key.source == sender;
    let share = slots.iter().filter(|slot| slot.entry.as_ref().is_some_and(is_senders)).count();
    for entry in slots.iter_mut().filter_map(|slot| slot.entry.as_mut()) {
        if is_senders(entry) {
            entry.share = share;
        }
    }
}

impl Reassembled<'_> {
    /// The datagram, whose last fragment to arrive was `packet`.
    #[inline(always)]
    pub fn datagram<'a>(&'a self, packet: &'a Packet) -> Datagram<'a> {
        let (headers, payload) = self.buffer.as_deref().map(Buffer::parts).unwrap_or_default();
        Datagram::from_parts(packet, headers, payload)
    }
}

impl Drop for Reassembled<'_> {
    #[cold]
    fn drop(&mut self) {
        lock(&self.table.0)[self.slot].buffer = self.buffer.take();
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").finish_non_exhaustive()
    }
}
