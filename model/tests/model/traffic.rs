//! Packets go out and come in, on every profile and under every quirk.

use std::collections::BTreeSet;
use std::time::Duration;

use enara_defs::feature::{EntrySize, FeatureId, Mtu};
use enara_defs::io::{RxCompletion, rx_done, tx_done};
use enara_model::{Model, Profile, Quirks};

use crate::driver::{BASE, Driver, MOMENT, bench};
use crate::frames::{V4, V6, udp};

fn jumbo(builder: enara_model::Builder) -> Driver {
    let mut driver = Driver::new(builder);
    driver.set(FeatureId::MTU, &Mtu { mtu: 9001 });
    driver
}

#[test]
fn every_profile_sends_and_receives_exact_frames() {
    for profile in Profile::all() {
        let mut driver = jumbo(bench(profile));
        let (mut tx, mut rx) = (driver.tx(32), driver.rx(16));
        for (len, buffers) in [(0, 1), (18, 1), (54, 1), (182, 1), (183, 1), (1400, 3), (8973, 16)]
        {
            let frame = udp(V4, len);
            driver.send_with(&mut tx, &frame, buffers, |_| ());
            driver.model.deliver(&frame);
            assert_eq!(driver.model.take_sent(), [&frame[..]]);
            assert_eq!(driver.receive(&mut rx), [frame]);
            assert_eq!(driver.tx_completions(&mut tx).len(), 1);
        }
        driver.assert_clean();
    }
}

#[test]
fn each_placement_of_the_tx_ring_runs_past_the_doorbell_wrap() {
    for entry_size in [None, Some(EntrySize::BYTES_128), Some(EntrySize::BYTES_256)] {
        let mut driver = Driver::new(bench(Profile::nitro_v3()));
        driver.llq = None;
        entry_size.into_iter().for_each(|size| driver.set_llq(size));
        let (mut tx, frame) = (driver.tx(16), udp(V6, 300));
        // Three slots in an LLQ of narrow entries, so packets straddle the end of the ring.
        for _ in 0..33_000 {
            driver.send_with(&mut tx, &frame, 10, |_| ());
            assert_eq!(driver.model.take_sent(), [&frame[..]]);
        }
        driver.assert_clean();
    }
}

/// Sends and receives bursts, checks every byte, and returns the completions that were seen at
/// once and those that came later.
fn exercise(quirks: Quirks, seed: u64) -> [(Vec<u32>, Vec<RxCompletion>); 2] {
    let mut driver = jumbo(bench(Profile::nitro_v4()).quirks(quirks).seed(seed));
    let (mut tx, mut rx) = (driver.tx(16), driver.rx(64));
    let mut seen = [(vec![], vec![]), (vec![], vec![])];
    for round in 0..100 {
        let frames = [10, 300, 1400, 2006, 5000].map(|len| udp(V4, len + round));
        for frame in &frames {
            let packet = driver.packet(&mut tx, frame, 1);
            driver.push(&mut tx, &packet);
            driver.model.deliver(frame);
        }
        driver.ring_doorbell(&tx);
        let (mut ids, mut completions) = (BTreeSet::new(), Vec::new());
        for (tx_seen, rx_seen) in &mut seen {
            for done in driver.tx_completions(&mut tx) {
                ids.insert(tx_done::ID.get(done.status));
                tx_seen.push(tx_done::ID.get(done.status));
            }
            let new = driver.rx_completions(&mut rx);
            rx_seen.extend(&new);
            completions.extend(new);
            driver.model.advance(MOMENT);
        }
        assert_eq!(ids.len(), frames.len());
        assert_eq!(driver.model.take_sent(), frames);
        assert_eq!(driver.join(&mut rx, &completions), frames);
    }
    driver.assert_clean();
    seen
}

#[test]
fn each_data_path_quirk_shows_only_when_asked_for_and_loses_nothing() {
    type Seen = [(Vec<u32>, Vec<RxCompletion>); 2];
    type Sign = fn(&Seen) -> bool;
    fn any_rx(seen: &Seen, mask: u32, value: u32) -> bool {
        seen[0].1.iter().any(|done| done.status & mask == value)
    }
    const LAST: u32 = rx_done::LAST;
    let signs: [(Quirks, Sign); _] = [
        (Quirks::REORDERED_TX, |seen| seen[0].0.windows(2).any(|id| id[1] != (id[0] + 1) % 16)),
        (Quirks::REORDERED_RX, |seen| seen[0].1.windows(2).any(|c| c[1].id != (c[0].id + 1) % 63)),
        (Quirks::LATE_TX, |seen| !seen[1].0.is_empty()),
        (Quirks::LATE_RX, |seen| !seen[1].1.is_empty()),
        (Quirks::HALF_VISIBLE_CHAINS, |seen| {
            seen[1].1.first().is_some_and(|done| done.status & rx_done::FIRST == 0)
        }),
        (Quirks::EMPTY_TAILS, |seen| seen[0].1.iter().any(|done| done.len == 0)),
        (Quirks::RX_OFFSETS, |seen| {
            seen[0].1.iter().any(|done| done.status & rx_done::FIRST != 0 && done.offset != 0)
        }),
        (Quirks::SPLIT_FRAMES, |seen| {
            seen[0].1.iter().any(|done| done.status & LAST == 0 && done.len < 2048)
        }),
        (Quirks::FALSE_CHECKSUM_ERRORS, |seen| {
            any_rx(seen, LAST | rx_done::L4_ERROR, LAST | rx_done::L4_ERROR)
        }),
        (Quirks::UNCHECKED_CHECKSUMS, |seen| any_rx(seen, LAST | rx_done::L4_CHECKED, LAST)),
    ];
    let plain = exercise(Quirks::empty(), 1);
    for (quirk, shows) in signs {
        assert!(!shows(&plain), "{quirk:?} shows unasked");
        assert!(shows(&exercise(quirk, 1)), "{quirk:?} does not show");
    }
}

#[test]
fn a_seed_decides_all_quirks_together() {
    assert_eq!(exercise(Quirks::all(), 7), exercise(Quirks::all(), 7));
    assert_ne!(exercise(Quirks::all(), 7), exercise(Quirks::all(), 8));
}

#[test]
fn an_empty_ring_is_a_drop_or_an_overrun_or_goes_uncounted() {
    for (profile, quirks, expected) in [
        (Profile::nitro_v3(), Quirks::empty(), (2, 0)),
        (Profile::nitro_v4(), Quirks::empty(), (0, 2)),
        (Profile::nitro_v4(), Quirks::UNCOUNTED_DROPS, (0, 0)),
    ] {
        let mut driver = Driver::new(bench(profile).quirks(quirks).quirk_odds(1));
        let mut rx = driver.rx(4);
        (0..5).for_each(|_| driver.model.deliver(&udp(V4, 18)));
        assert_eq!(driver.receive(&mut rx).len(), 3);
        let counters = driver.model.with_device(|device| device.counters());
        assert_eq!((counters.rx_drops, counters.rx_overruns), expected);
    }
}

#[test]
fn a_lossless_wire_waits_for_buffers() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()).lossless());
    let mut rx = driver.rx(4);
    let frames: Vec<_> = (0..10).map(|len| udp(V4, len)).collect();
    frames.iter().for_each(|frame| driver.model.deliver(frame));
    assert_eq!((0..4).flat_map(|_| driver.receive(&mut rx)).collect::<Vec<_>>(), frames);
}

#[test]
fn a_frame_over_the_mtu_is_not_received() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()));
    let mut rx = driver.rx(4);
    [1473, 1472].into_iter().for_each(|len| driver.model.deliver(&udp(V4, len)));
    assert_eq!(driver.receive(&mut rx), [udp(V4, 1472)]);
}

#[test]
fn with_mapped_doorbells_packets_move_only_in_a_step() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()).mapped_doorbells());
    let (mut tx, mut rx, frame) = (driver.tx(16), driver.rx(16), udp(V4, 18));
    driver.send(&mut tx, &frame);
    driver.model.deliver(&frame);
    driver.model.advance(Duration::from_millis(1));
    assert_eq!((driver.model.take_sent(), driver.receive(&mut rx)), (vec![], vec![]));

    driver.model.step();
    let buffer = (driver.rx_descriptor(&rx, 0).address.get() - BASE) as usize;
    let buffer = driver.memory.as_ptr().addr().get() + buffer;
    let written = driver.model.written_in_last_step();
    assert_eq!(written.iter().map(ExactSizeIterator::len).collect::<Vec<_>>(), [8, 60, 16]);
    assert_eq!(written[1].start, buffer);
    assert_eq!(driver.model.take_sent(), [&frame[..]]);
    assert_eq!(driver.receive(&mut rx), [frame]);

    driver.model.step();
    assert_eq!(driver.model.written_in_last_step(), []);
    driver.assert_clean();
}

#[test]
fn both_ends_of_a_pair_can_send_at_once() {
    let end = || Model::builder().lossless();
    let ends = <[Model; 2]>::from(end().join(end()).unwrap()).map(|model| {
        let mut driver = Driver::attach(model).started();
        (driver.tx(16), driver.rx(16), driver)
    });
    let macs = ends.each_ref().map(|(.., driver)| driver.model.with_device(|device| device.mac()));
    assert_ne!(macs[0], macs[1]);
    let frames: Vec<_> = (0..1000).map(|len| udp(V4, len)).collect();
    let all_sent = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        for (mut tx, mut rx, driver) in ends {
            let (frames, all_sent) = (&frames, &all_sent);
            scope.spawn(move || {
                let mut received = Vec::new();
                for frame in frames {
                    driver.send(&mut tx, frame);
                    received.extend(driver.receive(&mut rx));
                }
                all_sent.wait();
                frames.iter().for_each(|_| received.extend(driver.receive(&mut rx)));
                assert_eq!(&received, frames);
                driver.assert_clean();
            });
        }
    });
}
