//! The generator task of one queue: sends its share of each stream, and counts the replies.

use std::net::SocketAddr;

use enara::{Batch, Queue};
use enara_generator::{Generator, Stamp};

use super::interface::NEXT_HOP_REFRESH;
use super::receiver::{MAX_RX_BURSTS, Receiver};
use super::rx_stats::RxStats;
use super::schedule::Schedule;
use super::workers::{Progress, Task};
use crate::failure::Failure;
use crate::pcap::writer::{self, Capture};

/// One queue's share of one stream.
pub struct Lane {
    pub stream: usize,
    pub generator: Generator,
    pub schedule: Schedule,
    pub mean_size: f64,
    pub sent: u64,
    /// The destination, if its next hop is to be looked up again now and then.
    pub to: Option<SocketAddr>,
}

#[repr(align(128))]
pub struct QueueTask<'a> {
    pub lanes: Vec<Lane>,
    /// One for each stream, or none if another port receives them.
    pub rx_stats: Vec<RxStats>,
    queue: &'a mut Queue,
    receiver: Receiver,
    capture: Option<&'a Capture>,
    /// The first stream's run id. The others' follow it.
    first_run: u16,
    /// The lane to send next, which built the frames in `waiting`.
    turn: usize,
    /// Frames that the queue has not yet taken.
    waiting: Batch,
    open_lanes: usize,
    sent: u64,
    bytes: f64,
    received: u64,
    is_blocked: bool,
    /// When the next hops are to be looked up again.
    refresh_at: u64,
}

impl<'a> QueueTask<'a> {
    pub fn new(
        queue: &'a mut Queue,
        receiver: Receiver,
        lanes: Vec<Lane>,
        rx_stats: Vec<RxStats>,
        first_run: u16,
        capture: Option<&'a Capture>,
    ) -> Self {
        Self {
            open_lanes: lanes.len(),
            lanes,
            rx_stats,
            queue,
            receiver,
            capture,
            first_run,
            turn: 0,
            waiting: Batch::new(),
            sent: 0,
            bytes: 0.0,
            received: 0,
            is_blocked: false,
            refresh_at: 0,
        }
    }

    /// Lanes take turns of one batch, so that a stream at full rate starves no other.
    fn send(&mut self, now: u64, may_send: bool) -> Result<(), Failure> {
        if now >= self.refresh_at {
            self.refresh_next_hops(now)?;
        }
        self.is_blocked = false;
        for _ in 0..self.lanes.len() {
            self.take_turn(now, may_send)?;
            if !self.waiting.is_empty() {
                break;
            }
            self.turn = if self.turn + 1 < self.lanes.len() { self.turn + 1 } else { 0 };
        }
        Ok(())
    }

    fn take_turn(&mut self, now: u64, may_send: bool) -> Result<(), Failure> {
        let (queue, waiting) = (&mut *self.queue, &mut self.waiting);
        let Some(lane) = self.lanes.get_mut(self.turn).filter(|it| it.schedule.is_open()) else {
            return Ok(());
        };
        let is_done = waiting.is_empty() && lane.schedule.is_exhausted();
        if is_done || !may_send || lane.schedule.is_overdue(now) {
            queue.recycle(waiting);
            lane.schedule.close(now);
            self.open_lanes -= 1;
            return Ok(());
        }
        if waiting.is_empty() {
            let burst = lane.schedule.due(now, waiting.room());
            if burst.count == 0 {
                return Ok(());
            }
            let built = lane.generator.fill(queue, waiting, burst.count, burst.due, burst.gap)?;
            lane.schedule.take(built);
        }
        let sent = writer::send(queue, waiting, self.capture)?;
        lane.sent += sent.count() as u64;
        self.sent += sent.count() as u64;
        self.bytes += sent.count() as f64 * lane.mean_size;
        self.is_blocked = sent.count() == 0;
        sent.refusal().filter(|it| !it.is_transient()).map_or(Ok(()), |it| Err(it.into()))
    }

    #[cold]
    fn refresh_next_hops(&mut self, now: u64) -> Result<(), Failure> {
        self.refresh_at = now + NEXT_HOP_REFRESH;
        let host = &self.receiver.host;
        for lane in &mut self.lanes {
            if let Some(to) = lane.to
                && let Some(next_hop) = host.try_resolve(self.queue, to.ip())?
            {
                lane.generator.set_next_hop(next_hop, host.udp_template(0, to, next_hop)?);
            }
        }
        Ok(())
    }

    fn receive(&mut self, clock: &impl Fn() -> u64) -> Result<(), Failure> {
        for _ in 0..MAX_RX_BURSTS {
            // The clock is read once a burst, and only after the burst has arrived.
            let mut now = None;
            let is_full = self.receiver.poll(self.queue, |payload| {
                if let Some(stamp) = Stamp::read(payload)
                    && let stream = usize::from(stamp.run.wrapping_sub(self.first_run))
                    && let Some(stats) = self.rx_stats.get_mut(stream)
                {
                    self.received += u64::from(stats.count(stamp, *now.get_or_insert_with(clock)));
                }
            })?;
            if !is_full {
                break;
            }
        }
        Ok(())
    }
}

impl Task for QueueTask<'_> {
    fn poll(&mut self, clock: &impl Fn() -> u64, may_send: bool) -> Result<(), Failure> {
        if self.open_lanes > 0 {
            self.send(clock(), may_send)?;
        }
        if self.rx_stats.first().is_some_and(|stats| stats.recorder.is_some()) {
            let (now, all) = (clock(), self.rx_stats.iter_mut());
            all.filter_map(|stats| stats.recorder.as_mut()).for_each(|it| it.tick(now));
        }
        self.receive(clock)
    }

    fn progress(&self) -> Progress {
        Progress {
            sent: self.sent,
            bytes: self.bytes as u64,
            received: self.received,
            sending: self.open_lanes > 0,
            blocked: self.is_blocked && self.open_lanes > 0,
        }
    }
}
