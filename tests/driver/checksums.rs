//! Checksums both ways, by the device or in software, against etherparse's.

use enara::{Batch, Config, Fencing, Flow, TxMode, checksum};
use enara_defs::feature::TxOffloads;
use enara_model::{Profile, Quirks};
use enara_tests::frames::{self, Shape};
use enara_tests::{Rig, for_each_seed, model, scaled};
use fastrand::Rng;

/// UDP and TCP over IPv4, then over IPv6.
pub fn flows() -> [Flow; 4] {
    let (v4, v6) = (frames::flow(1), frames::flow6(1));
    [v4, frames::tcp(v4), v6, frames::tcp(v6)]
}

/// Good frames with every kind of header, and lengths that are odd, even, inline and not.
fn samples() -> impl Iterator<Item = Vec<u8>> {
    let plain = Shape::default();
    let shapes = [
        plain,
        Shape { vlan: true, ..plain },
        Shape { ip_options: 8, ..plain },
        Shape { tcp_options: 12, ..plain },
        Shape { vlan: true, ip_options: 40, tcp_options: 40, ..plain },
    ];
    let sized = move |flow| {
        shapes
            .into_iter()
            .flat_map(move |shape| [0, 61, 200, 333, 1500].map(|len| shape.sized(flow, len)))
    };
    flows().into_iter().flat_map(sized)
}

/// Ports with no offloads, partial ones and full ones, and with rings of both kinds.
fn senders() -> impl Iterator<Item = Rig> {
    let full = TxOffloads::IPV4_HEADER | TxOffloads::L4_IPV4_FULL | TxOffloads::L4_IPV6_FULL;
    let offering = |tx_offloads| Profile { tx_offloads, ..Profile::nitro_v4() };
    [
        (Profile::no_llq(), TxMode::Auto),
        (Profile::nitro_v3(), TxMode::Llq256),
        (Profile::nitro_v4(), TxMode::Auto),
        (Profile::nitro_v4(), TxMode::Host),
        (offering(full), TxMode::Auto),
        (offering(TxOffloads::L4_IPV4_PARTIAL), TxMode::Auto),
        (offering(TxOffloads::empty()), TxMode::Auto),
    ]
    .into_iter()
    .map(|(profile, mode)| Rig::new(profile, Config::new().tx_mode(mode)))
}

#[track_caller]
pub fn sent_with_checksums(rig: &mut Rig, frame: &[u8]) -> Vec<u8> {
    let mut packet = rig.packet(frame);
    packet.request_checksums();
    rig.transmit(packet).unwrap()
}

#[test]
fn requested_checksums_are_right_whoever_computes_them() {
    for mut rig in senders() {
        for frame in samples() {
            let spoiled = frames::without_checksums(&frame);
            assert_eq!(sent_with_checksums(&mut rig, &spoiled), frame);
            let padded = |frame: &[u8]| [frame, &[0xaa; 7]].concat();
            assert_eq!(sent_with_checksums(&mut rig, &padded(&spoiled)), padded(&frame));
            let unasked = rig.packet(&spoiled);
            assert_eq!(rig.transmit(unasked), Ok(spoiled));
        }
    }
}

/// The fast paths take runs of like packets, so these bursts change kind at random places.
#[test]
fn bursts_of_any_mixture_get_the_checksums_that_they_ask_for() {
    for_each_seed(scaled(2, 50), |seed| {
        let mut rng = Rng::with_seed(seed);
        let narrow = Config::new().tx_mode(TxMode::Llq128);
        let others = [narrow, Config::new().fencing(Fencing::PerEntry)];
        for mut rig in senders().chain(others.map(|config| Rig::new(Profile::nitro_v4(), config))) {
            for _ in 0..40 {
                let (mut batch, mut expected) =
                    (Batch::with_capacity(rng.usize(1..70)), Vec::new());
                while batch.room() > 0 {
                    let (flow, asks, stays) =
                        (flows()[rng.usize(..8) % 6 % 4], rng.u8(..4) > 0, rng.bool());
                    let len =
                        *rng.choice(&[0, 60, 64, 65, 96, 97, 128, 129, 224, 225, 1514]).unwrap();
                    for _ in 0..rng.usize(1..40).min(batch.room()) {
                        let len = if rng.u8(..16) == 0 { rng.usize(..300) } else { len };
                        let frame =
                            with_random_header(Shape::default().sized(flow, len), stays, &mut rng);
                        let spoiled = frames::without_checksums(&frame);
                        let mut packet = rig.packet(&spoiled);
                        if asks {
                            packet.request_checksums();
                        }
                        batch.push(packet).unwrap();
                        expected.push(if asks { frame } else { spoiled });
                    }
                }
                assert_eq!(rig.queues[0].send(&mut batch).unwrap().refusal(), None);
                assert_eq!(rig.wire(), expected);
            }
        }
    });
}

/// Changes the fields of an IPv4 header that its checksum covers. Now and then that comes to zero.
fn with_random_header(mut frame: Vec<u8>, dont_fragment: bool, rng: &mut Rng) -> Vec<u8> {
    if frame[12] == 0x08 {
        let extreme = rng.choice([None, None, Some(0), Some(0xff)]).unwrap();
        for at in [15, 18, 19, 22].into_iter().chain(26..34) {
            frame[at] = extreme.unwrap_or_else(|| rng.u8(..));
        }
        frame[20] = if dont_fragment { 0x40 } else { 0 };
        if rng.u8(..8) == 0 {
            frame[18..20].fill(0);
            checksum::fill(&mut frame);
            frame.copy_within(24..26, 18);
        }
        checksum::fill(&mut frame);
    }
    frame
}

#[test]
fn software_steps_in_only_where_the_device_cannot() {
    for (mut rig, in_software) in senders().zip([2, 2, 0, 0, 0, 2, 4]) {
        flows()
            .into_iter()
            .for_each(|flow| _ = sent_with_checksums(&mut rig, &frames::of(flow, 99)));
        assert_eq!(rig.queues[0].stats().tx_csum_software, in_software);
    }
}

#[test]
fn a_udp_checksum_of_zero_goes_out_as_all_ones() {
    for flow in [frames::flow(1), frames::flow6(1)] {
        // A payload of the checksum of an all-zero payload makes the whole sum come to zero.
        let blank = Shape::default().around(flow, &[0, 0]);
        let frame = Shape::default().around(flow, &blank[blank.len() - 4..][..2]);
        assert_eq!(frame[frame.len() - 4..][..2], [0xff, 0xff]);
        for mut rig in senders() {
            assert_eq!(sent_with_checksums(&mut rig, &frames::without_checksums(&frame)), frame);
        }
    }
}

#[test]
fn a_fragment_gets_only_its_header_checksum() {
    let mut fragment = Shape { fragment: true, ..Shape::default() }.sized(frames::flow(1), 300);
    fragment[40] ^= 0xff; // As in a real first fragment, the UDP checksum does not cover just this.
    for mut rig in senders() {
        assert_eq!(sent_with_checksums(&mut rig, &frames::without_checksums(&fragment)), fragment);
        assert_eq!(sent_with_checksums(&mut rig, &frames::arp()), frames::arp());
    }
}

#[test]
fn chains_cut_at_odd_places_get_the_same_checksums() {
    for_each_seed(scaled(1, 20), |seed| {
        let mut rng = Rng::with_seed(seed);
        for mut rig in senders() {
            for frame in samples() {
                let spoiled = frames::without_checksums(&frame);
                let mut cuts: Vec<_> =
                    (0..rng.usize(..8)).map(|_| rng.usize(..frame.len())).collect();
                cuts.extend([0, frame.len()]);
                cuts.sort_unstable();
                let mut chain = rig.chain(cuts.windows(2).map(|cut| &spoiled[cut[0]..cut[1]]));
                chain.segments_mut()[0].request_checksums();
                assert_eq!(rig.transmit_chain(&mut chain), Ok(vec![frame]), "cut at {cuts:?}");
            }
        }
    });
}

#[test]
fn received_checksums_are_verified_correctly_whatever_the_device_says() {
    for (profile, quirks, vouches) in [
        (Profile::no_llq(), Quirks::empty(), false),
        (Profile::nitro_v4(), Quirks::empty(), true),
        (Profile::nitro_v4(), Quirks::FALSE_CHECKSUM_ERRORS, false),
        (Profile::nitro_v4(), Quirks::UNCHECKED_CHECKSUMS, false),
    ] {
        let mut rig = Rig::on(model(profile).quirks(quirks).quirk_odds(1), Config::new());
        for mut frame in samples() {
            for good in [frame.clone(), [&frame[..], &[0xaa; 7]].concat()] {
                let (_, packet) = rig.arrival(&good);
                assert_eq!(
                    (packet.checksum_verified(), checksum::is_valid(&packet)),
                    (vouches, true)
                );
            }
            *frame.last_mut().unwrap() ^= 1;
            let (_, packet) = rig.arrival(&frame);
            assert_eq!((packet.checksum_verified(), checksum::is_valid(&packet)), (false, false));
        }
        let mut bad_header = frames::of(frames::flow(1), 99);
        bad_header[22] ^= 1; // The TTL, which only the header's checksum covers.
        assert!(!checksum::is_valid(&rig.arrival(&bad_header).1));
    }
}

#[test]
fn mangled_frames_upset_neither_driver_nor_device() {
    let samples: Vec<_> = samples().collect();
    for_each_seed(scaled(1, 20), |seed| {
        let mut rng = Rng::with_seed(seed);
        for mut rig in senders() {
            for _ in 0..2000 {
                let mut frame = samples[rng.usize(..samples.len())].clone();
                for _ in 0..rng.u8(..4) {
                    let at = rng.usize(12..frame.len().min(100));
                    frame[at] = [0, 6, 17, 43, 44, 60, 0x45, rng.u8(..)][rng.usize(..8)];
                }
                frame.truncate(if rng.bool() { usize::MAX } else { rng.usize(18..150) });
                let mut packet = rig.packet(&frame);
                let was_valid = checksum::is_valid(&packet);
                packet.request_checksums();
                let Ok(sent) = rig.transmit(packet) else { continue };
                let changed = sent.iter().zip(&frame).filter(|(sent, given)| sent != given).count();
                assert!(sent.len() == frame.len() && changed <= 4, "{frame:x?}");
                assert!(!was_valid || checksum::is_valid(&rig.packet(&sent)), "{frame:x?}");
            }
        }
    });
}
