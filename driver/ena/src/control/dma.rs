//! Everything that is mapped for the device: pools, and blocks for rings and commands.
//!
//! Nothing is unmapped except on request, so memory that a device never let go of is leaked.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use enara_base::{
    Error, HUGE_PAGE, MappedPool, Pool, RegisteredMemory, SharedMemory, driver, fail, lock, pages,
};
use enara_defs::Layout;
use enara_defs::admin::{Buffer, RING_ALIGN};
use enara_hal::Bus;

const UNITS: usize = HUGE_PAGE / RING_ALIGN;

/// Which 4 KiB units of a page are in use.
type Occupancy = Arc<Mutex<[bool; UNITS]>>;

pub(super) struct Dma {
    /// Not zero, and not that of any other device that this process has opened.
    pub id: u64,
    bus: Arc<dyn Bus>,
    node: Option<u32>,
    /// The first bus address that the device cannot reach.
    limit: u64,
    pages: Vec<Page>,
    pools: Vec<Pool>,
    /// The program's registered memory, and the lease that ends with its last handle.
    registered: Vec<(SharedMemory, Weak<()>)>,
}

struct Page {
    memory: SharedMemory,
    address: u64,
    occupancy: Occupancy,
}

/// Zeroed, aligned memory that is contiguous on the bus. Dropping it allows its reuse, so the
/// device must be done with it before anything else is allocated.
pub(super) struct Block {
    pub memory: SharedMemory,
    pub address: u64,
    units: Range<usize>,
    occupancy: Occupancy,
}

impl Dma {
    pub fn new(bus: Arc<dyn Bus>) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        Self {
            id: OPENED.fetch_add(1, Ordering::Relaxed) + 1,
            node: bus.identity().numa_node,
            bus,
            limit: 1 << 48,
            pages: Vec::new(),
            pools: Vec::new(),
            registered: Vec::new(),
        }
    }

    /// The width is read through memory, so it is learnt after the first page is mapped.
    pub fn set_width(&mut self, bits: u32) -> Result<(), Error> {
        if !(32..=48).contains(&bits) {
            fail!(
                Device,
                "the device claims a DMA width of {bits} bits, which no ENA has: check that it is one"
            );
        }
        self.limit = 1 << bits;
        self.pages.iter().try_for_each(|page| self.check_dma_width(page.address))
    }

    /// `len` is at most a huge page.
    pub fn block(&mut self, len: usize) -> Result<Block, Error> {
        loop {
            if let Some(block) = self.pages.iter().find_map(|page| page.carve(len)) {
                return Ok(block);
            }
            assert!(len <= HUGE_PAGE, "no ring is that large");
            let memory = pages::allocate(1, self.bus.page_kind(), self.node)?;
            let address = self.map(&memory)?[0];
            self.pages.push(Page { memory, address, occupancy: Arc::new(Mutex::new([false; _])) });
        }
    }

    pub fn pool(&mut self, buffers: usize, room: usize) -> Result<MappedPool, Error> {
        let pool = Pool::new(buffers, room, self.bus.page_kind(), self.node)?;
        let addresses = self.map(dma_memory(&pool))?;
        self.pools.push(pool.clone());
        Ok(MappedPool::new(pool, &addresses, self.node)?)
    }

    /// At least `len` bytes for the program to send from.
    #[expect(unsafe_code, reason = "supplies bus addresses")]
    pub fn register(&mut self, len: usize) -> Result<RegisteredMemory, Error> {
        self.retire_registered();
        let memory = pages::allocate(driver::page_count(len), self.bus.page_kind(), self.node)?;
        let addresses = self.map(&memory)?;
        // SAFETY: the pages were just mapped, and our clone is used only to unmap them.
        let (registered, lease) = unsafe { driver::register(memory.clone(), addresses, self.id) };
        self.registered.push((memory, lease));
        Ok(registered)
    }

    /// Unmaps the registered memory to which no handle is left. A Tx ring that uses it holds one.
    pub fn retire_registered(&mut self) {
        for (memory, _) in self.registered.extract_if(.., |(_, lease)| lease.strong_count() == 0) {
            self.bus.unmap_dma(&memory);
        }
    }

    /// Unmaps every pool but `kept`. No ring that the device still has may use them.
    pub fn retire_pools(&mut self, kept: Option<&Pool>) {
        for pool in self.pools.extract_if(.., |pool| !kept.is_some_and(|kept| kept.is(pool))) {
            self.bus.unmap_dma(dma_memory(&pool));
        }
    }

    /// Unmaps everything. The device has confirmed a reset.
    pub fn release(&mut self) {
        self.retire_pools(None);
        self.registered.drain(..).for_each(|(memory, _)| self.bus.unmap_dma(&memory));
        self.pages.drain(..).for_each(|page| self.bus.unmap_dma(&page.memory));
    }

    fn map(&self, memory: &SharedMemory) -> Result<Vec<u64>, Error> {
        let addresses = self.bus.map_dma(memory)?;
        let reachable = addresses.iter().try_for_each(|&address| self.check_dma_width(address));
        reachable.inspect_err(|_| self.bus.unmap_dma(memory)).map(|()| addresses)
    }

    fn check_dma_width(&self, address: u64) -> Result<(), Error> {
        if address > self.limit - HUGE_PAGE as u64 {
            let bits = self.limit.ilog2();
            fail!(
                Exhausted,
                "the device addresses {bits} bits, and memory at {address:#x} is beyond it: use an IOMMU or fewer buffers"
            );
        }
        Ok(())
    }
}

#[expect(unsafe_code, reason = "gives a pool to the device")]
fn dma_memory(pool: &Pool) -> &SharedMemory {
    // SAFETY: only the bus gets it, and the driver posts only buffers that are lent.
    unsafe { pool.dma_memory() }
}

impl Page {
    fn carve(&self, len: usize) -> Option<Block> {
        let count = len.div_ceil(RING_ALIGN);
        let mut used = lock(&self.occupancy);
        let first = used.chunks_exact(count).position(|units| !units.contains(&true))? * count;
        let memory = self.memory.slice(first * RING_ALIGN, len).ok()?;
        used[first..first + count].fill(true);
        memory.fill(0);
        let address = self.address + (first * RING_ALIGN) as u64;
        Some(Block {
            memory,
            address,
            units: first..first + count,
            occupancy: self.occupancy.clone(),
        })
    }
}

impl Block {
    /// Copies `bytes` in, and describes them for a command.
    pub fn load(&self, bytes: &[u8]) -> Buffer {
        self.memory.write(0, bytes).expect("command buffers are sized for their largest use");
        Buffer::new(self.address, bytes.len() as u32)
    }

    /// A copy of what the device left at the start.
    pub fn read<T: Layout>(&self) -> T {
        let mut value = T::new_zeroed();
        self.memory.read(0, value.as_mut_bytes()).expect("the block is as large as its reply");
        value
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        lock(&self.occupancy)[self.units.clone()].fill(false);
    }
}
