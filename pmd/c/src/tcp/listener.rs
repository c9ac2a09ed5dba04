//! Accepting connections.

use std::ffi::c_int;
use std::io::{self, ErrorKind};

use enara::tcp::Listener;

use super::stack::enara_tcp;
use super::stream::enara_stream;
use crate::boundary::{Handle, Out, required, status, timeout};

struct enara_listener(Listener);

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_listen(
    tcp: Option<&enara_tcp>,
    port: u16,
    backlog: u32,
    listener: Out<Handle<enara_listener>>,
) -> c_int {
    status(|| {
        Handle::open(listener, "listener", || {
            Ok(enara_listener(required(tcp, "tcp")?.0.listen(port, backlog as usize)?))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_listener_accept(
    listener: Option<&mut enara_listener>,
    timeout_ns: u64,
    stream: Out<Handle<enara_stream>>,
) -> c_int {
    status(|| {
        Handle::open(stream, "stream", || {
            let accepted = required(listener, "listener")?.0.accept(timeout(timeout_ns))?;
            Ok(enara_stream(accepted.ok_or(io::Error::from(ErrorKind::WouldBlock))?))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_listener_close(listener: Handle<enara_listener>) -> c_int {
    status(|| listener.close().map(drop))
}
