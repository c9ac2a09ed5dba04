//! Short waits that let programs win the races that they win on a card.
//!
//! perftest destroys its listener, tells its client to connect again, and only then makes a new one.
//! On a card it wins that race. Here the poll that finishes its message may also bring the request,
//! and the client of perftest 6.24 aborts in its own retry. So a port stays open for a while after its
//! listener, and a request for it waits a moment. A client whose last server has no listener any
//! more also retries for a while.

use std::time::{Duration, Instant};

use enara_rdma_abi::{RDMA_CM_EVENT_CONNECT_ERROR, RDMA_CM_EVENT_DISCONNECTED};
use enara_rdma_engine::{Binding, Incoming};

use super::id::State;
use crate::adapter::{Adapter, Handle, Linger};

pub const LINGER: Duration = Duration::from_secs(3);
const REQUEST_WAIT: Duration = Duration::from_secs(1);
const POLL_WAIT: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

impl Linger {
    pub(in crate::adapter) fn is_empty(&self) -> bool {
        let Self { ports, requests, retries, disconnections, .. } = self;
        ports.len() + requests.len() + retries.len() + disconnections.len() == 0
    }

    pub(super) fn keep_open(&mut self, held: Binding) {
        self.ports.push((Instant::now() + LINGER, held.address.port(), Some(held)));
    }
}

impl Adapter {
    /// Ends the lingering listeners on the port of `binding`. Returns whether one was just that, in
    /// which case the engine still listens.
    pub(super) fn reopen_port(&mut self, binding: Binding) -> bool {
        let mut is_open = false;
        let old = self.linger.ports.iter_mut().filter(|it| it.1 == binding.address.port());
        for held in old.filter_map(|it| it.2.take_if(|held| held.space == binding.space)) {
            if held == binding {
                is_open = true;
            } else {
                self.shards.first().engine.unbind(held);
            }
        }
        is_open
    }

    /// Takes a request that no identifier listens for.
    pub(super) fn hold_or_refuse(&mut self, request: Incoming) {
        if self.linger.ports.iter().any(|it| it.1 == request.local().port()) {
            self.linger.requests.push((Instant::now() + REQUEST_WAIT, request));
        } else {
            self.refuse(request);
        }
    }

    pub(super) fn deliver_early_requests(&mut self, port: u16) {
        let waiting = self.linger.requests.extract_if(.., |it| it.1.local().port() == port);
        for (_, request) in waiting.collect::<Vec<_>>() {
            self.on_incoming(request);
        }
    }

    /// Whether a client that found no listener will try again.
    pub(in crate::adapter) fn will_retry(&mut self, handle: Handle) -> bool {
        let Ok(id) = self.ids.get(handle) else { return false };
        let now = Instant::now();
        if id.ends.peer != self.linger.last_server
            || id.attempt.as_ref().is_none_or(|it| it.1 < now)
        {
            return false;
        }
        id.state = State::RouteResolved;
        self.linger.retries.push((now + RETRY_PAUSE, handle));
        true
    }

    /// libfabric destroys a queue pair at `DISCONNECTED`, and so its last completions with it.
    pub(super) fn defer_disconnection(&mut self, id: Handle) {
        self.linger.disconnections.insert(id, Instant::now() + POLL_WAIT);
    }

    pub(in crate::adapter) fn report_disconnection(&mut self, id: Handle) {
        if self.linger.disconnections.remove(&id).is_some() {
            self.notify(id, RDMA_CM_EVENT_DISCONNECTED, 0, Vec::new());
        }
    }

    pub(super) fn has_completions(&mut self, id: Handle) -> bool {
        let qp = self.ids.get(id).ok().and_then(|id| id.qp);
        qp.is_some_and(|(qp, handle)| self.shards.of(handle).engine.has_unpolled(qp))
    }

    pub(in crate::adapter) fn expire_lingering(&mut self) {
        let Linger { ports, requests, retries, .. } = &mut self.linger;
        let now = Instant::now();
        ports
            .extract_if(.., |it| it.0 <= now)
            .filter_map(|it| it.2)
            .for_each(|it| self.shards.first().engine.unbind(it));
        let requests: Vec<_> = requests.extract_if(.., |it| it.0 <= now).collect();
        for (_, id) in retries.extract_if(.., |it| it.0 <= now).collect::<Vec<_>>() {
            if let Ok(Some(given)) =
                self.ids.get(id).map(|id| id.attempt.as_ref().map(|it| it.0.clone()))
                && let Err(errno) = self.connect(id, &given)
            {
                self.notify(id, RDMA_CM_EVENT_CONNECT_ERROR, -errno.raw_os_error(), Vec::new());
            }
        }
        requests.into_iter().for_each(|(_, request)| self.refuse(request));
        let held: Vec<_> = self.linger.disconnections.iter().map(|(&id, &at)| (id, at)).collect();
        for (id, until) in held {
            if until <= now || !self.has_completions(id) {
                self.report_disconnection(id);
            }
        }
    }
}
