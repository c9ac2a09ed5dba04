//! What both kinds of task are told, and what they count.

use std::iter::Sum;

use serde::Serialize;

use crate::traffic::receipt::Tally;

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub tally: &'a Tally,
    /// Whether to count datagrams without sending them back.
    pub sink: bool,
    /// Whether a port's idle threads sleep. A socket's always do.
    pub sleep: bool,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    /// Valid UDP datagrams among the received frames, except questions about the counts.
    pub datagrams: u64,
    pub payload_bytes: u64,
}

impl Counts {
    #[inline]
    pub fn add(&mut self, payload_len: usize) {
        self.datagrams += 1;
        self.payload_bytes += payload_len as u64;
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self {
            datagrams: a.datagrams + b.datagrams,
            payload_bytes: a.payload_bytes + b.payload_bytes,
        })
    }
}
