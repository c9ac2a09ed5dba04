//! The wire extension's formats, against bytes worked out from docs/multipath.md.

use enara_rdma_proto::multipath::{Report, agree, offer, payload_for_link};
use enara_rdma_proto::transport::MultipathTerms;
use enara_rdma_proto::wire::{
    Header, HeaderTemplate, Opcode, OpcodeSet, Psn, Route, dest_qp, parse_frame, peek,
};

#[test]
fn an_offer_is_agreed_only_with_another() {
    let (ipv4, ipv6) = ([0_u8; 4].into(), [0_u8; 16].into());
    let ours = offer(0x1122_3344_5566_7788, payload_for_link(9001, ipv4));
    assert_eq!(ours, 0xee6e_6102_8b66_7788);
    for (theirs, agreed) in [
        (offer(0, payload_for_link(1500, ipv4)), Some((2, 1408))),
        (offer(0, payload_for_link(1500, ipv6)), Some((2, 1344))),
        (0xee6e_6101_1500_0000, Some((1, 1344))),
        (0xee6e_6107_ff00_0000, Some((2, 8896))), // A later version.
        (0xee6e_61ff_fe12_3456, None),            // Made from a MAC address that starts as ours do.
        (0xee6e_6101_0000_0000, None),
        (0x0002_c903_0012_3456, None),
    ] {
        let agreed = agreed.map(|(version, payload)| MultipathTerms { version, payload });
        assert_eq!([agree(ours, theirs), agree(theirs, ours)], [agreed; 2], "{theirs:#x}");
    }
}

#[test]
fn the_manufacturers_range_holds_two_copies_of_the_reliable_opcodes_and_two_more() {
    let opcodes = (0xc0..=0xff).filter_map(Opcode::from_byte).map(Opcode::byte);
    let copy = |base: u8| (0..=20).chain(22..=23).map(move |operation| base + operation);
    assert!(opcodes.eq(copy(0xc0).chain([0xd8, 0xd9]).chain(copy(0xe0))));
}

#[test]
fn a_report_has_its_documented_bytes() {
    let bytes = [1, 2, 3, 4, 5, 6, 7, 8, 0xcb, 0xaa, 0xbb, 0xcc, 9, 0xdd, 0xee, 0xff];
    let report = Report {
        stamp: 0x0102_0304,
        echo: Some(0x0506_0708),
        poll_gap: 11,
        urgent: true,
        marked: false,
        expected: [Psn::new(0xaa_bbcc), Psn::new(0xdd_eeff)],
        credit: 9,
    };
    let header = Header::new(Opcode::from_byte(0xec).unwrap(), 5, Psn::new(6));
    assert_eq!(report.emit(), bytes);
    assert_eq!(Report::split(&header, &bytes), Some((Some(report), &[][..])));
    assert_eq!([&bytes[..12], &[0; 20]].map(|bytes| Report::split(&header, bytes)), [None; 2]);
}

/// Each frame has a good ICRC, so that its random bytes reach the parsers.
#[test]
fn random_packets_never_panic_and_what_is_accepted_is_written_back_the_same() {
    let (from, to) = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
    let route = Route { from, to, source_port: 50_000, from_mac: [2; 6], to_mac: [4; 6] };
    let (template, mut random, mut reports) =
        (HeaderTemplate::new(&route), fastrand::Rng::with_seed(1), 0);
    for _ in 0..if std::env::var_os("ENARA_FULL").is_some() { 3_000_000 } else { 100_000 } {
        let byte = random.u8(0xc0..);
        let Some(opcode) = Opcode::from_byte(byte) else { continue };
        assert!(opcode.byte() == byte && opcode.set != OpcodeSet::Standard);
        let (header, len) = (Header::new(opcode, 7, Psn::new(random.u64(..))), random.usize(..40));
        let mut frame =
            vec![0; template.size() + header.size() + len + HeaderTemplate::trailer_size(len)];
        random.fill(&mut frame);
        template.emit(&header, len, &mut frame, &[]).unwrap();
        let cut = &frame[..random.usize(..frame.len() - 4)]; // A peek has no need of the ICRC.
        assert!(peek(cut).is_none() && dest_qp(cut).is_none_or(|qp| qp == 7));
        let Ok(opened) = parse_frame(&mut frame) else { continue };
        if let Some((Some(report), rest)) = Report::split(&opened.header, opened.payload) {
            let mut expected = opened.payload.to_vec();
            expected[4..8].iter_mut().filter(|_| report.echo.is_none()).for_each(|it| *it = 0);
            assert_eq!([&report.emit(), rest].concat(), expected);
            reports += 1;
        }
    }
    assert!(reports > 10_000);
}
