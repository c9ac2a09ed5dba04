//! The benchmark cases for a driver.

use std::fmt;

/// The length that stands for the frames of [`MIX`], in turn.
pub const IMIX: u16 = 0;
/// Seven short frames to four of middle length and one long.
pub const MIX: [u16; 12] = [64, 594, 64, 64, 594, 64, 1500, 64, 594, 64, 64, 594];

pub const BURSTS: [u16; 2] = [32, 1];

/// The values are those of `enum work` in the DPDK harness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Work {
    /// Allocate, write the first 64 bytes, send, and collect completions.
    Tx,
    /// Receive, refill the ring and free.
    Rx,
    /// Receive, refill, swap the MAC addresses, send, and collect completions.
    Forward,
}

/// What the program does besides its [`Work`]. The values are those of `enum extra` in the harness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Extra {
    Nothing,
    /// It asks for the checksums of what it sends, or tests the device's verdict if it only receives.
    Checksums,
    /// It reads each received frame's EtherType, protocol and port.
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Case {
    pub work: Work,
    /// Frame length in bytes, or [`IMIX`].
    pub len: u16,
    /// Packets per call.
    pub burst: u16,
    pub extra: Extra,
}

impl Case {
    pub const fn new(work: Work, len: u16, burst: u16) -> Self {
        Self { work, len, burst, extra: Extra::Nothing }
    }

    pub const fn with(self, extra: Extra) -> Self {
        Self { extra, ..self }
    }

    /// Each work at 64 and 1,500 bytes, with nothing extra.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::of(&[64, 1500]).filter(|case| case.extra == Extra::Nothing)
    }

    /// Every case of these lengths.
    pub fn of(lens: &[u16]) -> impl Iterator<Item = Self> {
        let kinds = [Extra::Nothing, Extra::Checksums]
            .into_iter()
            .flat_map(|extra| [Work::Tx, Work::Rx, Work::Forward].map(|work| (work, extra)))
            .chain([(Work::Rx, Extra::Read)]);
        let shapes = lens.iter().flat_map(|&len| BURSTS.map(|burst| (len, burst)));
        shapes.flat_map(move |(len, burst)| {
            kinds.clone().map(move |(work, extra)| Self { work, len, burst, extra })
        })
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tx => "tx",
            Self::Rx => "rx",
            Self::Forward => "fwd",
        })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = if self.len == IMIX { "imix".into() } else { self.len.to_string() };
        let extra = match self.extra {
            Extra::Nothing => "",
            Extra::Checksums => "-csum",
            Extra::Read => "-read",
        };
        write!(f, "{}-{len}-b{}{extra}", self.work, self.burst)
    }
}
