//! When a message may be sent. It takes a credit, which is a receive of the peer's, and a slot in
//! our own send queue. The two come back in no mutual order, so they are counted apart.
//!
//! Data never takes the last of either. That is kept for a message that returns at least half of
//! the peer's credits, so an end that has run out has always just given its peer the means to answer.

use crate::frame::Violation;

pub(crate) const RECEIVES: u16 = 16;

/// With fewer, messages that only return credits would provoke each other for ever.
pub(crate) const FEWEST_RECEIVES: u16 = 4;

pub(super) const SEND_SLOTS: u16 = 32;

/// One send in this many has a completion, which stands for them all.
const SIGNAL_EVERY: u16 = 8;

#[derive(Debug, Default)]
pub(super) struct Flow {
    credits: u16,
    /// The credits that the peer started us with.
    all_credits: u16,
    /// Receives that the peer has used, and has not been given back.
    owed: u16,
    slots_taken: u16,
    since_signal: u16,
}

/// What goes with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub returned: u16,
    pub signalled: bool,
}

impl Flow {
    pub fn open(&mut self, peer_receives: u16) {
        (self.credits, self.all_credits) = (peer_receives, peer_receives);
    }

    #[inline]
    pub fn may_send_data(&self) -> bool {
        self.credits > 1 && self.slots_taken < SEND_SLOTS - 1
    }

    #[inline]
    pub fn must_return_credits(&self) -> bool {
        self.owed >= RECEIVES / 2 && self.credits > 0 && self.slots_taken < SEND_SLOTS
    }

    /// For the next message. Every receive that was used must have been posted again.
    #[inline]
    pub fn stamp(&self) -> Stamp {
        Stamp { returned: self.owed, signalled: self.since_signal + 1 == SIGNAL_EVERY }
    }

    /// The message with the latest stamp was accepted.
    #[inline]
    pub fn on_sent(&mut self) {
        self.since_signal = (self.since_signal + 1) % SIGNAL_EVERY;
        (self.credits, self.slots_taken, self.owed) = (self.credits - 1, self.slots_taken + 1, 0);
    }

    #[inline]
    pub fn on_send_completed(&mut self) {
        self.slots_taken = self.slots_taken.saturating_sub(SIGNAL_EVERY);
    }

    #[inline]
    pub fn on_received(&mut self, returned: u16) -> Result<(), Violation> {
        if self.owed == RECEIVES {
            return Err(Violation("a message came without a credit"));
        } else if returned > self.all_credits - self.credits {
            return Err(Violation("credits came back that were never spent"));
        }
        (self.owed, self.credits) = (self.owed + 1, self.credits + returned);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use enara_tests::{for_each_seed, scaled};

    use super::*;

    #[derive(Default)]
    struct End {
        flow: Flow,
        data: u32,
        /// The credits in each message that is on its way from this end.
        wire: VecDeque<u16>,
        completions: u32,
    }

    impl End {
        fn new(data: u32) -> Self {
            let mut end = Self { data, ..Self::default() };
            end.flow.open(RECEIVES);
            end
        }

        fn send(&mut self) -> bool {
            if self.data > 0 && self.flow.may_send_data() {
                self.data -= 1;
            } else if !self.flow.must_return_credits() {
                return false;
            }
            let Stamp { returned, signalled } = self.flow.stamp();
            self.flow.on_sent();
            self.wire.push_back(returned);
            self.completions += u32::from(signalled);
            assert!(self.flow.slots_taken <= SEND_SLOTS && self.wire.len() <= RECEIVES.into());
            true
        }

        fn deliver(&mut self, to: &mut Self) -> bool {
            self.wire.pop_front().map(|returned| to.flow.on_received(returned).unwrap()).is_some()
        }

        fn complete(&mut self) -> bool {
            let any = self.completions > 0;
            if any {
                self.completions -= 1;
                self.flow.on_send_completed();
            }
            any
        }
    }

    #[test]
    fn in_any_order_of_events_all_data_leaves_and_then_both_ends_fall_silent() {
        for_each_seed(scaled(500, 50_000), |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let [mut a, mut b] = [0; 2].map(|_| End::new(random.u32(..200) * random.u32(..2)));
            let mut order = [0, 1, 2, 3, 4, 5];
            let ended = (0..10_000).any(|_| {
                // An order is kept for a while, so that some kinds of event are starved.
                if random.u8(..16) == 0 {
                    random.shuffle(&mut order);
                }
                !order.iter().any(|step| match step {
                    0 => a.send(),
                    1 => b.send(),
                    2 => a.deliver(&mut b),
                    3 => b.deliver(&mut a),
                    4 => a.complete(),
                    _ => b.complete(),
                })
            });
            assert_eq!((ended, a.data, b.data), (true, 0, 0));
        });
    }

    /// apache/brpc#3132 and #3145.
    #[test]
    fn credits_do_not_stand_in_for_send_slots() {
        let (mut sender, mut peer) = (End::new(100), End::new(100));
        while sender.send() {
            sender.deliver(&mut peer);
            assert!(peer.send() && peer.deliver(&mut sender));
            peer.complete();
        }
        assert_eq!((sender.flow.credits, sender.data), (RECEIVES, 100 - 31));

        while peer.send() && peer.deliver(&mut sender) {}
        assert!(sender.send(), "a message that returns credits has a slot");
        assert_eq!((sender.send(), sender.data), (false, 100 - 31));
        assert!(sender.complete() && sender.send());
        assert_eq!(sender.data, 100 - 32);
    }
}
