//! Any frame through the IP host, the header parser, the checksums and the transmit offloads, with
//! etherparse as the second opinion. Queries and fragments are in [`groups`] and [`fragments`].

mod fragments;
mod groups;

use std::cell::RefCell;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use enara::net::Host;
use enara::{Batch, Config, Flow, checksum};
use enara_base::frame::Headers;
use enara_fuzz::Input;
use enara_model::Profile;
use enara_tests::Rig;
use enara_tests::frames::{self, Shape};
use etherparse::checksum::Sum16BitWords;
use etherparse::{Icmpv6Type, NetSlice, PacketBuilder, SlicedPacket, TransportSlice};

const OWN: [u8; 4] = [192, 0, 2, 1];
const PEER: [u8; 4] = [192, 0, 2, 2];
const OWN6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
const PEER6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2);
const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// Values of an input's first seven bits that choose another script.
const GROUPS: u8 = 0x60;
const FRAGMENTS: u8 = 0x61;

thread_local! {
    /// They outlive an input, as opening a port costs many inputs' time.
    static RIGS: RefCell<[Rig; 2]> = RefCell::new(
        [Profile::no_llq(), Profile::nitro_v5()].map(|profile| Rig::new(profile, Config::new())),
    );
}

pub fn run(mut input: Input<'_>) {
    RIGS.with_borrow_mut(|rigs| {
        let script = input.u8();
        let rig = &mut rigs[usize::from(script % 2)];
        let addresses = ["192.0.2.1/24", "2001:db8::1/64"].map(|text| text.parse().unwrap());
        let host = Host::new(&rig.port, addresses, []).unwrap();
        match script / 2 {
            GROUPS => return groups::run(rig, &host, input),
            FRAGMENTS => return fragments::run(rig, &host, input),
            _ => {}
        }
        // A host learns only of neighbours that it has asked for.
        let resolve = |rig: &mut Rig| {
            for peer in [IpAddr::from(PEER), PEER6.into()] {
                let learnt = host.try_resolve(&mut rig.queues[0], peer).unwrap();
                assert!(learnt.is_none_or(|mac| mac[0] & 1 == 0), "a neighbour is at {learnt:x?}");
            }
            rig.wire();
        };
        resolve(rig);
        for _ in 0..4 {
            let Some(kind) = input.step() else { break };
            let mut frame = well_formed(kind, host.mac(), &mut input);
            input.mutate(&mut frame);
            frame.truncate(1514);
            if input.u8() < 192 {
                checksum::fill(&mut frame);
                fill_icmp_checksum(&mut frame);
            }
            check_headers(rig, &frame);
            check_host(rig, &host, &frame);
        }
        resolve(rig);
        assert_eq!(rig.take_violations(), [""; 0]);
    });
}

fn well_formed(kind: u8, own_mac: [u8; 6], input: &mut Input<'_>) -> Vec<u8> {
    let (ethernet, mut frame) = (PacketBuilder::ethernet2(PEER_MAC, own_mac), Vec::new());
    match kind % 8 {
        0 => {
            let arp = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1 + input.u8() % 2];
            frame = [&own_mac[..], &PEER_MAC, &arp, &PEER_MAC, &PEER, &[0; 6], &OWN].concat();
        }
        1 => ethernet
            .ipv4(PEER, OWN, 64)
            .icmpv4_echo_request(1, 2)
            .write(&mut frame, b"ping")
            .unwrap(),
        2 => {
            let ip = ethernet.ipv6(PEER6.octets(), OWN6.octets(), 64);
            ip.icmpv6_echo_request(1, 2).write(&mut frame, b"ping").unwrap();
        }
        3 | 4 => {
            // A neighbour solicitation or advertisement, with its link-layer address option.
            let (type_u8, target, option) =
                if kind % 8 == 3 { (135, OWN6, 1) } else { (136, PEER6, 2) };
            let header = Icmpv6Type::Unknown { type_u8, code_u8: 0, bytes5to8: [0; 4] };
            let body = [&target.octets()[..], &[option, 1], &PEER_MAC].concat();
            let ip = ethernet.ipv6(PEER6.octets(), OWN6.octets(), 255);
            ip.icmpv6(header).write(&mut frame, &body).unwrap();
        }
        _ => {
            let [ipv6, tcp, vlan, options, long] = input.flags();
            let ends: [IpAddr; 2] =
                if ipv6 { [PEER6, OWN6].map(IpAddr::V6) } else { [PEER, OWN].map(IpAddr::from) };
            let flow = Flow::udp(SocketAddr::new(ends[0], 5000), SocketAddr::new(ends[1], 7));
            let ip_options = if options { 24 } else { 0 };
            let shape = Shape { vlan, ip_options, ..Shape::default() };
            let payload = frames::pattern(0, if long { 300 } else { 5 });
            frame = shape.around(if tcp { frames::tcp(flow) } else { flow }, &payload);
        }
    }
    frame
}

fn fill_icmp_checksum(frame: &mut [u8]) {
    let Some(ip) = Headers::parse(frame) else { return };
    let (start, protocol) = (ip.network.end, ip.network.start + if ip.ipv6 { 6 } else { 9 });
    if !matches!(frame[protocol], 1 | 58) || start + 4 > ip.end || ip.end > frame.len() {
        return;
    }
    frame[start + 2..start + 4].fill(0);
    let mut sum = Sum16BitWords::new();
    if ip.ipv6 {
        sum = sum.add_slice(&frame[ip.source]).add_slice(&frame[ip.destination]);
        sum = sum.add_2bytes(((ip.end - start) as u16).to_be_bytes()).add_2bytes([0, 58]);
    }
    let sum = sum.add_slice(&frame[start..ip.end]).ones_complement();
    frame[start + 2..start + 4].copy_from_slice(&sum.to_ne_bytes());
}

/// Ranges lie in the frame, and the device fills in the checksums that software does.
fn check_headers(rig: &mut Rig, frame: &[u8]) {
    let mut filled = frame.to_vec();
    checksum::fill(&mut filled);
    enara_base::frame::checksum::finish(&mut filled);
    let headers = Headers::parse(frame);
    if let Some(headers) = &headers {
        let ends = [headers.total_len(), headers.source.end, headers.destination.end];
        assert!(ends.iter().all(|&end| end <= frame.len()), "{headers:?}");
    }
    let mut packet = rig.packet(frame);
    packet.request_checksums();
    let mut batch = Batch::with_capacity(1);
    batch.push(packet).unwrap();
    let taken = rig.queues[0].send(&mut batch).unwrap().count();
    let wire = rig.wire();
    assert_eq!((wire.len(), rig.model.violations()), (taken, vec![]), "sending {frame:02x?}");
    if let [sent] = &wire[..]
        && headers.is_some_and(|headers| headers.end <= frame.len())
    {
        assert!(checksum::is_valid(&rig.packet(&filled)), "software filled {filled:02x?}");
        assert!(checksum::is_valid(&rig.packet(sent)), "the device sent {sent:02x?}");
    }
}

fn check_host(rig: &mut Rig, host: &Host, frame: &[u8]) {
    rig.model.deliver(frame);
    for (_, mut packet) in rig.receive() {
        let before = packet.to_vec();
        let payload = host.datagram(&packet).map(|datagram| datagram.payload().to_vec());
        // The device's verdict on checksums must not change ours.
        let unverified = rig.packet(&before);
        assert_eq!(payload.as_deref(), host.datagram(&unverified).map(|it| it.payload()));
        if let Some(payload) = &payload {
            assert_eq!(checked_udp_payload(&before), *payload);
        }
        if host.reflect(&mut packet) {
            assert_eq!(Some(checked_udp_payload(&packet)), payload);
        } else if host.answer(&mut packet) {
            assert_eq!(packet[6..12], host.mac());
            check_answer(&packet);
            assert!(!host.answer(&mut rig.packet(&packet)), "two hosts would answer for ever");
        } else {
            assert_eq!(packet[..], before);
        }
    }
}

fn checked_udp_payload(frame: &[u8]) -> Vec<u8> {
    let sliced = SlicedPacket::from_ethernet(frame).unwrap();
    let Some(TransportSlice::Udp(udp)) = sliced.transport else { panic!("it is not UDP") };
    let right = match sliced.net {
        Some(NetSlice::Ipv4(_)) if udp.checksum() == 0 => Ok(0),
        Some(NetSlice::Ipv4(ip)) => {
            udp.to_header().calc_checksum_ipv4(&ip.header().to_header(), udp.payload())
        }
        Some(NetSlice::Ipv6(ip)) => {
            udp.to_header().calc_checksum_ipv6(&ip.header().to_header(), udp.payload())
        }
        _ => panic!("it is not IP"),
    };
    assert_eq!(right, Ok(udp.checksum()));
    udp.payload().to_vec()
}

fn check_answer(frame: &[u8]) {
    let sliced = SlicedPacket::from_ethernet(frame).expect("an answer is well formed");
    match (sliced.net, sliced.transport) {
        (Some(NetSlice::Arp(arp)), _) => assert_eq!(arp.sender_protocol_addr(), OWN),
        (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Icmpv4(icmp))) => {
            assert_eq!(ip.header().source(), OWN);
            assert_eq!(Sum16BitWords::new().add_slice(icmp.slice()).ones_complement(), 0);
        }
        (Some(NetSlice::Ipv6(ip)), Some(TransportSlice::Icmpv6(icmp))) => {
            assert!(icmp.is_checksum_valid(ip.header().source(), ip.header().destination()));
        }
        other => panic!("the answer is {other:?}"),
    }
}
