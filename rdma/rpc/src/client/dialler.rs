//! Reconnect backoff, and the choice among a server's addresses.

use std::net::SocketAddr;

use super::calls::Time;

const FIRST_PAUSE: Time = 20_000_000;
const LONGEST_PAUSE: Time = 2_000_000_000;

/// A server may send a client to another of its workers, once for each connection.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Referral {
    Welcome,
    To {
        port: u16,
        group: u64,
    },
    /// That worker could not be reached, so the first is asked to serve.
    Failed,
}

pub(super) struct Dialler {
    referral: Referral,
    addresses: Vec<SocketAddr>,
    /// The failures since the last pause.
    failures: usize,
    pause: Time,
    pub not_before: Time,
}

impl Dialler {
    /// There is at least one address.
    pub fn new(addresses: Vec<SocketAddr>) -> Self {
        Self {
            referral: Referral::Welcome,
            addresses,
            failures: 0,
            pause: FIRST_PAUSE,
            not_before: 0,
        }
    }

    pub fn address(&self) -> SocketAddr {
        let mut address = self.addresses[0];
        if let Referral::To { port, .. } = self.referral {
            address.set_port(port);
        }
        address
    }

    pub fn takes_referral(&self) -> bool {
        self.referral == Referral::Welcome
    }

    pub fn refer(&mut self, port: u16, group: u64) {
        self.referral = Referral::To { port, group };
    }

    /// Whether a referral has led to another server, as it can where ports are forwarded.
    pub fn is_astray(&self, found: Option<u64>) -> bool {
        matches!(self.referral, Referral::To { group, .. } if found != Some(group))
    }

    /// Moves on to the next address. Returns whether all have now been tried.
    pub fn on_failure(&mut self, now: Time) -> bool {
        if let Referral::To { .. } = self.referral {
            self.referral = Referral::Failed;
            return false;
        }
        self.referral = Referral::Welcome;
        self.addresses.rotate_left(1);
        self.failures = (self.failures + 1) % self.addresses.len();
        if self.failures == 0 {
            self.back_off(now);
        }
        self.failures == 0
    }

    /// Records the end of a connection. One with no reply counts as a failure, so that a server
    /// which accepts and then disconnects is not retried at once.
    pub fn on_end(&mut self, now: Time, had_reply: bool) {
        (self.failures, self.referral) = (0, Referral::Welcome);
        match had_reply {
            true => self.pause = FIRST_PAUSE,
            false => self.back_off(now),
        }
    }

    /// The pause has jitter, so that a server's clients do not all come back at once.
    fn back_off(&mut self, now: Time) {
        self.not_before = now + fastrand::u64(self.pause / 2..=self.pause);
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_is_tried_between_pauses_that_double_up_to_a_limit() {
        let addresses = ["[::1]:7", "127.0.0.1:7"].map(|address| address.parse().unwrap());
        let mut dialler = Dialler::new(addresses.to_vec());
        for pause in [20, 40, 80, 160, 320, 640, 1280, 2000, 2000].map(|ms| ms * 1_000_000) {
            assert_eq!((dialler.address(), dialler.on_failure(0)), (addresses[0], false));
            assert_eq!((dialler.address(), dialler.on_failure(0)), (addresses[1], true));
            assert!((pause / 2..=pause).contains(&dialler.not_before));
        }
        dialler.on_end(0, true);
        dialler.on_end(0, false);
        assert!(dialler.not_before <= FIRST_PAUSE);
    }
}
