//! The host layer, against frames that etherparse builds and reads.

#![cfg(feature = "model")]

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use enara::model::{Builder, Model};
use enara::net::{Address, Host, Mac};
use enara::{Batch, Config, ErrorKind, Port, Queue};
use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, PacketBuilderStep};

const OWN_MAC: Mac = [2, 0, 0, 0, 0, 1];
const PEER_MAC: Mac = [2, 0, 0, 0, 0, 0x77];
const ADDRESSES: [&str; 3] = ["192.0.2.1/24", "198.51.100.1/25", "2001:db8::1/64"];
/// The peer's address and ours.
const PAIRS: [[&str; 2]; 4] = [
    ["192.0.2.2", "192.0.2.1"],
    ["198.51.100.2", "198.51.100.1"],
    ["2001:db8::2", "2001:db8::1"],
    ["fe80::2", "fe80::ff:fe00:1"],
];

struct Bench {
    model: Model,
    host: Host,
    queue: Queue,
}

impl Bench {
    fn new() -> Self {
        Self::on(Model::builder())
    }

    fn on(builder: Builder) -> Self {
        let model = builder.keep_sent().virtual_time().build().unwrap();
        let port = Port::open_model(&model, Config::new()).unwrap();
        let host = Host::new(&port, ADDRESSES.map(|it| it.parse().unwrap()), [ip("192.0.2.254")]);
        Self { model, host: host.unwrap(), queue: port.take_queue(0).unwrap() }
    }

    /// The datagram that the host finds in `frame`.
    fn receive(&mut self, frame: &[u8]) -> Option<(SocketAddr, SocketAddr, Vec<u8>)> {
        self.model.deliver(frame);
        self.model.advance(Duration::from_millis(1));
        let mut found = None;
        let count = self.host.recv(&mut self.queue, &mut Batch::new(), |datagram| {
            found = Some((datagram.source(), datagram.destination(), datagram.payload().to_vec()));
        });
        assert_eq!(count.unwrap(), 1);
        found
    }

    fn answer(&mut self, frame: &[u8]) -> Option<Vec<u8>> {
        self.receive(frame);
        self.model.take_sent().pop()
    }

    fn try_resolve(&mut self, to: &str) -> Option<Mac> {
        self.host.clone().try_resolve(&mut self.queue, ip(to)).unwrap()
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn headers(macs: [Mac; 2], ips: [&str; 2], hops: u8) -> PacketBuilderStep<IpHeaders> {
    let link = PacketBuilder::ethernet2(macs[0], macs[1]);
    match ips.map(ip) {
        [IpAddr::V4(from), IpAddr::V4(to)] => link.ipv4(from.octets(), to.octets(), hops),
        [IpAddr::V6(from), IpAddr::V6(to)] => link.ipv6(from.octets(), to.octets(), hops),
        _ => panic!("{ips:?}"),
    }
}

fn inbound(ips: [&str; 2]) -> PacketBuilderStep<IpHeaders> {
    headers([PEER_MAC, OWN_MAC], ips, 64)
}

fn outbound([peer, own]: [&str; 2]) -> PacketBuilderStep<IpHeaders> {
    headers([OWN_MAC, PEER_MAC], [own, peer], 64)
}

macro_rules! frame {
    ($builder:expr, $payload:expr) => {{
        let mut frame = Vec::new();
        $builder.write(&mut frame, $payload).unwrap();
        frame
    }};
}

fn arp(to: Mac, kind: u8, sender: (Mac, [u8; 4]), target: (Mac, [u8; 4])) -> Vec<u8> {
    let fixed = [8, 6, 0, 1, 8, 0, 6, 4, 0, kind];
    [&to[..], &sender.0, &fixed, &sender.0, &sender.1, &target.0, &target.1].concat()
}

/// A solicitation or advertisement that gives the sender's MAC.
fn discovery(
    macs: [Mac; 2],
    ips: [&str; 2],
    hops: u8,
    [kind, flags]: [u8; 2],
    target: &str,
) -> Vec<u8> {
    let target = target.parse::<Ipv6Addr>().unwrap().octets();
    let body = [&target[..], &[kind - 134, 1], &macs[0]].concat();
    frame!(headers(macs, ips, hops).icmpv6_raw(kind, 0, [flags, 0, 0, 0]), &body)
}

#[test]
fn templates_give_the_frames_that_etherparse_builds() {
    for profile in ["no-llq", "nitro-v4", "nitro-v6"] {
        let Bench { model, host, mut queue } = Bench::on(Model::builder().profile(profile));
        for (pair, len) in PAIRS.into_iter().flat_map(|pair| [0, 19, 1452].map(|len| (pair, len))) {
            let template = host.udp_template(1, (ip(pair[0]), 7).into(), PEER_MAC).unwrap();
            let mut batch = Batch::new();
            queue.alloc_batch(&mut batch, 2);
            batch[0].extend_from_slice(&[0xee; 200]).unwrap();
            batch[0].trim_front(100);
            assert!(template.write(&mut batch[1], usize::MAX).is_err());
            template.write(&mut batch[0], len).unwrap();
            template.write_from(&mut batch[1], 2, len).unwrap().fill(2);
            queue.send(&mut batch).unwrap();
            let expected = [(1, 0), (2, 2)]
                .map(|(port, byte)| frame!(outbound(pair).udp(port, 7), &vec![byte; len]));
            assert_eq!(model.take_sent(), expected);
        }
    }
}

#[test]
fn datagrams_arrive_whatever_the_device_says_of_them() {
    for mut bench in [Bench::new(), Bench::on(Model::builder().misbehave(1))] {
        for (pair, len) in PAIRS.into_iter().flat_map(|pair| (0..40).map(move |len| (pair, len))) {
            let mut frame = frame!(inbound(pair).udp(5, 6), &vec![9; len]);
            frame.resize(frame.len().max(60), 0xee);
            let expected = ((ip(pair[0]), 5).into(), (ip(pair[1]), 6).into(), vec![9; len]);
            assert_eq!(bench.receive(&frame), Some(expected));
        }
    }
}

#[test]
fn ipv4_options_are_stepped_over_and_a_fragment_is_no_datagram() {
    let with = |change: fn(&mut Ipv4Header)| {
        let mut header = Ipv4Header::new(0, 64, 17.into(), [192, 0, 2, 2], [192, 0, 2, 1]).unwrap();
        change(&mut header);
        let link = PacketBuilder::ethernet2(PEER_MAC, OWN_MAC);
        let frame =
            frame!(link.ip(IpHeaders::Ipv4(header, Default::default())).udp(5, 6), b"12345678");
        Bench::new().receive(&frame).map(|(.., payload)| payload)
    };
    assert_eq!(with(|header| header.options = [1; 8].into()).unwrap(), b"12345678");
    assert_eq!(with(|header| header.more_fragments = true), None);
}

#[test]
fn damaged_and_foreign_datagrams_are_not_delivered() {
    let mut bench = Bench::new();
    for pair in PAIRS {
        let good = frame!(inbound(pair).udp(5, 6), b"a payload");
        // IPv6 has no checksum for its traffic class, flow label and hop limit.
        let is_covered = |at: &usize| ip(pair[0]).is_ipv4() || ![15, 16, 17, 21].contains(at);
        for at in (12..good.len()).filter(is_covered) {
            let mut bad = good.clone();
            bad[at] ^= 0x10;
            assert_eq!(bench.receive(&bad), None, "{pair:?}, byte {at}");
        }
    }
    for pair in [["192.0.2.2", "192.0.2.3"], ["2001:db8::2", "2001:db8::3"]] {
        assert_eq!(bench.receive(&frame!(inbound(pair).udp(5, 6), b"")), None);
    }
}

#[test]
fn datagrams_are_reflected_only_to_one_host() {
    let Bench { model, host, mut queue } = Bench::new();
    let mut reflect = |pair| {
        let mut batch = Batch::new();
        model.deliver(&frame!(inbound(pair).udp(5, 6), b"again"));
        queue.recv(&mut batch).unwrap();
        host.reflect(&mut batch[0]).then(|| batch[0].to_vec())
    };
    for pair in PAIRS {
        assert_eq!(reflect(pair), Some(frame!(outbound(pair).udp(6, 5), b"again")));
    }
    assert_eq!(reflect(["224.0.0.1", "192.0.2.1"]), None);
}

#[test]
fn pings_are_answered() {
    let mut bench = Bench::new();
    for pair in PAIRS {
        let (mut request, reply) = if ip(pair[0]).is_ipv4() {
            (
                frame!(inbound(pair).icmpv4_echo_request(1, 2), b"odd"),
                frame!(outbound(pair).icmpv4_echo_reply(1, 2), b"odd"),
            )
        } else {
            (
                frame!(inbound(pair).icmpv6_echo_request(1, 2), b"odd"),
                frame!(outbound(pair).icmpv6_echo_reply(1, 2), b"odd"),
            )
        };
        assert_eq!(bench.answer(&request), Some(reply));
        for len in 14..request.len() {
            assert_eq!(bench.answer(&request[..len]), None);
        }
        *request.last_mut().unwrap() ^= 1;
        assert_eq!(bench.answer(&request), None);
    }
    let foreign = frame!(inbound(["192.0.2.2", "192.0.2.3"]).icmpv4_echo_request(1, 2), b"");
    assert_eq!(bench.answer(&foreign), None);
}

#[test]
fn arp_is_answered_and_finds_the_gateway() {
    let mut bench = Bench::new();
    let (own, gateway) = ((OWN_MAC, [192, 0, 2, 1]), (PEER_MAC, [192, 0, 2, 254]));
    assert_eq!(
        bench.answer(&arp([0xff; 6], 1, gateway, ([0; 6], own.1))),
        Some(arp(PEER_MAC, 2, own, gateway))
    );
    assert_eq!(bench.answer(&arp([0xff; 6], 1, gateway, ([0; 6], [192, 0, 2, 3]))), None);

    assert_eq!(bench.try_resolve("198.51.100.200"), None);
    assert_eq!(bench.model.take_sent(), [arp([0xff; 6], 1, own, ([0; 6], gateway.1))]);
    assert_eq!(bench.answer(&arp(OWN_MAC, 2, gateway, own)), None);
    assert_eq!(bench.try_resolve("203.0.113.9"), Some(PEER_MAC));
}

#[test]
fn neighbour_discovery_works_both_ways_and_only_on_the_link() {
    let mut bench = Bench::new();
    let (own, peer, group) = ("2001:db8::1", "2001:db8::2", |last| [0x33, 0x33, 0xff, 0, 0, last]);
    let ask =
        |from, hops| discovery([PEER_MAC, group(1)], [from, "ff02::1:ff00:1"], hops, [135, 0], own);
    let tell = |mac, to, flags| discovery([OWN_MAC, mac], [own, to], 255, [136, flags], own);
    assert_eq!(bench.answer(&ask(peer, 255)), Some(tell(PEER_MAC, peer, 0x60)));
    assert_eq!(
        bench.answer(&ask("::", 255)),
        Some(tell([0x33, 0x33, 0, 0, 0, 1], "ff02::1", 0x20))
    );
    assert_eq!(bench.answer(&ask(peer, 254)), None);

    assert_eq!(bench.try_resolve(peer), None);
    let question = discovery([OWN_MAC, group(2)], [own, "ff02::1:ff00:2"], 255, [135, 0], peer);
    assert_eq!(bench.model.take_sent(), [question]);
    bench.answer(&discovery([PEER_MAC, OWN_MAC], [peer, own], 255, [136, 0x60], peer));
    assert_eq!(bench.try_resolve(peer), Some(PEER_MAC));
}

#[test]
fn an_answer_on_one_queue_serves_another() {
    let port = Port::open("model", Config::new().queues(2)).unwrap();
    let [mut first, mut second] = [0, 1].map(|index| port.take_queue(index).unwrap());
    let host = Host::new(&port, ["192.0.2.1/24".parse().unwrap()], []).unwrap();
    let alone = host.resolve(&mut second, ip("192.0.2.2"), Duration::from_millis(1));
    assert_eq!(alone.unwrap_err().kind(), ErrorKind::TimedOut);
    host.clone().recv(&mut first, &mut Batch::new(), |_| {}).unwrap();
    assert!(host.try_resolve(&mut second, ip("192.0.2.2")).unwrap().is_some());
}

#[test]
fn mistakes_say_what_is_missing() {
    let Bench { host, .. } = Bench::new();
    let complaint = |to| host.source(ip(to)).unwrap_err().to_string();
    assert!(complaint("2001:db8:1::1").contains("give an IPv6 gateway"));
    for to in ["192.0.2.1", "127.0.0.1", "224.0.0.1", "255.255.255.255", "::"] {
        assert!(complaint(to).contains("another host"));
    }
    for text in ["192.0.2.1", "192.0.2.1/33", "0.0.0.0/0", "ff02::1/64", "::1/129"] {
        assert_eq!(text.parse::<Address>().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
