//! Hands segments and expired timers to their connections.

use super::table::Tcp;
use crate::tcp::connection::Reply;
use crate::tcp::header::Link;
use crate::tcp::icmp::IcmpError;
use crate::tcp::segment::Segment;
use crate::tcp::settings::Micros;
use crate::tcp::state::State;

/// The most timers in one call, so that many keep-alives at once do not hold up a busy connection.
const TIMERS_AT_ONCE: usize = 32;

impl Tcp {
    /// Takes a segment. Only an answer that no connection sends goes to `link` at once: call
    /// [`Tcp::transmit`] after the burst.
    #[inline]
    pub fn receive(&mut self, segment: &Segment<'_>, now: Micros, link: &mut impl Link) {
        let found = self.by_tuple.get(&segment.tuple).copied();
        let is_established =
            |&slot: &u32| self.table.entries[slot as usize].tracked == State::Established;
        let Some(slot) =
            found.filter(is_established).or_else(|| self.admit(found, segment, now, link))
        else {
            return;
        };
        let Some((connection, mut cx)) = self.table.enter(slot, now) else { return };
        let reply = connection.receive(segment, &mut cx);
        // A request or its reply usually leaves nothing to send until the program has acted.
        if connection.is_quiet(now)
            && self.table.entries[slot as usize].tracked == State::Established
        {
            return self.rest(slot, now);
        }
        if reply == Reply::Reset {
            self.reset(segment, link);
        }
        self.touch(slot);
    }

    /// Takes an ICMP error.
    pub fn receive_error(&mut self, error: &IcmpError, now: Micros) {
        if let Some(&slot) = self.by_tuple.get(&error.tuple)
            && let Some((connection, mut cx)) = self.table.enter(slot, now)
        {
            connection.receive_error(error, &mut cx);
            self.touch(slot);
        }
    }

    /// When [`Tcp::on_timers`] must next be called.
    #[inline(always)]
    pub fn deadline(&self) -> Micros {
        self.timers.next()
    }

    /// Runs timers that are due. Call [`Tcp::transmit`] afterwards.
    #[inline(never)]
    pub fn on_timers(&mut self, now: Micros) {
        for _ in 0..TIMERS_AT_ONCE {
            let Some((at, slot)) = self.timers.pop(now) else { return };
            if self.table.entries[slot as usize].scheduled.clear(at)
                && let Some((connection, mut cx)) = self.table.enter(slot, now)
            {
                connection.on_timer(&mut cx);
                self.touch(slot);
            }
        }
    }
}
