//! The far end of a queue pair or connection, and the search for the next hop towards it.

use std::net::IpAddr;
use std::time::Duration;

use enara_rdma_proto::wire::Marks;

use crate::wire::{Path, Wire};

/// How soon an unresolved next hop is checked again.
pub(super) const RESOLVE_RETRY: Duration = Duration::from_millis(1);

/// How long a search goes on, and how long its answer is used without another look.
pub(super) const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(super) struct Peer {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub marks: Marks,
    pub source_port: u16,
    path: Option<Path>,
    /// When the search for a first path began, or `None` if there is no search.
    searching_since: Option<Duration>,
    next_look: Duration,
}

/// Why there is no path.
pub(super) enum NoPath {
    /// Ask again then.
    Until(Duration),
    Unreachable,
}

impl Peer {
    /// `flow` picks the UDP source port, from the range that RoCE adapters use.
    pub fn new(local: IpAddr, remote: IpAddr, flow: u32, marks: Marks) -> Self {
        Self {
            local,
            remote,
            marks,
            source_port: Self::source_port(flow),
            path: None,
            searching_since: None,
            next_look: Duration::ZERO,
        }
    }

    /// The sender of a frame, reached by `path`.
    pub fn by_way_of(path: Path) -> Self {
        let Path { route, marks, .. } = path;
        Self {
            source_port: route.source_port,
            path: Some(path),
            ..Self::new(route.from, route.to, 0, marks)
        }
    }

    pub fn source_port(flow: u32) -> u16 {
        0xc000 | (flow ^ flow >> 14) as u16
    }

    /// Makes the next packet resolve the next hop again, in case it has changed.
    pub fn expire_path(&mut self) {
        self.next_look = Duration::ZERO;
    }

    #[inline]
    pub fn path(&mut self, now: Duration, wire: &mut Wire) -> Result<&mut Path, NoPath> {
        if self.path.is_none() || now >= self.next_look {
            self.search(now, wire);
        }
        self.path.as_mut().ok_or_else(|| {
            let since = *self.searching_since.get_or_insert(now);
            if now - since < RESOLVE_TIMEOUT {
                NoPath::Until(now + RESOLVE_RETRY.max((now - since) / 4))
            } else {
                self.searching_since = None;
                NoPath::Unreachable
            }
        })
    }

    #[cold]
    fn search(&mut self, now: Duration, wire: &mut Wire) {
        self.path = wire
            .resolve(self.local, self.remote, self.source_port, self.marks)
            .or(self.path.take());
        self.next_look = now + RESOLVE_TIMEOUT;
    }
}
