//! The data path never touches the heap.

use enara::{Batch, Chain, Config, TxMode};
use enara_model::{Profile, Quirks};
use enara_tests::{Rig, frames, model};

/// Forwards, generates and drops packets, and returns the heap allocations of the driver's calls.
/// Doorbells are mapped, so the model runs only between those.
fn allocations(profile: Profile, config: Config) -> u64 {
    let mut rig = Rig::on(model(profile).mapped_doorbells().quirks(Quirks::all()), config);
    let frames = [60, 200, 1514].map(|len| frames::of(frames::flow(1), len));
    let (mut batch, mut chain, mut total) = (Batch::new(), Chain::new(), 0);
    for round in 0..300 {
        frames.iter().cycle().take(24).for_each(|frame| rig.model.deliver(frame));
        rig.model.step();
        rig.wire();
        let queue = &mut rig.queues[0];
        let counted = allocation_counter::measure(|| {
            assert!(queue.recv_chain(&mut chain).unwrap());
            assert_eq!(queue.send_chain(&mut chain).unwrap().count(), 1);
            assert_eq!(queue.recv(&mut batch).unwrap(), 23);
            assert_eq!(queue.send(&mut batch).unwrap().count(), 23);
            assert_eq!(queue.alloc_batch(&mut batch, 32), 32);
            for packet in &mut batch {
                packet.extend_from_slice(&frames[round % 3]).unwrap();
                packet.request_checksums();
            }
            drop(batch.pop());
            queue.recycle_packet(batch.pop().unwrap());
            assert_eq!(queue.send(&mut batch).unwrap().count(), 30);
        });
        total += counted.count_total;
    }
    total
}

#[test]
fn no_packet_allocates() {
    for profile in Profile::all() {
        assert_eq!(allocations(profile, Config::new()), 0);
    }
    let config = Config::new().tx_mode(TxMode::Llq128).timestamps(true).lpc_size(0);
    assert_eq!(allocations(Profile::nitro_v5(), config), 0);
    assert_eq!(allocations(Profile::nitro_v6(), Config::new().tx_timestamps(true)), 0);
}

#[test]
fn nor_does_taking_over_new_rings() {
    let mut rig = Rig::on(model(Profile::nitro_v4()).mapped_doorbells(), Config::new());
    let mut batch = Batch::new();
    rig.port.reconfigure(|config| config.rx_ring(4096)).unwrap();
    let counted = allocation_counter::measure(|| drop(rig.queues[0].recv(&mut batch)));
    assert_eq!((counted.count_total, counted.count_current), (0, 0));
    rig.model.step();
    assert_eq!(rig.rx_rings()[0].outstanding, 4095);
}

#[test]
fn the_counter_counts() {
    let counted = allocation_counter::measure(|| drop(std::hint::black_box(Batch::new())));
    assert_eq!(counted.count_total, 1);
}
