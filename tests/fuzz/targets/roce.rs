//! Two RoCE endpoints, with the input as the network: it loses, reorders, repeats and rewrites their
//! frames, and gives what it rewrote a good ICRC. That reaches the CM and both transports.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use enara_fuzz::Input;
use enara_rdma::{
    Completion, Config, Domain, Endpoint, Event, Operation, Qp, QpOptions, Region, Request,
    RequestId, Rights, Service,
};
use enara_rdma_proto::wire::{
    DatagramParser, HeaderTemplate, Invalid, dest_qp, parse_captured, parse_frame, peek,
};

use crate::link::{self, CLIENT, Link, SERVER};
use crate::pattern;

/// Every buffer has this capacity, so that an endpoint needs one slab.
const SIZE: usize = 2048;
const MAX_STEPS: usize = 100;

struct End {
    endpoint: Endpoint,
    connection: Option<Qp>,
    datagrams: Qp,
    writable: Region,
    /// The peer may only read the first, and nothing of the second.
    guarded: [Region; 2],
    /// Requests and receives that have not completed.
    open: HashMap<RequestId, Qp>,
    /// The number in the last send that each connection received.
    last_received: HashMap<Qp, u8>,
    in_flight: VecDeque<Vec<u8>>,
    history: Vec<Vec<u8>>,
}

struct Net<'a> {
    link: &'a Link,
    ends: [End; 2],
    server: SocketAddr,
    options: QpOptions,
    reliable: bool,
    rejects: bool,
    /// Until a frame is rewritten, all data that arrives must be right.
    forged: bool,
    sends: u8,
}

pub fn run(mut input: Input<'_>) {
    link::with(|link| {
        let [ipv6, client_extended, server_extended, unreliable, short_timeout, connected] =
            input.flags();
        let mut options = QpOptions::new().send_depth(16).receive_depth(16);
        if unreliable {
            options = options.service(Service::Unreliable);
        }
        if short_timeout {
            options = options.rnr_retries(1).window(2).peer_timeout(Duration::from_millis(200));
        }
        let mut net = Net {
            link,
            ends: [(CLIENT, client_extended), (SERVER, server_extended)]
                .map(|(end, extended)| End::new(link, end, ipv6, extended)),
            server: link::address(SERVER, ipv6),
            options,
            reliable: !unreliable,
            rejects: false,
            forged: false,
            sends: 0,
        };
        net.ends[SERVER].endpoint.listen(net.server).unwrap();
        net.connect();
        net.exchange(if connected { 6 } else { 0 });
        for _ in 0..MAX_STEPS {
            let Some(step) = input.step() else { break };
            net.step(usize::from(step & 1), step >> 1, &mut input);
            net.poll();
        }
        net.finish();
    });
}

impl End {
    fn new(link: &Link, end: usize, ipv6: bool, extended: bool) -> Self {
        let mut endpoint =
            link.endpoint(end, ipv6, Config::new().path_mtu(256).extension(extended));
        let mut region = |domain, rights| {
            let buffer = endpoint.alloc_from(&pattern(SIZE, 0)).unwrap();
            endpoint.register(domain, buffer, rights).unwrap()
        };
        let readable = region(Domain::default(), Rights::READ);
        let writable = region(Domain::default(), Rights::all());
        let foreign = region(Domain::unique(), Rights::all());
        Self {
            datagrams: endpoint.create_qp(&QpOptions::new().service(Service::Datagram)).unwrap(),
            endpoint,
            connection: None,
            writable,
            guarded: [readable, foreign],
            open: HashMap::new(),
            last_received: HashMap::new(),
            in_flight: VecDeque::new(),
            history: Vec::new(),
        }
    }

    fn check_data(&mut self, done: Completion, reliable: bool) {
        let (qp, operation, len) = (done.qp().unwrap(), done.operation(), done.byte_len());
        let Some(buffer) = done.into_buffer() else { return };
        match operation {
            Operation::Read => assert!(buffer[..len] == pattern(len, 0), "a read is wrong"),
            Operation::Receive if len > 0 => {
                assert!(buffer[..len] == numbered(buffer[0], len), "a message is wrong");
                if reliable && qp != self.datagrams {
                    let last = self.last_received.insert(qp, buffer[0]);
                    assert!(last < Some(buffer[0]), "a message came twice or out of order");
                }
            }
            _ => {}
        }
    }
}

impl Net<'_> {
    fn step(&mut self, at: usize, step: u8, input: &mut Input<'_>) {
        let end = &mut self.ends[at];
        let frame = match step % 16 {
            0..3 => return self.post(at, input),
            3 => return self.post_receive(at, input),
            4 => return self.exchange(input.u8() % 8),
            5 => return self.link.advance(Duration::from_micros(1 << (input.u8() % 25))),
            6 => return drop(end.in_flight.pop_front()),
            7 => end.in_flight.pop_front(),
            8 => end.in_flight.pop_back(),
            9 => end.history.iter().nth_back(input.u8().into()).cloned(),
            10..13 => end.in_flight.pop_front().map(|frame| self.forge(frame, input)),
            13 | 14 => {
                let old = end.history.iter().nth_back(input.u8().into()).cloned();
                old.map(|frame| self.forge(frame, input))
            }
            _ => {
                match input.u8() % 4 {
                    0 => end.connection.take().into_iter().for_each(|qp| end.endpoint.close(qp)),
                    1 => self.rejects = !self.rejects,
                    2 => self.connect(),
                    _ => end.in_flight.iter_mut().for_each(|frame| mark_congested(frame)),
                }
                None
            }
        };
        if let Some(frame) = frame {
            self.link.models[1 - at].deliver(&frame);
        }
    }

    fn connect(&mut self) {
        let client = &mut self.ends[CLIENT];
        client.connection = client.endpoint.connect(self.server, &self.options, b"hello").ok();
    }

    fn post(&mut self, at: usize, input: &mut Input<'_>) {
        let (kind, len) = (input.u8() % 8, input.pick(&[8, 0, 1, 255, 256, 257, 700, 1100, SIZE]));
        let peer = &mut self.ends[1 - at];
        let [readable, writable] = [peer.guarded[0].remote(), peer.writable.remote()];
        let destination = peer.endpoint.qp_address(peer.datagrams).unwrap();
        let end = &mut self.ends[at];
        let mut buffer = end.endpoint.alloc_empty(SIZE).unwrap();
        self.sends += 1;
        buffer.extend_from_slice(&numbered(self.sends, len)).unwrap();
        let mut request = match kind {
            0 => Request::send(buffer),
            1 => Request::write(buffer, writable),
            2 => Request::read(buffer, readable),
            3 => Request::fetch_add(writable, 1),
            4 => Request::compare_swap(writable, 0, 1),
            5 => Request::write(buffer, writable).immediate(7),
            6 => Request::send(buffer).invalidate(writable),
            _ => Request::send(buffer).to(destination),
        };
        if self.sends.is_multiple_of(5) {
            request = request.fenced();
        }
        if let Some(qp) = if kind == 7 { Some(end.datagrams) } else { end.connection }
            && let Ok(id) = end.endpoint.post(qp, request)
        {
            end.open.insert(id, qp);
        }
    }

    fn post_receive(&mut self, at: usize, input: &mut Input<'_>) {
        let ([datagram, short], end) = (input.flags(), &mut self.ends[at]);
        let mut buffer = end.endpoint.alloc_empty(SIZE).unwrap();
        buffer.resize(if short { 300 } else { SIZE }).unwrap();
        if let Some(qp) = if datagram { Some(end.datagrams) } else { end.connection }
            && let Ok(id) = end.endpoint.post_receive(qp, buffer)
        {
            end.open.insert(id, qp);
        }
    }

    fn forge(&mut self, mut frame: Vec<u8>, input: &mut Input<'_>) -> Vec<u8> {
        self.forged = true;
        match peek(&frame).filter(|_| input.u8() < 240) {
            Some((route, ..)) => {
                let template = HeaderTemplate::new(&route);
                let mut packet = frame[template.size()..frame.len() - 4].to_vec();
                input.mutate(&mut packet);
                frame = [&frame[..template.size()], &packet, &[0; 4]].concat();
                let len = frame.len();
                template.write_outer(&mut frame, len).unwrap();
                let icrc = icrc(&frame[..len - 4], route.to.is_ipv6());
                frame[len - 4..].copy_from_slice(&icrc.to_le_bytes());
                assert_ne!(parse_frame(&mut frame.clone()).err(), Some(Invalid::BadIcrc));
            }
            None => input.mutate(&mut frame),
        }
        check_parsers_agree(&frame);
        frame
    }

    /// Delivers everything in order, `rounds` times.
    fn exchange(&mut self, rounds: u8) {
        for _ in 0..rounds {
            for from in [CLIENT, SERVER] {
                self.poll();
                for frame in self.ends[from].in_flight.drain(..) {
                    self.link.models[1 - from].deliver(&frame);
                }
            }
            self.link.advance(Duration::from_micros(20));
        }
    }

    fn poll(&mut self) {
        for (end, model) in self.ends.iter_mut().zip(&self.link.models) {
            while let Some(event) = end.endpoint.poll().unwrap() {
                match event {
                    Event::Incoming(incoming) if self.rejects => {
                        end.endpoint.reject(incoming, b"no").unwrap();
                    }
                    Event::Incoming(incoming) => {
                        let accepted = end.endpoint.accept(incoming, &self.options, b"yes").ok();
                        end.connection = accepted.or(end.connection);
                    }
                    Event::Completed(done) => {
                        assert!(end.open.remove(&done.id()).is_some(), "{done:?} came twice");
                        if done.outcome().is_ok() && !self.forged {
                            end.check_data(done, self.reliable);
                        }
                    }
                    Event::Closed { qp, .. } => {
                        assert!(!end.open.values().any(|&open| open == qp), "closed too early");
                    }
                    _ => {}
                }
            }
            for frame in model.take_sent() {
                if dest_qp(&frame).is_some() {
                    parse_frame(&mut frame.clone()).expect("what we send is well formed");
                    end.history.push(frame.clone());
                }
                end.in_flight.push_back(frame);
            }
        }
    }

    fn finish(mut self) {
        self.exchange(2);
        for end in &mut self.ends {
            end.open.values().for_each(|&qp| end.endpoint.close(qp));
        }
        self.poll();
        self.exchange(2);
        for end in &self.ends {
            assert!(end.open.is_empty(), "{:?} never completed", end.open);
            for region in &end.guarded {
                let mut bytes = [0; SIZE];
                region.read_at(0, &mut bytes).unwrap();
                assert!(bytes[..] == pattern(SIZE, 0), "a peer wrote without the right");
            }
        }
    }
}

/// A message whose first byte decides all the others.
fn numbered(number: u8, len: usize) -> Vec<u8> {
    [number].into_iter().chain(pattern(len, number.into())).take(len).collect()
}

/// Sets ECN's "congestion experienced", which the ICRC does not cover.
fn mark_congested(frame: &mut [u8]) {
    if let Some((route, ..)) = peek(frame) {
        frame[15] |= if route.to.is_ipv6() { 0x30 } else { 3 };
    }
}

/// The CRC of eight bytes of ones and the IP packet, with ones in the fields that routers change.
fn icrc(frame: &[u8], ipv6: bool) -> u32 {
    let mut packet = frame[14..].to_vec();
    let variant: &[usize] =
        if ipv6 { &[1, 2, 3, 7, 46, 47, 52] } else { &[1, 8, 10, 11, 26, 27, 32] };
    for &at in variant {
        if let Some(byte) = packet.get_mut(at) {
            *byte = 0xff;
        }
    }
    if ipv6 {
        packet[0] |= 0x0f;
    }
    crc32fast::hash(&[&[0xff; 8], &packet[..]].concat())
}

/// A frame that opens reads the same by every way in, and again once it has been rebuilt.
fn check_parsers_agree(frame: &[u8]) {
    let captured = parse_captured(&mut frame.to_vec()).is_ok_and(|(_, icrc_ok)| icrc_ok);
    let mut copy = frame.to_vec();
    let Ok(opened) = parse_frame(&mut copy) else { return };
    assert!(captured);
    assert_eq!(peek(frame), Some((opened.route, opened.header, opened.payload)));
    assert_eq!(dest_qp(frame), Some(opened.header.qp));

    let (template, len) = (HeaderTemplate::new(&opened.route), opened.payload.len());
    let headers = vec![0; template.size() + opened.header.size()];
    let mut rebuilt =
        [&headers, opened.payload, &vec![0; HeaderTemplate::trailer_size(len)]].concat();
    template.emit(&opened.header, len, &mut rebuilt, &[]).unwrap();
    assert_eq!(peek(&rebuilt), peek(frame));

    let mut parser = DatagramParser::default();
    parser.set_route(opened.route);
    let _ = parser.parse(&mut frame[template.size()..].to_vec(), false);
    let on_socket = parser.parse(&mut rebuilt[template.size()..], false).unwrap();
    assert_eq!((on_socket.header, on_socket.payload), (opened.header, opened.payload));
}
