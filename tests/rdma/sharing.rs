//! Endpoints that share one address on `udp`. The lab and the command's tests have them in processes.

use std::net::SocketAddr;
use std::time::Instant;

use enara_rdma::{Endpoint, ErrorKind, Event, Failure, Qp, QpOptions, Request, Service};

use crate::sockets::{TIMEOUT, address, open};

/// Polls all in turn, and shows `handle` their events until it has been true `count` times.
fn run(
    all: &mut [Endpoint],
    count: usize,
    mut handle: impl FnMut(usize, &mut Endpoint, Event) -> bool,
) {
    let (start, mut seen) = (Instant::now(), 0);
    while seen < count {
        assert!(start.elapsed() < TIMEOUT, "{seen} of {count}");
        for (index, endpoint) in all.iter_mut().enumerate() {
            if let Some(event) = endpoint.poll().unwrap() {
                seen += usize::from(handle(index, endpoint, event));
            }
        }
    }
}

/// Each connects to every listener, its own included, and sends that one's index.
fn greet_each_other(all: &mut [Endpoint], listeners: &[SocketAddr]) {
    for endpoint in &mut *all {
        for (index, &to) in (0..).zip(listeners) {
            let qp = endpoint.connect(to, &QpOptions::new(), b"").unwrap();
            let message = endpoint.alloc_from(&[index]).unwrap();
            endpoint.post(qp, Request::send(message)).unwrap();
        }
    }
    run(all, 2 * listeners.len().pow(2), |index, endpoint, event| match event {
        Event::Incoming(incoming) => {
            assert_eq!(incoming.local(), listeners[index]);
            let (qp, room) = (
                endpoint.accept(incoming, &QpOptions::new(), b"").unwrap(),
                endpoint.alloc(1).unwrap(),
            );
            endpoint.post_receive(qp, room).map(|_| false).unwrap()
        }
        Event::Completed(done) => {
            assert_eq!(done.outcome(), Ok(()));
            assert!(
                done.operation() != enara_rdma::Operation::Receive
                    || *done.into_buffer().unwrap() == [index as u8]
            );
            true
        }
        _ => false,
    });
}

#[test]
fn they_reach_each_other_and_themselves_while_others_come_and_go() {
    let mut all: Vec<_> = (0..12).map(|_| open(10).unwrap()).collect();
    let listen = |endpoint: &mut Endpoint| endpoint.listen((address(10), 0).into()).unwrap();
    let mut listeners: Vec<_> = all.iter_mut().map(listen).collect();
    for leaving in [0, 5, 11] {
        greet_each_other(&mut all, &listeners);
        drop(all.remove(leaving));
        let mut newcomer = open(10).unwrap();
        let port = listeners.remove(leaving);
        listeners.push(newcomer.listen(port).unwrap());
        all.push(newcomer);
    }
    greet_each_other(&mut all, &listeners);
}

#[test]
fn a_port_has_one_listener_and_one_with_none_is_refused() {
    let (mut all, at) = ([11; 3].map(|host| open(host).unwrap()), (address(11), 7471).into());
    all[1].listen(at).unwrap();
    assert_eq!(all[2].listen(at).unwrap_err().kind(), ErrorKind::InUse);
    assert_eq!(
        all[2].listen("0.0.0.0:7471".parse().unwrap()).unwrap_err().kind(),
        ErrorKind::InUse
    );
    all[1].stop_listening(at);
    all[2].connect(at, &QpOptions::new(), b"").unwrap();
    run(&mut all, 1, |_, _, event| {
        matches!(event, Event::Closed { reason: Some(Failure::NoListener), .. })
    });
    all[2].listen(at).unwrap();
}

#[test]
fn the_port_is_free_once_the_last_has_gone() {
    drop([12; 3].map(|host| open(host).unwrap()));
    // A thread that is starting a program may hold the descriptors for a moment.
    let start = Instant::now();
    while std::net::UdpSocket::bind((address(12), 4791)).is_err() {
        assert!(start.elapsed() < TIMEOUT);
    }
}

/// The last queue pairs have numbers from further blocks.
#[test]
fn datagrams_find_each_of_many_queue_pairs() {
    let mut all = [13; 3].map(|host| open(host).unwrap());
    let options = QpOptions::new().service(Service::Datagram).send_depth(1).receive_depth(1);
    let from = all[0].create_qp(&options.clone().send_depth(64)).unwrap();
    let made: Vec<Qp> = (0..6000).map(|_| all[2].create_qp(&options).unwrap()).collect();
    for &qp in made.iter().rev().step_by(100) {
        all[2].post_receive(qp, ()).unwrap();
        let to = all[2].qp_address(qp).unwrap();
        all[0].post(from, Request::send(()).to(to).unsignalled()).unwrap();
    }
    run(&mut all, 60, |index, _, event| index == 2 && matches!(event, Event::Completed(_)));
}
