//! Completion queues, polling and sleeping.

use std::net::SocketAddr;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Engine;
use crate::{CompletionQueue, Error, Event, Notify, Qp};

/// # Completion queues
///
/// The [default](CompletionQueue::default) one always exists.
impl Engine {
    /// Creates a CQ, which grows as needed. One with a `limit` overruns at that many events: it
    /// then wakes the waker and loses events, and [`Engine::cq_len`] fails.
    pub fn create_cq(&mut self, limit: Option<(usize, Waker)>) -> CompletionQueue {
        self.objects.cqs.create(limit)
    }

    /// Destroys a CQ with its events, and the queue pairs and listeners that use it. Connection
    /// requests that are still in it are rejected. The default CQ stays.
    pub fn destroy_cq(&mut self, cq: CompletionQueue) {
        if cq == CompletionQueue::default() || !self.objects.cqs.contains(cq) {
            return;
        }
        if self.is_in_use(cq) {
            let users = self.objects.qps.iter().filter(|it| it.parents().any(|it| it == cq.into()));
            for qp in users.map(|pair| pair.context.qp).collect::<Vec<_>>() {
                self.destroy_qp(qp);
            }
            let listeners = self.objects.listeners.iter().filter(|(_, queue)| **queue == cq);
            for address in listeners.map(|(&key, _)| key.into()).collect::<Vec<SocketAddr>>() {
                self.stop_listening(address);
            }
        }
        for event in self.objects.cqs.extract(cq, |event| matches!(event, Event::Incoming(_))) {
            if let Event::Incoming(incoming) = event {
                let _ = self.reject(incoming, b"");
            }
        }
        self.objects.cqs.destroy(cq);
    }

    /// The number of events in a CQ. It fails if the CQ does not exist or has overrun.
    pub fn cq_len(&self, cq: CompletionQueue) -> Result<usize, Error> {
        self.objects.cqs.len(cq)
    }

    /// Whether either CQ of a queue pair holds anything.
    pub fn has_unpolled(&self, qp: Qp) -> bool {
        let holds_any = |cq| self.cq_len(cq).is_ok_and(|len| len > 0);
        self.objects.qps.get(qp).is_some_and(|it| holds_any(it.send_cq) || holds_any(it.recv_cq))
    }

    /// Arms a CQ to wake `waker` once, from inside a later call on the engine, or this one.
    pub fn notify(&mut self, cq: CompletionQueue, at: Notify, waker: &Waker) -> Result<(), Error> {
        self.objects.cqs.len(cq).map(|_| self.objects.cqs.arm(cq, at, waker))
    }

    /// An event that is already in `cq`. Nothing is sent or received.
    #[inline]
    pub fn next_event(&mut self, cq: CompletionQueue) -> Option<Event> {
        self.objects.cqs.pop(cq)
    }

    /// The next event of `cq`. If there is none, it first receives and sends a burst for all queue
    /// pairs. It fails once the device is gone and `cq` is empty.
    #[inline]
    pub fn poll(&mut self, cq: CompletionQueue) -> Result<Option<Event>, Error> {
        if let Some(event) = self.objects.cqs.pop(cq) {
            return Ok(Some(event));
        }
        self.advance(true);
        match self.objects.cqs.pop(cq) {
            None if self.objects.cqs.contains(cq) => self.router.check().map(|()| None),
            None => self.cq_len(cq).map(|_| None),
            event => Ok(event),
        }
    }

    /// Sends a burst, or if there is nothing to send, the delayed ACKs. It receives nothing.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.advance(false);
        self.router.check()
    }

    /// Makes the engine's descriptor readable when it next needs a poll. Returns `false` if it needs
    /// one now, or if the default CQ has an event.
    pub fn arm(&mut self) -> Result<bool, Error> {
        if self.objects.cqs.is_ready() { Ok(false) } else { self.arm_device() }
    }

    /// Receives a burst and sends one, and leaves the events in their CQs.
    pub fn progress(&mut self) -> Result<(), Error> {
        self.advance(true);
        self.router.check()
    }

    /// As [`Engine::arm`], whatever the CQs hold.
    pub fn arm_device(&mut self) -> Result<bool, Error> {
        if self.router.check().is_err() || !self.objects.deferred.is_empty() {
            return Ok(false);
        }
        let now = self.clock.now();
        let delay = self.router.rest(now)?.into_iter().chain(self.pool.next_trim(now)).min();
        if delay == Some(Duration::ZERO) {
            return Ok(false);
        }
        self.alarm.set(delay)?;
        Ok(true)
    }

    /// Polls the default CQ, and sleeps in between, until there is an event or `timeout` has passed.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        let start = Instant::now();
        loop {
            let event = self.poll(CompletionQueue::default())?;
            let left = timeout.saturating_sub(start.elapsed());
            if event.is_some() || left.is_zero() {
                return Ok(event);
            } else if self.arm()? {
                self.alarm.sleep(left);
            }
        }
    }

    #[inline]
    pub(super) fn advance(&mut self, receive: bool) {
        let now = self.clock.now();
        self.objects.reap_keys();
        if self.pool.trim(now) {
            self.router.all_mut().for_each(|backend| backend.forget_freed_memory());
        }
        if let Some(lost) = self.router.advance(now, receive, &mut self.objects) {
            self.alarm.forget(lost.as_fd());
            if let Ok(left) = self.router.preferred() {
                self.capabilities = left.capabilities();
                return;
            }
            for queue in self.objects.srqs.keys().copied().collect::<Vec<_>>() {
                self.objects.remove_srq(queue);
            }
        }
    }
}
