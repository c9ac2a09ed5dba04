//! The model as a PCI function: configuration space, BARs, the client's memory and MSI-X.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enara_base::{SharedMemory, lock};
use enara_defs::pci::{LLQ_BAR, REGISTER_BAR};
use enara_model::{Device, Model};
use rustix::io::{Errno, Result, ioctl_fionbio};
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX as CONFIG;

use super::config::{self, ConfigSpace, Layout, MSIX_BAR, MSIX_BAR_LEN};

/// Work that is due this soon, such as the clock's reply, is done before a write is answered.
/// Answering takes longer, and on a busy machine the model's own thread can take milliseconds.
const IMMINENT: Duration = Duration::from_micros(5);

/// One client's view of the device. Dropping it unplugs the device from that client.
pub struct Function {
    model: Model,
    layout: Layout,
    config: ConfigSpace,
    /// The eventfd of each vector.
    routes: Arc<Mutex<Vec<Option<File>>>>,
}

impl Function {
    pub fn new(model: &Model) -> Self {
        let layout = model.with_device(|device| Layout {
            revision: device.profile().revision(),
            vectors: device.profile().vectors,
            registers_len: device.bar0().len() as u32,
            llq_len: device.bar2().map_or(0, |bar| bar.len() as u32),
        });
        let routes: Vec<Option<File>> = (0..layout.vectors).map(|_| None).collect();
        let routes = Arc::new(Mutex::new(routes));
        let shared = Arc::clone(&routes);
        model.on_interrupt(move |vector| {
            let routes = lock(&shared);
            if let Some(mut event) = routes.get(usize::from(vector)).and_then(Option::as_ref) {
                // If the eventfd's counter is full, it is already signalled.
                let _ = event.write(&1u64.to_ne_bytes());
            }
        });
        let mut function =
            Self { model: model.clone(), layout, config: ConfigSpace::new(layout), routes };
        function.reset();
        function
    }

    /// Handles a machine reset.
    pub fn reset(&mut self) {
        self.config = ConfigSpace::new(self.layout);
        self.model.with_device(|device| {
            device.function_reset();
            device.set_bus_master(false);
        });
    }

    pub fn vectors(&self) -> u16 {
        self.layout.vectors
    }

    /// Zero for a region that the function lacks.
    pub fn region_len(&self, region: u32) -> u64 {
        match region {
            REGISTER_BAR => self.layout.registers_len.into(),
            MSIX_BAR => MSIX_BAR_LEN.into(),
            LLQ_BAR => self.layout.llq_len.into(),
            CONFIG => config::LEN as u64,
            _ => 0,
        }
    }

    /// The range must lie inside the region.
    pub fn read(&self, region: u32, offset: u64, into: &mut [u8]) {
        match region {
            REGISTER_BAR => self.model.with_device(|device| device.read_bar0(offset, into)),
            LLQ_BAR => self.model.with_device(|device| device.read_bar2(offset, into)),
            CONFIG => self.config.read(offset as usize, into),
            _ => into.fill(0),
        }
    }

    /// The range must lie inside the region.
    pub fn write(&mut self, region: u32, offset: u64, data: &[u8]) {
        match region {
            REGISTER_BAR => self.model.with_device(|device| {
                device.write_bar0(offset, data);
                if let Some(due) = device.deadline().filter(|&due| due <= device.now() + IMMINENT) {
                    device.advance(due);
                }
            }),
            LLQ_BAR => self.model.with_device(|device| device.write_bar2(offset, data)),
            CONFIG => self.configure(offset as usize, data),
            _ => {}
        }
    }

    fn configure(&mut self, offset: usize, data: &[u8]) {
        self.config.write(offset, data);
        self.model.with_device(|device| device.set_bus_master(self.config.is_bus_master()));
    }

    /// Maps `len` bytes of `file` for DMA at a bus address.
    pub fn map(&self, address: u64, len: u64, file: &File, offset: u64) -> Result<()> {
        // Touching a mapping beyond the end of its file would be a SIGBUS.
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        if offset.saturating_add(len) > size || address.checked_add(len).is_none() {
            return Err(Errno::INVAL);
        }
        let memory = SharedMemory::map_file(file, offset, len as usize)
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::INVAL))?;
        self.model.with_device(|device| device.map_dma(address, memory));
        Ok(())
    }

    pub fn unmap(&self, address: u64, len: u64) {
        self.model.with_device(|device| device.unmap_dma(address, len));
    }

    /// Routes each of `vectors` to one of `events`, or clears their routes if `events` is empty.
    pub fn route(&self, vectors: Range<usize>, events: Vec<File>) -> Result<()> {
        // The model signals with its lock held, so the write must not block.
        events.iter().try_for_each(|event| ioctl_fionbio(event, true))?;
        let mut routes = lock(&self.routes);
        let routes = (routes.get_mut(vectors))
            .filter(|routes| events.is_empty() || events.len() == routes.len())
            .ok_or(Errno::INVAL)?;
        let mut events = events.into_iter();
        routes.fill_with(|| events.next());
        Ok(())
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        self.model.with_device(Device::function_reset);
        self.model.on_interrupt(|_| {});
        self.unmap(0, u64::MAX);
    }
}
