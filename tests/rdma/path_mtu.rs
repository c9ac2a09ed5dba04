//! Hops that silently drop what is longer than their MTU.

use enara_rdma::{Qp, QpOptions, Request};
use enara_rdma_proto::wire::{Header, Kind, Opcode, Psn};
use enara_tests::{for_each_seed, scaled};

use crate::net::{CLIENT, Fate, MS, Net, SERVER, Setup, contents, pattern};

const LEN: usize = 300_001;

fn connected(ipv6: bool, seed: u64) -> (Net, Qp, Qp) {
    let mut net = Setup { ipv6, seed, ..Setup::default() }.extended().build();
    let (near, far) = net.connect(CLIENT, &QpOptions::new());
    (net, near, far)
}

fn narrow(net: &mut Net, mtu: usize) {
    net.fate = Box::new(move |seen| if seen.len > mtu { Fate::Drop } else { Fate::Pass });
}

/// A write, a read and a send, each checked.
fn exchange(net: &mut Net, near: Qp, far: Qp) {
    let (region, buffer) = (net.region(&vec![0; LEN]), net.buffer(CLIENT, &pattern(LEN, 1)));
    net.post(near, Request::write(buffer, region.remote()).unsignalled());
    let room = net.buffer(CLIENT, &vec![0; LEN]);
    net.post(near, Request::read(room, region.remote()));
    assert!(*net.done(CLIENT).into_buffer().unwrap() == pattern(LEN, 1));
    net.offer(far, LEN);
    net.send(near, &pattern(LEN, 2));
    net.done(CLIENT);
    assert!(net.received() == pattern(LEN, 2) && contents(&region) == pattern(LEN, 1));
}

fn longest(net: &Net, kind: Kind) -> usize {
    net.seen(kind).iter().map(|seen| seen.len).max().unwrap_or(0)
}

#[test]
fn a_black_hole_costs_a_moment_and_then_nothing_is_lost() {
    for (ipv6, mtu) in [(false, 1500), (false, 1400), (false, 600), (true, 1280), (true, 4100)] {
        let (mut net, near, far) = connected(ipv6, 0);
        narrow(&mut net, mtu);
        let start = net.now;
        exchange(&mut net, near, far);
        assert!(net.now - start < 100 * MS, "{mtu}: {:?}", net.now - start);

        let resent = net.ep(CLIENT).stats().retransmits;
        net.log = Some(Vec::new());
        exchange(&mut net, near, far);
        assert!((mtu / 2..=mtu).contains(&longest(&net, Kind::Fragment)), "{mtu}");
        assert_eq!(net.ep(CLIENT).stats().retransmits, resent);
    }
}

#[test]
fn a_path_that_shrinks_in_the_middle_of_a_write_and_grows_again_is_followed() {
    let (mut net, near, far) = connected(false, 0);
    let mut long = 0;
    net.fate = Box::new(move |seen| {
        long += usize::from(seen.len > 1400);
        if seen.len > 1400 && long > 30 { Fate::Drop } else { Fate::Pass }
    });
    exchange(&mut net, near, far);
    assert!(longest(&net, Kind::Fragment) > 0);

    narrow(&mut net, 9000);
    net.run_for(500 * MS);
    exchange(&mut net, near, far);
    net.log = Some(Vec::new());
    exchange(&mut net, near, far);
    assert!(longest(&net, Kind::Fragment) == 0 && longest(&net, Kind::Write) > 4096);
}

#[test]
fn loss_is_not_taken_for_a_small_mtu_and_does_not_hide_one() {
    for_each_seed(scaled(4, 40), |seed| {
        for mtu in [9000, 1500] {
            let (mut net, near, far) = connected(false, seed);
            let mut random = fastrand::Rng::with_seed(seed);
            net.fate = Box::new(move |seen| match random.u8(..100) {
                _ if seen.len > mtu => Fate::Drop,
                0..8 => Fate::Drop,
                8..12 => Fate::Repeat(MS / 10),
                12..20 => Fate::Delay(MS / 50),
                _ => Fate::Pass,
            });
            exchange(&mut net, near, far);
            assert_eq!(longest(&net, Kind::Fragment) > 0, mtu == 1500);
        }
    });
}

#[test]
fn random_fragments_and_probes_harm_nothing() {
    let (mut net, near, far) = connected(false, 0);
    exchange(&mut net, near, far);
    let (real, mut random) = (net.seen(Kind::Write)[0].clone(), fastrand::Rng::with_seed(1));
    for _ in 0..3000 {
        let kind = if random.bool() { Kind::Fragment } else { Kind::MtuProbe };
        let mut header =
            Header::new(Opcode::multipath(kind), real.header.qp, Psn::new(random.u64(..4)));
        header.ack_request = random.bool();
        let mut payload = vec![0, 4 * random.u8(..12), random.u8(..3), random.u8(..3)];
        payload.resize(4 * random.usize(..12), 0xff);
        net.forge(SERVER, &real.route, &header, &payload);
        net.step();
    }
    net.log = Some(Vec::new());
    exchange(&mut net, near, far);
    assert_eq!(longest(&net, Kind::Fragment), 0);
}
