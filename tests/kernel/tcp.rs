//! Our TCP against the kernel's, which checks every checksum that the model fills in.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use enara::model::{Builder, Fault, Model};
use enara::tcp::{Stack, Stream};
use enara::{Config, Moderation, Port, Queue};

use crate::rig::{TIMEOUT, Veth, address, address_peer, data, host, ip, until};

/// On the subnet, over IPv6, and beyond the gateway.
const SERVERS: [&str; 3] = ["192.0.2.2:7", "[2001:db8::2]:7", "198.51.100.1:7"];

/// Makes sure that the stacks sleep, as the machine may have fewer cores than we have queues.
fn config() -> Config {
    Config::new().interrupts(Moderation::Immediate)
}

fn on_tap(builder: Builder, config: Config) -> Port {
    ip("tuntap add tap0 mode tap");
    address_peer("tap0");
    Port::open_model(&builder.tap("tap0").build().unwrap(), config).unwrap()
}

fn start_echo_server() {
    ip("address add 198.51.100.1/32 dev lo");
    let listener = TcpListener::bind("[::]:7").unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            stream.set_nodelay(true).unwrap();
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
}

/// Sends `len` bytes on every stream at once, and checks what each gets back.
fn exchange(stack: &Stack, streams: &mut [Stream], len: usize) {
    let sent: Vec<_> = streams.iter().map(|it| data(it.local_addr().port().into(), len)).collect();
    let mut progress = vec![(0, Vec::new()); streams.len()];
    streams.iter_mut().for_each(|stream| stream.set_timeout(Duration::ZERO));
    loop {
        for ((stream, sent), (written, echo)) in streams.iter_mut().zip(&sent).zip(&mut progress) {
            assert_eq!(stream.read_to_end(echo).unwrap_err().kind(), ErrorKind::WouldBlock);
            if *written < len {
                *written += stream.write(&sent[*written..]).unwrap_or(0);
            }
        }
        if progress.iter().all(|(_, echo)| echo.len() >= len) {
            return assert!(progress.iter().map(|(_, echo)| echo).eq(&sent));
        }
        assert!(stack.wait(TIMEOUT).unwrap(), "the exchange has stalled");
    }
}

/// The kernel's count of TCP segments of this kind.
fn kernel_count(name: &str) -> u64 {
    let table = std::fs::read_to_string("/proc/net/snmp").unwrap();
    let mut rows = table.lines().filter(|row| row.starts_with("Tcp:")).map(str::split_whitespace);
    let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
    columns.find(|&(title, _)| title == name).unwrap().1.parse().unwrap()
}

pub fn fifty_connections_on_each_of_four_queues() {
    let port = on_tap(Model::builder().profile("nitro-v5"), config().queues(4));
    let (host, busy) = (host(&port), AtomicUsize::new(4));
    start_echo_server();
    let work = |index| {
        let stack = Stack::new(port.take_queue(index).unwrap(), host.clone());
        // Queue 0 only polls at first, so the others' ARP is answered on a queue that never asked.
        while index == 0 && port.stats().queues[1..].iter().any(|queue| queue.rx_cnt == 0) {
            stack.wait(Duration::from_millis(10)).unwrap();
        }
        let dial = |turn: usize| stack.connect(address(SERVERS[turn % 3]), TIMEOUT).unwrap();
        exchange(&stack, &mut (0..50).map(dial).collect::<Vec<_>>(), 20_000);
        assert!(stack.linger(TIMEOUT).unwrap());
        busy.fetch_sub(1, Ordering::Relaxed);
        while busy.load(Ordering::Relaxed) > 0 {
            stack.wait(Duration::from_millis(10)).unwrap();
        }
    };
    thread::scope(|scope| (0..4).for_each(|index| _ = scope.spawn(move || work(index))));
    // A reply on the wrong queue would have been answered with a reset.
    let counts = ["PassiveOpens", "AttemptFails", "EstabResets", "InCsumErrors"].map(kernel_count);
    assert_eq!(counts, [200, 0, 0, 0]);
    assert_eq!(port.model().unwrap().violations(), [""; 0]);
}

pub fn a_transfer_survives_drops_and_a_reset() {
    let port = on_tap(Model::builder().misbehave(7), config());
    start_echo_server();
    let stack = Stack::new(port.take_queue(0).unwrap(), host(&port));
    let mut stream = stack.connect(address(SERVERS[0]), TIMEOUT).unwrap();
    stream.set_timeout(TIMEOUT);

    // Without its address the kernel drops our segments, so only a retransmission can be echoed.
    ip("address delete 192.0.2.2/24 dev tap0");
    let (sent, mut echo) = (data(0, 20_000), vec![0; 20_000]);
    stream.write_all(&sent).unwrap();
    until(|| (stack.with_queue(Queue::poll_sent).unwrap() == 0).then_some(()));
    ip("address add 192.0.2.2/24 dev tap0");
    stream.read_exact(&mut echo).unwrap();
    assert!(echo == sent);

    port.model().unwrap().inject(Fault::ResetRequest);
    while port.stats().device.total_resets == 0 {
        exchange(&stack, std::slice::from_mut(&mut stream), 100_000);
    }
    exchange(&stack, &mut [stream], 100_000);
}

pub fn the_kernel_dials_us() {
    let port = on_tap(Model::builder(), config());
    let stack = Stack::new(port.take_queue(0).unwrap(), host(&port));
    let (mut listener, upload) = (stack.listen(80, 4).unwrap(), data(0, 1 << 20));
    for to in ["192.0.2.1:80", "[2001:db8::1]:80"] {
        thread::scope(|scope| {
            let client = scope.spawn(|| {
                let (mut stream, mut echo) = (TcpStream::connect(to).unwrap(), Vec::new());
                stream.write_all(&upload).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
                stream.read_to_end(&mut echo).map(|_| echo).unwrap()
            });
            let (mut stream, mut all) = (listener.accept(TIMEOUT).unwrap().unwrap(), Vec::new());
            stream.read_to_end(&mut all).and_then(|_| stream.write_all(&all)).unwrap();
            drop(stream);
            assert!(stack.linger(TIMEOUT).unwrap());
            assert!(client.join().unwrap() == upload);
        });
    }
    let refusal = stack.connect(address("192.0.2.2:81"), TIMEOUT).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
}

pub fn a_shared_interface_dials_from_its_listed_ports() {
    let _veth = Veth::new("");
    start_echo_server();
    let stack = |device| {
        let port = Port::open(device, config()).unwrap();
        Stack::new(port.take_queue(0).unwrap(), host(&port))
    };
    let unlisted = stack("xdp:ours,udp=7").start_connect(address(SERVERS[0])).unwrap_err();
    assert!(unlisted.to_string().contains("tcp="), "{unlisted}");

    let stack = stack("xdp:ours,tcp=8000-8002");
    assert!(stack.listen(80, 1).unwrap_err().to_string().contains("tcp=80"));
    let mut streams = SERVERS.map(|to| stack.connect(address(to), TIMEOUT).unwrap());
    assert!(streams.iter().all(|it| (8000..=8002).contains(&it.local_addr().port())));
    exchange(&stack, &mut streams, 1 << 20);
}

pub fn a_veths_peer_may_leave_segmentation_to_us() {
    start_echo_server();
    for mtu in [1500, 9001] {
        let _veth = Veth::new(&format!("mtu {mtu}"));
        let port = Port::open("xdp:ours,mode=generic", config().mtu(mtu)).unwrap();
        let stack = Stack::new(port.take_queue(0).unwrap(), host(&port));
        let mut streams = SERVERS.map(|to| stack.connect(address(to), TIMEOUT).unwrap());
        exchange(&stack, &mut streams, 1 << 20);
        // The veth counts the long frames, and we their segments. None was dropped for its length.
        let (stats, link) = (port.stats(), ip("-json -stats link show ours"));
        let frames = link.split("\"packets\":").nth(1).and_then(|it| it.split(',').next());
        assert!(frames.unwrap().parse::<u64>().unwrap() < stats.total.rx_cnt, "{link} {stats:?}");
        assert_eq!((stats.device.rx_overruns, stats.total.rx_length_errors), (0, 0));
    }
}
