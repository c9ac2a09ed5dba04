//! Our TCP, in virtual time.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};

use enara_net::Mac;
use enara_net::tcp::{
    Buffer, Failure, Flags, FourTuple, IcmpError, Link, Micros, Segment, Settings, StreamId, Tcp,
};

use crate::packet::{Ends, LOCAL_MAC, Packet, REMOTE_MAC};
use crate::script::{Action, Call, Outcome, Script, Variable};
use crate::target::Target;

struct Wire {
    now: Micros,
    frames: VecDeque<(Micros, Vec<u8>)>,
}

impl Link for Wire {
    fn frame(&mut self, len: usize) -> Option<&mut [u8]> {
        self.frames.push_back((self.now, vec![0; len]));
        self.frames.back_mut().map(|it| &mut it.1[..])
    }

    fn next_hop(&mut self, _: IpAddr) -> Option<Mac> {
        Some(REMOTE_MAC)
    }
}

pub struct Ours {
    tcp: Tcp,
    wire: Wire,
    /// Each with what has been taken from it and not yet read.
    streams: HashMap<i64, (StreamId, Buffer)>,
    listener: Option<i64>,
    wants_cookies: bool,
}

impl Ours {
    pub fn new(script: &Script, ipv6: bool, mtu: u16) -> Self {
        let sets = |name, value| script.sysctls.iter().any(|it| it.0 == name && it.1 == value);
        // Scripts expect a window to leave at once, as it does with no pacing qdisc.
        let (ecn, pacing) = (sets("tcp_ecn", "1"), false);
        let mut settings = Settings { mtu, ecn, pacing, keep_alive: None, ..Settings::default() };
        // What is a socket's option on Linux is the whole stack's here.
        for event in &script.events {
            match event.action {
                Action::Call(_, Call::ReceiveBuffer(size), _) => settings.window = size as u32,
                Action::Call(_, Call::UserTimeout(ms), _) => {
                    settings.timeout = 1000 * u64::from(ms)
                }
                _ => {}
            }
        }
        let ip = Ends { ipv6, local_port: 0, remote_port: 0 }.local_ip();
        Self {
            tcp: Tcp::new(LOCAL_MAC, vec![ip], settings, [1, 2]),
            wire: Wire { now: 1_000_000, frames: VecDeque::new() },
            streams: HashMap::new(),
            listener: None,
            wants_cookies: sets("tcp_syncookies", "2"),
        }
    }

    /// Cookies cannot be forced, so other ports begin handshakes until one gets a cookie.
    fn flood(&mut self, ends: &Ends) {
        let flags = Flags::SYN;
        let syn = Packet { flags, seq: 0, len: 0, ack: 0, window: None, ecn: None, options: None };
        let gets_cookie = |remote_port| {
            self.input(&Ends { remote_port, ..*ends }.inbound(&syn));
            self.tcp.counters().stack().syn_cookies_sent > 0
        };
        assert!((1..2000).any(gets_cookie));
    }

    /// `None` means that it would block.
    fn try_call(
        &mut self,
        fd: i64,
        call: Call,
        new: i64,
        ends: &Ends,
    ) -> Option<Result<i64, Failure>> {
        let now = self.wire.now;
        match (call, self.streams.get_mut(&fd)) {
            (Call::Listen(backlog), _) => {
                assert!(self.tcp.listen(ends.local_port, backlog as usize));
                self.listener = Some(fd);
                if self.wants_cookies {
                    self.flood(ends);
                }
            }
            (Call::Accept, _) => {
                self.streams.insert(new, (self.tcp.accept(ends.local_port)?, Buffer::default()));
                return Some(Ok(new));
            }
            (Call::Connect, None) => {
                let local = SocketAddr::new(ends.local_ip(), ends.local_port);
                let remote = SocketAddr::new(ends.remote_ip(), ends.remote_port);
                let id = self.tcp.connect(FourTuple::new(local, remote), now).unwrap();
                self.streams.insert(fd, (id, Buffer::default()));
                return None;
            }
            (Call::Connect, Some((id, _))) => return Some(self.tcp.connected(*id)?.map(|()| 0)),
            (Call::Write(len), Some((id, _))) => {
                let written = self.tcp.write(*id, &vec![0; len], now, &mut self.wire)?;
                return Some(written.map(|len| len as i64));
            }
            (Call::Read(len), Some((id, _))) => {
                return Some(self.tcp.read(*id, &mut vec![0; len])?.map(|len| len as i64));
            }
            (Call::Unread, Some((id, taken))) => {
                self.tcp.take(*id, taken);
                return Some(Ok(taken.as_slice().len() as i64));
            }
            (Call::Shutdown, Some((id, _))) => {
                return Some(self.tcp.shut_down(*id, now).map(|()| 0));
            }
            (Call::Close, Some((id, taken))) => {
                self.tcp.release(*id, !taken.as_slice().is_empty(), now);
                self.streams.remove(&fd);
            }
            (Call::Close, None) if self.listener == Some(fd) => {
                self.tcp.unlisten(ends.local_port, now);
            }
            (
                Call::Socket | Call::SendBuffer(_) | Call::ReceiveBuffer(_) | Call::UserTimeout(_),
                _,
            ) => {}
            (_, None) => panic!("{call:?} on {fd}, which is not connected"),
        }
        Some(Ok(0))
    }

    fn transmit(&mut self) {
        self.tcp.transmit(self.wire.now, &mut self.wire);
    }
}

impl Target for Ours {
    /// packetdrill's default.
    const TOLERANCE: Micros = 4000;
    const IS_LINUX: bool = false;

    fn now(&self) -> Micros {
        self.wire.now
    }

    fn output(&mut self, until: Micros) -> Option<(Micros, Vec<u8>)> {
        while self.wire.frames.is_empty() && self.wire.now < until {
            self.wire.now = self.tcp.deadline().clamp(self.wire.now + 1, until);
            self.tcp.on_timers(self.wire.now);
            self.transmit();
        }
        self.wire.frames.pop_front()
    }

    fn input(&mut self, frame: &[u8]) {
        match Segment::parse(frame) {
            Some(segment) => self.tcp.receive(&segment, self.wire.now, &mut self.wire),
            None => self.tcp.receive_error(&IcmpError::parse(frame).unwrap(), self.wire.now),
        }
        self.transmit();
    }

    fn call(&mut self, fd: i64, call: Call, new: i64, ends: &Ends) -> Outcome {
        let outcome = self.try_call(fd, call, new, ends);
        self.transmit();
        let errno = if let Call::Connect = call { "EINPROGRESS" } else { "EAGAIN" };
        outcome.ok_or(errno)?.map_err(|failure| format!("{failure:?}"))
    }

    fn variable(&self, fd: i64, variable: Variable) -> u64 {
        let stats = self.tcp.stats(self.streams[&fd].0);
        match variable {
            Variable::Cwnd => stats.cwnd_bytes / stats.mss,
            Variable::Mss => stats.mss,
            Variable::BytesReceived => stats.bytes_received,
        }
    }
}
