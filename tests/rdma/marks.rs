//! The DSCP and the VLAN priority of packets on a port.

use enara_rdma::{ErrorKind, Event, QpOptions, Request, Service};

use crate::net::{CLIENT, Net, SERVER, Setup, contents, pattern};

/// The DSCP and the priority of all that a node has sent.
fn marks(net: &Net, node: usize) -> (u8, Option<u8>) {
    let sent = net.log.iter().flatten().filter(|seen| seen.from == node);
    let mut all: Vec<_> = sent.map(|seen| (seen.ds_field, seen.priority)).collect();
    all.dedup();
    let [(ds_field, priority)] = all[..] else { panic!("{all:?}") };
    assert_eq!(ds_field & 3, 2, "the packets are not ECN-capable");
    (ds_field >> 2, priority)
}

#[test]
fn every_packet_has_the_marks_and_a_server_takes_its_clients_unless_it_has_its_own() {
    let marked = QpOptions::new().traffic_class(26 << 2 | 1).priority(3);
    for (ipv6, extension, accepting, expected) in [
        (false, true, QpOptions::new(), (26, Some(3))),
        (true, false, QpOptions::new(), (26, Some(3))),
        (true, true, QpOptions::new().traffic_class(46 << 2), (46, None)),
    ] {
        let mut net = Setup { ipv6, extension, ..Setup::default() }.build();
        let address = net.server_address();
        net.ep(SERVER).listen(address).unwrap();
        let near = net.ep(CLIENT).connect(address, &marked, b"").unwrap();
        let Event::Incoming(incoming) = net.event(SERVER) else { panic!("no request came") };
        net.ep(SERVER).accept(incoming, &accepting, b"").unwrap();
        net.event(CLIENT);
        assert_eq!(marks(&net, CLIENT), (26, Some(3)));

        net.log = Some(Vec::new());
        let (region, buffer) = (net.region(&[0; 20_001]), net.buffer(CLIENT, &pattern(20_001, 1)));
        net.post(near, Request::write(buffer, region.remote()));
        net.done(CLIENT);
        assert!(contents(&region) == pattern(20_001, 1) && net.ep(CLIENT).stats().tx_zero_copy > 0);
        assert_eq!([CLIENT, SERVER].map(|node| marks(&net, node)), [(26, Some(3)), expected]);
    }
}

#[test]
fn a_datagram_has_its_queue_pairs_marks() {
    let mut net = Setup::default().build();
    let options = QpOptions::new().service(Service::Datagram).traffic_class(8 << 2).priority(7);
    let [near, far] = [CLIENT, SERVER].map(|node| net.ep(node).create_qp(&options).unwrap());
    let (to, buffer) = (net.ep(SERVER).qp_address(far).unwrap(), net.buffer(CLIENT, b"marked"));
    net.offer(far, 6);
    net.post(near, Request::send(buffer).to(to));
    assert_eq!((net.received(), marks(&net, CLIENT)), (b"marked".to_vec(), (8, Some(7))));
    let refusal = net.ep(CLIENT).create_qp(&options.priority(8)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
}
