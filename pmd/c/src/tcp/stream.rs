//! One connection.

use std::ffi::{c_int, c_void};
use std::io::{BufRead, Write};

use enara::tcp::{State, Stream};

use super::stack::enara_tcp;
use crate::boundary::{
    Handle, Out, Result, Sockaddr, Text, array, enara_sockaddr, required, slots, status, timeout,
    write_sized,
};
use crate::counters::find;
use crate::packet::write_timestamp;

const ENARA_TCP_CLOSED: u32 = 0;
const ENARA_TCP_SYN_SENT: u32 = 1;
const ENARA_TCP_SYN_RECEIVED: u32 = 2;
const ENARA_TCP_ESTABLISHED: u32 = 3;
const ENARA_TCP_FIN_WAIT_1: u32 = 4;
const ENARA_TCP_FIN_WAIT_2: u32 = 5;
const ENARA_TCP_CLOSE_WAIT: u32 = 6;
const ENARA_TCP_CLOSING: u32 = 7;
const ENARA_TCP_LAST_ACK: u32 = 8;
const ENARA_TCP_TIME_WAIT: u32 = 9;

/// No call moves more bytes than its `int` can count.
const MAX_LEN: usize = c_int::MAX as usize;

pub(super) struct enara_stream(pub Stream);

#[repr(C)]
struct enara_connection {
    state: u32,
    unacknowledged: u32,
    local: enara_sockaddr,
    peer: enara_sockaddr,
}

/// The stream, whose next call waits for `timeout_ns`.
#[inline(always)]
fn waiting(stream: Option<&mut enara_stream>, timeout_ns: u64) -> Result<&mut Stream> {
    let stream = &mut required(stream, "stream")?.0;
    stream.set_timeout(timeout(timeout_ns));
    Ok(stream)
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_connect(
    tcp: Option<&enara_tcp>,
    to: Sockaddr,
    timeout_ns: u64,
    stream: Out<Handle<enara_stream>>,
) -> c_int {
    status(|| {
        Handle::open(stream, "stream", || {
            Ok(enara_stream(required(tcp, "tcp")?.0.connect(to.get("to")?, timeout(timeout_ns))?))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_start_connect(
    tcp: Option<&enara_tcp>,
    to: Sockaddr,
    stream: Out<Handle<enara_stream>>,
) -> c_int {
    status(|| {
        Handle::open(stream, "stream", || {
            Ok(enara_stream(required(tcp, "tcp")?.0.start_connect(to.get("to")?)?))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_is_connected(stream: Option<&enara_stream>) -> c_int {
    status(|| Ok(required(stream, "stream")?.0.is_connected()?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_id(stream: Option<&enara_stream>) -> c_int {
    status(|| Ok(required(stream, "stream")?.0.id().index()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_stream_read(
    stream: Option<&mut enara_stream>,
    buffer: *mut c_void,
    len: usize,
    timeout_ns: u64,
) -> c_int {
    status(|| {
        let stream = waiting(stream, timeout_ns)?;
        // SAFETY: the contract.
        let buffer = unsafe { slots(buffer.cast::<u8>(), len.min(MAX_LEN) as c_int, "buffer") }?;
        // `Read` would need the buffer to be initialised.
        let bytes = stream.fill_at_least(buffer.len().min(1))?;
        let len = bytes.len().min(buffer.len());
        buffer[..len].write_copy_of_slice(&bytes[..len]);
        stream.consume(len);
        Ok(len)
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_peek(
    stream: Option<&mut enara_stream>,
    at_least: usize,
    timeout_ns: u64,
    data: Out<*const u8>,
) -> c_int {
    status(|| {
        let (stream, data) = (waiting(stream, timeout_ns)?, required(data, "data")?);
        let bytes = stream.fill_at_least(at_least.clamp(1, MAX_LEN))?;
        data.write(bytes.as_ptr());
        Ok(bytes.len().min(MAX_LEN))
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_consume(stream: Option<&mut enara_stream>, len: usize) -> c_int {
    status(|| required(stream, "stream").map(|stream| stream.0.consume(len)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_stream_write(
    stream: Option<&mut enara_stream>,
    data: *const c_void,
    len: usize,
    timeout_ns: u64,
) -> c_int {
    status(|| {
        // SAFETY: the contract. Bytes that this stream has lent are in a buffer that a write leaves
        // alone.
        let bytes = unsafe { array(data.cast::<u8>(), len.min(MAX_LEN), "data") }?;
        Ok(waiting(stream, timeout_ns)?.write(bytes)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_shutdown(stream: Option<&mut enara_stream>) -> c_int {
    status(|| Ok(required(stream, "stream")?.0.shutdown()?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_finish(stream: Option<&mut enara_stream>, timeout_ns: u64) -> c_int {
    status(|| Ok(waiting(stream, timeout_ns)?.close()?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_close(stream: Handle<enara_stream>) -> c_int {
    status(|| stream.close().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_abort(stream: Handle<enara_stream>) -> c_int {
    status(|| stream.close().map(|stream| stream.into_iter().for_each(|it| it.0.abort())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_stream_connection(
    stream: Option<&enara_stream>,
    connection: *mut enara_connection,
    size: usize,
) -> c_int {
    status(|| {
        let stream = &required(stream, "stream")?.0;
        let described = enara_connection {
            state: number(stream.state()),
            unacknowledged: stream.unacknowledged() as u32,
            local: stream.local_addr().into(),
            peer: stream.peer_addr().into(),
        };
        // SAFETY: the contract.
        unsafe { write_sized(connection, size, "connection", || Some(described)) }.map(drop)
    })
}

fn number(state: State) -> u32 {
    match state {
        State::SynSent => ENARA_TCP_SYN_SENT,
        State::SynReceived => ENARA_TCP_SYN_RECEIVED,
        State::Established => ENARA_TCP_ESTABLISHED,
        State::FinWait1 => ENARA_TCP_FIN_WAIT_1,
        State::FinWait2 => ENARA_TCP_FIN_WAIT_2,
        State::CloseWait => ENARA_TCP_CLOSE_WAIT,
        State::Closing => ENARA_TCP_CLOSING,
        State::LastAck => ENARA_TCP_LAST_ACK,
        State::TimeWait => ENARA_TCP_TIME_WAIT,
        _ => ENARA_TCP_CLOSED,
    }
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_timestamp(stream: Option<&enara_stream>, time_ns: Out<u64>) -> c_int {
    status(|| write_timestamp(required(stream, "stream")?.0.timestamp(), time_ns))
}

#[unsafe(no_mangle)]
extern "C" fn enara_stream_counter(
    stream: Option<&enara_stream>,
    name: Text,
    value: Out<u64>,
) -> c_int {
    status(|| find(required(stream, "stream")?.0.stats().iter(), &name, value, "monitoring.md"))
}
