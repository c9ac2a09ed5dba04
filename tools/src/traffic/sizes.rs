//! The sizes of generated frames, FCS included, as RFC 2544 counts them.

use std::fmt;

use enara_base::frame::ETHERNET_HEADER;
use enara_generator::{FCS, Stamp};

use super::vlan;
use crate::failure::Failure;
use crate::units;

const MIN_FRAME: u16 = 64;
/// Simple IMIX: seven small frames, four medium and one full-size, interleaved.
const IMIX: [u16; 12] = [64, 594, 64, 64, 594, 64, 1518, 64, 594, 64, 64, 594];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Fixed(u16),
    /// Every size from the first to the second.
    Range(u16, u16),
    Imix,
}

pub fn parse(text: &str) -> Result<Size, String> {
    if text.trim().eq_ignore_ascii_case("imix") {
        return Ok(Size::Imix);
    }
    let size = match units::range(text, units::count) {
        Ok((first, last)) if first == last => Ok(Size::Fixed(first)),
        range => range.map(|(first, last)| Size::Range(first, last)),
    };
    size.map_err(|why| format!("{why}; give bytes, a range such as 64-1518, or imix"))
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Range(first, last) => write!(f, "{first}-{last}"),
            Self::Imix => f.write_str("imix"),
        }
    }
}

/// What limits the size of a stream's frames.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    pub ipv6: bool,
    pub tagged: bool,
    pub mtu: usize,
}

impl Framing {
    /// The bytes of a frame that are not its UDP payload.
    pub fn overhead(self) -> usize {
        self.link_overhead() + if self.ipv6 { 40 } else { 20 } + 8
    }

    /// The smallest frame that holds a stamp.
    pub fn smallest(self) -> u16 {
        MIN_FRAME.max((self.overhead() + Stamp::LEN) as u16)
    }

    pub fn largest(self) -> usize {
        self.mtu + self.link_overhead()
    }

    fn link_overhead(self) -> usize {
        ETHERNET_HEADER + FCS + if self.tagged { vlan::TAG_LEN } else { 0 }
    }
}

/// The sizes to send in turn. There is at least one.
#[derive(Clone, Debug)]
pub struct Sizes(pub Vec<u16>);

impl Sizes {
    /// With no `size`, the smallest. Errors call the setting `name`.
    pub fn new(size: Option<Size>, framing: Framing, name: &str) -> Result<Self, Failure> {
        let smallest = framing.smallest();
        let sizes = match size.unwrap_or(Size::Fixed(smallest)) {
            Size::Fixed(size) | Size::Range(size, _) if size < smallest => {
                return Err(Failure::usage(format!(
                    "a frame of {size} bytes is too small for Ethernet, or for its headers and \
                     sequence number: give {name} {smallest} or more"
                )));
            }
            Size::Imix => IMIX.map(|size| size.max(smallest)).to_vec(),
            Size::Fixed(size) => vec![size],
            // From both ends in turn, which keeps the bit rate level.
            Size::Range(first, last) => (0..=last - first)
                .map(|step| if step % 2 == 0 { first + step / 2 } else { last - step / 2 })
                .collect(),
        };
        let largest = usize::from(sizes.iter().copied().fold(0, u16::max));
        if largest > framing.largest() {
            return Err(Failure::usage(format!(
                "a frame of {largest} bytes needs an MTU of {}, not {}: raise --mtu, or give \
                 {name} {} or less",
                largest - framing.link_overhead(),
                framing.mtu,
                framing.largest()
            )));
        }
        Ok(Self(sizes))
    }

    pub fn mean(&self) -> f64 {
        self.total(self.0.len() as u64) as f64 / self.0.len() as f64
    }

    /// The bytes in the first `frames` frames.
    pub fn total(&self, frames: u64) -> u64 {
        let sum = |len: u64| self.0[..len as usize].iter().copied().map(u64::from).sum::<u64>();
        let len = self.0.len() as u64;
        frames / len * sum(len) + sum(frames % len)
    }
}
