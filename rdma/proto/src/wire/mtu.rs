//! The path MTU.

/// The most payload in one packet: 256, 512, 1,024, 2,048 or 4,096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathMtu(u8);

impl PathMtu {
    /// 256 bytes.
    pub const MIN: Self = Self(1);
    /// 4,096 bytes.
    pub const MAX: Self = Self(5);

    /// What Linux allows for headers inside the link's MTU, so that both choose alike.
    const OVERHEAD: usize = 96;

    /// `None` unless `bytes` is one of the five sizes.
    pub fn new(bytes: usize) -> Option<Self> {
        Self::at_most(bytes).filter(|mtu| mtu.bytes() == bytes)
    }

    /// The largest that fits a link with this MTU.
    pub fn for_link(mtu: usize) -> Option<Self> {
        Self::at_most(mtu.saturating_sub(Self::OVERHEAD))
    }

    /// From the connection manager's code.
    pub fn from_code(code: u8) -> Option<Self> {
        (Self::MIN.0..=Self::MAX.0).contains(&code).then_some(Self(code))
    }

    /// The connection manager's code.
    pub fn code(self) -> u8 {
        self.0
    }

    /// The size.
    #[inline]
    pub fn bytes(self) -> usize {
        128 << self.0
    }

    /// The packets in a message of `len` bytes. An empty one takes one.
    #[inline]
    pub fn packets(self, len: u32) -> u64 {
        u64::from(len.saturating_sub(1) >> (7 + self.0)) + 1
    }

    fn at_most(bytes: usize) -> Option<Self> {
        (Self::MIN.0..=Self::MAX.0).map(Self).rfind(|mtu| mtu.bytes() <= bytes)
    }
}
