//! Maps the LLQ window write-combined, which stock vfio-pci does not offer.
//!
//! sysfs does, and on x86-64 the first mapping of a range decides the memory type of all later
//! ones. So a sysfs mapping is staked before the device is opened, and held until the real one
//! exists. Up to at least Linux 6.12 the real one comes from sysfs too, and BAR2 must then never
//! be touched through VFIO, which would revoke it. Later kernels refuse sysfs once the device is
//! open, but on x86-64 VFIO's own mapping inherits the type. Elsewhere it is uncached.

use std::ops::Range;
use std::{fs, io};

use enara_base::{LlqMapping, SharedMemory};
use enara_defs::pci::LLQ_BAR;

use super::error::Fault;
use super::handle::Handle;
use super::sysfs::map_bar;
use crate::pci::{Function, hex};

/// Where x86-64 kernels list the memory type of every mapped device range.
pub const PAT_LIST: &str = "/sys/kernel/debug/x86/pat_memtype_list";

/// The first mapping of the window, which is never accessed.
pub struct Claim<'a> {
    function: &'a Function,
    stake: Option<SharedMemory>,
}

impl<'a> Claim<'a> {
    pub fn stake(function: &'a Function) -> Self {
        Self { function, stake: map_through_sysfs(function).ok() }
    }

    pub fn map(self, handle: &Handle) -> Result<Option<(SharedMemory, LlqMapping)>, Fault> {
        let Some(bar) = &self.function.bar(LLQ_BAR) else { return Ok(None) };
        let from_sysfs = map_through_sysfs(self.function);
        let inherits = self.stake.is_some() && cfg!(target_arch = "x86_64");
        let presumed = presume(from_sysfs.is_ok(), inherits);
        let window = from_sysfs.or_else(|_| handle.map_bar(LLQ_BAR))?;
        let listed = fs::read_to_string(PAT_LIST).ok().and_then(|list| memory_type(&list, bar));
        Ok(Some((window, listed.unwrap_or(presumed))))
    }
}

fn map_through_sysfs(function: &Function) -> io::Result<SharedMemory> {
    map_bar(function, LLQ_BAR, &function.write_combining_file())
}

/// The mapping's type, for when the kernel does not list it.
fn presume(from_sysfs: bool, inherits_from_stake: bool) -> LlqMapping {
    if from_sysfs || inherits_from_stake { LlqMapping::Unverified } else { LlqMapping::Uncached }
}

/// What lines like `PAT: [mem 0xSTART-0xEND] write-combining` say about `bar`, if anything.
fn memory_type(list: &str, bar: &Range<u64>) -> Option<LlqMapping> {
    let combining = list.lines().filter_map(|line| {
        let (range, kind) = line.split_once("[mem ")?.1.split_once("] ")?;
        let (start, end) = range.split_once('-')?;
        (hex(start)? < bar.end && bar.start < hex(end)?).then(|| kind == "write-combining")
    });
    let all = combining.reduce(|all, this| all && this)?;
    Some(if all { LlqMapping::WriteCombined } else { LlqMapping::Uncached })
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = "PAT memtype list:
PAT: [mem 0x00000000fd000000-0x00000000fd400000] uncached-minus
PAT: [mem 0x00000000fd400000-0x00000000fd800000] write-combining
PAT: [mem 0x00000000fd800000-0x00000000fd801000] uncached-minus
";

    #[test]
    fn vfios_own_mapping_is_uncached_unless_it_inherits_a_type() {
        assert_eq!(presume(false, false), LlqMapping::Uncached);
        assert_eq!([presume(true, false), presume(false, true)], [LlqMapping::Unverified; 2]);
    }

    #[test]
    fn only_entries_that_overlap_the_window_count() {
        let read = |bar| memory_type(LIST, &bar);
        assert_eq!(read(0xfd400000..0xfd800000), Some(LlqMapping::WriteCombined));
        assert_eq!(read(0xfd000000..0xfd400000), Some(LlqMapping::Uncached));
        assert_eq!(read(0xfd400000..0xfdc00000), Some(LlqMapping::Uncached));
        assert_eq!(read(0xfe000000..0xfe400000), None);
    }
}
