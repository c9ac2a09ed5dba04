//! The hash and timestamp that a veth's driver gives an AF_XDP port.

use std::collections::BTreeSet;
use std::net::{TcpStream, UdpSocket};
use std::time::{Duration, SystemTime};

use enara::{Batch, Clock, Config, Packet, Port, Queue};

use crate::rig::{Veth, address, data, ip, until};

const QUEUES: usize = 4;
const US: [&str; 2] = ["192.0.2.1:7", "[2001:db8::1]:7"];

/// A port that the kernel can send to without asking for its address.
fn open(options: &str, timestamps: bool) -> (Veth, Vec<Queue>) {
    let veth = Veth::new(&format!("numrxqueues {QUEUES} numtxqueues {QUEUES} mtu 9001"));
    for us in ["192.0.2.1", "2001:db8::1"] {
        ip(&format!("neighbour add {us} lladdr 02:00:00:00:00:01 dev peer"));
    }
    let config = Config::new().queues(QUEUES).mtu(9001).rx_ring(256).timestamps(timestamps);
    let port = Port::open(&format!("xdp:ours,{options}"), config).unwrap();
    (veth, (0..QUEUES).map(|index| port.take_queue(index).unwrap()).collect())
}

/// The next frame that `is_wanted`, and its queue.
fn next(queues: &mut [Queue], is_wanted: impl Fn(&[u8]) -> bool) -> (usize, Packet) {
    let mut batch = Batch::with_capacity(1);
    until(|| {
        queues.iter_mut().find_map(|queue| {
            queue.recv(&mut batch).unwrap();
            Some((queue.index(), batch.pop().filter(|packet| is_wanted(packet))?))
        })
    })
}

fn datagram(queues: &mut [Queue], socket: &UdpSocket, to: &str, len: usize) -> (usize, Packet) {
    let payload = data(len, len);
    socket.send_to(&payload, to).unwrap();
    next(queues, |frame| frame.ends_with(&payload))
}

/// A veth's hardware timestamp is always 0, which means none.
fn assert_stamped_in_software(packet: &Packet, since: SystemTime) {
    let stamp = packet.timestamp().unwrap();
    assert!(stamp.clock() == Clock::Software && stamp.time() >= since, "{stamp:?}");
}

pub fn a_native_port_has_the_drivers_hash() {
    // The kernel picks a queue by the top bits of the same hash.
    let queue_of = |hash: u32| (hash >> 30) as usize;
    for (options, timestamps) in [("mode=native", false), ("mode=native,udp=7,tcp=7", true)] {
        let (start, (_veth, mut queues)) = (SystemTime::now(), open(options, timestamps));
        let mut hashes = BTreeSet::new();
        for flow in 0..32 {
            let socket = UdpSocket::bind(format!("[::]:{}", 4000 + flow)).unwrap();
            let [short, split] =
                [50, 8000].map(|len| datagram(&mut queues, &socket, US[flow % 2], len));
            let hash = short.1.rss_hash().unwrap();
            assert_eq!((short.0, split.1.rss_hash()), (queue_of(hash), Some(hash)));
            assert!(!short.1.checksum_verified());
            match timestamps {
                true => assert_stamped_in_software(&split.1, start),
                false => assert_eq!(split.1.timestamp(), None),
            }
            hashes.insert(hash);
        }
        assert_eq!(hashes.len(), 32);

        TcpStream::connect_timeout(&address(US[0]), Duration::from_millis(1)).unwrap_err();
        let (queue, syn) = next(&mut queues, |frame| frame[12..14] == [8, 0] && frame[23] == 6);
        assert_eq!(syn.rss_hash().map(queue_of), Some(queue));
    }
}

pub fn without_hints_a_frame_has_no_hash() {
    let socket = UdpSocket::bind("[::]:0").unwrap();
    let (start, (veth, mut queues)) = (SystemTime::now(), open("mode=generic", true));
    let (_, packet) = datagram(&mut queues, &socket, US[0], 50);
    assert_eq!(packet.rss_hash(), None);
    assert_stamped_in_software(&packet, start);
    drop((queues, veth));

    let (_veth, mut queues) = open("mode=native", false);
    socket.send_to(&[0; 12_000], US[0]).unwrap();
    for _ in 0..2 {
        let (_, fragment) = next(&mut queues, |frame| frame[12..14] == [8, 0]);
        assert_eq!(fragment.rss_hash(), None);
    }
}
