//! Memory that a device also reads and writes.

use std::fs::File;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use memmap2::{MmapOptions, MmapRaw};

/// The unit of DMA mapping. Nothing that a device must see as contiguous crosses one.
pub const HUGE_PAGE: usize = 2 << 20;

/// An access that is misaligned or does not lie wholly inside a [`SharedMemory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfRange;

/// A bounds-checked window on a mapping that someone else may change at any time.
///
/// It copies in and out and never lends a reference. Clones share the mapping and keep it alive.
#[derive(Clone, Debug)]
pub struct SharedMemory {
    _mapping: Option<Arc<MmapRaw>>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is only ever copied to and from.
unsafe impl Send for SharedMemory {}
// SAFETY: as for `Send`. Who may touch which bytes when is settled by the device protocol.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Zeroed, page-aligned memory.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::from_mapping(MmapOptions::new().len(len).map_anon()?.into())
    }

    /// A shared, writable mapping of part of a file: a BAR, or a guest's RAM.
    pub fn map_file(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        Self::from_mapping(MmapOptions::new().offset(offset).len(len).map_raw(file)?)
    }

    pub(crate) fn from_mapping(mapping: MmapRaw) -> io::Result<Self> {
        let start = NonNull::new(mapping.as_mut_ptr()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, len: mapping.len(), _mapping: Some(Arc::new(mapping)) })
    }

    /// A window on memory that foreign code owns, such as another driver in this process.
    ///
    /// # Safety
    /// Every byte accessed through the result, or a clone or slice of it, must be mapped and
    /// writable at that moment, and not behind a Rust reference.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { _mapping: None, start, len }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the window has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    /// A narrower window on the same mapping.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self, OutOfRange> {
        Ok(Self { start: self.range(offset, len)?, len, _mapping: self._mapping.clone() })
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), OutOfRange> {
        let from = self.range(offset, into.len())?;
        // SAFETY: `range` checked the source, and `into` is exclusive.
        unsafe { from.as_ptr().copy_to(into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), OutOfRange> {
        let to = self.range(offset, bytes.len())?;
        // SAFETY: `range` checked the target. A device model writes only where it was told to.
        unsafe { to.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// Sets every byte of the window.
    pub fn fill(&self, byte: u8) {
        // SAFETY: the window is mapped and writable.
        unsafe { self.start.write_bytes(byte, self.len) };
    }

    /// Loads an aligned word, before any later access.
    #[inline]
    pub fn load32(&self, offset: usize) -> Result<u32, OutOfRange> {
        Ok(self.word(offset)?.load(Ordering::Acquire))
    }

    /// Stores an aligned word, after every earlier access. This is how a phase bit is published.
    #[inline]
    pub fn store32(&self, offset: usize, value: u32) -> Result<(), OutOfRange> {
        self.word(offset)?.store(value, Ordering::Release);
        Ok(())
    }

    #[inline]
    fn word(&self, offset: usize) -> Result<&AtomicU32, OutOfRange> {
        let word = self.range(offset, 4)?.cast::<u32>();
        if !word.is_aligned() {
            return Err(OutOfRange);
        }
        // SAFETY: aligned, in range, and mapped for as long as `self` lives.
        Ok(unsafe { AtomicU32::from_ptr(word.as_ptr()) })
    }

    #[inline]
    pub(crate) fn range(&self, offset: usize, len: usize) -> Result<NonNull<u8>, OutOfRange> {
        if offset > self.len || len > self.len - offset {
            return Err(OutOfRange);
        }
        // SAFETY: `offset` is within the window, or just past it.
        Ok(unsafe { self.start.add(offset) })
    }
}

impl From<OutOfRange> for io::Error {
    fn from(_: OutOfRange) -> Self {
        Self::new(io::ErrorKind::InvalidInput, "an access lies outside its mapping")
    }
}
