//! Segments that were read from the stream, and must wait their turn.

use std::collections::VecDeque;

use super::{Header, Segment};

/// The room that an empty queue keeps, in bytes.
const KEPT: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Held {
    /// Each one's headers, the length of its payload, and its [`Segment::more`].
    segments: VecDeque<(Header, usize, usize)>,
    /// Their payloads, end to end from `start` on.
    bytes: Vec<u8>,
    start: usize,
}

impl Held {
    const OVERHEAD: usize = size_of::<(Header, usize, usize)>();

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// The memory that they take.
    pub fn size(&self) -> usize {
        self.bytes.len() - self.start + self.segments.len() * Self::OVERHEAD
    }

    pub fn push(&mut self, segment: &Segment<'_>) {
        if self.start > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        self.segments.push_back((segment.header, segment.payload.len(), segment.more));
        self.bytes.extend_from_slice(segment.payload);
    }

    pub fn front(&self) -> Option<Segment<'_>> {
        let &(header, len, more) = self.segments.front()?;
        Some(Segment { header, payload: &self.bytes[self.start..][..len], more })
    }

    pub fn pop(&mut self) {
        self.start += self.segments.pop_front().map_or(0, |(_, len, _)| len);
        if self.is_empty() {
            self.start = 0;
            self.bytes.clear();
            self.bytes.shrink_to(KEPT);
            self.segments.shrink_to(KEPT / Self::OVERHEAD);
        }
    }
}
