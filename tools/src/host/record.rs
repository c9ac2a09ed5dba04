//! The record of what `bind` found and changed, which `unbind` uses to restore it.
//!
//! A reboot undoes a bind, so a record is valid only during the boot that wrote it.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use enara_hal::pci::{Address, UIO_DRIVER, VFIO_DRIVER};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::hugepages::Reservation;
use super::machine::names_in;
use super::net::Settings;
use super::{Error, Host};

const FOLDER: &str = "run/enara";
const VERSION: u32 = 1;
/// For a record with [`Record::uio`], which a release that reads only version 1 could not undo.
const UIO_VERSION: u32 = 2;
/// Room for about a million routes.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The driver that had the function.
    pub driver: Option<String>,
    pub interface: Option<Settings>,
    pub hugepages: Reservation,
    /// The user accepted that no IOMMU confines this function.
    pub no_iommu: bool,
    /// No-IOMMU mode was off until this or another bind turned it on.
    pub no_iommu_was_off: bool,
    /// The user who was given access.
    pub user: Option<u32>,
    /// The function goes to uio_pci_generic, not to vfio-pci.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub uio: bool,
}

impl Record {
    /// The driver that the function is bound to.
    pub fn new_driver(&self) -> &'static str {
        if self.uio { UIO_DRIVER } else { VFIO_DRIVER }
    }

    pub fn needs_no_iommu_mode(&self) -> bool {
        self.no_iommu && !self.uio
    }
}

#[derive(Serialize, Deserialize)]
struct Stored<R> {
    version: u32,
    boot: String,
    #[serde(flatten)]
    record: R,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Host {
    pub(super) fn record(&self, address: Address) -> Result<Option<Record>, Error> {
        let path = self.record_path(address);
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.map_err(Error::file(&path))?,
        };
        let stored = parse(&bytes).map_err(|reason| Error::BadRecord { path, reason })?;
        Ok((stored.boot == self.boot()).then_some(stored.record))
    }

    /// Every record that can be read.
    pub(super) fn records(&self) -> impl Iterator<Item = (Address, Record)> {
        names_in(&self.path(FOLDER)).into_iter().filter_map(|name| {
            let address = name.strip_suffix(".json")?.parse().ok()?;
            Some((address, self.record(address).ok()??))
        })
    }

    pub(super) fn other_records(&self, address: Address) -> Vec<Record> {
        self.records().filter(|(other, _)| *other != address).map(|(_, record)| record).collect()
    }

    pub(super) fn other_reservations(&self, address: Address) -> Vec<Reservation> {
        self.other_records(address).iter().map(|record| record.hugepages).collect()
    }

    /// The bound function whose interface was called `name`.
    pub(super) fn recorded_as(&self, name: &str) -> Option<Address> {
        let had_it = |record: &Record| record.interface.as_ref().is_some_and(|it| it.name == name);
        self.records().find(|(_, record)| had_it(record)).map(|(address, _)| address)
    }

    /// Replaces the record atomically. It is world-readable.
    pub(super) fn save(&self, address: Address, record: &Record) -> Result<(), Error> {
        let (folder, path) = (self.record_folder()?, self.record_path(address));
        let write = || {
            let version = if record.uio { UIO_VERSION } else { VERSION };
            let stored = Stored { version, boot: self.boot(), record };
            let mut file = NamedTempFile::new_in(folder)?;
            file.write_all((serde_json::to_string_pretty(&stored)? + "\n").as_bytes())?;
            file.as_file().set_permissions(Permissions::from_mode(0o644))?;
            file.persist(&path)?;
            Ok(())
        };
        write().map_err(Error::file(&path))
    }

    pub(super) fn has_record_file(&self, address: Address) -> bool {
        self.record_path(address).exists()
    }

    pub(super) fn forget(&self, address: Address) -> Result<(), Error> {
        let path = self.record_path(address);
        fs::remove_file(&path).map_err(Error::file(path))
    }

    /// Blocks other binds and unbinds until the file is dropped.
    pub fn lock(&self) -> Result<File, Error> {
        let path = self.record_folder()?.join("lock");
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        file.and_then(|file| file.lock().map(|()| file)).map_err(Error::file(path))
    }

    fn record_folder(&self) -> Result<PathBuf, Error> {
        let folder = self.path(FOLDER);
        fs::create_dir_all(&folder)
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o755)))
            .map_err(Error::file(&folder))?;
        Ok(folder)
    }

    fn record_path(&self, address: Address) -> PathBuf {
        self.path(FOLDER).join(format!("{address}.json"))
    }

    fn boot(&self) -> String {
        self.read("proc/sys/kernel/random/boot_id").unwrap_or_default()
    }
}

fn parse(bytes: &[u8]) -> Result<Stored<Record>, String> {
    match serde_json::from_slice(bytes).map_err(|error| error.to_string())? {
        Versioned { version: VERSION | UIO_VERSION } => {
            serde_json::from_slice(bytes).map_err(|error| error.to_string())
        }
        Versioned { version } => {
            Err(format!("it is of version {version}, which needs the later enara that wrote it"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fake::{FakeHost, address, settings};

    const PATH: &str = "run/enara/0000:00:06.0.json";

    fn saved() -> (FakeHost, Record) {
        let machine = FakeHost::new();
        let record = Record { interface: Some(settings()), user: Some(7), ..Record::default() };
        machine.save(address(), &record).unwrap();
        (machine, record)
    }

    #[test]
    fn a_record_comes_back_whole_and_anyone_may_read_it() {
        let (machine, record) = saved();
        assert_eq!(machine.record(address()).unwrap(), Some(record));
        assert_eq!(machine.recorded_as("eth1"), Some(address()));
        assert_eq!(fs::metadata(machine.path(PATH)).unwrap().permissions().mode() & 0o777, 0o644);
    }

    #[test]
    fn only_a_record_for_uio_has_the_second_version() {
        let (machine, record) = saved();
        for (uio, version) in [(false, 1), (true, 2)] {
            let record = Record { uio, ..record.clone() };
            machine.save(address(), &record).unwrap();
            assert!(machine.read(PATH).unwrap().contains(&format!("\"version\": {version},")));
            assert_eq!(machine.record(address()).unwrap(), Some(record));
        }
    }

    #[test]
    fn a_record_from_before_a_reboot_does_not_count() {
        let (machine, _) = saved();
        machine.put("proc/sys/kernel/random/boot_id", "another");
        assert_eq!(machine.record(address()).unwrap(), None);
    }

    #[test]
    fn a_damaged_or_newer_record_is_named() {
        let machine = FakeHost::new();
        for (text, reason) in [("{\"version\": 3}", "of version 3"), ("{\"vers", "at line")] {
            machine.put(PATH, text);
            let error = machine.record(address()).unwrap_err().to_string();
            assert!(error.contains(PATH) && error.contains(reason), "{error}");
        }
    }
}
