//! Opening, polling and sleeping on a stack.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;

use enara::Queue;
use enara::tcp::{Ready, Stack};

use super::config::{self, enara_tcp_config};
use crate::boundary::{Handle, Out, Text, nanos, required, status, timeout};
use crate::counters::find;
use crate::host::enara_host;
use crate::port::enara_port;
use crate::udp::enara_datagram;

const ENARA_READY_STREAM: u32 = 1;
const ENARA_READY_LISTENER: u32 = 2;

pub(super) struct enara_tcp(pub Stack);

#[repr(C)]
struct enara_ready {
    kind: u32,
    id: u32,
}

type enara_datagram_handler = Option<unsafe extern "C" fn(*const enara_datagram, *mut c_void)>;

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_tcp_open(
    port: Handle<enara_port>,
    queue: u32,
    host: Handle<enara_host>,
    config: *const enara_tcp_config,
    size: usize,
    tcp: Out<Handle<enara_tcp>>,
) -> c_int {
    status(|| {
        Handle::open(tcp, "tcp", || {
            // SAFETY: the contract.
            let config = unsafe { config::read(config, size) }?;
            let (port, host) = (port.get()?.0, host.get()?.0);
            Ok(enara_tcp(Stack::with_config(port.take_queue(queue as usize)?, host, config)))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_close(tcp: Handle<enara_tcp>) -> c_int {
    status(|| tcp.close().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_poll(tcp: Option<&enara_tcp>) -> c_int {
    status(|| Ok(required(tcp, "tcp")?.0.poll()?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_next_ready(
    tcp: Option<&enara_tcp>,
    timeout_ns: u64,
    ready: Out<enara_ready>,
) -> c_int {
    status(|| {
        let (tcp, ready) = (required(tcp, "tcp")?, required(ready, "ready")?);
        loop {
            let (kind, id) = match tcp.0.next_ready(timeout(timeout_ns))? {
                Some(Ready::Stream(id)) => (ENARA_READY_STREAM, id.index() as u32),
                Some(Ready::Listener(port)) => (ENARA_READY_LISTENER, port.into()),
                Some(_) => continue, // News that C has no name for.
                None => return Ok(false),
            };
            ready.write(enara_ready { kind, id });
            return Ok(true);
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_arm(tcp: Option<&enara_tcp>, timeout_ns: Out<u64>) -> c_int {
    status(|| {
        let (tcp, timeout_ns) = (required(tcp, "tcp")?, required(timeout_ns, "timeout_ns")?);
        timeout_ns.write(tcp.0.poll_delay().map_or(u64::MAX, nanos));
        Ok(tcp.0.with_queue(Queue::arm)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_fd(tcp: Option<&enara_tcp>) -> c_int {
    status(|| Ok(required(tcp, "tcp")?.0.with_queue(|queue| queue.as_raw_fd()) as usize))
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_linger(tcp: Option<&enara_tcp>, timeout_ns: u64) -> c_int {
    status(|| Ok(required(tcp, "tcp")?.0.linger(timeout(timeout_ns))?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_tcp_datagrams(
    tcp: Option<&enara_tcp>,
    handler: enara_datagram_handler,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let (tcp, handler, mut count) = (required(tcp, "tcp")?, required(handler, "handler")?, 0);
        tcp.0.datagrams(|datagram| {
            // SAFETY: by the contract the handler has this type, returns, and leaves `tcp` open.
            unsafe { handler(&datagram.into(), context) };
            count += 1usize;
        });
        Ok(count)
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_tcp_counter(tcp: Option<&enara_tcp>, name: Text, value: Out<u64>) -> c_int {
    status(|| {
        let stack = &required(tcp, "tcp")?.0;
        let all = stack.stats().iter().chain([("missed_datagrams", stack.missed_datagrams())]);
        find(all, &name, value, "monitoring.md")
    })
}
