//! The server for `bw` and `lat`. One thread gives each client with something to do a short turn.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::mem;
use std::time::{Duration, Instant};

use super::network::{Network, News};
use super::protocol::Mode;
use super::session::{Session, Turn};
use crate::failure::Failure;
use crate::measure::{ClientCounts, TICK};

pub const BACKLOG: u16 = 1024;
/// Connections that have yet to say hello, or are closing. A further one replaces the oldest.
const MAX_WAITING: usize = 256;
const ACCEPTS_PER_TURN: usize = 16;

pub struct Server<'a> {
    network: &'a mut dyn Network,
    max_clients: usize,
    timeout: Duration,
    sessions: HashMap<usize, Session>,
    /// The sessions that get a turn, whether or not they have news.
    busy: BTreeSet<usize>,
    may_accept: bool,
    /// Called when a client connects, is refused or disconnects.
    log: fn(String),
    pub counts: ClientCounts,
}

impl<'a> Server<'a> {
    pub fn new(
        network: &'a mut dyn Network,
        max_clients: usize,
        timeout: Duration,
        log: fn(String),
    ) -> Self {
        Self {
            network,
            max_clients,
            timeout,
            sessions: HashMap::new(),
            busy: BTreeSet::new(),
            may_accept: false,
            log,
            counts: ClientCounts::default(),
        }
    }

    /// Resets the connections that remain at the end, so that none can delay it.
    pub fn serve_until(&mut self, is_over: impl Fn() -> bool) -> Result<(), Failure> {
        let outcome = self.run(is_over);
        self.sessions.drain().for_each(|(_, session)| session.socket.abort());
        Ok(outcome?)
    }

    fn run(&mut self, is_over: impl Fn() -> bool) -> io::Result<()> {
        let (mut news, mut swept) = (Vec::new(), Instant::now());
        while !is_over() {
            self.network.next_news(self.may_accept || !self.busy.is_empty(), &mut news)?;
            for &news in &news {
                match news {
                    News::Listener => self.may_accept = true,
                    News::Socket(id) => _ = self.busy.insert(id),
                }
            }
            let (now, mut busy) = (Instant::now(), mem::take(&mut self.busy));
            busy.retain(|&id| self.give_turn(id, now));
            self.busy = busy;
            if self.may_accept {
                self.accept();
            }
            if now - swept >= TICK {
                self.sweep(now);
                swept = now;
            }
        }
        Ok(())
    }

    fn accept(&mut self) {
        for _ in 0..ACCEPTS_PER_TURN {
            // A lack of descriptors passes, and the next poll reports a closed queue.
            let accepted = self.network.accept().inspect_err(|error| {
                tracing::warn!("cannot accept a connection, and will try again: {error}");
            });
            let Ok(Some(socket)) = accepted else {
                self.may_accept = false;
                return;
            };
            self.make_room();
            self.busy.insert(socket.id());
            self.sessions.insert(socket.id(), Session::new(socket));
        }
    }

    fn make_room(&mut self) {
        let waiting = || self.sessions.iter().filter(|(_, session)| !session.is_running());
        if waiting().count() >= MAX_WAITING
            && let Some((&oldest, _)) = waiting().min_by_key(|(_, session)| session.active_at)
        {
            self.drop_session(oldest, "too many connections are waiting");
        }
    }

    fn sweep(&mut self, now: Instant) {
        let is_late = |session: &Session| now - session.active_at >= self.timeout;
        let late = self.sessions.iter().filter(|(_, it)| is_late(it)).map(|(&id, _)| id);
        for id in late.collect::<Vec<_>>() {
            self.drop_session(id, format!("it stalled for {:?}", self.timeout));
        }
        self.may_accept = true; // In case the last attempt failed.
    }

    /// Returns whether the session can do more at once.
    fn give_turn(&mut self, id: usize, now: Instant) -> bool {
        let Some(session) = self.sessions.get_mut(&id) else { return false };
        match session.take_turn(now) {
            Ok(Turn::Blocked) => {}
            Ok(Turn::Busy) => return true,
            Ok(Turn::Hello(hello)) => {
                self.answer(id, hello);
                return true;
            }
            Ok(Turn::Closed) => {
                if let Some(session) = self.sessions.remove(&id).filter(|it| it.is_admitted) {
                    (self.log)(format!("{} left", session.socket.peer()));
                }
            }
            Err(error) => self.drop_session(id, error),
        }
        false
    }

    fn answer(&mut self, id: usize, hello: Result<Mode, &str>) {
        let running = self.sessions.values().filter(|session| session.is_running()).count();
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let peer = session.socket.peer();
        let reason = match hello {
            Ok(mode) if running < self.max_clients => {
                session.admit(mode);
                self.counts.clients += 1;
                let service = if mode == Mode::Echo { "echoes" } else { "a sink" };
                return (self.log)(format!("{peer} connected for {service}"));
            }
            Ok(_) => ClientCounts::full(self.max_clients),
            Err(reason) => reason.into(),
        };
        session.refuse(&reason);
        self.counts.refused += 1;
        (self.log)(format!("{peer} was refused: {reason}"));
    }

    fn drop_session(&mut self, id: usize, reason: impl std::fmt::Display) {
        let Some(Session { socket, is_admitted, .. }) = self.sessions.remove(&id) else { return };
        if is_admitted {
            (self.log)(format!("{} was dropped: {reason}", socket.peer()));
        }
        socket.abort();
    }
}
