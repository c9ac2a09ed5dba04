//! Registered memory that the kernel fills, as a card would.

#![expect(unsafe_code, reason = "reads from a socket into memory that is not borrowed")]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

/// A range that may be written for as long as `'a`, though others may be reading it.
pub(crate) struct Window<'a>(NonNull<[u8]>, PhantomData<&'a ()>);

impl Window<'_> {
    /// # Safety
    /// The range is valid to write for the window's lifetime, and no reference to its bytes exists.
    pub unsafe fn new(range: NonNull<[u8]>) -> Self {
        Self(range, PhantomData)
    }

    /// Reads into the window and then into `rest`. Returns how many bytes went into each.
    pub fn fill(self, socket: BorrowedFd<'_>, rest: &mut [u8]) -> io::Result<[usize; 2]> {
        let vector =
            |it: NonNull<[u8]>| libc::iovec { iov_base: it.as_ptr().cast(), iov_len: it.len() };
        let vectors = [self.0, rest.into()].map(vector);
        fence(Release); // Whoever sees any of it sees every earlier write.
        // SAFETY: both ranges are valid to write.
        let read = unsafe { libc::readv(socket.as_raw_fd(), vectors.as_ptr(), 2) };
        let read = usize::try_from(read).map_err(|_| io::Error::last_os_error())?;
        Ok([read.min(self.0.len()), read.saturating_sub(self.0.len())])
    }
}

impl<'a> From<&'a mut [u8]> for Window<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(bytes.into(), PhantomData)
    }
}
