//! Socket options. All are integers.

use std::ffi::c_int;

use libc::*;
use rustix::io::Errno;

use crate::Result;

const SOL_RDMA: c_int = 0x10000;
const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;

/// A level and an option.
pub type Name = (c_int, c_int);

pub const SEND_BUFFER: Name = (SOL_SOCKET, SO_SNDBUF);
pub const RECEIVE_BUFFER: Name = (SOL_SOCKET, SO_RCVBUF);
pub const SEND_QUEUE: Name = (SOL_RDMA, RDMA_SQSIZE);
pub const RECEIVE_QUEUE: Name = (SOL_RDMA, RDMA_RQSIZE);
pub const REUSEADDR: Name = (SOL_SOCKET, SO_REUSEADDR);
pub const V6ONLY: Name = (IPPROTO_IPV6, IPV6_V6ONLY);
pub const TOS: Name = (IPPROTO_IP, IP_TOS);

const DEFAULTS: [(Name, c_int); 14] = [
    (SEND_BUFFER, 128 << 10),
    (RECEIVE_BUFFER, 128 << 10),
    (SEND_QUEUE, 384),
    (RECEIVE_QUEUE, 384),
    (REUSEADDR, 0),
    (V6ONLY, 0),
    (TOS, 0),
    // These are only remembered. Nothing is delayed or urgent, and the engine has keep-alives.
    ((SOL_RDMA, RDMA_INLINE), 64),
    ((SOL_SOCKET, SO_KEEPALIVE), 0),
    ((SOL_SOCKET, SO_OOBINLINE), 0),
    ((IPPROTO_TCP, TCP_NODELAY), 0),
    ((IPPROTO_TCP, TCP_KEEPIDLE), 7200),
    ((IPPROTO_TCP, TCP_KEEPINTVL), 75),
    ((IPPROTO_TCP, TCP_KEEPCNT), 9),
];

#[derive(Clone)]
pub struct Options([(Name, c_int); DEFAULTS.len()]);

impl Options {
    pub fn new() -> Self {
        Self(DEFAULTS)
    }

    pub fn get(&self, name: Name) -> Result<c_int> {
        self.0.iter().find(|it| it.0 == name).map(|it| it.1).ok_or(Errno::OPNOTSUPP)
    }

    pub fn set(&mut self, name: Name, value: c_int) -> Result<()> {
        let entry = self.0.iter_mut().find(|it| it.0 == name).ok_or(Errno::OPNOTSUPP)?;
        entry.1 = match name {
            // Linux doubles these.
            SEND_BUFFER | RECEIVE_BUFFER => 2 * value.clamp(2 << 10, 32 << 20),
            SEND_QUEUE | RECEIVE_QUEUE => value.clamp(16, 16 << 10),
            _ => value,
        };
        Ok(())
    }
}
