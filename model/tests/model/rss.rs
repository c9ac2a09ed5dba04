//! The hash, the table and flow steering.

use enara_defs::admin::{Command, Status};
use enara_defs::feature::{
    FeatureId, FlowRule, FlowType, FragmentBypass, HashFields, HashFunctions, RssFields,
    RssFunction, RssInput, RssKey, Steering, SteeringAction, SteeringReply, Timestamps,
};
use enara_model::{Level, Profile};
use zerocopy::IntoBytes;

use crate::driver::{Driver, bench};
use crate::frames::{V4, V6, arp_request, tcp, udp};
use crate::rings::Ring;

/// The key and the first flow of the example in Amazon's best-practices guide.
const KEY: [u32; 10] = [
    0x77d1c934, 0xa4c9bd87, 0x6e35dd17, 0xb2e3239e, 0x396d8a93, 0x2a95b472, 0x3ab37f56, 0x8edeb601,
    0x97af3b2f, 0x3a70e704,
];
const FLOWS: [[&str; 2]; 3] =
    [["1.2.3.4:7000", "1.2.3.5:7000"], ["1.2.3.4:1234", "1.2.3.5:80"], V6];

fn set_key(driver: &mut Driver, selected: HashFunctions, reverse: bool, initial_value: u32) {
    let mut key = RssKey { words: RssKey::WORDS, ..RssKey::default() };
    key.reversed_key.copy_from_slice(KEY.map(u32::to_be_bytes).as_flattened());
    if reverse {
        key.reversed_key.reverse();
    }
    let function = RssFunction { selected, initial_value, ..RssFunction::default() };
    let command = driver.setting(FeatureId::RSS_FUNCTION, &function, key.as_bytes());
    driver.run(command)
}

fn hashes<const N: usize>(driver: &mut Driver, flows: [[&str; 2]; N]) -> [u32; N] {
    let mut ring = driver.rx(16);
    flows.map(|flow| {
        driver.model.deliver(&tcp(flow, 0));
        driver.rx_completions(&mut ring)[0].hash
    })
}

#[test]
fn one_rule_gives_all_three_of_amazons_answers() {
    for (reverse, initial_value, expected) in [
        (true, 0, [0xa9828bd4, 0xf9c71cbe, 0x160e0b99]),
        (false, 0, [0xa4a1471a, 0x43a21f57, 0xd0583ab2]),
        (false, u32::MAX, [0x5b5eb8e5, 0xbc5de0a8, 0x2fa7c54d]),
    ] {
        let mut driver = Driver::new(bench(Profile::nitro_v4()));
        set_key(&mut driver, HashFunctions::TOEPLITZ, reverse, initial_value);
        assert_eq!(hashes(&mut driver, FLOWS), expected);
    }
}

#[test]
fn a_fixed_key_hashes_both_directions_alike_in_16_bits() {
    let flows = [FLOWS[0], FLOWS[1], [FLOWS[1][1], FLOWS[1][0]]];
    let hashes = hashes(&mut Driver::new(bench(Profile::no_llq())), flows);
    assert_eq!(hashes, [0x50705070, 0x3cc23cc2, 0x3cc23cc2]);
}

#[test]
fn crc32_is_another_function() {
    let mut driver = Driver::new(bench(Profile::nitro_v5()));
    set_key(&mut driver, HashFunctions::CRC32, true, 0);
    // zlib's CRC-32 of 01020304 01020305 1b58 1b58.
    assert_eq!(hashes(&mut driver, [FLOWS[0]]), [0x32b7886d]);
}

#[test]
fn ports_can_be_left_out_of_the_hash() {
    let mut driver = Driver::new(bench(Profile { hash_input: true, ..Profile::nitro_v4() }));
    let selected = [HashFields::SOURCE_IP | HashFields::DESTINATION_IP; 16];
    let fields = RssFields { selected, ..RssFields::default() };
    let command = driver.setting(FeatureId::RSS_INPUT, &RssInput::default(), fields.as_bytes());
    driver.run::<()>(command);
    let [one, other_ports, other_addresses] = hashes(&mut driver, FLOWS);
    assert!(one == other_ports && one != other_addresses);
}

/// Which of the rings a frame arrives on.
fn queue_of(driver: &Driver, rings: &mut [Ring], frame: &[u8]) -> Option<usize> {
    driver.model.deliver(frame);
    rings.iter_mut().position(|ring| !driver.receive(ring).is_empty())
}

#[test]
fn the_hash_picks_an_entry_and_unhashed_frames_go_to_queue_0() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()));
    let mut rings = [(); 4].map(|()| driver.rx(16));
    set_key(&mut driver, HashFunctions::TOEPLITZ, true, 0);
    driver.spread(&[&rings[2], &rings[3], &rings[0], &rings[1]]);
    // Entries 84, 62 and 25.
    let queues = FLOWS.map(|flow| queue_of(&driver, &mut rings, &udp(flow, 0)));
    assert_eq!(queues, [Some(2), Some(0), Some(3)]);
    assert_eq!(queue_of(&driver, &mut rings, &arp_request(2)), Some(0));
}

#[test]
fn without_a_table_a_strict_model_delivers_only_unhashed_frames() {
    for (level, expected) in [(Level::Advice, None), (Level::Required, Some(0))] {
        let mut driver = Driver::new(bench(Profile::nitro_v4()).level(level));
        let mut rings = [driver.empty_rx(16)];
        driver.post(&mut rings[0], 0..15);
        assert_eq!(queue_of(&driver, &mut rings, &arp_request(2)), Some(0));
        assert_eq!(queue_of(&driver, &mut rings, &udp(V4, 0)), expected);
    }
}

#[test]
fn a_steering_rule_comes_before_rss_until_it_is_removed() {
    // Leaving the slot to the device is against advice.
    let profile = Profile { steering_slots: 1, ..Profile::nitro_v5() };
    let mut driver = Driver::new(bench(profile).level(Level::Required));
    let mut rings = [(); 3].map(|()| driver.rx(16));
    let mut rule =
        FlowRule { destination_port: 80, destination_port_mask: 0xffff, ..FlowRule::default() };
    rule.source_ip[..3].copy_from_slice(&[192, 0, 2]);
    rule.source_ip_mask[..3].fill(0xff);
    let add = Steering {
        action: SteeringAction::ADD,
        flow_type: FlowType::UDP4,
        queue: 1,
        slot: Steering::ANY_SLOT,
        ..Steering::default()
    };
    let add = driver.setting(FeatureId::STEERING, &add, rule.as_bytes());
    let SteeringReply { slot, .. } = driver.run(add);
    assert_eq!(driver.attempt(add).status, Status::OUT_OF_RESOURCES);

    assert_eq!(queue_of(&driver, &mut rings, &udp(V4, 0)), Some(1));
    let other_port = udp([V4[0], "192.0.2.2:81"], 0);
    for other in [tcp(V4, 0), udp(V6, 0), other_port, udp(FLOWS[1], 0)] {
        assert_eq!(queue_of(&driver, &mut rings, &other), Some(2));
    }
    let remove = Steering { action: SteeringAction::REMOVE, slot, ..Steering::default() };
    driver.run::<()>(Command::set_feature(FeatureId::STEERING, &remove, None));
    assert_eq!(queue_of(&driver, &mut rings, &udp(V4, 0)), Some(2));
    driver.assert_clean();
}

/// After a reset, Amazon's driver restores its rules and sets timestamps, even to off, before it has
/// a queue. The fragment bypass comes last.
#[test]
fn rules_that_precede_their_queue_take_effect_once_it_exists() {
    let mut driver = Driver::new(bench(Profile::nitro_v6()));
    let rule = FlowRule::default();
    let (action, flow_type) = (SteeringAction::ADD, FlowType::UDP4);
    let add = Steering { action, flow_type, queue: 1, slot: 63, ..Steering::default() };
    let add = driver.setting(FeatureId::STEERING, &add, rule.as_bytes());
    driver.run::<()>(add);
    driver.set(FeatureId::TIMESTAMPS, &Timestamps::default());
    let mut rings = [(); 3].map(|()| driver.rx(16));
    driver.set(FeatureId::FRAGMENT_BYPASS, &FragmentBypass { enable: 1, reserved: [0; 3] });
    assert_eq!(queue_of(&driver, &mut rings, &udp(V4, 0)), Some(1));
    assert_eq!(queue_of(&driver, &mut rings, &tcp(V4, 0)), Some(2));
    driver.assert_clean();
}
