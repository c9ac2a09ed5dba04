//! Sleeping on a queue's descriptor instead of spinning.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use enara::{Batch, Config, ErrorKind, Moderation, Port, Queue};
use enara_model::{Fault, Profile};
use enara_tests::{Rig, frames, model, scaled};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{ClockId, clock_gettime};

/// Only a test that is failing waits this long.
const TIMEOUT: Duration = Duration::from_secs(30);

fn sleepy() -> Config {
    Config::new().interrupts(Moderation::Immediate)
}

fn wakes_within(queue: &Queue, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&timeout.try_into().unwrap())).unwrap() == 1
}

pub fn is_woken(queue: &Queue) -> bool {
    wakes_within(queue, Duration::ZERO)
}

/// Arms until no wake-up is left over from earlier work.
fn fall_asleep(rig: &mut Rig, index: usize) {
    for _ in 0..2 {
        assert!(rig.queues[index].arm().unwrap());
        rig.model.advance(Duration::from_millis(1));
    }
    assert!(!is_woken(&rig.queues[index]));
}

/// How long a frame takes to wake queue 0.
fn wake_up_delay(rig: &mut Rig) -> Duration {
    fall_asleep(rig, 0);
    let start = rig.model.now();
    rig.model.deliver(&frames::arp());
    while !is_woken(&rig.queues[0]) {
        assert!(rig.model.now() < start + Duration::from_secs(1));
        rig.model.advance(Duration::from_micros(1));
    }
    let delay = rig.model.now() - start;
    assert_eq!(rig.receive().len(), 1);
    delay
}

#[test]
fn a_frame_wakes_its_own_queue_only() {
    for profile in Profile::all() {
        let mut rig = Rig::new(profile, sleepy().queues(2).rss_table([1]));
        (0..2).for_each(|index| fall_asleep(&mut rig, index));
        rig.model.deliver(&frames::of(frames::flow(1), 64));
        assert_eq!([0, 1].map(|index| is_woken(&rig.queues[index])), [false, true]);
        assert!(!rig.queues[1].arm().unwrap(), "a frame is waiting");
    }
}

#[test]
fn fixed_moderation_holds_the_wake_up_back() {
    let delay = Duration::from_micros(64);
    for (profile, held) in [
        (Profile::nitro_v4(), delay),
        (Profile::nitro_v6(), delay),
        (Profile::no_llq(), Duration::ZERO),
    ] {
        let mut rig = Rig::new(profile, Config::new().interrupts(Moderation::Fixed(delay)));
        assert_eq!(wake_up_delay(&mut rig), held);
        rig.reconfigure(|config| config.interrupts(Moderation::Adaptive));
        assert_eq!(wake_up_delay(&mut rig), Duration::ZERO, "light traffic is not delayed");
    }
}

#[test]
fn a_sleeper_is_woken_for_a_reset_and_for_the_end() {
    let mut rig = Rig::new(Profile::nitro_v4(), sleepy());
    fall_asleep(&mut rig, 0);
    rig.port.reset().unwrap();
    assert!(is_woken(&rig.queues[0]));
    assert_eq!(wake_up_delay(&mut rig), Duration::ZERO);
    fall_asleep(&mut rig, 0);
    rig.port.close().unwrap();
    assert!(is_woken(&rig.queues[0]));
    assert_eq!(rig.queues[0].wait(Duration::ZERO, TIMEOUT).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_removed_queue_cannot_swallow_its_successors_wake_up() {
    let mut rig = Rig::new(Profile::nitro_v4(), sleepy().queues(2));
    let mut removed = rig.queues.pop().unwrap();
    rig.reconfigure(|config| config.queues(1));
    rig.reconfigure(|config| config.queues(2).rss_table([1]));
    fall_asleep(&mut rig, 1);
    rig.model.deliver(&frames::of(frames::flow(1), 64));
    removed.arm().unwrap_err();
    assert!(is_woken(&rig.queues[1]));
}

#[test]
fn a_lost_interrupt_costs_at_most_a_second() {
    let mut rig = Rig::new(Profile::nitro_v4(), sleepy());
    fall_asleep(&mut rig, 0);
    rig.model.inject(Fault::LostInterrupts);
    rig.model.deliver(&frames::arp());
    assert!(!is_woken(&rig.queues[0]));
    rig.model.advance(Duration::from_secs(1));
    rig.port.tick();
    assert!(is_woken(&rig.queues[0]));
}

#[test]
fn a_polled_port_cannot_sleep_and_says_why() {
    let mut rig = Rig::new(Profile::nitro_v4(), Config::new());
    assert_eq!(rig.queues[0].arm().unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_spinning_wait_takes_over_new_rings() {
    let mut rig = Rig::on(model(Profile::nitro_v4()).lossless(), sleepy());
    rig.port.reset().unwrap();
    rig.model.deliver(&frames::arp());
    let start = Instant::now();
    assert!(rig.queues[0].wait(TIMEOUT, TIMEOUT).unwrap());
    assert!(start.elapsed() < TIMEOUT, "the queue was deaf for the whole spin");
}

/// The watchdog never ticks and no sleep times out, so nothing hides a lost wake-up.
#[test]
fn no_wake_up_is_lost_between_two_threads() {
    let mut rig = Rig::on(model(Profile::nitro_v4()).lossless(), sleepy().rx_ring(256));
    let (rounds, mut queue) = (scaled(4000, 200_000), rig.queues.pop().unwrap());
    let (report, reports) = mpsc::channel();
    let sleeper = thread::spawn(move || {
        let mut batch = Batch::new();
        while queue.recv(&mut batch).is_ok() {
            batch.drain().for_each(|packet| report.send(frames::number_of(&packet)).unwrap());
            if queue.arm().unwrap_or(false) {
                assert!(wakes_within(&queue, TIMEOUT), "a wake-up was lost");
            }
        }
    });
    for number in 0..rounds {
        if number % 50 == 49 {
            rig.port.reset().unwrap();
        }
        (0..number % 64 * 8).for_each(|_| std::hint::spin_loop()); // Sweeps across the arming.
        rig.model.deliver(&frames::numbered(number, 60));
        assert_eq!(reports.recv(), Ok(Some(number)));
    }
    rig.port.close().unwrap();
    sleeper.join().unwrap();
}

#[test]
fn an_idle_queue_uses_under_a_hundredth_of_a_core() {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let port = Port::open("model", Config::new().interrupts(Moderation::Adaptive)).unwrap();
    let mut queue = port.take_queue(0).unwrap();
    let (idle, start, before) = (Duration::from_secs(2), Instant::now(), cpu_time());
    assert!(!queue.wait(Duration::from_micros(50), idle).unwrap());
    let used = cpu_time() - before;
    assert!(start.elapsed() >= idle && used < idle / 100, "{used:?}");
    assert!(queue.stats().unmask_interrupt <= 30);

    port.model().unwrap().deliver(&frames::arp());
    assert!(queue.wait(Duration::ZERO, TIMEOUT).unwrap());
}

#[test]
fn the_last_of_128_queues_has_its_own_vector() {
    let config = sleepy().queues(128).rss_table([127]).rx_ring(256).buffers(128 * 330);
    let mut rig = Rig::new(Profile::nitro_v6(), config);
    [126, 127].into_iter().for_each(|index| fall_asleep(&mut rig, index));
    rig.model.deliver(&frames::of(frames::flow(1), 64));
    rig.settle();
    assert_eq!((is_woken(&rig.queues[126]), is_woken(&rig.queues[127])), (false, true));
}

#[test]
fn without_vectors_the_watchdog_wakes_a_sleeper() {
    let profile = Profile { vectors: 0, ..Profile::nitro_v4() };
    let mut rig = Rig::new(profile.clone(), sleepy().queues(2));
    assert!(!rig.port.info().interrupts && rig.rx_rings().iter().all(|ring| ring.vector.is_none()));
    fall_asleep(&mut rig, 0);
    rig.model.deliver(&frames::arp());
    assert!(!is_woken(&rig.queues[0]));
    rig.port.tick();
    assert!(is_woken(&rig.queues[0]) && !rig.queues[0].arm().unwrap());

    let mut polled = Rig::new(profile, Config::new());
    assert_eq!(polled.queues[0].arm().unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn without_vectors_the_watchdog_ticks_faster() {
    let model =
        enara_model::Model::builder().profile(Profile { vectors: 0, ..Profile::nitro_v4() });
    let port = Port::open_model(&model.build().unwrap().into(), sleepy()).unwrap();
    let mut queue = port.take_queue(0).unwrap();
    let mut sleeps: Vec<Duration> = (0..41)
        .map(|_| {
            assert!(queue.arm().unwrap());
            let start = Instant::now();
            assert!(wakes_within(&queue, TIMEOUT));
            start.elapsed()
        })
        .collect();
    sleeps.sort();
    assert!(sleeps[20] < Duration::from_millis(15), "the usual tick is 25 ms: {sleeps:?}");
}
