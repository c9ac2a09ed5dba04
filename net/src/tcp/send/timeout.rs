//! The sender's timers, and a router's report that a segment was too long.

use super::congestion::Phase;
use super::sender::Sender;
use crate::tcp::context::Context;
use crate::tcp::settings::{Micros, NEVER};

/// A timer that the connection has to act on.
#[derive(PartialEq, Eq)]
pub enum Expiry {
    /// All that was in flight is now counted as lost.
    Retransmission,
    /// The peer's window is closed, and needs a probe (RFC 9293 section 3.8.6.1).
    Persist,
}

impl Sender {
    pub fn on_timer(&mut self, cx: &Context<'_>) -> Option<Expiry> {
        if self.resume_at <= cx.now {
            self.resume_at = NEVER;
        }
        if self.reorder_at <= cx.now {
            self.detect_losses(cx.now);
            if self.congestion.phase == Phase::Recovery {
                self.congestion.reduce(0, false, self.pipe(), self.path_mtu.mss());
            }
        }
        // A program that polls late finds both timers due. The probe comes first, as it would have.
        if self.probe.at <= cx.now
            && (self.probe.at <= self.timeout_at || self.probe.unanswered == 0)
        {
            self.probe.at = NEVER;
            self.probe.is_due =
                self.scoreboard.as_ref().is_some_and(|it| it.to_probe(true).is_some());
            if self.probe.is_due && self.probe.unanswered == 0 {
                self.restart_timeout(cx);
            }
        }
        if self.timeout_at > cx.now {
            return None;
        }
        let expiry = self.on_timeout(cx);
        self.backoff = self.backoff.saturating_add(1);
        self.restart_timeout(cx);
        Some(expiry)
    }

    /// RFC 6298 section 5, and RFC 5681 section 3.1.
    fn on_timeout(&mut self, cx: &Context<'_>) -> Expiry {
        let Some(board) = &mut self.scoreboard else { return Expiry::Persist };
        board.lose_all();
        if self.window > 0 && (self.backoff > 0 || self.probe.unanswered > 1) {
            self.path_mtu.on_black_hole(board.first_len(), cx.now);
        }
        self.respond(Phase::Loss);
        self.probe.cancel();
        self.reorder_at = NEVER;
        self.publish(cx);
        cx.counters.timeouts.add(1);
        Expiry::Retransmission
    }

    /// What was too long is sent again at once. That is not congestion (RFC 1191 section 6.4).
    pub fn on_too_big(&mut self, mtu: u32, now: Micros) {
        if self.path_mtu.on_too_big(mtu, now)
            && let Some(board) = &mut self.scoreboard
        {
            board.lose_longer_than(self.path_mtu.mss());
        }
    }
}
