//! AF_XDP ports on a veth pair.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use enara::{Batch, Chain, Config, ErrorKind, Port, Queue, Refusal, XdpMode};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::rig::{MODES, Mirror, TIMEOUT, Veth, address, data, ip, until};

const US: [&str; 2] = ["192.0.2.1:7", "[2001:db8::1]:7"];

fn mirror(mode: &str, config: Config) -> Mirror {
    let port = Port::open(&format!("xdp:ours,mode={mode}"), config).unwrap();
    assert_eq!(port.info().xdp.unwrap().mode.to_string(), mode);
    Mirror::new(port)
}

pub fn datagrams_of_every_size_come_back() {
    // The middle two are either side of the longest frame that one chunk holds.
    for (mode, mtu) in
        MODES.into_iter().flat_map(|it| [1500, 3822, 3823, 9001].map(|mtu| (it, mtu)))
    {
        let _veth = Veth::new(&format!("mtu {mtu}"));
        let mut mirror = mirror(mode, Config::new().mtu(mtu));
        for (to, headers) in US.into_iter().zip([28, 48]) {
            let edges = [3840, 7680, 7936].into_iter().flat_map(|it| it - 15..=it - 13);
            for len in [headers, 577, mtu].into_iter().chain(edges).filter(|&len| len <= mtu) {
                mirror.round_trip(to, &data(len, len - headers));
            }
        }
        let stats = mirror.port.stats();
        assert!(stats.total.rx_joined > 0 || mtu < 9001);
        assert_eq!((stats.device.tx_drops, stats.total.rx_length_errors), (0, 0));
    }
}

pub fn the_interfaces_queues_are_shared_out() {
    for (mode, queues) in MODES.into_iter().flat_map(|it| [1, 3, 4].map(|queues| (it, queues))) {
        let _veth = Veth::new("numrxqueues 4 numtxqueues 4 mtu 9001");
        let mut mirror = mirror(mode, Config::new().queues(queues).mtu(9001).rx_ring(256));
        (0..128).for_each(|flow| mirror.round_trip(US[flow % 2], &data(flow, flow * 70)));
        let stats = mirror.port.stats();
        let busy = stats.queues.iter().filter(|it| it.rx_cnt > 0 && it.tx_cnt > 0).count();
        // A veth spreads what it receives only if its own driver runs the program.
        assert!(busy == queues || mode == "generic", "{stats:?}");
        assert_eq!(stats.device.rx_overruns, 0);
    }
}

fn is_readable(queue: &Queue, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap();
    poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// Receives the kernel's unsolicited frames, until the queue's descriptor is no longer readable.
fn settle(mirror: &mut Mirror) {
    until(|| {
        mirror.poll();
        let queue = &mut mirror.queues[0];
        (queue.arm().unwrap() && !is_readable(queue, Duration::ZERO)).then_some(())
    });
}

pub fn a_sleeper_wakes_for_a_frame_a_close_and_a_removal() {
    for mode in MODES {
        let veth = Veth::new("");
        ip("-6 address flush dev peer"); // So that the kernel says nothing unasked.
        let mut first = mirror(mode, Config::new());
        first.round_trip(US[0], b"so that the kernel knows us");
        settle(&mut first);
        UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"wake up", US[0]).unwrap();
        assert!(is_readable(&first.queues[0], TIMEOUT));
        assert!(!first.queues[0].arm().unwrap());

        settle(&mut first);
        first.port.close().unwrap();
        assert!(is_readable(&first.queues[0], Duration::ZERO));
        assert_eq!(first.queues[0].arm().unwrap_err().kind(), ErrorKind::Closed);
        assert!(!ip("link show ours").contains("xdp"));

        // A closed port's handle does not hold the interface.
        first.queues.clear();
        let mut second = mirror(mode, Config::new());
        settle(&mut second);
        drop(veth);
        assert!(is_readable(&second.queues[0], Duration::ZERO));
        assert_eq!(second.queues[0].arm().unwrap_err().kind(), ErrorKind::Gone);
    }
}

pub fn a_poller_learns_of_a_removal_and_outlasts_a_link_that_goes_down() {
    for mode in MODES {
        let veth = Veth::new("");
        let mut mirror = mirror(mode, Config::new());
        ip("link set ours down");
        assert!(!mirror.port.info().link_up);
        mirror.queues[0].arm().unwrap();
        ip("link set ours up");
        until(|| ip("link show peer").contains("state UP").then_some(()));
        mirror.round_trip(US[0], b"back again");

        drop(veth);
        let error = until(|| mirror.queues[0].recv(&mut Batch::new()).err());
        assert_eq!(error.kind(), ErrorKind::Gone);
    }
}

pub fn every_buffer_comes_home() {
    const RING: usize = 256;
    for mode in MODES {
        let _veth = Veth::new("mtu 9001");
        let config = Config::new().mtu(9001).rx_ring(RING).tx_ring(RING).buffers(512).lpc_size(0);
        let mut mirror = mirror(mode, config);
        (0..600).for_each(|turn| mirror.round_trip(US[0], &data(turn, turn * 14)));

        // With every free buffer held, a flood leaves the ring empty.
        let queue = &mut mirror.queues[0];
        let mut held: Vec<_> = std::iter::from_fn(|| queue.alloc()).collect();
        let (socket, mut batch) = (UdpSocket::bind("0.0.0.0:0").unwrap(), Batch::new());
        until(|| {
            socket.send_to(b"flood", US[0]).unwrap();
            queue.recv(&mut batch).unwrap();
            held.extend(batch.drain());
            (mirror.port.stats().device.rx_overruns > 0).then_some(())
        });
        assert!(mirror.port.stats().total.rx_page_alloc_fail > 0);
        drop(held);
        mirror.poll();
        mirror.round_trip(US[0], b"recovered");

        until(|| {
            settle(&mut mirror);
            (mirror.port.stats().buffers_free == 512 - RING).then_some(())
        });
    }
}

pub fn a_poller_with_no_frames_waiting_keeps_no_buffer_from_the_kernel() {
    let _veth = Veth::new("");
    ip("-6 address flush dev peer"); // So that the kernel says nothing unasked.
    let mut mirror = mirror("native", Config::new().rx_ring(256).buffers(512).lpc_size(0));
    for _ in 0..3 {
        mirror.round_trip(US[0], b"one frame");
        mirror.poll();
        assert_eq!(mirror.port.stats().buffers_free, 512 - 256);
    }
}

pub fn foreign_packets_and_chains_are_copied() {
    let _veth = Veth::new("");
    let Mirror { port, mut queues, host } = mirror("native", Config::new().timestamps(true));
    let (queue, to) = (&mut queues[0], address("192.0.2.2:7"));
    let template =
        host.udp_template(7, to, host.resolve(queue, to.ip(), TIMEOUT).unwrap()).unwrap();
    let socket = UdpSocket::bind(to).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();

    let mut model = Port::open("model", Config::new()).unwrap().take_queue(0).unwrap();
    let mut batch = Batch::new();
    model.alloc_batch(&mut batch, 2);
    template.write(&mut batch[0], 7).unwrap().copy_from_slice(b"foreign");
    template.write(&mut batch[1], 1473).unwrap();
    assert_eq!(queue.send(&mut batch).unwrap().refusal(), Some(Refusal::TooLong));

    let (mut head, mut tail) = (queue.alloc().unwrap(), queue.alloc().unwrap());
    template.write(&mut head, 7).unwrap();
    head.truncate(template.header_len());
    tail.extend_from_slice(b"chained").unwrap();
    let mut chain = Chain::new();
    [head, tail].into_iter().for_each(|segment| chain.push(segment).unwrap());
    assert_eq!(queue.send_chain(&mut chain).unwrap().count(), 1);

    for expected in [b"foreign", b"chained"] {
        let mut payload = [0; 7];
        socket.recv(&mut payload).unwrap();
        assert_eq!(&payload, expected);
    }
    assert_eq!(port.stats().total.tx_copied, 2);
    socket.send_to(b"reply", US[0]).unwrap();
    until(|| queue.recv_chain(&mut chain).unwrap().then_some(()));
    assert_eq!(chain.segments()[0].timestamp().unwrap().clock(), enara::Clock::Software);
}

pub fn what_stands_in_the_way_is_named() {
    let _veth = Veth::new("");
    ip("link add asleep type veth\ntuntap add tunnel mode tun\nlink add bridge0 up type bridge");
    let _first = Port::open("xdp:peer", Config::new()).unwrap();
    for (device, config, kind, remedy) in [
        ("xdp:absent", Config::new(), ErrorKind::NotFound, "`ip link` lists"),
        ("xdp:a-name-longer-than-any", Config::new(), ErrorKind::NotFound, "`ip link` lists"),
        ("xdp:asleep", Config::new(), ErrorKind::InvalidInput, "ip link set asleep up"),
        ("xdp:tunnel", Config::new(), ErrorKind::Unsupported, "Ethernet"),
        ("xdp:ours", Config::new().mtu(9001), ErrorKind::InvalidInput, "ours mtu 9001"),
        ("xdp:ours", Config::new().queues(2), ErrorKind::InvalidInput, "from 1 to 1"),
        ("xdp:ours", Config::new().queues(0), ErrorKind::InvalidInput, "from 1 to 1"),
        ("xdp:ours", Config::new().rx_ring(1000), ErrorKind::InvalidInput, "power of two"),
        ("xdp:ours", Config::new().fragment_bypass(true), ErrorKind::InvalidInput, "frag_bypass=1"),
        ("xdp:ours", Config::new().tx_timestamps(true), ErrorKind::Unsupported, "no Tx timestamps"),
        ("xdp:peer", Config::new(), ErrorKind::InUse, "stop the program"),
        ("xdp:ours,zero-copy=on", Config::new(), ErrorKind::Unsupported, "leave out zero-copy"),
        ("xdp:bridge0,mode=native", Config::new(), ErrorKind::Unsupported, "mode=generic"),
    ] {
        let error = Port::open(device, config).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(remedy), "{device}: {error:?}");
    }
    let mode = |device| Port::open(device, Config::new()).unwrap().info().xdp.unwrap().mode;
    let modes = ["xdp:bridge0", "xdp:ours", "xdp:ours,udp=7,tcp=7", "xdp:ours,udp=7"].map(mode);
    assert_eq!(modes, [XdpMode::Generic, XdpMode::Native, XdpMode::Native, XdpMode::Generic]);
}

pub fn the_default_route_and_ssh_are_not_taken_unless_forced() {
    let _veth = Veth::new("");
    let refusal = |device| {
        let error = Port::open(device, Config::new()).err()?;
        assert_eq!(error.kind(), ErrorKind::InUse, "{error}");
        Some(error.to_string())
    };
    ip("route add default via 192.0.2.1");
    assert!(refusal("xdp:peer").unwrap().contains("the preferred default route"));
    assert_eq!(
        ["xdp:ours", "xdp:peer,udp=9000", "xdp:peer,force"].map(refusal),
        [None, None, None]
    );
    drop(Port::open("xdp:peer", Config::new().force(true)).unwrap());

    let _server = TcpListener::bind("192.0.2.2:22").unwrap();
    assert_eq!(refusal("xdp:peer,tcp=22"), None);
    let _client = TcpStream::connect("192.0.2.2:22").unwrap();
    assert!(refusal("xdp:peer,tcp=1-1023").unwrap().contains("an SSH connection"));
    assert_eq!(refusal("xdp:peer,tcp=23,udp=22"), None);
}
