//! Memory that only the program and its requests use.

#![expect(unsafe_code, reason = "lends out blocks of mapped memory")]

use std::fmt;
use std::ops::{Deref, DerefMut, Range, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_queue::ArrayQueue;
use enara::RegisteredMemory;
use enara_base::valgrind;

use crate::range::within_memory;
use crate::{Error, invalid};

/// An area cut into equal blocks, each of which is free or is one [`Buffer`].
pub(crate) struct Slab {
    pub area: RegisteredMemory,
    /// The queue of the port that its pool's endpoint has.
    queue: usize,
    /// A multiple of 64, so that blocks are aligned for atomic words.
    block: usize,
    /// The offsets of the free blocks.
    free: ArrayQueue<usize>,
    /// Its endpoint went while the NIC had yet to read some of it, so nobody will learn when it has.
    is_abandoned: AtomicBool,
    /// Whether a block was taken or held since the pool last looked for idle slabs.
    pub(super) was_used: AtomicBool,
}

impl Slab {
    /// The area is used for nothing else.
    pub(super) fn new(area: RegisteredMemory, queue: usize, block: usize) -> Arc<Self> {
        let count = area.size() / block;
        assert!(count > 0 && block.is_multiple_of(64));
        let free = ArrayQueue::new(count);
        // Under Valgrind, blocks in use are kept apart, so that an overrun lands in a free one.
        let stride = if valgrind::is_running() { 2 } else { 1 };
        for index in (0..stride).flat_map(|first| (first..count).step_by(stride)) {
            let _ = free.push(index * block);
        }
        valgrind::make_noaccess(area.as_ptr().as_ptr().cast(), area.size());
        Arc::new(Self {
            area,
            queue,
            block,
            free,
            is_abandoned: AtomicBool::new(false),
            was_used: AtomicBool::new(true),
        })
    }

    /// The area, if `queue` may send from it in place. An endpoint abandons only its own slabs,
    /// and knows nothing of what another queue has yet to send.
    #[inline]
    pub fn area_for(&self, queue: usize) -> Option<&RegisteredMemory> {
        (self.queue == queue).then_some(&self.area)
    }

    pub(super) fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }

    pub(super) fn block(&self) -> usize {
        self.block
    }

    /// An empty buffer, if a block is free.
    pub(super) fn take(self: &Arc<Self>) -> Option<Buffer> {
        let offset = self.free.pop()?;
        self.was_used.store(true, Ordering::Relaxed);
        // SAFETY: free blocks lie inside the area.
        let start = unsafe { self.area.as_ptr().cast::<u8>().add(offset) };
        Some(Buffer { start, len: 0, slab: self.clone() })
    }
}

/// Bytes of registered memory, and the slab that they lie in if they are the pool's.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub bytes: &'a [u8],
    pub slab: Option<&'a Slab>,
}

impl Span<'_> {
    #[inline]
    pub fn get(self, range: Range<usize>) -> Option<Self> {
        Some(Self { bytes: self.bytes.get(range)?, ..self })
    }
}

/// Where some bytes are. It does not borrow them, so a device may be writing there.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub address: u64,
    pub len: usize,
    pub slab: &'a Arc<Slab>,
}

/// Registered memory that the program owns. It derefs to its bytes.
///
/// It moves into a request and comes back with the completion. Dropping it, on any thread and even
/// after its endpoint, returns it to its pool. It may be posted on any endpoint, but a NIC reads it
/// in place only for the one that allocated it.
///
/// ```
/// # let mut endpoint = enara_rdma::Endpoint::open("tcp", enara_rdma::Config::new())?;
/// let mut buffer = endpoint.alloc_empty(100)?;
/// buffer.extend_from_slice(b"hello")?;
/// buffer[0] = b'j';
/// assert_eq!(*buffer, *b"jello");
/// # Ok::<(), enara_rdma::Error>(())
/// ```
pub struct Buffer {
    slab: Arc<Slab>,
    /// The start of a block that is ours alone.
    start: NonNull<u8>,
    /// At most the block's size.
    len: usize,
}

// SAFETY: a buffer is the only way to its block, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The most bytes that it can be resized to.
    pub fn capacity(&self) -> usize {
        self.slab.block
    }

    /// Changes the length, within the capacity. New bytes are zero.
    ///
    /// # Errors
    /// If `len` is over the capacity.
    #[inline]
    pub fn resize(&mut self, len: usize) -> Result<(), Error> {
        if len > self.capacity() {
            return Err(self.too_small(len));
        }
        let old = self.len;
        self.set_len(len);
        self.get_mut(old..).unwrap_or_default().fill(0);
        Ok(())
    }

    /// Adds `bytes` at the end, within the capacity.
    ///
    /// # Errors
    /// If they do not fit. Nothing is added then.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let (old, len) = (self.len, self.len + bytes.len());
        if len > self.capacity() {
            return Err(self.too_small(len));
        }
        self.set_len(len);
        self[old..].copy_from_slice(bytes);
        Ok(())
    }

    /// Valgrind allows access up to the length, in whole words since a region is read so.
    #[inline(always)]
    fn set_len(&mut self, len: usize) {
        if valgrind::is_running() {
            valgrind::make_noaccess(self.start.as_ptr(), self.len.next_multiple_of(8));
            valgrind::make_defined(self.start.as_ptr(), len.next_multiple_of(8));
        }
        self.len = len;
    }

    #[cold]
    fn too_small(&self, len: usize) -> Error {
        invalid(format!(
            "a buffer with room for {} bytes cannot hold {len}: allocate a larger one",
            self.capacity()
        ))
    }

    /// Makes it read-only, so that many requests can send it at once.
    #[must_use]
    pub fn freeze(self) -> Frozen {
        Frozen { range: 0..self.len, buffer: Arc::new(self) }
    }

    #[inline]
    pub(super) fn span(&self) -> Span<'_> {
        Span { bytes: self, slab: Some(&self.slab) }
    }

    #[inline]
    pub(crate) fn piece(&self) -> Piece<'_> {
        let address = self.start.as_ptr().expose_provenance() as u64;
        Piece { address, len: self.len, slab: &self.slab }
    }

    /// Sets the length, within the capacity, and leaves the bytes as the block's last user did.
    #[inline]
    pub(crate) fn with_stale_bytes(mut self, len: usize) -> Self {
        self.set_len(len.min(self.capacity()));
        self
    }

    /// The block's start and the length, without making a reference to the bytes.
    pub(super) fn raw(&self) -> (NonNull<u8>, usize) {
        (self.start, self.len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block is ours, mapped while `slab` lives, and always initialised. A device
        // writes to it only while a back end holds the buffer, and does not borrow its bytes.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and nobody else has the block. A NIC reads it only while its
        // endpoint holds the buffer or a share, or in a slab that is abandoned.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // The NIC may yet read an abandoned slab.
        if valgrind::is_running() && !self.slab.is_abandoned.load(Ordering::Relaxed) {
            self.set_len(0);
        }
        let _ = self.slab.free.push(self.start.addr().get() - self.slab.area.as_ptr().addr().get());
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}

/// A read-only share of a [`Buffer`]. Cloning and slicing copy nothing.
///
/// ```
/// # let mut endpoint = enara_rdma::Endpoint::open("tcp", enara_rdma::Config::new())?;
/// let whole = endpoint.alloc_from(b"header and body")?.freeze();
/// let body = whole.slice(11..)?;
/// assert_eq!(*body, *b"body");
///
/// let whole = whole.thaw().unwrap_err();
/// drop(body);
/// assert!(whole.thaw().is_ok());
/// # Ok::<(), enara_rdma::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "SharedBuf")]
pub struct Frozen {
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Frozen {
    /// A share of part of it.
    ///
    /// # Errors
    /// If the range is not within it.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let range = within_memory(range, self.range.len())?;
        Ok(Self {
            buffer: self.buffer.clone(),
            range: self.range.start + range.start..self.range.start + range.end,
        })
    }

    /// The whole buffer, writable again, if this is its last share.
    ///
    /// # Errors
    /// The share is handed back while there is another, such as one that a request or an
    /// [`Exposure`](crate::Exposure) holds, and for good if its endpoint was dropped before a NIC
    /// had finished sending for it.
    #[doc(alias = "try_into_mut")]
    pub fn thaw(self) -> Result<Buffer, Self> {
        // The endpoint abandons a slab before it drops its shares, so look only once they are gone.
        let buffer = match Arc::try_unwrap(self.buffer) {
            Ok(buffer) if !buffer.slab.is_abandoned.load(Ordering::Relaxed) => return Ok(buffer),
            Ok(buffer) => Arc::new(buffer),
            Err(shared) => shared,
        };
        Err(Self { buffer, range: self.range })
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        Span { bytes: self, ..self.buffer.span() }
    }

    #[inline]
    pub(crate) fn piece(&self) -> Piece<'_> {
        let whole = self.buffer.piece();
        Piece { address: whole.address + self.range.start as u64, len: self.range.len(), ..whole }
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
