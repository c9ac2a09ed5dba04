//! Resolving addresses and routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use enara_rdma_abi::*;
use rustix::io::Errno;

use super::id::State;
use crate::adapter::{Adapter, Ends, Handle, Resolution};
use crate::{Result, require};

/// A port's own table of neighbours starts empty, where a program may count on the kernel's.
const LEAST_TIMEOUT: Duration = Duration::from_millis(100);

/// Bounds on the wait between looks for a next hop. In between, it is a quarter of the time waited.
const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

impl Adapter {
    /// Binds if need be, picks our address, and looks for the next hop.
    pub fn resolve_address(
        &mut self,
        handle: Handle,
        from: Option<SocketAddr>,
        to: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        if self.ids.get(handle)?.state == State::Idle {
            let any = if to.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let from = from.unwrap_or(SocketAddr::new(any, 0));
            self.take_port(handle, from, from.port() != 0 || !from.ip().is_unspecified())?;
        }
        let id = self.ids.get(handle)?;
        let is_ready =
            |bound: &SocketAddr| id.state == State::Bound && bound.is_ipv4() == to.is_ipv4();
        let bound = id.ends.local.filter(is_ready).ok_or(Errno::INVAL)?;
        let is_usable =
            |ip: &IpAddr| !ip.is_unspecified() && ip.is_ipv4() == to.ip().to_canonical().is_ipv4();
        id.from = Some(bound.ip().to_canonical()).filter(is_usable);
        let ours = id.from.or_else(|| self.device.route(to)).ok_or(Errno::NETUNREACH)?;
        let is_us = to.ip().is_unspecified() || (to.ip().is_loopback() && !ours.is_loopback());
        let peer = if is_us { SocketAddr::new(ours, to.port()) } else { to };
        let (local, now) = (SocketAddr::new(ours, bound.port()), Instant::now());
        let timeout = timeout.max(LEAST_TIMEOUT);
        if self.shards.first().engine.resolve(ours, peer).map_err(|_| Errno::NETUNREACH)? {
            self.on_resolved(handle, local, peer);
        } else {
            id.state = State::Resolving;
            let due = now + FIRST_PAUSE;
            self.resolutions.push(Resolution { id: handle, local, peer, since: now, due, timeout });
            self.shards.first().progress.on_arm();
            self.flush();
        }
        Ok(())
    }

    pub fn resolve_route(&mut self, handle: Handle) -> Result<()> {
        let id = self.ids.get(handle)?;
        require(id.state == State::AddressResolved, Errno::INVAL)?;
        id.state = State::RouteResolved;
        self.notify(handle, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, Vec::new());
        Ok(())
    }

    /// Looks again for the next hops that are due.
    pub(in crate::adapter) fn poll_resolutions(&mut self) {
        let now = Instant::now();
        for resolution in self.resolutions.extract_if(.., |it| it.due <= now).collect::<Vec<_>>() {
            let Resolution { id, local, peer, since, timeout, .. } = resolution;
            let status = match self.shards.first().engine.resolve(local.ip(), peer) {
                Ok(true) => {
                    self.on_resolved(id, local, peer);
                    continue;
                }
                Ok(false) if now - since < timeout && self.ids.get(id).is_ok() => {
                    let due = now + ((now - since) / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                    self.resolutions.push(Resolution { due, ..resolution });
                    continue;
                }
                Ok(false) => libc::ETIMEDOUT,
                Err(_) => libc::ENETUNREACH,
            };
            self.shards.first().engine.stop_resolving(peer.ip());
            let _ = self.ids.get(id).map(|id| id.state = State::Bound);
            self.notify(id, RDMA_CM_EVENT_ADDR_ERROR, -status, Vec::new());
        }
    }

    fn on_resolved(&mut self, handle: Handle, local: SocketAddr, peer: SocketAddr) {
        let Ok(id) = self.ids.get(handle) else { return };
        id.ends = Ends { local: Some(local), peer: Some(peer) };
        id.state = State::AddressResolved;
        // On TCP the connection needs the port. On `udp` an address can steer only so many.
        if self.device.settings.is_iwarp || id.port.is_some_and(|(_, is_ephemeral)| is_ephemeral) {
            self.release_port(handle);
        }
        self.notify(handle, RDMA_CM_EVENT_ADDR_RESOLVED, 0, Vec::new());
    }
}
