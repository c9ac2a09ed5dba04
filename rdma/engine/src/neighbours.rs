//! Finds out whether the kernel has a link-layer address for a next hop, with no privileges.
//!
//! A datagram counts against its socket for as long as it waits for ARP or neighbour discovery. So
//! an empty one goes to the discard port, with a hop limit of 1, and the socket's queue is watched.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use enara_base::sys::set_option;
use socket2::{Domain, Socket, Type};

use crate::iwarp::unacknowledged;

const DISCARD_PORT: u16 = 9;

/// How long an answer is used, which is about as long as the kernel trusts its own.
const LIFETIME: Duration = Duration::from_secs(30);
const CAPACITY: usize = 4096;

#[derive(Default)]
pub(crate) struct Neighbours {
    /// By destination.
    probes: HashMap<IpAddr, Socket>,
    found_at: HashMap<IpAddr, Instant>,
}

impl Neighbours {
    /// Whether the next hop to `to` has answered. It fails if there is no route. A hop that cannot
    /// be probed for another reason is taken to be there.
    pub fn resolve(&mut self, from: IpAddr, to: SocketAddr) -> io::Result<bool> {
        let ip = to.ip();
        if ip.is_loopback() || self.found_at.get(&ip).is_some_and(|at| at.elapsed() < LIFETIME) {
            return Ok(true);
        }
        let is_queued = |probe: &Socket| unacknowledged(probe) > 0;
        let has_failed = |probe: &Socket| {
            let error = probe.take_error().ok().flatten();
            error.is_some_and(|error| error.kind() == io::ErrorKind::HostUnreachable)
        };
        let probe = match self.probes.remove(&ip) {
            Some(probe) if is_queued(&probe) || !has_failed(&probe) => Some(probe),
            _ => match send_probe(from, to) {
                Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => {
                    return Err(error);
                }
                sent => sent.ok(),
            },
        };
        if let Some(probe) = probe.filter(is_queued) {
            self.probes.insert(ip, probe);
            return Ok(false);
        } else if self.found_at.len() == CAPACITY {
            self.found_at.clear();
        }
        self.found_at.insert(ip, Instant::now());
        Ok(true)
    }

    pub fn stop(&mut self, to: IpAddr) {
        self.probes.remove(&to);
    }
}

fn send_probe(from: IpAddr, mut to: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM.nonblocking(), None)?;
    if to.is_ipv4() {
        socket.set_ttl_v4(1)?;
        set_option(socket.as_fd(), libc::SOL_IP, libc::IP_RECVERR, &1)?;
    } else {
        socket.set_unicast_hops_v6(1)?;
        set_option(socket.as_fd(), libc::SOL_IPV6, libc::IPV6_RECVERR, &1)?;
    }
    let mut local = to; // A link-local source needs the peer's scope.
    local.set_ip(from);
    local.set_port(0);
    to.set_port(DISCARD_PORT);
    socket.bind(&local.into())?;
    socket.connect(&to.into())?;
    socket.send(&[]).map(|_| socket)
}
