//! Fragments of a few datagrams, cut anywhere, in any order, and some of them rewritten.

use std::net::SocketAddr;
use std::time::Duration;

use enara::net::Host;
use enara::{Batch, Flow, checksum};
use enara_fuzz::Input;
use enara_tests::Rig;
use enara_tests::frames::{self, Shape};

const BLOCKS: usize = 16;
/// With its header, the datagram ends within its last block.
const PAYLOAD: usize = 8 * BLOCKS - 11;

pub fn run(rig: &mut Rig, host: &Host, mut input: Input<'_>) {
    let (mut batch, mut is_pristine) = (Batch::new(), true);
    // For each datagram, a bit for each block that has been sent since it was last delivered.
    let mut sent = [0u32; 4];
    for _ in 0..100 {
        let Some(step) = input.step() else { break };
        let [_, _, rewrite, pause] = Input(&[step]).flags();
        let (number, cut) = (usize::from(step % 4), usize::from(input.u8()));
        let blocks = cut % BLOCKS..(cut % BLOCKS + cut / BLOCKS + 1).min(BLOCKS);
        let payload = frames::pattern(0, PAYLOAD);
        let mut frame = fragment(number, &payload, blocks.start * 8, blocks.len() * 8);
        if rewrite {
            input.mutate(&mut frame);
            frame.truncate(1514);
        }
        checksum::fill(&mut frame);
        rig.model.deliver(&frame);
        rig.model.advance(Duration::from_millis(if pause { 1000 } else { 1 }));
        let mut delivered = Vec::new();
        host.recv(&mut rig.queues[0], &mut batch, |it| delivered.push(it.payload().to_vec()))
            .unwrap();

        let bits = (1 << blocks.end) - (1 << blocks.start);
        is_pristine &= !rewrite && !pause && sent[number] & bits == 0;
        sent[number] |= bits;
        let is_whole = sent[number] == (1 << BLOCKS) - 1;
        if is_pristine {
            assert_eq!(delivered, Vec::from_iter(is_whole.then_some(payload)));
        }
        assert!(delivered.len() <= 1, "one frame made several datagrams");
        if is_whole {
            sent[number] = 0;
        }
    }
    rig.wire();
}

/// Odd-numbered datagrams are IPv6.
fn fragment(number: usize, payload: &[u8], offset: usize, len: usize) -> Vec<u8> {
    let is_ipv6 = number % 2 == 1;
    let ends = if is_ipv6 {
        ["[2001:db8::2]:5", "[2001:db8::1]:7"]
    } else {
        ["192.0.2.2:5", "192.0.2.1:7"]
    };
    let [from, to] = ends.map(|it| it.parse::<SocketAddr>().unwrap());
    let mut whole = Shape::default().around(Flow::udp(from, to), payload);
    checksum::fill(&mut whole);
    let (headers, udp) = whole.split_at(if is_ipv6 { 54 } else { 34 });
    let data = &udp[offset..udp.len().min(offset + len)];
    let (more, id, mut frame) =
        (u16::from(offset + len < udp.len()), number as u16, headers.to_vec());
    if is_ipv6 {
        frame[18..21].copy_from_slice(&[0, 8 + data.len() as u8, 44]);
        frame.extend([17 << 8, offset as u16 | more, 0, id].map(u16::to_be_bytes).as_flattened());
    } else {
        let words = [20 + data.len() as u16, id, more << 13 | (offset / 8) as u16];
        frame[16..22].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
    }
    [&frame[..], data].concat()
}
