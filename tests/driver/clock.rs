//! The hardware clock, and receive timestamps.

use std::time::{Duration, SystemTime};

use enara::{Clock, ClockReading, Config, ErrorKind};
use enara_model::{Fault, Options, Profile, Quirks};
use enara_tests::{Rig, frames, model};

pub fn device_time(rig: &Rig) -> SystemTime {
    SystemTime::UNIX_EPOCH + Options::default().epoch + rig.model.now()
}

/// The bound must hold the device's own 25 µs, and whatever the read itself is off by.
#[track_caller]
fn assert_true(rig: &Rig, reading: ClockReading) {
    let off = device_time(rig).duration_since(reading.time).unwrap_or_else(|it| it.duration());
    let bound = reading.error_bound.unwrap() - Duration::from_micros(25);
    assert!(off <= bound && bound < Duration::from_micros(10), "{off:?} off, within {bound:?}");
}

#[test]
fn the_clock_gives_the_devices_time_and_bound_across_a_reset() {
    let rig = Rig::new(Profile::nitro_v5(), Config::new());
    for _ in 0..2 {
        let start = rig.model.now();
        let reading = rig.port.read_clock().unwrap();
        assert_eq!(rig.model.now() - start, Duration::from_micros(4), "the model's latency");
        assert!(!reading.interpolated);
        assert_true(&rig, reading);
        rig.port.reset().unwrap();
        rig.model.advance(Duration::from_secs(1));
    }
}

#[test]
fn reads_beyond_the_rate_limit_are_carried_forward_with_a_wider_bound() {
    let rig = Rig::new(Profile::nitro_v5(), Config::new());
    let bound = rig.port.read_clock().unwrap().error_bound;
    let mut asked = 0;
    for _ in 0..2000 {
        rig.model.advance(Duration::from_millis(1));
        let reading = rig.port.read_clock().unwrap();
        assert_true(&rig, reading);
        assert_eq!(reading.error_bound > bound, reading.interpolated);
        asked += u32::from(!reading.interpolated);
    }
    assert_eq!(asked, 2 * 125);
}

#[test]
fn a_failed_read_is_an_error_and_the_clock_then_rests() {
    for fault in [Fault::ClockError, Fault::ClockSilence] {
        let rig = Rig::new(Profile::nitro_v5(), Config::new());
        rig.model.inject(fault);
        assert_eq!(rig.port.read_clock().unwrap_err().kind(), ErrorKind::TimedOut);
        rig.model.advance(Duration::from_millis(19));
        assert!(rig.port.read_clock().unwrap_err().to_string().contains("resting"));
        rig.model.advance(Duration::from_millis(1));
        assert_true(&rig, rig.port.read_clock().unwrap());
    }
}

#[test]
fn a_device_without_a_clock_says_so() {
    let rig = Rig::new(Profile::nitro_v4(), Config::new());
    assert_eq!(rig.port.read_clock().unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn hardware_stamps_a_frame_as_it_arrives() {
    let config = Config::new().timestamps(true).rx_ring(256);
    let mut rig = Rig::on(model(Profile::nitro_v5()).quirks(Quirks::all()), config);
    for number in 0..600 {
        let arrived = device_time(&rig);
        let (_, mut packet) = rig.arrival(&frames::numbered(number, 1000));
        packet.prepend(packet.headroom()).unwrap().fill(0xff);
        let stamp = packet.timestamp().unwrap();
        assert_eq!((stamp.time(), stamp.clock()), (arrived, Clock::Hardware));
    }
}

#[test]
fn without_hardware_the_stamp_is_the_systems_and_says_so() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new().timestamps(true));
    let stamp = rig.arrival(&frames::arp()).1.timestamp().unwrap();
    assert_eq!(stamp.clock(), Clock::Software);
    let age = stamp.time().elapsed().unwrap_or_else(|stepped_back| stepped_back.duration());
    assert!(age < Duration::from_secs(600));
}

#[test]
fn timestamps_turn_on_and_off_on_a_running_port() {
    for profile in [Profile::nitro_v4(), Profile::nitro_v5()] {
        let mut rig = Rig::new(profile, Config::new());
        for on in [false, true, false] {
            rig.reconfigure(|config| config.timestamps(on));
            assert_eq!(rig.arrival(&frames::arp()).1.timestamp().is_some(), on);
        }
    }
}
