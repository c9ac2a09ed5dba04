//! One client, as the server sees it.
//!
//! Its stream is always read, so that a cancellation or a release is never stuck behind a call. What
//! bounds it is that calls are not run while their replies are piling up, and that the client may
//! have only so many unanswered.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use enara_rdma::{Completion, Exposure};
use rustc_hash::FxHashMap;

use super::methods::{Handler, Methods};
use super::request::{Deadline, Mailbox};
use super::{Request, Responder};
use crate::frame::{Body, Frame, LONGEST_INLINE, Violation, WINDOW};
use crate::greeting::Greeting;
use crate::hub::{Bell, Seat};
use crate::link::Link;
use crate::{Code, Stats, Status, Transport};

/// With this much unsent, or this much that the client has yet to pull, its calls wait.
const MOST_UNSENT: usize = 256 << 10;
const MOST_LENT: usize = 16 << 20;

/// Deferred replies come whether or not there is room. Beyond this many of the largest, they fail.
const MOST_BODIES_LENT: usize = 4;

/// What all of a server's sessions work with.
pub(super) struct Office {
    pub seat: Arc<Seat>,
    pub limits: Greeting,
    pub methods: Methods,
    pub mailbox: Arc<Mailbox>,
    /// Each responder has a clone. They outlive their connections, so they have a limit of their own.
    pub responders: Arc<()>,
    pub most_responders: usize,
    /// Where handlers write their replies.
    pub reply: Vec<u8>,
    pub stats: Stats,
    pub now: Instant,
}

/// A call that has not had its last word.
enum Open {
    Pulling {
        method: usize,
        deadline: Deadline,
    },
    /// Its turn is in the backlog.
    Waiting(Result<Waiting, Status>),
    Deferred(Arc<Bell>),
    Lent(Exposure),
}

struct Waiting {
    method: usize,
    deadline: Deadline,
    body: Vec<u8>,
}

pub(super) struct Session {
    pub link: Link,
    /// Whether it is on the list of those to transmit.
    pub is_due: bool,
    /// The sweeps since the client was heard from.
    pub silence: u32,
    /// Once it has been told goodbye: when it is closed, unless the client does that first.
    pub closes_at: Option<Instant>,
    client: (SocketAddr, Transport),
    client_max_body: usize,
    taken: u32,
    open: FxHashMap<u16, Open>,
    /// Each call's id, and its share of the window.
    backlog: VecDeque<(u16, usize)>,
    backlog_bytes: usize,
    lent: usize,
}

impl Session {
    pub fn new(mut link: Link, client: (SocketAddr, Transport), greeting: Greeting) -> Self {
        link.open(greeting.receives);
        Self {
            link,
            is_due: false,
            silence: 0,
            closes_at: None,
            client,
            client_max_body: greeting.max_body,
            taken: 0,
            open: FxHashMap::default(),
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            lent: 0,
        }
    }

    pub fn peer(&self) -> SocketAddr {
        self.client.0
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.link.unsent() == 0
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.link.unsent() >= MOST_UNSENT || self.lent >= MOST_LENT
    }

    /// Whether [`Session::catch_up`] has a call to run.
    #[inline]
    pub fn can_catch_up(&self) -> bool {
        !self.backlog.is_empty() && !self.is_congested()
    }

    pub fn say_goodbye(&mut self, closes_at: Instant) {
        if self.closes_at.is_none() {
            self.link.write(Frame::Goodbye { taken: self.taken });
        }
        self.closes_at = Some(self.closes_at.map_or(closes_at, |earlier| earlier.min(closes_at)));
    }

    #[inline]
    pub fn complete(&mut self, done: Completion, office: &mut Office) -> Result<(), Violation> {
        if !self.link.complete(done)? {
            return Ok(());
        }
        self.silence = 0;
        let mut input = std::mem::take(&mut self.link.input);
        let mut stream = &input[..];
        while let Some(frame) = Frame::parse(&mut stream)? {
            match frame {
                Frame::Call { .. } if self.closes_at.is_some() => {}
                Frame::Call { id, millis, method, body } => {
                    self.take(id, Deadline { arrived: office.now, millis }, method, body, office)?;
                }
                Frame::Cancel { id } => self.cancel(id),
                Frame::Release { id } => self.release(id)?,
                Frame::Ping => self.link.write_if_idle(Frame::Pong),
                Frame::Pong => {}
                _ => return Err(Violation("a client sent a server's frame")),
            }
        }
        input.drain(..input.len() - stream.len());
        self.link.input = input;
        Ok(())
    }

    /// Runs the calls that have had to wait, as far as there is room for their replies.
    #[inline]
    pub fn catch_up(&mut self, office: &mut Office) {
        while let Some((id, body)) = self.link.pulls.take_finished() {
            if let Some(&Open::Pulling { method, deadline }) = self.open.get(&id) {
                office.stats.pulls += u64::from(body.is_ok());
                self.hold(id, body.map(|body| Waiting { method, deadline, body }), 0);
            }
        }
        while self.can_catch_up()
            && let Some((id, share)) = self.backlog.pop_front()
            && let Some(Open::Waiting(call)) = self.open.remove(&id)
        {
            self.backlog_bytes -= share;
            match call {
                Ok(call) if !call.deadline.has_passed() => {
                    self.run(id, call.method, &call.deadline, &call.body, office);
                }
                Ok(_) => {
                    let message = "the call's time ran out while it waited at the server";
                    self.fail(id, Status::refusal(Code::DeadlineExceeded, message), office);
                }
                Err(status) => self.fail(id, status.with_never_ran(true), office),
            }
        }
    }

    pub fn answer_deferred(&mut self, id: u16, body: Result<Vec<u8>, Status>, office: &mut Office) {
        let Some(Open::Deferred(cancellation)) = self.open.remove(&id) else { return };
        match body.and_then(|body| (!cancellation.has_rung()).then_some(body).ok_or(cancelled())) {
            Ok(body) => self.reply(id, &body, office),
            Err(status) => self.fail(id, status.with_never_ran(false), office),
        }
    }

    #[inline(always)]
    fn take(
        &mut self,
        id: u16,
        deadline: Deadline,
        name: &[u8],
        body: Body<'_>,
        office: &mut Office,
    ) -> Result<(), Violation> {
        if self.open.len() >= office.limits.max_calls.into() || self.open.contains_key(&id) {
            return Err(Violation("a call is one too many, or its id is in use"));
        }
        self.taken = self.taken.wrapping_add(1);
        office.stats.calls += 1;
        let method = match office.limits.max_body {
            limit if body.len() > limit => {
                Err(Status::too_large("request", body.len(), "server", limit))
            }
            _ => office.methods.find(name),
        };
        match (method, body) {
            (Ok(method), Body::Inline(body)) if self.backlog.is_empty() && !self.is_congested() => {
                self.run(id, method, &deadline, body, office);
            }
            (Ok(_), Body::Inline(body)) if self.backlog_bytes + body.len() > WINDOW => {
                return Err(Violation("the unanswered calls are over the window"));
            }
            (Ok(method), Body::Inline(body)) => {
                self.hold(id, Ok(Waiting { method, deadline, body: body.to_vec() }), body.len());
            }
            (Ok(method), Body::Remote(region)) => {
                self.open.insert(id, Open::Pulling { method, deadline });
                self.link.pulls.add(id, region);
            }
            (Err(status), _) => self.hold(id, Err(status), 0),
        }
        Ok(())
    }

    fn hold(&mut self, id: u16, call: Result<Waiting, Status>, share: usize) {
        self.open.insert(id, Open::Waiting(call));
        self.backlog.push_back((id, share));
        self.backlog_bytes += share;
    }

    #[inline(always)]
    fn run(
        &mut self,
        id: u16,
        method: usize,
        deadline: &Deadline,
        body: &[u8],
        office: &mut Office,
    ) {
        let request = Request { body, deadline, client: &self.client };
        match &mut office.methods.handlers[method] {
            Handler::Immediate(handler) => {
                let reply = &mut office.reply;
                reply.clear();
                match catch_unwind(AssertUnwindSafe(|| handler(&request, reply))) {
                    Ok(Ok(())) if reply.len() <= LONGEST_INLINE => {
                        let reply = std::mem::take(reply);
                        self.reply(id, &reply, office);
                        office.reply = reply;
                    }
                    Ok(Ok(())) => self.reply(id, &std::mem::take(reply), office),
                    Ok(Err(status)) => self.fail(id, status.with_never_ran(false), office),
                    Err(_) => {
                        office.stats.panics += 1;
                        let message = "the handler panicked: look at the server's log";
                        self.fail(id, Status::new(Code::Internal, message), office);
                    }
                }
            }
            Handler::Deferred(_)
                if Arc::strong_count(&office.responders) > office.most_responders =>
            {
                let message = "the server has too many calls unanswered: try again later";
                self.fail(id, Status::refusal(Code::ResourceExhausted, message), office);
            }
            Handler::Deferred(handler) => {
                let cancellation = Arc::<Bell>::default();
                self.open.insert(id, Open::Deferred(cancellation.clone()));
                let (mailbox, call) = (Some(office.mailbox.clone()), (self.link.qp, id));
                let (deadline, _counted) = (*deadline, office.responders.clone());
                let responder = Responder { mailbox, call, cancellation, deadline, _counted };
                let outcome = catch_unwind(AssertUnwindSafe(|| handler(&request, responder)));
                office.stats.panics += u64::from(outcome.is_err());
            }
        }
    }

    #[inline(always)]
    fn reply(&mut self, id: u16, body: &[u8], office: &mut Office) {
        if body.len() <= LONGEST_INLINE.min(self.client_max_body).min(office.limits.max_body) {
            self.link.write(Frame::Reply { id, body: Body::Inline(body) });
        } else if let Err(status) = self.lend(id, body, office) {
            self.fail(id, status, office);
        }
    }

    #[inline(never)]
    fn lend(&mut self, id: u16, body: &[u8], office: &Office) -> Result<(), Status> {
        let ours = office.limits.max_body;
        for (end, limit) in [("server", ours), ("client", self.client_max_body)] {
            if body.len() > limit {
                return Err(Status::too_large("reply", body.len(), end, limit));
            }
        }
        if self.lent + body.len() > MOST_BODIES_LENT * ours.max(MOST_LENT) {
            let message =
                "too many large replies are waiting for this client: ask for fewer at once";
            return Err(Status::new(Code::ResourceExhausted, message));
        }
        let frozen = office.seat.freeze(body)?;
        let exposure = self.link.expose(&mut office.seat.endpoint(), frozen)?;
        self.link.write(Frame::Reply { id, body: Body::Remote(exposure.remote()) });
        self.open.insert(id, Open::Lent(exposure));
        self.lent += body.len();
        Ok(())
    }

    #[cold]
    fn fail(&mut self, id: u16, status: Status, office: &mut Office) {
        office.stats.failures += 1;
        self.link.write(Frame::failure(id, &status));
    }

    /// The reply may have crossed it, and then there is nothing to do.
    fn cancel(&mut self, id: u16) {
        match self.open.get_mut(&id) {
            Some(Open::Pulling { .. }) => self.link.pulls.abandon(id, cancelled()),
            Some(Open::Waiting(call)) => *call = Err(cancelled()),
            Some(Open::Deferred(cancellation)) => cancellation.ring(),
            Some(Open::Lent(_)) | None => {}
        }
    }

    fn release(&mut self, id: u16) -> Result<(), Violation> {
        let Some(Open::Lent(exposure)) = self.open.get(&id) else {
            return Err(Violation("a reply was released that was not lent"));
        };
        self.lent -= exposure.remote().len() as usize;
        self.open.remove(&id);
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for open in self.open.values() {
            if let Open::Deferred(cancellation) = open {
                cancellation.ring();
            }
        }
    }
}

fn cancelled() -> Status {
    Status::new(Code::Cancelled, "the caller cancelled the call")
}
