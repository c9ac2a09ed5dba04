//! Bodies that are built, sent and read in registered memory.

use std::collections::HashMap;
use std::sync::mpsc;

use enara_rpc::{Channel, Code, Frozen};

use crate::net::{CLIENT, LONG_TIMEOUT, each, pattern, until};
use crate::service::{Running, Service, next_reply, poll_reply};

const INLINE: usize = 32 << 10;
const WHOLE: usize = 2 << 20;

#[test]
fn a_frozen_body_of_any_size_comes_back_and_a_large_one_stays_where_it_landed() {
    each(|net| {
        let (mut server, (tell, told)) = (net.server(), mpsc::channel());
        server.frozen_method("mirror", move |request| {
            let body = request.to_frozen()?;
            tell.send(body.as_ptr() == request.body().as_ptr()).unwrap();
            Ok(body)
        });
        let server = Running::new(server);
        let mut channel = net.channel(server.address);
        for len in [0, 100, 9000, INLINE, INLINE + 1, WHOLE, WHOLE + 1] {
            let is_whole = (INLINE + 1..=WHOLE).contains(&len);
            let body = channel.alloc_from(&pattern(len, 1)).unwrap().freeze();
            channel.start_frozen("mirror", body.clone()).unwrap();
            let reply = channel.wait(LONG_TIMEOUT).unwrap();
            assert!(*reply.body().unwrap() == *body, "{len}");
            let share = reply.frozen().map(|frozen| frozen.as_ptr());
            assert_eq!(share, is_whole.then(|| reply.body().unwrap().as_ptr()), "{len}");
            assert_eq!(told.recv(), Ok(is_whole), "{len}");
            assert!(body.thaw().is_ok(), "an answered call keeps its request");
        }
    });
}

#[test]
fn a_server_lends_its_own_memory_until_the_client_has_read_it() {
    each(|net| {
        let server = net.server();
        let mut kept: Option<Frozen> =
            Some(server.alloc_from(&pattern(50_000, 2)).unwrap().freeze());
        let server = Running::new(server);
        let mut channel = net.channel(server.address);
        channel.start("hold", b"").unwrap();
        server.service.held(&mut channel).1.reply_frozen(kept.clone().unwrap());
        assert!(next_reply(&mut channel).1 == Ok(pattern(50_000, 2)));
        until(|| {
            assert!(channel.poll().is_none());
            kept = kept.take().unwrap().thaw().err();
            kept.is_none()
        });
    });
}

#[test]
fn a_body_that_is_built_in_place_is_held_to_the_same_limits() {
    each(|net| {
        let server = Running::new(net.server());
        let config = net.config(CLIENT).max_body(50_000);
        let mut channel = Channel::open(server.address, &config).unwrap();
        for len in [0, 64, INLINE, 50_000, 64] {
            channel.start_with("echo", |body| body.extend(pattern(len, 3))).unwrap();
            assert!(next_reply(&mut channel).1 == Ok(pattern(len, 3)), "{len}");
        }
        let frozen = channel.alloc_from(&[0; 50_001]).unwrap().freeze();
        let built = channel.start_with("echo", |body| body.resize(50_001, 0));
        for status in [built, channel.start_frozen("echo", frozen)].map(Result::unwrap_err) {
            assert_eq!((status.code(), status.never_ran()), (Code::ResourceExhausted, true));
        }
        assert_eq!(channel.in_flight(), 0);
    });
}

#[test]
fn replies_that_are_left_to_wait_outlast_the_messages_that_they_came_in() {
    each(|net| {
        let server = Running::new(net.server());
        let (mut channel, mut expected) = (net.channel(server.address), HashMap::new());
        for nth in 0..60 {
            let body = pattern([10, 3000, 40_000][nth % 3], nth as u64);
            expected.insert(channel.start("echo", &body).unwrap(), body);
            assert!(channel.call("echo", &[nth as u8; 5000]).unwrap() == [nth as u8; 5000]);
        }
        while channel.in_flight() > 0 {
            let (id, body) = next_reply(&mut channel);
            assert!(expected.remove(&id) == Some(body.unwrap()));
        }
        assert!(expected.is_empty());
    });
}

#[test]
fn a_frozen_handler_fails_or_panics_for_its_call_alone() {
    each(|net| {
        let mut server = net.server();
        Service::add_to(&mut server);
        server.frozen_method("greedy", |request| Ok(request.alloc_empty(usize::MAX)?.freeze()));
        server.frozen_method("panic", |_| panic!("as the test intends"));
        let mut channel = net.channel(server.address());
        for (method, code) in [("greedy", Code::ResourceExhausted), ("panic", Code::Internal)] {
            channel.start(method, b"").unwrap();
            let status = poll_reply(&mut server, &mut channel).unwrap_err();
            assert_eq!((status.code(), status.never_ran()), (code, false));
        }
        channel.start("echo", b"next").unwrap();
        assert_eq!(poll_reply(&mut server, &mut channel).unwrap(), b"next");
    });
}
