//! A device that writes random bytes. It can forge frames and mislead the driver into violating its
//! rules, but must cause no panic, hang, access outside a buffer or buffer with two owners. Once
//! the fault is healed the port must work: none of this is a reason to close it.

use std::collections::HashSet;
use std::time::Duration;

use enara::{Batch, Chain, Config, Event, Moderation, Packet, Port, Rule, checksum};
use enara_defs::aenq;
use enara_model::{Fault, Profile, Quirks};
use enara_tests::{Rig, for_each_seed, frames, model, scaled};
use fastrand::Rng;

use crate::counters::post;

fn config(rng: &mut Rng) -> Config {
    let config = Config::new().queues(2).rx_ring(256).tx_ring(256).buffers(900);
    config.timestamps(rng.bool()).interrupts(Moderation::Adaptive)
}

fn rig(seed: u64, rng: &mut Rng) -> Rig {
    let profile = Profile::all()[seed as usize % 5].clone();
    let config = config(rng).tx_timestamps(profile.tx_timestamps && seed.is_multiple_of(2));
    Rig::on(model(profile).seed(seed), config)
}

/// Reads all of each packet, so that Valgrind sees a byte in a free buffer or past its own.
fn inspect<'a>(packets: impl Iterator<Item = &'a Packet>, room: usize) {
    let mut buffers = HashSet::new();
    for packet in packets {
        assert_eq!(packet.headroom() + packet.len() + packet.tailroom(), 120 + room);
        assert!(buffers.insert(packet.as_ptr().addr() - packet.headroom()), "two owners");
        std::hint::black_box((
            packet.to_vec(),
            checksum::is_valid(packet),
            packet.timestamp().map(|stamp| stamp.time()),
        ));
    }
}

fn traffic(rig: &mut Rig, rng: &mut Rng) {
    let (mut batch, mut chain, room) = (Batch::new(), Chain::new(), rig.port.info().buffer_size);
    (0..8)
        .for_each(|_| rig.model.deliver(&frames::of(frames::flow(rng.u32(..)), rng.usize(..1514))));
    for queue in &mut rig.queues {
        let _ = (queue.recv_chain(&mut chain), queue.recv(&mut batch));
        inspect(batch.iter().chain(chain.segments()), room);
        let _ = (queue.send(&mut batch), queue.send_chain(&mut chain), queue.arm());
        batch.clear();
    }
    // Long enough for each fault to count as a first one, which is reset at once.
    rig.model.advance(Duration::from_millis(1100));
    rig.port.tick();
    rig.model.take_sent();
    assert_memory_was_safe(rig);
}

/// Heals the device, and requires the watchdog to have the queues running again with no help.
fn assert_comes_back(rig: &mut Rig) {
    rig.model.heal_all();
    // A false completion is detected only when the true one arrives, so wrap every ring. That also
    // outlasts the longest back-off.
    for _ in 0..20 {
        frames::several(100, 100).iter().for_each(|frame| rig.model.deliver(frame));
        let mut batch = Batch::with_capacity(100);
        for queue in &mut rig.queues {
            queue.recv(&mut batch).expect("the port is open");
            queue.send(&mut batch).expect("the port is open");
            queue.recycle(&mut batch);
        }
        rig.run(Duration::from_millis(500));
    }
    assert_memory_was_safe(rig);
    assert!(!rig.events().iter().any(|event| matches!(event, Event::Closed(_))), "it was given up");
    assert_eq!(rig.tx_rings().len(), rig.port.info().queues, "it is still down");
}

/// A reset clears any other state that the device corrupted.
fn assert_a_reset_puts_all_right(mut rig: Rig) {
    rig.port.reset().unwrap();
    assert_memory_was_safe(&rig);
    rig.queues.clear();
    rig.follow_port();
    let info = rig.port.info();
    assert_eq!((info.link_up, info.queues, info.mtu), (true, 2, 1500));
    rig.assert_echoes();
}

/// Ignores the other rules, which a misled driver cannot avoid violating.
fn assert_memory_was_safe(rig: &Rig) {
    let broken = rig.take_violations();
    let is_unsafe = |rule: &&str| rule.starts_with("dma-") || rule.starts_with("freed-");
    assert!(!broken.iter().any(is_unsafe), "{broken:?}");
}

#[test]
fn random_completions_are_survived() {
    for_each_seed(scaled(5, 100), |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut rig = rig(seed, &mut rng);
        rig.model.inject(Fault::GarbageCompletions);
        (0..200).for_each(|_| traffic(&mut rig, &mut rng));
        assert!(rig.port.stats().device.total_resets > 20);
        assert_comes_back(&mut rig);
        rig.assert_echoes();
        assert_a_reset_puts_all_right(rig);
    });
}

#[test]
fn random_events_are_survived() {
    for_each_seed(scaled(5, 100), |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut rig = rig(seed, &mut rng);
        rig.model.inject(Fault::GarbageEvents);
        for _ in 0..200 {
            let mut event = aenq::Event::new(aenq::Group(rng.u16(..8)), &());
            event.syndrome = rng.u16(..4);
            rng.fill(&mut event.data);
            post(&rig, event);
            traffic(&mut rig, &mut rng);
        }
        assert!(rig.port.stats().device.total_resets > 5);
        assert_comes_back(&mut rig);
        rig.assert_echoes();
        assert_a_reset_puts_all_right(rig);
    });
}

/// The fault comes and goes, or bring-up would seldom get past its first few commands.
#[test]
fn random_admin_replies_are_survived() {
    for_each_seed(scaled(15, 200), |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut rig = rig(seed, &mut rng);
        rig.model.with_device(|device| device.set_quirks(Quirks::LATE_REPLIES));
        for _ in 0..60 {
            let start = rig.model.now() + Duration::from_micros(rng.u64(..800));
            rig.model.with_device(|device| {
                device.inject_at(Fault::GarbageReplies, start);
                device
                    .heal_at(Fault::GarbageReplies, start + Duration::from_micros(rng.u64(1..150)));
            });
            match rng.u8(..5) {
                0 => drop(
                    rig.port.reconfigure(|config| config.rx_ring(256).tx_ring(256 << rng.u8(..2))),
                ),
                1 => drop((
                    rig.port.add_rule(Rule::ipv6(0)).map(|id| rig.port.remove_rule(id)),
                    rig.port.read_clock(),
                )),
                _ => drop(rig.port.reset()),
            }
            rig.port.stats();
            traffic(&mut rig, &mut rng);
        }
        // A plausible wrong reply, such as another queue's doorbell, is undetectable. So no echo is
        // required yet.
        assert_comes_back(&mut rig);
        assert_a_reset_puts_all_right(rig);
    });
}

#[test]
fn opening_a_device_that_talks_nonsense_fails_cleanly() {
    for_each_seed(scaled(20, 500), |seed| {
        let model = model(Profile::all()[seed as usize % 5].clone()).seed(seed).build().unwrap();
        model.inject(Fault::GarbageReplies);
        drop(Port::open_model(&model.clone().into(), config(&mut Rng::with_seed(seed))));
        assert!(model.with_device(|device| device.rx_queues().is_empty()), "it was left stopped");
        model.heal_all();
        model.with_device(|device| device.take_violations());
        Rig::open(model, Config::new()).assert_echoes();
    });
}
