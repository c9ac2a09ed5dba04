//! The sockets that packets leave by. Each has its own port, and so its own path through the network.

use std::collections::hash_map::Entry;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use enara_base::sys::set_option;
use enara_rdma_proto::wire::{HeaderTemplate, Marks, Route};
use rustc_hash::FxHashMap;
use socket2::{Domain, SockFilter, Socket, Type};

use crate::poller::{Flags, Interest, Poller};

/// The poller's ids for these sockets start here.
pub(super) const FIRST_ID: u64 = 1 << 32;

/// The kernel grants what its limits allow of this.
pub(super) const SOCKET_BUFFER: usize = 8 << 20;

/// The sockets that a path can move between, when the transport asks for another port.
const SOCKETS_A_PATH: u16 = 4;

/// Beyond this many sockets, new paths share those that are open.
const MAX_SOCKETS: usize = 256;

/// The messages after one of the CM's during which its ICMP error is waited for.
const WATCHED_MESSAGES: u8 = 32;

/// The hop limit that Linux gives a packet.
pub(super) const HOP_LIMIT: u8 = 64;

pub(super) struct Source {
    pub socket: Socket,
    /// The headers of the latest destination, which the ICRC covers.
    pub route: Route,
    pub template: HeaderTemplate,
    /// The steering key of the latest packet, and how often that has changed.
    key: Option<u32>,
    changes: u8,
    /// The poller's id for it, and for how many more messages that watches it for errors.
    id: u64,
    interest: Interest,
    watched_for: u8,
}

impl Source {
    /// Counts a message. Only the CM's ICMP errors matter, and being watched makes every packet dearer.
    #[inline]
    pub fn watch(&mut self, is_management: bool, poller: &mut Poller) {
        self.watched_for =
            if is_management { WATCHED_MESSAGES } else { self.watched_for.saturating_sub(1) };
        let flags = if self.watched_for > 0 { Flags::ERR } else { Flags::empty() };
        let _ = poller.register(self.id, &self.socket, &mut self.interest, flags);
    }

    /// Prepares for packets that the peer's kernel will steer by `key`, and returns their hop limit
    /// unless that is the usual one.
    ///
    /// GRO joins the datagrams of a flow before they are steered, and would take one process's
    /// packets to another. It does not join those whose hop limits differ.
    #[inline]
    pub fn aim(&mut self, to: IpAddr, key: u32) -> Option<u8> {
        if to != self.route.to {
            self.route.to = to;
            self.template = HeaderTemplate::new(&self.route);
        }
        if self.key.replace(key).is_some_and(|last| last != key) {
            self.changes = (self.changes + 1) % HOP_LIMIT;
        }
        (self.changes > 0).then_some(HOP_LIMIT + self.changes)
    }
}

/// Sockets are opened when they are first used, and stay.
#[derive(Default)]
pub(super) struct Sources {
    pub all: Vec<Source>,
    /// By our own addresses, and by marks that a peer can choose only for a connection that we accept.
    by_path: FxHashMap<(IpAddr, Marks, u16), usize>,
}

impl Sources {
    /// The socket that stands for the source port of `route`. The high bits of that name a path of the
    /// multipath transport, and the low ones change when it replaces the port.
    #[inline]
    pub fn find(&mut self, route: &Route, marks: Marks) -> Option<usize> {
        let (path, low) = (route.source_port >> 11 & 7, route.source_port & 0x7ff);
        let key = (route.from, marks, path * SOCKETS_A_PATH + (low + (low >> 8)) % SOCKETS_A_PATH);
        self.by_path.get(&key).copied().or_else(|| self.add(key))
    }

    /// Opens a first socket on `from`, which every path can fall back on.
    pub fn prepare(&mut self, from: IpAddr) -> io::Result<()> {
        if let Entry::Vacant(entry) = self.by_path.entry((from, Marks::default(), 0)) {
            self.all.push(open(from, Marks::default(), FIRST_ID + self.all.len() as u64)?);
            entry.insert(self.all.len() - 1);
        }
        Ok(())
    }

    #[cold]
    fn add(&mut self, key: (IpAddr, Marks, u16)) -> Option<usize> {
        let (from, marks, _) = key;
        let alike = self.by_path.iter().filter(|(other, _)| other.0 == from);
        let shared = alike.max_by_key(|(other, _)| other.1 == marks).map(|(key, &at)| (key.1, at));
        let is_full = self.all.len() >= MAX_SOCKETS && shared.is_some_and(|it| it.0 == marks);
        let id = FIRST_ID + self.all.len() as u64;
        let opened = (!is_full).then(|| open(from, marks, id).ok()).flatten();
        let index = match opened {
            Some(source) => {
                self.all.push(source);
                self.all.len() - 1
            }
            None => shared?.1,
        };
        self.by_path.insert(key, index);
        Some(index)
    }
}

/// The socket stays unconnected and sets "don't fragment", so that Linux starts its IPv4 ids at 0.
fn open(from: IpAddr, marks: Marks, id: u64) -> io::Result<Source> {
    const RETURN: u16 = 6;
    let address = SocketAddr::new(from, 0);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    let (level, options) = match from {
        IpAddr::V4(_) => {
            (libc::IPPROTO_IP, [libc::IP_MTU_DISCOVER, libc::IP_RECVERR, libc::IP_TTL])
        }
        IpAddr::V6(_) => (
            libc::IPPROTO_IPV6,
            [libc::IPV6_MTU_DISCOVER, libc::IPV6_RECVERR, libc::IPV6_UNICAST_HOPS],
        ),
    };
    let values = [libc::IP_PMTUDISC_DO, 1, HOP_LIMIT.into()];
    for (option, value) in options.into_iter().zip(values) {
        set_option(socket.as_fd(), level, option, &value)?;
    }
    crate::marks::apply(&socket, from, marks)?;
    socket.set_send_buffer_size(SOCKET_BUFFER)?;
    socket.attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)])?; // Nothing reads what is sent to it.
    socket.bind(&address.into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |bound| bound.port());
    let route = Route::of_socket(from, port, from);
    Ok(Source {
        socket,
        template: HeaderTemplate::new(&route),
        route,
        key: None,
        changes: 0,
        id,
        interest: Interest::NONE,
        watched_for: 0,
    })
}
