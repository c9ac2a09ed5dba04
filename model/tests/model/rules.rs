//! Every rule is broken on purpose, and the model must name that rule and no other.

use std::collections::BTreeSet;

use enara_defs::Address;
use enara_defs::admin::{
    Buffer, Command, CommandFlags, CreateCq, CreateSq, DestroyCq, Direction, Opcode, Placement,
    Status,
};
use enara_defs::aenq::Groups;
use enara_defs::feature::{
    AenqConfig, DriverFeatures, FeatureId, FlowRule, FlowType, FragmentBypass, Llq, Mtu, Phc,
    RssFunction, RssKey, Steering, SteeringAction, Timestamps,
};
use enara_defs::io::{RxDescriptor, l3, l4, meta, meta_headers, rx, tx, tx_offload};
use enara_defs::regs::{self, ResetReason, readless};
use enara_defs::stats::{GetStats, StatsType};
use enara_hal::trace::Access::{self, *};
use enara_model::{Device, Level, Profile, Rule, ordering};
use zerocopy::{IntoBytes, transmute};

use crate::driver::{ADMIN_DEPTH, BASE, Driver, MEMORY, MOMENT, bench};
use crate::frames::{V4, V6, build, ip, udp};
use crate::rings::Packet;

/// A rule, the device to break it on, and how, starting from a driver that is ready for queues.
type Case = (Rule, fn() -> Profile, fn(&mut Driver));

const OLD: fn() -> Profile = Profile::no_llq;
const V3: fn() -> Profile = Profile::nitro_v3;
const NEW: fn() -> Profile = Profile::nitro_v6;

const REGISTERS: &[Case] = &[
    (Rule::RegisterWidth, NEW, |d| d.write(regs::CONTROL + 2, 0)),
    (Rule::RegisterWidth, NEW, |d| device(d, |device| device.read_bar0(0, &mut [0; 8]))),
    (Rule::RegisterWidth, NEW, |d| device(d, |device| device.write_bar0(0x4c, &[1]))),
    (Rule::RegisterUnknown, NEW, |d| d.write(0x48, 0)),
    (Rule::RegisterUnknown, NEW, |d| _ = d.bus.read_register(0x48)),
    (Rule::RegisterUnknown, NEW, |d| device(d, |device| device.write_bar2(1 << 30, &[0; 8]))),
    (Rule::RegisterUnknown, NEW, |d| {
        let ring = d.tx(16);
        d.run::<()>(ring.destruction());
        d.ring_doorbell(&ring);
    }),
    (Rule::LlqRead, NEW, |d| device(d, |device| device.read_bar2(0, &mut [0; 8]))),
    (Rule::LlqStoreWidth, NEW, |d| device(d, |device| device.write_bar2(0, &[0; 4]))),
    (Rule::LlqPartialEntry, NEW, |d| {
        let mut ring = d.tx(16);
        let (window, _) = d.bus.llq_window().unwrap();
        let (last_word, mut unwritten) = (ring.sq.llq_offset as usize + 248, [0; 8]);
        window.read(last_word, &mut unwritten).unwrap();
        let packet = d.packet(&mut ring, &udp(V4, 18), 1);
        d.push(&mut ring, &packet);
        window.write(last_word, &unwritten).unwrap();
        d.ring_doorbell(&ring);
    }),
    (Rule::ResetUnfinished, NEW, |d| {
        d.write(regs::CONTROL, ResetReason::NORMAL.control());
        d.write(regs::CONTROL, 0);
    }),
    (Rule::ResetUnfinished, NEW, |d| {
        d.write(regs::CONTROL, ResetReason::NORMAL.control());
        d.bus.pause(MOMENT);
        d.write(regs::CONTROL, 0);
        d.set_up_admin();
    }),
    (Rule::ResetReason, OLD, |d| _ = d.reset(ResetReason::DEVICE_REQUEST)),
    (Rule::ResetSkipped, NEW, Driver::set_up_admin),
    (Rule::ReadlessUnavailable, NEW, |d| {
        d.write(regs::CONTROL, ResetReason::NORMAL.control());
        d.write(regs::READLESS_REQUEST, readless::OFFSET.put(regs::STATUS));
    }),
    (
        Rule::ReadlessUnavailable,
        || Profile { readless: false, ..NEW() },
        |d| d.write(regs::READLESS_REQUEST, readless::OFFSET.put(regs::STATUS)),
    ),
];

const COMMANDS: &[Case] = &[
    (Rule::AdminNotReady, NEW, |d| {
        d.reset(ResetReason::NORMAL);
        d.set_up_admin();
        assert_eq!(d.attempt(attributes()).status, Status::UNKNOWN_ERROR);
    }),
    (Rule::NoPrecedent, NEW, |d| {
        d.reset(ResetReason::NORMAL);
        d.set_up_ring(regs::ADMIN_SQ_LOW, regs::ADMIN_SQ_SHAPE, ADMIN_DEPTH);
    }),
    (Rule::NoPrecedent, NEW, |d| d.submit(Command { id: ADMIN_DEPTH, ..attributes() })),
    (Rule::NoPrecedent, NEW, |d| {
        d.set(FeatureId::AENQ, &AenqConfig { supported: Groups::all(), enabled: Groups::all() });
    }),
    (Rule::NoPrecedent, NEW, |d| {
        d.empty_rx(16);
        let reply = Address::new(d.alloc(64));
        d.set(FeatureId::PHC, &Phc { reply, reply_len: 64, ..Phc::default() });
    }),
    (Rule::NoPrecedent, NEW, |d| {
        let (action, flow_type) = (SteeringAction::ADD, FlowType::UDP6);
        let add = Steering { action, flow_type, ..Steering::default() };
        let rule = FlowRule { tos_mask: 0xfc, ..FlowRule::default() };
        let command = d.setting(FeatureId::STEERING, &add, rule.as_bytes());
        d.run::<()>(command);
    }),
    (Rule::NoPrecedent, NEW, |d| {
        d.set(FeatureId::FRAGMENT_BYPASS, &FragmentBypass { enable: 1, reserved: [0; 3] });
    }),
    (Rule::NoPrecedent, NEW, |d| {
        d.empty_rx(16);
        d.set(FeatureId::FRAGMENT_BYPASS, &FragmentBypass::default());
    }),
    (Rule::NoPrecedent, NEW, |d| {
        d.empty_rx(16);
        d.set(FeatureId::TIMESTAMPS, &Timestamps { version: 0, tx: 0, rx: 1 });
    }),
    (Rule::NoPrecedent, NEW, |d| {
        d.set(FeatureId::TIMESTAMPS, &Timestamps { version: 0, tx: 1, rx: 0 });
        d.tx(16);
    }),
    (Rule::BadParameter, Profile::nitro_v5, |d| {
        let wanted = Timestamps { version: 0, tx: 1, rx: 1 };
        refused(d, Command::set_feature(FeatureId::TIMESTAMPS, &wanted, None));
    }),
    (Rule::Phase, NEW, |d| d.submit(Command { flags: CommandFlags::PHASE, ..attributes() })),
    (Rule::IdInUse, NEW, |d| {
        d.enqueue(attributes());
        d.submit(attributes());
    }),
    (Rule::ReservedBits, NEW, |d| d.submit(Command { id: 0x1000, ..attributes() })),
    (Rule::RingOverflow, NEW, |d| {
        d.write(regs::ADMIN_DOORBELL, (d.commands + ADMIN_DEPTH + 1).into());
    }),
    (Rule::RingOverflow, NEW, |d| d.write(regs::AENQ_DOORBELL, 32)),
    (Rule::NotOffered, NEW, |d| refused(d, Command::new(Opcode(5), &()))),
    (Rule::NotOffered, OLD, |d| refused(d, Command::get_feature(FeatureId::LLQ, 1, None))),
    (Rule::NotOffered, NEW, |d| {
        d.declare(2, DriverFeatures::empty());
        refused(d, Command::get_feature(FeatureId::PHC, 0, None));
    }),
    (Rule::NotOffered, OLD, |d| {
        let request = GetStats { kind: StatsType::ENI, ..GetStats::default() };
        refused(d, Command::new(Opcode::GET_STATS, &request));
    }),
    (Rule::NotOffered, OLD, |d| {
        let groups = AenqConfig { supported: Groups::empty(), enabled: Groups::all() };
        refused(d, Command::set_feature(FeatureId::AENQ, &groups, None));
    }),
    (Rule::BadParameter, NEW, |d| {
        refused(d, Command::set_feature(FeatureId::MTU, &Mtu { mtu: 9217 }, None));
    }),
    (Rule::BadParameter, NEW, |d| {
        refused(d, Command::set_feature(FeatureId::LLQ, &Llq::default(), None));
    }),
    (Rule::CommandBuffer, NEW, |d| {
        let buffer = Buffer::new(d.alloc(40), 40);
        refused(d, Command::get_feature(FeatureId::RSS_FUNCTION, 0, Some(buffer)));
    }),
    (Rule::CommandBuffer, V3, |d| {
        let offer: RssFunction = d.get(FeatureId::RSS_FUNCTION);
        let command = d.setting(FeatureId::RSS_FUNCTION, &offer, RssKey::default().as_bytes());
        refused(d, Command { flags: CommandFlags::BUFFER, ..command });
    }),
    (Rule::RssDeadQueue, NEW, |d| {
        let ring = d.empty_rx(16);
        let table = d.table([ring.cq.index].into_iter());
        refused(d, table);
    }),
    (Rule::RssDeadQueue, NEW, |d| {
        let ring = d.empty_rx(16);
        d.run::<()>(ring.destruction());
        d.empty_rx(16);
        let table = d.table([ring.sq.index].into_iter());
        refused(d, table);
    }),
    (Rule::ClockRate, NEW, |d| {
        let phc: Phc = d.get(FeatureId::PHC);
        let reply = Address::new(d.alloc(64));
        d.set(FeatureId::PHC, &Phc { reply, reply_len: 64, ..phc });
        (0..125).for_each(|id| d.write(phc.doorbell, id));
        d.assert_clean();
        d.write(phc.doorbell, 125);
    }),
];

const QUEUES: &[Case] = &[
    (Rule::HostPage, NEW, |d| {
        d.declare(0, DriverFeatures::all());
        refused_cq(d, |_| ());
    }),
    (Rule::QueueOrder, NEW, |d| refused_sq(d, Direction::RX, 4, 16, |sq| sq.cq += 1)),
    (Rule::QueueOrder, NEW, |d| {
        let index = d.tx(16).cq.index;
        refused(d, Command::new(Opcode::DESTROY_CQ, &DestroyCq { index, reserved: 0 }));
    }),
    (Rule::QueueCount, OLD, |d| {
        (0..8).for_each(|_| _ = d.empty_rx(16));
        refused_sq(d, Direction::RX, 4, 16, |_| ());
    }),
    (Rule::QueueDepth, NEW, |d| refused_cq(d, |cq| cq.depth = 24)),
    (Rule::QueueDepth, OLD, |d| refused_cq(d, |cq| cq.depth = 2048)),
    (Rule::QueueDepth, Profile::nitro_v4, |d| refused_sq(d, Direction::TX, 2, 1024, |_| ())),
    (Rule::EntrySize, NEW, |d| refused_cq(d, |cq| cq.entry_words = 3)),
    (Rule::EntrySize, V3, |d| refused_sq(d, Direction::TX, 4, 16, |_| ())),
    (Rule::CqAlignment, NEW, |d| refused_cq(d, |cq| cq.ring.low += 64)),
    (Rule::RingAlignment, NEW, |d| _ = create_sq(d, Direction::RX, 4, 16, |sq| sq.ring.low += 64)),
    (Rule::RingNotZeroed, NEW, |d| {
        let ring = d.place(&[0xff; 256]).address;
        refused_cq(d, |cq| cq.ring = ring);
    }),
    (Rule::CqVector, NEW, |d| refused_cq(d, |cq| (cq.flags, cq.vector) = (0, 0))),
    (Rule::CqVector, NEW, |d| refused_cq(d, |cq| cq.vector = 129)),
    (Rule::LlqNotConfigured, NEW, |d| {
        let before_the_reset = d.llq;
        d.reset(ResetReason::NORMAL);
        d.set_up_admin();
        d.set_up_aenq();
        d.declare(2, DriverFeatures::all());
        d.llq = before_the_reset;
        refused_sq(d, Direction::TX, 2, 16, |_| ());
    }),
    (Rule::LlqRingAddress, NEW, |d| {
        _ = create_sq(d, Direction::TX, 2, 16, |sq| sq.ring.low = 4096)
    }),
    (Rule::HostTxRefused, NEW, |d| {
        refused_sq(d, Direction::TX, 2, 16, |sq| sq.placement = Placement::HOST);
    }),
];

const PACKETS: &[Case] = &[
    (Rule::DoorbellBackwards, NEW, |d| {
        let mut ring = d.rx(16);
        ring.tail -= 1;
        d.ring_doorbell(&ring);
    }),
    (Rule::RingOverflow, NEW, |d| {
        let mut ring = d.rx(16);
        d.post(&mut ring, [15]);
    }),
    (Rule::DoorbellSplitsPacket, OLD, |d| {
        let mut ring = d.tx(16);
        let packet = d.packet(&mut ring, &udp(V4, 18), 1);
        d.push(&mut ring, &packet);
        d.write(ring.sq.doorbell, 1);
        d.ring_doorbell(&ring);
        assert_eq!(d.model.take_sent().len(), 1);
    }),
    (Rule::Phase, NEW, |d| lost(d, 1, |p| p.data[0].control ^= tx::PHASE)),
    (Rule::DescriptorFlags, NEW, |d| lost(d, 1, |p| p.data[0].control ^= tx::COMPLETION)),
    (Rule::DescriptorFlags, NEW, |d| lost(d, 2, |p| p.data[1].control |= tx::FIRST)),
    (Rule::DescriptorFlags, NEW, |d| {
        lost(d, 1, |p| p.meta.as_mut().unwrap().control ^= meta::STORE)
    }),
    (Rule::IdRange, NEW, |d| lost(d, 1, |p| p.data[0].control |= tx::ID_HIGH.put(1))),
    (Rule::IdInUse, NEW, |d| {
        let mut ring = d.tx(16);
        let packet = d.packet(&mut ring, &udp(V4, 18), 1);
        (0..2).for_each(|_| d.push(&mut ring, &packet));
        d.ring_doorbell(&ring);
    }),
    (Rule::MetaMissing, NEW, |d| lost(d, 1, |p| p.meta = None)),
    (Rule::MetaMissing, V3, |d| {
        lost(d, 1, |p| {
            offload(p, CHECKSUM);
            p.meta = None;
        });
    }),
    (Rule::MetaMismatch, NEW, |d| lost(d, 1, |p| p.data[0].offload |= CHECKSUM)),
    (Rule::TooManySegments, NEW, |d| lost(d, 18, |_| ())),
    (Rule::NoRoomForMeta, NEW, |d| assert_eq!(sent(d, &udp(V4, 400), 17, |_| ()), 1)),
    (Rule::HeaderTooLong, V3, |d| lost(d, 1, |p| p.data[0].header_len = 97)),
    (Rule::HeaderTooLong, OLD, |d| lost(d, 1, |p| p.data[0].header_len = 97)),
    (Rule::HeadersSplit, V3, |d| {
        let (ip, from, to) = ip(V6);
        let options = vec![etherparse::TcpOptionElement::Timestamp(1, 2); 4];
        let frame = build!(ip.tcp(from, to, 1, 1).options(&options).unwrap(), &[]);
        assert_eq!((frame.len(), sent(d, &frame, 1, |_| ())), (14 + 40 + 60, 0));
    }),
    (Rule::HeadersSplit, OLD, |d| assert_eq!(sent(d, &udp(V4, 0), 2, |_| ()), 0)),
    (Rule::FrameSize, NEW, |d| assert_eq!(sent(d, &udp(V4, 1473), 1, |_| ()), 0)),
    (Rule::FrameSize, NEW, |d| assert_eq!(sent(d, &[0; 13], 1, |_| ()), 0)),
    (Rule::BurstLimit, NEW, |d| {
        let mut ring = d.tx(32);
        for burst in [8, 9] {
            d.assert_clean();
            for _ in 0..burst {
                let packet = d.packet(&mut ring, &udp(V4, 18), 1);
                d.push(&mut ring, &packet);
            }
            d.ring_doorbell(&ring);
        }
    }),
    (Rule::OffloadNotOffered, NEW, |d| lost(d, 1, |p| offload(p, CHECKSUM | tx_offload::TSO))),
    (Rule::OffloadNotOffered, V3, |d| {
        let bits = CHECKSUM & !tx_offload::L3.mask | tx_offload::L3.put(l3::IPV6);
        assert_eq!(sent(d, &udp(V6, 18), 1, |p| offload(p, bits)), 0);
    }),
    (Rule::ChecksumMode, NEW, |d| {
        assert_eq!(sent(d, &udp(V4, 18), 1, |p| offload(p, CHECKSUM ^ tx_offload::L4_PARTIAL)), 1);
    }),
    (Rule::DontFragment, NEW, |d| {
        sent(d, &udp(V4, 18), 1, |p| offload(p, CHECKSUM ^ tx_offload::DONT_FRAGMENT));
    }),
    (Rule::Phase, NEW, |d| post(d, |buffer| buffer.control ^= rx::PHASE)),
    (Rule::DescriptorFlags, NEW, |d| post(d, |buffer| buffer.control ^= rx::LAST)),
    (Rule::ReservedBits, NEW, |d| post(d, |buffer| buffer.control |= 1 << 29)),
    (Rule::IdRange, NEW, |d| post(d, |buffer| buffer.id = 16)),
    (Rule::IdInUse, NEW, |d| post(d, |buffer| buffer.id = 0)),
    (Rule::RxBufferSmall, NEW, |d| post(d, |buffer| buffer.control -= 2048 - 1399)),
];

const MEMORY_RULES: &[Case] = &[
    (Rule::DmaUnmapped, NEW, |d| lost(d, 1, |p| p.data[0].address_high = 1)),
    (Rule::DmaUnmapped, NEW, |d| {
        post(d, |buffer| buffer.address = Address::new(BASE + MEMORY as u64 - 2047));
    }),
    (
        Rule::DmaWidth,
        || Profile { dma_bits: 32, ..NEW() },
        |d| post(d, |buffer| buffer.address.high = 1),
    ),
    (Rule::FreedWhileReachable, NEW, |d| device(d, |device| device.unmap_dma(BASE, 8))),
    (Rule::FreedWhileReachable, NEW, |d| {
        let ring = d.rx(16);
        let buffer = |id| d.rx_descriptor(&ring, id).address.get();
        device(d, |device| device.unmap_dma(buffer(15), 2048));
        d.assert_clean();
        device(d, |device| device.unmap_dma(buffer(14), 2048));
    }),
];

const fn store(address: usize, len: usize) -> Access {
    LlqStore { address, len }
}

const TRACES: &[(Rule, &[Access])] = &[
    (Rule::MissingWriteBarrier, &[WriteBarrier, HostStore, ReadBarrier, Doorbell]),
    (Rule::MissingLlqBarrier, &[WriteCombinedBarrier, store(256, 128), WriteBarrier, Doorbell]),
    (Rule::MissingLlqBarrier, &[store(256, 128), WriteCombinedBarrier, Doorbell, store(384, 128)]),
    (Rule::MissingFullBarrier, &[EntryLoad, WriteBarrier, RegisterWrite(regs::AENQ_DOORBELL)]),
    (Rule::MissingWriteBarrier, &[HostStore, RegisterWrite(regs::ADMIN_DOORBELL)]),
    (Rule::MissingReadBarrier, &[ReadBarrier, PhaseLoad, WriteCombinedBarrier, EntryLoad]),
    (Rule::LlqStoreOrder, &[store(320, 64), store(256, 64)]),
    (Rule::LlqStoreOrder, &[store(256, 32), store(320, 64)]),
    (Rule::LlqStoreWidth, &[store(256, 4), store(260, 124)]),
];

const CHECKSUM: u32 = tx_offload::L3.put(l3::IPV4)
    | tx_offload::L4.put(l4::UDP)
    | tx_offload::L4_CHECKSUM
    | tx_offload::L4_PARTIAL
    | tx_offload::DONT_FRAGMENT;

fn offload(packet: &mut Packet, bits: u32) {
    let len = if tx_offload::L3.get(bits) == l3::IPV4 { 20 } else { 40 };
    packet.meta.as_mut().unwrap().headers = meta_headers::L3_OFFSET.put(14) | len;
    packet.data[0].offload |= bits;
}

fn device(driver: &Driver, work: impl FnOnce(&mut Device)) {
    driver.model.with_device(work);
}

fn attributes() -> Command {
    Command::get_feature(FeatureId::DEVICE_ATTRIBUTES, 0, None)
}

fn refused(driver: &mut Driver, command: Command) {
    assert_ne!(driver.attempt(command).status, Status::SUCCESS);
}

fn refused_cq(driver: &mut Driver, change: impl FnOnce(&mut CreateCq)) {
    let mut request = driver.cq_request(4, 16);
    change(&mut request);
    let status = driver.attempt(Command::new(Opcode::CREATE_CQ, &request)).status;
    assert_eq!(status, Status::UNKNOWN_ERROR);
}

fn create_sq(
    d: &mut Driver,
    way: Direction,
    words: u8,
    depth: u16,
    change: fn(&mut CreateSq),
) -> Status {
    let cq = d.cq_request(words, depth);
    let (_, mut request) = d.sq_request(way, cq);
    change(&mut request);
    d.attempt(Command::new(Opcode::CREATE_SQ, &request)).status
}

fn refused_sq(d: &mut Driver, way: Direction, words: u8, depth: u16, change: fn(&mut CreateSq)) {
    assert_eq!(create_sq(d, way, words, depth, change), Status::UNKNOWN_ERROR);
}

/// How many frames reach the wire.
fn sent(d: &mut Driver, frame: &[u8], buffers: usize, change: impl FnOnce(&mut Packet)) -> usize {
    let mut ring = d.tx(32);
    d.send_with(&mut ring, frame, buffers, change);
    d.model.take_sent().len()
}

fn lost(driver: &mut Driver, buffers: usize, change: impl FnOnce(&mut Packet)) {
    assert_eq!(sent(driver, &udp(V4, 400), buffers, change), 0);
}

/// Posts a good buffer, and then a changed one.
fn post(driver: &mut Driver, change: impl FnOnce(&mut RxDescriptor)) {
    let mut ring = driver.empty_rx(16);
    driver.post(&mut ring, [0]);
    let mut descriptor = driver.rx_descriptor(&ring, 1);
    change(&mut descriptor);
    driver.push_descriptor(&mut ring, transmute!(descriptor));
    driver.ring_doorbell(&ring);
}

fn cases() -> impl Iterator<Item = &'static Case> {
    [REGISTERS, COMMANDS, QUEUES, PACKETS, MEMORY_RULES].into_iter().flatten()
}

fn broken_at(level: Level, &(_, profile, breach): &Case) -> BTreeSet<Rule> {
    let mut driver = Driver::new(bench(profile()).level(level));
    driver.assert_clean();
    breach(&mut driver);
    driver.broken_rules().into_iter().collect()
}

#[test]
fn each_breach_is_named() {
    for (number, case) in cases().enumerate() {
        assert_eq!(broken_at(Level::Advice, case), [case.0].into(), "case {number}");
    }
}

#[test]
fn a_lenient_model_names_only_what_any_driver_must_do() {
    for case @ &(rule, ..) in cases() {
        let expected = Some(rule).filter(|rule| rule.level() == Level::Required);
        assert_eq!(broken_at(Level::Required, case), expected.into_iter().collect());
    }
}

#[test]
fn each_misordered_trace_is_named() {
    for &(rule, trace) in TRACES {
        let named: BTreeSet<_> = ordering::check(trace).iter().map(|found| found.rule).collect();
        assert_eq!(named, [rule].into(), "{trace:?}");
    }
}

#[test]
fn a_well_ordered_trace_passes() {
    let tx = [store(896, 64), store(960, 64), store(256, 128), WriteCombinedBarrier, Doorbell];
    let rx = [PhaseLoad, PhaseLoad, ReadBarrier, EntryLoad, HostStore, WriteBarrier, Doorbell];
    let events = [PhaseLoad, HostStore, store(384, 128), FullBarrier, EntryLoad, Doorbell];
    assert_eq!(ordering::check(&[&tx[..], &rx, &events].concat()), []);
}

#[test]
fn every_rule_has_a_case() {
    let tested: BTreeSet<_> =
        cases().map(|case| case.0).chain(TRACES.iter().map(|case| case.0)).collect();
    assert_eq!(tested, Rule::ALL.iter().copied().collect());
}

#[test]
fn the_log_is_bounded_and_the_count_is_not() {
    let driver = Driver::new(bench(NEW()));
    (0..1000).for_each(|_| driver.write(0x48, 0));
    let violations = driver.model.violations();
    assert_eq!(violations.len(), 256);
    assert_eq!(violations[0].to_string(), "register-unknown: a write to 0x48");
    assert_eq!(driver.model.with_device(|device| device.violation_count()), 1000);
}
