//! A buffer seen only as atomic words, so that a peer and the program may use it at once.
//!
//! Racing atomics of different sizes are undefined, so every access is a whole word, and ragged
//! edges are merged in by compare-and-swap. A message can be torn; nothing worse can happen.

#![expect(unsafe_code, reason = "views a buffer as atomic words")]

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::window::Window;
use super::{Buffer, Piece};

const WORD: usize = size_of::<u64>();

/// The buffer's bytes are never borrowed while it is in here.
#[derive(Debug)]
pub(crate) struct Words(Buffer);

impl Words {
    pub fn new(buffer: Buffer) -> Self {
        Self(buffer)
    }

    pub fn into_buffer(self) -> Buffer {
        self.0
    }

    pub fn piece(&self) -> Piece<'_> {
        self.0.piece()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.raw().1
    }

    /// The word at `offset`, if that is aligned and wholly inside.
    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        self.words()
            .get(offset / WORD)
            .filter(|_| offset.is_multiple_of(WORD) && self.holds(offset, WORD))
    }

    /// Copies out. Returns whether the range was inside.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> bool {
        let Some((head, middle, tail)) = self.cut(offset, into.len()) else { return false };
        let (start, rest) = into.split_at_mut(head.len);
        let (whole, end) = rest.as_chunks_mut();
        head.read(start);
        whole
            .iter_mut()
            .zip(middle)
            .for_each(|(bytes, word)| *bytes = word.load(Relaxed).to_ne_bytes());
        tail.read(end);
        fence(Acquire);
        true
    }

    /// Copies in. Returns whether the range was inside. A reader that sees any of it sees every
    /// earlier write.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> bool {
        fence(Release);
        let (whole, ragged) = bytes.as_chunks();
        if !ragged.is_empty() || !offset.is_multiple_of(WORD) {
            return self.write_ragged(offset, bytes);
        }
        // A last word that is only partly inside cannot be written whole.
        let words = self.words().get(offset / WORD..self.len() / WORD);
        words.and_then(|words| words.get(..whole.len())).map(|words| store(words, whole)).is_some()
    }

    pub fn window(&self, offset: usize, len: usize) -> Option<Window<'_>> {
        let (start, _) = self.0.raw();
        // SAFETY: the range is inside the buffer, which the program sees only as atomic words.
        self.holds(offset, len)
            .then(|| unsafe { Window::new(NonNull::slice_from_raw_parts(start.add(offset), len)) })
    }

    #[inline(never)]
    fn write_ragged(&self, offset: usize, bytes: &[u8]) -> bool {
        let Some((head, middle, tail)) = self.cut(offset, bytes.len()) else { return false };
        let (start, rest) = bytes.split_at(head.len);
        let (whole, end) = rest.as_chunks();
        head.write(start);
        store(middle, whole);
        tail.write(end);
        true
    }

    #[inline(always)]
    fn holds(&self, offset: usize, len: usize) -> bool {
        offset <= self.len() && len <= self.len() - offset
    }

    /// A range as the part of a word that it starts with, its whole words, and the part that it ends with.
    #[inline(always)]
    fn cut(&self, offset: usize, len: usize) -> Option<(Edge<'_>, &[AtomicU64], Edge<'_>)> {
        let words = self.holds(offset, len).then(|| self.words())?;
        let head_len = (offset.wrapping_neg() % WORD).min(len);
        let (first, count) = (offset.div_ceil(WORD), (len - head_len) / WORD);
        let head = Edge { word: words.get(offset / WORD), at: offset % WORD, len: head_len };
        let tail = Edge { word: words.get(first + count), at: 0, len: (len - head_len) % WORD };
        Some((head, words.get(first..first + count)?, tail))
    }

    #[inline(always)]
    fn words(&self) -> &[AtomicU64] {
        let (start, len) = self.0.raw();
        // SAFETY: blocks are aligned and whole words long, and this is the only view of ours.
        unsafe { std::slice::from_raw_parts(start.as_ptr().cast(), len.div_ceil(WORD)) }
    }
}

/// A cache line at a time, as the compiler will not unroll a loop of atomic stores by itself.
#[inline(always)]
fn store(words: &[AtomicU64], sources: &[[u8; WORD]]) {
    #[cfg(target_arch = "x86_64")]
    if sources.len() >= STRING_MOVE_FROM {
        return move_string(words, sources);
    }
    let each = |words: &[AtomicU64], sources: &[[u8; WORD]]| {
        words
            .iter()
            .zip(sources)
            .for_each(|(word, &bytes)| word.store(u64::from_ne_bytes(bytes), Relaxed));
    };
    let ((lines, last), (whole, rest)) = (words.as_chunks::<8>(), sources.as_chunks::<8>());
    for (line, source) in lines.iter().zip(whole) {
        // The next packet of a long write lands this far on.
        enara_base::prefetch(line.as_ptr().wrapping_add(words.len()).cast());
        each(line, source);
    }
    each(last, rest);
}

/// The words from which a string move is quicker than a loop.
#[cfg(target_arch = "x86_64")]
const STRING_MOVE_FROM: usize = 64;

/// `rep movsq` stores each aligned word whole, as a relaxed atomic store does, and a line at a time.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn move_string(words: &[AtomicU64], sources: &[[u8; WORD]]) {
    // SAFETY: both slices have that many words, and the stores are those that atomics allow.
    unsafe {
        std::arch::asm!(
            "rep movsq",
            inout("rdi") words.as_ptr() => _,
            inout("rsi") sources.as_ptr() => _,
            inout("rcx") words.len().min(sources.len()) => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Some bytes of one word.
struct Edge<'a> {
    word: Option<&'a AtomicU64>,
    at: usize,
    len: usize,
}

impl Edge<'_> {
    fn read(&self, into: &mut [u8]) {
        if let Some(word) = self.word.filter(|_| self.len > 0) {
            into.copy_from_slice(&word.load(Relaxed).to_ne_bytes()[self.at..][..self.len]);
        }
    }

    #[inline(always)]
    fn write(&self, bytes: &[u8]) {
        if self.len > 0
            && let Some(word) = self.word
        {
            let _ = word.fetch_update(Relaxed, Relaxed, |old| {
                let mut merged = old.to_ne_bytes();
                merged[self.at..][..self.len].copy_from_slice(bytes);
                Some(u64::from_ne_bytes(merged))
            });
        }
    }
}
