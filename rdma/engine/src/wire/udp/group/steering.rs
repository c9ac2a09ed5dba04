//! The classic BPF program that picks a group's socket for each packet.

use std::io;
use std::os::fd::BorrowedFd;

use enara_base::sys::set_option;
use enara_rdma_proto::cm::{self, PortSpace};
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_H, BPF_JA, BPF_JEQ, BPF_JMP, BPF_LD, BPF_OR, BPF_RET, BPF_RSH,
    BPF_W, sock_filter,
};

/// The low bits of a queue pair number, which its block leaves free.
pub const BLOCK_BITS: u32 = 13;
pub const BLOCKS: u32 = 1 << (24 - BLOCK_BITS);

/// Offsets in a UDP payload: the BTH's destination QP, and fields of a CM message.
const DEST_QP: u32 = 4;
const ATTRIBUTE: u32 = 36;
const SIDR_REQUEST_ID: u32 = 44;
const RECEIVER_ID: u32 = 48;
const SERVICE_PORT: u32 = 58;

const REQ: u32 = 0x10;
const SIDR_REQ: u32 = 0x17;
const SIDR_REP: u32 = 0x18;

const TCP_FLAG: u32 = 1 << 16;
const UDP_FLAG: u32 = 1 << 17;

/// `struct sock_fprog`, with its padding set. Valgrind would report that in every program.
#[repr(C)]
struct Program {
    len: u16,
    padding: [u16; 3],
    filter: *const sock_filter,
}
const _: () = assert!(size_of::<Program>() == size_of::<libc::sock_fprog>());

/// What a packet is steered by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Key {
    /// The block of its destination QP or, in the CM, of the receiver's communication id.
    Block(u32),
    /// The rdma_cm port that a REQ or SIDR_REQ asks for.
    Port(PortSpace, u16),
}

impl Key {
    /// The number that the program computes for it.
    pub fn value(self) -> u32 {
        match self {
            Self::Block(block) => block,
            Self::Port(PortSpace::Tcp, port) => TCP_FLAG | u32::from(port),
            Self::Port(PortSpace::Udp, port) => UDP_FLAG | u32::from(port),
        }
    }
}

#[inline]
pub fn block_of(qp: u32) -> u32 {
    qp >> BLOCK_BITS
}

/// Steers each key's value to the socket with its index, and all else to `default`. The program
/// serves the whole `SO_REUSEPORT` group of `socket`, in which a socket's index is its order of binding.
pub fn attach(
    socket: BorrowedFd<'_>,
    table: impl Iterator<Item = (u32, u32)>,
    default: u32,
) -> io::Result<()> {
    let step = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let unless = |k, skip| sock_filter { jf: skip, ..step(BPF_JMP | BPF_JEQ, k) };
    let mut program = vec![
        step(BPF_LD | BPF_W | BPF_ABS, DEST_QP),
        step(BPF_ALU | BPF_AND, 0xff_ffff),
        unless(cm::QP, 14), // To the shift.
        step(BPF_LD | BPF_H | BPF_ABS, ATTRIBUTE),
        unless(REQ, 3),
        step(BPF_LD | BPF_H | BPF_ABS, SERVICE_PORT),
        step(BPF_ALU | BPF_OR, TCP_FLAG),
        step(BPF_JMP | BPF_JA, 10), // To the table.
        unless(SIDR_REQ, 3),
        step(BPF_LD | BPF_H | BPF_ABS, SERVICE_PORT),
        step(BPF_ALU | BPF_OR, UDP_FLAG),
        step(BPF_JMP | BPF_JA, 6), // To the table.
        unless(SIDR_REP, 2),
        step(BPF_LD | BPF_W | BPF_ABS, SIDR_REQUEST_ID),
        step(BPF_JMP | BPF_JA, 1),
        step(BPF_LD | BPF_W | BPF_ABS, RECEIVER_ID),
        step(BPF_ALU | BPF_AND, 0xff_ffff),
        step(BPF_ALU | BPF_RSH, BLOCK_BITS),
    ];
    for (value, index) in table.filter(|&(_, index)| index != default) {
        program.extend([unless(value, 1), step(BPF_RET, index)]);
    }
    program.push(step(BPF_RET, default));
    let len = program.len().try_into().map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
    let program = Program { len, padding: [0; 3], filter: program.as_ptr() };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}
