//! How one device behaves, beyond what its profile advertises.

use std::time::Duration;

use crate::{Level, Profile};

/// Everything that a [`Device`](crate::Device) is made from.
#[derive(Clone, Debug)]
pub struct Options {
    /// What the device advertises.
    pub profile: Profile,
    /// Which rules are checked.
    pub level: Level,
    /// The device's MAC address.
    pub mac: [u8; 6],
    /// The seed for every random choice.
    pub seed: u64,
    /// The quirks to enable: behaviour that is legal but unusual.
    pub quirks: Quirks,
    /// Each quirk applies to one in this many of its opportunities. 1 means always.
    pub quirk_odds: u32,
    /// Whether undefined fields hold noise, and used LLQ entries are poisoned.
    pub noise: bool,
    /// The instance's limits on traffic.
    pub allowances: Allowances,
    /// What the hardware clock reads at time zero.
    pub epoch: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            profile: Profile::default(),
            level: Level::Advice,
            mac: [0x02, 0, 0, 0, 0, 0x01],
            seed: 0,
            quirks: Quirks::empty(),
            quirk_odds: 4,
            noise: true,
            allowances: Allowances::default(),
            epoch: Duration::from_secs(1_700_000_000),
        }
    }
}

/// Rates above which traffic is dropped and counted. Each allows a burst of 10 ms; a limit on
/// packets allows at least two packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowances {
    /// Packets a second, both ways together.
    pub packets: Option<u64>,
    /// Bits a second received.
    pub bits_in: Option<u64>,
    /// Bits a second sent.
    pub bits_out: Option<u64>,
    /// IP fragments a second sent, unless the driver has turned the fragment bypass on.
    pub fragments: Option<u64>,
}

bitflags::bitflags! {
    /// Behaviour that a correct device may show, and a driver must tolerate. None of it loses a
    /// frame.
    ///
    /// Each delay is 100 µs at most. In virtual time, the clock must advance for it to end.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Quirks: u32 {
        /// Tx completions are reordered.
        const REORDERED_TX = 1 << 0;
        /// Rx buffers are used in any order.
        const REORDERED_RX = 1 << 1;
        /// Packets are fetched late, and completed later still.
        const LATE_TX = 1 << 2;
        /// Rx completions are late.
        const LATE_RX = 1 << 3;
        /// The last completion of a frame comes later than the others.
        const HALF_VISIBLE_CHAINS = 1 << 4;
        /// A frame ends with a completion of length 0.
        const EMPTY_TAILS = 1 << 5;
        /// Data starts some bytes into its first buffer, if the driver declared that it may.
        const RX_OFFSETS = 1 << 6;
        /// A frame is split although it fits one buffer.
        const SPLIT_FRAMES = 1 << 7;
        /// Checksum error bits are set on good frames.
        const FALSE_CHECKSUM_ERRORS = 1 << 8;
        /// L4 checksums go unchecked.
        const UNCHECKED_CHECKSUMS = 1 << 9;
        /// A command is answered "busy", though never two in a row.
        const BUSY_REPLIES = 1 << 10;
        /// Admin replies are late.
        const LATE_REPLIES = 1 << 11;
        /// Events of unknown groups come with keep-alives.
        const UNKNOWN_EVENTS = 1 << 12;
        /// A frame that finds the Rx ring empty is not counted.
        const UNCOUNTED_DROPS = 1 << 13;
    }
}
