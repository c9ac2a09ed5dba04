//! Seeded runs: programs that act only on news, over a path that misbehaves and then heals.

use enara_net::tcp::{Buffer, Micros, NEVER, Ready, Settings, State, StreamId};
use fastrand::Rng;

use crate::network::*;
use crate::seeds::{for_each_seed, scaled};

/// One end of a connection. It sends `len` bytes and shuts down, and expects as many.
struct Program {
    end: usize,
    id: StreamId,
    len: usize,
    sent: usize,
    received: usize,
    has_ended: bool,
    is_done: bool,
    /// It pauses now and then, and otherwise waits for news.
    wake_at: Micros,
}

impl Program {
    fn new(end: usize, id: StreamId, len: usize) -> Self {
        Self {
            end,
            id,
            len,
            sent: 0,
            received: 0,
            has_ended: false,
            is_done: false,
            wake_at: NEVER,
        }
    }

    fn run(&mut self, network: &mut Network) {
        self.wake_at = NEVER;
        if network.rng.u8(..32) == 0 {
            self.wake_at = network.now + size(&mut network.rng, 19) as u64;
            return;
        }
        while self.sent < self.len {
            let end = self.len.min(self.sent + size(&mut network.rng, 15));
            let bytes = Vec::from_iter((self.sent..end).map(pattern));
            let Some(written) = network.write(self.end, self.id, &bytes) else { break };
            self.sent += written.unwrap();
            if self.sent == self.len {
                network.stacks[self.end].shut_down(self.id, network.now).unwrap();
            }
        }
        while let Some(bytes) = self.read(network).filter(|_| !self.has_ended) {
            assert!(
                bytes.iter().copied().eq((self.received..self.received + bytes.len()).map(pattern))
            );
            self.received += bytes.len();
            self.has_ended = bytes.is_empty();
        }
        if self.has_ended && self.sent == self.len {
            assert_eq!(self.received, self.len);
            network.stacks[self.end].release(self.id, false, network.now);
            self.is_done = true;
        }
    }

    fn read(&self, network: &mut Network) -> Option<Vec<u8>> {
        let stack = &mut network.stacks[self.end];
        if network.rng.bool() {
            let mut buffer = Buffer::default();
            stack.take(self.id, &mut buffer)?.unwrap();
            return Some(buffer.as_slice().to_vec());
        }
        let mut bytes = vec![0; size(&mut network.rng, 14)];
        let len = stack.read(self.id, &mut bytes)?.unwrap();
        Some(bytes[..len].to_vec())
    }
}

/// From 1 to 2 to the power of `bits`, with small sizes as likely as large ones.
fn size(rng: &mut Rng, bits: u32) -> usize {
    let most = 1 << rng.u32(..=bits);
    rng.usize(1..=most)
}

fn network(rng: &mut Rng, seed: u64) -> Network {
    let ipv6 = rng.bool();
    let path = Path {
        delay: size(rng, 15) as u64,
        jitter: size(rng, 14) as u64 - 1,
        loss: *rng.choice(&[0.0, 0.01, 0.1, 0.3]).unwrap(),
        duplication: *rng.choice(&[0.0, 0.0, 0.05]).unwrap(),
        mtu: rng.bool().then(|| rng.usize(if ipv6 { 1280 } else { 300 }..1500)),
        reports_mtu: rng.bool(),
        bottleneck: rng.bool().then(|| (size(rng, 10) as u64, 100 + size(rng, 14) as u64)),
        stripped: [WINDOW_SCALE, SACK_PERMITTED, TIMESTAMPS]
            .into_iter()
            .filter(|_| rng.u8(..4) == 0)
            .collect(),
    };
    let settings = Settings {
        mtu: *rng.choice(&[1500, 9001]).unwrap(),
        window: 4095 + size(rng, 20) as u32,
        min_rto: *rng.choice(&[MS, 200 * MS]).unwrap(),
        ecn: rng.bool(),
        ..settings()
    };
    let mut network = Network::with(path, settings, ipv6, seed);
    network.links.iter_mut().for_each(|link| link.room = rng.bool().then(|| size(rng, 6)));
    network
}

#[test]
fn every_byte_arrives_once_the_path_has_healed() {
    for_each_seed(scaled(150, 20_000), |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut network = network(&mut rng, seed);
        let (count, len) = (rng.u16(1..4), size(&mut rng, 19));
        let mut programs: Vec<_> =
            (1..=count).map(|port| Program::new(CLIENT, network.dial(port), len)).collect();
        let healed_at = network.now + size(&mut rng, 22) as u64;
        // Each byte could take the slowest link's time, or a round trip for each smallest window.
        let deadline = healed_at + 60 * SECOND + len as u64 * (10 + network.path.delay / 100);
        while programs.len() < 2 * usize::from(count) || programs.iter().any(|it| !it.is_done) {
            assert!(network.now < deadline, "no progress on {:?}", network.path);
            if network.now >= healed_at {
                network.path.loss = 0.0;
            }
            let first_wake = programs.iter().map(|it| it.wake_at).min().unwrap();
            network.step(first_wake.min(deadline));
            for end in [CLIENT, SERVER] {
                while let Some(ready) = network.stacks[end].next_ready() {
                    while let Some(id) = matches!(ready, Ready::Listener(_))
                        .then(|| network.stacks[end].accept(PORT))
                        .flatten()
                    {
                        programs.push(Program::new(end, id, len));
                    }
                    let has_news =
                        |it: &&mut Program| it.end == end && ready == Ready::Stream(it.id);
                    for program in programs
                        .iter_mut()
                        .filter(has_news)
                        .filter(|it| !it.is_done && it.wake_at == NEVER)
                    {
                        program.wake_at = network.now;
                    }
                }
            }
            for program in &mut programs {
                if program.wake_at <= network.now {
                    program.run(&mut network);
                }
            }
        }
        network.path.loss = 0.0;
        network.run_for(200 * SECOND);
        for stack in &mut network.stacks {
            let left: Vec<State> = stack.counters().connections().map(|it| it.state).collect();
            assert_eq!((left, stack.is_settled(), stack.deadline()), (vec![], true, NEVER));
            assert_eq!(stack.take_unreported_loss(), 0);
        }
    });
}
