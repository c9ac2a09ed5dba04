//! Regression tests for faults that users have reported in other RDMA stacks.

use std::sync::atomic::Ordering;
use std::time::Duration;

use enara_rdma::{Failure, Operation, QpOptions, Refusal, RemoteRegion, Request, Service};
use enara_rdma_proto::wire::{Header, Kind, Syndrome};

use crate::net::{CLIENT, Fate, MS, SERVER, Setup, connected, contents, pattern};

#[test]
fn a_duplicate_at_the_psn_wrap_is_acknowledged_as_itself_and_delivered_once() {
    let (mut net, near, far) = connected(&QpOptions::new().first_psn(0xff_ffff));
    (0..2).for_each(|_| _ = net.offer(far, 1));
    net.lose(1, |seen| seen.is(Kind::Ack));
    net.send(near, b"x");
    net.done(CLIENT);
    assert_eq!(
        net.seen(Kind::Ack).iter().map(|ack| ack.header.psn.get()).collect::<Vec<_>>(),
        [0xff_ffff; 2]
    );
    assert_eq!(net.nodes[SERVER].events.len(), 1);
}

#[test]
fn a_message_that_is_sent_again_is_acknowledged_only_at_its_end() {
    let (mut net, near, far) = connected(&QpOptions::new());
    net.offer(far, 10_000);
    net.send(near, &pattern(10_000, 1));
    net.done(CLIENT);
    let packets: Vec<_> = net.seen(Kind::Send).iter().map(|it| (it.route, it.header)).collect();
    let before = net.seen(Kind::Ack).len();
    for (route, header) in packets {
        net.forge(SERVER, &route, &Header { ack_request: false, ..header }, &[0; 8]);
        net.run_for(MS);
        assert_eq!(net.seen(Kind::Ack).len() - before, usize::from(header.opcode.last));
    }
}

#[test]
fn a_read_that_spans_the_psn_wrap_is_repeated_whole() {
    let (mut net, near, _) = connected(&QpOptions::new().first_psn(0xff_fffe));
    let (region, sink) = (net.region(&pattern(5000, 1)), net.ep(CLIENT).alloc(5000).unwrap());
    net.lose(5, |seen| seen.is(Kind::ReadResponse));
    net.post(near, Request::read(sink, region.remote()));
    assert_eq!(*net.done(CLIENT).into_buffer().unwrap(), pattern(5000, 1));
}

#[test]
fn a_full_queue_across_the_wrap_drains_and_fills_again() {
    let (mut net, near, _) = connected(&QpOptions::new().first_psn(0xff_fff8).send_depth(64));
    let region = net.region(&[0; 8]);
    for _ in 0..2 {
        let ids: Vec<_> =
            (0..64).map(|_| net.post(near, Request::write((), region.remote()))).collect();
        assert!(ids.into_iter().all(|id| net.done(CLIENT).id() == id));
    }
}

#[test]
fn repeated_atomics_get_their_saved_answers() {
    for count in [1, 16, 40] {
        let (mut net, near, _) = connected(&QpOptions::new());
        let region = net.region(&5u64.to_ne_bytes());
        net.lose(count.min(16), |seen| seen.is(Kind::AtomicAck));
        (0..count).for_each(|_| _ = net.post(near, Request::fetch_add(region.remote(), 1)));
        (0..count as u64).for_each(|index| assert_eq!(net.done(CLIENT).found(), Some(5 + index)));
        assert_eq!(region.atomic(0).unwrap().load(Ordering::Relaxed), 5 + count as u64);
    }
}

#[test]
fn replaying_a_read_does_not_disturb_a_write_in_progress() {
    let (mut net, near, _) = connected(&QpOptions::new());
    let (source, target) = (net.region(&pattern(3000, 1)), net.region(&[0; 3000]));
    let (sink, buffer) =
        (net.ep(CLIENT).alloc(3000).unwrap(), net.buffer(CLIENT, &pattern(3000, 2)));
    // The write's last packet is lost too, so the repeated read comes in the middle of it.
    net.lose(2, |seen| {
        (seen.is(Kind::Write) && seen.header.opcode.last)
            || (seen.is(Kind::ReadResponse) && seen.header.opcode.first)
    });
    net.post(near, Request::read(sink, source.remote()));
    net.post(near, Request::write(buffer, target.remote()));
    assert_eq!(*net.done(CLIENT).into_buffer().unwrap(), pattern(3000, 1));
    net.done(CLIENT);
    assert_eq!((contents(&target), net.seen(Kind::ReadRequest).len()), (pattern(3000, 2), 2));
}

#[test]
fn a_later_acknowledgement_does_not_complete_a_read_which_resumes_where_it_stopped() {
    let (mut net, near, _) = connected(&QpOptions::new());
    let (region, sink) = (net.region(&pattern(4000, 1)), net.ep(CLIENT).alloc(4000).unwrap());
    net.lose(3, |seen| seen.is(Kind::ReadResponse) && !seen.header.opcode.first);
    net.post(near, Request::write((), region.remote()).unsignalled());
    net.post(near, Request::read(sink, region.remote()));
    net.post(near, Request::write((), region.remote()));
    assert_eq!(*net.done(CLIENT).into_buffer().unwrap(), pattern(4000, 1));
    let again = net.seen(Kind::ReadRequest)[1].header.remote;
    assert_eq!((again.address, again.len), (region.remote().address() + 1024, 4000 - 1024));
    assert_eq!(net.ep(CLIENT).stats().timeouts, 0);
}

#[test]
fn defaults_bear_loss_and_an_outage_and_give_one_error_for_a_cut_link() {
    let (mut net, near, _) = connected(&QpOptions::new());
    let (region, buffer) =
        (net.region(&vec![0; 2 << 20]), net.buffer(CLIENT, &pattern(2 << 20, 1)).freeze());
    let (mut random, outage) = (fastrand::Rng::with_seed(1), net.now + MS / 5..net.now + 50 * MS);
    net.lose(usize::MAX, move |seen| outage.contains(&seen.at) || random.u8(..100) == 0);
    net.post(near, Request::write(buffer.clone(), region.remote()));
    net.done(CLIENT);
    assert!(contents(&region) == *buffer && net.ep(CLIENT).stats().timeouts > 0);

    net.lose(usize::MAX, |_| true);
    let cut = net.now;
    (0..2).for_each(|_| _ = net.post(near, Request::write(buffer.clone(), region.remote())));
    assert_eq!(
        [(); 2].map(|()| net.completion(CLIENT).outcome()),
        [Err(Failure::TimedOut), Err(Failure::Flushed)]
    );
    assert!((10_000 * MS..10_600 * MS).contains(&(net.now - cut)));
}

#[test]
fn flows_into_one_shallow_queue_keep_it_busy_and_none_starves() {
    const SERVICE: Duration = Duration::from_micros(10);
    const PACKETS: usize = 6400;
    for flows in [2, 32] {
        let mut net = Setup::path_mtu(1024).build();
        let pairs: Vec<_> = (0..flows).map(|_| net.connect(CLIENT, &QpOptions::new()).0).collect();
        let (region, buffer) =
            (net.region(&[0; 10 * 1024]), net.buffer(CLIENT, &[1; 10 * 1024]).freeze());
        // 128 packets fit the queue, and it marks from 24 on.
        let mut free_at = net.now;
        net.fate = Box::new(move |seen| {
            let wait = free_at.saturating_sub(seen.at);
            if seen.from == SERVER {
                return Fate::Pass;
            } else if wait > 128 * SERVICE {
                return Fate::Drop;
            }
            free_at = seen.at + wait + SERVICE;
            Fate::Queue(wait + SERVICE, wait > 24 * SERVICE)
        });
        let (start, mut shares) = (net.now, vec![0; flows]);
        pairs
            .iter()
            .cycle()
            .take(8 * flows)
            .for_each(|&qp| _ = net.post(qp, Request::write(buffer.clone(), region.remote())));
        for _ in 0..PACKETS / 10 {
            let qp = net.done(CLIENT).qp().unwrap();
            shares[pairs.iter().position(|&other| other == qp).unwrap()] += 10;
            net.post(qp, Request::write(buffer.clone(), region.remote()));
        }
        let goodput = (SERVICE * PACKETS as u32).div_duration_f64(net.now - start);
        assert!(
            goodput > 0.8 && shares.iter().all(|&share| share > PACKETS / flows / 4),
            "{goodput} {shares:?}"
        );
    }
}

#[test]
fn the_retransmission_timer_does_not_cut_a_not_ready_wait_short() {
    let (mut net, near, far) =
        connected(&QpOptions::new().rnr_delay(10 * MS).ack_timeout(MS).rnr_retries(1));
    net.send(near, &[1; 2000]);
    net.run_for(5 * MS);
    net.offer(far, 2000);
    net.done(CLIENT);
    let sends = net.seen(Kind::Send);
    assert!(sends.len() == 4 && sends[2].at - sends[0].at >= 10 * MS);
}

#[test]
fn more_sends_than_receives_never_stall_for_long() {
    let (mut net, near, far) = connected(&QpOptions::new().send_depth(512).receive_depth(256));
    (0..256).for_each(|_| _ = net.offer(far, 1));
    (0..512).for_each(|_| _ = net.send(near, b"x"));
    net.run_for(MS);
    let start = net.now;
    (0..256).for_each(|_| _ = net.offer(far, 1));
    (0..512).for_each(|_| _ = net.done(CLIENT));
    assert!(net.ep(CLIENT).stats().rnr_naks > 0 && net.now - start < 2 * MS);
}

#[test]
fn a_late_receive_is_waited_for_unless_retries_are_off() {
    for (retries, outcome) in [(None, Ok(())), (Some(0), Err(Failure::ReceiverNotReady))] {
        let (mut net, near, far) = connected(&QpOptions::new().rnr_retries(retries));
        net.send(near, b"x");
        net.run_for(MS);
        let _ = net.ep(SERVER).alloc(1).map(|buffer| net.ep(SERVER).post_receive(far, buffer));
        assert_eq!(net.completion(CLIENT).outcome(), outcome);
        assert!(matches!(net.seen(Kind::Ack)[0].header.syndrome, Syndrome::ReceiverNotReady(_)));
    }
}

#[test]
fn empty_reads_writes_and_receives_need_no_memory_and_no_key() {
    let (mut net, near, far) = connected(&QpOptions::new());
    let nothing = RemoteRegion::new(0, 0, 0);
    (0..2).for_each(|_| _ = net.ep(SERVER).post_receive(far, ()).unwrap());
    net.lose(1, |seen| seen.is(Kind::Ack));
    for request in [
        Request::read((), nothing),
        Request::write((), nothing),
        Request::write((), nothing).immediate(9),
    ] {
        net.post(near, request);
        net.done(CLIENT);
    }
    let told = net.done(SERVER);
    assert_eq!(
        (told.operation(), told.immediate(), net.nodes[SERVER].events.len()),
        (Operation::Written, Some(9), 0)
    );
}

#[test]
fn padded_packets_arrive_and_a_flipped_bit_is_dropped_and_counted() {
    let (mut net, near, far) = connected(&QpOptions::new());
    let mut first_try = false;
    net.fate = Box::new(move |seen| {
        first_try ^= seen.is(Kind::Send);
        if seen.is(Kind::Send) && first_try { Fate::Corrupt(33) } else { Fate::Pass }
    });
    for len in 1..=8 {
        net.offer(far, 8);
        net.send(near, &pattern(len, 0));
        assert_eq!((net.received(), net.done(CLIENT).byte_len()), (pattern(len, 0), len));
    }
    assert_eq!(net.ep(SERVER).stats().bad_icrc, 8);
}

#[test]
fn a_datagrams_source_does_not_depend_on_what_the_buffer_held() {
    let mut net = Setup::default().build();
    let [near, far] = [CLIENT, SERVER]
        .map(|node| net.ep(node).create_qp(&QpOptions::new().service(Service::Datagram)).unwrap());
    let (here, there) =
        (net.ep(CLIENT).qp_address(near).unwrap(), net.ep(SERVER).qp_address(far).unwrap());
    let (stale, buffer) = (net.buffer(SERVER, &[0x60; 64]), net.buffer(CLIENT, b"hi"));
    net.ep(SERVER).post_receive(far, stale).unwrap();
    net.post(near, Request::send(buffer).to(there));
    let done = net.done(SERVER);
    assert_eq!(
        done.source().map(|source| (source.ip, source.number)),
        Some((here.ip, here.number))
    );
    assert!(done.into_buffer().unwrap().starts_with(b"hi\x60"));
}

#[test]
fn a_flag_is_never_seen_before_the_data_on_a_reordering_link() {
    let (mut net, near, far) = connected(&QpOptions::new());
    let (region, buffer) =
        (net.region(&vec![0; 1 << 20]), net.buffer(CLIENT, &pattern(1 << 20, 1)));
    let mut random = fastrand::Rng::with_seed(2);
    net.fate = Box::new(move |_| Fate::Delay(Duration::from_micros(random.u64(..50))));
    net.offer(far, 0);
    net.post(near, Request::write(buffer, region.remote()));
    net.post(near, Request::send(()));
    net.done(SERVER);
    assert!(contents(&region) == pattern(1 << 20, 1) && net.ep(SERVER).stats().out_of_sequence > 0);
}

#[test]
fn a_full_queue_refuses_with_the_buffer_and_loses_no_completion() {
    let (mut net, near, far) = connected(&QpOptions::new().send_depth(2));
    (0..5).for_each(|_| _ = net.offer(far, 1));
    let posts = [0, 1, 2, 3, 4].map(|index| {
        let buffer = net.buffer(CLIENT, &[index]);
        net.ep(CLIENT)
            .post(near, Request::send(buffer))
            .map_err(|refused| (refused.reason(), refused.into_payload().into_buffer().unwrap()[0]))
    });
    assert_eq!(
        posts[2..],
        [Err((Refusal::Full, 2)), Err((Refusal::Full, 3)), Err((Refusal::Full, 4))]
    );
    assert_eq!([(); 2].map(|()| Ok(net.done(CLIENT).id())), posts[..2]);
}

#[test]
fn a_frame_that_comes_between_the_empty_poll_and_arming_is_not_slept_through() {
    let (mut net, near, far) = connected(&QpOptions::new());
    net.offer(far, 1);
    net.run_for(100 * MS);
    assert!(net.ep(SERVER).arm().unwrap());
    net.send(near, b"x");
    net.step(); // The server is polled before the frame is delivered.
    assert!(net.nodes[SERVER].events.is_empty() && !net.ep(SERVER).arm().unwrap());
}

#[test]
fn closing_flushes_each_request_once_and_in_order_though_the_peer_is_silent() {
    let (mut net, near, _) = connected(&QpOptions::new());
    net.lose(usize::MAX, |_| true);
    let mut ids: Vec<_> = (0..8).map(|_| net.send(near, &[1; 2000])).collect();
    ids.extend((0..8).map(|_| net.ep(CLIENT).post_receive(near, ()).unwrap()));
    net.step();
    net.ep(CLIENT).close(near);
    assert_eq!(net.ep(CLIENT).post(near, Request::send(())).unwrap_err().reason(), Refusal::Closed);
    for id in ids {
        let flushed = net.completion(CLIENT);
        assert_eq!((flushed.id(), flushed.outcome()), (id, Err(Failure::Flushed)));
    }
    assert_eq!(net.closed(CLIENT), None);
    net.run_for(2100 * MS);
    assert_eq!(net.ep(CLIENT).stats().queue_pairs, 0);
}

#[test]
fn nothing_of_an_old_connection_reaches_a_new_one() {
    let (mut net, old, old_far) = connected(&QpOptions::new().first_psn(1));
    net.fate =
        Box::new(|seen| if seen.is(Kind::Send) { Fate::Repeat(20 * MS) } else { Fate::Pass });
    net.offer(old_far, 3);
    net.send(old, b"old");
    net.done(CLIENT);
    net.ep(CLIENT).close(old);
    net.run_for(MS);
    net.nodes.iter_mut().for_each(|node| node.events.clear());
    let (_, far) = net.connect(CLIENT, &QpOptions::new().first_psn(1));
    net.offer(far, 3);
    net.run_for(30 * MS);
    assert_eq!(
        (net.nodes[SERVER].events.len(), net.ep(SERVER).stats().unknown_destination),
        (0, 1)
    );
    assert_eq!(net.ep(CLIENT).post(old, Request::send(())).unwrap_err().reason(), Refusal::Closed);
}

#[test]
fn a_late_response_does_not_touch_the_buffer_of_a_cancelled_read() {
    let (mut net, near, _) = connected(&QpOptions::new());
    let (region, sink) = (net.region(&[1; 1000]), net.ep(CLIENT).alloc(1000).unwrap());
    net.fate = Box::new(|seen| if seen.from == SERVER { Fate::Delay(2 * MS) } else { Fate::Pass });
    net.post(near, Request::read(sink, region.remote()));
    net.run_for(MS);
    net.ep(CLIENT).close(near);
    let mut reused = net.completion(CLIENT).into_buffer().unwrap();
    reused.fill(7);
    net.run_for(5 * MS);
    assert_eq!((&*reused, net.seen(Kind::ReadResponse).len()), (&[7; 1000][..], 1));
}

#[test]
fn a_child_process_in_mid_transfer_disturbs_nothing() {
    let (mut net, near, _) = connected(&QpOptions::new());
    let (region, buffer) = (net.region(&[0; 200_000]), net.buffer(CLIENT, &pattern(200_000, 1)));
    net.post(near, Request::write(buffer, region.remote()));
    net.step();
    assert!(std::process::Command::new("true").status().unwrap().success());
    net.done(CLIENT);
    assert_eq!(contents(&region), pattern(200_000, 1));
}
