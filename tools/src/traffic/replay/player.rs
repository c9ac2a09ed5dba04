//! The replay task of one queue.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use enara::net::{Host, Mac};
use enara::{Batch, Packet, Queue};
use enara_generator::FCS;
use rtrb::Consumer;

use super::skipped::{Skip, Skipped};
use super::source::{Content, Item};
use crate::failure::Failure;
use crate::histogram::RoundTrips;
use crate::pcap::frame::{Ethernet, MACS, Unfit};
use crate::pcap::writer::{self, Capture};
use crate::traffic::interface::{NEXT_HOP_REFRESH, no_answer};
use crate::traffic::receiver::MAX_RX_BURSTS;
use crate::traffic::schedule::{Plan, Schedule};
use crate::traffic::workers::{Progress, Task};

/// Only one player has a sender, so that frames are sent in file order. Every player counts
/// received frames.
#[repr(align(128))]
pub struct Player<'a> {
    pub sender: Option<Sender<'a>>,
    queue: &'a mut Queue,
    host: Host,
    arrived: Batch,
    received: u64,
}

impl<'a> Player<'a> {
    pub fn new(queue: &'a mut Queue, host: &Host, sender: Option<Sender<'a>>) -> Self {
        Self { sender, queue, host: host.clone(), arrived: Batch::new(), received: 0 }
    }
}

impl Task for Player<'_> {
    fn poll(&mut self, clock: &impl Fn() -> u64, may_send: bool) -> Result<(), Failure> {
        if let Some(sender) = self.sender.as_mut().filter(|sender| sender.schedule.is_open()) {
            sender.poll(self.queue, &self.host, clock, may_send)?;
        }
        for _ in 0..MAX_RX_BURSTS {
            match self.host.recv(self.queue, &mut self.arrived, |_| {})? {
                0 => break,
                count => self.received += count as u64,
            }
        }
        Ok(())
    }

    fn progress(&self) -> Progress {
        let idle = Progress { received: self.received, ..Progress::default() };
        self.sender.as_ref().map_or(idle, |sender| Progress {
            sent: sender.sent,
            bytes: sender.bytes,
            sending: sender.schedule.is_open(),
            blocked: sender.is_blocked && sender.schedule.is_open(),
            ..idle
        })
    }
}

/// How a [`Sender`] treats its frames.
pub struct Settings<'a> {
    pub path: &'a Path,
    pub skip_unfit: bool,
    /// The plan's rate is in bytes, not frames.
    pub paced_by_size: bool,
    /// The destination of frames that lack MAC addresses. Resolving it may take `timeout`.
    pub peer: Option<IpAddr>,
    pub timeout: Duration,
    pub capture: Option<&'a Capture>,
}

pub struct Sender<'a> {
    pub schedule: Schedule,
    /// The result of reading the file, once it has ended. Frames before an error are still sent.
    pub ending: Option<Result<(), Failure>>,
    pub skipped: Skipped,
    /// How long after its recorded time the queue had taken each frame.
    pub lateness: RoundTrips,
    /// When the first frame was ready, and its time in the file.
    origin: Option<(u64, u64)>,
    items: Consumer<Item>,
    settings: Settings<'a>,
    next_hop: Option<Mac>,
    /// When the next hop was last looked up, or first asked for if it is unknown.
    looked_up: Option<u64>,
    waiting: Batch,
    /// One for each frame in `waiting`.
    labels: VecDeque<Label>,
    is_blocked: bool,
    sent: u64,
    bytes: u64,
}

struct Label {
    number: u64,
    size: u64,
    /// If the recorded times are kept.
    due: Option<u64>,
}

impl<'a> Sender<'a> {
    pub fn new(items: Consumer<Item>, plan: Plan, settings: Settings<'a>) -> Self {
        Self {
            schedule: Schedule::new(plan),
            ending: None,
            skipped: Skipped::default(),
            lateness: RoundTrips::default(),
            origin: None,
            items,
            settings,
            next_hop: None,
            looked_up: None,
            waiting: Batch::new(),
            labels: VecDeque::with_capacity(Batch::new().capacity()),
            is_blocked: false,
            sent: 0,
            bytes: 0,
        }
    }

    fn poll(
        &mut self,
        queue: &mut Queue,
        host: &Host,
        clock: &impl Fn() -> u64,
        may_send: bool,
    ) -> Result<(), Failure> {
        let now = clock();
        let is_done =
            self.waiting.is_empty() && (self.ending.is_some() || self.schedule.is_exhausted());
        if is_done || !may_send || self.schedule.is_overdue(now) {
            queue.recycle(&mut self.waiting);
            self.schedule.close(now);
            return Ok(());
        }
        self.is_blocked = false;
        for _ in 0..self.waiting.room() {
            if self.ending.is_some()
                || self.schedule.is_exhausted()
                || self.schedule.due(now, 1).count == 0
            {
                break;
            }
            match self.take_item(queue, host, now) {
                Ok(true) => {}
                Ok(false) => break,
                Err(failure) => self.ending = Some(Err(failure)),
            }
        }
        if self.waiting.is_empty() { Ok(()) } else { self.send(queue, clock) }
    }

    /// Takes the next item. Returns false if none can be taken yet.
    fn take_item(&mut self, queue: &mut Queue, host: &Host, now: u64) -> Result<bool, Failure> {
        let is_abandoned = self.items.is_abandoned();
        let (mut packet, mut due) = (None, None);
        match self.items.peek().map(|item| &item.content) {
            Err(_) if is_abandoned => return Err(Failure::new("the file's reader panicked")),
            Err(_) => return Ok(false),
            // Whether the pass sent anything is not known yet.
            Ok(Content::EndOfPass) if self.sent == 0 && !self.waiting.is_empty() => {
                return Ok(false);
            }
            Ok(&Content::Frame(Ethernet { has_macs, .. }, time)) => {
                if !has_macs && !self.look_up_next_hop(queue, host, now)? {
                    return Ok(false);
                }
                due = time.map(|time| {
                    let (start, first) = *self.origin.get_or_insert((now, time));
                    start.saturating_add(time - first)
                });
                if due.is_some_and(|due| due > now) {
                    return Ok(false);
                }
                packet = queue.alloc();
                if packet.is_none() {
                    self.is_blocked = true;
                    return Ok(false);
                }
            }
            Ok(_) => {}
        }
        let Item { number, content } = self.items.pop()?;
        match (content, packet) {
            (Content::Frame(frame, _), Some(packet)) => {
                self.stage(number, due, &frame, packet, host)?
            }
            (Content::Skipped(skip), _) => self.skip(number, skip)?,
            // If one pass sent nothing, no later one would.
            (Content::EndOfPass, _) if self.sent == 0 => self.ending = Some(Ok(())),
            (Content::End(end), _) => self.ending = Some(end.map_err(|it| self.fail(number, it))),
            _ => {}
        }
        Ok(true)
    }

    /// Returns whether the lookup has finished, which is always so if there is no peer.
    fn look_up_next_hop(
        &mut self,
        queue: &mut Queue,
        host: &Host,
        now: u64,
    ) -> Result<bool, Failure> {
        let Some(peer) = self.settings.peer else { return Ok(true) };
        let waited = now - *self.looked_up.get_or_insert(now);
        if self.next_hop.is_some() && waited < NEXT_HOP_REFRESH {
            return Ok(true);
        }
        self.next_hop = host.try_resolve(queue, peer)?.or(self.next_hop);
        if self.next_hop.is_some() {
            self.looked_up = Some(now);
        } else if Duration::from_nanos(waited) >= self.settings.timeout {
            return Err(no_answer(peer, self.settings.timeout));
        }
        Ok(self.next_hop.is_some())
    }

    fn stage(
        &mut self,
        number: u64,
        due: Option<u64>,
        frame: &Ethernet,
        mut packet: Packet,
        host: &Host,
    ) -> Result<(), Failure> {
        packet.extend_from_slice(&frame.bytes)?;
        if !frame.has_macs {
            let Some(next_hop) = self.next_hop else {
                return self.skip(number, Unfit::NoNextHop.into());
            };
            packet[..MACS].copy_from_slice([next_hop, host.mac()].as_flattened());
        }
        let size = packet.len() + FCS;
        self.schedule.take_one(if self.settings.paced_by_size { size } else { 1 });
        self.labels.push_back(Label { number, size: size as u64, due });
        let _ = self.waiting.push(packet); // The caller's loop is bounded by its room.
        Ok(())
    }

    fn send(&mut self, queue: &mut Queue, clock: &impl Fn() -> u64) -> Result<(), Failure> {
        let sent = writer::send(queue, &mut self.waiting, self.settings.capture)?;
        self.sent += sent.count() as u64;
        let mut now = None;
        for Label { size, due, .. } in self.labels.drain(..sent.count()) {
            self.bytes += size;
            if let Some(due) = due {
                self.lateness.record(now.get_or_insert_with(clock).saturating_sub(due));
            }
        }
        self.is_blocked = sent.refusal().is_some_and(|refusal| refusal.is_transient());
        if let Some(refusal) = sent.refusal().filter(|refusal| !refusal.is_transient())
            && let Some(Label { number, .. }) = self.labels.pop_front()
        {
            self.waiting.pop_front();
            self.skip(number, Unfit::Refused(refusal).into())?;
        }
        Ok(())
    }

    fn skip(&mut self, number: u64, skip: Skip) -> Result<(), Failure> {
        if skip.is_fatal() && !self.settings.skip_unfit {
            let cause = format_args!("{skip}; --skip-unfit leaves such frames out");
            return Err(self.fail(number, cause));
        }
        self.skipped.add(number, skip);
        Ok(())
    }

    fn fail(&self, number: u64, cause: impl Display) -> Failure {
        let path = self.settings.path.display();
        Failure::new(format!("cannot replay frame {number} of {path}: {cause}"))
    }
}
