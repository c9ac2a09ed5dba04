//! The wire format, judged by what Linux's rxe sent, and fed with noise.

use std::fs::File;
use std::net::Ipv4Addr;
use std::time::Duration;

use enara_rdma_proto::cm::{self, Body, Message, Reason};
use enara_rdma_proto::wire::{
    DatagramParser, Header, HeaderTemplate, Invalid, Opcode, PathMtu, Psn, RnrDelay, Route,
    Service, Syndrome, enclose, parse_captured, parse_frame, peek, seal_datagram,
};
use pcap_file::pcap::PcapReader;

const ROCE: [&str; 9] = [
    "rc_all_ops_imm",
    "rc_rnr_nak",
    "rc_nak_access",
    "rc_cmp_swap",
    "cm_rping",
    "cm_rping_ipv6",
    "cm_reject",
    "cm_sidr_ud",
    "ud_send",
];

fn frames(name: &str) -> Vec<Vec<u8>> {
    let path = format!("{}/tests/captures/{name}.pcap", env!("CARGO_MANIFEST_DIR"));
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data().to_vec())).collect()
}

fn messages(name: &str) -> Vec<Message> {
    let parse = |mut frame: Vec<u8>| Message::parse(parse_frame(&mut frame).unwrap().payload);
    frames(name).into_iter().filter_map(parse).collect()
}

#[test]
fn what_linux_sent_opens_and_is_written_again_the_same() {
    for original in ROCE.into_iter().flat_map(frames) {
        let mut copy = original.clone();
        let opened = parse_frame(&mut copy).unwrap();
        let template = HeaderTemplate::new(&opened.route);
        let (start, len) = (template.size() + opened.header.size(), opened.payload.len());
        let mut ours = vec![0xee; start + len + HeaderTemplate::trailer_size(len)];
        ours[start..start + len].copy_from_slice(opened.payload);
        template.emit(&opened.header, len, &mut ours, &[]).unwrap();

        // The ICRC differs with the IPv4 id, and rxe gives credits in its acknowledgements.
        let transport = template.size()..ours.len() - 4;
        let differing =
            transport.filter(|&at| ours[at] != original[at]).map(|at| at - template.size());
        assert!(
            differing.clone().all(|at| at == 12 && opened.header.syndrome == Syndrome::Ack),
            "{:?}",
            opened.header
        );
        assert_eq!(ours.len(), original.len());
        assert_eq!(parse_frame(&mut ours).unwrap().header, opened.header);
    }
}

/// Parses a frame as a socket would show it.
fn on_socket(parser: &mut DatagramParser, frame: &[u8]) -> Result<Header, Invalid> {
    let (route, ..) = peek(frame).ok_or(Invalid::Malformed)?;
    parser.set_route(Route::of_socket(route.from, route.source_port, route.to));
    let start = HeaderTemplate::new(&route).size();
    parser.parse(&mut frame[start..].to_vec(), false).map(|packet| packet.header)
}

#[test]
fn an_unseen_ipv4_id_is_allowed_for_and_a_flipped_bit_is_not() {
    let mut parser = DatagramParser::default();
    for mut frame in frames("rc_all_ops_imm") {
        assert_ne!(frame[18..20], [0, 0]);
        frame[18..20].fill(0);
        assert_eq!(parse_frame(&mut frame.clone()).unwrap_err(), Invalid::BadIcrc);
        assert!(on_socket(&mut parser, &frame).is_ok());
        frame[51] ^= 1;
        assert_eq!(on_socket(&mut parser, &frame), Err(Invalid::BadIcrc));
    }
}

fn route() -> Route {
    Route::of_socket([192, 0, 2, 1].into(), 50_000, [192, 0, 2, 2].into())
}

/// A datagram that is segment `id` of its GSO call.
fn segment(opcode: u8, id: u8) -> Vec<u8> {
    let header = Header::new(Opcode::from_byte(opcode).unwrap(), 7, Psn::new(0));
    let mut packet = vec![0; 12 + 256 + 4];
    seal_datagram(&HeaderTemplate::new(&route()), id, &header, 256, &mut packet, &[]).unwrap();
    packet
}

/// A datagram from a sender that gave it any IPv4 id.
fn foreign(opcode: u8, id: u16) -> Vec<u8> {
    let mut packet = segment(opcode, 0);
    // A CRC is linear, so another id changes it by the CRC of the difference alone.
    let mut difference = vec![0; 24 + packet.len() - 4];
    let zero = crc32fast::hash(&difference);
    difference[..2].copy_from_slice(&id.to_be_bytes());
    let icrc = packet.last_chunk_mut::<4>().unwrap();
    *icrc = (u32::from_le_bytes(*icrc) ^ zero ^ crc32fast::hash(&difference)).to_le_bytes();
    packet
}

fn parser() -> impl FnMut(&[u8]) -> bool {
    let mut parser = DatagramParser::default();
    parser.set_route(route());
    move |datagram| parser.parse(&mut datagram.to_vec(), false).is_ok()
}

#[test]
fn each_segment_of_a_call_has_the_icrc_for_its_id() {
    for (opcode, id) in (0..64).flat_map(|id| [(0x04, id), (0xc4, id)]) {
        let datagram = segment(opcode, id);
        let mut frame = enclose(&route(), &datagram);
        assert_eq!(frame[19], if opcode == 0xc4 { id } else { 0 });
        frame[19] = id;
        assert!(parse_frame(&mut frame).is_ok() && parser()(&datagram), "{opcode:#x} {id}");
    }
}

#[test]
fn no_damaged_byte_in_our_own_datagrams_passes_for_another_id() {
    for opcode in [0x04, 0xc4] {
        let (mut opens, good) = (parser(), segment(opcode, 0));
        assert!(opens(&good));
        for (at, flip) in (12..good.len()).flat_map(|at| (1..=255).map(move |flip| (at, flip))) {
            let mut damaged = good.clone();
            damaged[at] ^= flip;
            assert!(!opens(&damaged) && opens(&good), "{flip:#x} at {at}");
        }
    }
    // The flips include some that another id would explain.
    let mut damaged = segment(0x04, 0);
    damaged[93] ^= 0x11;
    assert!(parser()(&damaged));
}

#[test]
fn a_sender_that_counts_its_ids_is_followed_through_zero_and_after_one_that_does_not() {
    let mut parser = parser();
    let mut opens = |opcode, id| parser(&foreign(opcode, id));
    assert!((0xfffe..=0xffff).chain(0..100).all(|id| opens(0x04, id)));
    assert!(!opens(0xc4, 3));
    assert_eq!(
        [0, 0, 99, 99, 99, 99].map(|id| opens(0x04, id)),
        [true, true, false, false, false, false]
    );
    assert_eq!([100, 101, 102].map(|id| opens(0x04, id)), [false, true, true]);
}

#[test]
fn linuxs_connection_messages_are_understood() {
    let rping = messages("cm_rping");
    assert_eq!(
        rping.iter().map(|message| message.body.name()).collect::<Vec<_>>(),
        ["REQ", "REP", "RTU", "DREQ", "DREP"]
    );
    let (Body::Req(request), Body::Rep(offer, _)) = (&rping[0].body, &rping[1].body) else {
        unreachable!()
    };
    assert_eq!(request.to, (Ipv4Addr::new(192, 0, 2, 1), 7174).into());
    assert_eq!((request.service, request.mtu.bytes()), (Service::Reliable, 1024));
    assert_eq!(
        (rping[1].receiver_id, rping[2].receiver_id),
        (rping[0].sender_id, rping[1].sender_id)
    );

    // The client's first packet goes where the server said, and starts where the server said.
    let data = |mut frame: Vec<u8>| {
        Some(parse_frame(&mut frame).unwrap().header).filter(|header| header.qp != cm::QP)
    };
    let first = frames("cm_rping").into_iter().find_map(data).unwrap();
    assert_eq!(first.qp, offer.qp);
    assert_eq!(first.psn, offer.psn);
    let now = Duration::ZERO;
    let agreed = cm::Connection::incoming(now, 1, rping[0].sender_id, rping[0].transaction).accept(
        now,
        request,
        *offer,
        [0; _],
        Default::default(),
    );
    assert_eq!((agreed.peer_psn, agreed.first_psn.get()), (first.psn, 0xfb_c78d));

    let Body::Req(request) = &messages("cm_rping_ipv6")[0].body else { unreachable!() };
    assert_eq!(request.to, "[2001:db8::1]:7174".parse().unwrap());
    assert!(matches!(messages("cm_reject")[1].body, Body::Rej(Reason::NoListener, _)));
    for message in rping.into_iter().chain(messages("cm_reject")) {
        assert_eq!(Message::parse(&message.emit()), Some(message));
    }
}

#[test]
fn linuxs_sidr_messages_are_understood_and_built_alike() {
    let [request, reply] = &messages("cm_sidr_ud")[..] else { panic!() };
    let (Body::SidrReq(asked), Body::SidrRep(found)) = (&request.body, &reply.body) else {
        panic!()
    };
    assert_eq!(asked.from, "192.0.2.2:50044".parse().unwrap());
    assert_eq!(asked.to, "192.0.2.1:7174".parse().unwrap());
    assert_eq!((found.status, found.qp, found.queue_key), (0, 0x1d, 0x0123_4567));
    assert_eq!(*reply, request.answer(0, reply.body.clone()));
    for (message, mut frame) in [request, reply].into_iter().zip(frames("cm_sidr_ud")) {
        assert_eq!(message.emit(), parse_frame(&mut frame).unwrap().payload);
    }
}

#[test]
fn other_traffic_is_left_untouched() {
    for original in frames("iwarp_rping") {
        let mut frame = original.clone();
        assert_eq!(parse_frame(&mut frame).unwrap_err(), Invalid::NotRoce);
        assert_eq!(frame, original);
    }
}

#[test]
fn small_codes_mean_what_the_standard_says() {
    let opcodes: Vec<u8> = (0..0xc0).filter_map(Opcode::from_byte).map(Opcode::byte).collect();
    assert_eq!(
        opcodes,
        (0..=20).chain(22..=23).chain(0x20..=0x2b).chain([0x64, 0x65, 0x81]).collect::<Vec<_>>()
    );
    assert_eq!(Opcode::from_byte(9).unwrap().to_string(), "RC_WRITE_LAST_IMM");
    for (asked, given) in [
        (0, 10),
        (30, 30),
        (50, 60),
        (640, 640),
        (10_000, 10_240),
        (491_520, 491_520),
        (500_000, 655_360),
    ] {
        assert_eq!(
            RnrDelay::at_least(Duration::from_micros(asked)).duration(),
            Duration::from_micros(given)
        );
    }
    assert_eq!(
        [1500, 4191, 9001].map(|mtu| PathMtu::for_link(mtu).unwrap().bytes()),
        [1024, 2048, 4096]
    );
    assert_eq!([0, 256, 257, 1 << 31].map(|len| PathMtu::MIN.packets(len)), [1, 1, 2, 1 << 23]);
    let wrap = Psn::new(0xff_ffff).first_count();
    assert_eq!(
        (Psn::new(1).count_near(wrap), Psn::new(0xff_fffe).count_near(wrap + 2)),
        (wrap + 2, wrap - 1)
    );
}

/// `parse_captured` goes on past a bad ICRC, so the noise reaches every parser.
#[test]
fn mangled_frames_never_panic_and_never_pass_for_good() {
    let corpus: Vec<Vec<u8>> = ROCE.into_iter().flat_map(frames).collect();
    let (mut random, mut parsed) = (fastrand::Rng::with_seed(7), 0);
    let mut parser = DatagramParser::default();
    for _ in 0..if std::env::var_os("ENARA_FULL").is_some() { 3_000_000 } else { 200_000 } {
        let original = &corpus[random.usize(..corpus.len())];
        let mut frame = original.clone();
        for _ in 0..random.usize(1..6) {
            let reach = if random.bool() { 90 } else { 400 };
            let at = random.usize(..frame.len().min(reach));
            frame[at] =
                if random.bool() { random.u8(..) } else { [0, 0x81, 0xff][random.usize(..3)] };
        }
        frame.truncate(if random.u8(..8) == 0 { random.usize(..frame.len()) } else { frame.len() });
        let _ = on_socket(&mut parser, &frame);
        if let Ok((opened, icrc_ok)) = parse_captured(&mut frame) {
            parsed += 1;
            let _ = Message::parse(opened.payload).map(|message| message.emit());
            assert!(
                !icrc_ok || opened.payload == parse_frame(&mut original.clone()).unwrap().payload
            );
        }
    }
    assert!(parsed > 50_000);
}
