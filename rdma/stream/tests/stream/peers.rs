//! A peer that writes the documented format by hand, and breaks its rules.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use enara_rdma::{Endpoint, Event, Operation, Qp, QpOptions, Request, ThreadedEndpoint};
use enara_stream::Listener;

use crate::net::{LONG, Net, patient, read_all};

/// Version 1, 32 receives and a window of 2 MiB.
const GREETING: &[u8] = b"ENST\x01\0\0\x20\0\x20\0\0";

struct Peer {
    endpoint: ThreadedEndpoint,
    qp: Qp,
}

impl Peer {
    /// Returns it with the listener's greeting, or else the rejection.
    fn connect(listener: &Listener, greeting: &[u8]) -> Result<(Self, Vec<u8>), Vec<u8>> {
        let mut endpoint = Endpoint::open("tcp", enara_rdma::Config::new()).unwrap();
        let options = QpOptions::new().peer_timeout(LONG);
        let qp = endpoint.connect(listener.local_addr(), &options, greeting).unwrap();
        for _ in 0..32 {
            let room = endpoint.alloc(32 << 10).unwrap();
            endpoint.post_receive(qp, room).unwrap();
        }
        let mut endpoint = endpoint.with_progress_thread().unwrap();
        loop {
            match endpoint.wait(LONG).unwrap().expect("the listener answers") {
                Event::Connected { data, .. } => return Ok((Self { endpoint, qp }, data)),
                Event::Closed { data, .. } => return Err(data),
                _ => {}
            }
        }
    }

    fn send(&mut self, message: &[u8]) {
        let mut endpoint = self.endpoint.lock();
        let message = endpoint.alloc_from(message).unwrap();
        endpoint.post(self.qp, Request::send(message).unsignalled()).unwrap();
    }

    fn receive(&mut self) -> Vec<u8> {
        match self.endpoint.wait(LONG).unwrap() {
            Some(Event::Completed(done)) if done.operation() == Operation::Receive => {
                let len = done.byte_len();
                done.into_buffer().unwrap()[..len].to_vec()
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn the_bytes_are_the_documented_ones_and_a_later_version_is_met_with_ours() {
    let listener = Net::loopback("tcp").listener();
    let (mut peer, answer) = Peer::connect(&listener, b"ENST\x02\0\0\x20\0\0\0\x03more").unwrap();
    assert!(answer.starts_with(GREETING));
    let mut stream = patient(listener.accept().unwrap());
    peer.send(b"\x01\0\0\0\0\0\0\0hi");
    assert_eq!(read_all(&stream), b"hi");
    assert_eq!(peer.receive(), b"\x02\0\0\x01\0\0\0\0");
    assert_eq!(stream.write(b"hello").unwrap(), 3);
    assert_eq!(peer.receive(), b"\x02\0\0\0\0\0\0\x02hel");
    peer.send(b"\x05\0\0\x02\0\0\0\x03");
    stream.shutdown().unwrap();
}

#[test]
fn a_stranger_is_turned_down_with_the_reason() {
    let listener = Net::loopback("tcp").listener();
    let wrong: [&[u8]; _] = [
        b"",
        b"ENRP\x01",
        b"ENST\0\0\0\x20\0\x20\0\0",
        b"ENST\x01\0\0\x03\0\x20\0\0",
        &GREETING[..8],
    ];
    for greeting in wrong {
        let rejection = Peer::connect(&listener, greeting).err().unwrap();
        assert!(rejection.starts_with(b"ENSTthis port takes only"));
    }
}

#[test]
fn a_broken_rule_ends_that_stream_alone() {
    let net = Net::loopback("tcp");
    let listener = net.listener();
    let (mut good, served) = (net.connect(&listener), listener.accept().unwrap());
    let cases: [(&[&[u8]], &str); _] = [
        (&[b"\0\0\0"], "no header"),
        (&[b"\x08\0\0\0\0\0\0\0"], "flag is unknown"),
        (&[b"\0\0\0\x01\0\0\0\0"], "never spent"),
        (&[b"\0\0\0\0\xff\xff\xff\xff"], "more was read"),
        (&[b"\x02\0\0\0\0\0\0\0"], "unsent end"),
        (&[b"\x04\0\0\0\0\0\0\0", b"\0\0\0\0\0\0\0\0"], "taken back"),
    ];
    for (messages, rule) in cases {
        let (mut peer, _) = Peer::connect(&listener, GREETING).unwrap();
        let mut stream = patient(listener.accept().unwrap());
        messages.iter().for_each(|message| peer.send(message));
        let error = stream.read(&mut [0]).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidData && error.to_string().contains(rule));
    }
    good.write_all(b"still here").and_then(|()| good.shutdown()).unwrap();
    assert_eq!(read_all(&served), b"still here");
}

#[test]
fn a_peer_that_never_confirms_the_end_is_timed_out() {
    let mut net = Net::loopback("tcp");
    net.server = net.server.peer_timeout(Duration::from_secs(2));
    let listener = net.listener();
    let _peer = Peer::connect(&listener, GREETING).unwrap();
    let error = listener.accept().unwrap().shutdown().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
}
