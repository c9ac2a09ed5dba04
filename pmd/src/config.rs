//! The builder of a port's settings.

use enara_base::Settings;

use crate::rss::{HashFunction, Key};
use crate::{Fencing, Moderation, TxMode};

/// The settings of a [`Port`](crate::Port). Each is checked against the device when it is applied.
///
/// ```
/// let config = enara::Config::new().queues(4).mtu(9001).rx_ring(4096);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(crate) settings: Settings,
    pub(crate) allow_no_iommu: bool,
    pub(crate) force: bool,
    pub(crate) manual_watchdog: bool,
}

impl Config {
    /// One polled queue with an MTU of 1,500, and whatever suits the device otherwise.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of queues, from 1 to 128. Incoming flows are spread over all, so poll them all.
    pub fn queues(mut self, count: usize) -> Self {
        self.settings.queues = count;
        self
    }

    /// The largest frame without its Ethernet header, from 128 to 9,216. A VPC carries 9,001.
    pub fn mtu(mut self, mtu: usize) -> Self {
        self.settings.mtu = mtu;
        self
    }

    /// The depth of each Rx ring: a power of two from 256 to 16,384. The default is 1,024.
    pub fn rx_ring(mut self, depth: usize) -> Self {
        self.settings.rx_ring = Some(depth);
        self
    }

    /// The depth of each Tx ring: 256, 512 or 1,024. The default is the deepest on offer.
    pub fn tx_ring(mut self, depth: usize) -> Self {
        self.settings.tx_ring = Some(depth);
        self
    }

    /// The least room in a buffer, from 1,400 to 16,320 bytes. The default holds a frame of the
    /// full MTU. With less, use [`Chain`](crate::Chain)s for the frames that do not fit.
    pub fn buffer_size(mut self, bytes: usize) -> Self {
        self.settings.buffer_size = Some(bytes);
        self
    }

    /// The buffers in the port's pool. The default fills every ring and page cache, and leaves 512
    /// for each queue for the program to hold.
    pub fn buffers(mut self, count: usize) -> Self {
        self.settings.buffers = Some(count);
        self
    }

    /// The size of each queue's local page cache in units of 1,024 buffers, as Linux's `lpc_size`.
    /// The default is 2, the most is 32, and 0 turns it off.
    pub fn lpc_size(mut self, size: usize) -> Self {
        self.settings.lpc_size = size;
        self
    }

    /// Where transmit descriptors go, and the size of an LLQ entry.
    pub fn tx_mode(mut self, mode: TxMode) -> Self {
        self.settings.tx_mode = mode;
        self
    }

    /// How often LLQ stores are fenced.
    pub fn fencing(mut self, fencing: Fencing) -> Self {
        self.settings.fencing = fencing;
        self
    }

    /// Gives each queue an MSI-X vector, so that it can [sleep](crate::Queue::wait). `None`, the
    /// default, only polls. On a device [without interrupts](crate::Info::interrupts) the watchdog's
    /// tick wakes the queue instead.
    pub fn interrupts(mut self, moderation: impl Into<Option<Moderation>>) -> Self {
        self.settings.interrupts = moderation.into();
        self
    }

    /// Gives each received packet a [timestamp](crate::Packet::timestamp): the device's where it
    /// has them, and otherwise the system's.
    pub fn timestamps(mut self, on: bool) -> Self {
        self.settings.timestamps = on;
        self
    }

    /// Has the device timestamp each sent frame, for
    /// [`Queue::next_tx_timestamp`](crate::Queue::next_tx_timestamp). A device
    /// [without this](crate::Info::tx_timestamps) refuses it.
    pub fn tx_timestamps(mut self, on: bool) -> Self {
        self.settings.tx_timestamps = on;
        self
    }

    /// Lifts EC2's limit on the rate of outgoing IP fragments. Many fragments can then slow the
    /// instance's other traffic. A device [without this](crate::Info::fragment_bypass) refuses it.
    pub fn fragment_bypass(mut self, on: bool) -> Self {
        self.settings.fragment_bypass = on;
        self
    }

    /// The RSS key. A device whose key is fixed refuses it.
    pub fn rss_key(mut self, key: Key) -> Self {
        self.settings.rss_key = Some(key);
        self
    }

    /// The RSS hash function. The default is Toeplitz where the device has it.
    pub fn rss_function(mut self, function: HashFunction) -> Self {
        self.settings.rss_function = Some(function);
        self
    }

    /// The queue for each entry of the RSS table, repeated until the table is full. The default,
    /// which an empty list restores, is every queue in turn. Frames with no hash go to queue 0.
    pub fn rss_table(mut self, queues: impl IntoIterator<Item = usize>) -> Self {
        /// More than any table holds, so that an endless list is refused and not collected.
        const TOO_MANY: usize = 1 << 17;
        let queues: Vec<usize> = queues.into_iter().take(TOO_MANY).collect();
        self.settings.rss_table = (!queues.is_empty()).then_some(queues);
        self
    }

    /// Accepts a device with no IOMMU, as on all but metal instances. It is then given physical
    /// addresses, and nothing confines a faulty device. This counts only when the port is opened.
    pub fn allow_no_iommu(mut self, allow: bool) -> Self {
        self.allow_no_iommu = allow;
        self
    }

    /// Opens an `xdp:` device even if that takes the machine's preferred default route, or a live
    /// SSH connection, from the kernel. `force` in the device string does the same.
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }

    /// Starts no watchdog thread: the program calls [`Port::tick`](crate::Port::tick) instead. This
    /// counts only when the port is opened.
    pub fn manual_watchdog(mut self, manual: bool) -> Self {
        self.manual_watchdog = manual;
        self
    }
}
