//! The sizes that LLQ stores work in.

/// The bytes in one store.
pub const BLOCK: usize = 32;

/// A frame up to this long is copied with the fewest loads.
pub const SHORT_FRAME: usize = 2 * BLOCK;

/// The bytes that go inline of a frame too long for its entry. They are all that a 128-byte entry
/// holds. More would cost cache misses, and the device would still have to read the rest.
pub const PUSHED_HEADER: usize = 3 * BLOCK;

/// The largest entry.
pub const MAX_ENTRY: usize = 256;
