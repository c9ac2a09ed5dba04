//! Segments from someone who is not the peer, and who cannot see the connection.

use enara_net::tcp::{Failure, Flags, Segment, State};
use etherparse::PacketBuilder;

use crate::network::*;

/// A segment from the client's address to the server's port.
fn forged(port: u16, seq: u32, ack: u32, flags: Flags, payload: &[u8]) -> Vec<u8> {
    let ip = PacketBuilder::ethernet2(MACS[CLIENT], MACS[SERVER]).ipv4(
        [192, 0, 2, 1],
        [192, 0, 2, 2],
        64,
    );
    let mut frame = Vec::new();
    ip.tcp(port, PORT, seq, 1000).ack(ack).write(&mut frame, payload).unwrap();
    frame[47] = flags.bits();
    frame
}

/// Has the server send a byte, and returns its RCV.NXT and SND.NXT afterwards.
fn numbers(network: &mut Network, ids: [enara_net::tcp::StreamId; 2]) -> (u32, u32) {
    network.write(SERVER, ids[SERVER], &[0]);
    let segment = Segment::parse(network.links[SERVER].written.last().unwrap()).unwrap();
    let numbers = (segment.ack, segment.seq.wrapping_add(1));
    network.read(CLIENT, ids[CLIENT]).unwrap();
    network.run_for(20 * MS);
    numbers
}

/// The flags of the server's answers to a frame.
fn answers(network: &mut Network, frame: &[u8]) -> Vec<Flags> {
    network.inject(SERVER, frame);
    network.stacks[SERVER].transmit(network.now, &mut network.links[SERVER]);
    network.links[SERVER]
        .written
        .drain(..)
        .map(|frame| Segment::parse(&frame).unwrap().flags)
        .collect()
}

#[test]
fn a_guess_inside_the_window_is_challenged_and_changes_nothing() {
    let mut network = Network::quick();
    let ids = network.connect(1);
    for (seq, ack, flags, payload) in [
        (1, 0, Flags::RST, &b""[..]),
        (0, 0, Flags::SYN, b""),
        (0, 1, Flags::ACK, b"injected"),
        (0, 1 << 31, Flags::ACK, b"injected"),
        (0, 200_000u32.wrapping_neg(), Flags::ACK | Flags::FIN, b""),
    ] {
        let (next, sent) = numbers(&mut network, ids);
        let frame = forged(1, next.wrapping_add(seq), sent.wrapping_add(ack), flags, payload);
        assert_eq!(answers(&mut network, &frame), [Flags::ACK]);
        assert_eq!(answers(&mut network, &frame), [], "challenges are limited");
        network.exchange(ids);
    }
    let (next, _) = numbers(&mut network, ids);
    assert_eq!(
        answers(&mut network, &forged(1, next.wrapping_add(1 << 30), 0, Flags::RST, b"")),
        []
    );
    assert_eq!(network.stacks[SERVER].state(ids[SERVER]), State::Established);
    assert_eq!(answers(&mut network, &forged(1, next, 0, Flags::RST, b"")), []);
    assert_eq!(network.read(SERVER, ids[SERVER]), Err(Failure::Reset));
}

#[test]
fn an_icmp_error_must_quote_a_segment_in_flight() {
    let mut network = Network::quick();
    let ids = network.connect(1);
    network.write(CLIENT, ids[CLIENT], &[0; 1000]);
    let error = network.too_big(CLIENT, network.links[CLIENT].written.last().unwrap(), 600);
    network.run_for(10 * MS);
    network.inject(CLIENT, &error);
    assert_eq!(network.stats(CLIENT, ids[CLIENT]).mss, 1448);
}

#[test]
fn a_flood_of_syns_takes_bounded_memory_and_keeps_nobody_out() {
    let mut network = Network::quick();
    for port in 1000..11_000 {
        let answers = answers(&mut network, &forged(port, port.into(), 0, Flags::SYN, b""));
        assert_eq!(answers, [Flags::SYN | Flags::ACK]);
    }
    assert_eq!(network.stacks[SERVER].counters().connections().count(), 128);
    for guess in 0..1000 {
        assert_eq!(answers(&mut network, &forged(20_000, 1, guess, Flags::ACK, b"")), []);
    }
    assert_eq!(network.stacks[SERVER].accept(PORT), None);

    // The last step of the handshake and the first data are lost, so the second data comes first.
    let client = network.dial(1);
    network.flush();
    network.drop_next[CLIENT] = 2;
    network.until(|it| it.stacks[CLIENT].connected(client)).unwrap();
    network.write(CLIENT, client, b"first");
    network.write(CLIENT, client, b"second");
    let ids = [client, network.until(|it| it.stacks[SERVER].accept(PORT))];
    network.run_for(SECOND / 2);
    assert_eq!(network.read(SERVER, ids[SERVER]), Ok(b"firstsecond".to_vec()));
    assert_eq!(network.stacks[SERVER].counters().stack().syn_cookies_sent, 10_000 - 128 + 1);
    network.transfer(ids, 1 << 20);
    assert_eq!(network.write(CLIENT, client, &vec![0; 500_000]), Some(Ok(500_000)));
    network.run_for(SECOND / 4);
    assert_eq!(network.stacks[CLIENT].unacknowledged(client), 0, "the window is scaled");
    assert_eq!(network.stats(SERVER, ids[SERVER]).mss, 1448);
}

#[test]
fn no_reset_answers_a_reset_or_goes_to_a_group() {
    let mut network = Network::quick();
    assert_eq!(answers(&mut network, &forged(1, 1, 1, Flags::ACK, b"")), [Flags::RST]);
    assert_eq!(answers(&mut network, &forged(1, 1, 1, Flags::RST, b"")), []);
    for (at, address) in [(26, [224, 0, 0, 1]), (26, [192, 0, 2, 2]), (30, [192, 0, 2, 255])] {
        let mut frame = forged(1, 1, 0, Flags::SYN, b"");
        frame[at..at + 4].copy_from_slice(&address);
        assert_eq!(answers(&mut network, &frame), []);
    }
}
