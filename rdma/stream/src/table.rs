//! An endpoint with its streams and listeners, and what each of its events does to them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use enara_rdma::{Domain, Endpoint, Error, Event, Failure, Incoming, Qp, QpOptions, Service};
use rustc_hash::FxHashMap;

use crate::connection::{Connection, Interest, SENDS};
use crate::fault::Fault;
use crate::flow::OURS;
use crate::wire::{Greeting, emit_rejection};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub peer_timeout: Duration,
    pub max_connections: usize,
}

struct Backlog {
    limits: Limits,
    ready: VecDeque<(Qp, enara_rdma::Connection)>,
    waker: Option<Waker>,
}

/// Waking or dropping a waker can run the program's code, so both wait until the table is unlocked.
#[derive(Default)]
pub(crate) struct Wakers {
    woken: Vec<Waker>,
    replaced: Option<Waker>,
}

impl Wakers {
    pub fn wake(self) {
        self.woken.into_iter().for_each(Waker::wake);
        drop(self.replaced);
    }
}

pub(crate) struct Table {
    endpoint: Endpoint,
    /// It has no regions, so no peer can read or write any memory.
    domain: Domain,
    connections: FxHashMap<Qp, Connection>,
    listeners: FxHashMap<SocketAddr, Backlog>,
    /// Whether the endpoint has been given work since its last flush.
    is_dirty: bool,
    /// No connection's deadline is sooner.
    pub next_deadline: Option<Instant>,
    /// Why the device is gone.
    pub lost: Option<Error>,
    pub wakers: Wakers,
}

/// # The program's calls
impl Table {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            domain: Domain::unique(),
            connections: FxHashMap::default(),
            listeners: FxHashMap::default(),
            is_dirty: false,
            next_deadline: None,
            lost: None,
            wakers: Wakers::default(),
        }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn listen(&mut self, address: SocketAddr, limits: Limits) -> io::Result<SocketAddr> {
        let address = self.endpoint.listen(address)?;
        self.listeners.insert(address, Backlog { limits, ready: VecDeque::new(), waker: None });
        self.is_dirty = true;
        Ok(address)
    }

    pub fn stop_listening(&mut self, address: SocketAddr) {
        self.endpoint.stop_listening(address);
        self.is_dirty = true;
        let Some(Backlog { ready, waker, .. }) = self.listeners.remove(&address) else { return };
        self.wakers.replaced = waker;
        ready.into_iter().for_each(|(qp, _)| self.update(qp, Connection::release));
    }

    pub fn poll_accept(
        &mut self,
        address: SocketAddr,
        waker: &Waker,
    ) -> Poll<io::Result<(Qp, enara_rdma::Connection)>> {
        let backlog = self.listeners.get_mut(&address).expect("a listener keeps its backlog");
        match (backlog.ready.pop_front(), &self.lost) {
            (Some(client), _) => Poll::Ready(Ok(client)),
            (None, Some(error)) => Poll::Ready(Err(error.clone().into())),
            (None, None) => {
                self.wakers.replaced = backlog.waker.replace(waker.clone());
                Poll::Pending
            }
        }
    }

    pub fn connect(&mut self, to: SocketAddr, limits: Limits) -> io::Result<Qp> {
        let connection = Connection::new(&mut self.endpoint, limits.peer_timeout)?;
        let qp = self.endpoint.connect(to, &self.options(limits), &OURS.emit())?;
        self.connections.insert(qp, connection);
        self.advance(qp);
        Ok(qp)
    }

    /// Runs `call` if the connection is ready for it, and otherwise keeps `waker` until it is.
    pub fn poll<T>(
        &mut self,
        qp: Qp,
        interest: Interest,
        waker: &Waker,
        call: impl FnOnce(&mut Connection) -> T,
    ) -> Poll<T> {
        let connection = self.connections.get_mut(&qp).expect("a stream keeps its connection");
        if !connection.is_ready(interest) {
            self.wakers.replaced = connection.waker(interest).replace(waker.clone());
            return Poll::Pending;
        }
        let outcome = call(connection);
        self.advance(qp);
        Poll::Ready(outcome)
    }

    pub fn update(&mut self, qp: Qp, change: impl FnOnce(&mut Connection)) {
        self.connections.get_mut(&qp).map(change);
        self.advance(qp);
    }

    pub fn update_all(&mut self, change: impl Fn(&mut Connection)) {
        for qp in self.connections.keys().copied().collect::<Vec<_>>() {
            self.update(qp, &change);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub fn is_closing(&self) -> bool {
        self.connections.values().any(|connection| connection.deadline.is_some())
    }

    /// Sends what has been posted, and returns whether anything had been.
    pub fn flush(&mut self) -> bool {
        let was_dirty = std::mem::take(&mut self.is_dirty);
        if was_dirty {
            let _ = self.endpoint.flush(); // The next poll reports a lost device.
        }
        was_dirty
    }

    /// Whether it is safe to sleep on the endpoint's descriptor.
    pub fn arm(&mut self) -> bool {
        self.endpoint.arm().unwrap_or(false)
    }

    fn options(&self, limits: Limits) -> QpOptions {
        QpOptions::new()
            .domain(self.domain)
            .send_depth(SENDS)
            .receive_depth(OURS.receives.into())
            .peer_timeout(limits.peer_timeout)
    }

    /// Does all that a change to a connection calls for.
    fn advance(&mut self, qp: Qp) {
        let Some(connection) = self.connections.get_mut(&qp) else { return };
        match connection.transmit(&mut self.endpoint, qp) {
            Ok(has_posted) => self.is_dirty |= has_posted,
            Err(fault) => return self.abort(qp, fault),
        }
        self.next_deadline = self.next_deadline.into_iter().chain(connection.deadline).min();
        if connection.is_finished() {
            connection.log_loss();
            connection.fail(Fault::new(ErrorKind::NotConnected, "the stream was dropped"));
            connection.take_ready(&mut self.wakers.woken);
            self.connections.remove(&qp);
            self.close(qp);
        } else {
            connection.take_ready(&mut self.wakers.woken);
        }
    }

    fn abort(&mut self, qp: Qp, fault: Fault) {
        self.close(qp);
        self.update(qp, |connection| {
            connection.fail(fault);
            // The program never had a client that did not come up.
            if connection.accepted.is_some() && connection.path.is_none() {
                connection.release();
            }
        });
    }

    fn close(&mut self, qp: Qp) {
        self.endpoint.close(qp);
        self.is_dirty = true;
    }
}

/// # The thread's work
impl Table {
    /// Handles a burst of events and any deadlines, and returns whether there were events.
    pub fn turn(&mut self, events: &mut Vec<Event>) -> bool {
        if let Err(error) = self.endpoint.poll_batch(events, usize::MAX) {
            self.lose_device(error);
        }
        let any = !events.is_empty();
        // A run of one connection's events is answered once.
        let mut due = None;
        for event in events.drain(..) {
            let qp = self.handle(event);
            if let Some(earlier) = std::mem::replace(&mut due, qp).filter(|&it| Some(it) != qp) {
                self.advance(earlier);
            }
        }
        due.into_iter().for_each(|qp| self.advance(qp));
        if let Some(now) = self.next_deadline.map(|_| Instant::now())
            && self.next_deadline <= Some(now)
        {
            self.expire(now);
        }
        self.flush();
        any
    }

    /// Returns the connection that has yet to advance.
    fn handle(&mut self, event: Event) -> Option<Qp> {
        match event {
            Event::Completed(done) => {
                let qp = done.qp()?;
                match self.connections.get_mut(&qp)?.complete(done) {
                    Ok(()) => return Some(qp),
                    Err(violation) => self.abort(qp, violation.into()),
                }
            }
            Event::Incoming(incoming) => self.admit(incoming),
            Event::Connected { qp, data, .. } => return self.bring_up(qp, &data),
            Event::Closed { qp, reason, cause, data, .. } => {
                self.abort(qp, Fault::closed(reason.unwrap_or(Failure::Flushed), cause, &data));
            }
            _ => {}
        }
        None
    }

    fn admit(&mut self, incoming: Incoming) {
        self.is_dirty = true;
        let (connection, limits) = match self.prepare_for(&incoming) {
            Ok(prepared) => prepared,
            Err(reason) => return drop(self.endpoint.reject(incoming, &emit_rejection(&reason))),
        };
        let peer = incoming.peer();
        match self.endpoint.accept(incoming, &self.options(limits), &OURS.emit()) {
            Ok(qp) => {
                self.connections.insert(qp, connection);
                self.advance(qp);
            }
            Err(error) => tracing::warn!(%peer, %error, "a client could not be accepted"),
        }
    }

    /// A connection for a client, or the reason to give it.
    fn prepare_for(&mut self, incoming: &Incoming) -> Result<(Connection, Limits), String> {
        let (local, peer) = (incoming.local(), incoming.peer());
        let greeting = (Greeting::parse(incoming.data()).ok())
            .filter(|_| incoming.service() == Service::Reliable)
            .ok_or("this port takes only clients of enara-stream: check the port")?;
        let (&listener, &Backlog { limits, .. }) = (self.listeners.iter())
            .filter(|(at, _)| at.port() == local.port())
            .filter(|(at, _)| at.ip().is_unspecified() || at.ip() == local.ip().to_canonical())
            .min_by_key(|(at, _)| at.ip().is_unspecified())
            .ok_or("the listener has closed: start the server again")?;
        let (mut all, mut own) = (0, 0);
        for (at, client) in self.connections.values().filter_map(|it| it.accepted) {
            all += usize::from(at == listener);
            own += usize::from(at == listener && client.ip() == peer.ip());
        }
        // An address gets no more than it leaves for the others.
        if own >= limits.max_connections.saturating_sub(all) {
            return Err(format!(
                "the server has {all} streams, {own} of them from this address: close some, or raise `max_connections`"
            ));
        }
        let mut connection = Connection::new(&mut self.endpoint, limits.peer_timeout)
            .map_err(|error| error.to_string())?;
        connection.flow.open(greeting);
        connection.accepted = Some((listener, peer));
        Ok((connection, limits))
    }

    fn bring_up(&mut self, qp: Qp, data: &[u8]) -> Option<Qp> {
        let connection = self.connections.get_mut(&qp)?;
        // If there is none, it has closed already and that event follows.
        let mut path = self.endpoint.connection(qp)?;
        path.fallback = path.fallback.or_else(|| self.endpoint.fallback().cloned());
        if let Some((listener, _)) = connection.accepted {
            match self.listeners.get_mut(&listener) {
                Some(backlog) => {
                    backlog.ready.push_back((qp, path.clone()));
                    self.wakers.woken.extend(backlog.waker.take());
                }
                None => {
                    self.abort(qp, Fault::new(ErrorKind::NotConnected, "the listener has closed"));
                    return None;
                }
            }
        } else {
            match Greeting::parse(data) {
                Ok(greeting) => connection.flow.open(greeting),
                Err(violation) => {
                    self.abort(qp, violation.into());
                    return None;
                }
            }
            if let Some(reason) = &path.fallback {
                tracing::warn!(peer = %path.peer, %reason, "a stream goes over TCP, and not RDMA");
            }
        }
        connection.path = Some(path);
        Some(qp)
    }

    fn expire(&mut self, now: Instant) {
        let message = "the peer did not confirm the end of the stream: check that it is running";
        self.next_deadline = None;
        let closing = self.connections.iter().filter_map(|(&qp, it)| Some((qp, it.deadline?)));
        for (qp, deadline) in closing.collect::<Vec<_>>() {
            if deadline <= now {
                self.abort(qp, Fault::new(ErrorKind::TimedOut, message));
            } else {
                self.advance(qp);
            }
        }
    }

    fn lose_device(&mut self, error: Error) {
        for qp in self.connections.keys().copied().collect::<Vec<_>>() {
            self.abort(qp, Fault::new(ErrorKind::NetworkDown, &error));
        }
        self.wakers.woken.extend(self.listeners.values_mut().filter_map(|it| it.waker.take()));
        (self.lost, self.next_deadline) = (Some(error), None);
    }
}
