//! The asynchronous event notification queue.

use crate::{Layout, pad, prefix};

/// The depth that drivers give the ring.
pub const DEPTH: u16 = 16;

open_enum! {
    /// The kind of an event. Drivers skip those they do not know.
    pub enum Group: u16 {
        /// The data is a [`LinkChange`].
        LINK = 0,
        FATAL_ERROR = 1,
        WARNING = 2,
        /// With syndrome [`Event::UPDATE_HINTS`], the data is [`Hints`](crate::feature::Hints).
        NOTIFICATION = 3,
        /// Sent each second. The data is a [`KeepAlive`].
        KEEP_ALIVE = 4,
        /// Asks for a reset and a new negotiation.
        REFRESH_CAPABILITIES = 5,
        /// The data is [`Advisories`].
        ADVISORY = 6,
        RESET_REQUEST = 7,
    }
}

flags! {
    /// A set of [`Group`]s.
    pub struct Groups: u32 {
        LINK = 1 << 0,
        FATAL_ERROR = 1 << 1,
        WARNING = 1 << 2,
        NOTIFICATION = 1 << 3,
        KEEP_ALIVE = 1 << 4,
        REFRESH_CAPABILITIES = 1 << 5,
        ADVISORY = 1 << 6,
        RESET_REQUEST = 1 << 7,
    }
}

impl From<Group> for Groups {
    fn from(group: Group) -> Self {
        Self::from_bits_retain(1u32.checked_shl(group.0.into()).unwrap_or(0))
    }
}

layout! {
    /// An entry of the ring.
    pub struct Event: 64 {
        pub group: Group,
        pub syndrome: u16,
        /// Bit 0 is the phase.
        pub flags: u8,
        pub reserved: [u8; 3],
        pub timestamp: u64,
        pub data: [u8; 48],
    }

    /// The link went up or down.
    pub struct LinkChange: 4 {
        /// [`LinkChange::UP`] or not.
        pub flags: u32,
    }

    /// Totals since the last reset.
    pub struct KeepAlive: 24 {
        pub rx_drops: u64,
        pub tx_drops: u64,
        pub rx_overruns: u64,
    }

    /// What the device thinks is poorly configured.
    pub struct Advisories: 8 {
        /// Bit `n` is AWS's advisory code `n + 1`.
        pub codes: u64,
    }
}

impl Event {
    /// The offset of the 32-bit word that holds the phase.
    pub const PHASE_OFFSET: usize = 4;
    /// The phase bit in that word.
    pub const PHASE: u32 = 1;
    /// The syndrome of a notification that carries new hints.
    pub const UPDATE_HINTS: u16 = 2;

    /// An event with no phase or timestamp yet.
    pub fn new(group: Group, data: &impl Layout) -> Self {
        Self { group, data: pad(data), ..Self::default() }
    }

    /// The data, read as a `T`.
    pub fn data<T: Layout>(&self) -> T {
        prefix(&self.data)
    }
}

impl LinkChange {
    /// The link is up.
    pub const UP: u32 = 1;
}
