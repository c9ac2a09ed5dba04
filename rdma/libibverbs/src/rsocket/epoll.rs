//! The rsockets of an epoll set. Its other descriptors are in a set of the kernel's.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use libc::{EPOLLERR, EPOLLET, EPOLLHUP, EPOLLONESHOT};
use rustix::io::Errno;

use super::bell::{Bell, Waiters, lock};
use super::socket::Socket;
use crate::Result;

#[derive(Default)]
pub struct Epoll {
    set: Mutex<(VecDeque<Member>, Waiters)>,
    is_kernel_first: AtomicBool,
}

struct Member {
    socket: Weak<Socket>,
    interest: epoll_event,
    /// The socket's count of changes when it was last reported.
    reported: Option<u64>,
}

impl Epoll {
    pub fn control(&self, op: c_int, socket: &Arc<Socket>, interest: epoll_event) -> Result<()> {
        let (members, waiters) = &mut *lock(&self.set);
        let member = Member { socket: Arc::downgrade(socket), interest, reported: None };
        match (op, members.iter().position(|it| it.socket.ptr_eq(&member.socket))) {
            (EPOLL_CTL_ADD, None) => members.push_back(member),
            (EPOLL_CTL_ADD, Some(_)) => return Err(Errno::EXIST),
            (EPOLL_CTL_MOD, Some(index)) => members[index] = member,
            (EPOLL_CTL_DEL, Some(index)) => drop(members.remove(index)),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => return Err(Errno::NOENT),
            _ => return Err(Errno::INVAL),
        }
        waiters.wake();
        Ok(())
    }

    /// Fills the start of `events`, with `kernel` doing the same for the other descriptors. The two
    /// kinds take turns to go first, as do the members, so that a short array starves none.
    pub fn collect(
        &self,
        events: &mut [MaybeUninit<epoll_event>],
        bell: Option<&Bell>,
        kernel: impl Fn(&mut [MaybeUninit<epoll_event>]) -> usize,
    ) -> usize {
        let is_kernel_first = self.is_kernel_first.fetch_not(Relaxed);
        let mut count = if is_kernel_first { kernel(events) } else { 0 };
        let (members, waiters) = &mut *lock(&self.set);
        waiters.add(bell);
        for _ in 0..members.len() {
            let Some(slot) = events.get_mut(count) else { break };
            let Some(mut member) = members.pop_front() else { break };
            let Some(socket) = member.socket.upgrade() else { continue };
            if let Some(event) = member.check(&socket, bell) {
                slot.write(event);
                count += 1;
            }
            members.push_back(member);
        }
        if !is_kernel_first && count < events.len() {
            count += kernel(&mut events[count..]);
        }
        count
    }
}

impl Member {
    /// `poll`'s flags have the values of epoll's.
    fn check(&mut self, socket: &Socket, bell: Option<&Bell>) -> Option<epoll_event> {
        let wanted = self.interest.events as c_int;
        if wanted & EPOLLONESHOT != 0 && self.reported.is_some() {
            return None;
        }
        let (ready, changes) = socket.readiness(bell);
        let events = c_int::from(ready) & (wanted | EPOLLERR | EPOLLHUP);
        if events == 0 || (wanted & EPOLLET != 0 && self.reported == Some(changes)) {
            return None;
        }
        self.reported = Some(changes);
        Some(epoll_event { events: events as u32, ..self.interest })
    }
}
