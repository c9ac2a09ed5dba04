//! The report header, with cumulative ACKs, timestamps and credits, and the SACK bitmaps.

use super::{MAX_SPAN, Nanos};
use crate::wire::{Header, Kind, OpcodeSet, Psn};

const ECHOING: u8 = 0x80;
const URGENT: u8 = 0x40;
const MARKED: u8 = 0x20;
const POLL_GAP: u8 = 0x1f;

/// The bits of a timestamp that name its packet's path. The others are the time in nanoseconds.
pub(super) const TAG: u32 = 0x3f;

/// The most bytes in one SACK bitmap.
pub(super) const MAX_MAP: usize = MAX_SPAN / 8;

/// The 16 bytes in front of the payload of a [reporting](OpcodeSet::MultipathReport) packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The timestamp and path tag of this packet.
    pub stamp: u32,
    /// The latest timestamp received, plus the time since its arrival. Each is echoed once.
    pub echo: Option<u32>,
    /// The echoed packet waited under 2 to this power of nanoseconds for a poll.
    pub poll_gap: u8,
    /// Whether the sender's window or credit needs an ACK at once.
    pub urgent: bool,
    /// Whether a packet has arrived with an ECN mark since the last report.
    pub marked: bool,
    /// The cumulative ACKs: the next request to execute, and the next response to arrive.
    pub expected: [Psn; 2],
    /// The receives posted for requests from that PSN on.
    pub credit: u8,
}

impl Report {
    /// The length on the wire.
    pub const SIZE: usize = 16;
    /// The credit that sets no limit.
    pub const PLENTY: u8 = u8::MAX;

    /// Splits what follows a packet's headers into its report, if it has one, and the rest.
    #[inline(always)]
    pub fn split<'a>(header: &Header, bytes: &'a [u8]) -> Option<(Option<Self>, &'a [u8])> {
        if header.opcode.set != OpcodeSet::MultipathReport {
            return Some((None, bytes));
        }
        let (report, rest) = bytes.split_first_chunk::<{ Self::SIZE }>()?;
        let word = |index: usize| u32::from_be_bytes(report.as_chunks().0[index]);
        let (flags, credit) = (report[8], report[12]);
        let report = Self {
            stamp: word(0),
            echo: (flags & ECHOING != 0).then(|| word(1)),
            poll_gap: flags & POLL_GAP,
            urgent: flags & URGENT != 0,
            marked: flags & MARKED != 0,
            expected: [Psn::new(word(2).into()), Psn::new(word(3).into())],
            credit,
        };
        let may_have_more = !matches!(
            header.opcode.kind,
            Kind::ReadRequest | Kind::CompareSwap | Kind::FetchAdd | Kind::AtomicAck
        );
        (may_have_more || rest.is_empty()).then_some((Some(report), rest))
    }

    /// The bytes on the wire.
    #[inline]
    pub fn emit(&self) -> [u8; Self::SIZE] {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let flags = flag(self.echo.is_some(), ECHOING)
            | flag(self.urgent, URGENT)
            | flag(self.marked, MARKED)
            | self.poll_gap & POLL_GAP;
        let words = [
            self.stamp,
            self.echo.unwrap_or(0),
            u32::from(flags) << 24 | self.expected[0].get(),
            u32::from(self.credit) << 24 | self.expected[1].get(),
        ];
        zerocopy::transmute!(words.map(u32::to_be_bytes))
    }

    /// The value of [`Report::poll_gap`] for a wait of at most `time`.
    #[inline]
    pub(super) fn encode_poll_gap(time: Nanos) -> u8 {
        (Nanos::BITS - time.leading_zeros()).min(POLL_GAP.into()) as u8
    }
}

/// The packets that have arrived, from the cumulative ACK on. The lowest bit is first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SackBitmap<'a>(&'a [u8]);

impl<'a> SackBitmap<'a> {
    /// Parses the bitmaps of both sequence spaces from an ACK's payload. Each follows its length.
    pub fn parse_both(bytes: &'a [u8]) -> Option<[Self; 2]> {
        let parse = |bytes: &'a [u8]| {
            let (&len, rest) =
                bytes.split_first().filter(|(len, _)| usize::from(**len) <= MAX_MAP)?;
            rest.split_at_checked(len.into())
        };
        if bytes.is_empty() {
            return Some(Default::default());
        }
        let (requests, rest) = parse(bytes)?;
        let (responses, rest) = parse(rest)?;
        rest.is_empty().then_some([Self(requests), Self(responses)])
    }

    /// Writes a bitmap and its length over zeros, and returns how many bytes that took.
    pub fn emit(arrived: impl ExactSizeIterator<Item = bool>, into: &mut [u8]) -> usize {
        let len = arrived.len().div_ceil(8);
        into[0] = len as u8;
        for (index, arrived) in arrived.enumerate() {
            into[1 + index / 8] |= u8::from(arrived) << (index % 8);
        }
        1 + len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The offsets of the packets that have arrived.
    #[inline]
    pub fn arrived(self) -> impl Iterator<Item = usize> {
        (0..8 * self.0.len()).filter(move |index| self.0[index / 8] >> (index % 8) & 1 != 0)
    }
}
