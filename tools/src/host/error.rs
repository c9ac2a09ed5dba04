//! Why the machine could not be inspected or changed.

use std::io;
use std::path::PathBuf;

use enara_hal::pci::Address;
use enara_xdp::guard;

/// A reason not to take an interface from the kernel.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Hazard {
    #[error("{0} carries {1}")]
    Traffic(String, guard::Hazard),
    #[error("{0} carries {1}, which unbind would not restore")]
    Stacked(String, String),
    #[error(
        "the interface is in another network namespace, where it cannot be checked or recorded"
    )]
    Hidden,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Device(io::Error),
    #[error(
        "{0:?} is neither a PCI address like 0000:00:06.0 nor a network interface; `enara \
         devices` lists this machine's ENAs"
    )]
    UnknownDevice(String),
    #[error("{0} is not an ENA's interface; `enara devices` lists this machine's ENAs")]
    NotAnEna(String),
    #[error("{0}; use another interface, or pass --force if you can do without this one")]
    Hazard(Hazard),
    #[error(
        "{0} has no IOMMU, as is usual outside metal instances; pass --no-iommu to accept that \
         nothing will confine its DMA"
    )]
    NoIommu(Address),
    #[error(
        "this kernel was built without VFIO's no-IOMMU mode, as Debian's are; add --uio to do \
         without interrupts, or boot a kernel built with CONFIG_VFIO_NOIOMMU=y"
    )]
    NoIommuModeMissing,
    #[error("{0} has an IOMMU, which uio_pci_generic cannot program; leave out --uio")]
    UioBehindIommu(Address),
    #[error("without an IOMMU only root can drive {0}; leave out --user")]
    UserNeedsIommu(Address),
    #[error(
        "{0} is in use; stop the program that has it (`sudo fuser -v /dev/vfio/* /dev/uio*` names \
         it)"
    )]
    InUse(Address),
    #[error(
        "the settings recorded for {0} have not been restored yet; run `sudo enara unbind {0}` \
         first"
    )]
    Unfinished(Address),
    #[error(
        "the kernel found only {found} of {wanted} hugepages; free some memory, or ask for fewer \
         with --hugepages"
    )]
    TooFewHugepages { found: u64, wanted: u64 },
    #[error(
        "{wanted} more hugepages would starve this machine, which can spare {spare}; ask for \
         fewer with --hugepages"
    )]
    TooManyHugepages { wanted: u64, spare: u64 },
    #[error("cannot load the module {module}: {reason}; install this kernel's extra modules")]
    Module { module: String, reason: String },
    #[error("{0} has no network interface; `sudo dmesg` may say why")]
    NoInterface(Address),
    #[error(
        "cannot restore {}; fix that and run this again, or pass --force to skip it",
        .0.join(", ")
    )]
    NotRestored(Vec<String>),
    #[error(
        "cannot read the record {}: {reason}; `sudo enara unbind --force` continues without it",
        .path.display()
    )]
    BadRecord { path: PathBuf, reason: String },
    #[error("{cause}. Undoing the partial bind failed too: {undo}")]
    NotUndone { cause: Box<Error>, undo: Box<Error> },
    #[error("cannot read the network settings: {0}")]
    Netlink(io::Error),
    #[error("cannot use {}: {error}{}", .path.display(), remedy(.error))]
    File { path: PathBuf, error: io::Error },
}

impl Error {
    /// For `map_err` on a call that used `path`.
    pub(super) fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |error| Self::File { path: path.into(), error }
    }
}

fn remedy(error: &io::Error) -> &'static str {
    if error.kind() == io::ErrorKind::PermissionDenied { "; run this as root" } else { "" }
}
