//! The pcap format, with the variants that Wireshark reads.

use std::io::Read;

use super::error::ReadError;
use super::input::Input;
use super::record::{ByteOrder, Recorded, check_len};

const FILE_HEADER: usize = 24;
const RECORD_HEADER: usize = 16;
/// The bytes and records examined to guess the length of a record header.
const LOOK_AHEAD: usize = 1 << 20;
const RECORDS_SCORED: usize = 16;
/// Wireshark's limit for Ethernet.
const MAX_FRAME: usize = 1 << 18;

pub struct Pcap {
    order: ByteOrder,
    record_header: usize,
    /// Before version 2.4 the two lengths could be in either order.
    lengths_may_be_swapped: bool,
    link: u16,
    fcs: usize,
    /// The nanoseconds in one unit of a timestamp's fraction.
    tick: usize,
    is_live: bool,
}

/// The file variant that a magic number identifies.
struct Variant {
    order: ByteOrder,
    file_header: usize,
    /// The lengths that a record's header may have, the usual one first.
    record_headers: &'static [usize],
}

impl Variant {
    fn of(header: &[u8]) -> Option<Self> {
        [ByteOrder::Little, ByteOrder::Big].into_iter().find_map(|order| {
            let (file_header, record_headers): (_, &[_]) = match order.get::<4>(header, 0)? {
                // Microseconds. Red Hat 6.1 and Nokia kept the number and changed the records.
                0xa1b2_c3d4 => (FILE_HEADER, &[RECORD_HEADER, 24, 20]),
                // Nanoseconds.
                0xa1b2_3c4d => (FILE_HEADER, &[RECORD_HEADER]),
                // "Modified", and SuSE 6.3's form of it.
                0xa1b2_cd34 => (FILE_HEADER, &[24, 28]),
                // Ixia's, with the file's size in the header.
                0x1c00_01ab | 0x1c00_01ac => (FILE_HEADER + 4, &[RECORD_HEADER]),
                _ => return None,
            };
            Some(Self { order, file_header, record_headers })
        })
    }
}

/// Whether `bytes` start another file, as after `cat`. Read as a record, it would be an empty one.
fn is_file_header(bytes: &[u8]) -> bool {
    Variant::of(bytes).is_some_and(|it| it.order.get::<2>(bytes, 4) == Some(2))
        && bytes.get(12..16) == Some(&[0; 4])
}

impl Pcap {
    pub fn new(input: &mut Input<impl Read>, is_live: bool) -> Result<Self, ReadError> {
        let Variant { order, file_header, record_headers } =
            Variant::of(input.peek(4)?).ok_or(ReadError::NotACapture)?;
        let header = input.next_bytes(file_header)?;
        let in_nanoseconds = matches!(order.get::<4>(header, 0), Some(0xa1b2_3c4d | 0x1c00_01ac));
        let version = [4, 6].map(|at| order.get::<2>(header, at).unwrap_or(0));
        let link = order.get::<4>(header, 20).unwrap_or(0);
        let is_aix = version == [2, 2] && link == 6;
        let mut pcap = Self {
            order,
            record_header: record_headers[0],
            // DG/UX called its version 543.
            lengths_may_be_swapped: version < [2, 4] || version[0] == 543,
            // AIX wrote the ifType of Ethernet, and nanoseconds.
            link: if is_aix { 1 } else { link as u16 },
            tick: if in_nanoseconds || is_aix { 1 } else { 1000 },
            // The top four bits count the 16-bit words of FCS, if bit 26 is set.
            fcs: if link & 1 << 26 == 0 { 0 } else { (link >> 28) * 2 },
            is_live,
        };
        // A guess from what a pipe has delivered so far would depend on where it was cut.
        if is_live {
            return Ok(pcap);
        }
        input.look_ahead(LOOK_AHEAD);
        let mut best = pcap.score(input.buffered(), record_headers[0], true);
        for &len in &record_headers[1..] {
            let score = pcap.score(input.buffered(), len, false);
            if score > best {
                best = score;
                pcap.record_header = len;
            }
        }
        Ok(pcap)
    }

    pub fn read(
        &mut self,
        input: &mut Input<impl Read>,
        frame: &mut Recorded,
    ) -> Result<bool, ReadError> {
        while is_file_header(input.peek(RECORD_HEADER)?) {
            *self = Self::new(input, self.is_live)?;
        }
        if input.peek(1)?.is_empty() {
            return Ok(false);
        }
        let header = input.next_bytes(self.record_header)?;
        let (captured, original) = self.lengths(header).ok_or(ReadError::CutOff)?;
        let [seconds, fraction] = [0, 4].map(|at| self.order.get::<4>(header, at).unwrap_or(0));
        frame.time = Some((seconds * 1_000_000_000 + fraction * self.tick) as i128);
        frame.set(self.link, self.fcs, input.next_bytes(check_len(captured)?)?, original);
        Ok(true)
    }

    /// A record's captured and original lengths.
    fn lengths(&self, record: &[u8]) -> Option<(usize, usize)> {
        let first = self.order.get::<4>(record, 8)?;
        let second = self.order.get::<4>(record, 12)?;
        let swapped = self.lengths_may_be_swapped && first > second;
        Some(if swapped { (second, first) } else { (first, second) })
    }

    /// Counts the consecutive records that parse from `bytes` with `header_len`-byte headers. An
    /// unusual header must also have plausible fields, so that a damaged file is not mistaken for
    /// it.
    fn score(&self, mut bytes: &[u8], header_len: usize, is_usual: bool) -> usize {
        for count in 0..RECORDS_SCORED {
            if bytes.is_empty() || is_file_header(bytes) {
                break;
            }
            let Some((captured, original)) = self.lengths(bytes) else { return count };
            let is_sensible = (1..=original).contains(&captured)
                && original <= MAX_FRAME
                && self.order.get::<4>(bytes, 4) < Some(1_000_000);
            match bytes.get(header_len + captured..) {
                Some(rest) if is_sensible || (is_usual && captured <= MAX_FRAME) => bytes = rest,
                _ => return count,
            }
        }
        RECORDS_SCORED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipe_gives_the_same_frames_wherever_it_is_cut() {
        let words =
            |words: &[u32]| words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
        let record = [words(&[1, 2, 60, 60]), vec![7; 60]].concat();
        let file = [words(&[0xa1b2_c3d4, 0x4_0002, 0, 0, 65535, 1]), record.repeat(2)].concat();
        for cut in 0..file.len() {
            let mut input = Input::new(file[..cut].chain(&file[cut..]));
            let (mut pcap, mut frame) = (Pcap::new(&mut input, true).unwrap(), Recorded::default());
            for _ in 0..2 {
                assert!(pcap.read(&mut input, &mut frame).unwrap());
                assert_eq!(frame.bytes, [7; 60], "cut at {cut}");
            }
            assert!(!pcap.read(&mut input, &mut frame).unwrap());
        }
    }
}
