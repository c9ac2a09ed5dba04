//! One protocol's access to a queue.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use enara_base::wake::Wakeup;

use super::demux::{Selector, SharedDemux};
use crate::net::{Datagram, Host};
use crate::queue::LONGEST_SLEEP;
use crate::{Batch, Error, Port, Queue};

/// A protocol's share of a [`Reactor`](super::Reactor): its frames, its timer, and the queue to
/// send on. Its descriptor is used as a [`Queue`]'s is.
pub struct Registration {
    access: Access,
    host: Host,
    port: Port,
    queue_index: usize,
}

#[cfg_attr(
    feature = "ena",
    expect(clippy::large_enum_variant, reason = "a box would cost every burst a load")
)]
#[repr(u8)] // A tag of its own is the cheapest to test.
enum Access {
    Exclusive(Queue),
    Shared(Share),
}

struct Share {
    demux: SharedDemux,
    slot: usize,
    wakeup: Arc<Wakeup>,
}

impl Registration {
    pub(crate) fn exclusive(queue: Queue, host: Host) -> Self {
        let (port, queue_index) = (queue.port().clone(), queue.index());
        Self { access: Access::Exclusive(queue), host, port, queue_index }
    }

    pub(super) fn shared(demux: SharedDemux, selectors: &[Selector]) -> Result<Self, Error> {
        let mut locked = demux.lock();
        let (slot, wakeup) = locked.add(selectors)?;
        let host = locked.host.clone();
        let (port, queue_index) = (locked.queue.port().clone(), locked.queue.index());
        drop(locked);
        Ok(Self { access: Access::Shared(Share { demux, slot, wakeup }), host, port, queue_index })
    }

    /// The addresses and neighbours of the reactor.
    #[inline]
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// The queue's port.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// The queue's number on its port.
    #[inline]
    pub fn queue_index(&self) -> usize {
        self.queue_index
    }

    /// Whether anything else can use the queue.
    #[inline]
    pub fn is_shared(&self) -> bool {
        matches!(self.access, Access::Shared(_))
    }

    /// As [`Queue::recv`], for the frames that were selected. A registration that is not
    /// [shared](Registration::is_shared) gets every frame unsorted, so pass those that you do not
    /// recognise to [`Registration::serve`].
    ///
    /// # Errors
    /// As for [`Queue::recv`].
    #[inline(always)]
    pub fn recv(&mut self, batch: &mut Batch) -> Result<usize, Error> {
        match &mut self.access {
            Access::Exclusive(queue) => {
                self.host.poll_timers(queue);
                queue.recv(batch)
            }
            Access::Shared(share) => share.recv(batch),
        }
    }

    /// As [`Host::recv`], for the frames that were selected. `deliver` may use the reactor's other
    /// protocols. A registration that is not [shared](Registration::is_shared) gets every port's.
    ///
    /// # Errors
    /// As for [`Host::recv`].
    pub fn recv_datagrams(
        &mut self,
        batch: &mut Batch,
        deliver: impl FnMut(Datagram<'_>),
    ) -> Result<usize, Error> {
        let share = match &mut self.access {
            Access::Exclusive(queue) => return self.host.recv(queue, batch, deliver),
            Access::Shared(share) => share,
        };
        let count = share.recv(batch)?;
        if !batch.is_empty() {
            let lost = |packet: &_| share.with_queue(|queue| self.host.count_loss(queue, packet));
            self.host.read_sorted(batch, lost, deliver);
            share.with_queue(|queue| queue.recycle(batch));
        }
        Ok(count)
    }

    /// Answers the ARP, neighbour discovery and pings in `batch`, and recycles the rest.
    ///
    /// # Errors
    /// As for [`Host::serve`].
    pub fn serve(&mut self, batch: &mut Batch) -> Result<(), Error> {
        self.with_host(|host, queue| host.serve(queue, batch))
    }

    /// As [`Registration::serve`], for frames that nothing has read: datagrams among them are
    /// counted as `rx_udp_unread`.
    ///
    /// # Errors
    /// As for [`Host::serve`].
    pub fn discard(&mut self, batch: &mut Batch) -> Result<(), Error> {
        self.with_host(|host, queue| host.discard(queue, batch))
    }

    /// Lends the queue, to allocate, send and recycle. Receiving on it bypasses the reactor. `work`
    /// must not call anything else on the same reactor, as that would deadlock.
    #[inline(always)]
    pub fn with_queue<R>(&mut self, work: impl FnOnce(&mut Queue) -> R) -> R {
        match &mut self.access {
            Access::Exclusive(queue) => work(queue),
            Access::Shared(share) => share.with_queue(work),
        }
    }

    /// As [`Registration::with_queue`], together with the host, to resolve a next hop or to join
    /// a group.
    pub fn with_host<R>(&mut self, work: impl FnOnce(&Host, &mut Queue) -> R) -> R {
        match &mut self.access {
            Access::Exclusive(queue) => work(&self.host, queue),
            Access::Shared(share) => share.with_queue(|queue| work(&self.host, queue)),
        }
    }

    /// Tells [`Reactor::wait`](super::Reactor::wait) how soon this protocol must be polled even if
    /// no frame comes. It replaces the last setting, and stays due until it is replaced.
    pub fn set_timer(&mut self, delay: Option<Duration>) {
        if let Access::Shared(share) = &self.access {
            share.demux.lock().set_timer(share.slot, delay);
        }
    }

    /// The frames dropped because 256 were already waiting for [`Registration::recv`].
    pub fn missed(&self) -> u64 {
        match &self.access {
            Access::Exclusive(_) => 0,
            Access::Shared(share) => share.demux.lock().missed(share.slot),
        }
    }

    /// As [`Queue::arm`]. The descriptor also wakes when another registration receives our frames.
    ///
    /// # Errors
    /// As for [`Queue::arm`].
    pub fn arm(&mut self) -> Result<bool, Error> {
        match &mut self.access {
            Access::Exclusive(queue) => queue.arm(),
            Access::Shared(share) => share.arm(),
        }
    }

    /// Waits for a frame: spinning for `spin`, then sleeping, for `timeout` in all. It may return
    /// sooner.
    ///
    /// # Errors
    /// As for [`Queue::arm`].
    pub fn wait(&mut self, spin: Duration, timeout: Duration) -> Result<(), Error> {
        let delay = self.with_host(|host, queue| host.poll_delay(queue));
        let timeout = delay.map_or(timeout, |delay| delay.min(timeout));
        match &mut self.access {
            Access::Exclusive(queue) => queue.wait(spin, timeout).map(drop),
            Access::Shared(share) => share.wait(spin, timeout),
        }
    }
}

impl Share {
    #[inline(never)]
    fn recv(&self, batch: &mut Batch) -> Result<usize, Error> {
        self.demux.lock().recv(self.slot, batch)
    }

    #[inline(never)]
    fn with_queue<R>(&self, work: impl FnOnce(&mut Queue) -> R) -> R {
        work(&mut self.demux.lock().queue)
    }

    fn arm(&self) -> Result<bool, Error> {
        let mut demux = self.demux.lock();
        Ok(demux.waiting(self.slot) == 0 && demux.arm(&self.wakeup)?)
    }

    fn wait(&self, spin: Duration, timeout: Duration) -> Result<(), Error> {
        let start = Instant::now();
        while start.elapsed() < spin.min(timeout) {
            let mut demux = self.demux.lock();
            if demux.waiting(self.slot) > 0 || demux.queue.is_ready() {
                return Ok(());
            }
        }
        if self.arm()? {
            self.wakeup.sleep(timeout.saturating_sub(start.elapsed()).min(LONGEST_SLEEP));
        }
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.demux.lock().remove(self.slot);
    }
}

impl AsFd for Registration {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.access {
            Access::Exclusive(queue) => queue.as_fd(),
            Access::Shared(share) => share.wakeup.as_fd(),
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("queue_index", &self.queue_index)
            .finish_non_exhaustive()
    }
}
