//! One connection at either end: a stream of frames each way, carried in RDMA sends.

mod credits;
mod held;
mod inbox;
mod outbox;
mod pull;

use std::sync::Arc;
use std::time::Duration;

use enara_rdma::{
    Buffer, Completion, CompletionQueue, Domain, Endpoint, Exposure, Frozen, Operation, Qp,
    QpOptions, Refusal, Request, Transport,
};

use self::credits::{Credits, SEND_SLOTS, Stamp};
pub(crate) use self::credits::{MIN_RECEIVES, RECEIVES};
pub(crate) use self::held::Held;
use self::inbox::Inbox;
pub(crate) use self::outbox::MESSAGE;
use self::outbox::{HEADER, Outbox};
use self::pull::{Pulls, READS};
use crate::dispatcher::Registration;
use crate::frame::{Frame, Violation};
use crate::{Error, Stats, Status};

/// The resources that a connection needs before it is made or accepted.
pub(crate) struct ConnResources {
    pub options: QpOptions,
    /// A protection domain of its own, so that no peer can read what is meant for another.
    domain: Domain,
    receives: Vec<Buffer>,
}

impl ConnResources {
    pub fn new(
        endpoint: &mut Endpoint,
        queue: CompletionQueue,
        peer_timeout: Duration,
    ) -> Result<Self, Error> {
        let domain = Domain::unique();
        let options = QpOptions::new()
            .domain(domain)
            .completion_queue(queue)
            .send_depth((SEND_SLOTS + READS).into())
            .receive_depth(RECEIVES.into())
            .peer_timeout(peer_timeout);
        let receives = (0..RECEIVES).map(|_| endpoint.alloc(MESSAGE)).collect::<Result<_, _>>()?;
        Ok(Self { options, domain, receives })
    }
}

/// What a completion brought.
pub(crate) enum Arrival {
    Nothing,
    /// Part of a large body, which shows that the peer is alive.
    Piece,
    /// Its buffer, or another, must be [posted again](FrameStream::repost).
    Message(Message),
}

pub(crate) struct Message {
    pub buffer: Buffer,
    len: usize,
}

impl Message {
    /// Where its frames start in the buffer.
    pub const START: usize = HEADER;

    #[inline]
    pub fn frames(&self) -> &[u8] {
        &self.buffer[HEADER..self.len]
    }
}

pub(crate) struct FrameStream {
    pub qp: Qp,
    pub pulls: Pulls,
    /// The session takes it while it handles frames, so that it can write to the stream.
    pub inbox: Inbox,
    pub registration: Arc<Registration>,
    outbox: Outbox,
    domain: Domain,
    credits: Credits,
    /// Receives to post again.
    to_repost: Vec<Buffer>,
}

impl FrameStream {
    /// `endpoint` is the registration's.
    pub fn new(
        resources: ConnResources,
        qp: Qp,
        registration: Arc<Registration>,
        endpoint: &mut Endpoint,
    ) -> Self {
        let mut stream = Self {
            qp,
            pulls: Pulls::default(),
            inbox: Inbox::default(),
            registration,
            outbox: Outbox::new(),
            domain: resources.domain,
            credits: Credits::default(),
            to_repost: resources.receives,
        };
        stream.post_receives(endpoint);
        stream
    }

    /// Grants the initial credits. Nothing is sent before this.
    pub fn open(&mut self, peer_receives: u16) {
        self.credits.open(peer_receives);
    }

    /// Reads the path MTU, once the connection is up.
    pub fn fit_to_path(&mut self) {
        if let Some(path) =
            self.registration.endpoint().connection(self.qp).map(|it| it.capabilities)
            && path.transport == Transport::Roce
        {
            self.outbox.set_packet(path.path_mtu);
        }
    }

    /// It locks the endpoint for each message that it begins.
    #[inline(always)]
    pub fn write(&mut self, frame: Frame<'_>) {
        self.outbox.write(frame, || self.registration.endpoint().alloc_empty(MESSAGE).ok());
    }

    /// Writes a ping or pong, unless other frames are waiting and will show that we are alive.
    pub fn write_if_idle(&mut self, frame: Frame<'_>) {
        if self.unsent() == 0 {
            self.write(frame);
        }
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.outbox.len()
    }

    pub fn expose(&self, body: Frozen) -> Result<Exposure, Status> {
        self.registration.endpoint().expose(self.domain, body).map_err(Status::no_memory)
    }

    /// A failed completion is ignored, as [`Event::Closed`](enara_rdma::Event::Closed) follows.
    #[inline]
    pub fn complete(&mut self, done: Completion) -> Result<Arrival, Violation> {
        let (operation, len) = (done.operation(), done.byte_len());
        let Some(buffer) = done.outcome().ok().map(|()| done.into_buffer()) else {
            return Ok(Arrival::Nothing);
        };
        match (operation, buffer) {
            (Operation::Send, _) => {
                self.credits.on_send_completed();
                Ok(Arrival::Nothing)
            }
            (Operation::Receive, Some(buffer)) => {
                let header = buffer.get(..len).and_then(<[u8]>::first_chunk::<HEADER>);
                let &returned = header.ok_or(Violation("a message has no header"))?;
                self.credits.on_received(u16::from_be_bytes(returned))?;
                Ok(Arrival::Message(Message { buffer, len }))
            }
            (Operation::Read, Some(piece)) => {
                // The peer's pings may be stuck behind the body that it is serving.
                if self.pulls.on_read(piece) {
                    self.write_if_idle(Frame::Pong);
                }
                Ok(Arrival::Piece)
            }
            _ => Err(Violation("a write came in place of a message")),
        }
    }

    /// Takes a receive of [`MESSAGE`] bytes, in place of one that has arrived.
    #[inline]
    pub fn repost(&mut self, buffer: Option<Buffer>) {
        self.to_repost.extend(buffer);
    }

    /// Posts receives and sends, and reads too if `pull` is set. Returns whether a post failed for
    /// lack of memory, in which case no completion will prompt a retry.
    #[inline]
    pub fn transmit(&mut self, endpoint: &mut Endpoint, pull: bool, stats: &mut Stats) -> bool {
        let mut out_of_memory = !self.post_receives(endpoint);
        while !out_of_memory {
            let message = match self.unsent() {
                1.. if self.credits.may_send_data() => {
                    self.outbox.take(|| endpoint.alloc_empty(MESSAGE).ok())
                }
                _ if self.credits.must_return_credits() => endpoint.alloc(HEADER).ok(),
                _ => break,
            };
            out_of_memory = !message.is_some_and(|message| self.send(endpoint, message));
            stats.messages += u64::from(!out_of_memory);
        }
        (pull && !self.pulls.is_empty() && self.pulls.ask(endpoint, self.qp)) || out_of_memory
    }

    /// Returns whether all were posted. A closed queue pair needs none.
    #[inline]
    fn post_receives(&mut self, endpoint: &mut Endpoint) -> bool {
        while let Some(buffer) = self.to_repost.pop() {
            if let Err(refused) = endpoint.post_receive(self.qp, buffer)
                && refused.reason() != Refusal::Closed
            {
                self.to_repost.extend(refused.into_payload().into_buffer());
                return false;
            }
        }
        true
    }

    /// Returns whether the post was accepted. If not, the message waits in the outbox.
    #[inline]
    fn send(&mut self, endpoint: &mut Endpoint, mut message: Buffer) -> bool {
        let Stamp { returned, signalled } = self.credits.stamp();
        message[..HEADER].copy_from_slice(&returned.to_be_bytes());
        let send = Request::send(message);
        let Err(refused) =
            endpoint.post(self.qp, if signalled { send } else { send.unsignalled() })
        else {
            self.credits.on_sent();
            return true;
        };
        if let Some(message) = refused.into_payload().into_buffer().filter(|it| it.len() > HEADER) {
            self.outbox.put_back(message);
        }
        false
    }
}
