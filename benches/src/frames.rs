//! Numbered UDP frames.

use std::net::Ipv4Addr;
use std::ops::Range;

use anyhow::{Result, ensure};
use enara_model::Model;
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};

use crate::case::{IMIX, MIX};

/// The bytes that a sender writes. The last four are the frame's number.
pub const HEAD: usize = 64;
pub const NUMBER: usize = HEAD - size_of::<u32>();

pub const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
pub const LOCAL: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const LOCAL_PORT: u16 = 9;
pub const HEADERS: usize = 42;

const IPV4_CHECKSUM: Range<usize> = 24..26;
const UDP_CHECKSUM: Range<usize> = HEADERS - 2..HEADERS;

/// The start of a frame, and its whole length. It is `struct template` in the DPDK harness.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Template {
    pub head: [u8; HEAD],
    pub len: u16,
}

/// The frames of one flow. They take their lengths in turn, and otherwise differ only in their number.
#[derive(Clone)]
pub struct Frames(Vec<Vec<u8>>);

impl Frames {
    /// `len` may be [`IMIX`].
    pub fn new(len: u16, peer_port: u16) -> Result<Self> {
        ensure!(len == IMIX || usize::from(len) >= HEAD, "the frame is too short to be numbered");
        let build = |&len: &u16| {
            let payload: Vec<u8> = (HEADERS..len.into()).map(|at| at as u8).collect();
            let mut frame = Vec::new();
            PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 1])
                .ipv4(PEER.octets(), LOCAL.octets(), 64)
                .udp(peer_port, LOCAL_PORT)
                .write(&mut frame, &payload)?;
            frame[UDP_CHECKSUM].fill(0); // A bare sender fills in no UDP checksum.
            Ok(frame)
        };
        let lens = if len == IMIX { &MIX[..] } else { &[len] };
        Ok(Self(lens.iter().map(build).collect::<Result<_>>()?))
    }

    /// What a sender writes for the frame with this number, apart from the number.
    pub fn template(&self, number: u32) -> Template {
        let frame = &self.0[self.index(number)];
        Template { head: std::array::from_fn(|at| frame[at]), len: frame.len() as u16 }
    }

    /// The frame with this number and a valid UDP checksum, as it arrives from the wire.
    pub fn numbered(&mut self, number: u32) -> &[u8] {
        let index = self.index(number);
        let frame = &mut self.0[index];
        frame[NUMBER..HEAD].copy_from_slice(&number.to_ne_bytes());
        enara::checksum::fill(frame);
        frame
    }

    pub fn with_macs_swapped(mut self) -> Self {
        self.0.iter_mut().for_each(|frame| frame[..12].rotate_left(6));
        self
    }

    /// For a sender that leaves the IPv4 header's checksum to its driver.
    pub fn without_checksums(mut self) -> Self {
        self.0.iter_mut().for_each(|frame| frame[IPV4_CHECKSUM].fill(0));
        self
    }

    fn index(&self, number: u32) -> usize {
        number as usize % self.0.len()
    }
}

/// The payload of a frame that has valid checksums, according to etherparse.
pub fn valid_payload(frame: &[u8]) -> Option<&[u8]> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let (NetSlice::Ipv4(ip), TransportSlice::Udp(udp)) = (packet.net?, packet.transport?) else {
        return None;
    };
    let header = ip.header().to_header();
    let is_valid = header.header_checksum == header.calc_header_checksum()
        && udp.to_header().calc_checksum_ipv4(&header, udp.payload()) == Ok(udp.checksum());
    is_valid.then(|| udp.payload())
}

/// Returns whether a frame is the expected one for a number.
pub type FrameCheck = fn(&[u8], u32) -> bool;
type BoxedFrameCheck = Box<dyn FnMut(&[u8], u32) -> bool>;

/// A sequence of frames that must arrive intact, once each and in order.
pub struct Expected {
    frame_check: BoxedFrameCheck,
    numbers: Range<u32>,
    wrong: usize,
}

impl Expected {
    pub fn new(frame_check: impl FnMut(&[u8], u32) -> bool + 'static, numbers: Range<u32>) -> Self {
        Self { frame_check: Box::new(frame_check), numbers, wrong: 0 }
    }

    pub fn nothing() -> Self {
        Self::new(|_, _| false, 0..0)
    }

    pub fn whole(mut frames: Frames, numbers: Range<u32>) -> Self {
        Self::new(move |frame, number| frame == frames.numbered(number), numbers)
    }

    /// For a sender that writes only the first [`HEAD`] bytes, and may ask for `checksums`.
    pub fn head_of(frames: Frames, checksums: bool, numbers: Range<u32>) -> Self {
        let frame_check = move |frame: &[u8], number: u32| {
            let Template { mut head, len } = frames.template(number);
            if frame.len() != usize::from(len) || (checksums && valid_payload(frame).is_none()) {
                return false;
            }
            head[NUMBER..].copy_from_slice(&number.to_ne_bytes());
            if checksums {
                head[IPV4_CHECKSUM].copy_from_slice(&frame[IPV4_CHECKSUM]);
                head[UDP_CHECKSUM].copy_from_slice(&frame[UDP_CHECKSUM]);
            }
            frame.starts_with(&head)
        };
        Self::new(frame_check, numbers)
    }

    /// Returns whether the frame is the next one.
    pub fn check(&mut self, frame: &[u8]) -> bool {
        let right = self.numbers.next().is_some_and(|number| (self.frame_check)(frame, number));
        self.wrong += usize::from(!right);
        right
    }

    /// Checks that the model has sent exactly these frames.
    pub fn sent_by(mut self, model: &Model) -> Result<()> {
        model.drain_sent(|frame| _ = self.check(frame));
        self.finish()
    }

    pub fn finish(self) -> Result<()> {
        let (wrong, missing) = (self.wrong, self.numbers.len());
        ensure!(wrong + missing == 0, "{wrong} frames were wrong and {missing} missing");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(numbers: &[u32], damage: impl Fn(&mut Vec<u8>)) -> bool {
        let mut frames = Frames::new(100, 1).unwrap();
        let mut expected = Expected::whole(frames.clone(), 0..2);
        for &number in numbers {
            let mut frame = frames.numbered(number).to_vec();
            damage(&mut frame);
            expected.check(&frame);
        }
        expected.finish().is_ok()
    }

    #[test]
    fn lost_repeated_reordered_and_damaged_frames_are_noticed() {
        assert!(accepts(&[0, 1], |_| ()));
        for numbers in [&[0][..], &[0, 1, 1], &[1, 0]] {
            assert!(!accepts(numbers, |_| ()));
        }
        assert!(!accepts(&[0, 1], |frame| frame[99] ^= 1));
        assert!(!accepts(&[0, 1], |frame| frame.truncate(99)));
    }

    #[test]
    fn a_checksum_that_was_asked_for_and_not_filled_in_is_noticed() {
        let frames = Frames::new(IMIX, 1).unwrap().without_checksums();
        let good = frames.clone().numbered(1).to_vec();
        for (blank, right) in [(0..0, true), (IPV4_CHECKSUM, false), (UDP_CHECKSUM, false)] {
            let mut frame = good.clone();
            frame[blank].fill(0);
            assert_eq!(Expected::head_of(frames.clone(), true, 1..2).check(&frame), right);
        }
    }
}
