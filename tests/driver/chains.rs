//! Frames in several buffers, and TCP segmentation.

use enara::{Chain, Config, Refusal, TxMode};
use enara_defs::feature::TxOffloads;
use enara_model::{Fault, Profile, Quirks};
use enara_tests::frames::{self, Shape};
use enara_tests::{Rig, model};

fn small_buffers() -> Config {
    Config::new().mtu(9001).buffer_size(2048)
}

fn with_tso(profile: Profile) -> Profile {
    let tso = TxOffloads::TSO_IPV4 | TxOffloads::TSO_IPV6;
    Profile { tx_offloads: profile.tx_offloads | tso, ..profile }
}

pub fn bytes(chain: &Chain) -> Vec<u8> {
    chain.segments().iter().flat_map(|segment| segment.iter().copied()).collect()
}

#[test]
fn jumbo_frames_go_round_in_small_buffers() {
    for profile in Profile::all() {
        let mut rig = Rig::on(model(profile).quirks(Quirks::all()), small_buffers().rx_ring(256));
        let mut chain = Chain::new();
        for (number, len) in (0..300).zip((60..=9015).rev().step_by(199).cycle()) {
            let flow = frames::flow(number);
            let frame = frames::of(flow, len);
            rig.model.deliver(&frame);
            rig.settle();
            assert!(rig.queues[0].recv_chain(&mut chain).unwrap());
            assert_eq!(bytes(&chain), frame);
            assert_eq!(chain.segments()[0].rss_hash(), rig.port.predictor().hash(flow).ok());
            assert_eq!(rig.transmit_chain(&mut chain), Ok(vec![frame]));
            assert!(chain.segments().is_empty() && !rig.queues[0].recv_chain(&mut chain).unwrap());
        }
    }
}

#[test]
fn a_frame_too_long_for_one_packet_is_dropped_and_counted() {
    let mut rig = Rig::new(Profile::nitro_v4(), small_buffers());
    rig.model.deliver(&frames::numbered(1, 9000));
    rig.arrival(&frames::numbered(2, 2000));
    assert_eq!(rig.queues[0].stats().rx_length_errors, 1);
}

#[test]
fn a_frame_of_several_empty_buffers_is_dropped_and_counted() {
    let device = model(Profile::nitro_v4()).quirks(Quirks::EMPTY_TAILS).quirk_odds(1);
    let mut rig = Rig::on(device, Config::new());
    let (frame, mut chain) = (frames::numbered(1, 100), Chain::new());
    rig.model.inject(Fault::EmptyRxFrame);
    rig.model.deliver(&frames::numbered(0, 100));
    rig.model.deliver(&frame);
    rig.settle();
    assert!(rig.queues[0].recv_chain(&mut chain).unwrap());
    assert_eq!((bytes(&chain), rig.queues[0].stats().rx_length_errors), (frame, 1));
}

#[test]
fn a_refused_chain_keeps_its_frame() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new().tx_mode(TxMode::Llq128));
    let long_headers =
        |ip_options| Shape { ip_options, ..Shape::default() }.sized(frames::flow6(1), 1400);
    for (frame, piece, why) in [
        (frames::numbered(1, 1515), 500, Refusal::TooLong),
        (frames::numbered(1, 1500), 50, Refusal::TooManySegments),
        (vec![1; 13], 5, Refusal::TooShort),
        (long_headers(80), 100, Refusal::HeadersTooLong),
        (long_headers(800), 100, Refusal::HeadersTooLong),
    ] {
        let mut chain = rig.chain(frame.chunks(piece));
        assert_eq!(rig.transmit_chain(&mut chain), Err(why));
        assert_eq!(bytes(&chain), frame);
        rig.queues[0].recycle_chain(&mut chain);
    }
    assert_eq!(rig.transmit_chain(&mut Chain::new()), Err(Refusal::TooShort));
}

#[test]
fn the_device_cuts_tcp_into_the_segments_that_etherparse_would_build() {
    let payload = frames::pattern(1, 25_000);
    for profile in [Profile::no_llq(), Profile::nitro_v3(), Profile::nitro_v4()] {
        let mut rig = Rig::new(with_tso(profile), Config::new());
        assert!(rig.port.info().offloads.tso_ipv4 && rig.port.info().offloads.tso_ipv6);
        for flow in [frames::flow(1), frames::flow6(1)].map(frames::tcp) {
            for mss in [536, 1025, 1428] {
                let shape = Shape { tcp_options: 12, ..Shape::default() };
                let whole = frames::without_checksums(&shape.around(flow, &payload));
                let mut chain = rig.chain(whole.chunks(1900));
                chain.request_segmentation(mss);
                let segments = (0..).zip(payload.chunks(mss.into())).map(|(id, piece)| {
                    Shape { id, sequence: u32::from(id) * u32::from(mss), ..shape }
                        .around(flow, piece)
                });
                assert_eq!(rig.transmit_chain(&mut chain), Ok(segments.collect()));
            }
        }
    }
}

#[test]
fn segmentation_is_refused_where_it_cannot_work() {
    let (udp, tcp) = (frames::flow(1), frames::tcp(frames::flow(1)));
    for (profile, frame, mss, why) in [
        (Profile::nitro_v4(), frames::of(tcp, 5000), 1000, Refusal::CannotSegment),
        (with_tso(Profile::nitro_v4()), frames::of(udp, 5000), 1000, Refusal::CannotSegment),
        (with_tso(Profile::nitro_v4()), frames::numbered(1, 5000), 1000, Refusal::CannotSegment),
        (with_tso(Profile::nitro_v4()), frames::of(tcp, 5000), 1461, Refusal::TooLong),
    ] {
        let mut rig = Rig::new(profile, Config::new());
        let mut chain = rig.chain(frame.chunks(1900));
        chain.request_segmentation(mss);
        assert_eq!(rig.transmit_chain(&mut chain), Err(why));
        assert_eq!(bytes(&chain), frame);
    }
}
