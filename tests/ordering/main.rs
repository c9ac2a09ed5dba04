//! Checks barriers in a trace of the driver's accesses, since no one machine exposes every missing
//! barrier.

use std::time::Duration;

use enara::{Config, Fencing, Moderation, Packet, TxMode};
use enara_hal::trace::{self, Access};
use enara_model::{Profile, Quirks, ordering};
use enara_tests::{Rig, frames, model};

/// A port's whole life: bring-up, every kind of traffic, events, the clock, a resize and a reset.
fn life(profile: Profile, config: Config) -> Vec<Access> {
    trace::capture(|| {
        let config = config.interrupts(Moderation::Immediate).tx_ring(256).rx_ring(256);
        let mut rig = Rig::on(model(profile).quirks(Quirks::all()), config);
        for _ in 0..12 {
            rig.assert_echoes();
            rig.queues[0].arm().unwrap();
            for (flow, len) in [(frames::flow(1), 60), (frames::tcp(frames::flow(2)), 500)] {
                let frame = frames::of(flow, len);
                let mut batch = rig.batch(&vec![frames::without_checksums(&frame); 3]);
                batch.iter_mut().for_each(Packet::request_checksums);
                rig.queues[0].send(&mut batch).unwrap();
                assert_eq!(rig.wire(), vec![frame; 3]);
            }
            let frame = frames::numbered(1, 1500);
            let mut chain = rig.chain(frame.chunks(100));
            assert_eq!(rig.transmit_chain(&mut chain), Ok(vec![frame]));
        }
        rig.run(Duration::from_secs(2));
        assert_eq!(rig.port.read_clock().is_ok(), rig.port.info().hardware_clock);
        rig.reconfigure(|config| config.rx_ring(512).timestamps(true));
        rig.port.reset().unwrap();
        rig.assert_echoes();
    })
}

fn setups() -> impl Iterator<Item = (Profile, Config)> {
    let narrow = Config::new().tx_mode(TxMode::Llq128);
    Profile::all().into_iter().map(|profile| (profile, Config::new())).chain([
        (Profile::nitro_v3(), Config::new().tx_mode(TxMode::Llq256)),
        (Profile::nitro_v4(), narrow.clone()),
        (Profile::nitro_v4(), narrow.fencing(Fencing::PerEntry)),
    ])
}

fn count(trace: &[Access], wanted: Access) -> usize {
    trace.iter().filter(|&&access| access == wanted).count()
}

#[test]
fn every_barrier_is_in_place() {
    for (profile, config) in setups() {
        assert_eq!(ordering::check(&life(profile, config)), []);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_cpu_without_avx2_sends_the_same_with_sse2() {
    let widest = |trace: &[Access]| {
        let width =
            |access: &Access| if let Access::LlqStore { len, .. } = *access { len } else { 0 };
        trace.iter().map(width).max()
    };
    for (profile, config) in setups().filter(|(profile, _)| profile.llq.is_some()) {
        let trace = trace::without_avx2(|| life(profile, config));
        assert_eq!((ordering::check(&trace), widest(&trace)), (vec![], Some(16)));
    }
    let usual = if enara_hal::llq::Avx2::detect().is_some() { 32 } else { 16 };
    assert_eq!(widest(&life(Profile::nitro_v4(), Config::new())), Some(usual));
}

/// Amazon's Linux driver lacked barriers before r1.6.0, and iPXE before 0ae5e25de.
#[test]
fn removing_any_one_kind_of_barrier_is_caught() {
    let trace = life(Profile::nitro_v5(), Config::new());
    for (barrier, rule) in [
        (Access::WriteBarrier, "missing-write-barrier"),
        (Access::WriteCombinedBarrier, "missing-llq-barrier"),
        (Access::ReadBarrier, "missing-read-barrier"),
        (Access::FullBarrier, "missing-full-barrier"),
    ] {
        let without: Vec<_> = trace.iter().copied().filter(|&access| access != barrier).collect();
        let violations = ordering::check(&without);
        assert!(violations.iter().any(|violation| violation.rule.name() == rule), "{rule}");
    }
}

#[test]
fn no_entry_can_overtake_the_doorbell_that_ends_the_burst_before() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
    let mut trace = trace::capture(|| rig.send(&frames::several(32, 64)));
    assert_eq!(ordering::check(&trace), []);
    trace.retain(|&access| access != Access::WriteBarrier);
    assert_eq!(ordering::check(&trace)[0].rule.name(), "missing-llq-barrier");
}

#[test]
fn there_is_one_fence_for_each_doorbell_or_for_each_entry_too() {
    for (fencing, fences) in [(Fencing::PerDoorbell, 4), (Fencing::PerEntry, 4 + 32)] {
        let mut rig = Rig::new(Profile::nitro_v4(), Config::new().fencing(fencing));
        let trace = trace::capture(|| rig.send(&frames::several(32, 64)));
        assert_eq!(count(&trace, Access::Doorbell), 4);
        assert_eq!(count(&trace, Access::WriteCombinedBarrier), fences);
        assert_eq!(count(&trace, Access::FullBarrier), 0);
    }
}
