//! Flow control, with no I/O. A credit is one of the peer's receives, and the window is the room in
//! front of its reader.
//!
//! Credits come back as soon as messages arrive, whether or not the program reads. So whatever fits
//! the window can be delivered, and a reader that stalls never holds up the other direction.

use crate::wire::{Flags, Greeting, Header, Violation};

pub(crate) const OURS: Greeting = Greeting { receives: 32, window: 2 << 20 };

/// Reading this much is worth a message of its own.
const WINDOW_UPDATE: usize = OURS.window as usize / 8;

#[derive(Debug, Default)]
pub(crate) struct Flow {
    peer: Greeting,
    /// The credits that we have spent, and those that we have yet to return.
    spent: u16,
    owed: u16,
    /// The bytes that our program wrote, and that the peer's is not known to have read.
    outstanding: usize,
    /// The bytes that the peer counts as outstanding, and how many of them our program has read.
    held: usize,
    freed: usize,
    /// The flags of our latest message, and of the peer's.
    sent: Flags,
    seen: Flags,
}

impl Flow {
    /// Nothing can be sent before this.
    pub fn open(&mut self, peer: Greeting) {
        self.peer = peer;
    }

    pub fn seen(&self) -> Flags {
        self.seen
    }

    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    /// The bytes that the program may write.
    pub fn room(&self) -> usize {
        self.peer.window as usize - self.outstanding
    }

    pub fn on_written(&mut self, len: usize) {
        self.outstanding += len;
    }

    pub fn on_read(&mut self, len: usize) {
        self.freed += len;
    }

    /// The last credit is kept for a message that returns half of the peer's, so an end that has
    /// none has always just given its peer the means to answer.
    pub fn may_send(&self) -> bool {
        self.peer.receives - self.spent > 1
    }

    /// Whether to send a message with these flags, though it has no data.
    pub fn must_send(&self, flags: Flags) -> bool {
        let has_news = flags != self.sent || self.freed >= WINDOW_UPDATE;
        (has_news && self.may_send())
            || (self.owed >= OURS.receives / 2 && self.spent < self.peer.receives)
    }

    /// Spends a credit, and returns the header of the message that it is for.
    pub fn on_send(&mut self, flags: Flags) -> Header {
        let (credits, freed) = (std::mem::take(&mut self.owed), std::mem::take(&mut self.freed));
        self.spent += 1;
        self.held -= freed;
        self.sent = flags;
        Header { flags, credits, freed: freed as u32 }
    }

    /// Checks and counts a message with `len` bytes of data.
    pub fn on_receive(&mut self, header: Header, len: usize) -> Result<(), Violation> {
        let Header { flags, credits, freed } = header;
        let check = |holds: bool, rule| if holds { Ok(()) } else { Err(Violation(rule)) };
        check(self.owed < OURS.receives, "a message came without a credit")?;
        check(credits <= self.spent, "credits came back that were never spent")?;
        check(freed as usize <= self.outstanding, "more was read than was written")?;
        check(self.held + len <= OURS.window as usize, "data came beyond the window")?;
        check(flags.contains(self.seen), "a flag was taken back")?;
        check(len == 0 || !self.seen.contains(Flags::FIN), "data came after the end")?;
        let may_acknowledge = self.sent.contains(Flags::FIN);
        check(may_acknowledge || !flags.contains(Flags::FIN_ACK), "an unsent end was confirmed")?;
        self.owed += 1;
        self.spent -= credits;
        self.outstanding -= freed as usize;
        self.held += len;
        self.seen = flags;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use enara_tests::{for_each_seed, scaled};

    use super::*;
    use crate::wire::{HEADER, MESSAGE};

    #[derive(Default)]
    struct End {
        flow: Flow,
        unwritten: usize,
        unread: usize,
        is_stalled: bool,
        wire: VecDeque<(Header, usize)>,
    }

    impl End {
        /// Sends, delivers or reads, and returns whether it could.
        fn step(&mut self, peer: &mut Self, kind: usize, most: usize) -> bool {
            match kind {
                0 => {
                    let room = if self.flow.may_send() { self.flow.room() } else { 0 };
                    let len = self.unwritten.min(room).min(most);
                    self.unwritten -= len;
                    self.flow.on_written(len);
                    let mut flags = Flags::empty();
                    flags.set(Flags::FIN, self.unwritten == 0);
                    flags.set(Flags::FIN_ACK, self.flow.seen().contains(Flags::FIN));
                    let sends = len > 0 || self.flow.must_send(flags);
                    self.wire.extend(sends.then(|| (self.flow.on_send(flags), len)));
                    sends
                }
                1 => self.wire.pop_front().is_some_and(|(header, len)| {
                    peer.flow.on_receive(header, len).unwrap();
                    peer.unread += len;
                    true
                }),
                _ => {
                    let len = if self.is_stalled { 0 } else { self.unread.min(most) };
                    self.unread -= len;
                    self.flow.on_read(len);
                    len > 0
                }
            }
        }
    }

    #[test]
    fn in_any_order_of_events_only_a_stalled_reader_holds_data_up_and_both_ends_fall_silent() {
        for_each_seed(scaled(200, 20_000), |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let totals = [(); 2].map(|()| random.usize(..6 << 20) * random.usize(..2));
            let [mut a, mut b] = totals.map(|unwritten| End { unwritten, ..End::default() });
            a.flow.open(OURS);
            b.flow.open(OURS);
            b.is_stalled = random.bool();
            let mut order: Vec<_> = (0..6).collect();
            let falls_silent = (0..100_000).any(|_| {
                // Keeping an order for a while starves some kinds of step.
                if random.u8(..40) == 0 {
                    random.shuffle(&mut order);
                }
                let most = random.usize(1..=MESSAGE - HEADER);
                order.iter().all(|&step| match step {
                    ..3 => !a.step(&mut b, step, most),
                    _ => !b.step(&mut a, step - 3, most),
                })
            });
            let held = if b.is_stalled { totals[0] } else { 0 };
            assert!(falls_silent && b.flow.seen().contains(Flags::FIN) == (a.unwritten == 0));
            assert_eq!(a.unwritten, held.saturating_sub(OURS.window as usize));
            assert_eq!((b.unwritten, a.unread), (0, 0));
            assert!(b.flow.seen().contains(Flags::FIN_ACK));
        });
    }

    #[test]
    fn a_peer_cannot_pass_its_credits_or_the_window() {
        let header = Header { flags: Flags::empty(), credits: 0, freed: 0 };
        let mut flow = Flow::default();
        flow.on_receive(header, OURS.window as usize).unwrap();
        assert_eq!(flow.on_receive(header, 1), Err(Violation("data came beyond the window")));
        (1..OURS.receives).for_each(|_| flow.on_receive(header, 0).unwrap());
        assert_eq!(flow.on_receive(header, 0), Err(Violation("a message came without a credit")));
    }
}
