//! The reflector, and watching the wire.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::mpsc;

use enara_model::{Heading, Profile, Reflector, Wire};
use etherparse::{IpHeaders, PacketBuilderStep};

use crate::driver::{Driver, bench};
use crate::frames::{
    OUR_MAC, PEER_MAC, V4, V6, arp_request, build, ip, ip_between, payload, tcp, udp,
};

fn answers(reflector: Reflector, frame: &[u8]) -> Vec<Vec<u8>> {
    let mut driver = Driver::new(bench(Profile::nitro_v4()).wire(Wire::Reflector(reflector)));
    let (mut tx, mut rx) = (driver.tx(16), driver.rx(16));
    driver.send(&mut tx, frame);
    driver.assert_clean();
    driver.receive(&mut rx)
}

fn answer(frame: &[u8]) -> Vec<Vec<u8>> {
    answers(Reflector::default(), frame)
}

fn back([from, to]: [&str; 2]) -> PacketBuilderStep<IpHeaders> {
    ip_between(PEER_MAC, OUR_MAC, [to, from]).0
}

#[test]
fn udp_comes_back_and_tcp_does_not() {
    for flow in [V4, V6] {
        assert_eq!(answer(&udp(flow, 99)), [build!(back(flow).udp(80, 1234), &payload(99))]);
        assert!(answer(&tcp(flow, 99)).is_empty());
    }
}

#[test]
fn pings_are_answered() {
    let data = &payload(57);
    let request = build!(ip(V4).0.icmpv4_echo_request(7, 9), data);
    assert_eq!(answer(&request), [build!(back(V4).icmpv4_echo_reply(7, 9), data)]);
    assert!(answers(Reflector::at(Ipv4Addr::new(192, 0, 2, 3)), &request).is_empty());
    let request = build!(ip(V6).0.icmpv6_echo_request(7, 9), data);
    assert_eq!(answer(&request), [build!(back(V6).icmpv6_echo_reply(7, 9), data)]);
}

#[test]
fn arp_is_answered_for_anyone_but_the_asker_or_for_one_address() {
    let header = [8, 6, 0, 1, 8, 0, 6, 4, 0, 2];
    let parts: [&[u8]; _] =
        [&OUR_MAC, &PEER_MAC, &header, &PEER_MAC, &[192, 0, 2, 9], &OUR_MAC, &[192, 0, 2, 1]];
    assert_eq!(answer(&arp_request(9)), [parts.concat()]);
    assert!(answer(&arp_request(1)).is_empty());
    let only = || Reflector::at(Ipv4Addr::new(192, 0, 2, 2));
    assert_eq!([2, 9].map(|target| answers(only(), &arp_request(target)).len()), [1, 0]);
}

#[test]
fn neighbours_are_advertised_except_to_a_duplicate_probe() {
    let target = "2001:db8::2".parse::<Ipv6Addr>().unwrap().octets();
    let solicit = |from| {
        let (ip, ..) =
            ip_between(OUR_MAC, [0x33, 0x33, 0xff, 0, 0, 2], [from, "[ff02::1:ff00:2]:0"]);
        answer(&build!(ip.icmpv6_raw(135, 0, [0; 4]), &target))
    };
    let body = [&target[..], &[2, 1], &PEER_MAC].concat();
    let mut expected = build!(back(V6).icmpv6_raw(136, 0, [0x60, 0, 0, 0]), &body);
    // The hop limit, which neighbour discovery fixes.
    expected[21] = 255;
    assert_eq!(solicit(V6[0]), [expected]);
    assert!(solicit("[::]:0").is_empty());
}

#[test]
fn an_observer_sees_both_directions() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()).wire(Wire::default()));
    let (mut tx, mut rx) = (driver.tx(16), driver.rx(16));
    let (note, notes) = mpsc::channel();
    driver.model.on_frame(move |heading, frame| note.send((heading, frame.to_vec())).unwrap());
    driver.send(&mut tx, &udp(V4, 18));
    let expected = [(Heading::Out, udp(V4, 18)), (Heading::In, driver.receive(&mut rx).remove(0))];
    assert_eq!(notes.try_iter().collect::<Vec<_>>(), expected);
}

#[test]
fn a_bad_tap_name_is_explained() {
    let error = bench(Profile::nitro_v4()).wire(Wire::Tap("x".repeat(16))).build().unwrap_err();
    assert!(error.to_string().contains("1 to 15 characters"));
}
