//! What can go wrong with a card, and what to tell the user about it.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use crate::pci::Address;

#[derive(Debug)]
pub enum Fault {
    NoGroup,
    /// Holds the driver that has the function instead.
    NotBound(Option<String>),
    NoConsent,
    UioBehindIommu,
    LockedDown,
    InUse,
    SharedGroup(u32),
    NoAccess(PathBuf),
    NotPrivileged,
    NoInterruptRemapping,
    LockedMemory {
        limit: u64,
        needed: u64,
    },
    NotHugePages,
    NoBusAddresses,
    CommandIgnored,
    NoReset,
    /// A call that has no likely cause, and what it was for.
    Step(&'static str, io::Error),
}

impl Fault {
    /// One sentence with the cause and the remedy.
    pub fn at(self, address: Address) -> io::Error {
        io::Error::new(self.kind(), self.sentence(address))
    }

    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoGroup | Self::UioBehindIommu | Self::NoInterruptRemapping => {
                ErrorKind::Unsupported
            }
            Self::NotBound(_) | Self::InUse | Self::SharedGroup(_) => ErrorKind::ResourceBusy,
            Self::NoConsent | Self::LockedDown | Self::NoAccess(_) | Self::NotPrivileged => {
                ErrorKind::PermissionDenied
            }
            Self::LockedMemory { .. } | Self::NoBusAddresses => ErrorKind::OutOfMemory,
            Self::NotHugePages => ErrorKind::InvalidInput,
            Self::CommandIgnored => ErrorKind::NotConnected,
            Self::NoReset => ErrorKind::TimedOut,
            Self::Step(_, error) => error.kind(),
        }
    }

    fn sentence(&self, address: Address) -> String {
        match self {
            Self::NoGroup => format!(
                "{address} has no IOMMU group, as is usual outside metal instances; use no-IOMMU \
                 mode with `sudo enara bind --no-iommu {address}`"
            ),
            Self::NotBound(driver) => format!(
                "{address} is bound to {}, not to vfio-pci; run `sudo enara bind {address}`",
                driver.as_deref().unwrap_or("no driver")
            ),
            Self::NoConsent => format!(
                "{address} is in no-IOMMU mode, where nothing confines its DMA; accept that with \
                 `sudo enara bind --no-iommu {address}`, or in a program with \
                 `Config::allow_no_iommu`"
            ),
            Self::UioBehindIommu => format!(
                "{address} is bound to uio_pci_generic, which cannot map memory through its IOMMU; \
                 move it to vfio-pci with `sudo enara bind {address}`"
            ),
            Self::LockedDown => format!(
                "the kernel does not let sysfs map the registers of {address}, which \
                 uio_pci_generic needs; boot without Secure Boot and without lockdown="
            ),
            Self::InUse => format!(
                "{address} is in use by another program; stop that one first (`sudo fuser -v \
                 /dev/vfio/* /dev/uio*` names it)"
            ),
            Self::SharedGroup(id) => format!(
                "{address} shares its IOMMU group with devices that the kernel still drives; bind \
                 all of /sys/kernel/iommu_groups/{id}/devices to vfio-pci"
            ),
            Self::NoAccess(node) => format!(
                "this user may not open {}; run as root, or grant access with `sudo enara bind \
                 --user $USER {address}`",
                node.display()
            ),
            Self::NotPrivileged => format!(
                "{address} is in no-IOMMU mode, which needs CAP_SYS_RAWIO and CAP_SYS_ADMIN; run \
                 as root"
            ),
            Self::NoInterruptRemapping => format!(
                "the IOMMU of {address} does not remap interrupts; turn that on, or set the \
                 parameter allow_unsafe_interrupts of vfio_iommu_type1"
            ),
            Self::LockedMemory { limit, needed } => format!(
                "the locked-memory limit of {} KiB is too low for {address}, which needs at least \
                 {} KiB; raise it with `sudo prlimit --memlock=unlimited --pid $$`",
                limit >> 10,
                needed >> 10
            ),
            Self::NotHugePages => format!(
                "the DMA memory for {address} is not whole, resident 2 MiB pages; allocate it as \
                 `Bus::page_kind` says"
            ),
            Self::NoBusAddresses => {
                format!("{address} has no bus addresses left; use fewer or smaller rings")
            }
            Self::CommandIgnored => format!(
                "{address} ignores its PCI command register; check that the interface is still \
                 attached"
            ),
            Self::NoReset => format!(
                "{address} does not confirm a reset, so it may still be running; try again, or \
                 detach the interface and attach it anew"
            ),
            Self::Step(what, error) => {
                format!("{address}: cannot {what}: {error}; `enara doctor` checks the set-up")
            }
        }
    }
}

/// Says what a failed call was for.
pub trait Step<T> {
    fn step(self, what: &'static str) -> Result<T, Fault>;
}

impl<T> Step<T> for io::Result<T> {
    fn step(self, what: &'static str) -> Result<T, Fault> {
        self.map_err(|error| Fault::Step(what, error))
    }
}
