//! The hardware clock (PHC).

use std::mem::offset_of;
use std::time::{Duration, SystemTime};

use enara_defs::Address;
use enara_defs::feature::{FeatureId, Phc, PhcErrors, PhcReply};
use enara_hal::{Bus, Doorbell, Ring, barrier};

use super::device::Device;
use super::dma::Block;
use super::pair::doorbell;
use super::registers::wait_for;
use crate::Error;
use crate::error::fail;

const MIN_INTERVAL: Duration = Duration::from_micros(1_000_000 / Phc::READS_PER_SECOND as u64);

/// The CPU's clock is taken to stray by at most one part in this many: the 500 ppm of NTP.
const DRIFT: u32 = 2_000;

/// A reading of the device's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClockReading {
    /// The time.
    pub time: SystemTime,
    /// How far from true time it may be, if the device says.
    pub error_bound: Option<Duration>,
    /// The device answers 125 reads a second. One that comes sooner is the last reading carried
    /// forward by the CPU's clock, with a wider bound.
    pub interpolated: bool,
}

pub(super) struct HardwareClock {
    reply: Block,
    /// `None` until the device has been given `reply` since its last reset.
    doorbell: Option<Doorbell>,
    last_id: u16,
    /// The last good reading, and when it was taken.
    last: Option<(ClockReading, Duration)>,
    next_read: Duration,
}

impl HardwareClock {
    pub fn new(device: &mut Device) -> Result<Self, Error> {
        let reply = device.dma.block(size_of::<PhcReply>())?;
        Ok(Self { reply, doorbell: None, last_id: 0, last: None, next_read: Duration::ZERO })
    }

    pub fn note_reset(&mut self) {
        self.doorbell = None;
    }

    pub fn read(&mut self, device: &mut Device, offered: &Phc) -> Result<ClockReading, Error> {
        let now = device.bus.now();
        if now < self.next_read {
            let Some((reading, taken)) = self.last else {
                fail!(
                    TimedOut,
                    "the device's clock is resting after a failed read: try again in a few milliseconds"
                );
            };
            let age = now - taken;
            let error_bound = reading.error_bound.map(|bound| bound + age / DRIFT);
            return Ok(ClockReading { time: reading.time + age, error_bound, interpolated: true });
        }
        if self.doorbell.is_none() {
            let reply_len = size_of::<PhcReply>() as u32;
            let request =
                Phc { reply: Address::new(self.reply.address), reply_len, ..Phc::default() };
            device.set("start its clock", FeatureId::PHC, &request)?;
            self.doorbell = Some(doorbell(device, offered.doorbell)?);
        }
        let micros = |offered: u32, default| {
            Duration::from_micros(if offered == 0 {
                default
            } else {
                offered.min(1_000_000).into()
            })
        };
        let reading = self.ask(&*device.bus, micros(offered.expiry_us, 10));
        let now = device.bus.now();
        self.last = reading.map(|reading| (reading, now));
        self.next_read = now
            + reading
                .map_or(micros(offered.back_off_us, 1_000), |_| Duration::ZERO)
                .max(MIN_INTERVAL);
        let Some(reading) = reading else {
            fail!(
                TimedOut,
                "the device's clock gave no valid time: try again in a few milliseconds"
            );
        };
        Ok(reading)
    }

    fn ask(&mut self, bus: &dyn Bus, expiry: Duration) -> Option<ClockReading> {
        let id = self.last_id.wrapping_add(1);
        self.last_id = id;
        let ring = Ring::<{ size_of::<PhcReply>() }>::new(self.reply.memory.clone());
        let entry = ring.entries().first()?;
        entry.store::<u16, 0>(!id);
        barrier::write();
        self.doorbell.as_ref()?.ring(id.into());
        wait_for(bus, expiry, || (entry.load_phase::<u16, 0>() == id).then_some(()))?;
        barrier::read();
        let errors = entry.load::<PhcErrors, { offset_of!(PhcReply, errors) }>();
        let nanoseconds = entry.load::<u64, { offset_of!(PhcReply, nanoseconds) }>();
        let bound = entry.load::<u32, { offset_of!(PhcReply, error_bound_ns) }>();
        (!errors.contains(PhcErrors::TIME)).then(|| ClockReading {
            time: SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds),
            error_bound: (!errors.contains(PhcErrors::ERROR_BOUND))
                .then(|| Duration::from_nanos(bound.into())),
            interpolated: false,
        })
    }
}
