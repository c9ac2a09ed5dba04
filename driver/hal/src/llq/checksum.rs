//! The checksum fields of TCP or UDP over plain IPv4, filled in on the way into an entry.
//!
//! As Linux does for an ENA, software computes the IPv4 header's checksum, and seeds the TCP or UDP
//! field with the pseudo-header's sum for the device to finish.

use enara_base::Protocol;
use enara_base::frame::{ETHERNET_HEADER, Transport, checksum};

use super::size::{BLOCK, SHORT_FRAME};

/// The EtherType and first byte of IPv4 with no VLAN tag and no options.
pub const PLAIN_IPV4: [u8; 3] = [0x08, 0x00, 0x45];
/// The length of such an IPv4 header.
pub const IPV4_HEADER: usize = 20;

// Offsets in the frame.
const ETHER_TYPE: usize = 12;
const TOTAL_LENGTH: usize = 16;
const FRAGMENT: usize = 20;
const PROTOCOL: usize = 23;
const HEADER_CHECKSUM: usize = 24;
const SOURCE: usize = 26;
const IPV4_END: usize = ETHERNET_HEADER + IPV4_HEADER;

const DONT_FRAGMENT: u8 = 0x40;

/// The header fields that a Tx descriptor repeats. Consecutive packets nearly always share them, so
/// a loop finds the class once and only compares after that.
#[derive(Clone, Copy, Debug)]
pub struct Ipv4Class {
    /// TCP or UDP.
    pub protocol: Protocol,
    /// The packet's DF flag.
    pub dont_fragment: bool,
    /// The shortest frame that holds the transport header.
    pub min_len: u16,
    /// The offset of the TCP or UDP checksum in the frame.
    field: usize,
    #[cfg(target_arch = "x86_64")]
    pub(super) vectors: x86::Vectors,
}

static CLASSES: [[Ipv4Class; 2]; 2] = [
    [Ipv4Class::new(Protocol::Udp, false), Ipv4Class::new(Protocol::Udp, true)],
    [Ipv4Class::new(Protocol::Tcp, false), Ipv4Class::new(Protocol::Tcp, true)],
];

impl Ipv4Class {
    const fn new(protocol: Protocol, dont_fragment: bool) -> Self {
        let field = IPV4_END + Transport::checksum_offset(protocol);
        Self {
            protocol,
            dont_fragment,
            min_len: IPV4_END as u16 + if matches!(protocol, Protocol::Tcp) { 20 } else { 8 },
            field,
            #[cfg(target_arch = "x86_64")]
            vectors: x86::Vectors::new(Transport::number(protocol), dont_fragment, field),
        }
    }

    /// The only class that `frame` can be of. Seeding its checksums finds out whether it is.
    #[inline(always)]
    pub fn candidate(frame: &[u8]) -> Option<&'static Self> {
        let start = frame.first_chunk::<IPV4_END>()?;
        let is_tcp = start[PROTOCOL] == Transport::number(Protocol::Tcp);
        Some(&CLASSES[usize::from(is_tcp)][usize::from(start[FRAGMENT] & DONT_FRAGMENT != 0)])
    }

    /// Fills in both fields of a frame of `len` bytes, if it is of this class and has no padding.
    #[inline(always)]
    pub(super) fn seed(&self, start: &mut [u8; SHORT_FRAME], len: usize) -> Option<()> {
        let number = Transport::number(self.protocol);
        let is_member = start[ETHER_TYPE..][..3] == PLAIN_IPV4
            && start[FRAGMENT..][..2] == [DONT_FRAGMENT * u8::from(self.dont_fragment), 0]
            && start[PROTOCOL] == number;
        if !is_member || !is_unpadded(start, len) {
            return None;
        }
        let addresses = checksum::sum(&start[SOURCE..IPV4_END]);
        let rest = (len - IPV4_END + usize::from(number)) as u64;
        let header =
            !checksum::fold(addresses + checksum::sum(&start[ETHERNET_HEADER..HEADER_CHECKSUM]));
        let seed = checksum::fold(addresses + (rest << 8));
        start[HEADER_CHECKSUM..][..2].copy_from_slice(&header.to_le_bytes());
        // The mask shows the compiler that the field is inside.
        start[BLOCK + (self.field & (BLOCK - 2))..][..2].copy_from_slice(&seed.to_le_bytes());
        Some(())
    }
}

/// What a device does with padding is not published.
#[inline(always)]
fn is_unpadded(start: &[u8; SHORT_FRAME], len: usize) -> bool {
    let total = u16::from_ne_bytes([start[TOTAL_LENGTH], start[TOTAL_LENGTH + 1]]);
    total == (len.wrapping_sub(ETHERNET_HEADER) as u16).to_be()
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use zerocopy::transmute;

    use super::*;

    /// The vector that is checked and summed starts here, so that it ends with the IPv4 header.
    const START: usize = IPV4_END - BLOCK;

    /// The index in that vector of the 16-bit word at `offset` in the frame.
    const fn word(offset: usize) -> usize {
        (offset - START) / 2
    }

    /// `vpmaddwd` takes signed words. Flipping the top bit subtracts this from an unsigned one.
    const BIAS: u16 = 0x8000;

    /// The bits that a class fixes.
    const FIXED: [u16; 16] = {
        let mut words = [0; 16];
        words[word(ETHER_TYPE)] = 0xffff;
        words[word(ETHERNET_HEADER)] = 0x00ff;
        words[word(FRAGMENT)] = 0xffff;
        words[word(PROTOCOL)] = 0xff00;
        words
    };

    /// A 1 for each word that the header's checksum covers.
    const IN_HEADER: [u16; 16] = [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1];
    /// The same for the pseudo-header: the total length and the addresses.
    const IN_PSEUDO_HEADER: [u16; 16] = [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 1, 1];

    /// A class's constants.
    #[derive(Clone, Copy, Debug)]
    pub struct Vectors {
        /// XORed into a member's words, this clears the fixed bits and biases the others.
        expected: __m256i,
        /// What that took from each of the two sums.
        corrections: __m256i,
        /// Selects all but the checksum field of each of the frame's first two blocks.
        kept: [__m256i; 2],
    }

    impl Vectors {
        pub(super) const fn new(number: u8, dont_fragment: bool, field: usize) -> Self {
            let mut expected = [BIAS; 16];
            expected[word(ETHER_TYPE)] = u16::from_le_bytes([PLAIN_IPV4[0], PLAIN_IPV4[1]]);
            expected[word(ETHERNET_HEADER)] |= PLAIN_IPV4[2] as u16;
            expected[word(FRAGMENT)] = if dont_fragment { DONT_FRAGMENT as u16 } else { 0 };
            expected[word(PROTOCOL)] = (number as u16) << 8;
            // The pseudo-header has the protocol, and the total length less the header's.
            let mut pseudo = ((number as u32) << 8) + 0xffff - ((IPV4_HEADER as u32) << 8);
            let (mut header, mut at) = (0, 0);
            while at < expected.len() {
                header += (IN_HEADER[at] * expected[at]) as u32;
                pseudo += (IN_PSEUDO_HEADER[at] * expected[at]) as u32;
                at += 1;
            }
            let mut kept = [u16::MAX; 32];
            kept[HEADER_CHECKSUM / 2] = 0;
            kept[field / 2] = 0;
            Self {
                expected: transmute!(expected),
                corrections: transmute!([[header, header, pseudo, pseudo]; 2]),
                kept: transmute!(kept),
            }
        }

        /// As [`Ipv4Class::seed`], but it returns the first two blocks and leaves the frame alone.
        /// Loading them after two narrow stores would stall.
        ///
        /// # Safety
        /// The CPU has AVX2. The attribute that would say so does not allow forced inlining.
        #[inline(always)]
        #[expect(unsafe_op_in_unsafe_fn, reason = "each call needs only AVX2")]
        pub unsafe fn seeded(&self, start: &[u8; SHORT_FRAME], len: usize) -> Option<[__m256i; 2]> {
            let block = |at: usize| -> Option<__m256i> {
                Some(transmute!(*start.get(at..)?.first_chunk::<BLOCK>()?))
            };
            let words = _mm256_xor_si256(block(START)?, self.expected);
            if _mm256_testz_si256(words, transmute!(FIXED)) == 0 || !is_unpadded(start, len) {
                return None;
            }
            // Reduce to the header's sum in two 32-bit elements of each lane, and the pseudo-header's in two.
            let sums = _mm256_hadd_epi32(
                _mm256_madd_epi16(words, transmute!(IN_HEADER)),
                _mm256_madd_epi16(words, transmute!(IN_PSEUDO_HEADER)),
            );
            let sums = _mm256_add_epi32(sums, _mm256_permute2x128_si256::<1>(sums, sums));
            let sums = _mm256_add_epi32(sums, _mm256_shuffle_epi32::<0b10_11_00_01>(sums));
            let sums = _mm256_add_epi32(sums, self.corrections);
            // The shift rotates the first of each pair. As in `checksum::fold`, its high word is then
            // the 16-bit sum.
            let sums = _mm256_add_epi32(sums, _mm256_srli_epi64::<16>(sums));
            let fields = _mm256_shuffle_epi8(sums, transmute!(PLACE));
            let inverted = _mm256_xor_si256(fields, _mm256_set1_epi8(-1));
            Some([
                _mm256_blendv_epi8(inverted, block(0)?, self.kept[0]),
                _mm256_blendv_epi8(fields, block(BLOCK)?, self.kept[1]),
            ])
        }
    }

    /// Moves the header's sum to its field in the first block, and the pseudo-header's to both TCP's
    /// and UDP's in the second.
    const PLACE: [[u8; 2]; 16] = {
        let mut words = [[10, 11]; 16];
        words[HEADER_CHECKSUM / 2] = [2, 3];
        words
    };
}
