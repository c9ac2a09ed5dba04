//! What `enara-rdma` needs of a port beyond its API. None of it is stable.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use enara_ena::Splice;
use enara_hal::{HUGE_PAGE, PageKind, SharedMemory, pages};

use crate::{Error, Port};

/// The owner of an area that no device can read.
const NOBODY: u64 = 0;

/// Whole huge pages, which an ENA can read if they were made for one.
#[derive(Debug)]
pub struct Area {
    memory: SharedMemory,
    /// The bus address of each page.
    pages: Vec<u64>,
    /// The id of the device that has them mapped.
    device: AtomicU64,
}

impl Area {
    /// `len` zero bytes, which is a whole number of pages, mapped for `port` if that is an ENA.
    pub fn new(port: Option<&Port>, len: usize) -> Result<Self, Error> {
        let (memory, pages, device) = match port.and_then(|port| port.ena().ok()) {
            Some(nic) => {
                nic.map_pages(len / HUGE_PAGE).map(|(memory, pages)| (memory, pages, nic.id()))?
            }
            None => {
                (pages::allocate(len / HUGE_PAGE, PageKind::Ordinary, None)?, Vec::new(), NOBODY)
            }
        };
        Ok(Self { memory, pages, device: device.into() })
    }

    /// The pages.
    #[inline]
    pub fn memory(&self) -> &SharedMemory {
        &self.memory
    }

    /// Takes the area from `port`'s device, which must have finished every splice of it. Otherwise
    /// that happens when the port closes.
    pub fn unmap(&self, port: &Port) {
        if let Some(nic) = port.ena().ok().filter(|nic| self.is_mapped_for(nic.id())) {
            self.device.store(NOBODY, Relaxed);
            nic.unmap_pages(&self.memory);
        }
    }

    /// Describes `bytes`, which are in the area, as going in after `at` bytes of a packet.
    #[inline]
    pub fn splice(&self, bytes: &[u8], at: usize, ticket: u64) -> Option<Splice> {
        let offset = bytes.as_ptr().addr().checked_sub(self.memory.as_ptr().addr().get())?;
        let (page, within, len) =
            (offset / HUGE_PAGE, offset % HUGE_PAGE, u16::try_from(bytes.len()).ok()?);
        let first = usize::from(len).min(HUGE_PAGE - within) as u16;
        let next_page = if first < len { *self.pages.get(page + 1)? } else { 0 };
        Some(Splice {
            at,
            pieces: [(self.pages.get(page)? + within as u64, first), (next_page, len - first)],
            ticket,
        })
    }

    #[inline]
    pub(crate) fn is_mapped_for(&self, device: u64) -> bool {
        self.device.load(Relaxed) == device
    }
}

/// The time as a port's device sees it, which on a model may be virtual.
#[derive(Debug)]
pub struct Stopwatch {
    start: Instant,
    #[cfg(feature = "model")]
    virtual_time: Option<enara_model::Model>,
}

impl Stopwatch {
    /// With no port, it keeps real time.
    pub fn start(port: Option<&Port>) -> Self {
        #[cfg(not(feature = "model"))]
        let _ = port;
        Self {
            start: Instant::now(),
            #[cfg(feature = "model")]
            virtual_time: port
                .and_then(Port::model)
                .map(|model| model.0.clone())
                .filter(|model| !model.is_real_time()),
        }
    }

    /// The time since some fixed start.
    #[inline]
    pub fn elapsed(&self) -> Duration {
        #[cfg(feature = "model")]
        if let Some(model) = &self.virtual_time {
            return model.now();
        }
        self.start.elapsed()
    }
}
