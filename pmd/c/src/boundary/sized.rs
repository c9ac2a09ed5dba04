//! Structs that come with their size, so that a later release can add fields at the end.
//!
//! Each has had one size so far. Once one grows, its earlier sizes must be accepted here.

use std::slice;

use super::failure::{Failure, Result, invalid};
use super::values::null;

/// Reads a struct. One from a newer header is accepted if the fields that we lack are zero.
///
/// # Safety
/// The contract. Any bytes are a valid `T`.
pub(crate) unsafe fn read_sized<T>(from: *const T, size: usize, name: &str) -> Result<T> {
    let extra = check(from, size, name)?;
    // SAFETY: the struct has `size` bytes, of which `extra` follow our `T`.
    let (known, unknown) =
        unsafe { (from.read(), slice::from_raw_parts(from.add(1).cast::<u8>(), extra)) };
    if unknown.iter().any(|&byte| byte != 0) {
        let message = format_args!(
            "`{name}` sets a field that this libenara lacks: leave it zero, or upgrade the library"
        );
        return Err(Failure::new(libc::EOPNOTSUPP, message));
    }
    Ok(known)
}

/// Fills a struct with what `make` returns, if anything, and zeroes the fields that we lack. `make`
/// runs only once the struct is known to be usable.
///
/// # Safety
/// The contract.
pub(crate) unsafe fn write_sized<T>(
    to: *mut T,
    size: usize,
    name: &str,
    make: impl FnOnce() -> Option<T>,
) -> Result<bool> {
    let extra = check(to, size, name)?;
    let Some(value) = make() else { return Ok(false) };
    // SAFETY: the struct has `size` bytes, of which `extra` follow our `T`.
    unsafe {
        to.write(value);
        to.add(1).cast::<u8>().write_bytes(0, extra);
    }
    Ok(true)
}

/// Returns how many bytes longer than ours the program's struct is.
fn check<T>(pointer: *const T, size: usize, name: &str) -> Result<usize> {
    /// No struct will grow this long, so a greater size is a mistake.
    const LONGEST: usize = 4096;
    if pointer.is_null() {
        return Err(null(name));
    }
    if !(size_of::<T>()..=LONGEST).contains(&size) {
        return Err(invalid(format_args!("`{name}` cannot be {size} bytes: pass sizeof *{name}")));
    }
    Ok(size - size_of::<T>())
}
