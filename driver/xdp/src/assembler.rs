//! Assembles eBPF.

// Instruction classes and operations, from the kernel's eBPF instruction set (RFC 9669).
pub(super) const LOAD_8: u8 = 0x71;
pub(super) const LOAD_16: u8 = 0x69;
pub(super) const LOAD_32: u8 = 0x61;
pub(super) const LOAD_MAP: u8 = 0x18;
pub(super) const STORE_32: u8 = 0x63;
pub(super) const STORE_CONSTANT_32: u8 = 0x62;
pub(super) const STORE_CONSTANT_64: u8 = 0x7a;
pub(super) const MOVE: u8 = 0xb7;
pub(super) const ADD: u8 = 0x07;
pub(super) const AND_32: u8 = 0x54;
pub(super) const OR_32: u8 = 0x44;
pub(super) const FROM_BIG_ENDIAN: u8 = 0xdc;
pub(super) const JUMP: u8 = 0x05;
pub(super) const IF_EQUAL: u8 = 0x15;
pub(super) const IF_EQUAL_32: u8 = 0x16;
pub(super) const IF_UNEQUAL: u8 = 0x55;
pub(super) const IF_ANY_BIT: u8 = 0x45;
pub(super) const IF_ABOVE: u8 = 0x25;
pub(super) const IF_BELOW: u8 = 0xa5;
pub(super) const IF_AT_MOST: u8 = 0xb5;
pub(super) const CALL: u8 = 0x85;
pub(super) const EXIT: u8 = 0x95;
/// Takes the operand from a register and not from the instruction.
pub(super) const REGISTER: u8 = 0x08;

/// The places that the XDP program jumps to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Label {
    Network,
    Ipv6,
    Ports,
    Tcp,
    Take,
    Redirect,
    Leave,
}

/// Instructions whose jumps all go forward.
#[derive(Default)]
pub(super) struct Assembler {
    pub instructions: Vec<u64>,
    unresolved: Vec<(usize, Label)>,
}

impl Assembler {
    /// Jumps if the pointer in `register` is past the one in `limit`.
    pub fn jump_if_past(&mut self, register: u8, limit: u8, to: Label) {
        self.unresolved.push((self.instructions.len(), to));
        self.emit(IF_ABOVE | REGISTER, register, limit, 0, 0);
    }

    pub fn jump(&mut self, condition: u8, register: u8, value: i32, to: Label) {
        self.unresolved.push((self.instructions.len(), to));
        self.emit(condition, register, 0, 0, value);
    }

    pub fn place(&mut self, label: Label) {
        let here = self.instructions.len();
        for (from, _) in self.unresolved.extract_if(.., |(_, to)| *to == label) {
            self.instructions[from] |= ((here - from - 1) as u64) << 16;
        }
    }

    pub fn emit(&mut self, operation: u8, destination: u8, source: u8, offset: u16, value: i32) {
        let registers = u64::from(destination | source << 4);
        let value = u64::from(value.cast_unsigned());
        self.instructions
            .push(u64::from(operation) | registers << 8 | u64::from(offset) << 16 | value << 32);
    }
}
