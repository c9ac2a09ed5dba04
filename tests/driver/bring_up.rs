//! Every kind of device comes up and carries frames both ways.

use enara::{Config, Fencing, Port, TxMode};
use enara_defs::feature::{EntrySize, FeatureId, Stride};
use enara_model::{Profile, Quirks};
use enara_tests::{Rig, frames, model, with_llq};

fn entry_size(rig: &Rig) -> Option<usize> {
    let size = rig.port.info().llq.map(|llq| llq.entry_size);
    assert_eq!(size, rig.tx_rings()[0].llq_entry_bytes, "driver and device agree");
    size
}

/// Chains of every length allowed leave intact, more often than the ring has entries.
fn assert_sends_chains(rig: &mut Rig) {
    let lengths = (1..=rig.port.info().max_tx_segments).cycle();
    for (number, segments) in (0..300).zip(lengths) {
        let frame = frames::numbered(number, 600 + 50 * (segments - 1));
        let (first, rest) = frame.split_at(600);
        let mut chain = rig.chain([first].into_iter().chain(rest.chunks(50)));
        assert_eq!(rig.transmit_chain(&mut chain), Ok(vec![frame]));
    }
}

#[test]
fn every_profile_takes_the_recommended_path() {
    let sizes = [None, Some(128), Some(256), Some(256), Some(256)];
    for (profile, size) in Profile::all().into_iter().zip(sizes) {
        let mut rig = Rig::new(profile.clone(), Config::new());
        let info = rig.port.info();
        assert_eq!((info.name, info.link_up), (format!("model:{}", profile.name), true));
        assert_eq!(info.mac, rig.model.with_device(|device| device.mac()));
        assert_eq!(entry_size(&rig), size);
        rig.assert_echoes();
    }
}

#[test]
fn every_tx_mode_and_fencing_works_on_a_misbehaving_device() {
    let modes = [(TxMode::Llq128, Some(128)), (TxMode::Llq256, Some(256)), (TxMode::Host, None)];
    for profile in [Profile::nitro_v3(), Profile::nitro_v4()] {
        for (mode, size) in modes {
            for fencing in [Fencing::PerDoorbell, Fencing::PerEntry] {
                let config = Config::new().tx_mode(mode).fencing(fencing).tx_ring(256);
                let mut rig = Rig::on(model(profile.clone()).quirks(Quirks::all()), config);
                assert_eq!(entry_size(&rig), size);
                rig.assert_echoes();
                assert_sends_chains(&mut rig);
            }
        }
    }
}

#[test]
fn unusual_llq_layouts_work() {
    let sizes = [EntrySize::BYTES_128, EntrySize::BYTES_192, EntrySize::BYTES_256];
    for profile in [Profile::nitro_v3(), Profile::nitro_v5()] {
        for (size, before_header) in sizes.iter().flat_map(|&size| [1, 2, 4, 8].map(|n| (size, n)))
        {
            if size == EntrySize::BYTES_128 && before_header == 8 {
                continue; // No room is left for a header.
            }
            for strides in [Stride::MULTIPLE, Stride::SINGLE] {
                let profile = with_llq(profile.clone(), |llq| {
                    llq.entry_sizes = size;
                    llq.recommended = size;
                    llq.strides = strides;
                    llq.descriptors_before_header = before_header;
                });
                let mut rig = Rig::new(profile, Config::new().tx_ring(256));
                assert_eq!(entry_size(&rig), size.bytes());
                rig.assert_echoes();
                assert_sends_chains(&mut rig);
            }
        }
    }
}

#[test]
fn unusual_devices_work() {
    let usual = Profile::nitro_v4;
    for profile in [
        Profile { readless: false, ..usual() },
        Profile { dma_bits: 32, ..usual() },
        Profile { numa_node: Some(0), ..usual() },
        Profile { rss_table_log_sizes: 4..=5, ..usual() },
        Profile { rss_table_log_sizes: 9..=10, ..usual() },
        Profile { rx_depth: 256, tx_depth: 256, ..usual() },
        Profile { event_groups: Default::default(), ..usual() },
        Profile { tx_offloads: Default::default(), rx_offloads: Default::default(), ..usual() },
    ] {
        let mut rig = Rig::new(profile, Config::new().queues(2));
        assert!(rig.port.info().link_up);
        rig.assert_echoes();
    }
}

#[test]
fn an_llq_without_its_bar_falls_back_to_host_memory() {
    let mut rig = Rig::new(with_llq(Profile::nitro_v3(), |llq| llq.window = None), Config::new());
    assert_eq!(entry_size(&rig), None);
    rig.assert_echoes();
}

#[test]
fn a_refused_setting_is_done_without_unless_the_program_asked_for_it() {
    let cases: [(&[FeatureId], _); 5] = [
        (&[FeatureId::HOST_ATTRIBUTES], None),
        (&[FeatureId::PHC], None),
        (&[FeatureId::LLQ], Some(Config::new().tx_mode(TxMode::Llq128))),
        (&[FeatureId::RSS_FUNCTION], Some(Config::new().rss_key([7; 40]))),
        (&[FeatureId::RSS_TABLE], Some(Config::new().rss_table([0]))),
    ];
    for (refused_features, demand) in cases {
        let builder = model(Profile { refused_features, ..Profile::nitro_v5() });
        let mut rig = Rig::on(builder.clone(), Config::new().queues(2));
        assert_eq!(entry_size(&rig).is_none(), refused_features == [FeatureId::LLQ]);
        assert_eq!(rig.port.info().hardware_clock, refused_features != [FeatureId::PHC]);
        rig.assert_echoes();
        if let Some(config) = demand {
            assert!(Port::open_model(&builder.build().unwrap().into(), config).is_err());
        }
    }
}

#[test]
fn every_profile_carries_jumbo_frames_on_several_queues() {
    for profile in Profile::all() {
        let config = Config::new().queues(3).mtu(9001).rx_ring(256).buffers(1024);
        let mut rig = Rig::on(model(profile).quirks(Quirks::all()), config);
        assert_eq!(rig.model.with_device(|device| device.mtu()), 9001);
        rig.assert_echoes();
        assert!(rig.port.stats().queues.iter().all(|queue| queue.rx_cnt > 0 && queue.tx_cnt > 0));
    }
}

#[test]
fn the_least_and_the_largest_mtu_work() {
    for mtu in [128, 9216] {
        Rig::new(Profile::nitro_v4(), Config::new().mtu(mtu)).assert_echoes();
    }
}

#[test]
fn every_queue_that_a_device_offers_receives_and_sends() {
    for (profile, queues) in [(Profile::nitro_v4(), 32), (Profile::nitro_v6(), 128)] {
        let mut rig =
            Rig::new(profile, Config::new().queues(queues).rx_ring(256).buffers(queues * 400));
        assert_eq!(rig.port.info().max_queues, queues);
        frames::several(queues * 20, 64).iter().for_each(|frame| rig.model.deliver(frame));
        assert_eq!(rig.receive().len(), queues * 20);
        for index in 0..queues {
            let mut batch = rig.batch(&[frames::arp()]);
            rig.queues[index].send(&mut batch).unwrap();
        }
        assert_eq!(rig.wire().len(), queues);
        assert!(rig.port.stats().queues.iter().all(|queue| queue.rx_cnt > 0 && queue.tx_cnt == 1));
        rig.assert_echoes();
    }
}

#[test]
fn every_ring_size_fills_and_wraps() {
    for (rx, tx) in (8..=14).map(|log| 1 << log).zip([256, 512, 1024].into_iter().cycle()) {
        let mut rig = Rig::new(Profile::nitro_v5(), Config::new().rx_ring(rx).tx_ring(tx));
        assert_eq!((rig.rx_rings()[0].depth, rig.tx_rings()[0].depth), (rx as u16, tx as u16));
        for _lap in 0..2 {
            let posted = u64::from(rig.rx_rings()[0].outstanding);
            assert!(posted >= rx as u64 - 64);
            (0..posted).for_each(|number| rig.model.deliver(&frames::numbered(number, 60)));
            let received = rig.receive();
            let numbers = received.iter().map(|(_, packet)| frames::number_of(packet));
            assert!(numbers.eq((0..posted).map(Some)));
            drop(received);
            rig.receive();
        }
    }
}
