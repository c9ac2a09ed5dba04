//! A queue's interrupt and its moderation.

use std::time::{Duration, Instant};

use enara_base::Moderation;
use enara_defs::regs::unmask;
use enara_hal::Doorbell;

/// Rates are measured over at least this long, so that one burst does not look like a flood.
const WINDOW: Duration = Duration::from_millis(1);

/// Packets a second from which each delay applies. Below the first, latency comes first.
const DELAYS: [(u64, Duration); 4] = [
    (50_000, Duration::from_micros(16)),
    (150_000, Duration::from_micros(32)),
    (400_000, Duration::from_micros(64)),
    (1_000_000, Duration::from_micros(128)),
];

pub(crate) struct Interrupt {
    /// `None` if the queue has no vector.
    register: Option<Doorbell>,
    moderation: Moderation,
    /// The device's unit of delay, if it can delay at all.
    unit: Option<Duration>,
    meter: RateMeter,
}

impl Interrupt {
    pub fn new(register: Doorbell, moderation: Moderation, unit: Option<Duration>) -> Self {
        Self { register: Some(register), moderation, unit, meter: RateMeter::default() }
    }

    /// For a queue that the watchdog's timer wakes.
    pub fn without_vector() -> Self {
        let (moderation, meter) = (Moderation::Immediate, RateMeter::default());
        Self { register: None, moderation, unit: None, meter }
    }

    /// Lets the vector fire once. `packets` is the queue's running total.
    pub(super) fn unmask(&mut self, packets: u64) {
        let Some(register) = &self.register else { return };
        let delay = match self.moderation {
            Moderation::Fixed(delay) => delay,
            Moderation::Adaptive => self.meter.delay(Instant::now(), packets),
            _ => Duration::ZERO,
        };
        let units = self.unit.and_then(|unit| delay.as_micros().checked_div(unit.as_micros()));
        let units = units.unwrap_or(0).min(unmask::RX_DELAY.max().into()) as u32;
        register.ring(unmask::UNMASK | unmask::RX_DELAY.put(units) | unmask::TX_DELAY.put(units));
    }
}

#[derive(Default)]
struct RateMeter {
    start: Option<(Instant, u64)>,
    delay: Duration,
}

impl RateMeter {
    fn delay(&mut self, now: Instant, packets: u64) -> Duration {
        let (since, before) = *self.start.get_or_insert((now, packets));
        let elapsed = now.duration_since(since);
        if elapsed >= WINDOW {
            let rate = (packets.wrapping_sub(before) as f64 / elapsed.as_secs_f64()) as u64;
            let step = DELAYS.iter().rfind(|(from, _)| rate >= *from);
            self.delay = step.map_or(Duration::ZERO, |&(_, delay)| delay);
            self.start = Some((now, packets));
        }
        self.delay
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_follows_the_rate_up_and_down() {
        let (mut meter, mut now, mut packets) = (RateMeter::default(), Instant::now(), 0);
        meter.delay(now, packets);
        for (per_ms, micros) in [(10, 0), (60, 16), (2_000, 128), (500, 64), (1, 0)] {
            now += WINDOW;
            packets += per_ms;
            assert_eq!(meter.delay(now, packets), Duration::from_micros(micros));
        }
    }

    #[test]
    fn one_burst_is_not_a_flood() {
        let (mut meter, now) = (RateMeter::default(), Instant::now());
        meter.delay(now, 0);
        assert_eq!(meter.delay(now + Duration::from_micros(5), 32), Duration::ZERO);
    }
}
