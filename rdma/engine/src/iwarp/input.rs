//! Reads from a stream: long payloads straight into their memory, and the rest into a buffer.

use std::io;

use enara_rdma_proto::iwarp::{Connection, Placement};

use super::socket::Stream;
use crate::Rights;
use crate::memory::Window;
use crate::objects::{Objects, RecvQueue, SendWqe};

/// A shorter payload is quicker to copy than to fetch with a system call of its own.
const IN_PLACE: usize = 8 << 10;

/// What is read with a long payload: its last bytes, the trailer, the next header, and a little more.
const LOOKAHEAD: usize = 128;

/// The result of one system call.
pub(super) struct Input {
    /// The bytes that went into their memory, and then those that went into the buffer.
    pub placed: usize,
    pub buffered: usize,
    /// Whether the read stopped short so as not to copy a payload, which may be waiting.
    pub is_cut: bool,
}

#[inline]
pub(super) fn read(
    stream: &Stream,
    protocol: &mut Connection<SendWqe>,
    rq: &mut RecvQueue,
    objects: &Objects,
    buffer: &mut [u8],
) -> io::Result<Input> {
    let places = protocol.recent_payload() >= IN_PLACE
        && !protocol.is_rnr()
        && protocol.params().is_some_and(|terms| !terms.crc);
    if !places {
        return Ok(Input { placed: 0, buffered: stream.read(buffer)?, is_cut: false });
    }
    let rest = &mut buffer[..LOOKAHEAD];
    let [placed, buffered] = match window(protocol, rq, objects) {
        Some(window) => stream.read_into(window, rest)?,
        None => [0, stream.read(rest)?],
    };
    protocol.handle_placed(placed);
    Ok(Input { placed, buffered, is_cut: buffered == LOOKAHEAD })
}

/// The memory that the next bytes belong in, if it is still registered.
fn window<'a>(
    protocol: &'a mut Connection<SendWqe>,
    rq: &'a mut RecvQueue,
    objects: &'a Objects,
) -> Option<Window<'a>> {
    match protocol.placement().filter(|&(_, len)| len > 0)? {
        (Placement::Write(remote), len) => {
            let opened = objects.keys.open(&rq.accessor(), remote, Rights::WRITE);
            let (memory, offset) = opened.filter(|_| rq.rights.contains(Rights::WRITE))?;
            memory.window(offset, len)
        }
        (Placement::Receive(offset), len) => rq.current_payload()?.window(offset, len),
        (Placement::Read(wqe, offset), len) => wqe.payload.window(offset, len),
    }
}
