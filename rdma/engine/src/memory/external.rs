//! Memory that the program allocated itself. It is borrowed only within a call on the engine.

#![expect(unsafe_code, reason = "copies to and from the program's own memory")]

use std::ops::{Range, RangeBounds};
use std::ptr::{NonNull, copy_nonoverlapping};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, fence};

use super::region::Grant;
use super::window::Window;
use crate::range::within_memory;
use crate::{Error, Failure, RemoteRegion};

const WORD: usize = size_of::<u64>();

/// The longest write that lands in ascending order. NCCL spins on the middle of records this long.
const ORDERED: usize = 512;

#[derive(Debug)]
pub(crate) struct Extent {
    memory: NonNull<[u8]>,
    /// Once set, the memory may be gone. Only the endpoint's thread sets it, or copies.
    withdrawn: AtomicBool,
    /// The endpoint's count of packets by which peers reached external memory. No other endpoint
    /// has the same one, so it also says whose the memory is.
    accesses: Arc<AtomicU64>,
    /// For the extent of a [void](Loan::void) loan: what its WQE fails with.
    failure: Option<Failure>,
}

// SAFETY: whoever made it vouched for the memory, on whichever thread the endpoint is.
unsafe impl Send for Extent {}
// SAFETY: as for `Send`. Only its own endpoint copies, as the others refuse its loans.
unsafe impl Sync for Extent {}

impl Extent {
    /// # Safety
    /// As for `Endpoint::register_external`, until it is
    /// withdrawn.
    pub unsafe fn new(memory: NonNull<[u8]>, accesses: Arc<AtomicU64>) -> Self {
        Self { memory, withdrawn: AtomicBool::new(false), accesses, failure: None }
    }

    pub fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }

    pub fn len(&self) -> usize {
        self.memory.len()
    }

    pub fn address(&self) -> u64 {
        self.memory.addr().get() as u64
    }

    pub fn is_at(&self, memory: NonNull<[u8]>) -> bool {
        (self.memory.addr(), self.len()) == (memory.addr(), memory.len())
    }

    pub fn withdraw(&self) {
        self.withdrawn.store(true, Relaxed);
    }

    /// Counts a peer's access.
    pub fn visit(&self) -> &Self {
        self.accesses.store(self.accesses.load(Relaxed) + 1, Relaxed);
        self
    }

    /// Callers check first that it is not withdrawn. If it is, `into` keeps nothing of what it held.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        match self.at(offset, into.len()) {
            // SAFETY: the range is inside memory that is still valid, and `into` is our own.
            Some(from) => unsafe { copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) },
            None => into.fill(0),
        }
    }

    /// The bytes of a range, unless the memory is withdrawn.
    pub fn bytes(&self, range: Range<usize>) -> Option<&[u8]> {
        let start = self.at(range.start, range.len())?;
        // SAFETY: the range is inside memory that is still valid. The borrow ends within the call on
        // the engine, during which nothing may conflict with it, and we do not write while it lasts.
        Some(unsafe { std::slice::from_raw_parts(start, range.len()) })
    }

    pub fn window(&self, offset: usize, len: usize) -> Option<Window<'_>> {
        let start = NonNull::new(self.at(offset, len)?)?;
        // SAFETY: the range is inside memory that is still valid, and callers have checked the right to write.
        Some(unsafe { Window::new(NonNull::slice_from_raw_parts(start, len)) })
    }

    /// Copies in. Returns whether it could. Programs spin on what peers write, and rely on a card's
    /// order: nothing lands before an earlier write, a short one lands in ascending order, and so do
    /// the last eight bytes of a long one, behind the rest.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> bool {
        let Some(to) = self.at(offset, bytes.len()) else { return false };
        let unordered = if bytes.len() <= ORDERED { 0 } else { bytes.len() - WORD };
        let (body, mut tail) = bytes.split_at(unordered);
        fence(Release);
        // SAFETY: the range is inside memory that is still valid, and `bytes` is our own.
        unsafe {
            copy_nonoverlapping(body.as_ptr(), to, body.len());
            let mut to = to.add(body.len());
            while let Some(&byte) = tail.first() {
                let stored = match tail.first_chunk() {
                    Some(&word) if to.addr().is_multiple_of(WORD) => {
                        AtomicU64::from_ptr(to.cast()).store(u64::from_ne_bytes(word), Release);
                        WORD
                    }
                    _ => {
                        AtomicU8::from_ptr(to).store(byte, Release);
                        1
                    }
                };
                to = to.add(stored);
                tail = &tail[stored..];
            }
        }
        true
    }

    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        let word = self.at(offset, WORD).filter(|word| word.addr().is_multiple_of(WORD))?;
        // SAFETY: it is aligned, and inside memory that is valid until the endpoint says otherwise.
        Some(unsafe { AtomicU64::from_ptr(word.cast()) })
    }

    fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        let is_inside = offset <= self.len() && len <= self.len() - offset;
        (is_inside && !self.withdrawn.load(Relaxed))
            .then(|| self.memory.cast::<u8>().as_ptr().wrapping_add(offset))
    }
}

/// The program's own memory, [registered](crate::Engine::register_external).
///
/// Dropping it invalidates its key, but only `Endpoint::release_external` says when the
/// memory may be freed.
#[derive(Debug)]
#[must_use = "dropping it invalidates its key"]
#[doc(alias("MR", "UserMr"))]
pub struct External {
    pub(crate) extent: Arc<Extent>,
    pub(super) grant: Grant,
}

impl External {
    /// What a peer needs to reach it.
    pub fn remote(&self) -> RemoteRegion {
        self.grant.remote
    }

    /// Some of its bytes, for a request or a receive.
    ///
    /// # Errors
    /// If the range is not within it.
    #[inline]
    pub fn lend(&self, range: impl RangeBounds<usize>) -> Result<Loan, Error> {
        Loan::new(&self.extent, range)
    }
}

/// A range of [`External`] memory, which cannot be released while this exists. Only the endpoint
/// that the memory is registered with takes it.
#[derive(Debug)]
#[doc(alias = "SGE")]
pub struct Loan {
    extent: Arc<Extent>,
    range: Range<usize>,
}

impl Loan {
    #[inline]
    pub(super) fn new(extent: &Arc<Extent>, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        Ok(Self { range: within_memory(range, extent.len())?, extent: extent.clone() })
    }

    /// A loan of no memory that is already withdrawn, for a WQE that must end with `failure`.
    pub(crate) fn void(failure: Failure) -> Self {
        let extent = Extent {
            memory: NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
            withdrawn: AtomicBool::new(true),
            accesses: Arc::default(),
            failure: Some(failure),
        };
        Self { extent: Arc::new(extent), range: 0..0 }
    }

    pub(super) fn void_failure(&self) -> Option<Failure> {
        self.extent.failure
    }

    /// Whether the engine that has this counter may take it. Any may, if there is no memory.
    #[inline]
    pub(super) fn is_of(&self, accesses: &Arc<AtomicU64>) -> bool {
        Arc::ptr_eq(&self.extent.accesses, accesses) || self.extent.memory.is_empty()
    }

    pub(crate) fn is_withdrawn(&self) -> bool {
        self.extent.withdrawn.load(Relaxed)
    }
}

/// Their length together. With any of them withdrawn there is no room at all.
#[inline(never)]
pub(super) fn total(loans: &[Loan]) -> usize {
    let len = loans.iter().fold(0_usize, |len, loan| len.saturating_add(loan.range.len()));
    if loans.iter().any(Loan::is_withdrawn) { 0 } else { len }
}

#[inline(never)]
pub(super) fn gather(loans: &[Loan], offset: usize, into: &mut [u8]) {
    overlaps(loans, offset, into.len(), |extent, at, part| extent.read(at, &mut into[part]));
}

#[inline(never)]
pub(super) fn scatter(loans: &[Loan], offset: usize, bytes: &[u8]) {
    overlaps(loans, offset, bytes.len(), |extent, at, part| _ = extent.write(at, &bytes[part]));
}

/// The bytes of `range`, if they are all in one loan.
pub(super) fn bytes(loans: &[Loan], range: Range<usize>) -> Option<&[u8]> {
    let (extent, rest) =
        locate(loans, range.start).filter(|(_, rest)| rest.len() >= range.len())?;
    extent.bytes(rest.start..rest.start + range.len())
}

pub(super) fn window(loans: &[Loan], offset: usize, len: usize) -> Option<Window<'_>> {
    locate(loans, offset).and_then(|(extent, rest)| extent.window(rest.start, rest.len().min(len)))
}

/// The rest of the loan that `offset` falls in, unless any of them is withdrawn.
fn locate(loans: &[Loan], mut offset: usize) -> Option<(&Extent, Range<usize>)> {
    if loans.iter().any(Loan::is_withdrawn) {
        return None;
    }
    let loan = loans
        .iter()
        .find(|it| offset.checked_sub(it.range.len()).map(|rest| offset = rest).is_none())?;
    Some((&loan.extent, loan.range.start + offset..loan.range.end))
}

/// Shows `copy` where each part of `len` bytes lies, when they start `offset` into the loans.
fn overlaps(
    loans: &[Loan],
    mut offset: usize,
    len: usize,
    mut copy: impl FnMut(&Extent, usize, Range<usize>),
) {
    let mut done = 0;
    for Loan { extent, range } in loans {
        let part = range.len().saturating_sub(offset).min(len - done);
        if part > 0 {
            copy(extent, range.start + offset, done..done + part);
        }
        offset = offset.saturating_sub(range.len());
        done += part;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Acquire;

    use super::*;

    #[test]
    fn no_word_of_a_short_write_is_seen_before_those_in_front_of_it() {
        const WORDS: usize = 64;
        let words = [const { AtomicU64::new(0) }; WORDS];
        let memory = NonNull::slice_from_raw_parts(NonNull::from(&words).cast(), WORDS * WORD);
        // SAFETY: `words` outlives it. Short writes are atomic stores, and the test only loads.
        let extent = unsafe { Extent::new(memory, Arc::default()) };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for round in 1..=1_000_000_u64 {
                    assert!(extent.write(0, [round.to_ne_bytes(); WORDS].as_flattened()));
                }
            });
            while !writer.is_finished() {
                assert!(words.iter().rev().map(|word| word.load(Acquire)).is_sorted());
            }
        });
    }
}
