//! Counters, allowances and events.

use std::collections::HashMap;
use std::time::Duration;

use enara::{Config, Event};
use enara_defs::aenq::{self, Advisories, Group};
use enara_model::{Allowances, Fault, Profile};
use enara_tests::{Rig, frames, model};

pub fn post(rig: &Rig, event: aenq::Event) {
    rig.model.with_device(|device| device.post_event(event));
    rig.port.tick();
}

#[test]
fn counters_go_by_ethtools_names() {
    let mut rig = Rig::new(Profile::nitro_v5(), Config::new().queues(2).rss_table([1]));
    rig.send(&frames::several(3, 100));
    rig.arrival(&frames::of(frames::flow(1), 500));
    let stats = rig.port.stats();
    let named: HashMap<String, u64> = stats.iter().collect();
    assert_eq!(named.len(), stats.iter().count(), "no name is used twice");
    for (name, value) in [
        ("queue_0_tx_cnt", 3),
        ("queue_0_tx_bytes", 300),
        ("queue_0_tx_doorbells", 1),
        ("queue_0_tx_unmask_interrupt", 0),
        ("queue_0_rx_cnt", 0),
        ("queue_1_rx_cnt", 1),
        ("queue_1_rx_bytes", 500),
        ("queue_1_rx_lpc_warm_up", stats.queues[1].lpc_warm_up),
        ("queue_1_rx_lpc_full", 0),
        ("queue_1_rx_lpc_wrong_numa", 0),
        ("rx_overruns", 0),
        ("conntrack_allowance_exceeded", 0),
        ("conntrack_allowance_available", 1 << 17),
        ("linklocal_allowance_exceeded", 0),
        ("ena_srd_mode", 0b11),
        ("ena_srd_tx_pkts", 3),
        ("ena_srd_rx_pkts", 1),
    ] {
        assert_eq!(named.get(name), Some(&value), "{name}");
    }
}

#[test]
fn each_allowance_counts_what_it_drops() {
    let none = Allowances::default();
    for profile in [Profile::nitro_v3(), Profile::nitro_v4()] {
        for (allowances, name) in [
            (Allowances { packets: Some(1000), ..none }, "pps_allowance_exceeded"),
            (Allowances { bits_in: Some(800_000), ..none }, "bw_in_allowance_exceeded"),
            (Allowances { bits_out: Some(800_000), ..none }, "bw_out_allowance_exceeded"),
        ] {
            let mut rig = Rig::on(model(profile.clone()).allowances(allowances), Config::new());
            let frames = frames::several(100, 100);
            frames.iter().for_each(|frame| rig.model.deliver(frame));
            rig.send(&frames);
            let lost = 200 - (rig.wire().len() + rig.receive().len()) as u64;
            let device = rig.port.stats().device;
            let exceeded =
                device.iter().filter(|&(name, count)| name.ends_with("exceeded") && count > 0);
            assert_eq!(exceeded.collect::<Vec<_>>(), [(name, lost)]);
        }
    }
}

#[test]
fn the_fragment_bypass_lifts_only_the_limit_on_fragments_and_survives_a_reset() {
    let allowances = Allowances { fragments: Some(1000), ..Allowances::default() };
    let mut rig = Rig::on(model(Profile::nitro_v5()).allowances(allowances), Config::new());
    let fragment = frames::Shape { fragment: true, ..<_>::default() }.sized(frames::flow(1), 98);
    let dropped = |rig: &mut Rig| {
        rig.model.advance(Duration::from_secs(1));
        let before = rig.port.stats().device.pps_allowance_exceeded;
        rig.send(&[vec![fragment.clone(); 100], frames::several(100, 98)].concat());
        let lost = 200 - rig.wire().len() as u64;
        assert_eq!(rig.port.stats().device.pps_allowance_exceeded - before, lost);
        lost
    };
    assert_eq!(dropped(&mut rig), 90, "10 ms of the allowance get through");
    rig.reconfigure(|config| config.fragment_bypass(true));
    assert_eq!((dropped(&mut rig), rig.resets().len()), (0, 0));
    rig.port.reset().unwrap();
    assert_eq!(dropped(&mut rig), 0);
    rig.reconfigure(|config| config.fragment_bypass(false));
    assert_eq!(dropped(&mut rig), 90);
}

#[test]
fn the_lowest_packet_allowance_still_lets_a_reply_in() {
    for rate in [1, 50, 100] {
        let allowances = Allowances { packets: Some(rate), ..Allowances::default() };
        let mut rig = Rig::on(model(Profile::nitro_v4()).allowances(allowances), Config::new());
        for _ in 0..5 {
            rig.send(&[frames::arp()]);
            rig.arrival(&frames::arp());
            rig.model.advance(Duration::from_secs(2) / rate as u32);
        }
        assert_eq!(rig.wire().len(), 5);
    }
}

#[test]
fn what_the_device_counted_survives_a_reset_that_it_asked_for() {
    let mut rig = Rig::new(Profile::nitro_v5(), Config::new());
    rig.send(&frames::several(3, 100));
    rig.model.inject(Fault::ResetRequest);
    rig.port.tick();
    let stats = rig.port.stats().device;
    assert_eq!((stats.total_resets, stats.ena_srd_tx_pkts), (1, 3));
}

#[test]
fn counts_carry_on_across_resets_and_removed_queues() {
    let mut rig =
        Rig::new(Profile::nitro_v5(), Config::new().queues(2).rss_table([1]).rx_ring(256));
    for round in 1..=2 {
        frames::several(300, 64).iter().for_each(|frame| rig.model.deliver(frame));
        rig.port.reset().unwrap();
        rig.receive();
        let stats = rig.port.stats();
        assert_eq!((stats.total.rx_cnt, stats.device.rx_overruns), (255 * round, 45 * round));
        assert_eq!(stats.device.conntrack_allowance_available, 1 << 17, "a level is not summed");
    }
    rig.reconfigure(|config| config.queues(1).rss_table([]));
    let stats = rig.port.stats();
    assert_eq!((stats.queues.len(), stats.queues[0].rx_cnt, stats.total.rx_cnt), (1, 0, 510));
}

#[test]
fn link_changes_are_events() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
    assert!(matches!(rig.events()[..], [Event::LinkUp]));
    rig.model.inject(Fault::LinkDown);
    rig.run(Duration::from_secs(10));
    assert!(matches!(rig.events()[..], [Event::LinkDown]) && !rig.port.info().link_up);
    rig.model.heal_all();
    rig.port.tick();
    assert!(matches!(rig.events()[..], [Event::LinkUp]) && rig.port.info().link_up);
    rig.assert_echoes();
}

#[test]
fn advisories_and_warnings_are_events_and_unknown_ones_are_skipped() {
    let rig = Rig::new(Profile::nitro_v4(), Config::new());
    rig.events();
    post(&rig, aenq::Event::new(Group::ADVISORY, &Advisories { codes: 1 << 63 | 1 }));
    for group in [Group(99), Group::WARNING, Group::FATAL_ERROR] {
        post(&rig, aenq::Event::new(group, &()));
    }
    assert!(matches!(
        rig.events()[..],
        [
            Event::Advisory { code: 1, .. },
            Event::Advisory { code: 64, .. },
            Event::DeviceWarning { .. },
            Event::DeviceError { .. }
        ]
    ));
}

#[test]
fn only_the_latest_events_are_kept() {
    let rig = Rig::new(Profile::nitro_v4(), Config::new());
    (0..300).for_each(|_| post(&rig, aenq::Event::new(Group::WARNING, &())));
    post(&rig, aenq::Event::new(Group::FATAL_ERROR, &()));
    let events = rig.events();
    assert!(events.len() == 256 && matches!(events.last(), Some(Event::DeviceError { .. })));
}
