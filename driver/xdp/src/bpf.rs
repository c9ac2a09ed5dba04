//! The `bpf` commands that attaching a program takes.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE: u32 = 2;
const PROGRAM_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const LINK_DETACH: u32 = 34;

const MAP_OF_SOCKETS: u32 = 17;
const PROGRAM_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const HAS_FRAGMENTS: u32 = 1 << 5;
const BOUND_TO_DEVICE: u32 = 1 << 6;

/// The start of `union bpf_attr` for loading a program.
#[repr(C)]
struct Load {
    kind: u32,
    len: u32,
    instructions: u64,
    licence: u64,
    log_and_version: [u32; 5],
    flags: u32,
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
}

/// An empty map from Rx queue numbers to sockets.
pub(super) fn socket_map(queues: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attributes hold no pointers.
    unsafe { create(MAP_CREATE, &[MAP_OF_SOCKETS, 4, 4, queues]) }
}

/// `map` is a [`socket_map`].
pub(super) fn insert(map: &OwnedFd, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
    let socket = socket.as_raw_fd();
    let update = [map.as_raw_fd() as u64, address(&raw const queue), address(&raw const socket), 0];
    // SAFETY: the key and value are the four bytes that the map was made for.
    unsafe { call(MAP_UPDATE, &update) }.map(drop)
}

/// `fragments` declares that the program can bear frames that span several buffers. One that
/// is `bound_to` an interface can call its driver's functions.
pub(super) fn load(
    instructions: &[u64],
    fragments: bool,
    bound_to: Option<u32>,
) -> io::Result<OwnedFd> {
    let load = Load {
        kind: PROGRAM_XDP,
        len: instructions.len() as u32,
        instructions: address(instructions.as_ptr()),
        // The kernel's name for MIT. It allows kfuncs only under a licence that it knows suits the GPL.
        licence: address(c"Dual MIT/GPL".as_ptr()),
        log_and_version: [0; 5],
        flags: if fragments { HAS_FRAGMENTS } else { 0 } | bound_to.map_or(0, |_| BOUND_TO_DEVICE),
        name: *b"enara\0\0\0\0\0\0\0\0\0\0\0",
        interface: bound_to.unwrap_or(0),
        attach_type: ATTACH_XDP,
    };
    // SAFETY: both pointers are to live data of the length that the kernel reads.
    unsafe { create(PROGRAM_LOAD, &load) }
}

/// The program stays attached for as long as the result is open, and so no longer than the process.
pub(super) fn attach(program: &OwnedFd, interface: u32, flags: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attributes hold no pointers.
    unsafe { create(LINK_CREATE, &[program.as_raw_fd() as u32, interface, ATTACH_XDP, flags]) }
}

/// Undoes [`attach`], whatever other process has `link` open.
pub(super) fn detach(link: &OwnedFd) -> io::Result<()> {
    // SAFETY: the attributes hold no pointers.
    unsafe { call(LINK_DETACH, &[link.as_raw_fd() as u32]) }.map(drop)
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// # Safety
/// As for [`call`], and `command` returns a new descriptor.
unsafe fn create<T>(command: u32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: as the caller guarantees.
    unsafe { Ok(OwnedFd::from_raw_fd(call(command, attributes)?)) }
}

/// # Safety
/// `attributes` suit `command`, and every address in them is valid.
unsafe fn call<T>(command: u32, attributes: &T) -> io::Result<i32> {
    // SAFETY: as the caller guarantees.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
