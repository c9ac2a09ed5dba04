//! Opens a function's files, and maps its BARs through sysfs.

use std::fs::File;
use std::io;
use std::path::Path;

use enara_base::SharedMemory;

use crate::pci::Function;

pub fn open_read_write(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

/// Maps all of a BAR. `file` decides the memory type.
pub fn map_bar(function: &Function, index: u32, file: &Path) -> io::Result<SharedMemory> {
    let bar = function.bar(index).ok_or(io::ErrorKind::NotFound)?;
    SharedMemory::map_file(&open_read_write(file)?, 0, (bar.end - bar.start) as usize)
}
