//! The `Bus` for a driver in the same process.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use enara_base::{HUGE_PAGE, LlqMapping, PageKind, SharedMemory};
use enara_hal::trace::{self, Access};
use enara_hal::{Bus, Doorbell, Identity, Register, Trap};

use crate::{Device, Model};

/// The slot of an instance's second interface: 00:06.0.
const FUNCTION: u16 = 6 << 3;

impl Model {
    /// Opens the device for a driver in this process. The device is not reset, so a later bus finds
    /// whatever an earlier one left running.
    pub fn bus(&self) -> Arc<dyn Bus> {
        Arc::new(ModelBus(self.clone()))
    }
}

struct ModelBus(Model);

fn pages(memory: &SharedMemory) -> impl Iterator<Item = SharedMemory> {
    (0..memory.len()).step_by(HUGE_PAGE).filter_map(|offset| memory.slice(offset, HUGE_PAGE).ok())
}

impl Trap for ModelBus {
    fn write_register(&self, offset: u32, value: u32) {
        self.0.with_device(|device| device.write_register(offset, value));
    }
}

#[expect(unsafe_code, reason = "a driver trusts its device with its buffers")]
// SAFETY: the device accesses only what the driver posts, and stops using any buffer that it
// reports complete, even falsely.
unsafe impl Bus for ModelBus {
    fn identity(&self) -> Identity {
        let profile = self.0.with_device(|device| device.profile().clone());
        Identity {
            name: format!("model:{}", profile.name),
            function: FUNCTION,
            revision: profile.revision(),
            numa_node: profile.numa_node,
            vectors: profile.vectors,
        }
    }

    fn read_register(&self, offset: u32) -> u32 {
        self.0.with_device(|device| device.read_register(offset))
    }

    fn write_register(&self, offset: u32, value: u32) {
        trace::record(Access::RegisterWrite(offset));
        Trap::write_register(self, offset, value);
    }

    fn doorbell(&self, offset: u32) -> Option<Doorbell> {
        self.0.with_node(|node| {
            let register = Register::new(node.device.bar0(), offset)?;
            Some(if node.bus.mapped_doorbells && Device::is_io_doorbell(offset) {
                Doorbell::Mapped(register)
            } else {
                Doorbell::Trapped(Arc::new(Self(self.0.clone())), offset)
            })
        })
    }

    fn llq_window(&self) -> Option<(SharedMemory, LlqMapping)> {
        self.0.with_device(|device| {
            Some((device.bar2()?.clone(), device.profile().llq.as_ref()?.window?))
        })
    }

    fn page_kind(&self) -> PageKind {
        PageKind::Ordinary
    }

    fn map_dma(&self, memory: &SharedMemory) -> io::Result<Vec<u64>> {
        if !memory.len().is_multiple_of(HUGE_PAGE) {
            let message = "DMA memory must be a whole number of 2 MiB pages";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        self.0.with_node(|node| pages(memory).map(|p| node.bus.map(&mut node.device, p)).collect())
    }

    fn unmap_dma(&self, memory: &SharedMemory) {
        self.0.with_node(|node| {
            for page in pages(memory) {
                node.bus.unmap(&mut node.device, &page);
            }
        });
    }

    fn route_interrupts(&self, events: &[BorrowedFd<'_>]) -> io::Result<()> {
        let vectors = self.identity().vectors;
        if events.len() > vectors.into() {
            let message = format!("the device has only {vectors} MSI-X vectors; use fewer queues");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let events: Vec<_> =
            events.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<_>>()?;
        self.0.on_interrupt(move |vector| {
            if let Some(event) = events.get(usize::from(vector)) {
                _ = rustix::io::write(event, &1u64.to_ne_bytes()); // Fails only if already set.
            }
        });
        Ok(())
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn pause(&self, duration: Duration) {
        self.0.advance(duration);
    }

    fn spin(&self) {
        if self.0.is_real_time() {
            self.0.with_device(|_| ()); // This runs any work that is due.
        } else {
            self.0.advance(Duration::from_micros(1));
        }
    }

    fn removal_requested(&self) -> bool {
        false
    }
}
