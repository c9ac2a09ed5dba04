//! UDP that is not delivered is counted, once and by its cause.

use enara::Batch;

use crate::bench::{Bench, PAIRS, PORT, Reader, WAYS, Way, fragments, udp};

#[test]
fn each_cause_has_its_counter() {
    let to = |peer: usize, address| udp([PAIRS[peer][0], address], PORT, &[7; 100]);
    let [mut damaged, mut tagged, mut extended] = [0, 0, 1].map(|it| to(it, PAIRS[it][1]));
    damaged[60] ^= 1;
    tagged.splice(12..12, [0x81, 0, 0, 5]);
    extended.splice(54..54, [17, 0, 1, 4, 0, 0, 0, 0]);
    extended[19] += 8;
    extended[20] = 60;
    let cases = [
        (vec![to(0, "239.1.1.1"), to(1, "ff15::1")], "rx_udp_not_joined"),
        (fragments(&to(0, "239.1.1.1"), 1, 16), "rx_udp_not_joined"),
        (fragments(&to(1, "ff15::1"), 1, 16), "rx_udp_not_joined"),
        (vec![to(0, "192.0.3.255"), to(1, "2001:db8::3")], "rx_udp_other_host"),
        (vec![tagged, extended], "rx_udp_unsupported"),
        (vec![damaged, to(0, PAIRS[0][1])[..80].to_vec()], "rx_udp_errors"),
    ];
    for way in WAYS {
        let (mut bench, mut before) = (Bench::new(way), 0);
        for (frames, counter) in &cases {
            let count_of = |bench: &Bench| {
                bench.losses().iter().find(|it| it.0 == *counter).map_or(0, |it| it.1)
            };
            let (datagrams, earlier) = (if frames.len() == 2 { 2 } else { 1 }, count_of(&bench));
            assert_eq!(bench.receive(frames), []);
            before += datagrams;
            let total: u64 = bench.losses().iter().map(|it| it.1).sum();
            assert_eq!(
                (count_of(&bench) - earlier, total),
                (datagrams, before),
                "{way:?} {counter}"
            );
        }
    }
}

#[test]
fn a_port_that_nothing_registered_is_unread() {
    let (mut bench, whole) = (Bench::new(Way::Registration), udp(PAIRS[0], PORT + 1, &[7; 100]));
    assert_eq!(bench.receive(&[fragments(&whole, 1, 16), vec![whole]].concat()), []);
    bench.run_for(6);
    assert_eq!(bench.losses(), [("rx_udp_unread", 2)]);
}

#[test]
fn serve_counts_fragments_and_not_what_was_read() {
    let (mut bench, whole) = (Bench::new(Way::Host), udp(PAIRS[0], PORT, &[7; 100]));
    for frame in [fragments(&whole, 1, 16), vec![whole]].concat() {
        bench.model.deliver(&frame);
    }
    bench.with_host(|host, queue| {
        let mut batch = Batch::new();
        assert_eq!(queue.recv(&mut batch).unwrap(), 8);
        host.serve(queue, &mut batch).unwrap();
    });
    assert_eq!(bench.losses(), [("rx_udp_unread", 1)]);
}

#[test]
fn what_finds_no_room_under_a_stack_is_counted() {
    for way in [Way::Stack, Way::SharedStack] {
        let mut bench = Bench::new(way);
        bench.join("239.1.1.1");
        let Reader::Stack(stack) = &bench.reader else { unreachable!() };
        for _ in 0..300 {
            bench.model.deliver(&udp([PAIRS[0][0], "239.1.1.1"], PORT, b"tick"));
            assert_eq!(stack.poll().unwrap(), 1);
        }
        let mut delivered = 0;
        stack.datagrams(|_| delivered += 1);
        assert_eq!((delivered, stack.missed_datagrams()), (128, 172));
        assert_eq!(bench.losses(), [("rx_backlog_drops", 172)]);
    }
}
