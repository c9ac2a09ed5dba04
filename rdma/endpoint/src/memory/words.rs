//! A buffer seen only as atomic words, so that a peer and the program may use it at once.
//!
//! Racing atomics of different sizes are undefined, so every access is a whole word, and ragged
//! edges are merged in by compare-and-swap. A message can be torn; nothing worse can happen.

#![expect(unsafe_code, reason = "views a buffer as atomic words")]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::Buffer;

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

    #[inline]
    pub fn len(&self) -> usize {
        self.0.raw().1
    }

    /// The word at `offset`, if that is aligned and wholly inside.
    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        self.words()
            .get(offset / WORD)
            .filter(|_| offset.is_multiple_of(WORD) && self.holds(offset, WORD))
    }

    /// Copies out, and says whether the range was inside.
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

    /// Copies in, and says whether the range was inside. A reader that sees any of it sees every
    /// earlier write.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> bool {
        let Some((head, middle, tail)) = self.cut(offset, bytes.len()) else { return false };
        let (start, rest) = bytes.split_at(head.len);
        let (whole, end) = rest.as_chunks();
        fence(Release);
        head.write(start);
        middle
            .iter()
            .zip(whole)
            .for_each(|(word, &bytes)| word.store(u64::from_ne_bytes(bytes), Relaxed));
        tail.write(end);
        true
    }

    #[inline]
    fn holds(&self, offset: usize, len: usize) -> bool {
        offset <= self.len() && len <= self.len() - offset
    }

    /// A range as the part of a word that it starts with, its whole words, and the part that it ends with.
    #[inline]
    fn cut(&self, offset: usize, len: usize) -> Option<(Edge<'_>, &[AtomicU64], Edge<'_>)> {
        let words = self.holds(offset, len).then(|| self.words())?;
        let head_len = (offset.wrapping_neg() % WORD).min(len);
        let (first, count) = (offset.div_ceil(WORD), (len - head_len) / WORD);
        let head = Edge { word: words.get(offset / WORD), at: offset % WORD, len: head_len };
        let tail = Edge { word: words.get(first + count), at: 0, len: (len - head_len) % WORD };
        Some((head, words.get(first..first + count)?, tail))
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        let (start, len) = self.0.raw();
        // SAFETY: blocks are aligned and whole words long, and this is the only view of ours.
        unsafe { std::slice::from_raw_parts(start.as_ptr().cast(), len.div_ceil(WORD)) }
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

    #[inline]
    fn write(&self, bytes: &[u8]) {
        if let Some(word) = self.word.filter(|_| self.len > 0) {
            let _ = word.fetch_update(Relaxed, Relaxed, |old| {
                let mut merged = old.to_ne_bytes();
                merged[self.at..][..self.len].copy_from_slice(bytes);
                Some(u64::from_ne_bytes(merged))
            });
        }
    }
}
