//! Listeners and connections: the connection manager's state machines, and what strangers may cost.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use enara_rdma_proto::cm::{
    self, ACCEPT_DATA, Body, Connection, Message, Notice, Offer, REJECT_DATA, Reason,
};
use enara_rdma_proto::transport::Agreement;
use enara_rdma_proto::wire::{Header, Kind, Opcode, Opened, PathMtu, Psn, Route};
use rand_chacha::rand_core::Rng;
use rustc_hash::FxHashMap;

use super::peer::{NoPath, Peer};
use crate::commons::{Agenda, Booking, Commons};
use crate::ids::serial;
use crate::wire::{Cargo, Path, Share, Wire};
use crate::{Error, ErrorKind, Event, Failure, Incoming, Service, Stats, Transport};

/// The most requests held before they are established: in all, and from one address. Clients ask
/// again, so one that is ignored is only delayed.
const BACKLOG: usize = 1024;
const BACKLOG_PER_PEER: usize = 128;

/// The most answers waiting to go to strangers that we keep nothing about.
const STATELESS_ANSWERS: usize = 64;

/// The ports that a listener or client is given when it names none.
const EPHEMERAL: std::ops::RangeInclusive<u16> = 49_152..=u16::MAX;

/// What the engine must do for a queue pair.
pub(super) enum Order {
    Notice(u32, Notice),
    /// The connection manager has finished with it.
    Release(u32),
}

struct Link {
    connection: Connection,
    serial: u64,
    peer: Peer,
    booking: Booking,
    /// The number of its queue pair, once it has one.
    pair: Option<u32>,
    /// For one that a client asked for: its request, its id there, and the route that it came by.
    incoming: Option<(cm::Request, u32, Route)>,
    /// The last message sent, and how often in a row. Each repeat tries another path.
    repeats: (&'static str, u32),
    /// Whether it counts against the backlog.
    half_open: bool,
}

pub(super) struct Manager {
    mtu: PathMtu,
    share: Share,
    listeners: HashSet<SocketAddr>,
    /// By ids that we chose at random.
    links: FxHashMap<u32, Box<Link>>,
    /// By what clients chose, so with a hash that they cannot aim at.
    by_client: HashMap<(IpAddr, u32), u32>,
    half_open: HashMap<IpAddr, usize>,
    half_open_total: usize,
    answers: VecDeque<(Route, Message)>,
    agenda: Agenda,
    pub orders: VecDeque<Order>,
    sent: u64,
}

impl Manager {
    pub fn new(mtu: PathMtu, share: Share) -> Self {
        Self {
            mtu,
            share,
            listeners: HashSet::new(),
            links: FxHashMap::default(),
            by_client: HashMap::new(),
            half_open: HashMap::new(),
            half_open_total: 0,
            answers: VecDeque::with_capacity(STATELESS_ANSWERS),
            agenda: Agenda::default(),
            orders: VecDeque::new(),
            sent: 0,
        }
    }

    pub fn half_open(&self) -> usize {
        self.half_open_total
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        let ports = if address.port() == 0 { EPHEMERAL } else { address.port()..=address.port() };
        let free = ports
            .map(|port| SocketAddr::new(address.ip(), port))
            .find(|&address| self.listeners.insert(address));
        free.ok_or_else(|| {
            Error::new(
                ErrorKind::InUse,
                format!("the endpoint already listens on {address}: choose another port"),
            )
        })
    }

    pub fn stop_listening(&mut self, address: SocketAddr) {
        self.listeners.remove(&address);
    }

    pub fn client_port(random: &mut impl Rng) -> u16 {
        random.next_u32() as u16 | EPHEMERAL.start()
    }

    /// Starts connecting the queue pair that `request` offers, and returns the link's id.
    pub fn connect(
        &mut self,
        now: Duration,
        random: &mut impl Rng,
        request: cm::Request,
        patience: Duration,
    ) -> u32 {
        let (id, pair) = (self.new_id(random), Some(request.offer.qp));
        let peer = Peer::new(request.from.ip(), request.to.ip(), id);
        self.insert(id, Connection::connect(now, id, request, patience), peer, pair, None);
        id
    }

    /// The request behind `incoming` and the route that it came by, if it is still waiting.
    pub fn pending(&self, incoming: &Incoming) -> Result<(&cm::Request, &Route), Error> {
        let (id, serial) = incoming.link;
        let link = self
            .links
            .get(&id)
            .filter(|link| link.serial == serial && link.connection.is_deciding());
        let (request, _, route) =
            link.and_then(|link| link.incoming.as_ref()).ok_or_else(|| incoming.expired())?;
        Ok((request, route))
    }

    /// Accepts a request that is [pending](Manager::pending).
    pub fn accept(
        &mut self,
        now: Duration,
        id: u32,
        offer: Offer,
        data: [u8; ACCEPT_DATA],
        patience: Duration,
    ) -> Option<Agreement> {
        self.with_link(id, |link| {
            link.pair = Some(offer.qp);
            Some(link.connection.accept(now, &link.incoming.as_ref()?.0, offer, data, patience))
        })?
    }

    /// Rejects a request that is [pending](Manager::pending).
    pub fn reject(&mut self, now: Duration, id: u32, reason: Reason, data: [u8; REJECT_DATA]) {
        self.with_link(id, |link| link.connection.reject(now, reason, data));
    }

    pub fn close(&mut self, now: Duration, id: u32) {
        self.with_link(id, |link| link.connection.close(now));
    }

    /// The link's queue pair has heard from its peer.
    pub fn handle_traffic(&mut self, id: u32) {
        self.notify(id, Connection::handle_traffic);
    }

    pub fn handle(&mut self, now: Duration, opened: &Opened<'_>, commons: &mut Commons) {
        let Opened { route, header, payload, .. } = opened;
        let is_managed =
            header.opcode.service == Service::Datagram && header.queue_key == cm::QUEUE_KEY;
        let Some(message) = Message::parse(payload).filter(|_| is_managed) else {
            commons.stats.malformed += 1;
            return;
        };
        // Until a client has had our answer, it can only name the connection by its own id.
        let id = match message.receiver_id {
            0 => self.by_client.get(&(route.from, message.sender_id)).copied(),
            id => Some(id),
        };
        match (
            id.filter(|id| self.links.get(id).is_some_and(|link| link.peer.remote == route.from)),
            &message.body,
        ) {
            (Some(id), _) => self.notify(id, |connection| connection.handle_message(&message)),
            (None, Body::Request(request)) => {
                self.handle_request(now, route, &message, request, commons)
            }
            (None, Body::BadRequest(reason)) => {
                self.answer(route, message.answer(0, Body::reject(*reason)))
            }
            (None, Body::Accept(..)) => self.answer(
                route,
                message.answer(message.receiver_id, Body::reject(Reason::UnknownConnection)),
            ),
            (None, Body::Disconnect(_)) => {
                self.answer(route, message.answer(message.receiver_id, Body::Disconnected))
            }
            (None, _) => commons.stats.unknown_destination += 1,
        }
    }

    #[inline]
    pub fn fire_timers(&mut self, now: Duration) {
        while let Some((time, id)) = self.agenda.next_due(now) {
            if self.links.get_mut(&id).is_some_and(|link| link.booking.fire(time)) {
                self.notify(id, |connection| connection.handle_timeout(now));
            }
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.agenda.ready() > 0 || !self.answers.is_empty()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.agenda.next_deadline()
    }

    pub fn transmit(&mut self, now: Duration, wire: &mut Wire, stats: &mut Stats) {
        while !self.answers.is_empty()
            && wire.reserve()
            && let Some((route, message)) = self.answers.pop_front()
        {
            let path = wire.reverse(&route, Peer::source_port(route.source_port.into()));
            stage(wire, &path, &message, &mut self.sent, stats);
        }
        while self.agenda.ready() > 0
            && wire.reserve()
            && let Some(id) = self.agenda.next_ready()
        {
            let Some(link) = self.links.get_mut(&id) else { continue };
            link.booking.serve();
            // An answer goes back by the hop that the request came by.
            let mut back = link
                .incoming
                .as_ref()
                .map(|(.., route)| wire.reverse(route, Peer::source_port(id)));
            let path = back.as_mut().map_or_else(|| link.peer.path(now, wire), Ok);
            match path {
                Ok(path) => {
                    if let Some(message) = link.connection.poll_transmit() {
                        let (name, (last, count)) = (message.body.name(), link.repeats);
                        link.repeats = (name, if name == last { count.wrapping_add(1) } else { 0 });
                        let port = Peer::source_port(id.wrapping_add(link.repeats.1));
                        stage(wire, path.by_port(port), &message, &mut self.sent, stats);
                    }
                }
                Err(NoPath::Until(time)) => self.agenda.wake(id, &mut link.booking, Some(time)),
                Err(NoPath::Unreachable) => {
                    self.orders.extend(link.pair.map(|pair| {
                        Order::Notice(pair, Notice::Ended(Failure::Unreachable, Vec::new()))
                    }));
                    self.remove(id);
                    continue;
                }
            }
            if link.connection.is_finished() {
                self.remove(id);
            }
        }
    }

    fn handle_request(
        &mut self,
        now: Duration,
        route: &Route,
        message: &Message,
        request: &cm::Request,
        commons: &mut Commons,
    ) {
        let any = |address: SocketAddr| {
            address.ip().is_unspecified() && address.port() == request.to.port()
        };
        let listening =
            self.listeners.contains(&request.to) || self.listeners.iter().copied().any(any);
        if (request.from.ip(), request.to.ip()) != (route.from, route.to) {
            commons.stats.wrong_source += 1;
        } else if !listening {
            self.answer(route, message.answer(0, Body::reject(Reason::NoListener)));
        } else if request.mtu > self.mtu {
            self.answer(route, message.answer(0, Body::reject(Reason::BadMtu(Some(self.mtu)))));
        } else if self.half_open_total >= BACKLOG
            || self.half_open.get(&route.from) >= Some(&BACKLOG_PER_PEER)
        {
            commons.stats.backlog_overflows += 1;
        } else {
            let id = self.new_id(&mut commons.random);
            self.by_client.insert((route.from, message.sender_id), id);
            let incoming = Some((request.clone(), message.sender_id, *route));
            let serial = self.insert(
                id,
                Connection::incoming(now, id, message),
                Peer::new(route.to, route.from, id),
                None,
                incoming,
            );
            let cm::Request { from: peer, to: local, service, data, .. } = *request;
            commons.outbox.push(Event::Incoming(Incoming {
                transport: Transport::Roce,
                link: (id, serial),
                peer,
                local,
                service,
                data: data.to_vec(),
            }));
        }
    }

    fn answer(&mut self, route: &Route, message: Message) {
        if self.answers.len() < STATELESS_ANSWERS {
            self.answers.push_back((*route, message));
        }
    }

    fn new_id(&self, random: &mut impl Rng) -> u32 {
        loop {
            let id = random.next_u32();
            if id != 0 && self.share.owns(id) && !self.links.contains_key(&id) {
                return id;
            }
        }
    }

    fn insert(
        &mut self,
        id: u32,
        connection: Connection,
        peer: Peer,
        pair: Option<u32>,
        incoming: Option<(cm::Request, u32, Route)>,
    ) -> u64 {
        let serial = serial();
        let booking = Booking::default();
        let link = Link {
            connection,
            serial,
            peer,
            booking,
            pair,
            incoming,
            repeats: ("", 0),
            half_open: false,
        };
        self.links.insert(id, Box::new(link));
        self.with_link(id, |_| ());
        serial
    }

    fn remove(&mut self, id: u32) {
        let Some(link) = self.links.remove(&id) else { return };
        if let Some((_, client_id, route)) = link.incoming {
            self.by_client.remove(&(route.from, client_id));
        }
        if link.half_open {
            self.count_half_open(link.peer.remote, -1);
        }
        self.orders.extend(link.pair.map(Order::Release));
        self.agenda.prune(self.links.iter().map(|(&id, link)| (id, &link.booking)));
    }

    fn notify(&mut self, id: u32, step: impl FnOnce(&mut Connection) -> Option<Notice>) {
        let order = self.with_link(id, |link| step(&mut link.connection).zip(link.pair)).flatten();
        self.orders.extend(order.map(|(notice, pair)| Order::Notice(pair, notice)));
    }

    /// Every change to a link goes through here, which keeps the agenda and the backlog up to date.
    fn with_link<R>(&mut self, id: u32, change: impl FnOnce(&mut Link) -> R) -> Option<R> {
        let link = self.links.get_mut(&id)?;
        let result = change(link);
        self.agenda.mark_ready(id, &mut link.booking);
        self.agenda.wake(id, &mut link.booking, link.connection.deadline());
        // A request that is withdrawn counts for as long as it takes up memory.
        let half_open =
            link.connection.is_half_open() || (link.half_open && link.connection.is_finished());
        if std::mem::replace(&mut link.half_open, half_open) != half_open {
            let peer = link.peer.remote;
            self.count_half_open(peer, if half_open { 1 } else { -1 });
        }
        Some(result)
    }

    fn count_half_open(&mut self, peer: IpAddr, step: isize) {
        self.half_open_total = self.half_open_total.wrapping_add_signed(step);
        let count = self.half_open.entry(peer).or_default();
        *count = count.wrapping_add_signed(step);
        if *count == 0 {
            self.half_open.remove(&peer);
        }
    }
}

fn stage(wire: &mut Wire, path: &Path, message: &Message, sent: &mut u64, stats: &mut Stats) {
    *sent += 1;
    let header = Header::new(Opcode::only(Service::Datagram, Kind::Send), cm::QP, Psn::new(*sent));
    let header = Header { queue_key: cm::QUEUE_KEY, source_qp: cm::QP, ..header };
    let copy = |into: &mut [u8]| into.copy_from_slice(&message.emit());
    wire.stage(
        path,
        &header,
        Cargo { report: None, len: cm::MESSAGE_SIZE, span: None, copy },
        stats,
    );
}
