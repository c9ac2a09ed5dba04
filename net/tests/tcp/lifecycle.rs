//! Opening, closing, and peers that go away.

use enara_net::tcp::{Failure, FourTuple, Settings, State};

use crate::network::*;

#[test]
fn a_port_with_no_listener_refuses() {
    let mut network = Network::quick();
    network.stacks[SERVER].unlisten(PORT, network.now);
    let id = network.dial(1);
    assert_eq!(network.until(|it| it.stacks[CLIENT].connected(id)), Err(Failure::Refused));
}

#[test]
fn silence_ends_a_handshake_with_its_cause() {
    for (next_hop, failure) in [(None, Failure::NoNextHop), (Some(MACS[SERVER]), Failure::TimedOut)]
    {
        let settings = Settings { timeout: 5 * SECOND, ..settings() };
        let mut network = Network::with(Path { loss: 1.0, ..Path::default() }, settings, false, 1);
        network.links[CLIENT].next_hop = next_hop;
        let (start, id) = (network.now, network.dial(1));
        assert_eq!(network.until(|it| it.stacks[CLIENT].connected(id)), Err(failure));
        assert!((5 * SECOND..7 * SECOND).contains(&(network.now - start)));
    }
}

#[test]
fn both_ends_may_open_at_once() {
    let mut network = Network::quick();
    network.stacks[SERVER].unlisten(PORT, network.now);
    let client = network.dial(1);
    let tuple = network.stacks[CLIENT].tuple(client).unwrap();
    let server =
        network.stacks[SERVER].connect(FourTuple::new(tuple.remote(), tuple.local()), network.now);
    network.run_for(MS);
    network.exchange([client, server.unwrap()]);
}

#[test]
fn a_client_beyond_the_backlog_gets_in_when_there_is_room() {
    let mut network = Network::quick();
    let clients: Vec<_> = (1..=40).map(|port| network.dial(port)).collect();
    network.run_for(500 * MS);
    assert_eq!(network.stacks[SERVER].counters().stack().passive_opens, 16);
    for _ in &clients {
        network.until(|it| it.stacks[SERVER].accept(PORT));
    }
    assert!(clients.iter().all(|&id| network.stacks[CLIENT].state(id) == State::Established));
}

#[test]
fn a_client_dials_again_from_the_same_port_at_once() {
    for first_to_close in [Some(CLIENT), Some(SERVER), None] {
        let mut network = Network::quick();
        let ids = network.connect(1);
        network.transfer(ids, 1 << 20);
        match first_to_close {
            Some(first) => {
                for end in [first, 1 - first] {
                    network.stacks[end].release(ids[end], false, network.now);
                    network.run_for(200);
                }
                assert_eq!(network.stacks[first].state(ids[first]), State::TimeWait);
            }
            None => network.restart(CLIENT),
        }
        let (start, ids) = (network.now, network.connect(1));
        network.exchange(ids);
        assert!(network.now - start < 2 * MS, "{first_to_close:?}");
    }
}

#[test]
fn an_idle_connection_lasts_until_its_peer_falls_silent() {
    let mut network = Network::quick();
    let ids = network.connect(1);
    network.run_for(600 * SECOND);
    network.exchange(ids);
    network.run_for(10 * MS);
    network.path.loss = 1.0;
    let start = network.now;
    assert_eq!(network.read(CLIENT, ids[CLIENT]), Err(Failure::TimedOut));
    assert!((59 * SECOND..66 * SECOND).contains(&(network.now - start)));
}

#[test]
fn a_program_that_was_away_does_not_blame_its_peer() {
    let mut network = Network::quick();
    let ids = network.connect(1);
    network.drop_next[CLIENT] = 1;
    network.write(CLIENT, ids[CLIENT], b"order");
    network.flush();
    network.now += 3600 * SECOND;
    assert_eq!(network.read(SERVER, ids[SERVER]), Ok(b"order".to_vec()));
    network.exchange(ids);
}

#[test]
fn a_reader_may_pause_for_as_long_as_it_likes() {
    let mut network = Network::quick();
    let [client, server] = network.connect(1);
    assert_eq!(network.write(CLIENT, client, &vec![7; 2 << 20]), Some(Ok(1 << 20)));
    network.run_for(900 * SECOND);
    assert!(network.stats(SERVER, server).bytes_received <= 1 << 16);
    network.drop_next[SERVER] = 1; // The update that opens the window.
    let mut received = 0;
    while received < 1 << 20 {
        received += network.read(SERVER, server).unwrap().len();
    }
}

#[test]
fn a_dropped_stream_delivers_what_was_written_even_if_it_left_data_unread() {
    for (unread, end) in [(&b""[..], Ok(vec![])), (b"unread", Err(Failure::Reset))] {
        let mut network = Network::quick();
        let [client, server] = network.connect(1);
        network.write(SERVER, server, unread);
        network.run_for(MS);
        assert_eq!(network.write(CLIENT, client, &vec![7; 500_000]), Some(Ok(500_000)));
        network.stacks[CLIENT].release(client, false, network.now);
        let mut received = 0;
        while received < 500_000 {
            assert!(received > 400_000 || !network.stacks[CLIENT].is_settled());
            received += network.read(SERVER, server).unwrap().len();
        }
        assert_eq!(network.read(SERVER, server), end);
        network.run_for(10 * MS);
        assert!(network.stacks[CLIENT].is_settled());
        assert_eq!(network.stacks[CLIENT].take_unreported_loss(), 0);
    }
}

#[test]
fn data_that_is_not_delivered_is_reported_once() {
    for is_released_first in [false, true] {
        let mut network = Network::quick();
        let [client, _] = network.connect(1);
        network.path.loss = 1.0;
        network.write(CLIENT, client, &[7; 1000]);
        if !is_released_first {
            assert_eq!(
                network.until(|it| it.stacks[CLIENT].delivered(client)),
                Err(Failure::TimedOut)
            );
        }
        network.stacks[CLIENT].release(client, false, network.now);
        network.run_for(80 * SECOND);
        let stack = &mut network.stacks[CLIENT];
        assert_eq!(stack.take_unreported_loss(), if is_released_first { 1000 } else { 0 });
        assert_eq!((stack.counters().stack().bytes_lost, stack.is_settled()), (1000, true));
    }
}

#[test]
fn a_dropped_stream_does_not_wait_for_ever_on_a_peer_that_never_reads_or_closes() {
    for len in [1, 200_000] {
        let mut network = Network::quick();
        let [client, _] = network.connect(1);
        network.write(CLIENT, client, &vec![7; len]);
        network.stacks[CLIENT].release(client, false, network.now);
        network.run_for(80 * SECOND);
        assert_eq!(network.stacks[CLIENT].counters().connections().count(), 0);
        assert_eq!(network.stacks[CLIENT].take_unreported_loss() > 0, len > 1);
    }
}

/// TSval and TSecr of an IPv4 frame.
fn timestamps(frame: &[u8]) -> Option<[&[u8]; 2]> {
    let option = frame[54..].strip_prefix(&[1, 1, TIMESTAMPS, 10])?;
    Some([&option[..4], &option[4..8]])
}

#[test]
fn the_answer_to_a_repeated_syn_echoes_its_timestamp() {
    let mut network = Network::quick();
    network.keeps_log = true;
    network.drop_next[SERVER] = 1;
    network.dial(1);
    network.run_for(SECOND / 2);
    let mut syn = network.log[0].2.clone();
    let later = u32::from_be_bytes(syn[58..62].try_into().unwrap()).wrapping_add(500);
    syn[58..62].copy_from_slice(&later.to_be_bytes());
    network.inject(SERVER, &syn);
    network.flush();
    let answer = &network.log.last().unwrap().2;
    assert_eq!(timestamps(answer).unwrap()[1], timestamps(&syn).unwrap()[0]);
}

#[test]
fn a_connections_reset_has_timestamps() {
    let mut network = Network::quick();
    let ids = network.connect(1);
    network.keeps_log = true;
    network.stacks[CLIENT].abort(ids[CLIENT], network.now);
    assert_eq!(network.read(SERVER, ids[SERVER]), Err(Failure::Reset));
    assert!(timestamps(&network.log[0].2).is_some());
}

#[test]
fn a_path_that_outlasts_the_first_timeout_does_not_time_data_out() {
    for stripped in [vec![], vec![TIMESTAMPS]] {
        let mut network = Network::new(Path { delay: 700 * MS, stripped, ..Path::default() });
        let client = network.dial(1);
        network.until(|it| it.stacks[CLIENT].connected(client)).unwrap();
        network.write(CLIENT, client, b"order");
        network.run_for(2 * SECOND);
        assert_eq!(network.stacks[CLIENT].unacknowledged(client), 0);
        assert_eq!(network.stats(CLIENT, client).timeouts, 0);
    }
}

#[test]
fn a_lost_syn_does_not_make_the_next_loss_cost_a_timeout() {
    let mut network = Network::quick();
    network.drop_next[CLIENT] = 1;
    let ids = network.connect(1);
    network.drop_next[CLIENT] = 1;
    assert!(network.exchange(ids) < 10 * MS);
}
