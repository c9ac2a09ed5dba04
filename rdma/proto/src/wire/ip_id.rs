//! Checks the ICRC of a frame whose IPv4 id was not seen, as on a UDP socket.
//!
//! Our endpoints send ids below 64, which leaves 26 bits of checking. Linux and cards use any id,
//! which leaves 16.

use std::net::Ipv4Addr;

use super::icrc::Rewinder;

/// The most datagrams that one GSO call makes. Linux numbers their IPv4 ids from 0.
pub const MAX_SEGMENTS: usize = 64;

/// From the IPv4 id to the BTH.
const FROM_ID: usize = 16 + 8;

/// The size of the direct-mapped table of senders.
const SENDERS: usize = 4096;

/// A sender of low ids is taken to have changed after this many rising ids in a row. Corruption that
/// looks like that is rarer than one that passes a whole CRC.
const RUN_OF_IDS: u8 = 3;

/// The most by which a counter's id can be ahead of the last that we saw.
const MAX_STEP: u16 = 1 << 13;

#[derive(Clone, Copy, Debug)]
enum IdPolicy {
    /// It sends low ids. The latest `run` frames have instead suggested rising ones, up to `last`.
    Low { run: u8, last: u16 },
    /// It varies the id, which was 0 in its latest `zeros` frames.
    Varies { zeros: u8 },
}

/// What each sender does with the id. A sender's first frame decides, and later ones can correct that.
#[derive(Clone, Debug)]
pub(super) struct IpIds {
    senders: Box<[Option<(Ipv4Addr, IdPolicy)>]>,
    rewinder: Rewinder,
}

impl IpIds {
    pub fn new() -> Self {
        Self { senders: vec![None; SENDERS].into(), rewinder: Rewinder::new() }
    }

    /// Whether a frame is good, if its ICRC is off by `difference` for id 0. `len` runs from the BTH
    /// to the ICRC.
    #[inline(never)]
    pub fn accepts(&mut self, from: Ipv4Addr, difference: u32, len: usize) -> bool {
        const LOW: IdPolicy = IdPolicy::Low { run: 0, last: 0 };
        const VARIES: IdPolicy = IdPolicy::Varies { zeros: 0 };
        let change =
            if difference == 0 { [0; 4] } else { self.rewinder.explain(difference, FROM_ID + len) };
        let [high, low, 0, 0] = change else { return false };
        let id = u16::from_be_bytes([high, low]);
        let slot = &mut self.senders[from.to_bits() as usize % SENDERS];
        let known = slot.filter(|(sender, _)| *sender == from).map(|(_, policy)| policy);
        let is_low = usize::from(id) < MAX_SEGMENTS;
        let policy = match (known, id) {
            (Some(IdPolicy::Varies { zeros: 0 }), 0) => IdPolicy::Varies { zeros: 1 },
            (_, 0) => LOW,
            (None | Some(IdPolicy::Low { .. }), _) if is_low => LOW,
            (None | Some(IdPolicy::Varies { .. }), _) => VARIES,
            (Some(IdPolicy::Low { run, last }), _) => {
                let rises = (1..=MAX_STEP).contains(&id.wrapping_sub(last));
                let run = if rises { run + 1 } else { 1 };
                if run == RUN_OF_IDS { VARIES } else { IdPolicy::Low { run, last: id } }
            }
        };
        *slot = Some((from, policy));
        is_low || matches!(policy, IdPolicy::Varies { .. })
    }
}
