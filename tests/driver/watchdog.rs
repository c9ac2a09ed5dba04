//! Faults are noticed, the device is reset with the right reason, and everything is put back.

use std::time::{Duration, Instant};

use enara::model::Model;
use enara::{Batch, Config, ErrorKind, Event, Moderation, Port, ResetCause, Rule, TxMode};
use enara_defs::aenq::{self, Group};
use enara_defs::feature::Hints;
use enara_model::{Fault, Profile, Quirks};
use enara_tests::{Rig, frames, model};

use crate::counters::post;
use crate::rss::check_predictions;
use crate::sleeping::is_woken;

const SECOND: Duration = Duration::from_secs(1);

/// The reasons that the device was given, after the one that opened it.
pub fn reasons(rig: &Rig) -> Vec<u8> {
    rig.model.with_device(|device| device.resets()).iter().skip(1).map(|reason| reason.0).collect()
}

/// Injects the fault, sends traffic to trigger it, and waits until it must have been detected.
pub fn trigger_fault(rig: &mut Rig, fault: Fault) {
    rig.model.inject(fault);
    let frames = frames::several(4, 500);
    frames.iter().for_each(|frame| rig.model.deliver(frame));
    rig.send(&frames);
    rig.port.stats(); // Only a command finds a fault of the admin queue.
    rig.run(if fault == Fault::LostTxCompletions { 32 } else { 8 } * SECOND);
}

#[test]
fn each_fault_causes_one_reset_with_its_reason_and_counter() {
    use ResetCause::*;
    for (fault, cause, reason, counter) in [
        (Fault::KeepAliveLoss, KeepAliveLost, 1, "wd_expired"),
        (Fault::AdminSilence, AdminTimeout, 2, "admin_to"),
        (Fault::LostTxCompletions, TxStuck, 3, "missing_tx_cmpl"),
        (Fault::BadRxId, BadRxId, 4, "bad_rx_req_id"),
        (Fault::RepeatedRxId, BadRxId, 4, "bad_rx_req_id"),
        (Fault::BadTxId, BadTxId, 5, "bad_tx_req_id"),
        (Fault::RepeatedTxId, BadTxId, 5, "bad_tx_req_id"),
        (Fault::LongRxChain, TooManyRxBuffers, 6, "bad_rx_desc_num"),
        (Fault::BadRxLength, BadRxCompletion, 16, "rx_desc_malformed"),
        (Fault::RepeatedRxFirst, BadRxCompletion, 16, "rx_desc_malformed"),
        (Fault::MalformedRxCompletion, BadRxCompletion, 16, "rx_desc_malformed"),
        (Fault::MalformedTxCompletion, BadTxCompletion, 17, "tx_desc_malformed"),
        (Fault::ResetRequest, DeviceRequest, 19, "device_request_reset"),
        (Fault::RefreshCapabilities, DeviceRequest, 0, "device_request_reset"),
    ] {
        let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
        trigger_fault(&mut rig, fault);
        assert_eq!((rig.resets(), reasons(&rig)), (vec![cause], vec![reason]), "{fault}");
        let stats = rig.port.stats().device;
        assert!(stats.total_resets == 1 && stats.iter().any(|named| named == (counter, 1)));
        rig.assert_echoes();
    }
}

#[test]
fn an_older_device_gets_the_generic_reason_and_its_spare_bits_mean_nothing() {
    let mut rig = Rig::new(Profile::nitro_v3(), Config::new());
    trigger_fault(&mut rig, Fault::MalformedRxCompletion);
    trigger_fault(&mut rig, Fault::MalformedTxCompletion);
    trigger_fault(&mut rig, Fault::ResetRequest);
    rig.port.reset().unwrap();
    assert_eq!(reasons(&rig), [13, 12]);
}

#[test]
fn a_healthy_device_is_never_reset() {
    for profile in Profile::all() {
        let mut rig = Rig::on(model(profile).quirks(Quirks::all()), Config::new());
        for _ in 0..20 {
            rig.send(&frames::several(5, 500));
            rig.run(SECOND);
        }
        rig.model.advance(600 * SECOND); // The whole process was stopped.
        rig.run(10 * SECOND);
        assert_eq!(reasons(&rig), [0u8; 0]);
    }
}

#[test]
fn a_pause_in_the_admin_queue_resets_nothing_that_was_not_waiting_for_it() {
    let mut rig = Rig::new(Profile::nitro_v5(), Config::new());
    rig.model.inject(Fault::LateAdminReplies);
    rig.run(20 * SECOND);
    assert_eq!(rig.resets(), []);
}

#[test]
fn a_few_late_completions_are_borne_but_not_waited_for_without_end() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
    for (seconds, resets) in [(20, vec![]), (32, vec![ResetCause::TxStuck])] {
        rig.model.inject(Fault::LostTxCompletions);
        rig.send(&frames::several(1, 500));
        rig.run(seconds * SECOND);
        rig.model.heal_all();
        assert_eq!((rig.resets(), rig.queues[0].poll_sent().unwrap()), (resets, 0));
    }
}

#[test]
fn an_rx_ring_that_the_device_no_longer_fills_is_reset() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new().queues(2));
    rig.model.inject(Fault::StuckRx);
    for _ in 0..20 {
        rig.model.deliver(&frames::arp());
        rig.run(SECOND / 2);
    }
    assert_eq!(rig.resets(), [ResetCause::RxStuck]);
    rig.assert_echoes();
}

#[test]
fn overruns_that_the_program_causes_reset_nothing() {
    for receives in [true, false] {
        let mut rig = Rig::new(Profile::nitro_v4(), Config::new().queues(2).rx_ring(256));
        for _ in 0..40 {
            (0..300).for_each(|_| rig.model.deliver(&frames::arp()));
            rig.model.advance(SECOND / 2);
            if receives {
                rig.receive();
            }
            rig.port.tick();
            rig.queues.iter_mut().for_each(|queue| _ = queue.poll_sent().unwrap());
        }
        assert!(rig.port.stats().device.rx_overruns > 1000);
        assert_eq!(rig.resets(), []);
    }
}

#[test]
fn hints_move_or_lift_the_keep_alive_timeout() {
    for (keep_alive_ms, seconds) in
        [(0, Some(6)), (1, Some(2)), (9000, Some(9)), (Hints::NEVER, None)]
    {
        let hints = Hints { keep_alive_ms, ..Hints::default() };
        let event = aenq::Event {
            syndrome: aenq::Event::UPDATE_HINTS,
            ..aenq::Event::new(Group::NOTIFICATION, &hints)
        };
        let told = Rig::new(Profile::nitro_v4(), Config::new());
        post(&told, event);
        let asked = Rig::new(Profile { hints: Some(hints), ..Profile::nitro_v4() }, Config::new());
        for mut rig in [told, asked] {
            rig.model.inject(Fault::KeepAliveLoss);
            rig.run(SECOND / 2);
            let reset_after = (1..20).find(|_| {
                rig.run(SECOND);
                !rig.resets().is_empty()
            });
            assert_eq!(reset_after, seconds);
        }
    }
}

#[test]
fn a_reset_restores_every_setting() {
    let config =
        Config::new().queues(3).mtu(4000).rx_ring(512).tx_ring(256).tx_mode(TxMode::Llq128);
    let config = config.rss_key([0x5b; 40]).rss_table([2, 0, 0, 1, 2]).timestamps(true);
    let mut rig = Rig::new(Profile::nitro_v6(), config.interrupts(Moderation::Immediate));
    rig.port.add_rule(Rule::ipv6(1)).unwrap();
    let device = |rig: &Rig| {
        let rings = [rig.rx_rings(), rig.tx_rings()].concat().into_iter();
        let shapes = rings.map(|ring| (ring.depth, ring.vector, ring.llq_entry_bytes));
        (shapes.collect::<Vec<_>>(), rig.port.info())
    };
    let (before, frame) = (device(&rig), frames::numbered(1, 4000));
    let (_, held) = rig.arrival(&frame);

    trigger_fault(&mut rig, Fault::KeepAliveLoss);
    assert_eq!((device(&rig), reasons(&rig)), (before, vec![1]));
    assert_eq!(check_predictions(&mut rig, 50), 100);
    assert!(rig.queues[2].arm().unwrap());
    let reaches_2 = |flow: &_| rig.port.predictor().queue(*flow) == Ok(2);
    rig.model.deliver(&frames::of((0..).map(frames::flow).find(reaches_2).unwrap(), 90));
    assert!(is_woken(&rig.queues[2]));
    assert_eq!(rig.receive()[0].1.timestamp().unwrap().clock(), enara::Clock::Hardware);
    rig.wire();
    assert_eq!(rig.transmit(held), Ok(frame));
    rig.assert_echoes();
}

#[test]
fn a_reset_that_is_ignored_or_sticks_is_tried_again() {
    for fault in [Fault::FailedReset, Fault::StuckReset] {
        let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
        rig.events();
        rig.model.inject(fault);
        trigger_fault(&mut rig, Fault::ResetRequest);
        let events = rig.events();
        assert!(matches!(events[..], [Event::ResetFailed(_), Event::Reset { .. }]), "{events:?}");
        rig.assert_echoes();
    }
}

#[test]
fn failed_resets_back_off_and_in_the_end_the_port_closes() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
    (0..100).for_each(|_| rig.model.inject(Fault::RefusedQueue));
    rig.model.inject(Fault::ResetRequest);
    let mut attempts = Vec::new();
    while rig.model.now() < 200 * SECOND {
        rig.run(Duration::from_nanos(1));
        if rig.port.stats().device.reset_fail > attempts.len() as u64 {
            attempts.push(rig.model.now());
        }
    }
    let waits: Vec<_> =
        attempts.windows(2).map(|pair| (pair[1] - pair[0]).as_millis() / 50).collect();
    assert_eq!((attempts.len(), &waits[..9]), (30, &[1, 2, 4, 8, 16, 32, 64, 100, 100][..]));
    assert!(matches!(rig.events().last(), Some(Event::Closed(_))));
    assert_eq!(rig.queues[0].recv(&mut Batch::new()).unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn a_device_that_fails_again_at_once_is_not_reset_in_a_tight_loop() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
    while rig.model.now() < 20 * SECOND {
        rig.model.inject(Fault::BadTxId);
        let packet = rig.packet(&frames::arp());
        let _ = rig.transmit(packet);
        rig.run(Duration::from_nanos(1));
    }
    assert!((5..15).contains(&reasons(&rig).len()), "{:?}", reasons(&rig));
}

#[test]
fn a_gone_device_gives_errors_and_what_it_held_is_leaked() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new().rx_ring(256));
    let held = rig.packet(&frames::arp());
    trigger_fault(&mut rig, Fault::Gone);
    assert!(
        matches!(rig.events().last(), Some(Event::Closed(error)) if error.kind() == ErrorKind::Gone)
    );
    assert_eq!(rig.queues[0].recv(&mut Batch::new()).unwrap_err().kind(), ErrorKind::Gone);
    assert_eq!(rig.port.reset().unwrap_err().kind(), ErrorKind::Gone);
    let model = rig.model.clone();
    assert_eq!(
        Port::open_model(&model.clone().into(), Config::new()).unwrap_err().kind(),
        ErrorKind::Gone
    );
    assert_eq!(held[..], frames::arp());
    drop(held);
    assert_eq!(rig.into_leaked(), 255 + 4, "the Rx ring's buffers and the unsent packets'");

    // It comes back and uses those buffers, which is why they were leaked.
    model.heal_all();
    model.deliver(&frames::arp());
    assert_eq!((model.take_sent().len(), model.violations()), (4, vec![]));
    Rig::open(model, Config::new()).assert_echoes();
}

#[test]
fn a_moment_of_all_ones_does_not_end_a_long_recovery() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
    rig.model.inject(Fault::Stall);
    (0..3).for_each(|_| _ = rig.port.reset().unwrap_err());
    rig.model.inject(Fault::Gone);
    assert_eq!(rig.port.reset().unwrap_err().kind(), ErrorKind::Gone);
    rig.model.heal_all();
    rig.run(2 * SECOND);
    rig.assert_echoes();
}

#[test]
fn closing_leaks_if_the_device_does_not_confirm() {
    let rig = Rig::new(Profile::nitro_v4(), Config::new().rx_ring(256));
    rig.model.inject(Fault::Stall);
    assert_eq!(rig.port.close().unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(rig.into_leaked(), 255);
}

#[test]
fn a_device_that_comes_back_as_another_closes_the_port() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
    rig.model.inject(Fault::ChangedMac);
    trigger_fault(&mut rig, Fault::ResetRequest);
    let error = rig.queues[0].recv(&mut Batch::new()).unwrap_err();
    assert!(error.to_string().contains("another MAC address"), "{error}");
}

#[test]
fn the_watchdogs_own_thread_recovers_in_real_time() {
    let model = Model::builder().keep_sent().lossless().build().unwrap();
    let port = Port::open_model(&model, Config::new().interrupts(Moderation::Immediate)).unwrap();
    let (mut queue, mut batch) = (port.take_queue(0).unwrap(), Batch::new());
    model.inject(Fault::BadRxId);
    let deadline = Instant::now() + 60 * SECOND;
    while batch.is_empty() {
        assert!(Instant::now() < deadline);
        model.deliver(&frames::arp());
        queue.wait(Duration::ZERO, SECOND / 20).unwrap();
        queue.recv(&mut batch).unwrap();
    }
    port.close().unwrap();
    assert_eq!((port.stats().device.bad_rx_req_id, model.violations()), (1, vec![]));
}
