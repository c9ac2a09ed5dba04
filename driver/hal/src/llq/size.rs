//! The sizes that LLQ stores work in.

/// The bytes in one store.
pub const BLOCK: usize = 32;

/// A frame up to this long is copied with the fewest loads.
pub const SHORT_FRAME: usize = 2 * BLOCK;

/// The bytes of a frame that even the smallest entry holds.
pub const MIN_INLINE: usize = 3 * BLOCK;

/// The largest entry.
pub const MAX_ENTRY: usize = 256;
