//! Connections that are made by hand, and move to the multipath transport in band.

use std::time::Duration;

use enara_rdma::{Domain, Event, Operation, Qp, QpOptions, Request, Rights};
use enara_rdma_proto::multipath::Upgrade;
use enara_rdma_proto::wire::{Header, Kind, OpcodeSet, Remote};
use enara_tests::{for_each_seed, scaled};

use crate::net::{CLIENT, Fate, MS, Net, SERVER, Seen, Setup, contents, pattern};

fn is_multipath(net: &mut Net, qps: [Qp; 2]) -> [bool; 2] {
    [CLIENT, SERVER].map(|node| net.ep(node).connection(qps[node]).unwrap().extended)
}

fn notices(net: &Net) -> Vec<Seen> {
    net.seen(Kind::Write)
        .into_iter()
        .filter(|it| Upgrade::may_be_notice(&it.header))
        .cloned()
        .collect()
}

fn send(net: &mut Net, [near, far]: [Qp; 2], bytes: &[u8]) {
    net.offer(far, bytes.len());
    net.send(near, bytes);
    net.done(CLIENT);
    assert!(net.received() == bytes);
}

#[test]
fn the_first_request_does_not_wait_and_the_rest_are_multipath() {
    let mut net = Setup::default().extended().build();
    let qps = net.establish(&QpOptions::new());
    net.run_for(10 * MS);
    assert!(net.log.as_ref().unwrap().is_empty());
    send(&mut net, qps, b"first");
    net.run_for(MS / 10);
    assert_eq!((is_multipath(&mut net, qps), net.seen(Kind::Send).len()), ([true; 2], 1));

    net.log = Some(Vec::new());
    send(&mut net, qps, &pattern(100_000, 1));
    assert!(net.log.iter().flatten().all(|seen| seen.header.opcode.set != OpcodeSet::Standard));
    assert!(
        net.nodes.iter().all(|node| node.ep.stats().malformed + node.ep.stats().retransmits == 0)
    );
}

#[test]
fn a_standard_peer_takes_a_few_offers_for_duplicates() {
    let config = Box::new(|node, config: enara_rdma::Config| config.extension(node == CLIENT));
    let mut net = Setup { config, ..Setup::default() }.build();
    let qps = net.establish(&QpOptions::new());
    for round in 0..40 {
        send(&mut net, qps, &pattern(5000, round));
        net.pause(Duration::from_secs(1));
    }
    assert_eq!((is_multipath(&mut net, qps), notices(&net).len()), ([false; 2], 8));
    assert_eq!(net.ep(SERVER).stats().access_denied, 0);
}

#[test]
fn a_notice_that_names_no_first_psn_changes_nothing() {
    let mut net = Setup::default().extended().build();
    let qps = net.establish(&QpOptions::new());
    net.fate =
        Box::new(|it| if Upgrade::may_be_notice(&it.header) { Fate::Drop } else { Fate::Pass });
    send(&mut net, qps, b"first");
    let Seen { route, header, .. } = notices(&net)[0];
    let remote = Remote { address: header.remote.address ^ 1, ..header.remote };
    net.forge(SERVER, &route, &Header { remote, ..header }, &[]);
    send(&mut net, qps, b"second");
    assert!(notices(&net).iter().all(|notice| notice.from == CLIENT));
}

/// Each end sends, writes, reads and adds, and posts its receives late, while any frame may be lost,
/// repeated or late. So the change comes at every point of a message.
#[test]
fn whatever_is_under_way_is_done_once_and_in_order() {
    const ROUNDS: usize = 12;
    for_each_seed(scaled(60, 2000), |seed| {
        let mut net = Setup { seed, ..Setup::path_mtu(256) }.extended().build();
        let (qps, mut random) = (net.establish(&QpOptions::new()), fastrand::Rng::with_seed(seed));
        let (mut fate, loss) = (random.fork(), random.u8(..25));
        net.fate = Box::new(move |_| match fate.u8(..100) {
            chance if chance < loss => Fate::Drop,
            90..95 => Fate::Repeat(fate.u32(1..40) * MS / 20),
            95.. => Fate::Delay(fate.u32(1..40) * MS / 20),
            _ => Fate::Pass,
        });
        let len = random.usize(1..12_000);
        let regions = [CLIENT, SERVER].map(|node| {
            [len, 8].map(|len| {
                let memory = net.buffer(node, &vec![0; len]);
                net.ep(node).register(Domain::default(), memory, Rights::all()).unwrap()
            })
        });
        let first = random.usize(..4);
        for (node, round) in
            [CLIENT, SERVER].into_iter().flat_map(|node| (0..ROUNDS).map(move |it| (node, it)))
        {
            let [data, counter] = regions[1 - node].each_ref().map(|region| region.remote());
            let [sent, written] = [(); 2].map(|()| net.buffer(node, &pattern(len, round as u64)));
            let room = net.buffer(node, &vec![0; len]);
            let mut requests = [
                Request::send(sent),
                Request::fetch_add(counter, 1),
                Request::write(written, data).fenced(),
                Request::read(room, data),
            ];
            requests[..3].rotate_left(first % 3);
            requests
                .into_iter()
                .for_each(|request| _ = net.ep(node).post(qps[node], request).unwrap());
        }
        net.run_for(random.u32(..3) * MS);
        for node in [CLIENT, SERVER].repeat(ROUNDS) {
            let room = net.buffer(node, &vec![0; len]);
            net.ep(node).post_receive(qps[node], room).unwrap();
        }
        for node in [CLIENT, SERVER] {
            let (mut received, mut read, mut added) = (0, 0, 0);
            for _ in 0..5 * ROUNDS {
                let Event::Completed(done) = net.event(node) else {
                    panic!("the connection ended")
                };
                assert_eq!(done.outcome(), Ok(()));
                let count = match done.operation() {
                    Operation::Receive => &mut received,
                    Operation::Read => &mut read,
                    _ if done.found().is_some() => &mut added,
                    _ => continue,
                };
                match done.found() {
                    Some(found) => assert_eq!(found, *count),
                    None => assert!(*done.into_buffer().unwrap() == pattern(len, *count)),
                }
                *count += 1;
            }
            assert_eq!([received, read, added], [ROUNDS as u64; 3]);
            assert_eq!(contents(&regions[1 - node][1]), (ROUNDS as u64).to_ne_bytes());
        }
        assert!(loss > 10 || is_multipath(&mut net, qps) == [true; 2]);
    });
}
