//! Loss, reordering, congestion and small MTUs.

use enara_net::tcp::{Flags, Segment, Settings};

use crate::network::*;

fn path(delay: u64) -> Path {
    Path { delay, ..Path::default() }
}

#[test]
fn an_exchange_is_two_frames() {
    let mut network = Network::quick();
    let ids = network.connect(1);
    network.keeps_log = true;
    (0..1000).for_each(|_| _ = network.exchange(ids));
    assert_eq!(network.log.len(), 2000);
}

#[test]
fn a_dropped_order_costs_milliseconds_even_if_its_probe_is_dropped_too() {
    for stripped in [vec![], vec![SACK_PERMITTED, TIMESTAMPS]] {
        for (drops, most) in [(1, 3 * MS), (2, 8 * MS)] {
            let mut network = Network::new(Path { stripped: stripped.clone(), ..path(50) });
            let ids = network.connect(1);
            network.run_for(SECOND);
            network.drop_next[CLIENT] = drops;
            assert!(network.exchange(ids) < most);
            assert_eq!(network.stats(CLIENT, ids[CLIENT]).timeouts, 0);
        }
    }
}

#[test]
fn probes_are_rare_when_a_peer_is_often_slow_to_acknowledge() {
    for slow_one_in in [1, 3, 10, 100] {
        let mut network = Network::quick();
        let ids = network.connect(1);
        for _ in 0..2000 {
            // As Linux does when its program has no reply yet, but a duplicate is answered at once.
            network.drop_next[SERVER] = (network.rng.u32(..slow_one_in) == 0).into();
            network.write(CLIENT, ids[CLIENT], &[1; 200]);
            network.read(SERVER, ids[SERVER]).unwrap();
            let replied_at = network.now + 40 * MS;
            while network.stacks[CLIENT].unacknowledged(ids[CLIENT]) > 0 && network.now < replied_at
            {
                network.step(replied_at);
            }
            network.write(SERVER, ids[SERVER], &[2]);
            network.read(CLIENT, ids[CLIENT]).unwrap();
        }
        let stats = network.stats(CLIENT, ids[CLIENT]);
        assert!((1..100).contains(&stats.spurious_probes), "1 in {slow_one_in}: {stats:?}");
    }
}

#[test]
fn only_what_was_lost_is_sent_again() {
    for stripped in [vec![], vec![SACK_PERMITTED]] {
        let mut network =
            Network::new(Path { bottleneck: Some((125, SECOND)), stripped, ..path(500) });
        let ids = network.connect(1);
        network.path.loss = 0.01;
        network.transfer(ids, 10 << 20);
        let stats = network.stats(CLIENT, ids[CLIENT]);
        assert!((40..130).contains(&stats.retrans) && stats.timeouts <= 2, "{stats:?}");
    }
}

#[test]
fn reordering_is_learnt_and_not_taken_for_loss() {
    let mut network =
        Network::new(Path { bottleneck: Some((125, SECOND)), jitter: 1500, ..path(1000) });
    let ids = network.connect(1);
    let time = network.transfer(ids, 20 << 20);
    let stats = network.stats(CLIENT, ids[CLIENT]);
    assert!(stats.retrans < 50 && time < 240 * MS, "{time} {stats:?}");
}

#[test]
fn a_bottleneck_is_kept_full_and_ecn_spares_it_losses() {
    let dropped = [false, true].map(|ecn| {
        let path = Path { bottleneck: Some((12, 20 * MS)), ..path(5 * MS) };
        let mut network = Network::with(path, Settings { ecn, ..settings() }, false, 1);
        let ids = network.connect(1);
        network.transfer(ids, 4 << 20);
        let (before, len) = (network.dropped_by_queue, 60 << 20);
        let rate = len as f64 / network.transfer(ids, len) as f64;
        assert!(rate > 0.9 * 12.0 * 1448.0 / 1514.0, "{rate} with ecn={ecn}");
        network.dropped_by_queue - before
    });
    assert!((1..200).contains(&dropped[0]) && dropped[1] == 0, "{dropped:?}");
}

#[test]
fn a_long_path_is_paced() {
    let longest_bursts = [true, false].map(|pacing| {
        let mut network = Network::with(path(20 * MS), Settings { pacing, ..settings() }, false, 1);
        let ids = network.connect(1);
        network.keeps_log = true;
        network.transfer(ids, 500_000);
        network.log.retain(|(_, from, frame)| *from == CLIENT && frame.len() > 1000);
        network.log.chunk_by(|first, second| first.0 == second.0).map(<[_]>::len).max().unwrap()
    });
    assert!(longest_bursts[0] <= 10 && longest_bursts[1] > 30, "{longest_bursts:?}");
}

#[test]
fn a_needless_timeout_is_undone() {
    let mut network = Network::new(Path { bottleneck: Some((125, SECOND)), ..path(5 * MS) });
    let ids = network.connect(1);
    network.transfer(ids, 2 << 20);
    network.run_for(SECOND);
    let before = network.stats(CLIENT, ids[CLIENT]);
    network.path.delay = 150 * MS;
    network.transfer(ids, 200_000);
    network.run_for(SECOND);
    let after = network.stats(CLIENT, ids[CLIENT]);
    assert!(
        after.timeouts == 1 && after.retrans < 10 && after.cwnd_bytes >= before.cwnd_bytes,
        "{after:?}"
    );
}

#[test]
fn lost_acknowledgements_do_not_pass_for_a_long_round_trip() {
    let mut network = Network::new(path(50));
    let ids = network.connect(1);
    network.exchange(ids);
    network.run_for(SECOND);
    network.drop_next[SERVER] = usize::MAX;
    network.write(CLIENT, ids[CLIENT], &[0; 5000]);
    network.run_for(5 * SECOND);
    network.drop_next[SERVER] = 0;
    network.run_for(10 * SECOND);
    let stats = network.stats(CLIENT, ids[CLIENT]);
    assert!(stats.bytes_acked == 5200 && stats.rtt_us < 50 * MS, "{stats:?}");
}

#[test]
fn a_smaller_hop_is_found_with_or_without_icmp() {
    for (ipv6, reports_mtu, most) in [
        (false, true, 20 * MS),
        (true, true, 20 * MS),
        (false, false, 300 * MS),
        (true, false, 300 * MS),
    ] {
        let path = Path { mtu: Some(1400), reports_mtu, ..path(50) };
        let mut network = Network::with(path, Settings { mtu: 9001, ..settings() }, ipv6, 1);
        let ids = network.connect(1);
        assert!(network.transfer(ids, 4 << 20) < most);
        let packet = network.stats(CLIENT, ids[CLIENT]).mss + if ipv6 { 72 } else { 52 };
        assert!((1392..=1400).contains(&packet), "{packet}");
    }
}

#[test]
fn an_outage_does_not_leave_segments_small() {
    let mut network = Network::quick();
    let ids = network.connect(1);
    network.path.loss = 1.0;
    network.write(CLIENT, ids[CLIENT], &[0; 1400]);
    network.run_for(5 * SECOND);
    network.path.loss = 0.0;
    network.run_for(10 * SECOND);
    assert_eq!(network.read(SERVER, ids[SERVER]), Ok(vec![0; 1400]));
    network.transfer(ids, 20_000);
    assert_eq!(network.stats(CLIENT, ids[CLIENT]).mss, 1448);
}

#[test]
fn retransmissions_back_off_from_the_least_timeout_that_was_set() {
    let mut network = Network::with(path(50), Settings { min_rto: MS, ..settings() }, false, 1);
    let ids = network.connect(1);
    network.flush();
    (network.path.loss, network.keeps_log) = (1.0, true);
    network.write(CLIENT, ids[CLIENT], b"order");
    network.run_for(20 * MS);
    assert!(
        network.log.iter().all(|(_, _, frame)| Segment::parse(frame).unwrap().payload == b"order")
    );
    let gaps: Vec<_> = network.log.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
    assert_eq!(gaps, [1100, 2200, 4400, 8800]);
}

#[test]
fn a_black_hole_is_found_while_short_segments_keep_getting_through() {
    let path = Path { mtu: Some(1500), ..path(50) };
    let mut network = Network::with(path, Settings { mtu: 9001, ..settings() }, false, 1);
    let ids = network.connect(1);
    network.write(CLIENT, ids[CLIENT], &[1; 2000]);
    for _ in 0..40 {
        network.run_for(50 * MS);
        network.write(CLIENT, ids[CLIENT], b"heartbeat");
    }
    assert!(network.stats(SERVER, ids[SERVER]).bytes_received > 2000);
}

#[test]
fn marks_are_echoed_though_the_syn_was_repeated_without_ecn() {
    let mut network = Network::with(path(50), Settings { ecn: true, ..settings() }, false, 1);
    network.drop_next[SERVER] = 1;
    let ids = network.connect(1);
    network.write(SERVER, ids[SERVER], b"marked");
    let mut frame = network.links[SERVER].written.pop().unwrap();
    assert_eq!(frame[15], 2, "the server agreed to ECN");
    frame[15] = 3;
    network.inject(CLIENT, &frame);
    network.stacks[CLIENT].transmit(network.now, &mut network.links[CLIENT]);
    let flags = network.links[CLIENT].written.iter().map(|it| Segment::parse(it).unwrap().flags);
    assert_eq!(Vec::from_iter(flags), [Flags::ACK | Flags::ECE]);
}

/// Sends a first window of ten segments, of which the first `lost` are dropped, and hands the client
/// the acknowledgement of each of the next `arrived`. Returns how many segments each draws.
fn answers_to_sacks(lost: usize, arrived: usize) -> Vec<usize> {
    let mut network = Network::new(path(50));
    let ids = network.connect(1);
    network.write(CLIENT, ids[CLIENT], &[0; 100_000]);
    let flight = std::mem::take(&mut network.links[CLIENT].written);
    network.now += 100;
    let answer = |frame: &Vec<u8>| {
        network.inject(SERVER, frame);
        network.stacks[SERVER].transmit(network.now, &mut network.links[SERVER]);
        let ack = network.links[SERVER].written.pop().unwrap();
        network.inject(CLIENT, &ack);
        network.stacks[CLIENT].transmit(network.now, &mut network.links[CLIENT]);
        network.links[CLIENT].written.drain(..).count()
    };
    flight[lost..][..arrived].iter().map(answer).collect()
}

#[test]
fn duplicate_acknowledgements_do_not_grow_the_window() {
    assert_eq!(answers_to_sacks(1, 2), [1, 1]);
}

#[test]
fn heavy_loss_is_repaired_no_faster_than_segments_arrive() {
    assert_eq!(answers_to_sacks(6, 4)[2..], [1, 1]);
}

#[test]
fn a_loss_that_the_same_burst_disproves_costs_no_window() {
    let mut network = Network::new(path(50));
    let ids = network.connect(1);
    let before = network.stats(CLIENT, ids[CLIENT]).cwnd_bytes;
    network.write(CLIENT, ids[CLIENT], &[0; 5 * 1448]);
    let mut flight = std::mem::take(&mut network.links[CLIENT].written);
    flight.rotate_left(1);
    network.now += 100;
    for frame in flight {
        network.inject(SERVER, &frame);
        network.stacks[SERVER].transmit(network.now, &mut network.links[SERVER]);
    }
    network.run_for(MS);
    let stats = network.stats(CLIENT, ids[CLIENT]);
    assert_eq!((stats.bytes_acked, stats.retrans), (5 * 1448, 0));
    assert!(stats.cwnd_bytes >= before, "{stats:?}");
}
