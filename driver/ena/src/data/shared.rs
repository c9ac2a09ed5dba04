//! The state that a queue's polling thread shares with the controller.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use crossbeam_queue::ArrayQueue;
use enara_base::wake::EventFd;
use enara_base::{Cache, Error, QueueCounters, ResetCause};

use super::{Gate, Interrupt, RxRing, TxRing, TxStamps, TxTimeout};

/// A queue's rings between one reset or resize and the next.
pub(crate) struct Generation {
    pub gate: Arc<Gate>,
    pub tx: TxRing,
    pub tx_stamps: Option<Box<TxStamps>>,
    pub rx: RxRing,
    pub interrupt: Option<Interrupt>,
    /// The fault for which the polling thread stopped these rings.
    pub fault: Arc<OnceLock<ResetCause>>,
    /// Prevents reuse of the rings' memory.
    pub _memory: Arc<dyn Send + Sync>,
}

/// New rings for a queue. Their arrival proves that the device has finished with the old ones.
pub(crate) struct NewRings {
    pub rings: Generation,
    /// Taken only if the pool has changed.
    pub cache: Cache,
}

/// How a queue ended.
pub(crate) struct Closed {
    pub error: Error,
    /// Whether the device confirmed that it is done with the queue's buffers.
    pub confirmed: bool,
}

/// The part of a queue that both sides share and that outlives resets.
pub(crate) struct QueueShared {
    pub counters: QueueCounters,
    /// The id that the device's registered memory carries.
    pub device: u64,
    pub new_rings: ArrayQueue<Box<NewRings>>,
    /// Old rings, returned so that the controller's thread frees them.
    pub old_rings: ArrayQueue<Box<NewRings>>,
    pub closed: OnceLock<Closed>,
    cache_limit: AtomicUsize,
    /// The fields of a [`TxTimeout`]. 0 audits means no timeout.
    tx_timeout: (AtomicU16, AtomicUsize),
    /// The owner's last audit found that its Rx ring cannot have run out of buffers.
    rx_idle: AtomicBool,
    event: Arc<EventFd>,
    watchdog: Arc<OnceLock<Thread>>,
}

impl QueueShared {
    pub fn new(device: u64, event: Arc<EventFd>, watchdog: Arc<OnceLock<Thread>>) -> Self {
        Self {
            counters: QueueCounters::default(),
            device,
            new_rings: ArrayQueue::new(1),
            old_rings: ArrayQueue::new(4),
            closed: OnceLock::new(),
            cache_limit: AtomicUsize::new(0),
            tx_timeout: Default::default(),
            rx_idle: AtomicBool::new(false),
            event,
            watchdog,
        }
    }

    /// Hands new rings to the polling thread, replacing any that it has not collected.
    pub fn deliver(&self, rings: Generation, cache: Cache) {
        self.new_rings.force_push(Box::new(NewRings { rings, cache }));
        self.wake_owner();
    }

    pub fn end(&self, error: Error, confirmed: bool) {
        let _ = self.closed.set(Closed { error, confirmed });
        self.wake_owner();
    }

    pub fn cache_limit(&self) -> usize {
        self.cache_limit.load(Relaxed)
    }

    /// Takes effect when the queue next handles `Attention::Retune` or switches rings.
    pub fn set_cache_limit(&self, limit: usize) {
        self.cache_limit.store(limit, Relaxed);
    }

    pub fn tx_timeout(&self) -> TxTimeout {
        let audits = Some(self.tx_timeout.0.load(Relaxed)).filter(|&audits| audits > 0);
        TxTimeout { audits, overdue: self.tx_timeout.1.load(Relaxed) }
    }

    pub fn set_tx_timeout(&self, tx_timeout: TxTimeout) {
        self.tx_timeout.0.store(tx_timeout.audits.unwrap_or(0), Relaxed);
        self.tx_timeout.1.store(tx_timeout.overdue, Relaxed);
    }

    pub fn set_rx_idle(&self, idle: bool) {
        self.rx_idle.store(idle, Relaxed);
    }

    /// False too if the owner has run no audit since the last call.
    pub fn take_rx_idle(&self) -> bool {
        self.rx_idle.swap(false, Relaxed)
    }

    /// Signalled by the queue's MSI-X vector, and by [`QueueShared::wake_owner`].
    pub fn event(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }

    pub fn wake_owner(&self) {
        self.event.notify();
    }

    /// A queue that has ended leaves the event alone, as a new queue of its number inherits it.
    pub fn clear_event(&self) {
        if self.closed.get().is_none() {
            self.event.clear();
        }
    }

    pub fn wake_watchdog(&self) {
        if let Some(thread) = self.watchdog.get() {
            thread.unpark();
        }
    }
}
