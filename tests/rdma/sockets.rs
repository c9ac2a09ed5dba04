//! RoCE on UDP sockets over loopback, in real time.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use enara_rdma::{
    Address, Config, Domain, Endpoint, ErrorKind, Event, Failure, QpOptions, RemoteRegion, Request,
    Rights,
};

use crate::net::{contents, pattern};

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Each test process has loopback addresses of its own.
pub fn address(host: u8) -> Ipv4Addr {
    let [.., high, low] = std::process::id().to_be_bytes();
    Ipv4Addr::new(127, high | 1, low, host)
}

pub fn open(host: u8) -> Result<Endpoint, enara_rdma::Error> {
    Endpoint::open("udp", Config::new().address(Address::new(address(host), 8)?))
}

#[test]
fn sleeping_endpoints_write_read_and_hear_of_each_others_end() {
    let (mut client, mut server, bytes) = (open(1).unwrap(), open(2).unwrap(), pattern(3 << 20, 1));
    let qp = server.create_qp(&QpOptions::new()).unwrap();
    let ip = server.qp_address(qp).unwrap().ip;
    let address = server.listen((ip, 0).into()).unwrap();
    let serving = thread::spawn(move || {
        let buffer = server.alloc(3 << 20).unwrap();
        let region =
            server.register(Domain::default(), buffer, Rights::READ | Rights::WRITE).unwrap();
        loop {
            match server.wait(TIMEOUT).unwrap().unwrap() {
                Event::Incoming(incoming) => {
                    _ = server
                        .accept(incoming, &QpOptions::new(), &region.remote().to_bytes())
                        .unwrap()
                }
                Event::Closed { reason, .. } => return (reason, contents(&region)),
                _ => {}
            }
        }
    });
    let qp = client.connect(address, &QpOptions::new().peer_timeout(TIMEOUT), b"").unwrap();
    let Some(Event::Connected { data, .. }) = client.wait(TIMEOUT).unwrap() else {
        panic!("no connection")
    };
    let (remote, buffer, sink) = (
        RemoteRegion::from_bytes(&data).unwrap(),
        client.alloc_from(&bytes).unwrap(),
        client.alloc(3 << 20).unwrap(),
    );
    client.post(qp, Request::write(buffer, remote).unsignalled()).unwrap();
    client.post(qp, Request::read(sink, remote)).unwrap();
    let Some(Event::Completed(done)) = client.wait(TIMEOUT).unwrap() else {
        panic!("no completion")
    };
    assert!(done.outcome().is_ok() && *done.into_buffer().unwrap() == bytes);
    drop(client);
    assert!(serving.join().unwrap() == (Some(Failure::Disconnected), bytes));
}

#[test]
fn a_port_that_another_program_has_gives_advice() {
    let _other = std::net::UdpSocket::bind((address(3), 4791)).unwrap();
    let clash = open(3).unwrap_err();
    assert!(clash.kind() == ErrorKind::InUse && clash.to_string().contains("127.0.0.2"), "{clash}");
}

#[test]
fn a_target_with_a_progress_thread_need_not_poll() {
    let (mut client, mut target, bytes) = (open(6).unwrap(), open(7).unwrap(), pattern(3 << 20, 2));
    let options = QpOptions::new().peer_timeout(TIMEOUT);
    let (near, far) = (client.create_qp(&options).unwrap(), target.create_qp(&options).unwrap());
    client.establish(near, target.qp_address(far).unwrap()).unwrap();
    target.establish(far, client.qp_address(near).unwrap()).unwrap();
    let memory = target.alloc(bytes.len()).unwrap();
    let region = target.register(Domain::default(), memory, Rights::WRITE).unwrap();
    let mut target = target.with_progress_thread().unwrap();
    (0..2).for_each(|_| _ = target.lock().post_receive(far, ()).unwrap());

    // The second write finds an event waiting at the target, and the connection multipath.
    for immediate in [1, 2] {
        let buffer = client.alloc_from(&bytes).unwrap();
        client.post(near, Request::write(buffer, region.remote()).immediate(immediate)).unwrap();
        assert!(
            matches!(client.wait(TIMEOUT), Ok(Some(Event::Completed(done))) if done.outcome().is_ok())
        );
    }
    assert!(contents(&region) == bytes && client.connection(near).unwrap().extended);
    assert!(client.stats().tx_zero_copy > 0);
    assert!(
        matches!(target.wait(TIMEOUT), Ok(Some(Event::Completed(done))) if done.immediate() == Some(1))
    );
    let mut target = target.into_inner();
    assert!(
        matches!(target.poll(), Ok(Some(Event::Completed(done))) if done.immediate() == Some(2))
    );
}

#[test]
fn an_endpoint_that_is_not_polled_outlasts_its_peers_timeout() {
    const PEER_TIMEOUT: Duration = Duration::from_secs(2);
    let (mut busy, mut server) = (open(4).unwrap(), open(5).unwrap());
    let options = QpOptions::new().peer_timeout(PEER_TIMEOUT);
    let own = server.create_qp(&options).unwrap();
    let ip = server.qp_address(own).unwrap().ip;
    let address = server.listen((ip, 0).into()).unwrap();
    let near = busy.connect(address, &options, b"").unwrap();
    let far = loop {
        busy.poll().unwrap();
        match server.poll().unwrap() {
            Some(Event::Incoming(incoming)) => _ = server.accept(incoming, &options, b"").unwrap(),
            Some(Event::Connected { qp, .. }) => break qp,
            other => assert!(other.is_none(), "{other:?}"),
        }
    };
    server.post_receive(far, ()).unwrap();
    assert!(server.wait(2 * PEER_TIMEOUT).unwrap().is_none());
    busy.post(near, Request::send(()).unsignalled()).unwrap();
    let received = loop {
        busy.poll().unwrap();
        if let Some(event) = server.poll().unwrap() {
            break event;
        }
    };
    assert!(matches!(received, Event::Completed(done) if done.outcome().is_ok()));
}
