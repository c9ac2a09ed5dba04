//! Registers, negotiation, events, statistics, the clock and the in-process bus.

use std::time::{Duration, Instant};

use enara_base::{HUGE_PAGE, SharedMemory};
use enara_defs::Address;
use enara_defs::admin::{Buffer, Command, Direction, Opcode, Status};
use enara_defs::aenq::{Advisories, Event, Group, KeepAlive};
use enara_defs::feature::{
    DeviceAttributes, DriverFeatures, FeatureId, Llq, Mtu, Offloads, Phc, PhcErrors, PhcReply,
    Timestamps, TxOffloads,
};
use enara_defs::regs::{self, ReadlessReply, ResetReason, caps, readless};
use enara_defs::stats::{Basic, Eni, Express, GetStats, Metrics, StatsType};
use enara_model::{Allowances, Fault, Model, Options, Profile, Quirks, Rule};

use crate::driver::{BASE, Driver, MEMORY, MOMENT, bench};
use crate::frames::{V4, arp_request, udp};

const SECOND: Duration = Duration::from_secs(1);

fn statistics(kind: StatsType) -> Command {
    Command::new(Opcode::GET_STATS, &GetStats { kind, ..GetStats::default() })
}

#[test]
fn a_readless_read_echoes_its_request() {
    let driver = Driver::new(bench(Profile { dma_bits: 40, ..Profile::nitro_v4() }));
    driver.write(regs::READLESS_REQUEST, readless::OFFSET.put(regs::CAPS) | 77);
    let reply: ReadlessReply = driver.load(driver.readless);
    assert_eq!((reply.id, reply.offset, caps::DMA_WIDTH.get(reply.value)), (77, 8, 40));
}

#[test]
fn a_reset_forgets_settings_queues_counters_and_memory() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()));
    driver.set(FeatureId::MTU, &Mtu { mtu: 9001 });
    driver.rx(16);
    driver.model.deliver(&udp(V4, 0));
    assert!(driver.reset(ResetReason::DEVICE_REQUEST));
    driver.write_address(regs::READLESS_LOW, 0);
    driver.model.with_device(|device| {
        assert_eq!(device.resets(), [ResetReason::NORMAL, ResetReason::DEVICE_REQUEST]);
        assert_eq!((device.mtu(), device.counters()), (1500, Basic::default()));
        assert_eq!(device.rx_queues(), []);
        device.unmap_dma(BASE, MEMORY as u64);
    });
    driver.assert_clean();
}

#[test]
fn optional_features_appear_only_when_declared() {
    let mut driver = Driver::new(bench(Profile::nitro_v5()));
    for (declared, appear) in [(DriverFeatures::all(), true), (DriverFeatures::empty(), false)] {
        driver.declare(2, declared);
        let features = driver.get::<DeviceAttributes>(FeatureId::DEVICE_ATTRIBUTES).features;
        let optional = [FeatureId::RSS_FUNCTION, FeatureId::MODERATION, FeatureId::PHC];
        assert_eq!(optional.map(|id| features.contains(id)), [appear; 3]);
        let offloads: Offloads = driver.get(FeatureId::OFFLOADS);
        assert_eq!(offloads.tx.contains(TxOffloads::L4_IPV6_PARTIAL), appear);
    }
}

#[test]
fn only_a_version_1_get_sees_the_wide_depth() {
    let mut driver = Driver::new(bench(Profile::nitro_v5()));
    let offers =
        [0, 1].map(|version| driver.run(Command::get_feature(FeatureId::LLQ, version, None)));
    assert_eq!(offers.map(|offer: Llq| offer.wide_depth), [0, 1024]);
}

#[test]
fn replies_can_be_busy_or_late() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()).quirk_odds(1));
    driver
        .model
        .with_device(|device| device.set_quirks(Quirks::BUSY_REPLIES | Quirks::LATE_REPLIES));
    for expected in [Status::BUSY, Status::SUCCESS, Status::BUSY] {
        driver.submit(statistics(StatsType::BASIC));
        assert_eq!(driver.reply(), None);
        driver.model.advance(MOMENT);
        assert_eq!(driver.reply().unwrap().status, expected);
    }
}

#[test]
fn the_link_is_reported_and_then_keep_alives_carry_the_drops() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()));
    let [link] = driver.events()[..] else { panic!("one event is due") };
    assert_eq!((link.group, link.data::<u32>() & 1), (Group::LINK, 1));
    driver.empty_rx(16);
    for second in 1..40 {
        driver.model.deliver(&arp_request(2));
        driver.model.advance(SECOND);
        let [event] = driver.events()[..] else { panic!("one event is due") };
        assert_eq!(
            (event.group, event.data::<KeepAlive>().rx_overruns),
            (Group::KEEP_ALIVE, second)
        );
    }
}

#[test]
fn events_wait_for_room_and_keep_alives_do_not_pile_up() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()));
    driver.model.advance(100 * SECOND);
    let advisory = Event::new(Group::ADVISORY, &Advisories { codes: 5 });
    driver.model.with_device(|device| device.post_event(advisory));
    let events = driver.events();
    assert_eq!(events.len(), 16 + 2);
    assert_eq!((events[17].group, events[17].data), (Group::ADVISORY, advisory.data));
    driver.assert_clean();
}

#[test]
fn unknown_events_are_a_quirk() {
    let builder = bench(Profile::no_llq()).quirks(Quirks::UNKNOWN_EVENTS).quirk_odds(1);
    let mut driver = Driver::new(builder);
    driver.model.advance(SECOND);
    assert!(driver.events().iter().any(|event| event.group > Group::RESET_REQUEST));
}

#[test]
fn in_real_time_keep_alives_come_by_themselves() {
    let mut driver = Driver::new(Model::builder());
    driver.events();
    let deadline = Instant::now() + 60 * SECOND;
    // Looking at the ring does not call the model, so only its thread can have written the event.
    while driver.events().is_empty() {
        assert!(Instant::now() < deadline, "no keep-alive came");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn traffic_is_counted() {
    let mut driver = Driver::new(bench(Profile::nitro_v5()));
    let (mut tx, _rx) = (driver.tx(16), driver.rx(16));
    driver.send(&mut tx, &udp(V4, 58));
    driver.send(&mut tx, &arp_request(2));
    driver.model.deliver(&udp(V4, 158));
    let expected =
        Basic { tx_packets: 2, tx_bytes: 142, rx_packets: 1, rx_bytes: 200, ..Basic::default() };
    assert_eq!(driver.run::<Basic>(statistics(StatsType::BASIC)), expected);
    let express: Express = driver.run(statistics(StatsType::EXPRESS));
    assert_eq!((express.tx_packets, express.eligible_tx_packets, express.rx_packets), (1, 1, 1));
}

/// Offers 10,000 frames of 1,000 bits each way over a second, and returns how many got through
/// and the three allowance counters.
fn offer_traffic(allowances: Allowances) -> ([usize; 2], [u64; 3]) {
    let mut driver = Driver::new(bench(Profile::nitro_v4()).allowances(allowances));
    let (mut tx, mut rx, frame) = (driver.tx(16), driver.rx(16), udp(V4, 125 - 42));
    let mut received = 0;
    for _ in 0..10_000 {
        driver.send(&mut tx, &frame);
        driver.model.deliver(&frame);
        received += driver.receive(&mut rx).len();
        assert_eq!(driver.tx_completions(&mut tx).len(), 1);
        driver.model.advance(Duration::from_micros(100));
    }
    let eni: Eni = driver.run(statistics(StatsType::ENI));
    let counters = [eni.bandwidth_in, eni.bandwidth_out, eni.packet_rate];
    let buffer = Buffer::new(driver.alloc(512), 512);
    let metrics = Metrics::all().bits().into();
    let request = GetStats { kind: StatsType::CUSTOMER, buffer, metrics, ..GetStats::default() };
    assert_eq!(driver.run::<Metrics>(Command::new(Opcode::GET_STATS, &request)), Metrics::all());
    assert_eq!(driver.load::<[u64; 3]>(buffer.address.get()), counters);
    ([driver.model.take_sent().len(), received], counters)
}

#[test]
fn allowances_let_their_rate_and_a_burst_through_and_count_the_rest() {
    let bandwidth =
        Allowances { bits_in: Some(1_000_000), bits_out: Some(2_000_000), ..Allowances::default() };
    assert_eq!(offer_traffic(bandwidth), ([2020, 1010], [8990, 7980, 0]));
    let ([sent, received], counters) =
        offer_traffic(Allowances { packets: Some(1000), ..Allowances::default() });
    assert_eq!((sent + received, counters), (1010, [0, 0, 18_990]));
}

#[test]
fn the_clock_tells_the_time_unless_it_fails() {
    let mut driver = Driver::new(bench(Profile::nitro_v5()));
    let (phc, reply): (Phc, _) = (driver.get(FeatureId::PHC), driver.alloc(64));
    driver.set(FeatureId::PHC, &Phc { reply: Address::new(reply), reply_len: 64, ..phc });
    const LATENCY: Duration = Duration::from_micros(4);
    let read = |id: u16| {
        driver.model.advance(Duration::from_millis(8));
        driver.write(phc.doorbell, id.into());
        assert_ne!(driver.load::<PhcReply>(reply).id, id, "a reply takes time");
        driver.model.advance(LATENCY);
        Some(driver.load::<PhcReply>(reply)).filter(|reply| reply.id == id)
    };
    driver.model.inject(Fault::ClockSilence);
    driver.model.inject(Fault::ClockError);
    assert_eq!(read(1), None);
    assert_eq!(read(2).unwrap().errors, PhcErrors::all());
    for id in 3..300 {
        let reading = read(id).unwrap();
        assert_eq!(reading.errors, PhcErrors::empty());
        assert_eq!(
            Duration::from_nanos(reading.nanoseconds),
            Options::default().epoch + driver.model.now() - LATENCY
        );
    }
    driver.assert_clean();
}

#[test]
fn long_completions_carry_the_time_of_arrival() {
    let mut driver = Driver::new(bench(Profile::nitro_v5()));
    driver.set(FeatureId::TIMESTAMPS, &Timestamps { version: 0, tx: 0, rx: 1 });
    let cq = driver.cq_request(8, 16);
    let mut ring = driver.ring(Direction::RX, cq);
    driver.post(&mut ring, 0..15);
    driver.model.deliver(&arp_request(2));
    let stamp = Duration::from_nanos(driver.long_rx_completions(&mut ring)[0].nanoseconds);
    assert_eq!(stamp, Options::default().epoch + driver.model.now());
}

#[test]
fn long_tx_completions_carry_the_time_of_departure() {
    let mut driver = Driver::new(bench(Profile::nitro_v6()));
    let offer: Timestamps = driver.get(FeatureId::TIMESTAMPS);
    assert_eq!(offer, Timestamps { version: 1, tx: 1, rx: 1 });
    driver.set(FeatureId::TIMESTAMPS, &Timestamps { version: 0, tx: 1, rx: 0 });
    let cq = driver.cq_request(4, 16);
    let mut ring = driver.ring(Direction::TX, cq);
    for _ in 0..20 {
        driver.model.advance(Duration::from_micros(7));
        driver.send(&mut ring, &arp_request(2));
        let stamp = Duration::from_nanos(driver.long_tx_completions(&mut ring)[0].nanoseconds);
        assert_eq!(stamp, Options::default().epoch + driver.model.now());
    }
    driver.assert_clean();
}

#[test]
fn the_bus_scatters_pages_within_the_dma_width_and_watches_unmapping() {
    let model = bench(Profile { dma_bits: 32, ..Profile::nitro_v4() }).build().unwrap();
    let (bus, memory) = (model.bus(), SharedMemory::anonymous(64 * HUGE_PAGE).unwrap());
    let pages = bus.map_dma(&memory).unwrap();
    let mut sorted = pages.clone();
    sorted.sort_unstable();
    assert!(sorted.windows(2).all(|pair| pair[1] - pair[0] > HUGE_PAGE as u64));
    assert!(sorted != pages && sorted[63] < 1 << 32);

    bus.write_register(regs::READLESS_LOW, pages[9] as u32 + 16);
    bus.write_register(regs::READLESS_REQUEST, 77);
    assert_eq!(memory.load32(9 * HUGE_PAGE + 16), Ok(77));
    bus.unmap_dma(&memory);
    model.bus().write_register(regs::READLESS_REQUEST, 78);
    let rules: Vec<_> = model.violations().iter().map(|violation| violation.rule).collect();
    assert_eq!(rules, [Rule::FreedWhileReachable, Rule::DmaUnmapped]);
}

#[test]
fn a_buffer_may_span_adjacent_mappings() {
    let mut driver = Driver::new(bench(Profile::nitro_v4()));
    let mut ring = driver.rx(16);
    let middle = driver.rx_descriptor(&ring, 0).address.get() + 100;
    let piece = driver.memory.slice((middle - BASE) as usize, 100).unwrap();
    driver.model.with_device(|device| device.map_dma(middle, piece));
    driver.model.deliver(&udp(V4, 1000));
    assert_eq!(driver.receive(&mut ring), [udp(V4, 1000)]);
}

#[test]
fn profiles_and_faults_go_by_their_names() {
    for profile in Profile::all() {
        assert_eq!(profile.name.parse(), Ok(profile));
    }
    for &fault in Fault::ALL {
        assert_eq!(fault.to_string().parse(), Ok(fault));
    }
    assert!("v9".parse::<Profile>().unwrap_err().to_string().contains("no-llq, nitro-v3"));
    assert!("fire".parse::<Fault>().unwrap_err().to_string().contains("keep-alive-loss"));
}

#[test]
fn the_manual_lists_every_rule_and_fault() {
    let manual = include_str!("../../../docs/model.md");
    let rules = Rule::ALL.iter().map(|rule| format!("| `{rule}` | {:?} |", rule.level()));
    for entry in rules.chain(Fault::ALL.iter().map(|fault| format!("`{fault}`"))) {
        assert!(manual.contains(&entry), "{entry} is missing");
    }
}
