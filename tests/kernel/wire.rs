//! Our TCP and the kernel's, with a wire between them that can misbehave. One thread moves it all.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use enara::tcp::{Config, Stack};
use enara::{Port, checksum};
use enara_net::tcp::{Flags, Segment};
use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, Icmpv6Type, PacketBuilder};
use fastrand::Rng;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::rig::{TIMEOUT, address_peer, host, ip};

/// Indexes of the two ends.
pub const US: usize = 0;
pub const LINUX: usize = 1;
const ETHERNET: usize = 14;

/// What happens to segments, in both directions. The first four are probabilities.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f64,
    pub reordering: f64,
    pub duplication: f64,
    /// Of those that are ECN-capable.
    pub marking: f64,
    /// Longer packets are dropped, with an ICMP error if `reports_mtu`.
    pub mtu: Option<usize>,
    pub reports_mtu: bool,
}

/// What one end's segments were, and what became of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub lost: usize,
    pub reordered: usize,
    pub duplicated: usize,
    pub too_big: usize,
    pub syns: usize,
    /// With ECE and with CWR, apart from SYNs.
    pub echoes: usize,
    pub reductions: usize,
}

pub struct Wire {
    pub stack: Stack,
    pub faults: Faults,
    pub tallies: [Tally; 2],
    taps: [File; 2],
    /// Each end's delayed frames, with how many more may overtake each.
    held: [Vec<(u8, Vec<u8>)>; 2],
    rng: Rng,
}

impl Wire {
    pub fn new(config: Config) -> Self {
        let taps = ["ours", "peer"].map(|name| enara_hal::tap::open(name).unwrap());
        ip("link set ours address 02:00:00:00:00:01 addrgenmode none\nlink set ours up");
        address_peer("peer");
        let port = Port::open("xdp:ours,mode=generic", enara::Config::new()).unwrap();
        Self {
            stack: Stack::with_config(port.take_queue(0).unwrap(), host(&port), config),
            faults: Faults::default(),
            tallies: Default::default(),
            taps,
            held: Default::default(),
            rng: Rng::with_seed(1),
        }
    }

    /// Polls our stack and carries what both ends have sent. Returns whether anything moved.
    pub fn turn(&mut self) -> bool {
        let (mut has_moved, mut frame) = (self.stack.poll().unwrap() > 0, [0; 2048]);
        for from in [US, LINUX] {
            while let Ok(len) = self.taps[from].read(&mut frame) {
                self.carry(from, &mut frame[..len]);
                has_moved = true;
            }
        }
        [US, LINUX].into_iter().fold(has_moved, |any, from| self.release(from) || any)
    }

    #[track_caller]
    pub fn until<T>(&mut self, mut attempt: impl FnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            if let Some(outcome) = attempt() {
                return outcome;
            }
            assert!(Instant::now() < deadline, "it never happened: {:?}", self.tallies);
            if !self.turn() {
                std::thread::sleep(Duration::from_micros(500));
            }
        }
    }

    /// Runs until nothing is on its way, and no acknowledgement of ours is being delayed.
    pub fn settle(&mut self) {
        loop {
            while self.turn() {}
            match self.stack.poll_delay() {
                Some(delay) if delay <= Duration::from_millis(1) => std::thread::sleep(delay),
                _ => return,
            }
        }
    }

    pub fn deliver(&mut self, to: usize, frame: &[u8]) {
        self.taps[to].write_all(frame).unwrap();
    }

    fn carry(&mut self, from: usize, frame: &mut [u8]) {
        let Some(segment) = Segment::parse(frame) else { return self.deliver(1 - from, frame) };
        let (flags, faults, tally) = (segment.flags, self.faults, &mut self.tallies[from]);
        let has = |flag| usize::from(flags & (flag | Flags::SYN) == flag);
        tally.syns += has(Flags::SYN);
        tally.echoes += has(Flags::ECE);
        tally.reductions += has(Flags::CWR);
        if let Some(mtu) = faults.mtu.filter(|mtu| frame.len() > ETHERNET + mtu) {
            tally.too_big += 1;
            if faults.reports_mtu {
                self.deliver(from, &too_big(&segment, frame, mtu));
            }
            return;
        }
        let ecn = if segment.tuple.local().is_ipv4() { 0x03 } else { 0x30 };
        if frame[ETHERNET + 1] & ecn != 0 && self.rng.f64() < faults.marking {
            frame[ETHERNET + 1] |= ecn;
            checksum::fill(frame);
        }
        if self.rng.f64() < faults.duplication {
            tally.duplicated += 1;
            self.held[from].push((self.rng.u8(..8), frame.to_vec()));
        }
        if self.rng.f64() < faults.loss {
            tally.lost += 1;
        } else if self.rng.f64() < faults.reordering {
            tally.reordered += 1;
            self.held[from].push((self.rng.u8(..8), frame.to_vec()));
        } else {
            self.deliver(1 - from, frame);
            self.release(from);
        }
    }

    /// Ages an end's delayed frames, and returns whether it had any.
    fn release(&mut self, from: usize) -> bool {
        let had_any = !self.held[from].is_empty();
        for (left, frame) in std::mem::take(&mut self.held[from]) {
            match left.checked_sub(1) {
                Some(left) => self.held[from].push((left, frame)),
                None => self.deliver(1 - from, &frame),
            }
        }
        had_any
    }
}

/// The error that a router at the segment's destination would send.
fn too_big(segment: &Segment<'_>, frame: &[u8], mtu: usize) -> Vec<u8> {
    let mac = |at: usize| *frame[at..].first_chunk().unwrap();
    let (ethernet, mut error) = (PacketBuilder::ethernet2(mac(0), mac(6)), Vec::new());
    let quoted = &frame[ETHERNET..][..128];
    match (segment.tuple.local().ip(), segment.tuple.remote().ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let kind = DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: mtu as u16 };
            let ip = ethernet.ipv4(from.octets(), to.octets(), 64);
            ip.icmpv4(Icmpv4Type::DestinationUnreachable(kind)).write(&mut error, quoted)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let ip = ethernet.ipv6(from.octets(), to.octets(), 64);
            ip.icmpv6(Icmpv6Type::PacketTooBig { mtu: mtu as u32 }).write(&mut error, quoted)
        }
        _ => unreachable!("a segment's addresses are of one family"),
    }
    .unwrap();
    error
}

/// An end's address.
pub fn at(end: usize, ipv6: bool, port: u16) -> SocketAddr {
    let ip = if ipv6 { format!("2001:db8::{}", end + 1) } else { format!("192.0.2.{}", end + 1) };
    SocketAddr::new(ip.parse().unwrap(), port)
}

/// Sets one of the namespace's own settings under `net.ipv4`, which hold for IPv6 too.
pub fn sysctl(name: &str, value: u32) {
    fs::write(format!("/proc/sys/net/ipv4/{name}"), value.to_string()).unwrap();
}

/// A socket of the kernel's that never blocks, and that does not depend on the machine's defaults.
fn linux_socket(local: SocketAddr) -> rustix::fd::OwnedFd {
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    sockopt::set_tcp_nodelay(&socket, true).unwrap();
    sockopt::set_tcp_congestion(&socket, "cubic").unwrap();
    net::bind(&socket, &local).unwrap();
    socket
}

pub fn linux_listen(local: SocketAddr) -> TcpListener {
    let socket = linux_socket(local);
    net::listen(&socket, 4).unwrap();
    socket.into()
}

pub fn linux_accept(listener: &TcpListener) -> Option<TcpStream> {
    net::accept_with(listener, SocketFlags::NONBLOCK).ok().map(TcpStream::from)
}

/// Only sends the SYN.
pub fn linux_dial(from: SocketAddr, to: SocketAddr) -> TcpStream {
    let socket = linux_socket(from);
    assert_eq!(net::connect(&socket, &to), Err(Errno::INPROGRESS));
    socket.into()
}

pub fn linux_abort(stream: TcpStream) {
    sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
}
