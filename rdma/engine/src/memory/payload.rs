//! The memory of one request: none, one piece, or a list.

use std::ops::{Deref, Range};

use super::{Buffer, Frozen, Loan, Piece, Span, Window, external};
use crate::Failure;

/// The memory of a request. Make one with `into()` from `()`, a [`Buffer`], a [`Frozen`], a
/// [`Loan`], or a `Vec` of up to 32 of one kind, whose bytes are taken end to end.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Payload {
    /// No bytes.
    #[default]
    None,
    /// One buffer.
    Buffer(Buffer),
    /// Several buffers.
    Buffers(Vec<Buffer>),
    /// One share.
    Frozen(Frozen),
    /// Several shares.
    FrozenList(Vec<Frozen>),
    /// One range of external memory.
    Loan(Loan),
    /// Several ranges.
    Loans(Vec<Loan>),
}

/// Memory that a receive or read may fill. Make one with `into()` from `()`, a [`Buffer`], a
/// [`Loan`] or a `Vec` of either.
#[derive(Debug)]
#[doc(alias = "RecvBuf")]
pub struct Sink(pub(crate) Payload);

impl Payload {
    const MAX_PIECES: usize = 32;

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::Buffer(buffer) => buffer.len(),
            Self::Frozen(frozen) => frozen.len(),
            Self::Buffers(buffers) => total(buffers),
            Self::FrozenList(shares) => total(shares),
            Self::Loan(_) | Self::Loans(_) => external::total(self.loans()),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The buffer, if it is a single one.
    pub fn into_buffer(self) -> Option<Buffer> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }

    /// The length, unless there are too many pieces.
    #[inline(always)]
    pub(crate) fn checked_len(&self) -> Option<usize> {
        match self {
            Self::Buffers(buffers) if buffers.len() > Self::MAX_PIECES => None,
            Self::FrozenList(shares) if shares.len() > Self::MAX_PIECES => None,
            Self::Loans(loans) if loans.len() > Self::MAX_PIECES => None,
            _ => Some(self.len()),
        }
    }

    /// The bytes of `range`, if they are all in one piece that is registered.
    #[inline(always)]
    pub(crate) fn span(&self, range: Range<usize>) -> Option<Span<'_>> {
        match self {
            Self::Buffer(buffer) => buffer.span().get(range),
            Self::Frozen(frozen) => frozen.span().get(range),
            _ => self.span_in_list(range),
        }
    }

    #[inline(never)]
    fn span_in_list(&self, range: Range<usize>) -> Option<Span<'_>> {
        if let loans @ [_, ..] = self.loans() {
            return external::bytes(loans, range).map(|bytes| Span { bytes, slab: None });
        }
        let mut start = range.start;
        let piece = self
            .spans()
            .find(|span| start.checked_sub(span.bytes.len()).map(|rest| start = rest).is_none())?;
        piece.get(start..start + range.len())
    }

    /// Copies out the bytes from `offset` on.
    pub(crate) fn gather(&self, mut offset: usize, mut into: &mut [u8]) {
        if let loans @ [_, ..] = self.loans() {
            return external::gather(loans, offset, into);
        }
        for Span { bytes, .. } in self.spans() {
            let from = bytes.get(offset..).unwrap_or_default();
            let (part, rest) = into.split_at_mut(from.len().min(into.len()));
            part.copy_from_slice(&from[..part.len()]);
            offset = offset.saturating_sub(bytes.len());
            into = rest;
        }
    }

    /// Copies in from `offset` on, as far as there are buffers.
    #[inline]
    pub(crate) fn scatter(&mut self, mut offset: usize, mut bytes: &[u8]) {
        let buffers = match self {
            Self::Buffer(buffer) => std::slice::from_mut(buffer),
            Self::Buffers(buffers) => buffers,
            _ => return external::scatter(self.loans(), offset, bytes),
        };
        for buffer in buffers {
            let len = buffer.len();
            let into = buffer.get_mut(offset..).unwrap_or_default();
            let (part, rest) = bytes.split_at(into.len().min(bytes.len()));
            into[..part.len()].copy_from_slice(part);
            offset = offset.saturating_sub(len);
            bytes = rest;
        }
    }

    /// Up to `len` bytes from `offset` on, as far as they are in one piece that may be filled.
    pub(crate) fn window(&mut self, mut offset: usize, len: usize) -> Option<Window<'_>> {
        let buffers = match self {
            Self::Buffer(buffer) => std::slice::from_mut(buffer),
            Self::Buffers(buffers) => buffers,
            _ => return external::window(self.loans(), offset, len),
        };
        let buffer = buffers
            .iter_mut()
            .find(|it| offset.checked_sub(it.len()).map(|rest| offset = rest).is_none())?;
        Some(buffer[offset..].chunks_mut(len).next()?.into())
    }

    /// Those that have any bytes.
    #[inline]
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let (buffers, shares) = self.lists();
        let all = buffers.iter().map(Buffer::piece).chain(shares.iter().map(Frozen::piece));
        all.filter(|piece| piece.len > 0)
    }

    /// Whether any of it is a loan of memory that has been withdrawn.
    #[inline]
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.loans().iter().any(Loan::is_withdrawn)
    }

    /// What its WQE fails with, if it stands for memory that never was registered.
    #[cold]
    pub(crate) fn void_failure(&self) -> Option<Failure> {
        self.loans().first()?.void_failure()
    }

    #[inline]
    pub(super) fn loans(&self) -> &[Loan] {
        match self {
            Self::Loan(loan) => std::slice::from_ref(loan),
            Self::Loans(loans) => loans,
            _ => &[],
        }
    }

    #[inline]
    fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        let (buffers, shares) = self.lists();
        buffers.iter().map(Buffer::span).chain(shares.iter().map(Frozen::span))
    }

    #[inline]
    fn lists(&self) -> (&[Buffer], &[Frozen]) {
        match self {
            Self::None | Self::Loan(_) | Self::Loans(_) => (&[], &[]),
            Self::Buffer(buffer) => (std::slice::from_ref(buffer), &[]),
            Self::Buffers(buffers) => (buffers, &[]),
            Self::Frozen(frozen) => (&[], std::slice::from_ref(frozen)),
            Self::FrozenList(shares) => (&[], shares),
        }
    }
}

fn total(pieces: &[impl Deref<Target = [u8]>]) -> usize {
    pieces.iter().fold(0, |len, piece| len.saturating_add(piece.len()))
}

/// For posting again the memory that a receive or read gave back. What is frozen is refused.
impl TryFrom<Payload> for Sink {
    type Error = Payload;

    #[inline]
    fn try_from(payload: Payload) -> Result<Self, Payload> {
        match payload {
            Payload::Frozen(_) | Payload::FrozenList(_) => Err(payload),
            _ => Ok(Self(payload)),
        }
    }
}

macro_rules! conversions {
    ($($from:ty => $to:ty: $convert:expr;)+) => {$(
        impl From<$from> for $to {
            #[inline]
            fn from(value: $from) -> Self {
                $convert(value)
            }
        }
    )+};
}

conversions! {
    () => Payload: |()| Payload::None;
    Buffer => Payload: Payload::Buffer;
    Vec<Buffer> => Payload: Payload::Buffers;
    Frozen => Payload: Payload::Frozen;
    Vec<Frozen> => Payload: Payload::FrozenList;
    Loan => Payload: Payload::Loan;
    Vec<Loan> => Payload: Payload::Loans;
    Loan => Sink: |loan| Sink(Payload::Loan(loan));
    Vec<Loan> => Sink: |loans| Sink(Payload::Loans(loans));
    () => Sink: |()| Sink(Payload::None);
    Buffer => Sink: |buffer| Sink(Payload::Buffer(buffer));
    Vec<Buffer> => Sink: |buffers| Sink(Payload::Buffers(buffers));
}
