//! Negotiates the multipath transport in the CA GUIDs of the REQ and REP.
//!
//! Other peers use a GUID only to tell adapters apart, so they ignore the offer, and the private
//! data stays the program's.

use std::net::IpAddr;

use super::overhead;
use crate::transport::MultipathTerms;

/// A locally administered prefix, which no manufacturer has.
const MAGIC: [u8; 3] = [0xee, b'n', b'a'];
const VERSION: u8 = 2;
/// A GUID that is made from a MAC address has this where we have the version.
const FROM_MAC: u8 = 0xff;
/// Payloads are whole cache lines.
const UNIT: usize = 64;

/// The most payload that fits a link with this MTU.
pub fn payload_for_link(mtu: usize, peer: IpAddr) -> usize {
    (mtu.saturating_sub(overhead(peer)) / UNIT).min(u8::MAX.into()) * UNIT
}

/// A GUID that offers the transport with up to `payload` bytes in a packet, and ends as `guid`
/// does. With 0 it only [marks](is_enara) the endpoint as ours.
pub fn offer(guid: u64, payload: usize) -> u64 {
    let ([a, b, c], [.., x, y, z]) = (MAGIC, guid.to_be_bytes());
    u64::from_be_bytes([a, b, c, VERSION, (payload / UNIT) as u8, x, y, z])
}

/// Whether a GUID is from an endpoint of this library.
#[inline]
pub fn is_enara(guid: u64) -> bool {
    let [a, b, c, version, ..] = guid.to_be_bytes();
    [a, b, c] == MAGIC && version != 0 && version != FROM_MAC
}

/// The terms, if both GUIDs offer the transport. Every version speaks the earlier ones too.
pub fn agree(ours: u64, theirs: u64) -> Option<MultipathTerms> {
    let ([_, _, _, version, units, ..], peer) = (ours.to_be_bytes(), theirs.to_be_bytes());
    let payload = u16::from(units.min(peer[4])) * UNIT as u16;
    (is_enara(ours) && is_enara(theirs) && payload > 0)
        .then_some(MultipathTerms { version: version.min(peer[3]), payload })
}
