//! The same seeded calls on a stream of ours and on one of Linux's. Each has Linux as its peer, whose
//! calls are compared too.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use enara::tcp::{Config, Listener, Stream};
use fastrand::Rng;

use crate::rig::{data, ip};
use crate::seeds::{for_each_seed, scaled};
use crate::wire::{LINUX, US, Wire, at, linux_abort, linux_accept, linux_dial, linux_listen};

/// All the writes of a run fit in any window, whose size is each stack's own choice.
const CALLS: usize = 14;
const LONGEST: usize = 3000;

#[derive(Clone, Copy, Debug)]
enum Call {
    Write(usize),
    Read(usize),
    Shutdown,
    Drop,
    Abort,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Subject(Call),
    Peer(Call),
    /// The peer may have made calls before either of these.
    Accept,
    DropListener,
}

/// What was read, or as many zeros as were written.
type Outcome = Result<Vec<u8>, ErrorKind>;

enum Socket {
    Ours(Stream),
    Linux(TcpStream),
    /// Linux as the subject, with its errors put in our terms.
    Reference(TcpStream, Memory),
}

/// Linux reports a reset once, and calls it a broken pipe if the peer's FIN came first. We report it
/// as a reset to every later call, as RFC 9293 section 3.10.7.4 has it.
#[derive(Default)]
struct Memory {
    is_shut_down: bool,
    /// The first error that a reset caused.
    reset: Option<ErrorKind>,
}

impl Memory {
    fn translate(&mut self, stream: &TcpStream, call: Call, outcome: Outcome) -> Outcome {
        let outcome = match (call, outcome) {
            // It says only that the connection is over. The pending error says how.
            (Call::Shutdown, Err(ErrorKind::NotConnected)) => {
                stream.take_error().unwrap().map_or(Ok(vec![]), |error| Err(error.kind()))
            }
            (_, outcome) => outcome,
        };
        match outcome {
            Err(ErrorKind::BrokenPipe) if self.is_shut_down => {}
            Err(kind @ (ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)) => {
                self.reset.get_or_insert(kind);
            }
            _ => {}
        }
        self.is_shut_down |= matches!(call, Call::Shutdown);
        let has_failed = match (call, &outcome) {
            (Call::Read(_), Ok(bytes)) => {
                bytes.is_empty() && self.reset == Some(ErrorKind::ConnectionReset)
            }
            (Call::Write(_), Ok(_)) => false,
            _ => self.reset.is_some(),
        };
        if has_failed { Err(ErrorKind::ConnectionReset) } else { outcome }
    }
}

fn transfer(stream: &mut (impl Read + Write), call: Call, seed: usize) -> io::Result<Vec<u8>> {
    match call {
        Call::Write(len) => stream.write(&data(seed, len)).map(|len| vec![0; len]),
        Call::Read(len) => {
            let mut bytes = vec![0; len];
            stream.read(&mut bytes).map(|len| bytes[..len].to_vec())
        }
        _ => unreachable!("{call:?} moves no data"),
    }
}

/// `None` if there is no socket to call.
fn make(slot: &mut Option<Socket>, call: Call, seed: usize) -> Option<Outcome> {
    if let Call::Drop | Call::Abort = call {
        match (call, slot.take()?) {
            (Call::Abort, Socket::Ours(stream)) => stream.abort(),
            (Call::Abort, Socket::Linux(it) | Socket::Reference(it, _)) => linux_abort(it),
            _ => {}
        }
        return None;
    }
    let socket = slot.as_mut()?;
    let outcome = match (call, &mut *socket) {
        (Call::Shutdown, Socket::Ours(stream)) => stream.shutdown().map(|()| vec![]),
        (Call::Shutdown, Socket::Linux(stream) | Socket::Reference(stream, _)) => {
            stream.shutdown(Shutdown::Write).map(|()| vec![])
        }
        (_, Socket::Ours(stream)) => transfer(stream, call, seed),
        (_, Socket::Linux(stream) | Socket::Reference(stream, _)) => transfer(stream, call, seed),
    };
    let outcome = outcome.map_err(|error| error.kind());
    Some(match socket {
        Socket::Reference(stream, memory) => memory.translate(stream, call, outcome),
        _ => outcome,
    })
}

enum Acceptor {
    Ours(Listener),
    Linux(TcpListener),
}

fn ours(mut stream: Stream) -> Socket {
    stream.set_timeout(Duration::ZERO);
    Socket::Ours(stream)
}

/// Runs `steps` with the stack at `end` as the subject. It dials, unless a step is for its listener.
fn run(wire: &mut Wire, end: usize, ipv6: bool, port: u16, steps: &[Step]) -> Vec<Option<Outcome>> {
    let reference = |stream| Socket::Reference(stream, Memory::default());
    let (any, mut subject, mut acceptor) = (at(LINUX, ipv6, 0), None, None);
    let peer = if steps.iter().any(|step| matches!(step, Step::Accept | Step::DropListener)) {
        acceptor = Some(match end {
            US => Acceptor::Ours(wire.stack.listen(port, 4).unwrap()),
            _ => Acceptor::Linux(linux_listen(at(LINUX, ipv6, port))),
        });
        let stream = linux_dial(any, at(end, ipv6, port));
        wire.until(|| stream.peer_addr().ok());
        stream
    } else {
        let to = at(LINUX, ipv6, port);
        let listener = linux_listen(to);
        subject = Some(match end {
            US => ours(wire.stack.start_connect(to).unwrap()),
            _ => reference(linux_dial(any, to)),
        });
        wire.until(|| linux_accept(&listener))
    };
    let mut peer = Some(Socket::Linux(peer));
    let take = |(seed, step): (usize, &Step)| {
        wire.settle();
        match *step {
            Step::Subject(call) => return make(&mut subject, call, seed),
            Step::Peer(call) => return make(&mut peer, call, seed),
            Step::DropListener => acceptor = None,
            Step::Accept => {
                subject = Some(match acceptor.as_mut().unwrap() {
                    Acceptor::Ours(it) => ours(it.accept(Duration::ZERO).unwrap().unwrap()),
                    Acceptor::Linux(it) => reference(linux_accept(it).unwrap()),
                });
            }
        }
        None
    };
    steps.iter().enumerate().map(take).collect()
}

fn steps(rng: &mut Rng) -> Vec<Step> {
    let step = |_| {
        let call = match rng.u8(..24) {
            0 => Call::Abort,
            1 | 2 => Call::Drop,
            3..6 => Call::Shutdown,
            6 => Call::Write(0),
            7..14 => Call::Write(rng.usize(1..=LONGEST)),
            _ => Call::Read(rng.usize(1..=2 * LONGEST)),
        };
        if rng.bool() { Step::Subject(call) } else { Step::Peer(call) }
    };
    let mut steps: Vec<_> = (0..CALLS).map(step).collect();
    match rng.u8(..8) {
        0 => steps.insert(rng.usize(..6), Step::DropListener),
        1..5 => steps.insert(rng.usize(..6), Step::Accept),
        _ => {}
    }
    steps
}

pub fn both_stacks_give_the_same_results() {
    let mut wire = Wire::new(Config::new());
    // With no delayed acknowledgement, a quiet wire means that a call has had all its effects.
    ip("route add 192.0.2.1 dev peer quickack 1\nroute add 2001:db8::1 dev peer quickack 1");
    let mut seen = HashSet::new();
    let ran_all = for_each_seed(scaled(300, 5000), |seed| {
        let mut rng = Rng::with_seed(seed);
        let (ipv6, steps, port) = (rng.bool(), steps(&mut rng), 1024 + (seed % 20_000) as u16);
        let [ours, linux] = [US, LINUX].map(|end| run(&mut wire, end, ipv6, port, &steps));
        for (at, (ours, linux)) in ours.iter().zip(&linux).enumerate() {
            let brief = |it: &Option<Outcome>| it.clone().map(|it| it.map(|bytes| bytes.len()));
            let (got, wanted) = (brief(ours), brief(linux));
            assert!(ours == linux, "{got:?}, not {wanted:?}, after {:?}", &steps[..=at]);
            seen.extend(got.and_then(Result::err));
        }
    });
    let errors = [ErrorKind::WouldBlock, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
    assert!(!ran_all || errors.iter().all(|kind| seen.contains(kind)), "{seen:?}");
}
