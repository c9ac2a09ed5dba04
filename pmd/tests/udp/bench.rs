//! A host on a model in virtual time, and frames for it that etherparse builds.

use std::net::IpAddr;
use std::time::Duration;

use enara::model::Model;
use enara::net::{Datagram, Host, Mac};
use enara::reactor::{Reactor, Registration, Selector};
use enara::tcp::{self, Stack};
use enara::{Batch, Config, Port, Queue, checksum};
use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};

pub const OWN_MAC: Mac = [2, 0, 0, 0, 0, 1];
pub const PEER_MAC: Mac = [2, 0, 0, 0, 0, 2];
pub const PORT: u16 = 9000;
/// The peer's address and ours.
pub const PAIRS: [[&str; 2]; 2] = [["192.0.2.2", "192.0.2.1"], ["2001:db8::2", "2001:db8::1"]];

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Host,
    Stack,
    SharedStack,
    Registration,
}

pub const WAYS: [Way; 4] = [Way::Host, Way::Stack, Way::SharedStack, Way::Registration];

#[expect(clippy::large_enum_variant, reason = "a test has one")]
pub enum Reader {
    Host(Queue),
    Stack(Stack),
    Registration(Registration),
}

pub struct Bench {
    pub model: Model,
    pub port: Port,
    pub host: Host,
    pub reader: Reader,
    batch: Batch,
}

impl Bench {
    pub fn new(way: Way) -> Self {
        let model = Model::builder().keep_sent().virtual_time().build().unwrap();
        let port = Port::open_model(&model, Config::new()).unwrap();
        let addresses = ["192.0.2.1/24", "2001:db8::1/64"].map(|it| it.parse().unwrap());
        let (host, queue) = (Host::new(&port, addresses, []).unwrap(), port.take_queue(0).unwrap());
        let reader = match way {
            Way::Host => Reader::Host(queue),
            Way::Stack => Reader::Stack(Stack::new(queue, host.clone())),
            Way::SharedStack => {
                let reactor = Reactor::new(queue, host.clone());
                Reader::Stack(Stack::on_reactor(reactor.clone(), tcp::Config::new()).unwrap())
            }
            Way::Registration => {
                let reactor = Reactor::new(queue, host.clone());
                Reader::Registration(reactor.clone().register(&[Selector::UdpPort(PORT)]).unwrap())
            }
        };
        Self { model, port, host, reader, batch: Batch::new() }
    }

    pub fn with_host<R>(&mut self, work: impl FnOnce(&Host, &mut Queue) -> R) -> R {
        match &mut self.reader {
            Reader::Host(queue) => work(&self.host, queue),
            Reader::Stack(stack) => stack.with_queue(|queue| work(&self.host, queue)),
            Reader::Registration(registration) => registration.with_host(work),
        }
    }

    pub fn join(&mut self, group: &str) {
        self.with_host(|host, queue| host.join(queue, ip(group))).unwrap();
    }

    pub fn leave(&mut self, group: &str) {
        self.with_host(|host, queue| host.leave(queue, ip(group))).unwrap();
    }

    pub fn poll(&mut self, deliver: impl FnMut(Datagram<'_>)) {
        match &mut self.reader {
            Reader::Host(queue) => _ = self.host.recv(queue, &mut self.batch, deliver).unwrap(),
            Reader::Stack(stack) => {
                stack.poll().unwrap();
                stack.datagrams(deliver);
            }
            Reader::Registration(it) => _ = it.recv_datagrams(&mut self.batch, deliver).unwrap(),
        }
    }

    /// The destination and payload of each datagram that `frames` make.
    pub fn receive(&mut self, frames: &[Vec<u8>]) -> Vec<(IpAddr, Vec<u8>)> {
        let mut found = Vec::new();
        for burst in frames.chunks(20) {
            burst.iter().for_each(|frame| self.model.deliver(frame));
            self.model.advance(Duration::from_micros(100));
            self.poll(|it| found.push((it.destination().ip(), it.payload().to_vec())));
        }
        found
    }

    /// Polls for `seconds`, and returns all that has been sent.
    pub fn run_for(&mut self, seconds: u32) -> Vec<Vec<u8>> {
        for _ in 0..seconds * 10 {
            self.model.advance(Duration::from_millis(100));
            self.poll(|datagram| panic!("{datagram:?} came late"));
        }
        self.model.take_sent()
    }

    /// The host's loss counters that are not zero.
    pub fn losses(&self) -> Vec<(&'static str, u64)> {
        let is_hosts =
            |name: &str| ["rx_udp", "rx_frag", "rx_back"].iter().any(|it| name.starts_with(it));
        self.port
            .stats()
            .total
            .iter()
            .filter(|&(name, count)| is_hosts(name) && count > 0)
            .collect()
    }
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn octets(text: &str) -> Vec<u8> {
    match ip(text) {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

pub fn headers(macs: [Mac; 2], ips: [&str; 2], hops: u8) -> PacketBuilderStep<IpHeaders> {
    let link = PacketBuilder::ethernet2(macs[0], macs[1]);
    match ips.map(ip) {
        [IpAddr::V4(from), IpAddr::V4(to)] => link.ipv4(from.octets(), to.octets(), hops),
        [IpAddr::V6(from), IpAddr::V6(to)] => link.ipv6(from.octets(), to.octets(), hops),
        _ => panic!("{ips:?}"),
    }
}

pub fn udp(ips: [&str; 2], port: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    headers([PEER_MAC, OWN_MAC], ips, 64).udp(5, port).write(&mut frame, payload).unwrap();
    frame
}

/// The fragment of `whole` that has `len` bytes from `offset`, or as many as there are.
pub fn fragment(whole: &[u8], id: u16, offset: usize, len: usize) -> Vec<u8> {
    let is_ipv4 = whole[12] == 8;
    let (headers, udp) = whole.split_at(if is_ipv4 { 34 } else { 54 });
    let data = &udp[offset..udp.len().min(offset + len)];
    let (more, mut frame) = (u16::from(offset + len < udp.len()), headers.to_vec());
    if is_ipv4 {
        let words = [20 + data.len() as u16, id, more << 13 | (offset / 8) as u16];
        frame[16..22].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
    } else {
        frame[18..20].copy_from_slice(&(8 + data.len() as u16).to_be_bytes());
        frame[20] = 44;
        frame.extend([17 << 8, offset as u16 | more, 0, id].map(u16::to_be_bytes).as_flattened());
    }
    frame.extend(data);
    checksum::fill(&mut frame);
    frame
}

pub fn fragments(whole: &[u8], id: u16, len: usize) -> Vec<Vec<u8>> {
    let total = whole.len() - if whole[12] == 8 { 34 } else { 54 };
    (0..total).step_by(len).map(|offset| fragment(whole, id, offset, len)).collect()
}

pub fn data(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
