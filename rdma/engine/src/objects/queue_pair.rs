//! Queue pairs, apart from their transport: their settings, states and table.

use std::net::IpAddr;

use enara_rdma_proto::transport::Work;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::{NO_TICKET, Object, Receive, Ticket};

use crate::{
    CmAnswer, CmOptions, CompletionQueue, Error, Failure, Payload, Qp, QpOptions, RequestId, Rights,
};

/// The state of a queue pair. Compare IBTA 10.3.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// It has no peer. It holds receives, and refuses requests.
    Init,
    /// It is on a back end, and requests wait for the connection.
    Connecting,
    /// It sends and receives.
    Ready,
    /// A RoCE peer has disconnected. As on a card, receives stay posted until it enters `Error`.
    Disconnected,
    /// Everything that is posted is flushed.
    Error,
}

/// What is fixed when a queue pair is created, besides the service, domain, depths and queues of its
/// [`QpOptions`]. The default is what `enara-rdma` uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpInit {
    /// Where requests and receives complete, if not where connection events go.
    pub cqs: Option<(CompletionQueue, CompletionQueue)>,
    /// Any value, for [`QpStatus`].
    pub user_data: u32,
    /// Whether it stays until it is destroyed. Otherwise [its end](crate::Event::Closed) destroys it.
    pub persistent: bool,
    /// Whether UD behaves as in verbs: a receive starts with a 40-byte GRH, and a send that has no
    /// route succeeds. Software RoCE only.
    pub verbs_datagrams: bool,
}

/// What `ibv_modify_qp` and rdma_cm set beyond [`QpOptions`]. Cards ignore these.
#[derive(Clone, Copy, Debug)]
pub struct QpAttributes {
    /// What the peer may do at all, whatever an rkey allows.
    pub access: Rights,
    /// The address to send from. It is one of the engine's, and of the peer's family.
    pub source: Option<IpAddr>,
    /// Set for one that rdma_cm connects.
    pub cm: Option<CmOptions>,
}

impl Default for QpAttributes {
    fn default() -> Self {
        Self { access: Rights::all(), source: None, cm: None }
    }
}

/// What [`Engine::qp_status`](crate::Engine::qp_status) reports.
#[derive(Clone, Copy, Debug)]
pub struct QpStatus {
    /// Its state.
    pub state: QpState,
    /// From its [`QpInit`].
    pub user_data: u32,
    /// The first error that one of its completions has reported, other than a flushed receive.
    pub first_error: Option<Failure>,
}

/// All the settings of a queue pair, as a back end is given them.
#[derive(Clone, Debug)]
pub(crate) struct QpContext {
    pub qp: Qp,
    pub options: QpOptions,
    pub init: QpInit,
    pub attributes: QpAttributes,
}

/// A connection to be made.
#[derive(Clone, Debug)]
pub(crate) struct ConnectRequest {
    pub context: QpContext,
    pub to: std::net::SocketAddr,
    pub data: Vec<u8>,
    /// Set if TCP is tried next: how long this attempt may take.
    pub timeout: Option<std::time::Duration>,
    /// On TCP: why the connection is not on RDMA, which was preferred.
    pub fallback: Option<Error>,
}

/// The part of a send WQE that the protocols carry without looking into it.
pub(crate) struct SendWqe {
    pub id: RequestId,
    pub payload: Payload,
    /// The last packet for which the NIC read the payload in place.
    pub ticket: Ticket,
    /// An atomic's original value.
    pub found: u64,
}

impl SendWqe {
    #[inline(always)]
    pub fn new(id: RequestId, payload: Payload) -> Self {
        Self { id, payload, ticket: NO_TICKET, found: 0 }
    }

    /// Stores an atomic's original value, also in the payload if there is one.
    pub fn set_found(&mut self, word: u64) {
        self.found = word;
        self.payload.scatter(0, &word.to_ne_bytes());
    }
}

/// Why a queue pair leaves its back end.
#[derive(Default)]
pub(crate) struct Ending {
    /// `None` if the program closed it.
    pub reason: Option<Failure>,
    pub cause: Option<Error>,
    /// A rejection's private data.
    pub data: Vec<u8>,
}

impl Ending {
    pub fn because(reason: Failure, cause: Error) -> Self {
        Self { cause: Some(cause), ..reason.into() }
    }
}

impl From<Failure> for Ending {
    fn from(reason: Failure) -> Self {
        Self { reason: Some(reason), ..Self::default() }
    }
}

pub(crate) struct QueuePair {
    pub context: QpContext,
    pub status: QpStatus,
    pub send_cq: CompletionQueue,
    pub recv_cq: CompletionQueue,
    /// The WQEs that no back end has, oldest first.
    pub receives: Vec<Receive>,
    pub requests: Vec<(Work, SendWqe)>,
    /// The connection to make over TCP if the present attempt fails.
    pub fallback: Option<Box<ConnectRequest>>,
    pub cm_answer: CmAnswer,
    /// Set during a reset, whose flushed WQEs are dropped with no completion.
    pub is_resetting: bool,
}

#[derive(Default)]
pub(crate) struct QueuePairs {
    pub(super) slots: Slab<QueuePair>,
    /// The engine chooses the numbers at random, so a fast hash is safe.
    pub by_number: FxHashMap<u32, Qp>,
}

impl QueuePairs {
    #[inline(always)]
    pub fn get(&self, qp: Qp) -> Option<&QueuePair> {
        self.slots.get(qp.slot as usize).filter(|pair| pair.context.qp.serial == qp.serial)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, qp: Qp) -> Option<&mut QueuePair> {
        self.slots.get_mut(qp.slot as usize).filter(|pair| pair.context.qp.serial == qp.serial)
    }

    pub fn iter(&self) -> impl Iterator<Item = &QueuePair> {
        self.slots.iter().map(|(_, pair)| pair)
    }
}

impl QueuePair {
    /// The objects that cannot be destroyed before it is.
    pub fn parents(&self) -> impl Iterator<Item = Object> + use<> {
        let options = &self.context.options;
        let cqs = [self.send_cq, self.recv_cq, options.cq].map(Into::into);
        cqs.into_iter().chain([options.domain.into()]).chain(options.receive_queue.map(Into::into))
    }

    pub(super) fn may_keep_receives(&self) -> bool {
        (self.fallback.is_some() || self.context.init.persistent)
            && self.status.state != QpState::Error
            && self.context.options.receive_queue.is_none()
    }
}
