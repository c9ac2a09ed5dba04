//! One connection's life, from request to disconnection.

use std::time::Duration;

use super::{ACCEPT_DATA, Body, Message, Offer, REJECT_DATA, Reason, Request};
use crate::transport::Agreement;
use crate::wire::PathMtu;
use crate::{Failure, extended};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

/// How long a request waits for the program to decide, and the most that a peer may ask us to wait.
const DECISION_TIME: Duration = Duration::from_secs(30);

/// How long a disconnection is repeated, and a rejection kept for a peer that missed it.
const FAREWELL: Duration = Duration::from_secs(2);

/// What a message or a timeout has led to.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    /// Both ends are ready. A client gets the agreement now, with the listener's private data.
    Established(Option<(Agreement, Vec<u8>)>),
    /// The connection is over or was never made, with a rejection's private data.
    Ended(Failure, Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Requesting,
    Deciding,
    Accepting,
    Established,
    Rejecting,
    Disconnecting,
    Closed,
}

/// The connection manager's state for one queue pair.
#[derive(Debug)]
pub struct Connection {
    state: State,
    id: u32,
    peer_id: u32,
    transaction: u64,
    /// Our queue pair and the peer's, once known.
    qps: (u32, u32),
    /// What we last said, to say again.
    last: Option<Body>,
    unsent: bool,
    /// When to act next, how long that wait is, and how much more waiting there may be.
    deadline: Option<Duration>,
    interval: Duration,
    patience: Duration,
    extended: bool,
}

impl Connection {
    /// Asks for a connection, for up to `patience`. `id` is random and not zero.
    pub fn connect(now: Duration, id: u32, request: Request, patience: Duration) -> Self {
        let mut connection = Self::new(id, 0, u64::from(id) << 32);
        connection.qps.0 = request.offer.qp;
        connection.repeat(now, State::Requesting, Body::Request(request), patience);
        connection
    }

    /// Holds a request while the program decides.
    pub fn incoming(now: Duration, id: u32, request: &Message) -> Self {
        let connection = Self::new(id, request.sender_id, request.transaction);
        Self { state: State::Deciding, deadline: Some(now + DECISION_TIME), ..connection }
    }

    /// Accepts `request` with our queue pair, and returns what is thereby agreed.
    pub fn accept(
        &mut self,
        now: Duration,
        request: &Request,
        mut offer: Offer,
        data: [u8; ACCEPT_DATA],
        patience: Duration,
    ) -> Agreement {
        // Neither side may make more reads than the other serves.
        offer.reads_made = offer.reads_made.min(request.offer.reads_served);
        offer.reads_served = offer.reads_served.min(request.offer.reads_made);
        self.qps = (offer.qp, request.offer.qp);
        self.repeat(now, State::Accepting, Body::Accept(offer, data), patience);
        agree(&offer, &request.offer, request.mtu)
    }

    /// Turns a request down.
    pub fn reject(&mut self, now: Duration, reason: Reason, data: [u8; REJECT_DATA]) {
        self.say(Body::Reject(reason, data));
        (self.state, self.deadline) = (State::Rejecting, Some(now + FAREWELL));
    }

    /// Ends the connection, whatever stage it is at.
    pub fn close(&mut self, now: Duration) {
        match self.state {
            State::Requesting => self.give_up(),
            State::Deciding => self.reject(now, Reason::Program, [0; _]),
            State::Accepting | State::Established => {
                self.transaction = self.transaction.wrapping_add(1);
                self.repeat(now, State::Disconnecting, Body::Disconnect(self.qps.1), FAREWELL);
            }
            State::Rejecting | State::Disconnecting | State::Closed => {}
        }
    }

    /// Takes a message from this connection's peer.
    pub fn handle_message(&mut self, message: &Message) -> Option<Notice> {
        if self.state != State::Requesting && message.sender_id != self.peer_id {
            return None;
        }
        match (self.state, &message.body) {
            (State::Requesting, Body::Accept(theirs, data)) => {
                let Some(Body::Request(request)) = &self.last else { return None };
                let agreement = agree(&request.offer, theirs, request.mtu);
                (self.peer_id, self.qps.1) = (message.sender_id, theirs.qp);
                self.say(Body::Ready);
                (self.state, self.deadline) = (State::Established, None);
                return Some(Notice::Established(Some((agreement, data.to_vec()))));
            }
            // An answer to an earlier, larger request.
            (State::Requesting, Body::Reject(..)) if message.transaction != self.transaction => {}
            (State::Requesting, Body::Reject(Reason::BadMtu(mtu), _)) if self.lower_mtu(*mtu) => {}
            (
                State::Requesting | State::Deciding | State::Accepting | State::Established,
                Body::Reject(reason, data),
            ) => {
                self.finish(None);
                let failure = match reason {
                    Reason::NoListener => Failure::NoListener,
                    Reason::Program => Failure::Rejected,
                    _ => Failure::Declined,
                };
                return Some(Notice::Ended(failure, data.to_vec()));
            }
            (State::Requesting | State::Accepting, Body::Wait(time)) if !self.extended => {
                (self.patience, self.extended) =
                    (self.patience.max(*time.min(&DECISION_TIME)), true);
            }
            (State::Deciding, Body::Request(_)) => self.say(Body::Wait(Duration::ZERO)),
            (State::Accepting | State::Rejecting, Body::Request(_)) => self.unsent = true,
            (State::Established, Body::Accept(..)) => self.say(Body::Ready),
            (State::Accepting, Body::Ready) => return self.handle_traffic(),
            (
                State::Accepting | State::Established | State::Disconnecting,
                Body::Disconnect(qp),
            ) if *qp == self.qps.0 => {
                self.transaction = message.transaction;
                self.finish(Some(Body::Disconnected));
                return Some(Notice::Ended(Failure::Disconnected, Vec::new()));
            }
            (State::Disconnecting, Body::Disconnected | Body::Reject(..)) => self.finish(None),
            _ => {}
        }
        None
    }

    /// A packet has reached the queue pair, which shows that the peer got our acceptance.
    pub fn handle_traffic(&mut self) -> Option<Notice> {
        (self.state == State::Accepting).then(|| {
            (self.state, self.deadline, self.unsent) = (State::Established, None, false);
            Notice::Established(None)
        })
    }

    /// When [`Connection::handle_timeout`] is next due.
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Repeats the last message, or gives up.
    pub fn handle_timeout(&mut self, now: Duration) -> Option<Notice> {
        self.deadline.filter(|&deadline| deadline <= now)?;
        self.patience = self.patience.saturating_sub(self.interval);
        match self.state {
            State::Requesting | State::Accepting | State::Disconnecting
                if !self.patience.is_zero() =>
            {
                self.interval = (self.interval * 2).min(LONGEST_RETRY).min(self.patience);
                (self.deadline, self.unsent) = (Some(now + self.interval), true);
                None
            }
            State::Requesting | State::Accepting | State::Deciding => {
                self.give_up();
                Some(Notice::Ended(Failure::TimedOut, Vec::new()))
            }
            _ => {
                self.finish(None);
                None
            }
        }
    }

    /// The message to send, if there is one.
    pub fn poll_transmit(&mut self) -> Option<Message> {
        let body = std::mem::take(&mut self.unsent).then(|| self.last.clone())??;
        Some(Message {
            transaction: self.transaction,
            sender_id: self.id,
            receiver_id: self.peer_id,
            body,
        })
    }

    /// Whether the program has yet to accept or reject the request.
    pub fn is_deciding(&self) -> bool {
        self.state == State::Deciding
    }

    /// Whether a stranger's request is what keeps this in memory.
    pub fn is_half_open(&self) -> bool {
        matches!(self.state, State::Deciding | State::Accepting | State::Rejecting)
    }

    /// Whether there is nothing left to do or say.
    pub fn is_finished(&self) -> bool {
        self.state == State::Closed && !self.unsent
    }

    fn new(id: u32, peer_id: u32, transaction: u64) -> Self {
        Self {
            state: State::Closed,
            id,
            peer_id,
            transaction,
            qps: (0, 0),
            last: None,
            unsent: false,
            deadline: None,
            interval: Duration::ZERO,
            patience: Duration::ZERO,
            extended: false,
        }
    }

    /// Asks again with the MTU that the listener named, or else the next one down, if there is one.
    fn lower_mtu(&mut self, named: Option<PathMtu>) -> bool {
        let Some(Body::Request(request)) = &mut self.last else { return false };
        let Some(lower) = PathMtu::from_code(request.mtu.code() - 1) else { return false };
        request.mtu = named.map_or(lower, |named| named.min(lower));
        (self.transaction, self.unsent) = (self.transaction.wrapping_add(1), true);
        true
    }

    fn say(&mut self, body: Body) {
        (self.last, self.unsent) = (Some(body), true);
    }

    fn repeat(&mut self, now: Duration, state: State, body: Body, patience: Duration) {
        self.say(body);
        (self.state, self.interval, self.patience) = (state, FIRST_RETRY.min(patience), patience);
        self.deadline = Some(now + self.interval);
    }

    /// A timeout names the GUID that we offered, so a request that we never answered is refused.
    fn give_up(&mut self) {
        let reason = match &self.last {
            Some(Body::Request(Request { offer, .. }) | Body::Accept(offer, _)) => {
                Reason::Timeout(offer.guid)
            }
            _ => Reason::Program,
        };
        self.finish(Some(Body::reject(reason)));
    }

    fn finish(&mut self, farewell: Option<Body>) {
        (self.state, self.deadline, self.unsent) = (State::Closed, None, farewell.is_some());
        self.last = farewell;
    }
}

fn agree(ours: &Offer, theirs: &Offer, mtu: PathMtu) -> Agreement {
    Agreement {
        peer_qp: theirs.qp,
        first_psn: theirs.psn,
        peer_psn: ours.psn,
        mtu,
        reads: theirs.reads_served.min(ours.reads_made),
        extension: extended::agree(ours.guid, theirs.guid),
    }
}
