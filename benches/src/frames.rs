//! Numbered UDP frames.

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;

/// The bytes that a sender writes. The last four are the frame's number.
pub const HEAD: usize = 64;
pub const NUMBER: usize = HEAD - size_of::<u32>();

pub const PEER: [u8; 4] = [192, 0, 2, 2];
pub const LOCAL: [u8; 4] = [192, 0, 2, 1];
pub const LOCAL_PORT: u16 = 9;
const HEADERS: usize = 42;

/// The frames of one flow, which differ only in their number.
#[derive(Clone)]
pub struct Frames(Vec<u8>);

impl Frames {
    pub fn new(len: usize, peer_port: u16) -> Result<Self> {
        let payload: Vec<u8> = (HEADERS..len).map(|at| at as u8).collect();
        let mut frame = Vec::new();
        PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 1])
            .ipv4(PEER, LOCAL, 64)
            .udp(peer_port, LOCAL_PORT)
            .write(&mut frame, &payload)?;
        frame[HEADERS - 2..HEADERS].fill(0); // No UDP checksum, so that the number may change.
        Ok(Self(frame))
    }

    pub fn head(&self) -> Result<[u8; HEAD]> {
        self.0.first_chunk().copied().context("the frame is too short to be numbered")
    }

    pub fn numbered(&mut self, number: u32) -> &[u8] {
        self.0[NUMBER..HEAD].copy_from_slice(&number.to_ne_bytes());
        &self.0
    }

    pub fn turned_round(mut self) -> Self {
        self.0[..12].rotate_left(6);
        self
    }
}

/// A run of frames that must turn up whole, once each and in order.
pub struct Expected {
    frames: Frames,
    /// The bytes of each that are known.
    known: usize,
    numbers: std::ops::Range<u32>,
    wrong: usize,
}

impl Expected {
    pub fn new(frames: Frames, known: usize, numbers: std::ops::Range<u32>) -> Self {
        Self { frames, known, numbers, wrong: 0 }
    }

    pub fn see(&mut self, frame: &[u8]) {
        let right = self.numbers.next().is_some_and(|number| {
            let wanted = self.frames.numbered(number);
            frame.len() == wanted.len() && frame[..self.known] == wanted[..self.known]
        });
        self.wrong += usize::from(!right);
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
        let mut expected = Expected::new(frames.clone(), 100, 0..2);
        for &number in numbers {
            let mut frame = frames.numbered(number).to_vec();
            damage(&mut frame);
            expected.see(&frame);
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
}
