//! Event channels, for completion events, asynchronous events and rdma_cm's events alike.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};

use enara_rdma_abi::ibv_ah_attr;
use enara_rdma_engine::ConnParam;
use rustix::io::{ReadWriteFlags, preadv2};

use super::table::{Handle, Token};

/// The addresses of an identifier, as far as they are known.
#[derive(Clone, Copy, Default)]
pub struct Ends {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

#[derive(Clone, Default)]
pub struct Notice {
    pub kind: u32,
    /// The object that cannot be destroyed until this is acknowledged, and its C struct.
    pub owner: Handle,
    pub token: Token,
    /// The rest is rdma_cm's. A request's owner is its listener.
    pub status: c_int,
    pub data: Vec<u8>,
    pub ends: Ends,
    pub param: Option<ConnParam>,
    /// What a SIDR_REP has told: the address vector, QPN and Q_Key.
    pub service: Option<Box<(ibv_ah_attr, u32, u32)>>,
    /// The program's own word, in an event that it wrote.
    pub arg: u64,
    /// For a request: its new identifier, and the client's type of queue pair.
    pub request: Option<(Handle, u32)>,
}

/// Events behind an eventfd that counts them. A reader takes one from the count, and then the event.
pub(super) struct Channel {
    /// A completion channel's context, or 0 for one of rdma_cm's. A context itself has none.
    pub context: Option<Handle>,
    pub count: OwnedFd,
    /// With the thread that last took one.
    pub events: Mutex<(VecDeque<Notice>, Option<ThreadId>)>,
}

impl Channel {
    pub fn post(&self, notice: Notice) {
        self.lock().0.push_back(notice);
        let _ = rustix::io::write(&self.count, &1_u64.to_ne_bytes());
    }

    /// Takes back the events of `owner`, oldest first.
    pub fn withdraw(&self, owner: Handle) -> VecDeque<Notice> {
        let events = &mut self.lock().0;
        let (taken, kept): (VecDeque<_>, _) = events.drain(..).partition(|it| it.owner == owner);
        *events = kept;
        for _ in &taken {
            // A reader may be ahead of us, so this must not block.
            let mut word = [0; 8];
            let _ = preadv2(
                &self.count,
                &mut [IoSliceMut::new(&mut word)],
                u64::MAX,
                ReadWriteFlags::NOWAIT,
            );
        }
        taken
    }

    /// Whether an event of `owner` is waiting, and whether another thread reads the channel.
    pub fn has_event(&self, owner: Handle) -> (bool, bool) {
        let (events, reader) = &*self.lock();
        (
            events.iter().any(|it| it.owner == owner),
            reader.is_some_and(|it| it != thread::current().id()),
        )
    }

    pub fn lock(&self) -> MutexGuard<'_, (VecDeque<Notice>, Option<ThreadId>)> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An object that raises events on a channel.
#[derive(Clone)]
pub(super) struct Source {
    pub context: Handle,
    pub channel: Arc<Channel>,
    pub owner: Handle,
    pub token: Token,
}

impl Source {
    pub fn raise(&self, kind: u32) {
        self.channel.post(Notice {
            kind,
            owner: self.owner,
            token: self.token,
            ..Notice::default()
        });
    }

    /// A waker that raises `kind`.
    pub fn waker(&self, kind: u32) -> Waker {
        self.waker_if(kind, || true)
    }

    /// A waker that raises `kind` if `is_due` then says so.
    pub fn waker_if(&self, kind: u32, is_due: impl Fn() -> bool + Send + Sync + 'static) -> Waker {
        struct Raise<F>(Source, u32, F);
        impl<F: Fn() -> bool> Wake for Raise<F> {
            fn wake(self: Arc<Self>) {
                if self.2() {
                    self.0.raise(self.1);
                }
            }
        }
        Arc::new(Raise(self.clone(), kind, is_due)).into()
    }
}
