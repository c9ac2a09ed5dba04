//! Long payloads, which the kernel takes from the program's memory and puts there.

#![expect(unsafe_code, reason = "registers the test's own memory")]

use std::ptr::NonNull;

use enara_rdma::{Domain, External, Request, Rights};

use crate::ends::{CLIENT, Ends, SERVER, connected};
use crate::pattern;

const LEN: usize = 3 << 20;

struct Memory(NonNull<[u8]>, External);

impl Memory {
    fn new(ends: &mut Ends, end: usize, bytes: Vec<u8>) -> Self {
        let memory = NonNull::from(bytes.leak());
        // SAFETY: it is never freed, and is borrowed only between calls on the endpoint.
        let external = unsafe {
            ends.endpoints[end].register_external(Domain::default(), memory, Rights::all())
        };
        Self(memory, external.unwrap())
    }

    fn take(&mut self) -> Vec<u8> {
        // SAFETY: as in `new`.
        unsafe { self.0.as_mut() }.iter_mut().map(std::mem::take).collect()
    }
}

#[test]
fn messages_of_any_length_land_whole_and_touch_nothing_else() {
    let ((mut ends, near, far), mut random) = (connected(), fastrand::Rng::with_seed(1));
    let text = pattern(LEN, 1);
    let source = Memory::new(&mut ends, CLIENT, text.clone());
    let exposed = Memory::new(&mut ends, SERVER, text.clone());
    let mut sinks = [CLIENT, SERVER].map(|end| Memory::new(&mut ends, end, vec![0; LEN]));
    for round in 0..60 {
        let len = random.usize(2..[100, 20_000, 70_000, 200_000, LEN / 2][round % 5]);
        let (start, cut) = (random.usize(..LEN - len), random.usize(1..len));
        let (range, remote) = (start..start + len, start as u64..(start + len) as u64);
        let halves = |memory: &Memory| {
            [start..start + cut, start + cut..range.end]
                .map(|half| memory.1.lend(half).unwrap())
                .into()
        };
        let [ours, sent, theirs]: [Vec<_>; 3] =
            [&sinks[CLIENT], &source, &sinks[SERVER]].map(halves);
        let target = match round % 3 {
            0 => {
                ends.endpoints[SERVER].post_receive(far, theirs).unwrap();
                ends.post(CLIENT, near, Request::send(sent).unsignalled());
                SERVER
            }
            1 => {
                ends.endpoints[SERVER].post_receive(far, ()).unwrap();
                let into = sinks[SERVER].1.remote().slice(remote).unwrap();
                ends.post(CLIENT, near, Request::write(sent, into).immediate(0).unsignalled());
                SERVER
            }
            _ => {
                ends.post(
                    CLIENT,
                    near,
                    Request::read(ours, exposed.1.remote().slice(remote).unwrap()),
                );
                CLIENT
            }
        };
        assert_eq!(ends.completion(target).outcome(), Ok(()));
        let mut expected = vec![0; LEN];
        expected[range.clone()].copy_from_slice(&text[range]);
        assert!(sinks[target].take() == expected, "round {round}");
    }
}
