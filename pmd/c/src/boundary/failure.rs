//! Errors and panics, as a negative errno and a message for the calling thread.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::fmt::{self, Display, Write};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use enara::{Error, ErrorKind};

const MESSAGE_SIZE: usize = 1024;

thread_local! {
    /// Fixed in size, so that a failing burst allocates nothing.
    static MESSAGE: Cell<[u8; MESSAGE_SIZE]> = const { Cell::new([0; MESSAGE_SIZE]) };
}

/// A negative errno, whose message has been stored.
#[derive(Debug)]
pub(crate) struct Failure(c_int);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    #[inline(never)]
    pub fn new(errno: c_int, message: impl Display) -> Self {
        MESSAGE.set(truncated(message));
        Self(-errno)
    }
}

impl From<Error> for Failure {
    #[cold]
    #[inline(never)]
    fn from(error: Error) -> Self {
        Self::new(errno(&error), error)
    }
}

/// TCP's errors, which have the errnos of sockets.
impl From<io::Error> for Failure {
    #[inline(never)]
    fn from(error: io::Error) -> Self {
        let errno = match error.kind() {
            io::ErrorKind::WouldBlock => {
                let message = "nothing was ready within the timeout: poll, and call again";
                return Self::new(libc::EAGAIN, message);
            }
            io::ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
            io::ErrorKind::ConnectionReset => libc::ECONNRESET,
            io::ErrorKind::ConnectionAborted => libc::ECONNABORTED,
            io::ErrorKind::HostUnreachable => libc::EHOSTUNREACH,
            io::ErrorKind::BrokenPipe => libc::EPIPE,
            io::ErrorKind::AddrInUse => libc::EADDRINUSE,
            io::ErrorKind::AddrNotAvailable => libc::EADDRNOTAVAIL,
            _ => return Error::from(error).into(),
        };
        Self::new(errno, error)
    }
}

#[inline]
pub(crate) fn invalid(message: impl Display) -> Failure {
    Failure::new(libc::EINVAL, message)
}

pub(crate) fn errno(error: &Error) -> c_int {
    match error.kind() {
        ErrorKind::InvalidInput => libc::EINVAL,
        ErrorKind::NotFound => libc::ENODEV,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::InUse => libc::EBUSY,
        ErrorKind::Exhausted => libc::ENOMEM,
        ErrorKind::Unsupported => libc::EOPNOTSUPP,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::Resetting => libc::EAGAIN,
        ErrorKind::Device => libc::EPROTO,
        ErrorKind::Gone => libc::ENXIO,
        ErrorKind::Closed => libc::ESHUTDOWN,
        _ => libc::EIO,
    }
}

/// What a call returns on success.
pub(crate) trait Success {
    fn code(self) -> c_int;
}

impl Success for () {
    #[inline(always)]
    fn code(self) -> c_int {
        0
    }
}

impl Success for bool {
    #[inline(always)]
    fn code(self) -> c_int {
        self.into()
    }
}

/// Each is bounded by an `int` from the caller, or by the size of a ring or a buffer.
impl Success for usize {
    #[inline(always)]
    fn code(self) -> c_int {
        self as c_int
    }
}

/// The body of a call that returns `int`.
#[inline(always)]
pub(crate) fn status<T: Success>(work: impl FnOnce() -> Result<T>) -> c_int {
    // Only an integer comes out of the closure, which keeps the `Result` out of memory.
    let code = || work().map_or_else(|Failure(code)| code, Success::code);
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic| panicked(panic).0)
}

/// The body of a call that returns `failed` for any error.
#[inline(always)]
pub(crate) fn or_else<T>(failed: T, work: impl FnOnce() -> Result<T>) -> T {
    catch_unwind(AssertUnwindSafe(work)).map_err(panicked).flatten().unwrap_or(failed)
}

#[cold]
#[inline(never)]
fn panicked(panic: Box<dyn Any + Send>) -> Failure {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let message = format_args!("enara has a bug ({text}): close the port, and please report it");
    Failure::new(libc::ENOTRECOVERABLE, message)
}

/// `text` with a final NUL, cut between two characters if it is too long.
pub(super) fn truncated<const N: usize>(text: impl Display) -> [u8; N] {
    struct Room<'a>(&'a mut [u8]);
    impl Write for Room<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let len = text.floor_char_boundary(self.0.len());
            let (written, rest) = std::mem::take(&mut self.0).split_at_mut(len);
            written.copy_from_slice(&text.as_bytes()[..len]);
            self.0 = rest;
            if len == text.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }
    let mut bytes = [0; N];
    let _ = write!(Room(&mut bytes[..N - 1]), "{text}");
    bytes
}

#[unsafe(no_mangle)]
extern "C" fn enara_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn message() -> String {
        CStr::from_bytes_until_nul(&MESSAGE.get()).unwrap().to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status::<()>(|| panic!("planted")), -libc::ENOTRECOVERABLE);
        assert!(message().starts_with("enara has a bug (planted)"));
        assert_eq!(or_else(7, || panic!("number {}", message().len())), 7);
        assert!(message().starts_with("enara has a bug (number "));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        invalid("µ".repeat(MESSAGE_SIZE));
        assert_eq!(message(), "µ".repeat(MESSAGE_SIZE / 2 - 1));
    }
}
