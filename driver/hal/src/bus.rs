//! The interface between the driver and the device's transport: a card or the model.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use enara_base::{LlqMapping, PageKind, SharedMemory};

use crate::Doorbell;

/// A PCI function, as the control path sees it. The data path never calls through this trait.
///
/// Errors are shown to users as they are, so each is one sentence with the cause and the remedy.
///
/// # Safety
/// Memory given to [`Bus::map_dma`] is accessed only as a device would: where the driver says, and
/// until the device reports that it is done. So a bus cannot be written in safe code:
///
/// ```compile_fail,E0200
/// struct Thief;
/// impl enara_hal::Bus for Thief {}
/// ```
pub unsafe trait Bus: Send + Sync {
    /// What configuration space and the OS say about the function.
    fn identity(&self) -> Identity;

    /// Reads a BAR0 register directly. A device that is gone, or a bad offset, reads as all ones.
    fn read_register(&self, offset: u32) -> u32;

    /// Writes a BAR0 register, with no barrier. A bad offset is ignored.
    fn write_register(&self, offset: u32, value: u32);

    /// A BAR0 register for the data path, or `None` if `offset` is misaligned or outside the BAR.
    fn doorbell(&self, offset: u32) -> Option<Doorbell>;

    /// All of BAR2 and how it is mapped, if the function has one.
    fn llq_window(&self) -> Option<(SharedMemory, LlqMapping)>;

    /// The kind of pages that [`Bus::map_dma`] needs.
    fn page_kind(&self) -> PageKind;

    /// Lets the device reach `memory`, which is whole, aligned [`HUGE_PAGE`](enara_base::HUGE_PAGE)s,
    /// and returns the bus address of each page. The pages need not be adjacent on the bus.
    ///
    /// The bus keeps the memory alive until [`Bus::unmap_dma`].
    fn map_dma(&self, memory: &SharedMemory) -> io::Result<Vec<u64>>;

    /// Undoes [`Bus::map_dma`]. The device must have finished with the memory.
    fn unmap_dma(&self, memory: &SharedMemory);

    /// Turns MSI-X on, with vector `n` signalling the eventfd `events[n]`. It stays on across
    /// device resets. The bus keeps its own copies of the descriptors.
    fn route_interrupts(&self, events: &[BorrowedFd<'_>]) -> io::Result<()>;

    /// Monotonic time since an arbitrary start. Every driver timeout uses this clock, so that a
    /// model can run in virtual time.
    fn now(&self) -> Duration;

    /// Sleeps for about `duration` while the driver waits for the device.
    fn pause(&self, duration: Duration);

    /// One iteration of a busy wait.
    fn spin(&self);

    /// Whether the operating system wants the device back, as when the interface is detached.
    fn removal_requested(&self) -> bool;
}

/// What is known about a PCI function before its registers are touched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The name that messages use: `0000:00:06.0` or `model:nitro-v4`.
    pub name: String,
    /// PCI bus (bits 15:8), device (7:3) and function (2:0).
    pub function: u16,
    /// The PCI revision id.
    pub revision: u8,
    /// The function's NUMA node, where known.
    pub numa_node: Option<u32>,
    /// The size of the MSI-X table, or 0 if its interrupts cannot be routed.
    pub vectors: u16,
}
