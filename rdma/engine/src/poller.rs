//! Finds the sockets that are ready.
//!
//! epoll makes idle sockets free, but asking it is a system call on top of the read. So while one
//! socket has all the traffic, that one is simply read, and epoll is asked only now and then.
//! If that goes on with no sleep, the socket leaves the set, where each arrival costs a wake-up.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::Timespec;
pub(crate) use rustix::event::epoll::EventFlags as Flags;
use rustix::event::epoll::{self, EventData};
use rustix::io::Errno;

/// The most sockets served in one poll.
const BURST: usize = 64;

/// A socket becomes the hot one once it has been the only ready one this many times in a row.
const STREAK: u8 = 4;

/// After this many reads of the hot socket, removing it from the set is worth two system calls.
const UNLIST_AFTER: u8 = 16;

/// While a socket is hot, the others wait for at most this long, or this many polls.
const EPOLL_INTERVAL: Duration = Duration::from_micros(50);
const EPOLL_INTERVAL_POLLS: u8 = 64;

/// What the poller watches a socket for. Its owner stores it, so that an unchanged one is free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Interest(Flags);

impl Interest {
    pub const NONE: Self = Self(Flags::empty());
}

pub(crate) struct Poller {
    epoll: OwnedFd,
    events: Vec<(u64, Flags)>,
    /// The last socket that was readable alone, and how many times running.
    hot: (u64, u8),
    /// Its reads that brought something, since the last sleep or event for another.
    hits: u8,
    /// The hot socket, if it is out of the set.
    unlisted: Option<u64>,
    /// When epoll is next asked, and how many more polls may pass without it.
    due: (Duration, u8),
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(BURST),
            hot: (0, 0),
            hits: 0,
            unlisted: None,
            due: (Duration::ZERO, 0),
        })
    }

    /// Reports `flags` of `socket` under `id`. A socket is watched for nothing before it is closed,
    /// since a forked child could keep it open.
    #[inline]
    pub fn register(
        &mut self,
        id: u64,
        socket: impl AsFd,
        interest: &mut Interest,
        flags: Flags,
    ) -> io::Result<()> {
        self.unlisted.take_if(|unlisted| *unlisted == id && flags != Flags::IN);
        let flags = if self.unlisted == Some(id) { Flags::empty() } else { flags };
        if interest.0 == flags {
            return Ok(());
        }
        match (interest.0.is_empty(), flags.is_empty()) {
            (true, _) => epoll::add(&self.epoll, socket, EventData::new_u64(id), flags)?,
            (_, true) => epoll::delete(&self.epoll, socket)?,
            _ => epoll::modify(&self.epoll, socket, EventData::new_u64(id), flags)?,
        }
        interest.0 = flags;
        self.hot.1 = 0;
        Ok(())
    }

    pub fn deregister(&mut self, socket: impl AsFd, interest: &mut Interest) {
        let _ = self.register(0, socket, interest, Flags::empty());
    }

    /// The socket to read without [asking](Self::ask), if there is one.
    #[inline]
    pub fn hot(&self) -> Option<u64> {
        self.unlisted.or((self.hot.1 >= STREAK).then_some(self.hot.0))
    }

    /// The hot socket had data. If it is to leave the set, it does when it is next registered.
    #[inline]
    pub fn count_hit(&mut self, id: u64) {
        self.hits = self.hits.saturating_add(1);
        self.unlisted = (self.hits >= UNLIST_AFTER).then_some(id);
    }

    /// Whether epoll is due to be asked about the other sockets.
    #[inline]
    pub fn is_due(&mut self, now: Duration) -> bool {
        self.due.1 = self.due.1.saturating_sub(1);
        self.due.1 == 0 || now >= self.due.0
    }

    /// Makes the next poll ask. A socket that it returns must be registered again.
    pub fn relist(&mut self) -> Option<u64> {
        self.hits = 0;
        self.due.1 = 0;
        self.unlisted.take()
    }

    /// Finds the sockets that are ready, for [`Poller::next`].
    pub fn ask(&mut self, now: Duration) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); BURST];
        let found = match epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
            Ok((found, _)) => found,
            Err(Errno::INTR) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        self.events.extend(found.iter().rev().map(|event| (event.data.u64(), event.flags)));
        self.due = (now + EPOLL_INTERVAL, EPOLL_INTERVAL_POLLS);
        self.hot = match self.events[..] {
            [] => self.hot,
            [only] if only == (self.hot.0, Flags::IN) => (only.0, self.hot.1.saturating_add(1)),
            [(id, _), ..] => (id, 0),
        };
        Ok(())
    }

    #[inline]
    pub fn next(&mut self) -> Option<(u64, Flags)> {
        self.events.pop()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
