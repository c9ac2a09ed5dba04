//! Connecting, falling back to TCP, and a listener's limits.

use std::io::{ErrorKind, Read, Write};

use enara_rdma::Endpoint;
use enara_stream::{Config, Listener, Policy, Stream, Transport};

use crate::net::{LONG, Net, each_socket, eventually, new_ip, on, read_all};

fn carries_bytes(mut client: &Stream, listener: &Listener) {
    client.write_all(b"hello").and_then(|()| client.shutdown()).unwrap();
    let server = listener.accept().unwrap();
    assert_eq!((read_all(&server), server.transport()), (b"hello".to_vec(), client.transport()));
}

#[test]
fn a_listener_that_prefers_rdma_takes_both_kinds_of_client() {
    let ip = new_ip();
    let listener = Listener::bind((ip, 0), &on("udp", ip).policy(Policy::PreferRdma)).unwrap();
    assert!(listener.transport() == Transport::Roce && listener.fallback().is_none());
    for (device, transport) in [("udp", Transport::Roce), ("tcp", Transport::Tcp)] {
        let client = Stream::connect(listener.local_addr(), &on(device, new_ip())).unwrap();
        assert!(client.transport() == transport && client.fallback().is_none());
        carries_bytes(&client, &listener);
    }
}

#[test]
fn a_client_falls_back_from_a_server_with_no_rdma_and_says_why() {
    let listener = Net::loopback("tcp").listener();
    let config = on("udp", new_ip()).policy(Policy::PreferRdma);
    let client = Stream::connect(listener.local_addr(), &config).unwrap();
    assert!(client.transport() == Transport::Tcp && client.fallback().is_some());
    carries_bytes(&client, &listener);
}

#[test]
fn a_missing_device_means_tcp_unless_rdma_is_required() {
    let config = Config::new().device("verbs:absent").peer_timeout(LONG);
    let listener = Listener::bind("127.0.0.1:0", &config).unwrap();
    let client = Stream::connect(("localhost", listener.local_addr().port()), &config).unwrap();
    assert!(listener.fallback().is_some() && client.fallback().is_some());
    carries_bytes(&client, &listener);
    assert!(Stream::connect(listener.local_addr(), &config.policy(Policy::RequireRdma)).is_err());
}

#[test]
fn listeners_on_one_endpoint_get_their_own_clients() {
    let endpoint = Endpoint::open("tcp", enara_rdma::Config::new()).unwrap();
    let config = Config::new().peer_timeout(LONG).endpoint(endpoint).unwrap();
    let first = Listener::bind((new_ip(), 0), &config).unwrap();
    let second = Listener::bind((new_ip(), first.local_addr().port()), &config).unwrap();
    for listener in [&second, &first] {
        carries_bytes(&Stream::connect(listener.local_addr(), &config).unwrap(), listener);
    }
}

#[test]
fn a_dropped_listener_closes_its_backlog_and_refuses_later_clients() {
    each_socket(|net| {
        // This keeps the server's device open.
        let (_other, listener) = (net.listener(), net.listener());
        let (address, mut client) = (listener.local_addr(), net.connect(&listener));
        client.write_all(b"unread").and_then(|()| client.shutdown()).unwrap();
        drop(listener);
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
        let error = Stream::connect(address, &net.client).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn an_address_leaves_room_for_others_and_gets_its_own_back() {
    let mut net = Net::loopback("udp");
    net.server = net.server.max_connections(4);
    let listener = net.listener();
    let connect = |config| Stream::connect(listener.local_addr(), config);
    let held = [(); 2].map(|()| (net.connect(&listener), listener.accept().unwrap()));
    let error = connect(&net.client).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    assert!(error.to_string().ends_with("raise `max_connections`"), "{error}");
    let other = on("udp", new_ip());
    let _other = connect(&other).unwrap();
    drop(held);
    eventually(|| connect(&net.client).ok());
}

#[test]
fn a_bad_address_or_device_names_the_remedy() {
    let error = Stream::connect("127.0.0.1", &Config::new()).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("such as"));
    let error = Listener::bind("127.0.0.1:0", &Config::new().device("udp,mut=9")).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("`mtu=`"));
}
