//! PCI configuration space.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::error::{Fault, Step};
use super::handle::Handle;

const COMMAND: u8 = 0x04;
const MEMORY_DECODING: u16 = 1 << 1;
const BUS_MASTERING: u16 = 1 << 2;
const REVISION: u8 = 0x08;
const FIRST_CAPABILITY: u8 = 0x34;
const MSIX_CAPABILITY: u8 = 0x11;
/// As many as fit behind the header. A longer list is a loop.
const MAX_CAPABILITIES: usize = 48;

pub struct Config {
    file: File,
    start: u64,
}

/// The size of the MSI-X table, and the BARs and offsets of the table and its pending bits.
#[derive(Debug, Default)]
pub struct Msix {
    pub vectors: u16,
    areas: [(u32, Range<u64>); 2],
}

impl Config {
    pub fn new(handle: &Handle) -> Result<Self, Fault> {
        let (file, start) = handle.config_space().step("find its configuration space")?;
        Ok(Self { file, start })
    }

    pub fn revision(&self) -> Result<u8, Fault> {
        self.read(REVISION, 0).map(u8::from_le_bytes)
    }

    /// The CPU may reach the BARs, but the device may not reach memory.
    pub fn decode_memory_only(&self) -> Result<(), Fault> {
        self.command(MEMORY_DECODING)
    }

    pub fn start_mastering(&self) -> Result<(), Fault> {
        self.command(MEMORY_DECODING | BUS_MASTERING)
    }

    pub fn msix(&self) -> Result<Msix, Fault> {
        let [mut next] = self.read(FIRST_CAPABILITY, 0)?;
        for _ in 0..MAX_CAPABILITIES {
            let at = next & !3;
            if at == 0 {
                break;
            }
            let [id, link, control @ ..] = self.read::<4>(at, 0)?;
            if id == MSIX_CAPABILITY {
                let place = |field| self.read(at, field).map(u32::from_le_bytes);
                return Ok(Msix::new(u16::from_le_bytes(control), place(4)?, place(8)?));
            }
            next = link;
        }
        Ok(Msix::default())
    }

    fn command(&self, wanted: u16) -> Result<(), Fault> {
        const OURS: u16 = MEMORY_DECODING | BUS_MASTERING;
        let read = || self.read(COMMAND, 0).map(u16::from_le_bytes);
        let command = read()? & !OURS | wanted;
        let at = self.start + u64::from(COMMAND);
        self.file.write_all_at(&command.to_le_bytes(), at).step("write its command register")?;
        if read()? & OURS == wanted { Ok(()) } else { Err(Fault::CommandIgnored) }
    }

    fn read<const N: usize>(&self, offset: u8, field: u64) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        let at = self.start + u64::from(offset) + field;
        self.file.read_exact_at(&mut bytes, at).step("read its configuration space")?;
        Ok(bytes)
    }
}

impl Msix {
    fn new(control: u16, table: u32, pending: u32) -> Self {
        let vectors = (control & 0x7ff) + 1;
        let area = |place: u32, len: u64| {
            let offset = u64::from(place & !7);
            (place & 7, offset..offset + len)
        };
        let count = u64::from(vectors);
        Self { vectors, areas: [area(table, count * 16), area(pending, count.div_ceil(64) * 8)] }
    }

    pub fn covers(&self, bar: u32, offset: u32) -> bool {
        self.areas.iter().any(|(holder, range)| *holder == bar && range.contains(&offset.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Configuration space with a list that starts at 0x40.
    fn config(at_0x40: &[u8], at_0x50: &[u8]) -> Config {
        let file = tempfile::tempfile().unwrap();
        file.set_len(256).unwrap();
        for (bytes, offset) in [(&[0x40][..], 0x34), (at_0x40, 0x40), (at_0x50, 0x50)] {
            file.write_all_at(bytes, offset).unwrap();
        }
        Config { file, start: 0 }
    }

    #[test]
    fn a_table_in_bar0_is_not_for_doorbells() {
        let capability = [0x11, 0, 8, 0x80, 0, 0x20, 0, 0, 1, 0x30, 0, 0];
        let msix = config(&[0x10, 0x50], &capability).msix().unwrap();
        assert_eq!(msix.vectors, 9);
        assert!(msix.covers(0, 0x2000) && msix.covers(0, 0x208c) && msix.covers(1, 0x3004));
        assert!(!msix.covers(0, 0x1ffc) && !msix.covers(0, 0x2090) && !msix.covers(0, 0x3000));
    }

    #[test]
    fn a_capability_list_that_loops_ends() {
        assert_eq!(config(&[0x10, 0x50], &[0x01, 0x40]).msix().unwrap().vectors, 0);
    }
}
