//! Strings, arrays, results and times.

use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::slice;
use std::time::Duration;

use super::failure::{Failure, Result, invalid, truncated};

/// Where a call puts a result. The program need not have initialised it.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Refuses a null argument.
#[inline(always)]
pub(crate) fn required<T>(argument: Option<T>, name: &'static str) -> Result<T> {
    argument.ok_or_else(|| null(name))
}

#[cold]
#[inline(never)]
pub(super) fn null(name: &str) -> Failure {
    invalid(format_args!("`{name}` is NULL: pass a valid pointer"))
}

/// A `const char *`.
#[repr(transparent)]
pub(crate) struct Text(*const c_char);

impl Text {
    pub fn get(&self, name: &'static str) -> Result<&str> {
        required(self.optional(name)?, name)
    }

    pub fn optional(&self, name: &str) -> Result<Option<&str>> {
        // SAFETY: by the contract, a string that is not null ends in a NUL.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_str());
        text.transpose()
            .map_err(|_| invalid(format_args!("`{name}` is not UTF-8: pass a string of text")))
    }
}

/// An array that the library only reads. An empty one may be null.
///
/// # Safety
/// The contract.
pub(crate) unsafe fn array<'a, T>(first: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if first.is_null() => Err(null(name)),
        // SAFETY: the contract.
        _ => Ok(unsafe { slice::from_raw_parts(first, len) }),
    }
}

/// A `char` array that holds as much of `text` as fits.
pub(crate) fn c_string<const N: usize>(text: impl Display) -> [c_char; N] {
    truncated(text).map(|byte| c_char::from_ne_bytes([byte]))
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// `UINT64_MAX` is for ever, which spares a wait from reading the clock.
#[inline]
pub(crate) fn timeout(nanos: u64) -> Duration {
    if nanos == u64::MAX { Duration::MAX } else { Duration::from_nanos(nanos) }
}
