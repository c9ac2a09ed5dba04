//! Binding and listening, by the rules of Linux's port spaces.
//!
//! The rules apply in full among one process's identifiers. Other processes are kept off a port by
//! the engine, which listens on it from the bind on.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::time::Instant;

use enara_rdma_engine::{Binding, ErrorKind};
use enara_rdma_proto::cm::PortSpace;
use rustix::io::Errno;

use super::id::State;
use crate::adapter::{Adapter, Ends, Handle};
use crate::device::when_free;
use crate::{Result, explain, require};

static EPHEMERAL: LazyLock<RangeInclusive<u16>> =
    LazyLock::new(|| match sysctl("ipv4/ip_local_port_range")[..] {
        [low, high] if 0 < low && low <= high => low..=high,
        _ => 32_768..=60_999,
    });

impl Adapter {
    pub fn set_reuseaddr(&mut self, id: Handle, reuseaddr: bool) -> Result<()> {
        let id = self.ids.get(id)?;
        let is_allowed = id.state == State::Idle || (reuseaddr && id.state != State::Listening);
        require(is_allowed, Errno::INVAL).map(|()| id.reuseaddr = reuseaddr)
    }

    pub fn set_afonly(&mut self, id: Handle, afonly: bool) -> Result<()> {
        let id = self.ids.get(id)?;
        require(matches!(id.state, State::Idle | State::Bound), Errno::INVAL)?;
        id.afonly = Some(afonly);
        Ok(())
    }

    pub fn bind(&mut self, id: Handle, address: SocketAddr) -> Result<Ends> {
        self.take_port(id, address, true)
    }

    pub fn listen(&mut self, handle: Handle) -> Result<Ends> {
        if self.ids.get(handle)?.state == State::Idle {
            self.bind(handle, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let id = self.ids.get(handle)?;
        let binding = id.binding().filter(|_| id.state == State::Bound).ok_or(Errno::INVAL)?;
        if id.reuseaddr {
            self.check_port(handle, binding, false)?;
        }
        self.hold_port(handle, binding, self.handover).map_err(|it| in_use(it, binding))?;
        self.ids.get(handle)?.state = State::Listening;
        self.deliver_early_requests(binding.address.port());
        Ok(self.ids.get(handle)?.ends)
    }

    /// The identifier that listens for requests to `to`.
    pub(super) fn listener(&mut self, space: PortSpace, to: SocketAddr) -> Option<Handle> {
        let owners = self.ports.get(&(space, to.port()))?;
        owners.iter().copied().find(|&id| self.ids.get(id).is_ok_and(|id| id.takes(to)))
    }

    /// Binds. Unless `is_shown`, other processes are not asked, and may have the port too.
    pub(super) fn take_port(
        &mut self,
        handle: Handle,
        address: SocketAddr,
        is_shown: bool,
    ) -> Result<Ends> {
        require(self.ids.get(handle)?.state == State::Idle, Errno::INVAL)?;
        let mut local = self.device.bindable(address).map_err(|errno| {
            if UdpSocket::bind((address.ip(), 0)).is_ok() { errno } else { Errno::ADDRNOTAVAIL }
        })?;
        let id = self.ids.get(handle)?;
        let afonly =
            id.afonly.unwrap_or_else(|| local.is_ipv4() || sysctl("ipv6/bindv6only") == [1]);
        let (reuseaddr, mut binding) =
            (id.reuseaddr, Binding { space: id.space, address: local, afonly });
        binding.address.set_ip(local.ip().to_canonical());
        if address.port() == 0 {
            local.set_port(self.take_ephemeral_port(handle, binding, is_shown)?);
        } else {
            self.check_port(handle, binding, reuseaddr)?;
            if !(reuseaddr && self.ports.contains_key(&(binding.space, address.port()))) {
                self.hold_port(handle, binding, self.handover).map_err(|it| in_use(it, binding))?;
            }
            // Others may bind it too, until one listens.
            if reuseaddr {
                self.release_port(handle);
            }
        }
        self.ports.entry((binding.space, local.port())).or_default().push(handle);
        let id = self.ids.get(handle)?;
        id.state = State::Bound;
        id.afonly = Some(afonly);
        id.port = Some((local.port(), address.port() == 0));
        id.ends.local = Some(local);
        Ok(id.ends)
    }

    /// Stops the engine's listening for an identifier.
    pub(super) fn release_port(&mut self, id: Handle) {
        if let Some(held) = self.ids.get(id).ok().and_then(|id| id.held.take()) {
            self.shards.first().engine.unbind(held);
        }
    }

    pub(super) fn unbind(&mut self, handle: Handle) {
        let Ok(id) = self.ids.get(handle) else { return };
        let Some(port) = id.port.take().map(|(port, _)| (id.space, port)) else { return };
        if let Some(held) = id.held.take_if(|_| id.state == State::Listening) {
            self.linger.keep_open(held);
        }
        self.release_port(handle);
        let owners = self.ports.entry(port).or_default();
        owners.retain(|&other| other != handle);
        if owners.is_empty() {
            self.ports.remove(&port);
        }
    }

    fn take_ephemeral_port(
        &mut self,
        id: Handle,
        mut binding: Binding,
        is_shown: bool,
    ) -> Result<u16> {
        let (ports, count) = (EPHEMERAL.clone(), EPHEMERAL.len());
        let skipped = RandomState::new().hash_one(std::process::id()) as usize % count;
        for port in ports.clone().skip(skipped).chain(ports.take(skipped)) {
            binding.address.set_port(port);
            if self.ports.contains_key(&(binding.space, port)) {
                continue;
            }
            match if is_shown { self.hold_port(id, binding, Instant::now()) } else { Ok(()) } {
                Err(Errno::ADDRINUSE) => {}
                held => return held.map(|()| port),
            }
        }
        Err(Errno::ADDRNOTAVAIL)
    }

    /// Whether an identifier can have `ours` beside the others on its port.
    fn check_port(&mut self, handle: Handle, ours: Binding, reuseaddr: bool) -> Result<()> {
        let owners = self.ports.get(&(ours.space, ours.address.port())).into_iter().flatten();
        for &other in owners.filter(|&&other| other != handle) {
            let other = self.ids.get(other)?;
            let is_shared = reuseaddr && other.reuseaddr && other.state != State::Listening;
            let Some(theirs) = other.binding().filter(|_| !is_shared) else { continue };
            let ips = [ours.address.ip(), theirs.address.ip()];
            if !(ours.afonly && theirs.afonly && ips[0].is_ipv4() != ips[1].is_ipv4()) {
                require(!ips.iter().any(|ip| ip.is_unspecified()), Errno::ADDRNOTAVAIL)?;
                require(ips[0] != ips[1], Errno::ADDRINUSE)?;
            }
        }
        Ok(())
    }

    /// Has the engine listen, once any other process has let go of the port, or fails at `deadline`.
    fn hold_port(&mut self, id: Handle, mut binding: Binding, deadline: Instant) -> Result<()> {
        // Only the IPv6 wildcard takes both families there.
        if binding.address.ip() == Ipv4Addr::UNSPECIFIED && !binding.afonly {
            binding.address.set_ip(Ipv6Addr::UNSPECIFIED.into());
        }
        if self.ids.get(id)?.held == Some(binding) {
            return Ok(());
        }
        self.release_port(id);
        if !self.reopen_port(binding) {
            when_free(deadline, || self.shards.first().engine.bind(binding)).map_err(|error| {
                match error.kind() {
                    ErrorKind::NotFound => Errno::ADDRNOTAVAIL,
                    ErrorKind::InUse if self.is_any_port_free(binding) => Errno::ADDRINUSE,
                    _ => explain(error),
                }
            })?;
        }
        self.ids.get(id).map(|id| id.held = Some(binding))
    }

    /// If not, another user has the whole address, which an errno cannot say.
    fn is_any_port_free(&mut self, mut binding: Binding) -> bool {
        binding.address.set_port(0);
        let bound = self.shards.first().engine.bind(binding);
        bound
            .map(|address| self.shards.first().engine.unbind(Binding { address, ..binding }))
            .is_ok()
    }
}

/// Linux has another errno for a wildcard whose port is taken.
fn in_use(errno: Errno, binding: Binding) -> Errno {
    let is_wildcard = binding.address.ip().is_unspecified();
    if errno == Errno::ADDRINUSE && is_wildcard { Errno::ADDRNOTAVAIL } else { errno }
}

fn sysctl(name: &str) -> Vec<u16> {
    let text = std::fs::read_to_string(format!("/proc/sys/net/{name}")).unwrap_or_default();
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}
