//! Packet sequence numbers.

/// A 24-bit packet sequence number.
///
/// The state machines count in 64 bits, which never wrap, and convert only at the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// The low 24 bits of `count`.
    #[inline]
    pub const fn new(count: u64) -> Self {
        Self(count as u32 & 0xff_ffff)
    }

    /// The number as on the wire.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// A count to start from, with room below it for packets that claim to be old.
    pub const fn first_count(self) -> u64 {
        1 << 32 | self.0 as u64
    }

    /// The count with these low bits that is nearest to `near`.
    #[inline]
    pub const fn count_near(self, near: u64) -> u64 {
        let distance = (self.0.wrapping_sub(near as u32) << 8).cast_signed() >> 8;
        near.wrapping_add_signed(distance as i64)
    }
}
