//! A port's settings.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::frame::ETHERNET_HEADER;
use crate::rss::{self, HashFunction};
use crate::{Error, MAX_ROOM, NEAR, Pool, fail};

/// The most queues on a port.
pub const MAX_QUEUES: usize = 128;

/// The largest MTU of any port.
pub const MAX_MTU: usize = 9216;

/// How long closing a port waits for the packets of dropped queues to leave.
pub const LINGER: Duration = Duration::from_millis(100);

/// The smallest receive buffer that an ENA accepts.
pub const MIN_RX_BUFFER: usize = 1400;
/// The page cache is sized as Linux's is: in units of 1,024 buffers.
const LPC_UNIT: usize = 1024;
const DEFAULT_LPC_SIZE: usize = 2;
const MAX_LPC_SIZE: usize = 32;

/// The buffers for each queue that a default pool leaves for the program to hold.
const HELD_BY_PROGRAM: usize = 512;

/// The fields of `enara::Config`, which documents them. `None` picks a default for the device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "documented once, on the public builder")]
pub struct Settings {
    pub queues: usize,
    pub rx_ring: Option<usize>,
    pub tx_ring: Option<usize>,
    pub mtu: usize,
    pub buffer_size: Option<usize>,
    pub buffers: Option<usize>,
    pub lpc_size: usize,
    pub tx_mode: TxMode,
    pub fencing: Fencing,
    pub interrupts: Option<Moderation>,
    pub timestamps: bool,
    pub tx_timestamps: bool,
    pub fragment_bypass: bool,
    pub rss_key: Option<rss::Key>,
    pub rss_function: Option<HashFunction>,
    pub rss_table: Option<Vec<usize>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            queues: 1,
            rx_ring: None,
            tx_ring: None,
            mtu: 1500,
            buffer_size: None,
            buffers: None,
            lpc_size: DEFAULT_LPC_SIZE,
            tx_mode: TxMode::Auto,
            fencing: Fencing::PerDoorbell,
            interrupts: None,
            timestamps: false,
            tx_timestamps: false,
            fragment_bypass: false,
            rss_key: None,
            rss_function: None,
            rss_table: None,
        }
    }
}

/// Where transmit descriptors go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TxMode {
    /// The LLQ with the entry size that the device recommends, or host memory if it has no LLQ.
    #[default]
    Auto,
    /// The LLQ with 128-byte entries, which hold 96 bytes of headers.
    Llq128,
    /// The LLQ with 256-byte entries, which hold 224 bytes of headers and may halve the ring.
    Llq256,
    /// Host memory. This is very slow from Nitro v4 on, and the newest devices refuse it.
    Host,
}

/// How often LLQ stores are fenced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fencing {
    /// Once before each doorbell.
    #[default]
    PerDoorbell,
    /// Also before each entry, as Amazon's drivers do.
    PerEntry,
}

/// How long the device holds an interrupt back, to gather more packets under it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Moderation {
    /// Not at all: the first packet raises it.
    Immediate,
    /// For this long, up to the device's limit of 32,767 of its units.
    Fixed(Duration),
    /// Not at all while traffic is light, and for up to 128 µs as it grows.
    Adaptive,
}

/// How much packet memory a port gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// The buffers in the pool.
    pub buffers: usize,
    /// The least room in each.
    pub room: usize,
    /// The most buffers that each queue's page cache keeps.
    pub cache_limit: usize,
}

impl Settings {
    /// Sizes the pool for rings of these depths.
    pub fn memory(&self, rx_ring: usize, tx_ring: usize) -> Result<Memory, Error> {
        check_range("the page cache's size", self.lpc_size, 0..=MAX_LPC_SIZE)?;
        // The slack is for a VLAN tag, and for the device to shift the frame.
        let room = self.buffer_size.unwrap_or(self.mtu + ETHERNET_HEADER + 4 + NEAR);
        if self.buffer_size.is_some() {
            check_range("the buffer size", room, MIN_RX_BUFFER..=MAX_ROOM)?;
        }
        // The share of a cache that is off stays, so that turning it on needs no new pool.
        let share =
            rx_ring + tx_ring + self.lpc_size.max(DEFAULT_LPC_SIZE) * LPC_UNIT + HELD_BY_PROGRAM;
        let buffers = self.buffers.unwrap_or(self.queues * share);
        check_range(
            "the number of buffers",
            buffers,
            self.queues * (rx_ring + 64)..=Pool::MAX_BUFFERS,
        )?;
        // The limit leaves enough buffers for the Rx rings and the other queues.
        let cache_limit = (self.lpc_size * LPC_UNIT).min(buffers / self.queues - rx_ring);
        Ok(Memory { buffers, room, cache_limit })
    }
}

/// Refuses a setting that is out of range.
pub fn check_range(what: &str, value: usize, range: RangeInclusive<usize>) -> Result<(), Error> {
    if !range.contains(&value) {
        fail!(
            InvalidInput,
            "{what} cannot be {value} here: choose from {} to {}",
            range.start(),
            range.end()
        );
    }
    Ok(())
}
