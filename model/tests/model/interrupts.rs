//! MSI-X: masking, moderation and delivery to eventfds.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use enara_defs::admin::{CreateCq, Direction};
use enara_defs::feature::{DeviceAttributes, FeatureId};
use enara_defs::regs::{self, unmask};
use enara_model::{Fault, Profile};
use rustix::event::{EventfdFlags, eventfd};

use crate::driver::{Driver, bench};
use crate::frames::{V4, udp};
use crate::rings::Ring;

/// A queue pair on vector 1, and an eventfd for each vector.
struct Rig {
    driver: Driver,
    tx: Ring,
    events: [OwnedFd; 2],
}

impl Rig {
    fn new(profile: Profile) -> Self {
        let mut driver = Driver::new(bench(profile));
        let events = [(); 2].map(|()| eventfd(0, EventfdFlags::NONBLOCK).unwrap());
        driver.bus.route_interrupts(&events.each_ref().map(AsFd::as_fd)).unwrap();
        let [tx, mut rx] = [(Direction::TX, 2), (Direction::RX, 4)].map(|(direction, words)| {
            let cq = CreateCq { vector: 1, ..driver.cq_request(words, 16) };
            driver.ring(direction, cq)
        });
        driver.post(&mut rx, 0..15);
        driver.spread(&[&rx]);
        Self { driver, tx, events }
    }

    fn fired(&self, vector: usize) -> bool {
        rustix::io::read(&self.events[vector], &mut [0; 8]).is_ok()
    }

    fn write_unmask(&self, value: u32) {
        self.driver.write(self.tx.cq.unmask_register, value);
    }

    fn frame_fires(&self) -> bool {
        self.driver.model.deliver(&udp(V4, 0));
        self.fired(1)
    }

    fn microseconds_until_fired(&self) -> Option<u32> {
        (1..=100).find(|_| {
            self.driver.model.advance(Duration::from_micros(1));
            self.fired(1)
        })
    }
}

#[test]
fn a_vector_masks_itself_and_fires_at_unmask_if_work_came_meanwhile() {
    let rig = Rig::new(Profile::nitro_v4());
    rig.write_unmask(unmask::UNMASK);
    assert!(!rig.fired(1));
    assert!(rig.frame_fires());
    assert!(!rig.frame_fires());
    rig.write_unmask(unmask::UNMASK);
    assert!(rig.fired(1));
    rig.write_unmask(unmask::UNMASK);
    rig.write_unmask(0);
    assert!(!rig.frame_fires());
}

#[test]
fn each_direction_has_its_own_delay_in_the_devices_unit() {
    let mut rig = Rig::new(Profile::nitro_v6());
    rig.write_unmask(unmask::UNMASK | unmask::RX_DELAY.put(10) | unmask::TX_DELAY.put(32));
    assert!(!rig.frame_fires());
    assert_eq!(rig.microseconds_until_fired(), Some(20));
    rig.write_unmask(unmask::UNMASK | unmask::KEEP_DELAYS);
    rig.driver.send(&mut rig.tx, &udp(V4, 0));
    assert_eq!(rig.microseconds_until_fired(), Some(64));
}

#[test]
fn the_admin_vector_fires_for_replies_and_events_while_unmasked() {
    let mut rig = Rig::new(Profile::nitro_v4());
    assert!(!rig.fired(0));
    rig.driver.write(regs::ADMIN_INTERRUPT_MASK, 0);
    assert!(rig.fired(0) && !rig.fired(0));
    rig.driver.get::<DeviceAttributes>(FeatureId::DEVICE_ATTRIBUTES);
    assert!(rig.fired(0));
    rig.driver.model.advance(Duration::from_secs(1));
    assert!(rig.fired(0));
}

#[test]
fn a_lost_interrupt_still_masks_its_vector() {
    let rig = Rig::new(Profile::nitro_v4());
    rig.write_unmask(unmask::UNMASK);
    rig.driver.model.inject(Fault::LostInterrupts);
    assert!(!rig.frame_fires());
    rig.driver.model.heal(Fault::LostInterrupts);
    assert!(!rig.frame_fires());
    rig.write_unmask(unmask::UNMASK);
    assert!(rig.fired(1));
}
