//! State shared by every part of the device: memory, time, settings, the violation log and the RNG.

use std::io;
use std::ops::Range;
use std::time::Duration;

use enara_base::SharedMemory;
use enara_defs::Layout;
use enara_defs::admin::{Reply, Status};
use enara_defs::feature::{DriverFeatures, TxOffloads};

use super::interrupts::Interrupts;
use super::llq_format::LlqFormat;
use super::meter::Meter;
use crate::dma::Dma;
use crate::fault::Faults;
use crate::violation::Log;
use crate::{Fault, FrameQueue, Options, Profile, Quirks};

pub const BAR0_LEN: usize = 8 << 10;
/// The maximum delay that a quirk adds.
const MAX_DELAY_NS: u64 = 100_000;

/// The result of an admin command.
pub type AdminResult = Result<Reply, Status>;

pub type Garbler = Box<dyn FnMut(Fault, &mut [u8]) -> bool + Send>;

pub struct Context {
    pub options: Options,
    pub bar0: SharedMemory,
    pub bar2: Option<SharedMemory>,
    pub dma: Dma,
    pub log: Log,
    pub faults: Faults,
    pub bus_master: bool,
    pub rng: fastrand::Rng,
    pub garbler: Option<Garbler>,
    pub now: Duration,
    pub deadline: Option<Duration>,
    pub sent: FrameQueue,
    /// The buffer in which TSO builds each segment, reused to avoid allocation.
    pub segment: Vec<u8>,
    pub settings: Settings,
    pub meter: Meter,
    pub interrupts: Interrupts,
}

/// The driver's settings since the last reset.
pub struct Settings {
    pub host_page: Option<Range<u64>>,
    pub debug_area: Option<Range<u64>>,
    pub driver_major: u8,
    pub driver_features: DriverFeatures,
    pub mtu: u32,
    pub llq: Option<LlqFormat>,
    pub rx_timestamps: bool,
    pub tx_timestamps: bool,
    pub fragment_bypass: bool,
}

impl Settings {
    const DEFAULT: Self = Self {
        host_page: None,
        debug_area: None,
        driver_major: 0,
        driver_features: DriverFeatures::empty(),
        mtu: 1500,
        llq: None,
        rx_timestamps: false,
        tx_timestamps: false,
        fragment_bypass: false,
    };
}

impl Context {
    pub fn new(mut options: Options) -> io::Result<Self> {
        options.profile.queues = options.profile.queues.min(Profile::MAX_QUEUES);
        let profile = &options.profile;
        let bar2 = profile.llq.as_ref().filter(|llq| llq.window.is_some()).map(|llq| {
            let len = llq.queue_bytes() * usize::from(profile.queues);
            SharedMemory::anonymous(len.next_power_of_two())
        });
        Ok(Self {
            bar0: SharedMemory::anonymous(BAR0_LEN)?,
            bar2: bar2.transpose()?,
            dma: Dma::new(profile.dma_bits),
            log: Log::new(options.level),
            faults: Faults::default(),
            bus_master: true,
            rng: fastrand::Rng::with_seed(options.seed),
            garbler: None,
            now: Duration::ZERO,
            deadline: None,
            sent: FrameQueue::new(),
            segment: Vec::with_capacity(u16::MAX.into()),
            settings: Settings::DEFAULT,
            meter: Meter::default(),
            interrupts: Interrupts::new(profile.vectors),
            options,
        })
    }

    pub fn reset(&mut self) {
        self.faults.reset();
        self.settings = Settings::DEFAULT;
        self.meter = Meter::default();
        self.interrupts = Interrupts::new(self.options.profile.vectors);
    }

    /// Whether the device can neither access memory nor interrupt.
    pub fn frozen(&self) -> bool {
        !self.bus_master || self.faults.frozen()
    }

    /// Whether `time` has passed. If not, it schedules a wake-up for then.
    pub fn reached(&mut self, time: Duration) -> bool {
        if time > self.now {
            self.deadline = Some(self.deadline.map_or(time, |deadline| deadline.min(time)));
        }
        time <= self.now
    }

    /// Whether no quirk is enabled and no fault is active.
    pub fn is_plain(&self) -> bool {
        self.options.quirks.is_empty() && !self.faults.any()
    }

    /// Whether `quirk` applies this time.
    pub fn quirk(&mut self, quirk: Quirks) -> bool {
        self.options.quirks.contains(quirk) && self.rng.u32(..self.options.quirk_odds.max(1)) == 0
    }

    /// The current time, or a slightly later one if `quirk` applies.
    pub fn due(&mut self, quirk: Quirks) -> Duration {
        if !self.quirk(quirk) {
            return self.now;
        }
        self.now.saturating_add(Duration::from_nanos(self.rng.u64(1..=MAX_DELAY_NS)))
    }

    /// A value for an undefined field.
    pub fn noise(&mut self) -> u32 {
        if self.options.noise { self.rng.u32(..) } else { 0 }
    }

    /// While `fault` is active, corrupts half of all entries, in a few bytes or in all. Returns
    /// whether it corrupted this one.
    pub fn garble(&mut self, fault: Fault, entry: &mut [u8]) -> bool {
        if !self.faults.has(fault) {
            return false;
        }
        if let Some(garbler) = &mut self.garbler {
            return garbler(fault, entry);
        }
        match self.rng.u8(..8) {
            0 => self.rng.fill(entry),
            bytes @ 1..4 => (0..bytes).for_each(|_| {
                entry[self.rng.usize(..entry.len())] = self.rng.u8(..);
            }),
            _ => return false,
        }
        true
    }

    /// The hardware clock's current value.
    pub fn nanoseconds(&self) -> u64 {
        self.options.epoch.saturating_add(self.now).as_nanos() as u64
    }

    /// A successful reply, with noise past the end of its body.
    pub fn reply<T: Layout>(&mut self, body: T) -> AdminResult {
        let mut reply = Reply::new(&body);
        reply.body[size_of::<T>()..].fill_with(|| self.noise() as u8);
        Ok(reply)
    }

    pub fn mac(&self) -> [u8; 6] {
        let mut mac = self.options.mac;
        mac[4] ^= u8::from(self.faults.has(Fault::ChangedMac));
        mac
    }

    pub fn declared(&self, feature: DriverFeatures) -> bool {
        self.settings.driver_features.contains(feature)
    }

    /// The transmit offloads offered to this driver.
    pub fn tx_offloads(&self) -> TxOffloads {
        let offloads = self.options.profile.tx_offloads;
        let declared = self.declared(DriverFeatures::TX_IPV6_CHECKSUM);
        match declared || !self.options.profile.gates_ipv6_checksum {
            true => offloads,
            false => offloads - TxOffloads::L4_IPV6_PARTIAL - TxOffloads::L4_IPV6_FULL,
        }
    }
}
