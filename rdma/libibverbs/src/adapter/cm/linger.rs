//! Short waits that let programs win the races that they win on a card.
//!
//! perftest destroys its listener, tells its client to connect again, and only then makes a new one.
//! On a card it wins that race. Here the poll that finishes its message may also bring the request.
//! So a port stays open for a while after its listener, and a request for it waits a moment. A
//! client whose last server has no listener any more also retries for a while.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use enara_rdma_abi::{RDMA_CM_EVENT_CONNECT_ERROR, RDMA_CM_EVENT_DISCONNECTED};
use enara_rdma_engine::{CompletionQueue, Incoming};

use crate::adapter::{Adapter, Handle, Linger, State};
use crate::device::when_free;
use crate::{Result, errno};

pub const LINGER: Duration = Duration::from_secs(3);
const REQUEST_WAIT: Duration = Duration::from_secs(1);
const POLL_WAIT: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

impl Linger {
    pub(super) fn keep_open(&mut self, port: SocketAddr) {
        self.ports.push((Instant::now() + LINGER, port));
    }

    pub(super) fn hold(&mut self, request: Incoming) {
        self.requests.push((Instant::now() + REQUEST_WAIT, request));
    }
}

impl Adapter {
    pub(super) fn open_port(&mut self, address: SocketAddr) -> Result<SocketAddr> {
        let old: Vec<_> =
            self.linger.ports.extract_if(.., |it| it.1.port() == address.port()).collect();
        old.iter().filter(|it| it.1 != address).for_each(|it| self.engine.stop_listening(it.1));
        if old.iter().any(|it| it.1 == address) {
            return Ok(address);
        }
        when_free(self.handover, || self.engine.listen(address, CompletionQueue::default()))
            .map_err(errno)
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
        self.progress.on_call();
        true
    }

    /// libfabric destroys a queue pair at `DISCONNECTED`, and so its last completions with it.
    pub(super) fn defer_disconnection(&mut self, id: Handle) {
        self.linger.disconnections.insert(id, Instant::now() + POLL_WAIT);
        self.progress.on_call();
    }

    pub(in crate::adapter) fn report_disconnection(&mut self, id: Handle) {
        if self.linger.disconnections.remove(&id).is_some() {
            self.notify(id, RDMA_CM_EVENT_DISCONNECTED, 0, Vec::new());
        }
    }

    pub(super) fn has_completions(&mut self, id: Handle) -> bool {
        self.ids.get(id).ok().and_then(|id| id.qp).is_some_and(|it| self.engine.has_unpolled(it.0))
    }

    #[inline]
    pub(in crate::adapter) fn expire_lingering(&mut self) {
        let Linger { ports, requests, retries, disconnections, .. } = &mut self.linger;
        if ports.len() + requests.len() + retries.len() + disconnections.len() == 0 {
            return;
        }
        self.progress.on_call(); // The progress thread must come back to it.
        let now = Instant::now();
        ports.extract_if(.., |it| it.0 <= now).for_each(|it| self.engine.stop_listening(it.1));
        requests.extract_if(.., |it| it.0 <= now).for_each(|it| _ = self.engine.reject(it.1, b""));
        for (_, id) in retries.extract_if(.., |it| it.0 <= now).collect::<Vec<_>>() {
            if let Ok(Some(given)) =
                self.ids.get(id).map(|id| id.attempt.as_ref().map(|it| it.0.clone()))
                && let Err(errno) = self.connect(id, &given)
            {
                self.notify(id, RDMA_CM_EVENT_CONNECT_ERROR, -errno.raw_os_error(), Vec::new());
            }
        }
        let held: Vec<_> = self.linger.disconnections.iter().map(|(&id, &at)| (id, at)).collect();
        for (id, until) in held {
            if until <= now || !self.has_completions(id) {
                self.report_disconnection(id);
            }
        }
    }
}
