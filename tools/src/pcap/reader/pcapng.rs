//! The pcapng format.

use std::io::Read;

use super::error::ReadError;
use super::input::Input;
use super::record::{ByteOrder, Recorded, check_len};

pub const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE_DESCRIPTION: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
pub const INTERFACE_STATISTICS: u32 = 5;
pub const ENHANCED_PACKET: u32 = 6;

const END_OF_OPTIONS: usize = 0;
const EPB_FLAGS: usize = 2;
const ISB_IFDROP: usize = 5;
const IF_TSRESOL: usize = 9;
const IF_FCSLEN: usize = 13;
const IF_TSOFFSET: usize = 14;

/// A block with no body: its type, and its length twice.
const MIN_BLOCK: usize = 12;
const MAX_INTERFACES: usize = 1 << 20;

/// Splits a file into blocks.
#[derive(Default)]
pub struct Blocks {
    order: ByteOrder,
}

/// Offsets count from the start of the block.
pub struct Block<'a> {
    pub kind: u32,
    /// The whole block.
    pub bytes: &'a [u8],
    order: ByteOrder,
}

impl Blocks {
    pub fn next<'a>(
        &mut self,
        input: &'a mut Input<impl Read>,
    ) -> Result<Option<Block<'a>>, ReadError> {
        if input.peek(1)?.is_empty() {
            return Ok(None);
        }
        let start = input.peek_exact(MIN_BLOCK)?;
        let kind = self.order.get::<4>(start, 0).unwrap_or(0) as u32;
        if kind == SECTION_HEADER {
            self.order = match start[8..] {
                [0x4d, 0x3c, 0x2b, 0x1a] => ByteOrder::Little,
                [0x1a, 0x2b, 0x3c, 0x4d] => ByteOrder::Big,
                _ => return Err(damaged("a section has no byte-order magic")),
            };
        }
        // Some writers leave the padding out of the length.
        let length = |bytes, at| self.order.get::<4>(bytes, at).unwrap_or(0).next_multiple_of(4);
        let len = check_len(self.order.get::<4>(start, 4).unwrap_or(0).next_multiple_of(4))?;
        if len < MIN_BLOCK {
            return Err(damaged("a block is shorter than its header"));
        }
        let bytes = input.next_bytes(len)?;
        if length(bytes, len - 4) != len {
            return Err(damaged("a block's two lengths differ"));
        }
        Ok(Some(Block { kind, bytes, order: self.order }))
    }
}

impl Block<'_> {
    /// The drop count in an interface statistics block.
    pub fn dropped(&self) -> Option<u64> {
        self.order.get::<8>(self.option(20, ISB_IFDROP)?, 0).map(|count| count as u64)
    }

    fn without_trailer(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - 4]
    }

    fn field<const N: usize>(&self, at: usize) -> Result<usize, ReadError> {
        let field = self.order.get::<N>(self.without_trailer(), at);
        field.ok_or_else(|| damaged("a block is too short for its type"))
    }

    fn data(&self, at: usize, len: usize) -> Result<&[u8], ReadError> {
        let data = self.without_trailer().get(at..at + len);
        data.ok_or_else(|| damaged("a frame is longer than its block"))
    }

    /// The value of option `wanted` in the list that starts at `at`. A malformed list ends early.
    fn option(&self, mut at: usize, wanted: usize) -> Option<&[u8]> {
        let bytes = self.without_trailer();
        loop {
            let code = self.order.get::<2>(bytes, at).filter(|&code| code != END_OF_OPTIONS)?;
            let len = self.order.get::<2>(bytes, at + 2)?;
            if code == wanted {
                return bytes.get(at + 4..at + 4 + len);
            }
            at += 4 + len.next_multiple_of(4);
        }
    }
}

pub struct PcapNg {
    blocks: Blocks,
    /// The interfaces of the current section.
    interfaces: Vec<Interface>,
}

#[derive(Clone, Copy)]
struct Interface {
    link: u16,
    fcs: u8,
    /// 0 for no limit.
    snap_len: u32,
    /// A negative power of ten, or of two if the top bit is set.
    resolution: u8,
    /// Seconds to add to each time.
    offset: i64,
}

impl Interface {
    fn nanoseconds(&self, ticks: u64) -> i128 {
        let base: i128 = if self.resolution & 0x80 == 0 { 10 } else { 2 };
        let per_second = base.saturating_pow((self.resolution & 0x7f).into());
        i128::from(ticks) * 1_000_000_000 / per_second + i128::from(self.offset) * 1_000_000_000
    }
}

impl PcapNg {
    /// Reads the first section's header.
    pub fn new(input: &mut Input<impl Read>) -> Result<Self, ReadError> {
        let mut blocks = Blocks::default();
        check_version(&blocks.next(input)?.ok_or(ReadError::Empty)?)?;
        Ok(Self { blocks, interfaces: Vec::new() })
    }

    pub fn read(
        &mut self,
        input: &mut Input<impl Read>,
        frame: &mut Recorded,
    ) -> Result<bool, ReadError> {
        while let Some(block) = self.blocks.next(input)? {
            match block.kind {
                SECTION_HEADER => {
                    check_version(&block)?;
                    self.interfaces.clear();
                }
                INTERFACE_DESCRIPTION => self.add_interface(&block)?,
                SIMPLE_PACKET => return self.simple_packet(&block, frame).map(|()| true),
                ENHANCED_PACKET | OBSOLETE_PACKET => {
                    return self.packet(&block, frame).map(|()| true);
                }
                _ => {}
            }
        }
        Ok(false)
    }

    fn add_interface(&mut self, block: &Block<'_>) -> Result<(), ReadError> {
        if self.interfaces.len() == MAX_INTERFACES {
            return Err(ReadError::TooManyInterfaces(MAX_INTERFACES));
        }
        let fcs = match block.option(16, IF_FCSLEN) {
            // The standard says bits, and its own example gives bytes.
            Some(&[bytes @ 0..8]) => bytes,
            Some(&[bits]) => bits / 8,
            _ => 0,
        };
        let link = block.field::<2>(8)? as u16;
        let resolution = match block.option(16, IF_TSRESOL) {
            Some(&[resolution]) => resolution,
            _ => 6,
        };
        let offset = block.option(16, IF_TSOFFSET).and_then(|it| block.order.get::<8>(it, 0));
        let (snap_len, offset) = (block.field::<4>(12)? as u32, offset.unwrap_or(0) as i64);
        self.interfaces.push(Interface { link, fcs, snap_len, resolution, offset });
        Ok(())
    }

    fn interface(&self, id: usize) -> Result<Interface, ReadError> {
        self.interfaces.get(id).copied().ok_or_else(|| damaged("no such interface"))
    }

    /// A simple packet block has no captured length, so only the snap length separates data from
    /// padding.
    fn simple_packet(&self, block: &Block<'_>, frame: &mut Recorded) -> Result<(), ReadError> {
        let Interface { link, fcs, snap_len, .. } = self.interface(0)?;
        frame.time = None;
        let original = block.field::<4>(8)?;
        let captured = if snap_len == 0 { original } else { original.min(snap_len as usize) };
        frame.set(link, fcs.into(), block.data(12, captured)?, original);
        Ok(())
    }

    fn packet(&self, block: &Block<'_>, frame: &mut Recorded) -> Result<(), ReadError> {
        let id = match block.kind {
            OBSOLETE_PACKET => block.field::<2>(8)?,
            _ => block.field::<4>(8)?,
        };
        let interface = self.interface(id)?;
        let data = block.data(28, block.field::<4>(20)?)?;
        let flags = block.option(28 + data.len().next_multiple_of(4), EPB_FLAGS);
        // Bits 5 to 8 of the flags override the interface's FCS length.
        let fcs = match flags.and_then(|it| block.order.get::<4>(it, 0)).unwrap_or(0) >> 5 & 0xf {
            0 => interface.fcs.into(),
            bytes => bytes,
        };
        let ticks = block.field::<4>(12)? << 32 | block.field::<4>(16)?;
        frame.time = Some(interface.nanoseconds(ticks as u64));
        frame.set(interface.link, fcs, data, block.field::<4>(24)?);
        Ok(())
    }
}

fn check_version(section: &Block<'_>) -> Result<(), ReadError> {
    match section.field::<2>(12)? {
        1 => Ok(()),
        major => Err(ReadError::Damaged(format!("a section has version {major}"))),
    }
}

fn damaged(how: &str) -> ReadError {
    ReadError::Damaged(how.into())
}
