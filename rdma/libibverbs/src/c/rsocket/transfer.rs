//! The calls that send and receive.

use std::slice;

use libc::{MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use libc::{iovec, msghdr, sockaddr, socklen_t};

use super::calls::{minus_one_or, sleeping_on};
use super::wait::until_done;
use crate::c::*;
use crate::require;
use crate::rsocket::Bell;

fn total_len(pieces: &[iovec]) -> Result<usize> {
    pieces.iter().try_fold(0_usize, |sum, piece| {
        require(piece.iov_len == 0 || !piece.iov_base.is_null(), Errno::FAULT)?;
        sum.checked_add(piece.iov_len).filter(|&it| it <= isize::MAX as usize).ok_or(Errno::INVAL)
    })
}

/// The pieces that are not empty after the first `done` bytes.
fn rest(pieces: &[iovec], mut done: usize) -> impl Iterator<Item = (*mut c_void, usize)> {
    pieces.iter().filter_map(move |piece| {
        let skipped = done.min(piece.iov_len);
        done -= skipped;
        let len = piece.iov_len - skipped;
        (len > 0).then(|| (piece.iov_base.wrapping_byte_add(skipped), len))
    })
}

/// Repeats `step`, which is told how much is done, until it has moved `least` bytes or it moves none.
/// A failure after some progress is left for the next call.
fn transfer(
    least: usize,
    blocks: bool,
    mut step: impl FnMut(usize, Option<&Bell>) -> Result<usize>,
) -> Result<isize> {
    let mut done = 0;
    loop {
        match until_done(blocks, |bell| step(done, bell)) {
            Ok(len) if len > 0 && done + len < least => done += len,
            Ok(len) => return Ok((done + len) as isize),
            Err(errno) if done == 0 => return Err(errno),
            Err(_) => return Ok(done as isize),
        }
    }
}

unsafe fn send(fd: c_int, pieces: &[iovec], flags: c_int) -> Result<isize> {
    require(flags & MSG_OOB == 0, Errno::OPNOTSUPP)?;
    let len = total_len(pieces)?;
    sleeping_on(fd, |socket, blocks| {
        if len == 0 {
            return Ok(0);
        }
        transfer(len, blocks && flags & MSG_DONTWAIT == 0, |done, bell| {
            // SAFETY: the contract covers each piece, and none that is left is null.
            let borrow =
                |(at, len): (*mut c_void, _)| unsafe { slice::from_raw_parts(at.cast(), len) };
            socket.write(rest(pieces, done).map(borrow), bell)
        })
    })
}

unsafe fn receive(fd: c_int, pieces: &[iovec], flags: c_int) -> Result<isize> {
    require(flags & (MSG_OOB | MSG_TRUNC | libc::MSG_ERRQUEUE) == 0, Errno::OPNOTSUPP)?;
    let (len, peeks) = (total_len(pieces)?, flags & MSG_PEEK != 0);
    let least = if flags & MSG_WAITALL != 0 && !peeks { len } else { 0 };
    sleeping_on(fd, |socket, blocks| {
        if len == 0 {
            return Ok(0);
        }
        transfer(least, blocks && flags & MSG_DONTWAIT == 0, |done, bell| {
            let borrow = |(at, len): (*mut c_void, _)| {
                // SAFETY: the contract covers each piece, and they are borrowed one at a time.
                unsafe { slice::from_raw_parts_mut(at.cast(), len) }
            };
            socket.read(rest(pieces, done).map(borrow), peeks, bell)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsend(fd: c_int, from: *mut c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: the contract covers `from`.
    minus_one_or(unsafe { send(fd, &[iovec { iov_base: from, iov_len: len }], flags) })
}

/// As on a TCP socket, the address is ignored.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsendto(
    fd: c_int,
    from: *mut c_void,
    len: usize,
    flags: c_int,
    _address: *const sockaddr,
    _address_len: socklen_t,
) -> isize {
    // SAFETY: the contract covers `from`.
    minus_one_or(unsafe { send(fd, &[iovec { iov_base: from, iov_len: len }], flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the contract covers `message`.
    minus_one_or(unsafe {
        input(message).and_then(|message| {
            require(message.msg_controllen == 0, Errno::OPNOTSUPP)?;
            send(fd, array(message.msg_iov, message.msg_iovlen)?, flags)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rwrite(fd: c_int, from: *mut c_void, len: usize) -> isize {
    // SAFETY: the contract covers `from`.
    unsafe { rsend(fd, from, len, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rwritev(fd: c_int, pieces: *const iovec, count: c_int) -> isize {
    // SAFETY: the contract covers `pieces`.
    minus_one_or(unsafe { array(pieces, count).and_then(|pieces| send(fd, pieces, 0)) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecv(fd: c_int, into: *mut c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: the contract covers `into`.
    minus_one_or(unsafe { receive(fd, &[iovec { iov_base: into, iov_len: len }], flags) })
}

/// As on a TCP socket, no address is given.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecvfrom(
    fd: c_int,
    into: *mut c_void,
    len: usize,
    flags: c_int,
    _address: *mut sockaddr,
    address_len: *mut socklen_t,
) -> isize {
    // SAFETY: the contract covers `into` and `address_len`.
    minus_one_or(unsafe {
        let received = receive(fd, &[iovec { iov_base: into, iov_len: len }], flags);
        received.inspect(|_| _ = output(address_len, 0))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the contract covers `message`.
    minus_one_or(unsafe {
        input(message).and_then(|given| {
            let len = receive(fd, array(given.msg_iov, given.msg_iovlen)?, flags)?;
            (*message).msg_namelen = 0;
            (*message).msg_controllen = 0;
            (*message).msg_flags = 0;
            Ok(len)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rread(fd: c_int, into: *mut c_void, len: usize) -> isize {
    // SAFETY: the contract covers `into`.
    unsafe { rrecv(fd, into, len, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rreadv(fd: c_int, pieces: *const iovec, count: c_int) -> isize {
    // SAFETY: the contract covers `pieces`.
    minus_one_or(unsafe { array(pieces, count).and_then(|pieces| receive(fd, pieces, 0)) })
}
