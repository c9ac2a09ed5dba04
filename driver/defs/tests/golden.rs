//! Golden bytes for layouts that no stock driver exercises on the model.
//!
//! Driver and model share these layouts, so a wrong one would pass on both sides. The bytes came
//! from filling the structs of Amazon's Linux headers with the same values, in C.

use enara_defs::admin::{Buffer, Command, Opcode, Reply};
use enara_defs::aenq::{Advisories, Event, Group, KeepAlive};
use enara_defs::feature::*;
use enara_defs::io::*;
use enara_defs::regs::ResetReason;
use enara_defs::stats::{Express, ExpressMode, GetStats, Metrics, StatsType};
use enara_defs::{Address, Layout};
use zerocopy::IntoBytes;

const ADDRESS: u64 = 0x1122_3344_5566;

/// `golden` leaves out trailing zeros.
#[track_caller]
fn check(value: impl Layout, golden: &str) {
    let digits: String = value.as_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(digits, format!("{:0<1$}", golden.replace(' ', ""), digits.len()));
}

#[test]
fn flow_steering() {
    let add = Steering {
        action: SteeringAction::ADD,
        flow_type: FlowType::UDP6,
        queue: 3,
        slot: Steering::ANY_SLOT,
        ..Steering::default()
    };
    let command = Command::set_feature(FeatureId::STEERING, &add, Some(Buffer::new(ADDRESS, 128)));
    check(command, "00000904 80000000 66554433 22110000 001e0000 01060300 ffff");
    let address = |first: u128| first.to_le_bytes();
    let rule = FlowRule {
        destination_ip: address(1),
        destination_ip_mask: address(2),
        source_ip: address(3),
        source_ip_mask: address(4),
        destination_port: 5,
        destination_port_mask: 6,
        source_port: 7,
        source_port_mask: 8,
        tos: 9,
        tos_mask: 10,
        ..FlowRule::default()
    };
    check(
        rule,
        "01000000 00000000 00000000 00000000 02000000 00000000 00000000 00000000 \
         03000000 00000000 00000000 00000000 04000000 00000000 00000000 00000000 \
         05000600 07000800 090a",
    );
}

#[test]
fn the_clock_and_timestamps() {
    let reply = Address::new(ADDRESS);
    let phc =
        Phc { doorbell: 1, expiry_us: 2, back_off_us: 3, reply, reply_len: 64, ..Phc::default() };
    check(
        Command::set_feature(FeatureId::PHC, &phc, None),
        "00000900 00000000 00000000 00000000 001d0000 00000000 01000000 02000000 \
         03000000 66554433 22110000 40",
    );
    let errors = PhcErrors::ERROR_BOUND;
    let reading =
        PhcReply { id: 1, nanoseconds: 2, error_bound_ns: 3, errors, ..PhcReply::default() };
    check(reading, "01000000 00000000 02000000 00000000 00000000 00000000 03000000 02");
    let timestamps = Timestamps { version: 1, tx: 0, rx: 1 };
    check(
        Command::set_feature(FeatureId::TIMESTAMPS, &timestamps, None),
        "00000900 00000000 00000000 00000000 001f0000 010001",
    );
}

#[test]
fn long_completions_and_must_be_zero_bits() {
    let status = RxCompletion::MUST_BE_ZERO | rx_done::FRAGMENT;
    let base = RxCompletion { status, len: 1, id: 2, hash: 3, queue: 4, offset: 5, reserved: 0 };
    check(
        LongRxCompletion { base, reserved: 0, nanoseconds: 7 << 32 | 6 },
        "80800200 01000200 03000000 04000500 00000000 00000000 06000000 07",
    );
    let status = tx_done::ID.put(1) | tx_done::MUST_BE_ZERO.mask | tx_done::PHASE;
    let base = TxCompletion { status, queue: 2, sq_head: 3 };
    check(LongTxCompletion { base, nanoseconds: 4 }, "010000c1 02000300 04");
}

#[test]
fn tso_and_fields_that_are_split_over_two_words() {
    let meta = TxMeta {
        control: TxMeta::CONTROL | meta::MSS_HIGH.put(8949 >> 10),
        headers: meta_headers::MSS_LOW.put(8949) | meta_headers::L4_WORDS.put(8),
        ..TxMeta::default()
    };
    check(meta, "0040b804 00000000 000048bd");
    let work = tx_offload::TSO | tx_offload::DONT_FRAGMENT | tx_offload::L3.put(l3::IPV6);
    let descriptor = TxDescriptor {
        control: tx::ID_HIGH.put(0xabcd >> 10),
        offload: tx_offload::ID_LOW.put(0xabcd) | work,
        address_low: 0x3344_5566,
        address_high: 0x1122,
        reserved: 0,
        header_len: 96,
    };
    check(descriptor, "00002a00 9b0040f3 66554433 22110060");
    assert_eq!((meta.mss(), descriptor.id(), descriptor.address()), (8949, 0xabcd, ADDRESS));
}

#[test]
fn statistics() {
    let (buffer, metrics) = (Buffer::new(ADDRESS, 512), Metrics::all().bits().into());
    let request = GetStats { buffer, kind: StatsType::CUSTOMER, metrics, ..GetStats::default() };
    check(
        Command::new(Opcode::GET_STATS, &request),
        "00000b00 00020000 66554433 22110000 04000000 00000000 3f",
    );
    let express = Express {
        mode: ExpressMode::UDP,
        tx_packets: 3,
        eligible_tx_packets: 4,
        rx_packets: 5,
        resource_percent: 6,
    };
    check(
        Reply::new(&express),
        "00000000 00000000 02000000 00000000 03000000 00000000 04000000 00000000 \
         05000000 00000000 06",
    );
}

#[test]
fn events_and_hints() {
    let hints = Hints {
        register_read_ms: 1,
        keep_alive_ms: 2,
        tx_completion_ms: 3,
        late_completions_before_reset: 4,
        admin_ms: 5,
        tx_watchdog_ms: 6,
        tx_segments: 7,
        rx_segments: 8,
        ..Hints::default()
    };
    check(hints, "01000200 03000400 05000600 070008");
    check(
        Event::new(Group::ADVISORY, &Advisories { codes: 5 }),
        "06000000 00000000 00000000 00000000 05",
    );
    let totals = KeepAlive { rx_drops: 1, tx_drops: 2, rx_overruns: 3 };
    check(
        Event::new(Group::KEEP_ALIVE, &totals),
        "04000000 00000000 00000000 00000000 01000000 00000000 02000000 00000000 \
         03",
    );
}

#[test]
fn the_newer_fields_of_negotiation() {
    let attributes = DeviceAttributes {
        features: [FeatureId::STEERING].into_iter().collect(),
        capabilities: Capabilities::MUST_BE_ZERO | Capabilities::EXPRESS_STATS,
        mac: [1, 2, 3, 4, 5, 6],
        steering_slots: 7,
        max_mtu: 8,
        ..DeviceAttributes::default()
    };
    check(
        attributes,
        "00000000 00000000 00000040 12000000 00000000 00000000 01020304 05060700 \
         08",
    );
    let llq = Llq {
        version: 1,
        recommended_entry_size: EntrySize::BYTES_256.bits() as u8,
        wide_depth: 512,
        flags: LlqFlags::BURST_LIMIT,
        burst_bytes: 2048,
        ..Llq::default()
    };
    check(llq, "00000000 00000000 00000000 00000000 00000000 00000000 01040002 02000008");
    let bypass = FragmentBypass { enable: 1, ..FragmentBypass::default() };
    check(
        Command::set_feature(FeatureId::FRAGMENT_BYPASS, &bypass, None),
        "00000900 00000000 00000000 00000000 00080000 01",
    );
    let page = HostPage {
        driver_major: 2,
        driver_minor: 3,
        driver_subminor: 4,
        specification: HostPage::SPECIFICATION,
        function: 5,
        cpus: 6,
        driver_features: DriverFeatures::PHC | DriverFeatures::TX_IPV6_CHECKSUM,
        ..HostPage::default()
    };
    let from_the_version: [u8; 24] = page.as_bytes()[172..].try_into().unwrap();
    check(from_the_version, "02030400 00000000 00000000 00020500 06000000 8001");
}

#[test]
fn an_extended_reset_reason() {
    assert_eq!(ResetReason::DEVICE_REQUEST.control(), 0x3100_0001);
    assert_eq!(ResetReason::from_control(0x3100_0001), ResetReason::DEVICE_REQUEST);
}
