//! A function on uio_pci_generic. Its BARs and configuration space come from sysfs.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use enara_base::SharedMemory;

use super::error::{Fault, Step};
use super::sysfs::{map_bar, open_read_write};
use crate::pci::Function;

/// An open function.
pub struct Device {
    function: Function,
    /// When this closes, however the program ends, the kernel turns bus mastering off.
    _node: File,
    /// After the node, so that the next program's bus mastering is not turned off.
    _lock: File,
    /// An attribute that cannot be read once the function has left this driver.
    witness: File,
    removed: AtomicBool,
}

impl Device {
    pub fn open(function: &Function) -> Result<Self, Fault> {
        let lock = File::open(function.uio_lock_file()).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => Fault::NotPrivileged,
            _ => Fault::Step("open its registers in sysfs", error),
        })?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Fault::InUse,
            TryLockError::Error(error) => Fault::Step("lock it", error),
        })?;
        let folder = fs::read_dir(function.attribute("uio"))
            .and_then(|mut entries| entries.next().ok_or(ErrorKind::NotFound)?)
            .step("find its UIO device")?;
        let node = Path::new("/dev").join(folder.file_name());
        Ok(Self {
            function: function.clone(),
            _node: open_read_write(&node).step("open its UIO device in /dev")?,
            _lock: lock,
            witness: File::open(folder.path().join("name")).step("watch for its removal")?,
            removed: AtomicBool::new(false),
        })
    }

    /// Maps a BAR uncached.
    pub fn map_bar(&self, index: u32) -> Result<SharedMemory, Fault> {
        map_bar(&self.function, index, &self.function.bar_file(index)).map_err(|error| match error
            .kind()
        {
            ErrorKind::PermissionDenied => Fault::LockedDown,
            _ => Fault::Step("map a BAR", error),
        })
    }

    /// A file, and the offset in it at which configuration space starts.
    pub fn config_space(&self) -> io::Result<(File, u64)> {
        Ok((open_read_write(&self.function.attribute("config"))?, 0))
    }

    /// Asks the kernel whether it has taken the function back. Unlike VFIO, UIO gives no notice.
    pub fn check_removal(&self) -> bool {
        let error = self.witness.read_at(&mut [0], 0).err();
        if error.and_then(|error| error.raw_os_error()) == Some(libc::ENODEV) {
            self.removed.store(true, Relaxed);
        }
        self.is_removed()
    }

    /// What [`Device::check_removal`] last found.
    pub fn is_removed(&self) -> bool {
        self.removed.load(Relaxed)
    }
}
