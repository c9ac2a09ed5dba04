//! Spreads a server's clients over its workers.
//!
//! A connection cannot move between endpoints, and only TCP lets listeners share a port. So each
//! worker has a port of its own, and the first refers clients to the others.

use crate::{Error, ErrorKind};

const MAX_WORKERS: usize = 1024;

/// The workers other than the first.
#[derive(Default)]
pub(super) struct Workers {
    /// A random number that all of a server's workers have, or 0 at a lone server. By it a client
    /// knows that a referral has not led to another server.
    pub group: u64,
    ports: Vec<u16>,
    turn: usize,
}

impl Workers {
    pub fn new(group: u64, ports: impl Iterator<Item = u16>) -> Self {
        Self { group, ports: ports.collect(), turn: 0 }
    }

    /// The port for the next client, or `None` when it is the first worker's turn.
    pub fn next(&mut self) -> Option<u16> {
        let turn = self.turn;
        self.turn = (turn + 1) % (self.ports.len() + 1);
        self.ports.get(turn.checked_sub(1)?).copied()
    }
}

/// The ports to ask for, from `first` on.
pub(super) fn ports(first: u16, count: usize) -> Result<impl Iterator<Item = u16>, Error> {
    let most = MAX_WORKERS.min(usize::from(u16::MAX - first) + 1);
    if !(1..=most).contains(&count) {
        let message = format!("cannot have {count} workers from port {first}: ask for 1 to {most}");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok((0..count as u16).map(move |nth| if first == 0 { 0 } else { first + nth }))
}
