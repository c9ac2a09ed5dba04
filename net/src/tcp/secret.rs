//! The numbers that an attacker must not be able to predict: initial sequence numbers (RFC 6528),
//! timestamp offsets (RFC 7323 section 7.1) and SYN cookies (RFC 4987 section 3.6).

use std::hash::{Hash, Hasher};

use siphasher::sip::SipHasher13;

use super::segment::{Flags, FourTuple, Offer, Segment, is_before};
use super::settings::{Micros, SECOND};

/// A cookie is good in the period that it was made in, and in the next.
pub const COOKIE_PERIOD: Micros = 64 * SECOND;
/// The segment sizes that a cookie can stand for.
const COOKIE_MSS: [u16; 8] = [216, 536, 1200, 1300, 1400, 1440, 1460, 8940];

/// The other options travel in the low bits of the timestamp, which the peer echoes.
const NO_SHIFT: u32 = 0xf;
const SACK: u32 = 0x10;
const ECN: u32 = 0x20;
const OPTION_BITS: u32 = 0x3f;

pub struct Secret(SipHasher13);

/// A SYN-ACK for which we keep no state.
pub struct Cookie {
    pub seq: u32,
    pub timestamp: u32,
}

impl Secret {
    pub fn new(key: [u64; 2]) -> Self {
        Self(SipHasher13::new_with_keys(key[0], key[1]))
    }

    /// The clock makes a connection start beyond an earlier one with the same addresses and ports.
    pub fn initial_sequence(&self, tuple: &FourTuple, now: Micros) -> u32 {
        self.hash(("sequence", tuple)).wrapping_add((now * 16) as u32)
    }

    /// It leaves out the ports, so that timestamps to one host only rise, as RFC 6191 needs.
    pub fn timestamp_offset(&self, tuple: &FourTuple) -> u32 {
        self.hash(("timestamp", tuple.local_ip, tuple.remote_ip))
    }

    /// The answer to `syn`. `timestamp` is the present one.
    pub fn cookie(&self, syn: &Segment<'_>, offer: &Offer, timestamp: u32, now: Micros) -> Cookie {
        let fits = |&mss: &u16| mss <= offer.mss.unwrap_or(COOKIE_MSS[1]);
        let mss = COOKIE_MSS.iter().rposition(fits).unwrap_or(0);
        let options = offer.window_shift.map_or(NO_SHIFT, u32::from)
            | if offer.sack { SACK } else { 0 }
            | if offer.ecn { ECN } else { 0 };
        // Later timestamps must not seem older, or the peer's PAWS would drop our segments.
        let mut marked = timestamp & !OPTION_BITS | options;
        if is_before(timestamp, marked) {
            marked = marked.wrapping_sub(OPTION_BITS + 1);
        }
        Cookie { seq: self.sign(&syn.tuple, syn.seq, mss, now / COOKIE_PERIOD), timestamp: marked }
    }

    /// What the SYN offered, if `ack` completes a handshake that a cookie began.
    pub fn check_cookie(&self, ack: &Segment<'_>, now: Micros) -> Option<Offer> {
        let (cookie, syn) = (ack.ack.wrapping_sub(1), ack.seq.wrapping_sub(1));
        let (mss, period) = (cookie as usize % COOKIE_MSS.len(), now / COOKIE_PERIOD);
        let is_signed = |period| self.sign(&ack.tuple, syn, mss, period) == cookie;
        if ack.has(Flags::SYN) || !(is_signed(period) || is_signed(period.wrapping_sub(1))) {
            return None;
        }
        let options = ack.timestamps.map_or(NO_SHIFT, |timestamps| timestamps.echo);
        Some(Offer {
            mss: Some(COOKIE_MSS[mss]),
            window_shift: (options & NO_SHIFT != NO_SHIFT).then_some((options & NO_SHIFT) as u8),
            sack: options & SACK != 0,
            ecn: options & ECN != 0,
        })
    }

    /// The index of the MSS in the low bits, and a hash of everything in the rest.
    fn sign(&self, tuple: &FourTuple, syn: u32, mss: usize, period: u64) -> u32 {
        let low_bits = COOKIE_MSS.len() as u32 - 1;
        self.hash(("cookie", tuple, syn, mss, period)) & !low_bits | mss as u32
    }

    fn hash(&self, value: impl Hash) -> u32 {
        let mut hasher = self.0;
        value.hash(&mut hasher);
        hasher.finish() as u32
    }
}
