//! The times at which sent frames left.

use std::collections::BTreeMap;
use std::iter;
use std::time::{Duration, SystemTime};

use enara::{Clock, Config, ErrorKind, Port, ResetCause, TxMode};
use enara_model::{Fault, Profile, Quirks};
use enara_tests::{Rig, frames, model};

use crate::clock::device_time;
use crate::watchdog::trigger_fault;

fn stamped() -> Config {
    Config::new().tx_timestamps(true).tx_ring(256)
}

fn stamps(rig: &mut Rig) -> Vec<(u64, SystemTime)> {
    iter::from_fn(|| rig.queues[0].next_tx_timestamp()).map(|it| (it.number, it.time)).collect()
}

fn numbers(rig: &mut Rig) -> Vec<u64> {
    stamps(rig).into_iter().map(|(number, _)| number).collect()
}

#[test]
fn each_frame_has_its_own_time_however_it_is_sent() {
    let profile = Profile { host_tx: true, ..Profile::nitro_v6() };
    for mode in [TxMode::Llq128, TxMode::Llq256, TxMode::Host] {
        let mut rig = Rig::new(profile.clone(), stamped().tx_mode(mode));
        let mut expected = Vec::new();
        for round in 0..200 {
            rig.model.advance(Duration::from_micros(3));
            let (len, burst) = ([60, 200, 1514][round % 3], round % 5);
            rig.send(&frames::several(burst, len));
            let mut chain = rig.chain(frames::numbered(0, 1200).chunks(200));
            assert_eq!(rig.queues[0].send_chain(&mut chain).unwrap().count(), 1);
            expected.extend(iter::repeat_n(device_time(&rig), burst + 1));
        }
        assert_eq!(stamps(&mut rig), (0..).zip(expected).collect::<Vec<_>>(), "{mode:?}");
        assert_eq!(rig.queues[0].poll_sent().unwrap(), 0);
    }
}

#[test]
fn completions_out_of_order_keep_their_frames_times() {
    let quirks = Quirks::REORDERED_TX | Quirks::LATE_TX;
    let mut rig = Rig::on(model(Profile::nitro_v6()).quirks(quirks), stamped());
    let (mut left, mut seen) = (BTreeMap::new(), Vec::new());
    let step = Duration::from_micros(5);
    for round in 0..1100 {
        if round < 1000 {
            rig.send(&[frames::numbered(round, 400)]);
        }
        rig.model.advance(step);
        for frame in rig.model.take_sent() {
            left.insert(frames::number_of(&frame).unwrap(), device_time(&rig));
        }
        seen.extend(stamps(&mut rig));
    }
    assert!(!seen.is_sorted_by_key(|&(number, _)| number));
    seen.sort();
    assert!(seen.iter().map(|&(number, _)| number).eq(0..1000));
    for (number, time) in seen {
        assert!((left[&number] - step..=left[&number]).contains(&time), "frame {number}");
    }
}

#[test]
fn unread_timestamps_outlast_a_reset_and_numbers_go_on_past_lost_frames() {
    let mut rig = Rig::new(Profile::nitro_v6(), stamped());
    rig.send(&frames::several(2, 500));
    rig.model.inject(Fault::LostTxCompletions);
    rig.send(&frames::several(3, 500));
    rig.port.reset().unwrap();
    rig.send(&frames::several(1, 500));
    rig.reconfigure(|config| config.tx_ring(512));
    rig.send(&frames::several(1, 500));
    assert_eq!(numbers(&mut rig), [0, 1, 5, 6]);
    assert_eq!(rig.queues[0].stats().tx_abandoned, 3);
}

#[test]
fn only_the_last_2048_wait_to_be_read() {
    let mut rig = Rig::new(Profile::nitro_v6(), stamped());
    let burst = frames::several(100, 60);
    (0..25).for_each(|_| rig.send(&burst));
    assert!(numbers(&mut rig).into_iter().eq(2500 - 2048..2500));
}

#[test]
fn each_direction_turns_on_and_off_by_itself() {
    let mut rig = Rig::new(Profile::nitro_v6(), Config::new());
    for (number, (tx, rx)) in
        (0..).zip([(false, true), (true, true), (true, false), (false, false)])
    {
        rig.reconfigure(|config| config.tx_timestamps(tx).timestamps(rx));
        rig.send(&[frames::arp()]);
        assert_eq!(numbers(&mut rig), Vec::from_iter(tx.then_some(number)));
        let clock = rig.arrival(&frames::arp()).1.timestamp().map(|stamp| stamp.clock());
        assert_eq!(clock, rx.then_some(Clock::Hardware));
    }
}

#[test]
fn bad_completions_still_reset_the_device() {
    for (fault, cause) in [
        (Fault::BadTxId, ResetCause::BadTxId),
        (Fault::RepeatedTxId, ResetCause::BadTxId),
        (Fault::MalformedTxCompletion, ResetCause::BadTxCompletion),
        (Fault::LostTxCompletions, ResetCause::TxStuck),
    ] {
        let mut rig = Rig::new(Profile::nitro_v6(), stamped());
        trigger_fault(&mut rig, fault);
        assert_eq!(rig.resets(), [cause], "{fault}");
        assert!(numbers(&mut rig).is_sorted_by(|earlier, later| earlier < later));
        rig.assert_echoes();
    }
}

#[test]
fn a_device_that_stamps_only_what_it_receives_refuses() {
    let error = Port::open("model:nitro-v5", stamped()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}
