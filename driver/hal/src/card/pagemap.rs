//! Physical addresses of hugepages, for a device with no IOMMU in front of it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use enara_base::HUGE_PAGE;

use super::error::{Fault, Step};

const PRESENT: u64 = 1 << 63;
const FRAME_NUMBER: u64 = (1 << 55) - 1;

/// The kernel judges privilege when the file is opened, so a program may drop its rights after.
pub struct Pagemap {
    file: File,
    small_page: usize,
}

impl Pagemap {
    pub fn open() -> Result<Self, Fault> {
        let file = File::open("/proc/self/pagemap").step("open /proc/self/pagemap")?;
        Ok(Self { file, small_page: rustix::param::page_size() })
    }

    /// Translates the hugepage at `start`, having checked that all of it is in one piece.
    pub fn translate(&self, start: usize) -> Result<u64, Fault> {
        let mut entries = vec![0; HUGE_PAGE / self.small_page * 8];
        let offset = (start / self.small_page * 8) as u64;
        self.file.read_exact_at(&mut entries, offset).step("read /proc/self/pagemap")?;
        let entries = entries.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry));
        Ok(first_frame(entries)? * self.small_page as u64)
    }
}

fn first_frame(entries: impl Iterator<Item = u64>) -> Result<u64, Fault> {
    let mut frames = entries.map(|entry| (entry & PRESENT != 0).then_some(entry & FRAME_NUMBER));
    match frames.next().flatten() {
        Some(0) => Err(Fault::NotPrivileged),
        Some(first) if frames.zip(first + 1..).all(|(frame, due)| frame == Some(due)) => Ok(first),
        _ => Err(Fault::NotHugePages),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_present_adjacent_frames_are_translated() {
        let present = |frames: [u64; 3]| first_frame(frames.map(|n| n | PRESENT).into_iter());
        assert!(matches!(present([512, 513, 514]), Ok(512)));
        assert!(matches!(present([512, 513, 900]), Err(Fault::NotHugePages)));
        assert!(matches!(present([0, 0, 0]), Err(Fault::NotPrivileged)));
        assert!(matches!(first_frame([512, 513].into_iter()), Err(Fault::NotHugePages)));
    }
}
