//! `rpoll`, `rselect` and `repoll`, which take the kernel's descriptors too.

use std::ffi::{c_long, c_short};
use std::mem::MaybeUninit;
use std::slice;
use std::time::{Duration, Instant};

use libc::{FD_SETSIZE, POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI};
use libc::{epoll_event, fd_set, nfds_t, pollfd, timeval};

use super::calls::minus_one_or;
use super::process::descriptors;
use super::wait::{holding, kernel_poll, until_ready};
use crate::c::*;
use crate::require;

/// For each of `select`'s sets: what it asks of `poll`, and the answers that it counts.
const SETS: [(c_short, c_short); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

fn milliseconds(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

fn poll(fds: &mut [pollfd], timeout: Option<Duration>) -> Result<usize> {
    if shielded(|| Ok(fds.iter().all(|it| descriptors().socket(it.fd).is_err())))? {
        return kernel_poll(fds, timeout);
    }
    until_ready(timeout, |others, bell| {
        for entry in fds.iter_mut() {
            let socket = descriptors().socket(entry.fd).ok();
            let ready = socket.as_ref().map_or(0, |socket| socket.readiness(bell).0);
            entry.revents = ready & (entry.events | POLLERR | POLLHUP | POLLNVAL);
            others.push(pollfd { fd: if socket.is_some() { -1 } else { entry.fd }, ..*entry });
        }
        if others.iter().any(|it| it.fd >= 0) && kernel_poll(others, Some(Duration::ZERO))? > 0 {
            for (entry, other) in fds.iter_mut().zip(others) {
                entry.revents |= other.revents;
            }
        }
        Ok(fds.iter().filter(|it| it.revents != 0).count())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rpoll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    let fds = match count {
        0 => Ok(&mut [][..]),
        _ if fds.is_null() => Err(Errno::FAULT),
        // SAFETY: the contract covers `fds`.
        _ => Ok(unsafe { slice::from_raw_parts_mut(fds, count as usize) }),
    };
    minus_one_or(fds.and_then(|fds| poll(fds, milliseconds(timeout))).map(|it| it as c_int))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    // SAFETY: the contract covers the sets and `timeout`.
    minus_one_or(unsafe { select(count, [read, write, except], timeout.as_mut()) })
}

unsafe fn select(
    count: c_int,
    sets: [*mut fd_set; 3],
    limit: Option<&mut timeval>,
) -> Result<c_int> {
    require(
        count >= 0 && limit.as_ref().is_none_or(|it| it.tv_sec | it.tv_usec >= 0),
        Errno::INVAL,
    )?;
    let timeout = limit
        .as_ref()
        .map(|it| Duration::from_secs(it.tv_sec as u64) + Duration::from_micros(it.tv_usec as u64));
    let sets = sets.into_iter().zip(SETS).filter(|(set, _)| !set.is_null());
    let (mut fds, mut len) = ([pollfd { fd: -1, events: 0, revents: 0 }; FD_SETSIZE], 0);
    for fd in 0..count.min(FD_SETSIZE as c_int) {
        // SAFETY: the contract covers the sets, and `fd` is within one.
        let asked = sets.clone().filter(|&(set, _)| unsafe { libc::FD_ISSET(fd, set) });
        fds[len] = pollfd { fd, events: asked.map(|(_, (event, _))| event).sum(), revents: 0 };
        len += usize::from(fds[len].events != 0);
    }
    let (fds, start) = (&mut fds[..len], Instant::now());
    let left = || timeout.map(|it| it.saturating_sub(start.elapsed()));
    let counts = |entry: &pollfd, (event, answers): (c_short, c_short)| {
        entry.events & event != 0 && entry.revents & answers != 0
    };
    // `poll` reports a hang-up that no set has asked about. Such a descriptor is passed over.
    while poll(fds, left())? > 0 {
        require(fds.iter().all(|it| it.revents & POLLNVAL == 0), Errno::BADF)?;
        if fds.iter().any(|entry| SETS.into_iter().any(|set| counts(entry, set))) {
            break;
        }
        for entry in fds.iter_mut().filter(|it| it.revents != 0) {
            entry.fd = -1;
        }
    }
    let mut ready = 0;
    for (set, flags) in sets {
        // SAFETY: the contract covers the sets, and each descriptor came from one.
        unsafe {
            (0..count.min(FD_SETSIZE as c_int)).for_each(|fd| libc::FD_CLR(fd, set));
            for entry in fds.iter().filter(|entry| counts(entry, flags)) {
                libc::FD_SET(entry.fd, set);
                ready += 1;
            }
        }
    }
    if let (Some(limit), Some(left)) = (limit, left()) {
        *limit = timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros().into() };
    }
    Ok(ready)
}

#[unsafe(no_mangle)]
extern "C" fn repoll_create(_flags: c_int) -> c_int {
    minus_one_or(shielded(|| descriptors().create_epoll()))
}

// librspreload replaces the C library's epoll functions with these, so they make the system calls.

#[unsafe(no_mangle)]
unsafe extern "C" fn repoll_ctl(
    set: c_int,
    op: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    minus_one_or_zero(shielded(|| {
        let epoll = descriptors().epoll(set)?;
        // SAFETY: the contract covers `event`.
        unsafe {
            match descriptors().socket(fd) {
                Ok(socket) if op == libc::EPOLL_CTL_DEL => {
                    epoll.control(op, &socket, epoll_event { events: 0, u64: 0 })
                }
                Ok(socket) => epoll.control(op, &socket, input(event)?),
                Err(_) => {
                    let [set, op, fd] = [set, op, fd].map(c_long::from);
                    let status = libc::syscall(libc::SYS_epoll_ctl, set, op, fd, event);
                    if status == 0 { Ok(()) } else { Err(last_errno()) }
                }
            }
        }
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn repoll_wait(
    set: c_int,
    events: *mut MaybeUninit<epoll_event>,
    room: c_int,
    timeout: c_int,
) -> c_int {
    if events.is_null() || room <= 0 {
        return minus_one_or(Err(Errno::INVAL));
    }
    // SAFETY: the contract covers `events`.
    let events = unsafe { slice::from_raw_parts_mut(events, room as usize) };
    let kernel = |into: &mut [MaybeUninit<epoll_event>]| {
        let (set, none): (c_long, c_long) = (set.into(), 0);
        // SAFETY: the kernel writes no more entries than there are.
        let count = unsafe {
            libc::syscall(
                libc::SYS_epoll_pwait,
                set,
                into.as_mut_ptr(),
                into.len(),
                none,
                none,
                none,
            )
        };
        count.try_into().unwrap_or(0)
    };
    let count = descriptors().epoll(set).and_then(|epoll| {
        holding(epoll, |epoll| {
            until_ready(milliseconds(timeout), |others, bell| {
                others.push(pollfd { fd: set, events: POLLIN, revents: 0 });
                Ok(epoll.collect(events, bell, kernel))
            })
        })
    });
    minus_one_or(count.map(|it| it as c_int))
}
