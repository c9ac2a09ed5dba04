//! MPA's FPDUs (RFC 5044 section 4): frames DDP segments, and finds them in a TCP stream.

use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};

use super::header::{CONTROL, LENGTH, TAGGED_SIZE, UNTAGGED_SIZE};
use super::{Cause, Header, Message};

/// The CRC's field, which is there even when CRCs are off.
const CRC: usize = 4;

/// A Terminate's M and D bits, and its R bit.
const QUOTES_DDP: u16 = 0xc000;
const QUOTES_RDMAP: u16 = 0x2000;

/// The most payload that we put in a segment: whole cache lines, within MPA's 16-bit length.
pub const MAX_PAYLOAD: usize = (1 << 16) - 64;

/// The most payload that keeps an FPDU within a TCP segment of `mss` bytes.
pub fn payload_within(mss: usize) -> usize {
    (mss.saturating_sub(UNTAGGED_SIZE + CRC) & !3).clamp(128, MAX_PAYLOAD)
}

/// An FPDU that is being appended to a vector.
#[must_use]
pub struct Fpdu {
    start: usize,
    padding: usize,
}

impl Fpdu {
    /// Appends the headers for a payload of `len` bytes, at most [`MAX_PAYLOAD`].
    #[inline]
    pub fn begin(out: &mut Vec<u8>, header: &Header, len: usize) -> Self {
        let start = out.len();
        header.emit(len, out);
        Self { start, padding: len.wrapping_neg() % 4 }
    }

    /// Appends the padding and the CRC. The payload has been appended, or else is `apart` and will
    /// be sent from there.
    #[inline]
    pub fn end(self, out: &mut Vec<u8>, apart: &[u8], crc: bool) {
        let padding = &[0; 3][..self.padding];
        let sum = if crc { checksum([&out[self.start..], apart, padding]) } else { 0 };
        out.extend_from_slice(padding);
        out.extend(sum.to_le_bytes());
    }
}

/// Appends a Terminate that quotes the headers of the offending segment, if there is one.
pub fn emit_terminate(
    cause: Cause,
    offender: Option<(Header, usize)>,
    crc: bool,
    out: &mut Vec<u8>,
) {
    let (mut quoted, mut quotes) = (Vec::new(), 0);
    if let Some((header, len)) = offender {
        header.emit(len, &mut quoted);
        let (size, bits) = match header.message {
            Message::ReadRequest { .. } => (quoted.len(), QUOTES_DDP | QUOTES_RDMAP),
            Message::Write { .. } | Message::ReadResponse { .. } => (TAGGED_SIZE, QUOTES_DDP),
            _ => (UNTAGGED_SIZE, QUOTES_DDP),
        };
        quoted.truncate(size);
        quotes = bits;
    }
    let header = Header { message: Message::Terminate { cause, quotes }, last: true };
    let frame = Fpdu::begin(out, &header, quoted.len());
    out.append(&mut quoted);
    frame.end(out, &[], crc);
}

fn checksum(parts: [&[u8]; 3]) -> u32 {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize() as u32
}

/// A segment, or as much of one as has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    /// The headers, with the offset or address of this part.
    pub header: Header,
    /// This part of its payload.
    pub payload: &'a [u8],
    /// The bytes of payload before this part.
    pub before: usize,
    /// The bytes of payload still to come.
    pub more: usize,
}

impl Segment<'_> {
    /// The payload from here to the end of the segment. Checks use this length, so that their
    /// result does not depend on where TCP cut the stream.
    #[inline]
    pub(super) fn extent(&self) -> usize {
        self.payload.len() + self.more
    }

    /// The headers that the whole segment came with, and the length of its payload.
    #[inline]
    pub(super) fn whole(&self) -> (Header, usize) {
        let mut header = self.header;
        header.message.advance(self.before.wrapping_neg());
        (header, self.before + self.extent())
    }

    /// Whether the message ends here.
    #[inline]
    pub(super) fn is_end(&self) -> bool {
        self.header.last && self.more == 0
    }
}

/// Finds the segments in a stream.
///
/// With CRCs, nothing of an FPDU is passed on until all of it has been checked. Without, a payload
/// is passed on as it comes, so that only a header is ever copied.
pub struct Deframer {
    crc: bool,
    /// The start of an FPDU, while too little has arrived to parse it.
    partial: Vec<u8>,
    /// The segment whose payload is coming, and how much of that has come and is left.
    open: Option<(Header, usize, usize)>,
    /// The bytes of padding and CRC to pass over after that.
    trailer: usize,
}

impl Deframer {
    /// For a stream that is at the start of an FPDU.
    pub fn new(crc: bool) -> Self {
        Self { crc, partial: Vec::new(), open: None, trailer: 0 }
    }

    /// Whether the stream stands in the middle of an FPDU.
    pub fn is_mid_fpdu(&self) -> bool {
        self.trailer > 0 || !self.partial.is_empty()
    }

    /// The headers of the segment whose payload has begun to come, and how much of it is left.
    #[inline]
    pub(super) fn rest(&self) -> Option<(Header, usize)> {
        self.open.filter(|&(_, before, _)| before > 0).map(|(header, _, left)| (header, left))
    }

    /// Passes over `len` bytes of that payload, which are not its last.
    pub(super) fn skip(&mut self, len: usize) {
        if let Some((header, before, left)) = &mut self.open {
            header.message.advance(len);
            *before += len;
            *left -= len;
        }
    }

    /// Takes the next bytes of the stream. After an error the stream has no meaning.
    #[inline]
    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        mut each: impl FnMut(Segment<'_>),
    ) -> Result<(), Cause> {
        while !bytes.is_empty() {
            let taken = if let Some((header, before, left)) = &mut self.open {
                let payload = &bytes[..bytes.len().min(*left)];
                *left -= payload.len();
                each(Segment { header: *header, payload, before: *before, more: *left });
                *before += payload.len();
                header.message.advance(payload.len());
                self.open.take_if(|(.., left)| *left == 0);
                payload.len()
            } else if self.trailer > 0 {
                let taken = bytes.len().min(self.trailer);
                self.trailer -= taken;
                taken
            } else if self.partial.is_empty()
                && let Some(start) = bytes.get(..self.needed(bytes))
            {
                self.begin(start, &mut each)?;
                start.len()
            } else {
                self.top_up(bytes, &mut each)?
            };
            bytes = &bytes[taken..];
        }
        Ok(())
    }

    /// The bytes of the FPDU at `start` that must be contiguous, as far as is known yet.
    #[inline]
    fn needed(&self, start: &[u8]) -> usize {
        let Some(&control) = start.first_chunk() else { return CONTROL };
        let len = LENGTH + usize::from(u16::from_be_bytes([control[0], control[1]]));
        let whole = len.next_multiple_of(4) + CRC;
        if self.crc { whole } else { whole.min(Header::size(control)) }
    }

    fn top_up(&mut self, bytes: &[u8], each: &mut impl FnMut(Segment<'_>)) -> Result<usize, Cause> {
        let mut partial = std::mem::take(&mut self.partial);
        let taken = bytes.len().min(self.needed(&partial) - partial.len());
        partial.extend_from_slice(&bytes[..taken]);
        if partial.len() == self.needed(&partial) {
            self.begin(&partial, each)?;
            partial.clear();
        }
        self.partial = partial;
        Ok(taken)
    }

    /// `start` is as much as is [needed](Self::needed).
    #[inline]
    fn begin(&mut self, start: &[u8], each: &mut impl FnMut(Segment<'_>)) -> Result<(), Cause> {
        if self.crc {
            let (covered, sum) = start.split_last_chunk().ok_or(Cause::BAD_CRC)?;
            if crc32_iscsi(covered) != u32::from_le_bytes(*sum) {
                return Err(Cause::BAD_CRC);
            }
        }
        let (header, size, len) = Header::parse(start)?;
        if !self.crc {
            self.trailer = len.wrapping_neg() % 4 + CRC;
        }
        match start.get(size..size + len) {
            Some(payload) => each(Segment { header, payload, before: 0, more: 0 }),
            None => self.open = Some((header, 0, len)),
        }
        Ok(())
    }
}
