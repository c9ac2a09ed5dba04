//! Groups and broadcasts. Messages are put together here from the RFCs' diagrams.

use std::time::Duration;

use enara::net::Mac;
use enara::{Batch, ErrorKind};
use etherparse::checksum::Sum16BitWords;

use crate::bench::{Bench, OWN_MAC, PAIRS, PEER_MAC, PORT, WAYS, Way, headers, ip, octets, udp};

const GROUP: &str = "239.129.1.1";
const GROUP_MAC: Mac = [1, 0, 0x5e, 1, 1, 1];
const GROUP6: &str = "ff15::1:2";
const GROUP6_MAC: Mac = [0x33, 0x33, 0, 1, 0, 2];
const LINK_LOCAL: &str = "fe80::ff:fe00:1";

fn sealed(mut message: Vec<u8>, at: usize, pseudo_header: &[u8]) -> Vec<u8> {
    let sum = Sum16BitWords::new().add_slice(pseudo_header).add_slice(&message).ones_complement();
    message[at..at + 2].copy_from_slice(&sum.to_ne_bytes());
    message
}

fn igmp(macs: [Mac; 2], [from, to]: [&str; 2], ttl: u8, message: &[&[u8]]) -> Vec<u8> {
    let message = sealed(message.concat(), 2, &[]);
    let fixed = [0x46, 0xc0, 0, 24 + message.len() as u8, 0, 0, 0x40, 0, ttl, 2, 0, 0];
    let header =
        sealed([&fixed[..], &octets(from), &octets(to), &[0x94, 4, 0, 0]].concat(), 10, &[]);
    [&macs[1][..], &macs[0], &[8, 0], &header, &message].concat()
}

fn mld(macs: [Mac; 2], ips: [&str; 2], hops: u8, message: &[&[u8]]) -> Vec<u8> {
    let (addresses, len) = (ips.map(octets).concat(), message.concat().len() as u8);
    let message = sealed(message.concat(), 2, &[&addresses[..], &[0, len, 0, 58]].concat());
    let (fixed, alert) =
        ([0x86, 0xdd, 0x60, 0, 0, 0, 0, 8 + len, 0, hops], [58, 0, 5, 2, 0, 0, 1, 0]);
    [&macs[1][..], &macs[0], &fixed, &addresses, &alert, &message].concat()
}

fn our_igmp(mac: Mac, to: &str, message: &[u8]) -> Vec<u8> {
    igmp([OWN_MAC, mac], [PAIRS[0][1], to], 1, &[message, &octets(GROUP)])
}

fn igmp_v3(record: u8) -> Vec<u8> {
    our_igmp([1, 0, 0x5e, 0, 0, 22], "224.0.0.22", &[0x22, 0, 0, 0, 0, 0, 0, 1, record, 0, 0, 0])
}

fn mld_v2(record: u8, groups: &[&str]) -> Vec<u8> {
    let records = groups.iter().flat_map(|group| [vec![record, 0, 0, 0], octets(group)].concat());
    let message: [&[u8]; _] =
        [&[143, 0, 0, 0, 0, 0, 0, groups.len() as u8], &Vec::from_iter(records)];
    mld([OWN_MAC, [0x33, 0x33, 0, 0, 0, 22]], [LINK_LOCAL, "ff02::16"], 1, &message)
}

/// With a second to answer in. `rest` makes it of the newest version.
fn query(ips: [&str; 2], hops: u8, group: &str, rest: &[u8]) -> Vec<u8> {
    match ip(group).is_ipv4() {
        true => igmp([PEER_MAC, OWN_MAC], ips, hops, &[&[0x11, 10, 0, 0], &octets(group), rest]),
        false => mld(
            [PEER_MAC, OWN_MAC],
            ips,
            hops,
            &[&[130, 0, 0, 0, 3, 232, 0, 0], &octets(group), rest],
        ),
    }
}

const NEWEST: &[u8] = &[2, 125, 0, 0];
const TO_ALL: [&str; 2] = ["0.0.0.0", "224.0.0.1"];
const TO_ALL6: [&str; 2] = ["fe80::2", "ff02::1"];

fn answers(bench: &mut Bench, query: Vec<u8>) -> Vec<Vec<u8>> {
    bench.receive(&[query]);
    bench.run_for(1)
}

fn member(way: Way) -> Bench {
    let mut bench = Bench::new(way);
    bench.join(GROUP);
    bench.join(GROUP6);
    bench.run_for(1);
    bench
}

#[test]
fn a_group_is_delivered_from_its_first_join_to_its_last_leave() {
    for way in WAYS {
        let mut bench = Bench::new(way);
        for (peer, group) in [(PAIRS[0][0], GROUP), (PAIRS[1][0], GROUP6)] {
            let tick = [udp([peer, group], PORT, b"tick")];
            assert_eq!(bench.receive(&tick), []);
            bench.join(group);
            bench.join(group);
            bench.leave(group);
            assert_eq!(bench.receive(&tick), [(ip(group), b"tick".to_vec())], "{way:?}");
            bench.leave(group);
            assert_eq!(bench.receive(&tick), []);
        }
    }
}

#[test]
fn broadcasts_are_delivered_and_never_reflected() {
    for to in ["192.0.2.255", "255.255.255.255", "224.0.0.1", "ff02::1"] {
        let frame = [udp([PAIRS[usize::from(ip(to).is_ipv6())][0], to], PORT, b"all")];
        for way in WAYS {
            assert_eq!(Bench::new(way).receive(&frame), [(ip(to), b"all".to_vec())], "{way:?}");
        }
        Bench::new(Way::Host).with_host(|host, queue| {
            let mut packet = queue.alloc().unwrap();
            packet.extend_from_slice(&frame[0]).unwrap();
            assert!(host.datagram(&packet).is_some() && !host.reflect(&mut packet));
        });
    }
}

#[test]
fn changes_are_reported_at_once_and_once_more() {
    for way in WAYS {
        let mut bench = Bench::new(way);
        for (group, [joined, left]) in
            [(GROUP, [4, 3].map(igmp_v3)), (GROUP6, [4, 3].map(|it| mld_v2(it, &[GROUP6])))]
        {
            for (change, report) in [Bench::join, Bench::leave].into_iter().zip([joined, left]) {
                change(&mut bench, group);
                let delay = bench.with_host(|host, queue| host.poll_delay(queue));
                assert!(delay.is_some_and(|it| it < Duration::from_secs(1)));
                let at_once = bench.model.take_sent();
                assert_eq!([at_once, bench.run_for(3)], [[report.clone()], [report]], "{way:?}");
            }
        }
    }
}

#[test]
fn queries_are_answered_for_the_groups_that_they_ask_about() {
    for way in WAYS {
        let bench = &mut member(way);
        assert_eq!(answers(bench, query(TO_ALL, 1, "0.0.0.0", NEWEST)), [igmp_v3(2)]);
        let sources = [2, 125, 0, 1, 192, 0, 2, 9];
        assert_eq!(answers(bench, query([PAIRS[0][0], GROUP], 1, GROUP, &sources)), [igmp_v3(2)]);
        assert!(answers(bench, query(TO_ALL, 1, "239.9.9.9", NEWEST)).is_empty());
        let all = mld_v2(2, &["ff02::1:ff00:1", GROUP6]);
        assert_eq!(answers(bench, query(TO_ALL6, 1, "::", NEWEST)), [all]);
        let specific = query(["fe80::2", GROUP6], 1, GROUP6, NEWEST);
        assert_eq!(answers(bench, specific), [mld_v2(2, &[GROUP6])]);
    }
}

#[test]
fn older_queriers_are_answered_in_their_version() {
    let bench = &mut member(Way::Host);
    let v2_report = || our_igmp(GROUP_MAC, GROUP, &[0x16, 0, 0, 0]);
    assert_eq!(answers(bench, query(TO_ALL, 1, "0.0.0.0", &[])), [v2_report()]);
    bench.leave(GROUP);
    assert_eq!(bench.run_for(2), [our_igmp([1, 0, 0x5e, 0, 0, 2], "224.0.0.2", &[0x17, 0, 0, 0])]);

    let mld_v1 = |mac, to, kind| {
        mld([OWN_MAC, mac], [LINK_LOCAL, to], 1, &[&[kind, 0, 0, 0, 0, 0, 0, 0], &octets(GROUP6)])
    };
    let reports = answers(bench, query(TO_ALL6, 1, "::", &[]));
    assert!(reports.len() == 2 && reports.contains(&mld_v1(GROUP6_MAC, GROUP6, 131)));
    bench.leave(GROUP6);
    assert_eq!(bench.run_for(2), [mld_v1([0x33, 0x33, 0, 0, 0, 2], "ff02::2", 132)]);

    let bench = &mut member(Way::Host);
    bench.receive(&[igmp([PEER_MAC, OWN_MAC], TO_ALL, 1, &[&[0x11, 0, 0, 0, 0, 0, 0, 0]])]);
    assert_eq!(bench.run_for(10), [our_igmp(GROUP_MAC, GROUP, &[0x12, 0, 0, 0])]);

    let mut bench = Bench::new(Way::Host);
    bench.host.force_igmp_v2();
    bench.join(GROUP);
    assert_eq!(bench.run_for(2), [v2_report(), v2_report()]);
}

#[test]
fn damaged_queries_and_those_from_beyond_the_link_are_ignored() {
    let mut bench = member(Way::Host);
    let mut frames = vec![
        query(PAIRS[0], 63, "0.0.0.0", &[]),
        query([PAIRS[0][0], GROUP], 1, "0.0.0.0", NEWEST),
        query(TO_ALL, 1, "0.0.0.0", &[2, 125]),
        query(TO_ALL, 1, "0.0.0.0", &[2, 125, 0, 1]),
        query(TO_ALL6, 2, "::", NEWEST),
        query([PAIRS[1][0], "ff02::1"], 1, "::", NEWEST),
    ];
    let mut without_alert = query(TO_ALL6, 1, "::", NEWEST);
    without_alert[56] = 1;
    frames.push(without_alert);
    for mut good in [query(TO_ALL, 1, "0.0.0.0", NEWEST), query(TO_ALL6, 1, "::", NEWEST)] {
        frames.extend((14..good.len()).map(|len| good[..len].to_vec()));
        *good.iter_mut().nth_back(2).unwrap() ^= 1;
        frames.push(good);
    }
    bench.receive(&frames);
    assert!(bench.run_for(2).is_empty());
}

#[test]
fn templates_address_groups_and_broadcasts() {
    let mut bench = Bench::new(Way::Host);
    for (from, to, mac) in [
        (PAIRS[0][1], GROUP, GROUP_MAC),
        (PAIRS[0][1], "192.0.2.255", [0xff; 6]),
        (PAIRS[0][1], "255.255.255.255", [0xff; 6]),
        (PAIRS[1][1], GROUP6, GROUP6_MAC),
        (LINK_LOCAL, "ff02::1:2", GROUP6_MAC),
    ] {
        bench.with_host(|host, queue| {
            let (template, mut batch) =
                (host.multicast_template(5, (ip(to), 6).into(), 3), Batch::new());
            queue.alloc_batch(&mut batch, 1);
            template.unwrap().write(&mut batch[0], 4).unwrap().copy_from_slice(b"tick");
            queue.send(&mut batch).unwrap();
        });
        let mut expected = Vec::new();
        headers([OWN_MAC, mac], [from, to], 3).udp(5, 6).write(&mut expected, b"tick").unwrap();
        assert_eq!(bench.model.take_sent(), [expected]);
    }
}

#[test]
fn mistakes_are_refused() {
    Bench::new(Way::Host).with_host(|host, queue| {
        for (group, kind) in [
            ("192.0.2.2", ErrorKind::InvalidInput),
            ("ff01::5", ErrorKind::InvalidInput),
            ("232.1.1.1", ErrorKind::Unsupported),
            ("ff3e::8000:1", ErrorKind::Unsupported),
        ] {
            assert_eq!(host.join(queue, ip(group)).unwrap_err().kind(), kind);
        }
        assert!(host.leave(queue, ip(GROUP)).unwrap_err().to_string().contains("was joined"));
        for (to, hops) in [("192.0.2.2", 1), ("192.0.3.255", 1), (GROUP, 0)] {
            assert!(host.multicast_template(5, (ip(to), 6).into(), hops).is_err());
        }
    });
}
