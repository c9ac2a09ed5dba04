//! A real ENA, reached through the kernel's vfio-pci or uio_pci_generic driver.

mod config;
mod dma;
mod error;
mod handle;
mod ioctl;
mod iova;
mod pagemap;
mod quiesce;
mod sysfs;
mod uio;
mod vfio;
mod window;

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use enara_base::{LlqMapping, PageKind, SharedMemory, lock};
use enara_defs::pci::REGISTER_BAR;

use self::config::{Config, Msix};
use self::dma::Dma;
use self::error::{Fault, Step};
use self::handle::Handle;
use self::vfio::OpenGroup;
use self::window::Claim;
pub use self::window::PAT_LIST;
use crate::pci::{Address, Function, Group, UIO_DRIVER, VFIO_DRIVER};
use crate::{Bus, Doorbell, Identity, Register};

/// Takes over the ENA at `address`, which must be bound to one of those drivers, and leaves it idle.
///
/// Where the machine has no IOMMU, nothing keeps the device from the rest of its memory. That mode
/// is refused unless `allow_no_iommu` is set.
pub fn open(address: Address, allow_no_iommu: bool) -> io::Result<Arc<dyn Bus>> {
    let function = Function::find(Path::new("/sys"), address)?;
    match Card::open(&function, allow_no_iommu) {
        Ok(bus) => Ok(Arc::new(bus)),
        Err(fault) => Err(fault.at(address)),
    }
}

struct Card {
    address: Address,
    identity: Identity,
    registers: SharedMemory,
    msix: Msix,
    llq: Option<(SharedMemory, LlqMapping)>,
    config: Config,
    handle: Handle,
    dma: Mutex<Dma>,
    opened: Instant,
}

impl Card {
    fn open(function: &Function, allow_no_iommu: bool) -> Result<Self, Fault> {
        let address = function.address();
        let (dma, claim, handle) =
            match usable_driver(function.driver(), function.group(), allow_no_iommu)? {
                Driver::Vfio(group) => {
                    let group = OpenGroup::open(group)?;
                    let (dma, claim) = (Dma::attach(&group, function)?, Claim::stake(function));
                    (dma, claim, Handle::Vfio(group.into_device(address)?))
                }
                Driver::Uio => {
                    let device = uio::Device::open(function)?;
                    (Dma::physical()?, Claim::stake(function), Handle::Uio(device))
                }
            };

        let config = Config::new(&handle)?;
        config.decode_memory_only()?;
        let registers = handle.map_bar(REGISTER_BAR)?;
        quiesce::stop_leftovers(&config, &registers)?;
        let llq = claim.map(&handle)?;

        let msix = config.msix()?;
        let identity = Identity {
            name: address.to_string(),
            function: address.routing_id(),
            revision: config.revision()?,
            numa_node: function.numa_node(),
            vectors: handle.with_msix().map_or(0, |_| msix.vectors),
        };
        config.start_mastering()?;
        let (dma, opened) = (Mutex::new(dma), Instant::now());
        Ok(Self { address, identity, registers, msix, llq, config, handle, dma, opened })
    }

    /// Doorbell offsets come from the device, and the MSI-X table is the kernel's to write.
    fn register(&self, offset: u32) -> Option<Register> {
        let is_ours = !self.handle.is_lost() && !self.msix.covers(REGISTER_BAR, offset);
        Register::new(&self.registers, offset).filter(|_| is_ours)
    }
}

enum Driver {
    Vfio(Group),
    Uio,
}

fn usable_driver(
    driver: Option<String>,
    group: Option<Group>,
    allow_no_iommu: bool,
) -> Result<Driver, Fault> {
    let has_iommu = group.is_some_and(|group| group.has_iommu);
    let usable = match (driver.as_deref(), group) {
        (Some(UIO_DRIVER), _) if has_iommu => return Err(Fault::UioBehindIommu),
        (Some(UIO_DRIVER), _) => Driver::Uio,
        (_, None) => return Err(Fault::NoGroup),
        (Some(VFIO_DRIVER), Some(group)) => Driver::Vfio(group),
        _ => return Err(Fault::NotBound(driver)),
    };
    if has_iommu || allow_no_iommu { Ok(usable) } else { Err(Fault::NoConsent) }
}

// SAFETY: only the device accesses what is mapped, and this crate's axiom covers it.
unsafe impl Bus for Card {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn read_register(&self, offset: u32) -> u32 {
        self.register(offset).map_or(u32::MAX, |register| register.read())
    }

    fn write_register(&self, offset: u32, value: u32) {
        if let Some(register) = self.register(offset) {
            register.write(value);
        }
    }

    fn doorbell(&self, offset: u32) -> Option<Doorbell> {
        self.register(offset).map(Doorbell::Mapped)
    }

    fn llq_window(&self) -> Option<(SharedMemory, LlqMapping)> {
        self.llq.clone()
    }

    fn page_kind(&self) -> PageKind {
        lock(&self.dma).page_kind()
    }

    fn map_dma(&self, memory: &SharedMemory) -> io::Result<Vec<u64>> {
        lock(&self.dma).map(memory).map_err(|fault| fault.at(self.address))
    }

    fn unmap_dma(&self, memory: &SharedMemory) {
        lock(&self.dma).unmap(memory);
    }

    fn route_interrupts(&self, events: &[BorrowedFd<'_>]) -> io::Result<()> {
        let device = self.handle.with_msix().ok_or(io::ErrorKind::Unsupported.into());
        let routed = device.and_then(|device| device.route_msix(events));
        routed.step("route its MSI-X interrupts").map_err(|fault| fault.at(self.address))
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    fn pause(&self, duration: Duration) {
        thread::sleep(duration);
    }

    fn spin(&self) {
        std::hint::spin_loop();
    }

    fn removal_requested(&self) -> bool {
        self.handle.removal_requested()
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // The kernel would do this too, but only once the last mapping of a BAR is gone. If it
        // fails, `Dma` still leaks whatever the device may reach.
        if !self.handle.is_lost() {
            let _ = self.config.decode_memory_only();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(driver: &str, has_iommu: Option<bool>, allow: bool) -> Option<io::Error> {
        let group = has_iommu.map(|has_iommu| Group { id: 3, has_iommu });
        let fault = usable_driver(Some(driver.into()), group, allow).err()?;
        Some(fault.at("00:06.0".parse().unwrap()))
    }

    #[test]
    fn a_machine_without_an_iommu_is_told_of_no_iommu_mode() {
        let error = refusal("ena", None, true).unwrap();
        assert!(error.to_string().contains("enara bind --no-iommu 0000:00:06.0"), "{error}");
    }

    #[test]
    fn the_kernels_device_is_left_alone() {
        let error = refusal("ena", Some(true), true).unwrap();
        assert_eq!(error.kind(), io::ErrorKind::ResourceBusy);
    }

    #[test]
    fn uio_needs_consent_and_no_iommu() {
        let kind = |has_iommu, allow| refusal(UIO_DRIVER, has_iommu, allow).map(|it| it.kind());
        assert_eq!(kind(None, false), Some(io::ErrorKind::PermissionDenied));
        assert_eq!(kind(Some(true), true), Some(io::ErrorKind::Unsupported));
        assert_eq!(kind(None, true), None);
    }

    #[test]
    fn no_iommu_mode_needs_consent() {
        let error = refusal(VFIO_DRIVER, Some(false), false).unwrap();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
        assert!(refusal(VFIO_DRIVER, Some(false), true).is_none());
        assert!(refusal(VFIO_DRIVER, Some(true), false).is_none());
    }
}
