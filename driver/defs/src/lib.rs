//! Internal to enara, with no stable API: the layouts of the ENA device.
//!
//! Amazon publishes no data sheet, so everything here follows the headers of its drivers. Layouts
//! are plain values to copy in and out of shared memory. Enumerations and flag sets keep values
//! they do not know, because a device may send anything.

#![no_std]
#![forbid(unsafe_code)]

#[cfg(not(target_endian = "little"))]
compile_error!("ENA layouts are little-endian, and so must the host be");

#[macro_use]
mod macros;

pub mod admin;
pub mod aenq;
pub mod feature;
pub mod io;
pub mod pci;
pub mod regs;
pub mod stats;

/// A run of bits in a 32-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// The position of the lowest bit.
    pub shift: u32,
    /// The bits, in place.
    pub mask: u32,
}

impl Field {
    /// Bits `high` down to `low`, both included.
    pub const fn bits(high: u32, low: u32) -> Self {
        Self { shift: low, mask: (u32::MAX >> (31 - high)) & (u32::MAX << low) }
    }

    /// The field's value in `word`.
    #[inline(always)]
    pub const fn get(self, word: u32) -> u32 {
        (word & self.mask) >> self.shift
    }

    /// A word that holds only `value`, cut to the field's width.
    #[inline(always)]
    pub const fn put(self, value: u32) -> u32 {
        (value << self.shift) & self.mask
    }

    /// The largest value that fits.
    pub const fn max(self) -> u32 {
        self.mask >> self.shift
    }
}

layout! {
    /// A 48-bit bus address, aligned to four bytes only. Zero means none.
    pub struct Address: 8 {
        pub low: u32,
        pub high: u16,
        pub reserved: u16,
    }
}

impl Address {
    /// The low 48 bits of `address`.
    #[inline(always)]
    pub const fn new(address: u64) -> Self {
        Self { low: address as u32, high: (address >> 32) as u16, reserved: 0 }
    }

    /// The address as a number.
    #[inline(always)]
    pub const fn get(self) -> u64 {
        (self.high as u64) << 32 | self.low as u64
    }
}

/// `value` followed by zeros. It is a compile-time error if `value` does not fit.
fn pad<T: zerocopy::IntoBytes + zerocopy::Immutable, const N: usize>(value: &T) -> [u8; N] {
    const { assert!(size_of::<T>() <= N) };
    let mut bytes = [0; N];
    bytes[..size_of::<T>()].copy_from_slice(value.as_bytes());
    bytes
}

/// The value at the start of `bytes`. It is a compile-time error if they are too few.
fn prefix<T: zerocopy::FromBytes + zerocopy::IntoBytes, const N: usize>(bytes: &[u8; N]) -> T {
    const { assert!(size_of::<T>() <= N) };
    let mut value = T::new_zeroed();
    value.as_mut_bytes().copy_from_slice(&bytes[..size_of::<T>()]);
    value
}

/// Any layout of this crate: plain bytes with no padding and no invalid values.
pub trait Layout: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable + Copy {}

impl<T: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable + Copy> Layout for T {}
