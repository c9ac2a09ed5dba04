//! Keeps the engine's own sockets the kernel's.
//!
//! librspreload replaces `socket` for the whole process. It would call `rsocket` for the engine's
//! sockets, under the adapter's lock. A hidden `socket` binds every use in this library, the
//! standard library's too, to the system call. librspreload passes on the other calls on those.

use std::arch::global_asm;
use std::ffi::{c_int, c_long};

extern "C" fn kernel_socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    let [domain, kind, protocol] = [domain, kind, protocol].map(c_long::from);
    // SAFETY: neither takes a pointer.
    unsafe {
        // librspreload's `bind` and `connect` crash until `socket` or this has initialised it.
        libc::fcntl(-1, libc::F_GETFD);
        libc::syscall(libc::SYS_socket, domain, kind, protocol) as c_int
    }
}

macro_rules! define_socket {
    ($jump:literal) => {
        global_asm!(
            ".pushsection .text.socket, \"ax\"",
            ".balign 4",
            ".globl socket",
            ".hidden socket",
            ".type socket, %function",
            concat!("socket: ", $jump, " {}"),
            ".popsection",
            sym kernel_socket,
        );
    };
}

#[cfg(target_arch = "x86_64")]
define_socket!("jmp");
#[cfg(target_arch = "aarch64")]
define_socket!("b");
