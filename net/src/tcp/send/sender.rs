//! The sending half's state, and the program's calls on it.

use super::congestion::Congestion;
use super::pacing::Pacer;
use super::path_mtu::PathMtu;
use super::probe::Probe;
use super::rack::ReorderWindow;
use super::rtt::Rtt;
use super::scoreboard::Scoreboard;
use crate::tcp::buffer::Buffer;
use crate::tcp::context::{Context, Pools};
use crate::tcp::settings::{Micros, NEVER};

pub struct Sender {
    /// SND.UNA.
    pub unacked: u64,
    /// SND.NXT.
    pub next: u64,
    /// The sequence number after the last byte written. The FIN takes it.
    pub(super) end: u64,
    /// The bytes before `end` that are not acknowledged.
    pub(super) buffer: Buffer,
    pub is_shut_down: bool,

    /// SND.WND, and the largest that it has been.
    pub window: u32,
    pub max_window: u32,
    /// SND.WL1.
    pub(super) window_seq: u64,
    pub shift: u8,
    pub has_sack: bool,
    pub has_ecn: bool,
    /// Whether the next new data must say that the window was reduced (RFC 3168 section 6.1.2).
    pub(super) owes_cwr: bool,

    /// Present while anything is unacknowledged.
    pub(super) scoreboard: Option<Box<Scoreboard>>,
    /// The bytes that were in flight after the last transmission.
    pub(super) in_use: u32,
    pub rtt: Rtt,
    pub congestion: Congestion,
    pub path_mtu: PathMtu,
    pub(super) reorder_window: ReorderWindow,
    pub(super) probe: Probe,
    pub(super) pacer: Pacer,

    /// The retransmission timer. With nothing in flight it is the persist timer.
    pub(super) timeout_at: Micros,
    pub backoff: u8,
    /// When RACK next looks for losses.
    pub(super) reorder_at: Micros,
    /// When pacing lets waiting data go.
    pub(super) resume_at: Micros,
    /// When SND.UNA last moved, or when there began to be something for it to move over.
    pub progress_at: Micros,
}

impl Sender {
    /// For a connection whose SYN has the sequence number `syn`.
    pub fn new(syn: u64, path_mtu: PathMtu) -> Self {
        Self {
            unacked: syn + 1,
            next: syn + 1,
            end: syn + 1,
            buffer: Buffer::default(),
            is_shut_down: false,
            window: 0,
            max_window: 0,
            window_seq: 0,
            shift: 0,
            has_sack: false,
            has_ecn: false,
            owes_cwr: false,
            scoreboard: None,
            in_use: 0,
            rtt: Rtt::default(),
            congestion: Congestion::new(path_mtu.mss()),
            path_mtu,
            reorder_window: ReorderWindow::default(),
            probe: Probe::new(),
            pacer: Pacer::default(),
            timeout_at: NEVER,
            backoff: 0,
            reorder_at: NEVER,
            resume_at: NEVER,
            progress_at: 0,
        }
    }

    /// The bytes that were written and are not acknowledged.
    #[inline(always)]
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// Whether data or the FIN has yet to be sent for the first time.
    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        self.next < self.end + u64::from(self.is_shut_down)
    }

    #[inline(always)]
    pub fn is_fin_acked(&self) -> bool {
        self.unacked > self.end
    }

    /// Whether data was discarded before it was acknowledged.
    pub fn has_lost_data(&self) -> bool {
        self.unacked + (self.buffer.len() as u64) < self.end
    }

    /// Takes as many of `bytes` as there is room for, and returns how many.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8], cx: &mut Context<'_>) -> usize {
        let len = bytes.len().min(cx.settings.window as usize - self.buffer.len());
        self.note_work(cx.now);
        self.buffer.append(&bytes[..len], &mut cx.pools.blocks);
        self.end += len as u64;
        len
    }

    pub fn shut_down(&mut self, now: Micros) {
        self.note_work(now);
        self.is_shut_down = true;
    }

    #[inline(always)]
    fn note_work(&mut self, now: Micros) {
        if self.unacked == self.end {
            self.progress_at = now;
        }
    }

    /// The sequence number for a segment with no data. It is inside the peer's window, even if that
    /// has shrunk.
    pub fn acceptable_seq(&self) -> u64 {
        let edge = self.unacked + u64::from(self.window);
        if self.next > edge + (1 << self.shift) { edge } else { self.next }
    }

    /// The earliest of the timers.
    #[inline(always)]
    pub fn deadline(&self) -> Micros {
        self.timeout_at.min(self.probe.at).min(self.reorder_at).min(self.resume_at)
    }

    #[inline(always)]
    pub(super) fn restart_timeout(&mut self, cx: &Context<'_>) {
        let timeout = self.rtt.timeout(cx.settings.min_rto);
        self.timeout_at = cx.now
            + if self.backoff == 0 {
                timeout
            } else {
                cx.settings.backed_off(timeout, self.backoff)
            };
    }

    /// Stops the timers and returns the scoreboard, as nothing is in flight.
    #[inline(always)]
    pub(super) fn go_idle(&mut self, pools: &mut Pools) {
        if let Some(mut scoreboard) = self.scoreboard.take() {
            scoreboard.clear();
            pools.scoreboards.put(scoreboard);
        }
        self.timeout_at = NEVER;
        self.reorder_at = NEVER;
        self.probe.cancel();
    }

    /// Frees everything, for a connection that has ended.
    pub fn discard(&mut self, pools: &mut Pools) {
        self.go_idle(pools);
        self.buffer.consume(usize::MAX, &mut pools.blocks);
        self.resume_at = NEVER;
    }
}
