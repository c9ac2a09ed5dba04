//! Chooses the addresses that a device behind an IOMMU sees.

use std::ops::Range;

use enara_base::HUGE_PAGE;

const PAGE: u64 = HUGE_PAGE as u64;
/// Descriptors hold 48 address bits.
const END: u64 = 1 << 48;

/// Hands out the lowest range that fits, which suits even a device with 32 address bits.
pub struct Space {
    /// In order of their starts. The platform's ranges may overlap each other.
    taken: Vec<Range<u64>>,
}

impl Space {
    pub fn avoiding(mut reserved: Vec<Range<u64>>) -> Self {
        reserved.sort_by_key(|range| range.start);
        Self { taken: reserved }
    }

    pub fn take(&mut self, len: u64) -> Option<Range<u64>> {
        // Address 0 stays unmapped, so that a descriptor that was never filled in faults.
        let mut start = PAGE;
        for range in &self.taken {
            if start.checked_add(len)? <= range.start {
                break;
            }
            start = start.max(range.end.checked_next_multiple_of(PAGE)?);
        }
        let range = start..start.checked_add(len).filter(|&end| end <= END)?;
        self.taken.insert(self.taken.partition_point(|other| other.start < start), range.clone());
        Some(range)
    }

    pub fn give_back(&mut self, range: &Range<u64>) {
        self.taken.retain(|taken| taken != range);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_low_and_reused() {
        let mut space = Space::avoiding(Vec::new());
        let first = space.take(2 * PAGE).unwrap();
        assert_eq!((first.start, space.take(PAGE).unwrap().start), (PAGE, 3 * PAGE));
        space.give_back(&first);
        assert_eq!(space.take(3 * PAGE).unwrap().start, 4 * PAGE);
        assert_eq!(space.take(2 * PAGE), Some(first));
    }

    #[test]
    fn the_platforms_ranges_are_stepped_over() {
        let mut space = Space::avoiding(vec![0xfee0_0000..0xfef0_0000, 0..0x100_0000, 64..128]);
        assert_eq!(space.take(PAGE).unwrap().start, 0x100_0000);
        assert_eq!(space.take(4 << 30).unwrap().start, 0xff00_0000);
        assert_eq!(space.take(END), None);
    }
}
