//! The peer of a TCP stack, its program and its clock. Sequence numbers are relative to what the
//! stack last sent, so that an input stays near the window.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::LazyLock;

use enara_fuzz::Input;
use enara_net::Mac;
use enara_net::tcp::{
    Buffer, Flags, FourTuple, IcmpError, Link, Micros, NEVER, Segment, Settings, StreamId, Tcp,
};
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilder, PacketBuilderStep, TcpHeader, TcpSlice,
};

const OWN_MAC: Mac = [2, 0, 0, 0, 0, 1];
const PEER_MAC: Mac = [2, 0, 0, 0, 0, 2];
const PORT: u16 = 7;
const PEER_PORT: u16 = 5000;
const SECOND: Micros = 1_000_000;
/// Near the wrap.
const PEER_SYN: u32 = u32::MAX - 3000;
const LENGTHS: [usize; 8] = [0, 0, 1, 100, 500, 1000, 1448, 9000];

/// Each byte follows from its place in its stream, so one that is misplaced shows.
fn pattern(offset: u32, len: usize) -> &'static [u8] {
    const PERIOD: i32 = 20_011;
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let byte = |at: i32| (at.wrapping_mul(at).wrapping_mul(0x1e37_79b1) >> 24) as u8;
        Vec::from_iter((0..PERIOD).map(byte)).repeat(2)
    });
    &BYTES[offset.cast_signed().rem_euclid(PERIOD) as usize..][..len]
}

struct Frames {
    written: Vec<Vec<u8>>,
    room: usize,
    next_hop: Option<Mac>,
}

impl Link for Frames {
    fn frame(&mut self, len: usize) -> Option<&mut [u8]> {
        (self.written.len() < self.room).then(|| self.written.push(vec![0xee; len]))?;
        self.written.last_mut().map(AsMut::as_mut)
    }

    fn next_hop(&mut self, _: IpAddr) -> Option<Mac> {
        self.next_hop
    }
}

/// What the peer knows of the connection.
#[derive(Default)]
struct View {
    /// The stack's ISS, the end of what it has sent, and its acknowledgement and TSval.
    syn: u32,
    sent: u32,
    ack: u32,
    timestamp: u32,
    /// The peer's own last acknowledgement.
    acked: u32,
}

struct Program {
    id: StreamId,
    written: u32,
    read: u32,
}

struct World {
    tcp: Tcp,
    link: Frames,
    now: Micros,
    mtu: u16,
    /// Ours and the peer's.
    ips: [IpAddr; 2],
    view: View,
    program: Option<Program>,
    /// Whether streams are still where `pattern` has them. A mutated frame or a stray SYN moves them.
    is_aligned: bool,
}

pub fn run(mut input: Input<'_>) {
    let [ipv6, ecn, pacing, keeps_alive, is_hasty, is_flooded] = input.flags();
    let settings = Settings {
        mtu: input.pick(&[1500, 9001, 1280]),
        window: input.pick(&[1 << 20, 4096, 70_000]),
        min_rto: if is_hasty { 1000 } else { 200_000 },
        keep_alive: keeps_alive.then_some(15 * SECOND),
        ecn,
        pacing,
        ..Settings::default()
    };
    let ips = [1, 2].map(|host: u8| match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).into(),
        false => IpAddr::from([192, 0, 2, host]),
    });
    let mut world = World {
        mtu: settings.mtu,
        tcp: Tcp::new(OWN_MAC, vec![ips[0]], settings, [1, 2]),
        link: Frames { written: Vec::new(), room: usize::MAX, next_hop: Some(PEER_MAC) },
        now: SECOND,
        ips,
        view: View::default(),
        program: None,
        is_aligned: true,
    };
    world.tcp.listen(PORT, 1);
    for port in (1..=128).filter(|_| is_flooded) {
        let mut syn = TcpHeader::new(port, PORT, 0, 0);
        syn.syn = true;
        world.arrive(&world.frame(syn, &[]));
    }
    world.transmit();
    while let Some(step) = input.step() {
        match step % 16 {
            0 => world.syn(&mut input),
            1..=7 => world.segment(step % 16 == 7, &mut input),
            8 => world.icmp(&mut input),
            9 | 10 => world.wait(input.pick(&[50, 1000, 5000, 250_000, 3 * SECOND, 70 * SECOND])),
            11 => {
                world.link.room = input.pick(&[usize::MAX, 0, 1, 3]);
                world.link.next_hop = input.pick(&[Some(PEER_MAC), None]);
            }
            _ => world.call(&mut input),
        }
        // Otherwise the next step is in the same burst.
        if step < 192 {
            world.transmit();
        }
    }
    world.finish();
}

impl World {
    fn headers(&self, from: usize) -> PacketBuilderStep<IpHeaders> {
        let ethernet = PacketBuilder::ethernet2(PEER_MAC, OWN_MAC);
        match (self.ips[from], self.ips[1 - from]) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => unreachable!("the ends are of one family"),
        }
    }

    /// Where a frame's TCP header starts.
    fn tcp_at(&self) -> usize {
        if self.ips[0].is_ipv4() { 34 } else { 54 }
    }

    fn frame(&self, header: TcpHeader, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        self.headers(1).tcp_header(header).write(&mut frame, payload).unwrap();
        frame
    }

    fn arrive(&mut self, frame: &[u8]) {
        if let Some(segment) = Segment::parse(frame) {
            self.tcp.receive(&segment, self.now, &mut self.link);
        } else if let Some(error) = IcmpError::parse(frame) {
            self.tcp.receive_error(&error, self.now);
        }
    }

    fn timestamps(&self, [older, echo_older]: [u32; 2]) -> Vec<u8> {
        let value = ((self.now / 1000) as u32).wrapping_sub(older);
        let echo = self.view.timestamp.wrapping_sub(echo_older);
        [[1, 1, 8, 10], value.to_be_bytes(), echo.to_be_bytes()].concat()
    }

    fn syn(&mut self, input: &mut Input<'_>) {
        let [ack, sack, timestamps, scale, ece, cwr, has_data] = input.flags();
        let mut header = TcpHeader::new(PEER_PORT, PORT, PEER_SYN, input.pick(&[65_535, 0, 1000]));
        (header.syn, header.ack, header.ece, header.cwr) = (true, ack, ece, cwr);
        header.acknowledgment_number = self.view.syn.wrapping_add(1);
        let mut options =
            [[2, 4], input.pick(&[1460u16, 0, 1, 536, 65_535]).to_be_bytes()].concat();
        options.extend(sack.then_some([1, 1, 4, 2]).into_iter().flatten());
        options.extend(scale.then(|| [1, 3, 3, input.pick(&[7, 0, 255])]).into_iter().flatten());
        options.extend(timestamps.then(|| self.timestamps([0, 0])).into_iter().flatten());
        header.set_options_raw(&options).unwrap();
        self.arrive(&self.frame(header, pattern(0, if has_data { 100 } else { 0 })));
    }

    fn segment(&mut self, is_mutated: bool, input: &mut Input<'_>) {
        let [fin, has_timestamps, has_sack, is_odd, ece, cwr, is_marked] = input.flags();
        let near = |input: &mut Input<'_>, base: u32| {
            let unit = input.pick(&[0, 0, 1, 500, 1448, 1 << 24]);
            base.wrapping_add_signed(i32::from(input.u8().cast_signed() / 8) * unit)
        };
        let (view, window) = (&self.view, input.pick(&[65_535, 65_535, 0, 1, 20, 3000]));
        let seq = near(input, view.ack);
        let base = input.pick(&[view.sent, view.acked]);
        let mut header = TcpHeader::new(PEER_PORT, PORT, seq, window);
        (header.acknowledgment_number, header.ack) = (near(input, base), true);
        (header.fin, header.ece, header.cwr) = (fin, ece, cwr);
        let mut ages = [0, 0];
        if is_odd {
            [header.rst, header.syn, header.ack] = input.flags();
            ages = ages.map(|_| input.pick(&[0, 1, 300, 1 << 31, u32::MAX]));
        }
        let mut options = if has_timestamps { self.timestamps(ages) } else { Vec::new() };
        if has_sack {
            let count = 1 + input.u8() % 3;
            options.extend([1, 1, 5, 2 + 8 * count]);
            for _ in 0..2 * count {
                let base = input.pick(&[view.sent, view.acked]);
                options.extend(near(input, base).to_be_bytes());
            }
        }
        header.set_options_raw(&options).unwrap();
        let ack = header.acknowledgment_number;
        if ack.wrapping_sub(view.acked) <= view.sent.wrapping_sub(view.acked) {
            self.view.acked = ack;
        }
        let offset = seq.wrapping_sub(PEER_SYN + 1).wrapping_add(header.syn.into());
        self.is_aligned &= !is_mutated && (!header.syn || seq == PEER_SYN);
        let mut frame = self.frame(header, pattern(offset, input.pick(&LENGTHS)));
        if is_marked {
            frame[15] |= if self.ips[0].is_ipv4() { 0x03 } else { 0x30 };
        }
        if is_mutated {
            input.mutate(&mut frame);
        }
        self.arrive(&frame);
    }

    fn icmp(&mut self, input: &mut Input<'_>) {
        let seq = input.pick(&[self.view.acked, self.view.syn, self.view.sent]);
        let (mut quoted, mut frame) = (Vec::new(), Vec::new());
        self.headers(0).tcp(PORT, PEER_PORT, seq, 0).write(&mut quoted, &[]).unwrap();
        quoted.drain(..14);
        let [is_mutated] = input.flags();
        if is_mutated {
            input.mutate(&mut quoted);
        }
        let bytes5to8 = u32::from(input.u16()).to_be_bytes();
        if self.ips[0].is_ipv4() {
            let (type_u8, code_u8) = input.pick(&[(3, 4), (3, 3), (3, 1), (11, 0)]);
            let kind = Icmpv4Type::Unknown { type_u8, code_u8, bytes5to8 };
            self.headers(1).icmpv4(kind).write(&mut frame, &quoted)
        } else {
            let (type_u8, code_u8) = input.pick(&[(2, 0), (1, 4), (1, 0), (3, 0)]);
            let kind = Icmpv6Type::Unknown { type_u8, code_u8, bytes5to8 };
            self.headers(1).icmpv6(kind).write(&mut frame, &quoted)
        }
        .unwrap();
        self.arrive(&frame);
    }

    fn call(&mut self, input: &mut Input<'_>) {
        let (call, now) = (input.u8() % 16, self.now);
        let Some(program) = &mut self.program else {
            let ends = [(0, PORT), (1, PEER_PORT)].map(|it| SocketAddr::new(self.ips[it.0], it.1));
            let id = match call {
                0..8 => self.tcp.connect(FourTuple::new(ends[0], ends[1]), now),
                8..15 => self.tcp.accept(PORT),
                _ => {
                    self.tcp.unlisten(PORT, now);
                    return assert!(self.tcp.listen(PORT, 1));
                }
            };
            self.program = id.map(|id| Program { id, written: 0, read: 0 });
            return;
        };
        let (id, mut bytes) = (program.id, Vec::new());
        match call {
            0..8 => {
                let data = pattern(program.written, input.pick(&[1, 200, 1448, 5000, 20_000, 0]));
                let written = self.tcp.write(id, data, now, &mut self.link);
                program.written += written.and_then(Result::ok).unwrap_or(0) as u32;
            }
            8..11 => {
                bytes.resize(input.pick(&LENGTHS), 0);
                let len = self.tcp.read(id, &mut bytes).and_then(Result::ok).unwrap_or(0);
                bytes.truncate(len);
            }
            11 | 12 => {
                let mut buffer = Buffer::default();
                self.tcp.take(id, &mut buffer);
                bytes = buffer.as_slice().to_vec();
                self.tcp.consume(&mut buffer, usize::MAX);
            }
            13 => _ = self.tcp.shut_down(id, now),
            _ => {
                if call == 15 {
                    self.tcp.abort(id, now);
                }
                self.tcp.release(id, false, now);
                self.program = None;
                return;
            }
        }
        assert!(!self.is_aligned || bytes == pattern(program.read, bytes.len()), "wrong data came");
        program.read += bytes.len() as u32;
    }

    fn wait(&mut self, time: Micros) {
        let end = self.now + time;
        self.transmit();
        for _ in 0..10_000 {
            if self.tcp.deadline() > end {
                self.now = end;
                return;
            }
            // A full link is tried again at once, so it would take all the turns.
            let is_blocked = self.link.room < usize::MAX && self.tcp.has_output();
            self.now = if is_blocked { end } else { self.now.max(self.tcp.deadline()) };
            self.tcp.on_timers(self.now);
            self.transmit();
        }
        panic!("the timers spin");
    }

    fn transmit(&mut self) {
        self.tcp.transmit(self.now, &mut self.link);
        while self.tcp.next_ready().is_some() {}
        for frame in std::mem::take(&mut self.link.written) {
            assert!(frame.len() <= 14 + usize::from(self.mtu));
            // A mutated frame may have had the answer go elsewhere.
            let segment = Segment::parse(&frame).expect("it sends only segments");
            let ends = (segment.tuple.local(), segment.tuple.remote().port());
            if ends != (SocketAddr::new(self.ips[1], PEER_PORT), PORT) {
                continue;
            }
            let tcp = TcpSlice::from_slice(&frame[self.tcp_at()..]).unwrap();
            assert!(tcp.options_iterator().all(|option| option.is_ok()));
            self.observe(&segment, tcp.options());
        }
    }

    fn observe(&mut self, segment: &Segment<'_>, options: &[u8]) {
        let view = &mut self.view;
        if segment.flags.contains(Flags::RST) {
            return;
        }
        if segment.flags.contains(Flags::SYN) {
            let next = segment.seq.wrapping_add(1);
            (view.syn, view.sent, view.acked) = (segment.seq, next, next);
        }
        let (len, offset) = (segment.payload.len(), segment.seq.wrapping_sub(view.syn));
        let is_right = segment.payload == pattern(offset.wrapping_sub(1), len);
        assert!(!self.is_aligned || is_right, "wrong data left");
        let fin = segment.flags.contains(Flags::FIN);
        let end = segment.seq.wrapping_add(len as u32 + u32::from(fin));
        if end.wrapping_sub(view.sent).cast_signed() > 0 {
            view.sent = end;
        }
        view.ack = if segment.flags.contains(Flags::ACK) { segment.ack } else { PEER_SYN + 1 };
        if let [1, 1, 8, 10, a, b, c, d, ..] = *options {
            view.timestamp = u32::from_be_bytes([a, b, c, d]);
        }
    }

    /// Once the program has gone and the peer is silent, nothing may be left.
    fn finish(mut self) {
        self.link.room = usize::MAX;
        if let Some(program) = self.program.take() {
            self.tcp.release(program.id, false, self.now);
        }
        self.tcp.unlisten(PORT, self.now);
        self.wait(24 * 3600 * SECOND);
        let left: Vec<_> = self.tcp.counters().connections().collect();
        assert!(left.is_empty(), "{left:?}");
        assert!(self.tcp.is_settled() && !self.tcp.has_output());
        assert_eq!((self.tcp.undelivered(), self.tcp.deadline()), (0, NEVER));
    }
}
