//! The verbs objects, which all the back ends of an engine share.

mod completion_queue;
mod lifecycle;
mod local_wqes;
mod queue_pair;
mod receive_queue;
mod responder;
mod use_counts;

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use enara_rdma_proto::multipath::{PollTime, ReorderPool};
use enara_rdma_proto::transport::RequesterStats;
use rand_chacha::ChaCha12Rng;
use rustc_hash::FxHashMap;

pub use self::completion_queue::Notify;
pub(crate) use self::completion_queue::{CompletionQueues, NO_TICKET, Ticket};
pub(crate) use self::queue_pair::{ConnectRequest, Ending, QpContext, QueuePairs, SendWqe};
pub use self::queue_pair::{QpAttributes, QpInit, QpState, QpStatus};
pub(crate) use self::receive_queue::{Receive, Receives, Srq};
pub(crate) use self::responder::{RecvQueue, RxContext};
pub use self::use_counts::Object;
use self::use_counts::UseCounts;
use crate::backlog::MAX_UNPOLLED_EVENTS;
use crate::memory::{Keys, Memory};
use crate::{CompletionQueue, Error, ErrorKind, Event, Incoming, ReceiveQueue, Stats};
pub(crate) use local_wqes::{LocalWqe, LocalWqes};

/// What one back end leaves for the router, because it concerns another.
pub(crate) enum Deferred {
    /// A card has put a receive back in this SRQ, and TCP may be waiting for one.
    Refill(ReceiveQueue),
    /// An attempt over RDMA has failed, and TCP is next.
    FallBack(Box<ConnectRequest>),
    /// A request whose listener's events are not being polled.
    Reject(Incoming),
}

pub(crate) struct Objects {
    pub keys: Keys,
    pub cqs: CompletionQueues,
    pub qps: QueuePairs,
    pub local_wqes: LocalWqes,
    pub srqs: FxHashMap<ReceiveQueue, Srq>,
    /// Where each listener's requests go, by its address and port.
    pub listeners: HashMap<(IpAddr, u16), CompletionQueue>,
    pub users: UseCounts,
    pub deferred: VecDeque<Deferred>,
    pub stats: Stats,
    pub resends: RequesterStats,
    /// For the multipath transport: where early packets are held, and the time of the latest poll.
    pub reorder_pool: ReorderPool,
    pub poll_time: PollTime,
    pub random: ChaCha12Rng,
    /// The most queue pairs on each back end.
    pub budget: usize,
    /// The number of back ends that the engine was opened with.
    pub backends: usize,
    /// What a card last refused to do.
    pub device_error: Option<Error>,
}

impl Objects {
    pub fn new(budget: usize, backends: usize, random: ChaCha12Rng) -> Self {
        Self {
            keys: Keys::new(),
            cqs: CompletionQueues::new(),
            qps: QueuePairs::default(),
            local_wqes: LocalWqes::default(),
            srqs: FxHashMap::default(),
            listeners: HashMap::new(),
            users: UseCounts::default(),
            deferred: VecDeque::new(),
            stats: Stats::default(),
            resends: RequesterStats::default(),
            reorder_pool: ReorderPool::default(),
            poll_time: PollTime::default(),
            random,
            budget,
            backends,
            device_error: None,
        }
    }

    /// Checks that a back end which has `count` queue pairs may take one more.
    pub fn admit(&self, count: usize) -> Result<(), Error> {
        if count < self.budget {
            return Ok(());
        }
        let message = format!(
            "the endpoint has its budget of {} queue pairs: close some, or raise `max_queue_pairs`",
            self.budget
        );
        Err(Error::new(ErrorKind::Exhausted, message))
    }

    /// Gives a connection request to the listener whose address matches best.
    pub fn incoming(&mut self, incoming: Incoming) {
        let local = incoming.local;
        let mut ips = [local.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        if local.is_ipv6() {
            ips.swap(1, 2);
        }
        let listener = ips.iter().find_map(|&ip| self.listeners.get(&(ip, local.port())));
        let cq = listener.copied().unwrap_or_default();
        let has_room = |len| len < MAX_UNPOLLED_EVENTS || cq == CompletionQueue::default();
        if self.cqs.len(cq).is_ok_and(has_room) {
            self.cqs.push(cq, NO_TICKET, Event::Incoming(incoming));
        } else {
            self.deferred.push_back(Deferred::Reject(incoming));
        }
    }

    /// Invalidates the keys whose handles have been dropped.
    #[inline]
    pub fn reap_keys(&mut self) {
        while let Some(memory) = self.keys.reap() {
            if let Memory::Frozen(frozen) = memory {
                self.cqs.free_after(None, self.cqs.last_ticket, frozen.into());
            }
        }
    }

    /// Flushes an SRQ's receives, and destroys it.
    pub fn remove_srq(&mut self, queue: ReceiveQueue) {
        if let Some(mut srq) = self.srqs.remove(&queue) {
            self.users.release(srq.domain.into());
            srq.receives.flush(None).for_each(|done| self.complete_receive(done));
        }
    }
}
