//! 802.1Q tags, which `enara::net::Host` leaves to the program.

use enara::Packet;
use enara_base::frame::vlan_allowance;
use enara_generator::VLAN_TAG;

use crate::pcap::frame::MACS;

pub const TAG_LEN: usize = 4;
/// The bits of a tag that are not its priority.
pub const ID: u16 = 0xfff;

/// The priority and VLAN id of a tagged frame.
#[inline]
pub fn tag_of(frame: &[u8]) -> Option<u16> {
    let tag = frame.get(MACS + 2..).filter(|_| vlan_allowance(frame) > 0)?;
    Some(u16::from_be_bytes(*tag.first_chunk()?))
}

/// Returns whether there was room.
pub fn push(packet: &mut Packet, tag: u16) -> bool {
    if packet.len() < MACS || packet.prepend(TAG_LEN).is_err() {
        return false;
    }
    packet.copy_within(TAG_LEN..TAG_LEN + MACS, 0);
    packet[MACS..MACS + TAG_LEN].copy_from_slice([VLAN_TAG, tag.to_be_bytes()].as_flattened());
    true
}

/// Shows `answer` the frame without its tag. If that makes it a reply, the reply gets the tag.
#[inline]
pub fn answer(packet: &mut Packet, answer: impl FnOnce(&mut Packet) -> bool) -> bool {
    let tag = tag_of(packet);
    if tag.is_some() {
        packet.copy_within(..MACS, TAG_LEN);
        packet.trim_front(TAG_LEN);
    }
    answer(packet) && tag.is_none_or(|tag| push(packet, tag))
}
