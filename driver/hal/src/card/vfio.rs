//! A function on vfio-pci. The way from a group's node to its device is the same with and without
//! an IOMMU.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use enara_base::SharedMemory;
use enara_base::wake::EventFd;
use vfio_bindings::bindings::vfio::{
    VFIO_NOIOMMU_IOMMU, VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX,
    VFIO_PCI_REQ_IRQ_INDEX, VFIO_TYPE1v2_IOMMU,
};

use super::error::{Fault, Step};
use super::ioctl;
use super::sysfs::open_read_write;
use crate::pci::{Address, Group};

/// A group that is ours alone: the kernel lets one program open it at a time.
pub struct OpenGroup {
    file: File,
    pub has_iommu: bool,
}

impl OpenGroup {
    pub fn open(group: Group) -> Result<Self, Fault> {
        let node = group.node(Path::new("/dev"));
        let file = open_read_write(&node).map_err(|error| match error.kind() {
            ErrorKind::ResourceBusy => Fault::InUse,
            ErrorKind::PermissionDenied if group.has_iommu => Fault::NoAccess(node),
            ErrorKind::PermissionDenied => Fault::NotPrivileged,
            _ => Fault::Step("open its group in /dev/vfio", error),
        })?;
        if !ioctl::group_is_viable(&file).step("query its IOMMU group")? {
            return Err(Fault::SharedGroup(group.id));
        }
        Ok(Self { file, has_iommu: group.has_iommu })
    }

    pub fn join(&self, container: &impl AsRawFd) -> Result<(), Fault> {
        ioctl::set_container(&self.file, container).step("put its group in a container")?;
        let kind = if self.has_iommu { VFIO_TYPE1v2_IOMMU } else { VFIO_NOIOMMU_IOMMU };
        ioctl::set_iommu(container, kind).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied if self.has_iommu => Fault::NoInterruptRemapping,
            _ => Fault::Step("set up its IOMMU", error),
        })
    }

    /// The kernel turns bus mastering off before it hands the device over.
    pub fn into_device(self, address: Address) -> Result<Device, Fault> {
        let name = CString::new(address.to_string()).map_err(io::Error::from);
        let file = name.and_then(|name| ioctl::open_device(&self.file, &name)).step("open it")?;
        let request = EventFd::new().step("make an eventfd")?;
        ioctl::set_irqs(&file, VFIO_PCI_REQ_IRQ_INDEX, &[request.as_fd()])
            .step("listen for its removal")?;
        Ok(Device { file, request, _group: self })
    }
}

/// An open function: its regions and interrupts.
pub struct Device {
    file: File,
    /// Signalled when the kernel wants the function back.
    request: EventFd,
    _group: OpenGroup,
}

impl Device {
    /// Maps a BAR, uncached on a stock kernel. Since Linux 4.16 an MSI-X table is no obstacle.
    pub fn map_bar(&self, index: u32) -> Result<SharedMemory, Fault> {
        let region = ioctl::region(&self.file, index).step("find a BAR")?;
        SharedMemory::map_file(&self.file, region.offset, region.size as usize).step("map a BAR")
    }

    /// A file, and the offset in it at which configuration space starts.
    pub fn config_space(&self) -> io::Result<(File, u64)> {
        let region = ioctl::region(&self.file, VFIO_PCI_CONFIG_REGION_INDEX)?;
        Ok((self.file.try_clone()?, region.offset))
    }

    /// Whether the kernel has asked for the function back. It waits until the device is closed.
    pub fn removal_requested(&self) -> bool {
        self.request.clear()
    }

    /// The kernel keeps its own references to `events`.
    pub fn route_msix(&self, events: &[BorrowedFd<'_>]) -> io::Result<()> {
        // The number of vectors can change only while MSI-X is off. This fails if it already is.
        let _ = ioctl::set_irqs(&self.file, VFIO_PCI_MSIX_IRQ_INDEX, &[]);
        if events.is_empty() {
            Ok(())
        } else {
            ioctl::set_irqs(&self.file, VFIO_PCI_MSIX_IRQ_INDEX, events)
        }
    }
}
