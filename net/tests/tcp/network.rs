//! Two stacks, and a path between them that can be made to misbehave.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use enara_net::Mac;
use enara_net::tcp::{
    Failure, FourTuple, IcmpError, Link, Micros, NEVER, Segment, Settings, StreamId, StreamStats,
    Tcp,
};
use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, Icmpv6Type, PacketBuilder};
use fastrand::Rng;

pub const MS: Micros = 1000;
pub const SECOND: Micros = 1000 * MS;
pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
pub const PORT: u16 = 7;
pub const MACS: [Mac; 2] = [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]];

pub const WINDOW_SCALE: u8 = 3;
pub const SACK_PERMITTED: u8 = 4;
pub const TIMESTAMPS: u8 = 8;

/// What the path does in each direction.
#[derive(Clone, Debug, Default)]
pub struct Path {
    pub delay: Micros,
    /// Up to this much more for some frames, which reorders them.
    pub jitter: Micros,
    pub loss: f64,
    pub duplication: f64,
    /// Longer packets are dropped, with an ICMP error if `reports_mtu`.
    pub mtu: Option<usize>,
    pub reports_mtu: bool,
    /// Bytes a microsecond, and the longest wait in the queue. Beyond half of it, ECN marks.
    pub bottleneck: Option<(u64, Micros)>,
    /// Options that are removed from SYNs.
    pub stripped: Vec<u8>,
}

/// A link with room for a limited number of frames in each step.
#[derive(Default)]
pub struct Frames {
    pub written: Vec<Vec<u8>>,
    pub room: Option<usize>,
    pub next_hop: Option<Mac>,
}

impl Link for Frames {
    fn frame(&mut self, len: usize) -> Option<&mut [u8]> {
        if self.room == Some(self.written.len()) {
            return None;
        }
        self.written.push(vec![0xee; len]);
        self.written.last_mut().map(AsMut::as_mut)
    }

    fn next_hop(&mut self, _: IpAddr) -> Option<Mac> {
        self.next_hop
    }
}

pub struct Network {
    pub now: Micros,
    pub path: Path,
    pub stacks: [Tcp; 2],
    pub links: [Frames; 2],
    /// How many of each end's next frames to drop.
    pub drop_next: [usize; 2],
    /// When each end sent each of its frames, and the frame.
    pub log: Vec<(Micros, usize, Vec<u8>)>,
    pub keeps_log: bool,
    pub dropped_by_queue: usize,
    pub rng: Rng,
    ipv6: bool,
    settings: Settings,
    in_transit: BTreeMap<(Micros, u64), (usize, Vec<u8>)>,
    busy_until: [Micros; 2],
    serial: u64,
}

pub fn settings() -> Settings {
    Settings { mtu: 1500, ..Settings::default() }
}

pub fn pattern(offset: usize) -> u8 {
    ((offset as u32).wrapping_mul(2_654_435_761) >> 24) as u8
}

impl Network {
    pub fn new(path: Path) -> Self {
        Self::with(path, settings(), false, 1)
    }

    pub fn quick() -> Self {
        Self::new(Path { delay: 50, ..Path::default() })
    }

    pub fn with(path: Path, settings: Settings, ipv6: bool, seed: u64) -> Self {
        let mut network = Self {
            now: SECOND,
            path,
            stacks: [CLIENT, SERVER].map(|end| stack(end, ipv6, &settings, seed)),
            links: [SERVER, CLIENT]
                .map(|peer| Frames { next_hop: Some(MACS[peer]), ..Frames::default() }),
            drop_next: [0; 2],
            log: Vec::new(),
            keeps_log: false,
            dropped_by_queue: 0,
            rng: Rng::with_seed(seed),
            ipv6,
            settings,
            in_transit: BTreeMap::new(),
            busy_until: [0; 2],
            serial: 0,
        };
        assert!(network.stacks[SERVER].listen(PORT, 16));
        network
    }

    /// Replaces a stack, as if its machine had crashed.
    pub fn restart(&mut self, end: usize) {
        self.stacks[end] = stack(end, self.ipv6, &self.settings, self.rng.u64(..));
    }

    pub fn dial(&mut self, port: u16) -> StreamId {
        let ends = [(CLIENT, port), (SERVER, PORT)]
            .map(|(end, port)| SocketAddr::new(ip(end, self.ipv6), port));
        self.stacks[CLIENT].connect(FourTuple::new(ends[0], ends[1]), self.now).unwrap()
    }

    pub fn connect(&mut self, port: u16) -> [StreamId; 2] {
        let client = self.dial(port);
        [client, self.until(|network| network.stacks[SERVER].accept(PORT))]
    }

    pub fn write(
        &mut self,
        end: usize,
        id: StreamId,
        bytes: &[u8],
    ) -> Option<Result<usize, Failure>> {
        self.stacks[end].write(id, bytes, self.now, &mut self.links[end])
    }

    /// Waits for data, the end of the stream or a failure.
    pub fn read(&mut self, end: usize, id: StreamId) -> Result<Vec<u8>, Failure> {
        let mut bytes = vec![0; 1 << 16];
        let len = self.until(|network| network.stacks[end].read(id, &mut bytes))?;
        Ok(bytes[..len].to_vec())
    }

    /// Sends `len` bytes from the client, checks them at the server, and returns the time taken.
    pub fn transfer(&mut self, [client, server]: [StreamId; 2], len: usize) -> Micros {
        let (start, data) = (self.now, Vec::from_iter((0..len).map(pattern)));
        let (mut sent, mut received, mut bytes) = (0, 0, vec![0; 1 << 20]);
        self.until(|network| {
            sent += network.write(CLIENT, client, &data[sent..]).map_or(0, Result::unwrap);
            while let Some(read) = network.stacks[SERVER].read(server, &mut bytes) {
                let read = &bytes[..read.unwrap()];
                assert!(!read.is_empty() && data[received..].starts_with(read));
                received += read.len();
            }
            (received == len).then_some(())
        });
        self.now - start
    }

    /// A request of 200 bytes and its reply. Returns the time taken.
    pub fn exchange(&mut self, [client, server]: [StreamId; 2]) -> Micros {
        let start = self.now;
        assert_eq!(self.write(CLIENT, client, &[1; 200]), Some(Ok(200)));
        assert_eq!(self.read(SERVER, server), Ok(vec![1; 200]));
        assert_eq!(self.write(SERVER, server, &[2; 200]), Some(Ok(200)));
        assert_eq!(self.read(CLIENT, client), Ok(vec![2; 200]));
        self.now - start
    }

    pub fn stats(&self, end: usize, id: StreamId) -> StreamStats {
        self.stacks[end].stats(id)
    }

    pub fn until<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = self.now + 1000 * SECOND;
        loop {
            if let Some(outcome) = attempt(self) {
                return outcome;
            }
            assert!(self.now < deadline, "it never happened");
            self.step(deadline);
        }
    }

    pub fn run_for(&mut self, time: Micros) {
        let end = self.now + time;
        while self.now < end {
            self.step(end);
        }
    }

    /// Sends what is waiting, moves to the next event or to `limit`, and handles it.
    pub fn step(&mut self, limit: Micros) {
        self.flush();
        let arrival = self.in_transit.first_key_value().map_or(NEVER, |(key, _)| key.0);
        let retry = if self.stacks.iter().any(Tcp::has_output) { self.now + 100 } else { NEVER };
        let timer = self.stacks.iter().map(Tcp::deadline).min().unwrap();
        self.now = arrival.min(retry).min(timer).min(limit).max(self.now + 1);
        while let Some(entry) = self.in_transit.first_entry().filter(|it| it.key().0 <= self.now) {
            let (to, frame) = entry.remove();
            self.inject(to, &frame);
        }
        for (stack, link) in self.stacks.iter_mut().zip(&mut self.links) {
            stack.on_timers(self.now);
            stack.transmit(self.now, link);
        }
    }

    pub fn inject(&mut self, to: usize, frame: &[u8]) {
        match Segment::parse(frame) {
            Some(segment) => self.stacks[to].receive(&segment, self.now, &mut self.links[to]),
            None => self.stacks[to].receive_error(&IcmpError::parse(frame).unwrap(), self.now),
        }
    }

    pub fn flush(&mut self) {
        for from in [CLIENT, SERVER] {
            self.stacks[from].transmit(self.now, &mut self.links[from]);
            for frame in std::mem::take(&mut self.links[from].written) {
                self.carry(from, frame);
            }
        }
    }

    fn carry(&mut self, from: usize, mut frame: Vec<u8>) {
        assert_eq!(frame[..12], [MACS[1 - from], MACS[from]].concat());
        assert!(frame.len() <= 14 + usize::from(self.settings.mtu));
        if self.keeps_log {
            self.log.push((self.now, from, frame.clone()));
        }
        let mut at = self.now + self.path.delay;
        if self.drop_next[from] > 0 {
            self.drop_next[from] -= 1;
            return;
        }
        if let Some(mtu) = self.path.mtu.filter(|mtu| frame.len() > 14 + mtu) {
            if self.path.reports_mtu {
                self.deliver(at, from, self.too_big(from, &frame, mtu));
            }
            return;
        }
        if let Some((rate, longest)) = self.path.bottleneck {
            let wait = self.busy_until[from].saturating_sub(self.now);
            if wait > longest {
                self.dropped_by_queue += 1;
                return;
            }
            let shift = if self.ipv6 { 4 } else { 0 };
            if wait > longest / 2 && frame[15] >> shift & 3 != 0 {
                frame[15] |= 3 << shift;
            }
            self.busy_until[from] = self.now + wait + (frame.len() as u64).div_ceil(rate);
            at = self.busy_until[from] + self.path.delay;
        }
        self.strip(&mut frame);
        for _ in 0..1 + usize::from(self.rng.f64() < self.path.duplication) {
            let jitter = if self.rng.u8(..8) == 0 { self.rng.u64(..=self.path.jitter) } else { 0 };
            if self.rng.f64() >= self.path.loss {
                self.deliver(at + jitter, 1 - from, frame.clone());
            }
        }
    }

    fn deliver(&mut self, at: Micros, to: usize, frame: Vec<u8>) {
        self.serial += 1;
        self.in_transit.insert((at, self.serial), (to, frame));
    }

    fn strip(&self, frame: &mut [u8]) {
        let header = &mut frame[if self.ipv6 { 54 } else { 34 }..];
        let (is_syn, mut at) = (header[13] & 2 != 0, 20);
        while is_syn && at < header.len() {
            let len = if header[at] == 1 { 1 } else { header[at + 1].into() };
            if self.path.stripped.contains(&header[at]) {
                header[at..at + len].fill(1);
            }
            at += len;
        }
    }

    pub fn too_big(&self, to: usize, frame: &[u8], mtu: usize) -> Vec<u8> {
        let (ethernet, mut error) = (PacketBuilder::ethernet2(MACS[1 - to], MACS[to]), Vec::new());
        match ip(to, self.ipv6) {
            IpAddr::V4(ip) => {
                let kind = DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: mtu as u16 };
                let builder = ethernet.ipv4([192, 0, 2, 99], ip.octets(), 64);
                builder
                    .icmpv4(Icmpv4Type::DestinationUnreachable(kind))
                    .write(&mut error, &frame[14..42])
            }
            IpAddr::V6(ip) => {
                let builder = ethernet.ipv6([0x20; 16], ip.octets(), 64);
                builder
                    .icmpv6(Icmpv6Type::PacketTooBig { mtu: mtu as u32 })
                    .write(&mut error, &frame[14..74])
            }
        }
        .unwrap();
        error
    }
}

fn ip(end: usize, ipv6: bool) -> IpAddr {
    let text = if ipv6 { format!("2001:db8::{}", end + 1) } else { format!("192.0.2.{}", end + 1) };
    text.parse().unwrap()
}

fn stack(end: usize, ipv6: bool, settings: &Settings, seed: u64) -> Tcp {
    Tcp::new(MACS[end], vec![ip(end, ipv6)], settings.clone(), [seed, end as u64])
}
