//! The multipath transport, frame by frame.

use std::time::Duration;

use enara_rdma::{Event, Failure, Qp, QpOptions, Request, Service};
use enara_rdma_proto::multipath::Report;
use enara_rdma_proto::wire::{
    Header, HeaderTemplate, Kind, Opcode, OpcodeSet, Psn, Remote, Syndrome,
};
use enara_tests::{for_each_seed, scaled};

use crate::net::{CLIENT, Fate, MS, Net, SERVER, Seen, Setup, contents, pattern, with_icrc};

/// At a path MTU of 1,024, and quiet again after the first exchange.
fn connected(options: &QpOptions) -> (Net, Qp, Qp) {
    let mut net = Setup::path_mtu(1024).extended().build();
    let (near, far) = net.connect(CLIENT, options);
    net.run_for(MS / 10);
    net.log = Some(Vec::new());
    (net, near, far)
}

fn nth_of(kind: Kind, nth: usize) -> impl FnMut(&Seen) -> bool {
    let mut count = 0;
    move |seen| {
        count += usize::from(seen.is(kind));
        seen.is(kind) && count == nth + 1
    }
}

#[test]
fn it_is_used_only_if_both_ends_offer_it_and_private_data_stays_whole() {
    use Service::{Reliable, Unreliable};
    for (offers, service, payload) in [
        ([true, true], Reliable, 1408),
        ([true, false], Reliable, 1024),
        ([false, true], Reliable, 1024),
        ([true, true], Unreliable, 1024),
    ] {
        let config = move |node: usize, config: enara_rdma::Config| {
            config.extension(offers[node]).mtu([4200, 1500][node])
        };
        let mut net = Setup { config: Box::new(config), ..Setup::default() }.build();
        let (address, options) = (net.server_address(), QpOptions::new().service(service));
        net.ep(SERVER).listen(address).unwrap();
        let near = net.ep(CLIENT).connect(address, &options, &pattern(56, 1)).unwrap();
        net.send(near, &pattern(5000, 3));
        let Event::Incoming(incoming) = net.event(SERVER) else { panic!("no request came") };
        assert_eq!(incoming.data(), pattern(56, 1));
        let far = net.ep(SERVER).accept(incoming, &options, &pattern(196, 2)).unwrap();
        net.offer(far, 5000);
        assert!(
            matches!(net.event(CLIENT), Event::Connected { data, .. } if data == pattern(196, 2))
        );
        net.event(SERVER);
        assert_eq!(net.received(), pattern(5000, 3));
        for (node, qp) in [(CLIENT, near), (SERVER, far)] {
            let connection = net.ep(node).connection(qp).unwrap();
            assert_eq!(
                (connection.extended, connection.capabilities.path_mtu),
                (payload == 1408, payload)
            );
        }
        let mut frames = net.log.iter().flatten().filter(|seen| seen.message.is_none());
        assert!(
            frames.all(|seen| (seen.header.opcode.set == OpcodeSet::Standard) == (payload == 1024))
        );
    }
}

#[test]
fn only_the_lost_packet_goes_again_wherever_it_is() {
    for (kind, lost) in [Kind::Write, Kind::ReadResponse]
        .into_iter()
        .flat_map(|kind| [0, 7, 19].map(|at| (kind, at)))
    {
        let (mut net, near, _) = connected(&QpOptions::new());
        let (region, buffer) =
            (net.region(&pattern(20_000, 1)), net.buffer(CLIENT, &pattern(20_000, 2)));
        net.lose(1, nth_of(kind, lost));
        let start = net.now;
        let request = if kind == Kind::Write {
            Request::write(buffer, region.remote())
        } else {
            Request::read(buffer, region.remote())
        };
        net.post(near, request);
        assert!(*net.done(CLIENT).into_buffer().unwrap() == contents(&region));
        assert!(net.seen(kind).len() == 21 && net.now - start < MS / 4, "{kind:?} {lost}");
    }
}

#[test]
fn the_middle_of_a_write_is_placed_early_but_its_end_waits() {
    let (mut net, near, _) = connected(&QpOptions::new());
    let (region, buffer) = (net.region(&[0; 4096]), net.buffer(CLIENT, &[1; 4096]));
    net.lose(1, nth_of(Kind::Write, 1));
    net.post(near, Request::write(buffer, region.remote()));
    (0..2).for_each(|_| net.step());
    assert!(contents(&region).iter().step_by(1024).eq(&[1, 0, 1, 0]));
    net.done(CLIENT);
    assert_eq!(contents(&region), [1; 4096]);
}

#[test]
fn a_final_word_that_spans_two_packets_waits_whole() {
    let (mut net, near, _) = connected(&QpOptions::new());
    let (region, buffer) = (net.region(&[0; 4100]), net.buffer(CLIENT, &[1; 4100]));
    net.lose(1, nth_of(Kind::Write, 1));
    net.post(near, Request::write(buffer, region.remote()));
    (0..2).for_each(|_| net.step());
    assert!(contents(&region)[2048] == 1 && contents(&region)[4092..] == [0; 8]);
    net.done(CLIENT);
    assert_eq!(contents(&region), [1; 4100]);
}

/// Both ends send, and each answers a message at once.
fn converse(net: &mut Net, qps: [Qp; 2], messages: usize) {
    for (from, to) in [(CLIENT, SERVER), (SERVER, CLIENT)].into_iter().cycle().take(messages) {
        net.ep(to).post_receive(qps[to], ()).unwrap();
        net.ep(from).post(qps[from], Request::send(()).unsignalled()).unwrap();
        net.done(to);
    }
}

#[test]
fn a_call_is_one_frame_each_way_and_a_flush_sends_the_last_acknowledgement() {
    let (mut net, near, far) = connected(&QpOptions::new());
    converse(&mut net, [near, far], 4);
    net.log = Some(Vec::new());
    converse(&mut net, [near, far], 1000);
    assert_eq!((net.seen(Kind::Send).len(), net.seen(Kind::Ack).len()), (1000, 0));
    net.ep(CLIENT).flush().unwrap();
    assert_eq!(net.nodes[CLIENT].model.take_sent().len(), 1);
}

#[test]
fn an_idle_connection_without_keep_alives_is_silent() {
    let (mut net, near, far) = connected(&QpOptions::new().keep_alive(false));
    converse(&mut net, [near, far], 10);
    net.run_for(MS / 5);
    net.log = Some(Vec::new());
    net.run_for(20_000 * MS);
    assert!(net.log.as_ref().unwrap().is_empty() && net.nodes[SERVER].events.is_empty());
}

#[test]
fn credits_hold_a_sender_back_with_no_stall_and_nothing_sent_twice() {
    let (mut net, near, far) = connected(&QpOptions::new().send_depth(512).receive_depth(256));
    (0..256).for_each(|_| _ = net.offer(far, 1));
    (0..512).for_each(|_| _ = net.send(near, b"x"));
    net.run_for(30_000 * MS);
    let start = net.now;
    assert!((257..512).contains(&net.seen(Kind::Send).len()));
    (0..256).for_each(|_| _ = net.offer(far, 1));
    (0..512).for_each(|_| _ = net.done(CLIENT));
    assert!(net.seen(Kind::Send).len() == 512 && net.now - start < MS / 4);
}

#[test]
fn a_message_with_no_receive_holds_up_no_read_and_goes_in_when_one_is_shared() {
    let mut net = Setup::path_mtu(256).extended().build();
    let (address, queue) = (net.server_address(), net.ep(SERVER).create_receive_queue(1).unwrap());
    net.ep(SERVER).listen(address).unwrap();
    let near = net.ep(CLIENT).connect(address, &QpOptions::new(), b"").unwrap();
    let Event::Incoming(incoming) = net.event(SERVER) else { panic!("no request came") };
    let far = net.ep(SERVER).accept(incoming, &QpOptions::new().receive_queue(queue), b"").unwrap();
    [CLIENT, SERVER].into_iter().for_each(|node| _ = net.event(node));
    // Each is longer than the PSN window.
    let bytes = pattern(300_000, 1);
    net.send(near, &bytes);
    let source = net.buffer(CLIENT, &bytes).freeze();
    let exposure = net.ep(CLIENT).expose(Default::default(), source).unwrap();
    net.run_for(5 * MS);
    let sink = net.ep(SERVER).alloc(bytes.len()).unwrap();
    net.ep(SERVER).post(far, Request::read(sink, exposure.remote())).unwrap();
    let mut sink = net.done(SERVER).into_buffer().unwrap();
    assert!(*sink == bytes && net.seen(Kind::Send).len() == 1024);
    sink.fill(0);
    net.ep(SERVER).post_shared_receive(queue, sink).unwrap();
    assert!(net.received() == bytes && net.ep(CLIENT).stats().retransmits == 0);
}

/// Fills the server's memory for held packets, with messages from node 2 that have no receive.
fn starve(net: &mut Net, connections: usize) -> Vec<(Qp, Qp)> {
    let message = net.buffer(2, &pattern(1 << 18, 2)).freeze();
    let pairs: Vec<_> = (0..connections).map(|_| net.connect(2, &QpOptions::new())).collect();
    for &(qp, _) in &pairs {
        net.ep(2).post(qp, Request::send(message.clone())).unwrap();
    }
    net.run_for(50 * MS);
    pairs
}

#[test]
fn connections_with_no_receive_cost_another_nothing_under_loss() {
    let times = [0, 9, 90].map(|starved| {
        let mut net = Setup { nodes: 3, ..Setup::path_mtu(256) }.extended().build();
        net.log = None;
        starve(&mut net, starved);
        let (near, far) = net.connect(CLIENT, &QpOptions::new());
        let mut sent = 0;
        net.fate = Box::new(move |seen| {
            sent += usize::from(seen.from == CLIENT);
            if seen.from == CLIENT && sent % 500 == 0 { Fate::Drop } else { Fate::Delay(MS / 20) }
        });
        let (bytes, start) = (pattern(2 << 20, 1), net.now);
        net.offer(far, bytes.len());
        net.send(near, &bytes);
        assert!(net.received() == bytes);
        assert!(net.ep(CLIENT).stats().retransmits < 40, "beside {starved}");
        net.now - start
    });
    assert!(times.iter().all(|&time| time < 2 * times[0]), "{times:?}");
}

#[test]
fn a_message_that_could_not_be_held_blocks_no_read_and_arrives_in_the_end() {
    let mut net = Setup { nodes: 3, ..Setup::path_mtu(256) }.extended().build();
    net.log = None;
    let pairs = starve(&mut net, 12);
    let source = net.buffer(2, &pattern(50_000, 1)).freeze();
    let exposure = net.ep(2).expose(Default::default(), source).unwrap();
    for &(_, far) in &pairs {
        let sink = net.ep(SERVER).alloc(50_000).unwrap();
        net.ep(SERVER).post(far, Request::read(sink, exposure.remote())).unwrap();
        assert!(*net.done(SERVER).into_buffer().unwrap() == pattern(50_000, 1));
    }
    for (_, far) in pairs {
        net.offer(far, 1 << 18);
        assert!(net.received() == pattern(1 << 18, 2));
    }
}

#[test]
fn a_late_receive_is_waited_for_as_long_as_the_retries_allow() {
    let failed = Err(Failure::ReceiverNotReady);
    for (retries, outcome) in
        [(None, Ok(())), (Some(7), Ok(())), (Some(1), failed), (Some(0), failed)]
    {
        let (mut net, near, far) = connected(&QpOptions::new().rnr_retries(retries));
        net.send(near, b"x");
        net.run_for(MS);
        let _ = net.ep(SERVER).alloc(1).map(|buffer| net.ep(SERVER).post_receive(far, buffer));
        assert_eq!(net.completion(CLIENT).outcome(), outcome);
    }
}

#[test]
fn a_refusal_blames_its_own_request_after_those_before_it_finish() {
    let (mut net, near, _) = connected(&QpOptions::new());
    let (region, sink) = (net.region(&pattern(3000, 1)), net.ep(CLIENT).alloc(3000).unwrap());
    let (stale, buffer) = (net.region(&[0; 8]).remote(), net.buffer(CLIENT, &[1; 8]));
    net.lose(1, nth_of(Kind::ReadResponse, 1));
    net.post(near, Request::read(sink, region.remote()));
    net.post(near, Request::write(buffer, stale));
    net.send(near, b"");
    assert_eq!(*net.done(CLIENT).into_buffer().unwrap(), pattern(3000, 1));
    let outcomes = [(); 2].map(|()| net.completion(CLIENT).outcome());
    assert_eq!(outcomes, [Err(Failure::AccessDenied), Err(Failure::Flushed)]);
    assert_eq!([CLIENT, SERVER].map(|node| net.closed(node)), [Some(Failure::AccessDenied); 2]);
}

#[test]
fn a_key_that_dies_fails_a_read_only_if_its_response_had_not_arrived() {
    for (lost, outcome) in [(Kind::Ack, Ok(())), (Kind::ReadResponse, Err(Failure::AccessDenied))] {
        let (mut net, near, _) = connected(&QpOptions::new());
        let (region, sink) = (net.region(&[1; 8]), net.ep(CLIENT).alloc(8).unwrap());
        net.lose(1, move |seen| seen.is(lost));
        net.post(near, Request::read(sink, region.remote()));
        (0..2).for_each(|_| net.step());
        drop(region);
        net.run_for(MS);
        assert_eq!(
            (net.completion(CLIENT).outcome(), net.ep(SERVER).stats().access_denied > 0),
            (outcome, true)
        );
        assert_eq!(net.ep(CLIENT).connection(near).is_some(), outcome.is_ok());
    }
}

#[test]
fn unacknowledged_responses_do_not_end_a_connection() {
    let (mut net, near, _) = connected(&QpOptions::new().keep_alive(false));
    let region = net.region(&[0; 8]);
    net.post(near, Request::fetch_add(region.remote(), 1));
    net.done(CLIENT);
    net.lose(usize::MAX, |_| true);
    net.run_for(30_000 * MS);
    assert!(net.log.as_ref().unwrap().last().unwrap().at < 11_000 * MS);
    net.fate = Box::new(|_| Fate::Pass);
    net.post(near, Request::fetch_add(region.remote(), 1));
    assert_eq!(net.done(CLIENT).found(), Some(1));
}

#[test]
fn a_warm_connection_does_not_allocate_though_packets_are_held() {
    let conditions = enara::model::Conditions::new().loss(0.02);
    let mut net = Setup { vpc: Some(conditions), ..Setup::path_mtu(1024) }.extended().build();
    let (near, far) = net.connect(CLIENT, &QpOptions::new());
    let mut exchange = |rounds| {
        let mut allocations = 0;
        for _ in 0..rounds {
            net.offer(far, 8192);
            net.send(near, &[1; 8192]);
            let mut waiting = 2;
            while waiting > 0 {
                let poll = || {
                    (0..2).for_each(|node| waiting -= net.ep(node).poll().unwrap().iter().count())
                };
                allocations += allocation_counter::measure(poll).count_total;
                net.vpc.as_mut().unwrap().advance(Duration::from_micros(10));
            }
        }
        allocations
    };
    assert!(exchange(1000) > 0);
    assert_eq!(exchange(500), 0);
}

/// For a frame over IPv4: the fields that routers change count as ones.
fn fix_icrc(frame: &mut [u8]) {
    let (body, icrc) = frame.split_last_chunk_mut::<4>().unwrap();
    let mut masked = body.to_vec();
    (6..14).chain([15, 22, 24, 25, 40, 41, 46]).for_each(|at| masked[at] = 0xff);
    *icrc = crc32fast::hash(&masked[6..]).to_le_bytes();
}

/// A later version may give these a meaning, once both ends have offered it.
#[test]
fn what_this_version_lacks_is_dropped_and_counted_and_the_connection_goes_on() {
    let (mut net, near, far) = connected(&QpOptions::new().first_psn(0));
    converse(&mut net, [near, far], 1);
    let Seen { route, header, .. } = *net.seen(Kind::Send)[0];
    let ack = Header::new(Opcode::from_byte(0xf1).unwrap(), header.qp, Psn::default());
    let bytes = [&Report::default().emit()[..], &[0; 3]].concat();
    let (good, too_long) = (&bytes[..bytes.len() - 1], &bytes[..]);
    // The opcode is at 0, and the syndrome at 12.
    for (payload, (at, byte), malformed) in [
        (good, (0, 0xf1), 0),
        (too_long, (0, 0xf1), 1),
        (good, (0, 0xff), 2),
        (good, (12, 0x40), 3),
    ] {
        let mut frame = with_icrc(&route, &ack, payload);
        frame[HeaderTemplate::new(&route).size() + at] = byte;
        fix_icrc(&mut frame);
        net.nodes[SERVER].model.deliver(&frame);
        net.run_for(MS / 10);
        assert_eq!(net.ep(SERVER).stats().malformed, malformed);
    }
    converse(&mut net, [near, far], 2);
}

/// Random headers, reports and maps, from a peer that knows the numbers, at an end with requests of
/// every kind on their way.
#[test]
fn a_hostile_peer_reaches_nothing_but_what_it_was_given() {
    let mut reached = [0; 4];
    let ran_all = for_each_seed(scaled(60, 2000), |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut net = Setup { seed, ..Setup::path_mtu(256) }.extended().build();
        let secret = pattern(1024, seed);
        let [below, given, above] =
            [&secret, &vec![0; 1024], &secret].map(|bytes| net.region(bytes));
        for _ in 0..5 {
            net.fate = Box::new(|_| Fate::Pass);
            net.nodes.iter_mut().for_each(|node| node.events.clear());
            let (near, far) = net.connect(CLIENT, &QpOptions::new().first_psn(0xff_fffe));
            net.send(near, b"");
            net.lose(usize::MAX, |seen| seen.message.is_none());
            net.step();
            let Seen { route, header: first, .. } = *net.seen(Kind::Send)[0];
            let mut buffers = [(); 3].map(|()| net.ep(SERVER).alloc(700).unwrap()).into_iter();
            let (mut buffer, to) = (|| buffers.next().unwrap(), given.remote());
            net.ep(SERVER).post_receive(far, buffer()).unwrap();
            for request in
                [Request::read(buffer(), to), Request::fetch_add(to, 1), Request::send(buffer())]
            {
                net.ep(SERVER).post(far, request).unwrap();
            }
            let near_first = |random: &mut fastrand::Rng| {
                let jump =
                    random.choice([0, 0, 1, 1, 2, 3, 4, 5, 1023, 1024, 0xff_ffff, 0x80_0000]);
                Psn::new(0xff_fffe + jump.unwrap())
            };
            for _ in 0..40 {
                // Half are writes, as only those reach memory.
                let byte = if random.bool() { random.u8(0xc6..=0xca) } else { random.u8(0xc0..) };
                let Some(opcode) = Opcode::from_byte(byte) else { continue };
                let len = random.choice([0, 8, 188, 256, 256, 256, 257, 700]).unwrap();
                let offset = random.choice([0, 0, 0, 8, 1016, 1024, -8, i64::MIN]).unwrap();
                let remote = Remote {
                    address: to.address().wrapping_add_signed(offset),
                    key: to.key(),
                    len: random.choice([len, len, 1024, 1025, 1 << 31, u32::MAX]).unwrap(),
                };
                let syndrome =
                    random.choice([Syndrome::Ack, Syndrome::Ack, Syndrome::AccessError]).unwrap();
                let header = Header::new(opcode, first.qp, near_first(&mut random));
                let header = Header {
                    remote,
                    syndrome,
                    msn: random.u32(..),
                    ack_request: random.bool(),
                    ..header
                };
                let mut report = pattern(Report::SIZE, random.u64(..));
                for at in [9, 13] {
                    report[at..at + 3]
                        .copy_from_slice(&near_first(&mut random).get().to_be_bytes()[1..]);
                }
                let body = match opcode.kind {
                    Kind::Send | Kind::Write | Kind::ReadResponse => pattern(len as usize, 9),
                    Kind::Ack => vec![1, random.u8(..), 2, random.u8(..), random.u8(..)],
                    _ => Vec::new(),
                };
                let mut payload = if opcode.set == OpcodeSet::MultipathReport {
                    [report, body].concat()
                } else {
                    body
                };
                if random.u8(..10) == 0 {
                    payload = pattern(random.usize(..300), random.u64(..));
                }
                net.forge(SERVER, &route, &header, &payload);
                net.step();
            }
            net.ep(SERVER).close(far);
            net.run_for(MS / 10);
            let returned = net.nodes[SERVER]
                .events
                .iter()
                .filter(|event| matches!(event, Event::Completed(_)));
            assert_eq!(returned.count(), 4);
        }
        assert!(contents(&below) == secret && contents(&above) == secret);
        let stats = net.ep(SERVER).stats();
        let written = u64::from(contents(&given) != [0; 1024]);
        let met = [stats.malformed, stats.access_denied, stats.out_of_sequence, written];
        reached.iter_mut().zip(met).for_each(|(total, count)| *total += count);
    });
    assert!(!ran_all || reached.iter().all(|&count| count > 5), "{reached:?}");
}
