//! The functions that programs call.
//!
//! All of them have the same safety contract, which is their manual's: each pointer is null, or is
//! what its type says, and an object came from this library and has not been destroyed. Comments call
//! this "the contract", and the private functions here require it too. Objects are reached through raw pointers, as the
//! program and its other threads have them too.

#![expect(unsafe_code, reason = "follows the pointers of C programs")]

/// Defines functions that fail with `EOPNOTSUPP`. They ignore their arguments, as C lets a callee do.
macro_rules! refuse {
    ($($type:ty = $answer:expr => $($name:ident)+;)+) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            set_errno(Errno::OPNOTSUPP);
            $answer
        }
    )+)+};
}

mod address;
mod builder;
mod cm;
mod completion;
mod device;
mod memory;
mod names;
mod paths;
mod post;
mod qp;
mod rsocket;
mod unsupported;
mod vendors;
mod windows;

use std::ffi::{c_int, c_void};

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use enara_rdma_abi::{ibv_cq, ibv_pd, ibv_qp, ibv_srq};
use rustix::io::Errno;

use crate::adapter::{Adapter, Handle, Notice, Shard, Token, shard_of};
use crate::{Result, runtime};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    /// Cancelling a thread unwinds out of it.
    fn read(fd: c_int, into: *mut c_void, len: usize) -> isize;
}

/// Keeps a panic from reaching C, and `pthread_cancel` from ending the thread halfway through.
#[inline]
fn shielded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Errno::IO));
    pthread_setcancelstate(state, &mut state);
    outcome
}

#[inline]
fn call<T>(work: impl FnOnce(&mut Adapter) -> Result<T>) -> Result<T> {
    shielded(|| runtime::with(work))
}

/// A call that needs only the shard of a queue pair or SRQ.
#[inline]
fn call_on<T>(queue: Handle, work: impl FnOnce(&mut Shard) -> Result<T>) -> Result<T> {
    shielded(|| runtime::with_shard(shard_of(queue), work))
}

/// Destroys an object once its events are acknowledged, and frees its struct.
unsafe fn destroy<T>(object: *mut T, work: impl FnMut(&mut Adapter) -> Result<()>) -> Result<()> {
    // SAFETY: the contract covers `object`.
    unsafe { shielded(|| runtime::once_acknowledged(work)).map(|()| drop(Box::from_raw(object))) }
}

/// Allocates an object's struct, and frees it again if `work` cannot make the object.
fn create<T: Default>(work: impl FnOnce(Token) -> Result<T>) -> Result<*mut T> {
    let object = Box::into_raw(Box::<T>::default());
    // SAFETY: it was just allocated, and the program has not been given it.
    let made =
        work(object.expose_provenance()).inspect_err(|_| drop(unsafe { Box::from_raw(object) }))?;
    // SAFETY: as above.
    unsafe { *object = made };
    Ok(object)
}

/// Takes the next event of a channel, and has `convert` translate it. Like the system's libraries it
/// waits in `read`, so signals, `O_NONBLOCK` and `pthread_cancel` do what programs expect. For the
/// last of those, callers are `"C-unwind"` and hold nothing that needs dropping.
fn next_event<T>(
    channel: Handle,
    convert: impl Fn(&mut Adapter, Notice) -> Result<T> + Copy,
) -> Result<T> {
    loop {
        let fd = call(|adapter| adapter.channel_fd(channel))?;
        let mut count = 0_u64;
        // SAFETY: `count` has room for the bytes that are asked for.
        if unsafe { read(fd, (&raw mut count).cast(), size_of_val(&count)) } < 0 {
            return Err(last_errno());
        }
        let take = |adapter: &mut Adapter| {
            adapter.take_event(channel)?.map(|it| convert(adapter, it)).transpose()
        };
        if let Some(event) = call(take)? {
            return Ok(event);
        }
    }
}

/// A struct that stands for one of the adapter's objects.
trait Object {
    unsafe fn handle(this: *const Self) -> Handle;
}

macro_rules! objects {
    ($($type:ty),+) => {$(
        impl Object for $type {
            unsafe fn handle(this: *const Self) -> Handle {
                // SAFETY: the caller has checked for null, and the contract gives the rest.
                unsafe { (*this).handle }
            }
        }
    )+};
}

objects!(ibv_pd, ibv_cq, ibv_qp, ibv_srq);

#[inline]
unsafe fn handle<T: Object>(object: *const T) -> Result<Handle> {
    // SAFETY: the contract covers `object`.
    unsafe { if object.is_null() { Err(Errno::INVAL) } else { Ok(T::handle(object)) } }
}

fn from_token<T>(token: Token) -> *mut T {
    ptr::with_exposed_provenance_mut(token)
}

/// An argument that is passed in.
unsafe fn input<T: Copy>(argument: *const T) -> Result<T> {
    // SAFETY: the contract covers `argument`.
    unsafe { argument.as_ref().copied().ok_or(Errno::INVAL) }
}

/// An argument that is passed out.
unsafe fn output<T>(argument: *mut T, value: T) -> Result<()> {
    // SAFETY: the contract covers `argument`.
    unsafe { ptr::NonNull::new(argument).map(|argument| argument.write(value)).ok_or(Errno::INVAL) }
}

/// As [`output`], for a struct that may be longer or shorter in the program's headers.
unsafe fn output_sized<T>(argument: *mut T, size: usize, value: T) -> Result<()> {
    crate::require(!argument.is_null(), Errno::INVAL)?;
    // SAFETY: the contract covers `argument`.
    unsafe {
        argument.cast::<u8>().write_bytes(0, size);
        argument.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
        Ok(())
    }
}

/// An array that may be null if it is empty.
#[inline]
unsafe fn array<'a, T>(start: *const T, len: impl TryInto<usize>) -> Result<&'a [T]> {
    // SAFETY: the contract covers `start`.
    unsafe {
        match len.try_into() {
            Ok(0) => Ok(&[]),
            Ok(len) if !start.is_null() => Ok(std::slice::from_raw_parts(start, len)),
            _ => Err(Errno::INVAL),
        }
    }
}

// The three ways of failing. Each sets errno too.

#[inline]
fn errno_or_zero(outcome: Result<()>) -> c_int {
    outcome.map_or_else(set_errno, |()| 0)
}

fn minus_one_or_zero(outcome: Result<()>) -> c_int {
    -errno_or_zero(outcome).signum()
}

fn null_or<T, U>(outcome: Result<*mut T>) -> *mut U {
    outcome.map_err(set_errno).map_or(ptr::null_mut(), <*mut T>::cast)
}

#[cold]
fn set_errno(errno: Errno) -> c_int {
    // SAFETY: it is this thread's own errno.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    errno.raw_os_error()
}

/// What a call that returned null or -1 left in errno.
fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}
