//! Connections from start to end.

use std::collections::HashMap;

use enara_rdma::{Completion, ErrorKind, Event, Failure, Refusal, Request};

use crate::pair::{CLIENT, SERVER, each, options, pattern};

#[test]
fn private_data_goes_both_ways_and_each_end_knows_the_other() {
    each(|mut pair| {
        let (hello, welcome) = (pattern(56, 1), pattern(196, 2));
        let near = pair.ends[CLIENT].connect(pair.address, &options(), &hello).unwrap();
        let incoming = pair.incoming();
        assert_eq!((incoming.data(), incoming.local()), (&hello[..], pair.address));
        let (peer, transport) = (incoming.peer(), incoming.transport());
        let far = pair.ends[SERVER].accept(incoming, &options(), &welcome).unwrap();
        assert_eq!(pair.connected(CLIENT, near), welcome);
        pair.connected(SERVER, far);

        let [near, far] =
            [(CLIENT, near), (SERVER, far)].map(|(end, qp)| pair.ends[end].connection(qp).unwrap());
        assert_eq!((near.peer, far.local, far.peer), (pair.address, pair.address, peer));
        assert_eq!((near.local, far.capabilities.transport), (peer, transport));
        assert!(near.fallback.is_none());
    });
}

#[test]
fn private_data_is_padded_with_zeros_and_has_a_limit() {
    each(|mut pair| {
        let too_long = pair.ends[CLIENT].connect(pair.address, &options(), &[1; 57]).unwrap_err();
        assert_eq!(too_long.kind(), ErrorKind::InvalidInput);
        pair.ends[CLIENT].connect(pair.address, &options(), b"hi").unwrap();
        assert_eq!(pair.incoming().data(), [&b"hi"[..], &[0; 54]].concat());
    });
}

#[test]
fn a_rejection_brings_its_data_and_gives_back_what_was_posted() {
    each(|mut pair| {
        let near = pair.ends[CLIENT].connect(pair.address, &options(), b"").unwrap();
        let mut posted = [pair.offer(CLIENT, near, 8), pair.send(CLIENT, near, b"early")];
        let incoming = pair.incoming();
        pair.ends[SERVER].reject(incoming, b"full").unwrap();
        let back = [pair.completion(CLIENT), pair.completion(CLIENT)];
        assert!(back.iter().all(|it| it.outcome().is_err()));
        if back[0].id() != posted[0] {
            posted.reverse();
        }
        assert_eq!(back.map(|it| it.id()), posted);
        let Event::Closed { reason, data, .. } = pair.event(CLIENT) else { panic!("not closed") };
        assert_eq!((reason, data), (Some(Failure::Rejected), [&b"full"[..], &[0; 144]].concat()));
    });
}

#[test]
fn a_port_is_listened_on_once_and_can_be_given_up() {
    each(|mut pair| {
        assert_eq!(pair.ends[SERVER].listen(pair.address).unwrap_err().kind(), ErrorKind::InUse);
        let [near, far] = pair.connect();
        pair.ends[SERVER].stop_listening(pair.address);
        pair.ends[CLIENT].connect(pair.address, &options(), b"").unwrap();
        assert_eq!(pair.until_closed(CLIENT).1, Some(Failure::NoListener));

        pair.offer(SERVER, far, 8);
        pair.send(CLIENT, near, b"still");
        assert_eq!(pair.received(SERVER), b"still");
    });
}

#[test]
fn what_is_posted_before_the_connection_is_up_goes_when_it_is() {
    each(|mut pair| {
        let near = pair.ends[CLIENT].connect(pair.address, &options(), b"").unwrap();
        pair.send(CLIENT, near, b"early");
        let incoming = pair.incoming();
        let far = pair.ends[SERVER].accept(incoming, &options(), b"").unwrap();
        pair.offer(SERVER, far, 64);
        pair.connected(SERVER, far);
        assert_eq!(pair.received(SERVER), b"early");
    });
}

#[test]
fn closing_flushes_both_ends_in_order_and_nothing_follows() {
    each(|mut pair| {
        let qps = pair.connect();
        let posted = [CLIENT, SERVER].map(|end| [(); 8].map(|()| pair.offer(end, qps[end], 64)));
        pair.ends[CLIENT].close(qps[CLIENT]);
        for (end, expected) in [(CLIENT, None), (SERVER, Some(Failure::Disconnected))] {
            let (back, reason) = pair.until_closed(end);
            assert_eq!(reason, expected);
            assert_eq!(back.iter().map(Completion::id).collect::<Vec<_>>(), posted[end]);
            assert!(back.iter().all(|it| it.outcome() == Err(Failure::Flushed)));
            assert!(back.into_iter().all(|it| it.into_buffer().unwrap().len() == 64));

            let buffer = pair.buffer(end, b"late");
            let refused = pair.ends[end].post(qps[end], Request::send(buffer)).unwrap_err();
            assert_eq!(refused.reason(), Refusal::Closed);
            assert_eq!(*refused.into_payload().into_buffer().unwrap(), *b"late");
            assert!(pair.ends[end].connection(qps[end]).is_none());
            pair.ends[end].close(qps[end]);
        }
        pair.connect(); // It would trip over any event of the old one.
    });
}

#[test]
fn closing_with_requests_under_way_gives_each_back_once() {
    each(|mut pair| {
        let [near, far] = pair.connect();
        (0..8).for_each(|_| _ = pair.offer(SERVER, far, 100_000));
        let posted = [(); 8].map(|()| pair.send(CLIENT, near, &[7; 100_000]));
        pair.ends[CLIENT].flush().unwrap();
        pair.ends[CLIENT].close(near);
        let (back, _) = pair.until_closed(CLIENT);
        assert_eq!(back.iter().map(Completion::id).collect::<Vec<_>>(), posted);
        assert!(back.is_sorted_by_key(|it| it.outcome().is_err()));
        assert_eq!(pair.until_closed(SERVER).0.len(), 8);
    });
}

#[test]
fn dropping_an_endpoint_disconnects_its_peers() {
    each(|mut pair| {
        let [near, _] = pair.connect();
        pair.offer(CLIENT, near, 8);
        pair.ends.truncate(SERVER);
        let (back, reason) = pair.until_closed(CLIENT);
        assert_eq!((back.len(), reason), (1, Some(Failure::Disconnected)));
    });
}

#[test]
fn many_connections_are_kept_apart() {
    each(|mut pair| {
        let connections: Vec<_> = (0..12).map(|_| pair.connect()).collect();
        assert_eq!(pair.ends[SERVER].stats().queue_pairs, 12);
        let mut expected = HashMap::new();
        for (nth, &[near, far]) in (0..).zip(&connections) {
            pair.offer(SERVER, far, 5000);
            pair.send(CLIENT, near, &pattern(5000, nth));
            expected.insert(far, pattern(5000, nth));
        }
        while !expected.is_empty() {
            let done = pair.done(SERVER);
            assert!(expected.remove(&done.qp().unwrap()).unwrap() == *done.into_buffer().unwrap());
        }
    });
}
