//! A connection's timers (RFC 9293 section 3.10.8), and when it gives up.

use super::tcb::{Connection, Owed, Owner};
use crate::tcp::context::Context;
use crate::tcp::send::Expiry;
use crate::tcp::settings::{Micros, NEVER, Settings};
use crate::tcp::state::{Failure, State};

/// A peer is given up only after this many tries, even if the program itself has been away for
/// longer than the timeout.
const LEAST_TRIES: u8 = 3;
/// The SYN-ACKs for one SYN, as in Linux.
const SYN_ACKS: u8 = 6;

impl Connection {
    /// When [`Connection::on_timer`] next has something to do.
    #[inline(always)]
    pub fn deadline(&self, settings: &Settings) -> Micros {
        if matches!(self.state, State::Closed | State::SynSent) {
            return self.state_at;
        }
        self.sender
            .deadline()
            .min(self.receiver.ack_at)
            .min(self.state_at)
            .min(self.keep_alive_at(settings))
    }

    #[inline(always)]
    fn keep_alive_at(&self, settings: &Settings) -> Micros {
        let is_idle = self.sender.deadline() == NEVER && self.state_at == NEVER;
        let Some(interval) = settings.keep_alive.filter(|_| is_idle) else { return NEVER };
        // On an idle connection, `progress_at` is the time of the last keep-alive.
        if self.unanswered == 0 {
            self.heard_at + interval
        } else {
            self.sender.progress_at + interval / 3
        }
    }

    pub fn on_timer(&mut self, cx: &mut Context<'_>) {
        if self.state_at <= cx.now {
            return self.on_state_timer(cx);
        }
        if self.state == State::Closed || self.state.is_opening() {
            return;
        }
        if self.keep_alive_at(cx.settings) <= cx.now {
            self.sender.progress_at = cx.now;
            return self.probe(cx);
        }
        let Some(expiry) = self.sender.on_timer(cx) else { return };
        // A closed window may last for ever while the peer answers (RFC 9293 section 3.8.6.1), but
        // not once the program has gone.
        let is_stalled = cx.now - self.sender.progress_at >= cx.settings.timeout
            && self.sender.backoff > LEAST_TRIES
            && (self.sender.window > 0 || self.owner == Owner::Nobody);
        if is_stalled {
            self.give_up(cx);
        } else if expiry == Expiry::Persist || self.sender.window == 0 {
            self.probe(cx);
        } else {
            self.owed |= Owed::NEXT_HOP;
        }
    }

    /// Asks the peer for a sign of life, or gives it up.
    fn probe(&mut self, cx: &mut Context<'_>) {
        if self.unanswered >= LEAST_TRIES && cx.now - self.heard_at >= cx.settings.timeout {
            return self.give_up(cx);
        }
        if self.unanswered > 0 {
            self.owed |= Owed::NEXT_HOP;
        }
        self.unanswered = self.unanswered.saturating_add(1);
        self.owed |= Owed::PROBE;
    }

    /// The reset is for a peer that can still hear us.
    fn give_up(&mut self, cx: &mut Context<'_>) {
        self.fail(Failure::TimedOut, cx);
        self.owed |= Owed::RESET;
    }

    fn on_state_timer(&mut self, cx: &mut Context<'_>) {
        self.state_at = NEVER;
        let is_late = cx.now - self.heard_at >= cx.settings.timeout;
        match self.state {
            State::SynSent if !self.is_resolved => self.fail(Failure::NoNextHop, cx),
            State::SynReceived if self.owner == Owner::Listener => match self.unanswered {
                ..SYN_ACKS => self.owed |= Owed::SYN,
                _ => self.close(cx.pools),
            },
            State::SynSent | State::SynReceived if is_late && self.unanswered >= LEAST_TRIES => {
                self.fail(Failure::TimedOut, cx);
            }
            State::SynSent | State::SynReceived => self.owed |= Owed::SYN | Owed::NEXT_HOP,
            _ => self.close(cx.pools),
        }
    }
}
