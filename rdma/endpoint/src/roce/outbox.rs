//! Events on their way to the program.
//!
//! An acknowledgement does not free a buffer, since a second copy of a packet may still be in the
//! NIC's ring. So each event waits, in order, until the NIC has finished with its ticket.

use std::collections::VecDeque;

use crate::wire::{NO_TICKET, Ticket};
use crate::{Event, Payload};

/// With this many events unpolled, posting is refused.
const LIMIT: usize = 1 << 20;

enum Item {
    Event(Event),
    /// Memory that nobody is waiting for, and that goes back to its pool.
    Spent(#[expect(dead_code, reason = "held only to be dropped")] Payload),
}

#[derive(Default)]
pub(super) struct Outbox(VecDeque<(Ticket, Item)>);

impl Outbox {
    #[inline]
    pub fn push(&mut self, event: Event) {
        self.push_after(NO_TICKET, event);
    }

    #[inline]
    pub fn push_after(&mut self, ticket: Ticket, event: Event) {
        self.0.push_back((ticket, Item::Event(event)));
    }

    #[inline]
    pub fn drop_after(&mut self, ticket: Ticket, payload: Payload) {
        if ticket != NO_TICKET {
            self.0.push_back((ticket, Item::Spent(payload)));
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.0.len() >= LIMIT
    }

    pub fn is_ready(&self, released_below: Ticket) -> bool {
        self.0.front().is_some_and(|(ticket, _)| *ticket < released_below)
    }

    #[inline]
    pub fn pop(&mut self, released_below: Ticket) -> Option<Event> {
        loop {
            if let (_, Item::Event(event)) =
                self.0.pop_front_if(|(ticket, _)| *ticket < released_below)?
            {
                return Some(event);
            }
        }
    }
}
