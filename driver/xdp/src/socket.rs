//! An AF_XDP socket whose packet memory is a [`Pool`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use enara_base::{
    Cache, DmaBuffer, HUGE_PAGE, MappedPool, Packet, PageKind, Pool, SharedMemory, Spacing,
};
use rustix::io::Errno;
use rustix::net::xdp::{
    self, SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem, XdpDescOptions,
    XdpOptionsFlags, XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::hints::{Hints, Record};
use crate::interface::Interface;
use crate::ring::KernelRing;

/// The kernel works in chunks of at most a page, and no piece of a frame may cross one.
const CHUNK: usize = 4096;

/// The kernel puts a frame this far into its chunk.
const KERNEL_HEADROOM: usize = 256;

/// The longest frame that arrives in one piece.
pub const CHUNK_ROOM: usize = CHUNK - KERNEL_HEADROOM;

const CONTINUED: u32 = XdpDescOptions::XDP_PKT_CONTD.bits();

/// A pool whose buffers are whole chunks, and whose "bus" addresses are the offsets that AF_XDP uses.
pub fn pool(count: usize, room: usize) -> io::Result<MappedPool> {
    let spacing = Spacing {
        headroom: KERNEL_HEADROOM,
        stride: (KERNEL_HEADROOM + room).next_multiple_of(CHUNK),
    };
    let pool = Pool::with_spacing(count, spacing, PageKind::Pinned, None)?;
    let offsets: Vec<u64> = (0..pool.size() as u64).step_by(HUGE_PAGE).collect();
    MappedPool::new(pool, &offsets, None)
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

/// A socket that has `memory` as its UMEM. The kernel keeps the pages pinned until it is closed.
fn register(memory: &SharedMemory) -> io::Result<OwnedFd> {
    let socket = new_socket()?;
    let registration = XdpUmemReg {
        addr: memory.as_ptr().expose_provenance().get() as u64,
        len: memory.len() as u64,
        chunk_size: CHUNK as u32,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    sockopt::set_xdp_umem_reg(&socket, registration)?;
    Ok(socket)
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    offset: u64,
    len: u32,
    options: u32,
}

/// How a [`Socket`] is made.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The depth of the Rx and fill rings: a power of two.
    pub rx_ring: u32,
    /// The depth of the Tx and completion rings: a power of two.
    pub tx_ring: u32,
    /// Whether frames may span chunks.
    pub multi_buffer: bool,
    /// Whether to demand zero-copy, or to do without. `None` takes it where the driver has it.
    pub zero_copy: Option<bool>,
}

/// The rings of one of an interface's queues.
pub struct Socket {
    /// What the XDP program writes in front of each frame.
    pub hints: Option<Hints>,
    handle: SocketHandle,
    pool: Pool,
    fill: KernelRing<u64>,
    rx: KernelRing<Descriptor>,
    tx: KernelRing<Descriptor>,
    completions: KernelRing<u64>,
    /// For the buffer that starts in each chunk, the pieces of it that the kernel has.
    lent: Box<[u8]>,
    /// Buffers that the kernel has for receiving, and packets that it has for sending.
    posted: usize,
    in_flight: usize,
    rx_ring: usize,
}

impl Socket {
    /// Binds to one queue of `interface`. All but the `first` socket share that one's registration
    /// of the pool, which must be the same [`pool`].
    pub fn open(
        interface: &Interface,
        queue: u32,
        pool: &Pool,
        options: Options,
        first: Option<&Self>,
    ) -> io::Result<Self> {
        assert!(
            first.is_none_or(|first| first.pool.is(pool))
                && pool.spacing().stride.is_multiple_of(CHUNK)
        );
        // SAFETY: only the kernel gets it, and it is given only buffers that are lent.
        let memory = unsafe { pool.dma_memory() };
        let fd = if first.is_none() { register(memory)? } else { new_socket()? };
        sockopt::set_xdp_umem_fill_ring_size(&fd, options.rx_ring)?;
        sockopt::set_xdp_rx_ring_size(&fd, options.rx_ring)?;
        sockopt::set_xdp_tx_ring_size(&fd, options.tx_ring)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, options.tx_ring)?;
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        let socket = Self {
            fill: KernelRing::map(
                fd.as_fd(),
                xdp::XDP_UMEM_PGOFF_FILL_RING,
                offsets.fr,
                options.rx_ring,
            )?,
            rx: KernelRing::map(fd.as_fd(), xdp::XDP_PGOFF_RX_RING, offsets.rx, options.rx_ring)?,
            tx: KernelRing::map(fd.as_fd(), xdp::XDP_PGOFF_TX_RING, offsets.tx, options.tx_ring)?,
            completions: KernelRing::map(
                fd.as_fd(),
                xdp::XDP_UMEM_PGOFF_COMPLETION_RING,
                offsets.cr,
                options.tx_ring,
            )?,
            hints: None,
            handle: SocketHandle(Arc::new(fd)),
            pool: pool.clone(),
            lent: vec![0; memory.len() / CHUNK].into(),
            posted: 0,
            in_flight: 0,
            rx_ring: options.rx_ring as usize,
        };
        let address = |flags| SocketAddrXdp::new(flags, interface.index, queue);
        if let Some(first) = first {
            let addr = address(SocketAddrXdpFlags::XDP_SHARED_UMEM);
            rustix::net::bind(
                &socket,
                &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd: first.as_fd() },
            )?;
        } else {
            let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
            flags.set(SocketAddrXdpFlags::XDP_USE_SG, options.multi_buffer);
            flags.set(SocketAddrXdpFlags::XDP_COPY, options.zero_copy == Some(false));
            flags.set(SocketAddrXdpFlags::XDP_ZEROCOPY, options.zero_copy == Some(true));
            rustix::net::bind(&socket, &address(flags))?;
        }
        Ok(socket)
    }

    /// A handle for other threads to ask about the socket.
    pub fn handle(&self) -> &SocketHandle {
        &self.handle
    }

    /// How many more buffers the kernel could hold for receiving.
    pub fn vacancies(&self) -> usize {
        self.rx_ring.saturating_sub(self.posted)
    }

    /// Fills the fill ring. Returns whether the pool had enough buffers.
    pub fn refill(&mut self, cache: &mut Cache) -> bool {
        let wanted =
            if cache.pool().is(&self.pool) { self.vacancies().min(self.fill.room()) } else { 0 };
        let posted = cache.lend(0..wanted, |_, dma_buffer, offset| {
            Self::record(&mut self.lent, &self.pool, dma_buffer, 1);
            self.fill.push(offset);
        });
        self.posted += posted;
        self.fill.publish();
        posted == wanted
    }

    /// Whether a frame is waiting.
    pub fn is_ready(&self) -> bool {
        !self.rx.is_empty()
    }

    /// The next piece of a frame, and whether it is the last. The kernel publishes whole frames.
    pub fn receive(&mut self) -> Option<(Packet, bool)> {
        let Descriptor { offset, len, options } = self.rx.pop()?;
        let shift = u8::try_from((offset as usize % CHUNK).checked_sub(KERNEL_HEADROOM)?).ok()?;
        let dma_buffer =
            self.release(offset).filter(|_| usize::from(shift) + len as usize <= CHUNK_ROOM)?;
        self.posted -= 1;
        let hinted = self.hints.and_then(|hints| Some((hints, self.take_record(offset)?)));
        // SAFETY: the kernel has returned the buffer, and the frame lies in its first chunk.
        let mut packet = unsafe { dma_buffer.reclaim_frame(shift, len as u16) };
        if let Some((hints, record)) = hinted {
            hints.apply(record, &mut packet);
        }
        Some((packet, options & CONTINUED == 0))
    }

    /// Reads the bytes in front of the frame at `offset`, and clears them so that no later frame
    /// inherits them.
    fn take_record(&self, offset: u64) -> Option<Record> {
        // SAFETY: they are in the headroom of a buffer that the caller still holds as lent.
        let memory = unsafe { self.pool.dma_memory() };
        let (at, mut record) = (offset as usize - size_of::<Record>(), Record::default());
        memory.read(at, record.as_mut_bytes()).ok()?;
        memory.write(at, Record::default().as_bytes()).ok()?;
        Some(record)
    }

    /// Whether the Tx ring has room for a packet of any size.
    pub fn has_room(&self) -> bool {
        self.tx.room() >= self.pool.spacing().stride / CHUNK
    }

    /// Queues a packet of this pool that is not empty, or returns it if the ring is too full.
    pub fn push(&mut self, packet: Packet) -> Result<(), Packet> {
        let start = self.pool.offset_of(packet.as_ptr());
        let end = start.saturating_add(packet.len());
        let chunks = start / CHUNK..end.div_ceil(CHUNK);
        if packet.is_empty() || chunks.end > self.lent.len() || chunks.len() > self.tx.room() {
            return Err(packet);
        }
        Self::record(&mut self.lent, &self.pool, packet.into(), chunks.len() as u8);
        for chunk in chunks {
            let (from, to) = (start.max(chunk * CHUNK), end.min((chunk + 1) * CHUNK));
            let options = if to < end { CONTINUED } else { 0 };
            self.tx.push(Descriptor { offset: from as u64, len: (to - from) as u32, options });
        }
        self.in_flight += 1;
        Ok(())
    }

    /// Has the kernel send what is queued. It fails only if the interface is gone.
    pub fn flush(&mut self) -> io::Result<()> {
        self.tx.publish();
        // When it copies, the kernel sends a few frames for each call.
        let mut before = usize::MAX;
        while (1..before).contains(&self.tx.backlog()) && self.tx.needs_wakeup() {
            before = self.tx.backlog();
            if rustix::net::send(&*self, &[], SendFlags::DONTWAIT) == Err(Errno::NXIO) {
                return Err(Errno::NXIO.into());
            }
        }
        Ok(())
    }

    /// Has a zero-copy driver take the first buffers. It started with none, and need not have asked
    /// for a wake-up to receive, but a send always runs its poll.
    pub fn start_receiving(&self) {
        let _ = rustix::net::send(self, &[], SendFlags::DONTWAIT);
        self.resume_receiving();
    }

    /// Tells a driver that stopped for want of buffers that it has some again.
    pub fn resume_receiving(&self) {
        if self.fill.needs_wakeup() {
            let _ = rustix::net::recv(self, &mut [0; 0], RecvFlags::DONTWAIT);
        }
    }

    /// Frees the packets that have been sent, and returns how many have not.
    pub fn reap(&mut self, cache: &mut Cache) -> usize {
        while let Some(offset) = self.completions.pop() {
            if let Some(dma_buffer) = self.release(offset) {
                self.in_flight -= 1;
                // SAFETY: the kernel has completed every piece of the packet.
                cache.put(unsafe { dma_buffer.reclaim() });
            }
        }
        self.in_flight
    }

    fn record(lent: &mut [u8], pool: &Pool, dma_buffer: DmaBuffer, pieces: u8) {
        if let Some(count) = lent.get_mut(dma_buffer.into_offset(pool) / CHUNK) {
            *count = pieces;
        }
    }

    /// Records that the kernel has returned the piece at `offset`. After a buffer's last piece,
    /// returns the buffer that [`Socket::record`] was given.
    fn release(&mut self, offset: u64) -> Option<DmaBuffer> {
        let buffer = self.pool.buffer_around(offset as usize);
        let count = self.lent.get_mut(buffer / CHUNK)?;
        *count = count.checked_sub(1)?;
        // SAFETY: a count above zero stood for the lent buffer, and it is made anew only as that ends.
        (*count == 0).then(|| unsafe { DmaBuffer::from_offset(&self.pool, buffer) })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl Drop for Socket {
    /// The kernel lets go of its buffers some time after the socket closes, and does not say when.
    /// It has pinned their pages, so the pool may be unmapped, but they must not be used again.
    fn drop(&mut self) {
        let count = self.lent.iter().filter(|&&pieces| pieces > 0).count();
        // SAFETY: each count above zero stands for a lent buffer, and the table goes with us.
        unsafe { self.pool.write_off(count) };
    }
}

/// A handle for querying a [`Socket`] from any thread.
#[derive(Clone, Debug)]
pub struct SocketHandle(Arc<OwnedFd>);

impl AsFd for SocketHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl SocketHandle {
    /// Whether the interface reads and writes the pool directly.
    pub fn is_zero_copy(&self) -> bool {
        sockopt::xdp_options(&self.0)
            .is_ok_and(|options| options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
    }

    /// Whether the interface has been removed since this was last asked.
    pub fn take_removal(&self) -> bool {
        sockopt::socket_error(&self.0) == Ok(Err(Errno::NETDOWN))
    }

    /// Frames lost for want of a buffer or of room, and frames that the kernel would not send.
    pub fn losses(&self) -> (u64, u64) {
        sockopt::xdp_statistics(&self.0).map_or((0, 0), |stats| {
            (stats.rx_dropped + stats.rx_ring_full.unwrap_or(0), stats.tx_invalid_descs)
        })
    }
}
