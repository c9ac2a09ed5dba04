//! The memory that the device may reach.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::{io, mem};

use enara_base::{HUGE_PAGE, PageKind, SharedMemory};
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use rustix::process::{Resource, getrlimit};
use vfio_ioctls::{VfioContainer, VfioError};

use super::error::{Fault, Step};
use super::iova::Space;
use super::pagemap::Pagemap;
use super::sysfs::open_read_write;
use super::vfio::OpenGroup;
use crate::pci::Function;

const CONTAINER: &str = "/dev/vfio/vfio";

pub struct Dma {
    addressing: Addressing,
    mapped: Vec<Mapping>,
}

enum Addressing {
    Iommu { container: VfioContainer, space: Space },
    Physical { _container: Option<File>, pagemap: Pagemap },
}

struct Mapping {
    memory: SharedMemory,
    /// Where it is behind the IOMMU, if there is one.
    iova: Option<Range<u64>>,
    /// What pins it, if there is none.
    _pin: Option<OwnedFd>,
}

impl Dma {
    pub fn attach(group: &OpenGroup, function: &Function) -> Result<Self, Fault> {
        let addressing = if group.has_iommu {
            let container = VfioContainer::new(None).map_err(os_error);
            let container = container.step("open /dev/vfio/vfio with vfio_iommu_type1")?;
            group.join(&container)?;
            Addressing::Iommu { container, space: Space::avoiding(function.reserved_ranges()) }
        } else {
            let container = open_read_write(Path::new(CONTAINER)).step("open /dev/vfio/vfio")?;
            group.join(&container)?;
            Addressing::Physical { _container: Some(container), pagemap: Pagemap::open()? }
        };
        Ok(Self { addressing, mapped: Vec::new() })
    }

    /// For UIO, which knows nothing of DMA.
    pub fn physical() -> Result<Self, Fault> {
        let addressing = Addressing::Physical { _container: None, pagemap: Pagemap::open()? };
        Ok(Self { addressing, mapped: Vec::new() })
    }

    pub fn page_kind(&self) -> PageKind {
        match self.addressing {
            Addressing::Iommu { .. } => PageKind::PreferHuge,
            Addressing::Physical { .. } => PageKind::Huge,
        }
    }

    pub fn map(&mut self, memory: &SharedMemory) -> Result<Vec<u64>, Fault> {
        let (start, len) = (memory.as_ptr().addr().get(), memory.len());
        if len == 0 || !(start | len).is_multiple_of(HUGE_PAGE) {
            return Err(Fault::NotHugePages);
        }
        // First, as pinning may itself move a page.
        let pin =
            matches!(self.addressing, Addressing::Physical { .. }).then(|| pin(memory)).flatten();
        let (pages, iova) = match &mut self.addressing {
            Addressing::Physical { pagemap, .. } => {
                let pages = (start..start + len).step_by(HUGE_PAGE);
                (pages.map(|page| pagemap.translate(page)).collect::<Result<_, _>>()?, None)
            }
            Addressing::Iommu { container, space } => {
                let iova = space.take(len as u64).ok_or(Fault::NoBusAddresses)?;
                // SAFETY: `SharedMemory` is made to be changed by a device, and `self.mapped`
                // keeps it alive until it is unmapped.
                let result =
                    unsafe { container.vfio_dma_map(iova.start, len, memory.as_ptr().as_ptr()) };
                if let Err(error) = result {
                    space.give_back(&iova);
                    return Err(self.explain(os_error(error), len));
                }
                (iova.clone().step_by(HUGE_PAGE).collect(), Some(iova))
            }
        };
        self.mapped.push(Mapping { memory: memory.clone(), iova, _pin: pin });
        Ok(pages)
    }

    /// Memory that the kernel will not unmap stays listed, and so alive.
    pub fn unmap(&mut self, memory: &SharedMemory) {
        let same = |mapping: &Mapping| mapping.memory.as_ptr() == memory.as_ptr();
        let Some(index) = self.mapped.iter().position(same) else { return };
        if let Addressing::Iommu { container, space } = &mut self.addressing
            && let Mapping { memory, iova: Some(iova), .. } = &self.mapped[index]
        {
            if container.vfio_dma_unmap(iova.start, memory.len()).is_err() {
                return;
            }
            space.give_back(iova);
        }
        self.mapped.swap_remove(index);
    }

    /// Pinned pages count as locked, and the kernel reports the limit as a lack of memory.
    fn explain(&self, error: io::Error, len: usize) -> Fault {
        let mapped: usize = self.mapped.iter().map(|mapping| mapping.memory.len()).sum();
        match getrlimit(Resource::Memlock).current {
            Some(limit) if error.kind() == io::ErrorKind::OutOfMemory => {
                Fault::LockedMemory { limit, needed: (mapped + len) as u64 }
            }
            _ => Fault::Step("map memory for DMA", error),
        }
    }
}

impl Drop for Dma {
    /// The driver leaves memory mapped only if the device never said that it had finished with it.
    fn drop(&mut self) {
        self.mapped.drain(..).for_each(mem::forget);
    }
}

/// The kernel may migrate even a locked hugepage, and the device would go on using the old one.
/// UIO and no-IOMMU VFIO pin nothing, but an AF_XDP socket that is never bound does.
fn pin(memory: &SharedMemory) -> Option<OwnedFd> {
    let registration = XdpUmemReg {
        addr: memory.as_ptr().expose_provenance().get() as u64,
        len: memory.len() as u64,
        chunk_size: 4096,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    let pinned = socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
        .and_then(|socket| sockopt::set_xdp_umem_reg(&socket, registration).map(|()| socket));
    pinned.inspect_err(|error| tracing::warn!("packet memory is locked but not pinned, which takes AF_XDP and CAP_NET_RAW: {error}")).ok()
}

fn os_error(error: VfioError) -> io::Error {
    match error {
        VfioError::OpenContainer(error) => error,
        VfioError::IommuDmaMap(errno) => errno.into(),
        other => io::Error::other(other.to_string()),
    }
}
