//! Recovers the IPv4 id from an ICRC, for a receiver that cannot see the IP header.
//!
//! CRC32 is linear, so the difference between two CRCs, run backwards over the bytes that follow a
//! 32-bit field, is exactly the difference in that field.

/// CRC32's polynomial. As in the CRC itself, the highest bit is the constant term.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// Runs CRCs backwards. Frames tend to come in one size, so the last factor is kept.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rewinder {
    bytes: usize,
    factor: u32,
}

impl Rewinder {
    pub const fn new() -> Self {
        Self { bytes: 0, factor: ONE }
    }

    /// The change to the four bytes that start `bytes` from the end that changes the CRC by `difference`.
    pub fn explain(&mut self, difference: u32, bytes: usize) -> [u8; 4] {
        if bytes != self.bytes {
            *self = Self { bytes, factor: inverse_power(8 * bytes) };
        }
        multiply(difference, self.factor).to_le_bytes()
    }
}

/// How an IPv4 id below 256 changes the CRC of the IP and UDP headers.
pub(super) const fn id_effect(id: u8) -> u32 {
    /// From the id's low byte to the BTH.
    const BITS: usize = 8 * (15 + 8);
    let (mut crc, mut bit) = (id as u32, 0);
    while bit < BITS {
        crc = (crc >> 1) ^ (POLYNOMIAL * (crc & 1));
        bit += 1;
    }
    crc
}

/// x to the power of minus `exponent`.
fn inverse_power(exponent: usize) -> u32 {
    let (mut result, mut square) = (ONE, POLYNOMIAL << 1 | 1);
    for bit in 0..usize::BITS - exponent.leading_zeros() {
        if exponent >> bit & 1 != 0 {
            result = multiply(result, square);
        }
        square = multiply(square, square);
    }
    result
}

fn multiply(left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= right * (left >> bit & 1);
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
    }
    product
}
