//! Reassembly, and its bounds.

use std::time::Duration;

use crate::bench::{Bench, PAIRS, PORT, WAYS, Way, data, fragment, fragments, ip, udp};

#[test]
fn datagrams_of_any_size_are_reassembled_in_any_order() {
    for (seed, way) in (0..).zip(WAYS) {
        let (mut bench, mut random) = (Bench::new(way), fastrand::Rng::with_seed(seed));
        bench.join("239.1.1.1");
        let group = [PAIRS[0][0], "239.1.1.1"];
        let (mut frames, mut sent) = (Vec::new(), Vec::new());
        for (pair, longest) in [(PAIRS[0], 65_507), (PAIRS[1], 65_527), (group, 3000)] {
            for id in 0..12 {
                let len = if id == 0 { longest } else { random.usize(1..6000) };
                let payload = data(random.u64(..), len);
                let size = if id == 0 { 1448 } else { 8 * random.usize(8..=181) };
                frames.extend(fragments(&udp(pair, PORT, &payload), id, size));
                sent.push((ip(pair[1]), payload));
            }
        }
        random.shuffle(&mut frames);
        let mut received = bench.receive(&frames);
        received.sort();
        sent.sort();
        assert!(received == sent, "{way:?}");
        bench.run_for(6);
        assert_eq!(bench.losses(), []);
    }
}

#[test]
fn a_reassembled_datagram_keeps_its_place_and_its_source() {
    for (way, pair) in WAYS.into_iter().flat_map(|way| PAIRS.map(|pair| (way, pair))) {
        let mut bench = Bench::new(way);
        let [first, long, last] = [1, 2000, 3].map(|len| udp(pair, PORT, &data(0, len)));
        for frame in [vec![first], fragments(&long, 1, 1000), vec![last]].concat() {
            bench.model.deliver(&frame);
        }
        bench.model.advance(Duration::from_millis(1));
        let mut seen = Vec::new();
        bench.poll(|it| seen.push((it.source(), it.destination().port(), it.payload().len())));
        assert_eq!(seen, [1, 2000, 3].map(|len| ((ip(pair[0]), 5).into(), PORT, len)));
    }
}

#[test]
fn a_duplicate_is_ignored_and_any_other_overlap_refuses_the_datagram() {
    for pair in PAIRS {
        let [whole, other, longer, shorter] = [(1, 56), (2, 56), (1, 80), (1, 16)]
            .map(|(seed, len)| udp(pair, PORT, &data(seed, len)));
        let outcome = |intruder: Vec<u8>| {
            let (mut bench, mut frames) = (Bench::new(Way::Host), fragments(&whole, 1, 16));
            frames.swap(1, 3); // Bytes 0 to 16 and 48 to 64 come first.
            frames.insert(2, intruder);
            let count = bench.receive(&frames).len();
            bench.run_for(6);
            (count, bench.losses())
        };
        assert_eq!(outcome(fragment(&whole, 1, 0, 16)), (1, vec![]));
        for intruder in [
            fragment(&other, 1, 0, 16),
            fragment(&whole, 1, 8, 16),
            fragment(&whole, 1, 16, 13),
            fragment(&whole, 1, 16, 0),
            fragment(&longer, 1, 64, 8),
            fragment(&shorter, 1, 16, 8),
        ] {
            assert_eq!(outcome(intruder), (0, vec![("rx_frag_errors", 1)]));
        }
    }
}

#[test]
fn a_datagram_too_long_for_ip_or_with_a_bad_checksum_is_refused() {
    for pair in PAIRS {
        let mut bench = Bench::new(Way::Host);
        let mut whole = udp(pair, PORT, &data(0, 100));
        *whole.last_mut().unwrap() ^= 1;
        let mut frames = fragments(&whole, 1, 64);
        whole.resize(70_000, 0);
        frames.push(fragment(&whole, 2, 65_528, 8));
        assert_eq!(bench.receive(&frames), []);
        assert_eq!(bench.losses(), [("rx_udp_errors", 1), ("rx_frag_errors", 1)]);
    }
}

#[test]
fn an_identification_can_be_reused_before_its_datagram_is_read() {
    for way in WAYS {
        let frames = [1, 2].map(|byte| fragments(&udp(PAIRS[0], PORT, &[byte; 20]), 0, 16));
        let expected = [1, 2].map(|byte| (ip(PAIRS[0][1]), vec![byte; 20]));
        assert_eq!(Bench::new(way).receive(&frames.concat()), expected, "{way:?}");
    }
}

#[test]
fn an_atomic_fragment_is_kept_apart() {
    let mut bench = Bench::new(Way::Host);
    let mut frames = fragments(&udp(PAIRS[1], PORT, &[1; 20]), 7, 16);
    frames.insert(1, fragment(&udp(PAIRS[1], PORT, &[2]), 7, 0, 16));
    let payloads: Vec<_> = bench.receive(&frames).into_iter().map(|it| it.1).collect();
    assert_eq!(payloads, [vec![2], vec![1; 20]]);
}

#[test]
fn a_missing_fragment_is_waited_for_five_seconds() {
    for way in WAYS {
        let mut bench = Bench::new(way);
        let [early, late] = [1, 2].map(|id| fragments(&udp(PAIRS[0], PORT, &[9; 20]), id, 16));
        bench.receive(&[early[0].clone(), late[0].clone()]);
        bench.run_for(4);
        assert_eq!(bench.receive(&early[1..]).len(), 1);
        bench.run_for(2);
        assert_eq!(bench.losses(), [("rx_frag_timeouts", 1)]);
        assert_eq!(bench.with_host(|host, queue| host.poll_delay(queue)), None);
        assert_eq!(bench.receive(&late[1..]), []);
    }
}

#[test]
fn a_flood_from_one_sender_costs_only_that_sender() {
    let mut bench = Bench::new(Way::Host);
    let whole = udp(["192.0.2.66", "192.0.2.1"], PORT, &[6; 20]);
    let flood =
        |from: u16| Vec::from_iter((from..from + 500).map(|id| fragment(&whole, id, 0, 16)));
    let honest =
        Vec::from_iter((0..30).map(|id| fragments(&udp(PAIRS[0], PORT, &[1; 20]), id, 16)));
    let [firsts, lasts] = [0, 1].map(|at| Vec::from_iter(honest.iter().map(|it| it[at].clone())));
    assert_eq!(bench.receive(&[flood(0), firsts, flood(500), lasts].concat()).len(), 30);
    bench.run_for(6);
    assert_eq!(bench.losses(), [("rx_frag_timeouts", 34), ("rx_frag_evictions", 966)]);
}

#[test]
fn reassembly_allocates_nothing() {
    for way in WAYS {
        let mut bench = Bench::new(way);
        for frame in fragments(&udp(PAIRS[0], PORT, &data(0, 20_000)), 1, 1480) {
            bench.model.deliver(&frame);
        }
        bench.model.advance(Duration::from_millis(1));
        let mut len = 0;
        let heap = allocation_counter::measure(|| bench.poll(|it| len = it.payload().len()));
        assert_eq!((len, heap.count_total), (20_000, 0), "{way:?}");
    }
}
