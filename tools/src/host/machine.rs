//! Access to the kernel's files in `/sys` and `/proc`.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use enara_hal::pci::{Address, Function, UIO_DRIVER};

use super::Error;

pub const NO_IOMMU_MODE: &str = "sys/module/vfio/parameters/enable_unsafe_noiommu_mode";

/// A machine, seen through its `/sys`, `/proc`, `/dev` and `/run`.
pub struct Host {
    pub(super) root: PathBuf,
}

impl Host {
    pub fn this() -> Self {
        Self { root: "/".into() }
    }

    pub fn enas(&self) -> Vec<Function> {
        Function::all(&self.path("sys"))
    }

    pub fn ena_at(&self, address: Address) -> Result<Function, Error> {
        Function::find(&self.path("sys"), address).map_err(Error::Device)
    }

    /// The ENA with this PCI address or interface name, or whose interface had it when bound.
    pub fn ena_called(&self, name: &str) -> Result<Function, Error> {
        if let Ok(address) = name.parse() {
            return self.ena_at(address);
        }
        let name = name.trim();
        let has_it = |ena: &Function| self.interface(ena).is_some_and(|has| has == name);
        if let Some(ena) = self.enas().into_iter().find(has_it) {
            return Ok(ena);
        }
        if names_in(&self.path("sys/class/net")).iter().any(|other| other == name) {
            return Err(Error::NotAnEna(name.into()));
        }
        self.ena_at(self.recorded_as(name).ok_or_else(|| Error::UnknownDevice(name.into()))?)
    }

    /// The name of the function's network interface, if it has one in this namespace.
    pub fn interface(&self, ena: &Function) -> Option<String> {
        names_in(&ena.attribute("net")).pop()
    }

    pub(super) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// A short file's text, trimmed.
    pub(super) fn read(&self, relative: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.path(relative)).ok()?.trim().to_owned())
    }

    /// The first word after `label` in a file of labelled lines.
    pub(super) fn field(&self, file: &str, label: &str) -> Option<String> {
        let text = self.read(file)?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next().map(Into::into)
    }

    /// Writes an existing attribute in one call, as sysfs needs.
    pub(super) fn write(&self, relative: impl AsRef<Path>, value: &str) -> Result<(), Error> {
        let path = self.path(relative);
        let file = File::options().write(true).truncate(true).open(&path);
        file.and_then(|mut file| file.write_all(format!("{value}\n").as_bytes()))
            .map_err(Error::file(path))
    }

    pub(super) fn has_module(&self, module: &str) -> bool {
        self.path("sys/module").join(module.replace('-', "_")).exists()
    }

    /// Whether VFIO's no-IOMMU mode is on, or `None` if it is not loaded or has no such mode.
    pub(super) fn no_iommu_mode(&self) -> Option<bool> {
        self.read(NO_IOMMU_MODE).map(|mode| mode == "Y")
    }

    /// Whether a program has the function open. Only one can.
    pub(super) fn in_use(&self, ena: &Function) -> bool {
        if ena.driver().as_deref() == Some(UIO_DRIVER) {
            let locked = File::open(ena.uio_lock_file()).map(|file| file.try_lock());
            return matches!(locked, Ok(Err(TryLockError::WouldBlock)));
        }
        let opened = ena.group().map(|group| File::open(group.node(&self.path("dev"))));
        matches!(opened, Some(Err(error)) if error.kind() == io::ErrorKind::ResourceBusy)
    }
}

/// The sorted names in a folder. One that cannot be read has none.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use crate::host::fake::{ADDRESS, FakeHost};

    #[test]
    fn an_ena_is_found_by_address_or_interface() {
        let machine = FakeHost::new();
        for name in [ADDRESS, "00:06.0", "eth1", " eth1\n"] {
            assert_eq!(machine.ena_called(name).unwrap().address().to_string(), ADDRESS);
        }
    }

    #[test]
    fn each_wrong_name_has_its_own_sentence() {
        let machine = FakeHost::new();
        machine.put("sys/bus/pci/devices/0000:00:03.0/vendor", "0x8086");
        machine.put("sys/bus/pci/devices/0000:00:03.0/device", "0x100e");
        machine.put("sys/class/net/lo/ifindex", "1");
        assert_eq!(machine.enas().len(), 1);
        for (name, sentence) in [
            ("00:03.0", "0000:00:03.0 is not an ENA but a 8086:100e"),
            ("00:09.0", "there is no PCI device at 0000:00:09.0"),
            ("lo", "lo is not an ENA's interface"),
            ("../net/lo", "\"../net/lo\" is neither"),
        ] {
            let error = machine.ena_called(name).unwrap_err().to_string();
            assert!(error.starts_with(sentence), "{error}");
        }
    }
}
