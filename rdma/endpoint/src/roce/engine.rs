//! All the queue pairs of an endpoint, and the loop that moves them on.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use enara_rdma_proto::cm::{self, Notice, Offer, Reason};
use enara_rdma_proto::transport::{Agreement, MAX_READS, RequesterStats};
use enara_rdma_proto::wire::{Invalid, Opened, PathMtu, Psn};
use rand_chacha::ChaCha12Rng;
use rand_chacha::rand_core::Rng;
use rustc_hash::FxHashMap;

use super::agenda::Agenda;
use super::inbox::{Commons, Receive, Receives};
use super::manager::{Manager, Order};
use super::outbox::Outbox;
use super::pair::{Pair, State, Turn};
use super::peer::Peer;
use crate::ids::serial;
use crate::memory::{Keys, Memory};
use crate::wire::{Ticket, Wire};
use crate::{
    Buffer, Domain, Error, ErrorKind, Event, Exposure, Failure, Frozen, Incoming, Payload, Qp,
    QpAddress, QpOptions, ReceiveQueue, Refusal, Refused, Region, Request, RequestId, Rights,
    Service, Stats, invalid,
};

/// Numbers 0 and 1 are for management, and the last is for multicast.
const QP_NUMBERS: std::ops::Range<u32> = 2..0xff_ffff;

/// Keeps random queue pair numbers sparse, and so hard to guess and quick to find.
const MAX_QUEUE_PAIRS: usize = 1 << 20;

pub(crate) struct Engine {
    /// By numbers that we chose at random, so a fast hash is safe.
    pairs: FxHashMap<u32, Box<Pair>>,
    agenda: Agenda,
    commons: Commons,
    manager: Manager,
    random: ChaCha12Rng,
    addresses: Vec<IpAddr>,
    mtu: PathMtu,
    budget: usize,
    /// Names this endpoint to peers' connection managers.
    guid: u64,
    last_request: u64,
}

impl Engine {
    pub fn new(
        addresses: Vec<IpAddr>,
        mtu: PathMtu,
        budget: usize,
        mut random: ChaCha12Rng,
    ) -> Result<Self, Error> {
        if budget > MAX_QUEUE_PAIRS {
            return Err(invalid(format!(
                "an endpoint cannot have {budget} queue pairs: choose at most {MAX_QUEUE_PAIRS}"
            )));
        }
        let commons = Commons {
            keys: Keys::new(),
            receive_queues: FxHashMap::default(),
            outbox: Outbox::default(),
            stats: Stats::default(),
            requester_stats: RequesterStats::default(),
        };
        let (pairs, agenda, manager) = (FxHashMap::default(), Agenda::default(), Manager::new(mtu));
        Ok(Self {
            pairs,
            agenda,
            commons,
            manager,
            guid: random.next_u64(),
            random,
            addresses,
            mtu,
            budget,
            last_request: 0,
        })
    }

    pub fn stats(&self) -> Stats {
        let RequesterStats { retransmits, timeouts, sequence_errors, rnr_naks } =
            self.commons.requester_stats;
        let (queue_pairs, half_open) = (self.pairs.len(), self.manager.half_open());
        Stats {
            retransmits,
            timeouts,
            sequence_errors,
            rnr_naks,
            queue_pairs,
            half_open,
            ..self.commons.stats
        }
    }

    pub fn register(&mut self, domain: Domain, buffer: Buffer, rights: Rights) -> Region {
        self.commons.keys.register(&mut self.random, domain, buffer, rights)
    }

    pub fn expose(&mut self, domain: Domain, frozen: Frozen) -> Exposure {
        self.commons.keys.expose(&mut self.random, domain, frozen)
    }

    pub fn revoke(&mut self, region: Region) -> Result<Buffer, Region> {
        self.commons.keys.revoke(region)
    }

    pub fn create_receive_queue(&mut self, depth: usize) -> ReceiveQueue {
        let queue = ReceiveQueue(serial());
        self.commons.receive_queues.insert(queue, Receives::new(depth));
        queue
    }

    pub fn destroy_receive_queue(&mut self, queue: ReceiveQueue) {
        if let Some(mut receives) = self.commons.receive_queues.remove(&queue) {
            receives.flush(None, &mut self.commons.outbox);
        }
    }

    /// The request is taken apart first, so that its fields stay in registers.
    #[inline(always)]
    pub fn post(&mut self, qp: Qp, request: Request) -> Result<RequestId, Refused> {
        let Request { mut work, payload, limit, to } = request;
        let Some(pair) = live(&mut self.pairs, qp) else {
            return Err(Refused { reason: Refusal::Closed, payload });
        };
        work.len = match pair.admit(&work, payload.checked_len(), limit, to.is_some()) {
            Ok(len) if !self.commons.outbox.is_full() => len,
            outcome => {
                return Err(Refused { reason: outcome.err().unwrap_or(Refusal::Full), payload });
            }
        };
        self.last_request += 1;
        self.agenda.mark_ready(qp.number, &mut pair.booking);
        pair.post(RequestId(self.last_request), work, payload, to);
        Ok(RequestId(self.last_request))
    }

    #[inline]
    pub fn post_receive(&mut self, qp: Qp, payload: Payload) -> Result<RequestId, Refused> {
        let receives =
            live(&mut self.pairs, qp).ok_or(Refusal::Closed).and_then(|pair| pair.inbox.own());
        enqueue(receives, payload, &mut self.last_request)
    }

    #[inline]
    pub fn post_shared(
        &mut self,
        queue: ReceiveQueue,
        payload: Payload,
    ) -> Result<RequestId, Refused> {
        enqueue(
            self.commons.receive_queues.get_mut(&queue).ok_or(Refusal::Closed),
            payload,
            &mut self.last_request,
        )
    }

    pub fn create(&mut self, options: &QpOptions) -> Result<Qp, Error> {
        self.add_pair(options).map(|pair| pair.qp())
    }

    pub fn address(&mut self, qp: Qp) -> Result<QpAddress, Error> {
        let pair = live(&mut self.pairs, qp).ok_or_else(closed)?;
        let connected = pair.peer.as_ref().filter(|_| pair.service() != Service::Datagram);
        let mut address = QpAddress::new(
            connected.map_or(self.addresses[0], |peer| peer.local),
            qp.number,
            pair.first_psn.get(),
        );
        (address.path_mtu, address.queue_key) = (pair.mtu().bytes() as u16, pair.queue_key);
        Ok(address)
    }

    pub fn establish(&mut self, qp: Qp, peer: QpAddress, wire: &Wire) -> Result<(), Error> {
        let pair = live(&mut self.pairs, qp).ok_or_else(closed)?;
        if pair.state != State::Connecting || pair.link.is_some() {
            return Err(invalid(
                "only a new reliable or unreliable queue pair can be established: create one",
            ));
        }
        let Some(mtu) =
            PathMtu::new(peer.path_mtu.into()).filter(|_| QP_NUMBERS.contains(&peer.number))
        else {
            return Err(invalid(format!(
                "the peer's queue pair number {} or path MTU {} is impossible: check what it sent",
                peer.number, peer.path_mtu
            )));
        };
        // The peer was told our first address, unless that is of the other family.
        let ip = peer.ip.to_canonical();
        let told = Some(self.addresses[0]).filter(|told| told.is_ipv4() == ip.is_ipv4());
        pair.peer = Some(Peer::new(told.unwrap_or(wire.source(ip)?), ip, qp.number));
        let peer_psn = Psn::new(peer.first_psn.into());
        pair.agree(Agreement {
            peer_qp: peer.number,
            first_psn: pair.first_psn,
            peer_psn,
            mtu: mtu.min(self.mtu),
            reads: MAX_READS,
        });
        pair.state = State::Open;
        self.agenda.mark_ready(qp.number, &mut pair.booking);
        Ok(())
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        if !address.ip().is_unspecified() && !self.addresses.contains(&address.ip()) {
            return Err(invalid(format!(
                "{} is not this endpoint's address: listen on {}",
                address.ip(),
                self.addresses[0]
            )));
        }
        self.manager.listen(address)
    }

    pub fn stop_listening(&mut self, address: SocketAddr) {
        self.manager.stop_listening(address);
    }

    pub fn connect(
        &mut self,
        now: Duration,
        to: SocketAddr,
        options: &QpOptions,
        data: &[u8],
        wire: &Wire,
    ) -> Result<Qp, Error> {
        let (service, data) = (options.requester.service, private_data(data)?);
        if service == Service::Datagram {
            return Err(invalid(
                "a datagram queue pair does not connect: create it, and address each send",
            ));
        }
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let from = SocketAddr::new(wire.source(to.ip())?, Manager::client_port(&mut self.random));
        let (qp, offer) = self.add_offered_pair(options)?;
        let request = cm::Request { from, to, service, mtu: self.mtu, offer, data };
        let link =
            self.manager.connect(now, &mut self.random, request, options.requester.give_up_after);
        self.with_pair(qp.number, |pair, _| {
            (pair.link, pair.peer) = (Some(link), Some(Peer::new(from.ip(), to.ip(), qp.number)))
        });
        Ok(qp)
    }

    /// A request that cannot be accepted is rejected, so that the client does not wait.
    pub fn accept(
        &mut self,
        now: Duration,
        incoming: &Incoming,
        options: &QpOptions,
        data: &[u8],
        wire: &Wire,
    ) -> Result<Qp, Error> {
        let (link, route) = (incoming.link.0, *self.manager.pending(incoming)?.1);
        let prepared = private_data(data).and_then(|data| {
            Ok((data, self.add_offered_pair(&options.clone().service(incoming.service))?))
        });
        let (data, (qp, offer)) = prepared
            .inspect_err(|_| self.manager.reject(now, link, Reason::NoResources, [0; _]))?;
        let agreement =
            self.manager.accept(now, link, offer, data, options.requester.give_up_after);
        self.with_pair(qp.number, |pair, _| {
            (pair.link, pair.peer) = (
                Some(link),
                Some(Peer::by_way_of(wire.reverse(&route, Peer::source_port(qp.number)))),
            );
            agreement.into_iter().for_each(|agreement| pair.agree(agreement));
        });
        Ok(qp)
    }

    pub fn reject(&mut self, now: Duration, incoming: &Incoming, data: &[u8]) -> Result<(), Error> {
        let data = private_data(data);
        if self.manager.pending(incoming).is_ok() {
            self.manager.reject(
                now,
                incoming.link.0,
                Reason::Program,
                *data.as_ref().unwrap_or(&[0; _]),
            );
        }
        data.map(drop)
    }

    pub fn close(&mut self, qp: Qp) {
        if live(&mut self.pairs, qp).is_some() {
            self.with_pair(qp.number, |pair, commons| pair.close(None, Vec::new(), commons));
        }
    }

    /// Closes every queue pair and shared queue.
    pub fn close_all(&mut self, reason: Option<Failure>) {
        for (&number, pair) in &mut self.pairs {
            pair.close(reason, Vec::new(), &mut self.commons);
            self.agenda.mark_ready(number, &mut pair.booking);
        }
        self.commons
            .receive_queues
            .drain()
            .for_each(|(_, mut receives)| receives.flush(None, &mut self.commons.outbox));
    }

    #[inline]
    pub fn next_event(&mut self, released_below: Ticket) -> Option<Event> {
        self.commons.outbox.pop(released_below)
    }

    pub fn has_event(&self, released_below: Ticket) -> bool {
        self.commons.outbox.is_ready(released_below)
    }

    /// Whether there are packets to send.
    pub fn has_work(&self) -> bool {
        self.agenda.ready() > 0 || self.manager.has_work()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.agenda.next_deadline().into_iter().chain(self.manager.deadline()).min()
    }

    /// Takes in a burst of packets and then sees to the timers, so that a program that paused finds
    /// its acknowledgements before it misses them.
    #[inline]
    pub fn receive(&mut self, now: Duration, wire: &mut Wire) -> Result<(), Error> {
        while let Some(memory) = self.commons.keys.reap() {
            if let Memory::Frozen(frozen) = memory {
                self.commons.outbox.drop_after(wire.last_ticket(), frozen.into());
            }
        }
        wire.receive(|opened| self.handle(now, opened))?;
        while let Some((time, number)) = self.agenda.next_due(now) {
            self.fire_timer(now, time, number);
        }
        self.manager.fire_timers(now);
        self.follow_orders();
        Ok(())
    }

    /// Sends a burst, and says whether something is still waiting on the device.
    #[inline]
    pub fn transmit(&mut self, now: Duration, wire: &mut Wire) -> Result<bool, Error> {
        /// Bounds a burst on a wire that never fills, so that acknowledgements are read in between.
        const EXTRA_TURNS: usize = 1;
        if self.manager.has_work() {
            self.transmit_management(now, wire);
        }
        for _ in 0..self.agenda.ready() + EXTRA_TURNS {
            if self.agenda.ready() == 0 || !wire.reserve() {
                break;
            }
            self.agenda
                .next_ready()
                .into_iter()
                .for_each(|number| self.give_turn(now, number, wire));
        }
        if self.manager.has_work() {
            self.transmit_management(now, wire);
        }
        wire.flush(&mut self.commons.stats)
    }

    fn fire_timer(&mut self, now: Duration, time: Duration, number: u32) {
        /// How soon a queue pair that is overdue for a turn is looked at again.
        const OVERDUE: Duration = Duration::from_millis(1);
        if let Some(pair) = self.pairs.get_mut(&number)
            && pair.booking.fire(time)
        {
            pair.handle_timeout(now, &mut self.commons);
            settle(pair, &mut self.agenda, &mut self.commons);
            // A wire that stays full gives no turns, and the queue pair must still time out.
            let deadline = pair.deadline().map(|due| if due > now { due } else { now + OVERDUE });
            self.agenda.wake(number, &mut pair.booking, deadline);
        }
        self.agenda.prune(self.pairs.iter().map(|(&number, pair)| (number, &pair.booking)));
    }

    #[cold]
    fn transmit_management(&mut self, now: Duration, wire: &mut Wire) {
        self.manager.transmit(now, wire, &mut self.commons.stats);
        self.follow_orders();
    }

    #[inline]
    fn give_turn(&mut self, now: Duration, number: u32, wire: &mut Wire) {
        let Some(pair) = self.pairs.get_mut(&number) else { return };
        pair.booking.serve();
        let turn = pair.transmit(now, wire, &mut self.commons);
        let deadline = pair.deadline();
        self.agenda.wake(number, &mut pair.booking, deadline);
        if let Some(failure) = pair.failure() {
            pair.close(Some(failure), Vec::new(), &mut self.commons);
        } else if matches!(turn, Turn::Idle) {
            // The disconnection follows the last acknowledgement, so that it does not flush what was done.
            match (pair.state, pair.link) {
                (State::Closed, Some(link)) => self.manager.close(now, link),
                (State::Closed, None) => _ = self.pairs.remove(&number),
                _ => {}
            }
            return;
        }
        self.agenda.mark_ready(number, &mut pair.booking);
    }

    #[inline]
    fn handle(&mut self, now: Duration, opened: Result<Opened<'_>, Invalid>) {
        let stats = &mut self.commons.stats;
        stats.rx_packets += 1;
        let opened = match opened {
            Ok(opened) if self.addresses.contains(&opened.route.to) => opened,
            Ok(_) => return stats.unknown_destination += 1,
            Err(Invalid::BadIcrc) => return stats.bad_icrc += 1,
            Err(_) => return stats.malformed += 1,
        };
        let number = opened.header.qp;
        let Some(pair) = self.pairs.get_mut(&number) else {
            if number != cm::QP {
                return stats.unknown_destination += 1;
            }
            self.manager.handle(now, &opened, &mut self.random, &mut self.commons);
            return self.follow_orders();
        };
        if pair.state == State::Connecting
            && pair.is_from_peer(&opened.route)
            && let Some(link) = pair.link
        {
            // Its "ready" was lost or overtaken. The program must hear of the connection first.
            self.manager.handle_traffic(link);
            self.follow_orders();
            return self.with_pair(number, |pair, commons| _ = pair.handle(now, &opened, commons));
        }
        if pair.handle(now, &opened, &mut self.commons) {
            settle(pair, &mut self.agenda, &mut self.commons);
        }
    }

    #[inline]
    fn follow_orders(&mut self) {
        while let Some(order) = self.manager.orders.pop_front() {
            match order {
                Order::Notice(number, Notice::Established(agreed)) => {
                    self.with_pair(number, |pair, commons| {
                        if pair.state == State::Connecting {
                            let (agreement, data) = agreed.unzip();
                            agreement.into_iter().for_each(|agreement| pair.agree(agreement));
                            pair.state = State::Open;
                            commons.outbox.push(Event::Connected {
                                qp: pair.qp(),
                                data: data.unwrap_or_default(),
                            });
                        }
                    })
                }
                Order::Notice(number, Notice::Ended(failure, data)) => {
                    self.with_pair(number, |pair, commons| pair.close(Some(failure), data, commons))
                }
                Order::Release(number) => self.with_pair(number, |pair, _| pair.link = None),
            }
        }
    }

    fn with_pair(&mut self, number: u32, change: impl FnOnce(&mut Pair, &mut Commons)) {
        if let Some(pair) = self.pairs.get_mut(&number) {
            change(pair, &mut self.commons);
            settle(pair, &mut self.agenda, &mut self.commons);
        }
    }

    fn add_offered_pair(&mut self, options: &QpOptions) -> Result<(Qp, Offer), Error> {
        let guid = self.guid;
        let pair = self.add_pair(options)?;
        Ok((
            pair.qp(),
            Offer {
                qp: pair.qp().number,
                psn: pair.first_psn,
                reads_served: MAX_READS,
                reads_made: MAX_READS,
                guid,
            },
        ))
    }

    fn add_pair(&mut self, options: &QpOptions) -> Result<&Pair, Error> {
        options.check()?;
        if options
            .receive_queue
            .is_some_and(|queue| !self.commons.receive_queues.contains_key(&queue))
        {
            return Err(invalid(
                "the receive queue is destroyed, or another endpoint's: create one here",
            ));
        }
        if self.pairs.len() >= self.budget {
            let message = format!(
                "the endpoint has its budget of {} queue pairs: close some, or raise `max_queue_pairs`",
                self.budget
            );
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let number = loop {
            let number = self.random.next_u32() >> 8;
            if QP_NUMBERS.contains(&number) && !self.pairs.contains_key(&number) {
                break number;
            }
        };
        let first_psn =
            Psn::new(options.first_psn.unwrap_or_else(|| self.random.next_u32()).into());
        // A queue key with its top bit set is for privileged senders.
        let queue_key = options.queue_key.unwrap_or_else(|| self.random.next_u32() >> 1);
        let pair =
            Pair::new(Qp { serial: serial(), number }, options, first_psn, queue_key, self.mtu);
        Ok(self.pairs.entry(number).or_insert(Box::new(pair)))
    }
}

/// After anything has happened to a queue pair: closes it if it has failed, and gives it a turn.
#[inline]
fn settle(pair: &mut Pair, agenda: &mut Agenda, commons: &mut Commons) {
    if let Some(failure) = pair.failure() {
        pair.close(Some(failure), Vec::new(), commons);
    }
    agenda.mark_ready(pair.qp().number, &mut pair.booking);
}

#[inline]
fn live(pairs: &mut FxHashMap<u32, Box<Pair>>, qp: Qp) -> Option<&mut Pair> {
    pairs
        .get_mut(&qp.number)
        .map(Box::as_mut)
        .filter(|pair| pair.qp() == qp && pair.state != State::Closed)
}

#[inline]
fn enqueue(
    receives: Result<&mut Receives, Refusal>,
    payload: Payload,
    last_request: &mut u64,
) -> Result<RequestId, Refused> {
    let fits = payload.checked_len().ok_or(Refusal::TooLong);
    match fits.and(receives).and_then(|receives| receives.check_room().map(|()| receives)) {
        Ok(receives) => {
            *last_request += 1;
            receives.push(Receive { id: RequestId(*last_request), payload });
            Ok(RequestId(*last_request))
        }
        Err(reason) => Err(Refused { reason, payload }),
    }
}

fn private_data<const N: usize>(data: &[u8]) -> Result<[u8; N], Error> {
    let mut padded = [0; N];
    let too_long = || {
        invalid(format!(
            "{} bytes of private data do not fit: send at most {N} here, and the rest in a message",
            data.len()
        ))
    };
    padded.get_mut(..data.len()).ok_or_else(too_long)?.copy_from_slice(data);
    Ok(padded)
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, Refusal::Closed.to_string())
}
