//! iWARP: its state machines against Linux's captures and against noise, and the `tcp` back end on
//! loopback. What every back end must do is in the conformance suite.

mod captures;
mod ends;
mod fuzz;
mod machine;
mod protocol;
mod sockets;
mod strangers;

fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
