//! The XDP program that sends frames to our sockets, or leaves them to the kernel.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use enara_base::XdpMode;

use crate::bpf;
use crate::interface::Interface;
use crate::socket::{CHUNK_ROOM, SocketHandle};

/// The destination ports to take. With none, everything is taken.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// UDP ports.
    pub udp: Vec<RangeInclusive<u16>>,
    /// TCP ports.
    pub tcp: Vec<RangeInclusive<u16>>,
}

impl Filter {
    /// The most ranges in a filter, which is searched in order for each frame.
    pub const MAX_RANGES: usize = 256;

    /// Whether nothing is left to the kernel.
    pub fn takes_everything(&self) -> bool {
        self.udp.is_empty() && self.tcp.is_empty()
    }

    /// Whether UDP for this port is taken.
    pub fn takes_udp(&self, port: u16) -> bool {
        self.takes_everything() || self.udp.iter().any(|range| range.contains(&port))
    }

    /// Whether TCP for this port is taken.
    pub fn takes_tcp(&self, port: u16) -> bool {
        self.takes_everything() || self.tcp.iter().any(|range| range.contains(&port))
    }
}

/// An attached program. Dropping it, or the death of the process, detaches it.
#[derive(Debug)]
pub struct Program {
    link: OwnedFd,
    map: OwnedFd,
}

impl Program {
    /// Attaches a program that leaves every frame to the kernel, until [`Program::feed`].
    pub fn attach(interface: &Interface, filter: &Filter, mode: XdpMode) -> io::Result<Self> {
        let map = bpf::socket_map(interface.rx_queues as u32)?;
        let may_be_split = interface.mtu + VLAN_FRAME > CHUNK_ROOM - DRIVER_TAILROOM;
        let program = bpf::load(&assemble(filter, &map), may_be_split)?;
        let flags = match mode {
            XdpMode::Native => 1 << 2,
            _ => 1 << 1,
        };
        bpf::attach(&program, interface.index, flags).map(|link| Self { link, map })
    }

    /// Sends what the filter takes from Rx queue `n` to `sockets[n]`, which should have buffers.
    pub fn feed(&self, sockets: &[SocketHandle]) -> io::Result<()> {
        (0..).zip(sockets).try_for_each(|(queue, it)| bpf::insert(&self.map, queue, it.as_fd()))
    }
}

impl Drop for Program {
    /// Closing the link is not enough, as a forked child may have it open too.
    fn drop(&mut self) {
        let _ = bpf::detach(&self.link);
    }
}

/// An Ethernet header with a tag, and what drivers keep at the end of a page.
const VLAN_FRAME: usize = 18;
const DRIVER_TAILROOM: usize = 384;

// Instruction classes and operations, from the kernel's eBPF instruction set (RFC 9669).
const LOAD_8: u8 = 0x71;
const LOAD_16: u8 = 0x69;
const LOAD_32: u8 = 0x61;
const LOAD_MAP: u8 = 0x18;
const MOVE: u8 = 0xb7;
const ADD: u8 = 0x07;
const FROM_BIG_ENDIAN: u8 = 0xdc;
const JUMP: u8 = 0x05;
const IF_EQUAL: u8 = 0x15;
const IF_UNEQUAL: u8 = 0x55;
const IF_ANY_BIT: u8 = 0x45;
const IF_ABOVE: u8 = 0x25;
const IF_BELOW: u8 = 0xa5;
const IF_AT_MOST: u8 = 0xb5;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
/// Takes the operand from a register and not from the instruction.
const REGISTER: u8 = 0x08;

const REDIRECT_MAP: i32 = 51;
const XDP_PASS: i32 = 2;

// Registers. The context arrives in the first argument register.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const DATA: u8 = 2;
const END: u8 = 3;
const SCRATCH: u8 = 4;
const PROTOCOL: u8 = 5;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Network,
    Ipv6,
    Ports,
    Tcp,
    Take,
    Leave,
}

fn assemble(filter: &Filter, map: &OwnedFd) -> Vec<u64> {
    let mut code = Assembler::default();
    if !filter.takes_everything() {
        code.find_port();
        code.jump(IF_UNEQUAL, PROTOCOL, libc::IPPROTO_UDP, Label::Tcp);
        code.take_ports(&filter.udp);
        code.place(Label::Tcp);
        code.jump(IF_UNEQUAL, PROTOCOL, libc::IPPROTO_TCP, Label::Leave);
        code.take_ports(&filter.tcp);
        code.place(Label::Leave);
        code.emit(MOVE, RESULT, 0, 0, XDP_PASS);
        code.emit(EXIT, 0, 0, 0, 0);
    }
    code.place(Label::Take);
    code.emit(LOAD_32, 2, CONTEXT, 16, 0); // The Rx queue's number.
    code.emit(LOAD_MAP, 1, 1, 0, map.as_raw_fd());
    code.emit(0, 0, 0, 0, 0); // The upper half of that load.
    code.emit(MOVE, 3, 0, 0, XDP_PASS); // For a queue with no socket.
    code.emit(CALL, 0, 0, 0, REDIRECT_MAP);
    code.emit(EXIT, 0, 0, 0, 0);
    code.instructions
}

/// Instructions whose jumps all go forward.
#[derive(Default)]
struct Assembler {
    instructions: Vec<u64>,
    unresolved: Vec<(usize, Label)>,
}

impl Assembler {
    /// Leaves the transport in `PROTOCOL` and the destination port in `SCRATCH`. Frames with no
    /// port in the usual place go to the kernel, and so do fragments, which it must get all of.
    fn find_port(&mut self) {
        let wire = |value: u16| i32::from(value.to_be());
        self.emit(LOAD_32, DATA, CONTEXT, 0, 0);
        self.emit(LOAD_32, END, CONTEXT, 4, 0);
        // A tag with VLAN id 0 only carries a priority, and 802.1Q takes its frame as untagged.
        self.require(14 + 4);
        self.emit(LOAD_16, SCRATCH, DATA, 12, 0);
        self.jump(IF_UNEQUAL, SCRATCH, wire(0x8100), Label::Network);
        self.emit(LOAD_16, SCRATCH, DATA, 14, 0);
        self.jump(IF_ANY_BIT, SCRATCH, wire(0x0fff), Label::Leave);
        self.emit(ADD, DATA, 0, 0, 4);

        self.place(Label::Network);
        self.require(14 + 20);
        self.emit(LOAD_16, SCRATCH, DATA, 12, 0);
        self.jump(IF_EQUAL, SCRATCH, wire(0x86dd), Label::Ipv6);
        self.jump(IF_UNEQUAL, SCRATCH, wire(0x0800), Label::Leave);
        self.emit(LOAD_16, SCRATCH, DATA, 14 + 6, 0);
        self.jump(IF_ANY_BIT, SCRATCH, wire(0x3fff), Label::Leave);
        self.emit(LOAD_8, PROTOCOL, DATA, 14 + 9, 0);
        self.emit(LOAD_8, SCRATCH, DATA, 14, 0);
        // The header's length, a bit at a time: adding a variable to a pointer needs CAP_PERFMON.
        for words in [1, 2, 4, 8] {
            self.emit(IF_ANY_BIT, SCRATCH, 0, 1, words);
            self.emit(JUMP, 0, 0, 1, 0);
            self.emit(ADD, DATA, 0, 0, words * 4);
        }
        self.jump(JUMP, 0, 0, Label::Ports);

        self.place(Label::Ipv6);
        self.emit(LOAD_8, PROTOCOL, DATA, 14 + 6, 0);
        self.emit(ADD, DATA, 0, 0, 40);

        self.place(Label::Ports);
        self.require(14 + 4);
        self.emit(LOAD_16, SCRATCH, DATA, 14 + 2, 0);
        self.emit(FROM_BIG_ENDIAN, SCRATCH, 0, 0, 16);
    }

    fn take_ports(&mut self, ranges: &[RangeInclusive<u16>]) {
        for range in ranges {
            self.emit(IF_BELOW, SCRATCH, 0, 1, (*range.start()).into());
            self.jump(IF_AT_MOST, SCRATCH, (*range.end()).into(), Label::Take);
        }
        self.jump(JUMP, 0, 0, Label::Leave);
    }

    /// Leaves a frame to the kernel unless it has `len` bytes from `DATA`.
    fn require(&mut self, len: i32) {
        self.emit(MOVE | REGISTER, SCRATCH, DATA, 0, 0);
        self.emit(ADD, SCRATCH, 0, 0, len);
        self.unresolved.push((self.instructions.len(), Label::Leave));
        self.emit(IF_ABOVE | REGISTER, SCRATCH, END, 0, 0);
    }

    fn jump(&mut self, condition: u8, register: u8, value: i32, to: Label) {
        self.unresolved.push((self.instructions.len(), to));
        self.emit(condition, register, 0, 0, value);
    }

    fn place(&mut self, label: Label) {
        let here = self.instructions.len();
        for (from, _) in self.unresolved.extract_if(.., |(_, to)| *to == label) {
            self.instructions[from] |= ((here - from - 1) as u64) << 16;
        }
    }

    fn emit(&mut self, operation: u8, destination: u8, source: u8, offset: u16, value: i32) {
        let registers = u64::from(destination | source << 4);
        let value = u64::from(value.cast_unsigned());
        self.instructions
            .push(u64::from(operation) | registers << 8 | u64::from(offset) << 16 | value << 32);
    }
}
