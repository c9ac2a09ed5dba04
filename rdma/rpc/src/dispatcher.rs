//! An endpoint that servers and channels share, each with a completion queue of its own.
//!
//! The lock is taken for a burst of messages, never for a call and never around a handler. Sleepers
//! use the leader/followers pattern, so a packet wakes at most two.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;

use enara_rdma::{Buffer, CompletionQueue, Endpoint, Event, Transport};

use crate::notify::Notify;
use crate::{Error, Status, lock};

pub(crate) struct Dispatcher {
    state: Mutex<State>,
    /// A duplicate of the endpoint's descriptor, to sleep on without the lock.
    descriptor: OwnedFd,
    transport: Transport,
    /// The process that opened the endpoint.
    pid: u32,
    /// The last field, so that it is dropped only after the device is closed.
    open: Arc<()>,
}

struct State {
    endpoint: Endpoint,
    /// The sleeper that waits on the endpoint's descriptor.
    leader: Option<Arc<Notify>>,
    /// The other sleepers, by address.
    followers: BTreeMap<usize, Arc<Notify>>,
}

impl Dispatcher {
    pub fn new(endpoint: Endpoint) -> Result<Arc<Self>, Error> {
        let descriptor = endpoint.as_fd().try_clone_to_owned()?;
        let transport = endpoint.capabilities().transport;
        let state = Mutex::new(State { endpoint, leader: None, followers: BTreeMap::new() });
        Ok(Arc::new(Self {
            state,
            descriptor,
            transport,
            pid: std::process::id(),
            open: Arc::default(),
        }))
    }

    /// Whether the device can be opened only once, as software RoCE has a fixed port.
    pub fn is_exclusive(&self) -> bool {
        self.transport == Transport::Roce
    }

    /// A handle that is dead once the endpoint has been dropped, and its device is free.
    pub fn liveness(&self) -> Weak<()> {
        Arc::downgrade(&self.open)
    }
}

impl fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}

/// How a server or channel is to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// It has work, and must not sleep.
    Ready,
    /// The endpoint has work, so call again.
    Retry,
    /// It sleeps on the endpoint's descriptor and on its [`Notify`].
    Leader,
    /// It sleeps on its [`Notify`] alone.
    Follower,
}

/// A server's or channel's handle on a dispatcher. Dropping it closes their connections.
pub(crate) struct Registration {
    dispatcher: Arc<Dispatcher>,
    pub queue: CompletionQueue,
    pub notify: Arc<Notify>,
}

impl Registration {
    pub fn new(dispatcher: Arc<Dispatcher>) -> Self {
        let queue = lock(&dispatcher.state).endpoint.create_completion_queue();
        Self { dispatcher, queue, notify: Arc::default() }
    }

    pub fn has_rdma(&self) -> bool {
        self.dispatcher.transport != Transport::Tcp
    }

    pub fn pid(&self) -> u32 {
        self.dispatcher.pid
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.dispatcher.descriptor.as_fd()
    }

    #[inline]
    pub fn endpoint(&self) -> EndpointGuard<'_> {
        EndpointGuard(lock(&self.dispatcher.state))
    }

    pub fn alloc_empty(&self, capacity: usize) -> Result<Buffer, Status> {
        self.endpoint().alloc_empty(capacity).map_err(Status::no_memory)
    }

    /// Others may use the endpoint while the copy is made.
    pub fn alloc_from(&self, bytes: &[u8]) -> Result<Buffer, Status> {
        let mut buffer = self.alloc_empty(bytes.len())?;
        buffer.extend_from_slice(bytes).map_err(Status::no_memory)?;
        Ok(buffer)
    }

    /// Appends the events of our queue. It polls if there are none.
    #[inline]
    pub fn collect(&self, events: &mut Vec<Event>) -> Result<(), Error> {
        self.endpoint().poll_queue_batch(self.queue, events, usize::MAX).map(drop)
    }

    /// Prepares to sleep, or to sleep again if `woken`. The caller has registered its waker, and
    /// calls [`Registration::finish_wait`] in the end.
    pub fn prepare_wait(&self, woken: bool) -> Wait {
        let State { endpoint, leader, followers } = &mut *lock(&self.dispatcher.state);
        let leads = Arc::ptr_eq(leader.get_or_insert_with(|| self.notify.clone()), &self.notify);
        // The default queue is unused, so polling it only sends and receives for the others.
        let is_lost = leads && woken && endpoint.poll().is_err();
        let is_armed = endpoint.notify(self.queue, &Waker::from(self.notify.clone())).is_ok();
        if self.notify.take() || is_lost || !is_armed {
            Wait::Ready
        } else if !leads {
            followers.insert(self.key(), self.notify.clone());
            Wait::Follower
        } else if endpoint.arm().unwrap_or(false) {
            Wait::Leader
        } else {
            Wait::Retry // For good, on a port with no interrupts.
        }
    }

    /// Ends a sleep, and promotes a follower to leader.
    pub fn finish_wait(&self) {
        self.notify.forget_waker();
        let State { leader, followers, .. } = &mut *lock(&self.dispatcher.state);
        followers.remove(&self.key());
        if leader.as_ref().is_some_and(|leader| Arc::ptr_eq(leader, &self.notify)) {
            *leader = followers.pop_first().map(|(_, next)| next);
            if let Some(next) = leader {
                next.wake_sleeper();
            }
        }
    }

    fn key(&self) -> usize {
        Arc::as_ptr(&self.notify).addr()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.finish_wait();
        let mut endpoint = self.endpoint();
        endpoint.destroy_completion_queue(self.queue);
        let _ = endpoint.flush();
    }
}

/// The endpoint, locked.
pub(crate) struct EndpointGuard<'a>(MutexGuard<'a, State>);

impl Deref for EndpointGuard<'_> {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.0.endpoint
    }
}

impl DerefMut for EndpointGuard<'_> {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.0.endpoint
    }
}

impl Drop for EndpointGuard<'_> {
    /// Arms the endpoint again for the leader, since using it may have disarmed it or moved its
    /// timers.
    #[inline]
    fn drop(&mut self) {
        let State { endpoint, leader, .. } = &mut *self.0;
        if let Some(leader) = leader
            && !endpoint.arm().unwrap_or(false)
        {
            leader.wake_sleeper();
        }
    }
}

#[cfg(test)]
mod tests {
    use enara::model::Model;
    use enara::{Moderation, Port};
    use enara_rdma::QpOptions;
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    /// apache/brpc#3415 and #3425.
    #[test]
    fn what_comes_between_an_empty_poll_and_the_sleep_wakes_its_owner() {
        for is_shared in [false, true] {
            let port = enara::Config::new().interrupts(Moderation::Immediate);
            let (near, far) = Model::builder().virtual_time().join(Model::builder()).unwrap();
            let clock = near.clone();
            let [mut peer, ours] =
                [(near, "192.0.2.1/24"), (far, "192.0.2.2/24")].map(|(model, own)| {
                    let config = enara_rdma::Config::new().address(own.parse().unwrap());
                    Endpoint::on_port(&Port::open_model(&model, port.clone()).unwrap(), config)
                        .unwrap()
                });
            let dispatcher = Dispatcher::new(ours).unwrap();
            let (registration, other, mut events) =
                (Registration::new(dispatcher.clone()), Registration::new(dispatcher), Vec::new());
            let address = registration
                .endpoint()
                .listen_with("192.0.2.2:7".parse().unwrap(), registration.queue)
                .unwrap();
            peer.connect(address, &QpOptions::new(), b"").unwrap();
            peer.flush().unwrap();
            registration.collect(&mut events).unwrap(); // That answers the peer's ARP.
            assert!(events.is_empty());

            while peer.stats().tx_packets == 0 {
                clock.advance(std::time::Duration::from_millis(1));
                peer.poll().unwrap();
            }
            let leader = if is_shared { &other } else { &registration };
            let rest = leader.prepare_wait(false);
            let mut descriptor =
                [PollFd::from_borrowed_fd(registration.descriptor(), PollFlags::IN)];
            assert!(
                rest == Wait::Retry || poll(&mut descriptor, Some(&Timespec::default())) == Ok(1)
            );
            if is_shared {
                assert_eq!(registration.prepare_wait(false), Wait::Follower);
                assert_ne!(other.prepare_wait(true), Wait::Ready);
                assert!(registration.notify.is_notified());
            }
            assert_eq!(registration.prepare_wait(true), Wait::Ready);
            registration.finish_wait();
            registration.collect(&mut events).unwrap();
            assert!(matches!(events.pop(), Some(Event::Incoming(_))));
        }
    }
}
