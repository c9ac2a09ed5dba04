//! The admin queue: commands, replies, and the making and unmaking of I/O queues.

use crate::feature::FeatureId;
use crate::{Address, Layout, pad, prefix};

/// The depth that drivers give both admin rings.
pub const DEPTH: u16 = 32;
/// The bits of a command id that count.
pub const ID_MASK: u16 = 0x0fff;
/// The MSI-X vector of a completion queue that is only polled.
pub const NO_VECTOR: u32 = u32::MAX;
/// The alignment of an I/O ring in host memory.
pub const RING_ALIGN: usize = 4096;

open_enum! {
    /// What a command does.
    pub enum Opcode: u8 {
        CREATE_SQ = 1,
        DESTROY_SQ = 2,
        CREATE_CQ = 3,
        DESTROY_CQ = 4,
        GET_FEATURE = 8,
        SET_FEATURE = 9,
        GET_STATS = 11,
    }

    /// How a command ended.
    pub enum Status: u8 {
        SUCCESS = 0,
        OUT_OF_RESOURCES = 1,
        BAD_OPCODE = 2,
        UNSUPPORTED = 3,
        MALFORMED = 4,
        ILLEGAL_PARAMETER = 5,
        /// Also what a refused queue creation gives.
        UNKNOWN_ERROR = 6,
        /// The command may be tried again.
        BUSY = 7,
    }

    /// Which way a submission queue carries packets. The values are already in bits 7:5.
    pub enum Direction: u8 {
        TX = 1 << 5,
        RX = 2 << 5,
    }

    /// Where a submission queue lives. The completion policy shares the byte and is always 0.
    pub enum Placement: u8 {
        HOST = 1,
        LLQ = 3,
    }
}

flags! {
    /// The flags of a [`Command`].
    pub struct CommandFlags: u8 {
        PHASE = 1 << 0,
        BUFFER = 1 << 1,
        /// Feature buffers carry this flag alone, yet point straight at their data.
        INDIRECT = 1 << 2,
    }
}

layout! {
    /// An entry of the admin submission queue.
    pub struct Command: 64 {
        pub id: u16,
        pub opcode: Opcode,
        pub flags: CommandFlags,
        pub body: [u8; 60],
    }

    /// An entry of the admin completion queue.
    pub struct Reply: 64 {
        pub id: u16,
        pub status: Status,
        /// Bit 0 is the phase.
        pub flags: u8,
        pub extended_status: u16,
        pub sq_head: u16,
        pub body: [u8; 56],
    }

    /// Memory that goes with a command.
    pub struct Buffer: 12 {
        pub len: u32,
        pub address: Address,
    }

    /// The body of [`Opcode::CREATE_CQ`].
    pub struct CreateCq: 16 {
        /// [`CreateCq::INTERRUPTS`] or 0.
        pub flags: u8,
        /// The size of a completion in 32-bit words.
        pub entry_words: u8,
        pub depth: u16,
        /// An MSI-X vector, or [`NO_VECTOR`].
        pub vector: u32,
        pub ring: Address,
    }

    /// The reply to [`CreateCq`]. Registers are offsets in BAR0, and 0 means none.
    pub struct CqCreated: 16 {
        pub index: u16,
        pub depth: u16,
        pub numa_register: u32,
        pub head_doorbell: u32,
        pub unmask_register: u32,
    }

    /// The body of [`Opcode::CREATE_SQ`].
    pub struct CreateSq: 32 {
        pub direction: Direction,
        pub reserved: u8,
        pub placement: Placement,
        /// Always [`CreateSq::CONTIGUOUS`].
        pub flags: u8,
        pub cq: u16,
        pub depth: u16,
        /// Zero for an LLQ.
        pub ring: Address,
        /// Unused.
        pub head_writeback: Address,
        pub reserved_tail: [u32; 2],
    }

    /// The reply to [`CreateSq`].
    pub struct SqCreated: 16 {
        pub index: u16,
        pub reserved: u16,
        /// An offset in BAR0.
        pub doorbell: u32,
        /// An offset in BAR2.
        pub llq_offset: u32,
        /// Unused.
        pub header_ring_offset: u32,
    }

    /// The body of [`Opcode::DESTROY_SQ`].
    pub struct DestroySq: 4 {
        pub index: u16,
        pub direction: Direction,
        pub reserved: u8,
    }

    /// The body of [`Opcode::DESTROY_CQ`].
    pub struct DestroyCq: 4 {
        pub index: u16,
        pub reserved: u16,
    }

    /// The body of [`Opcode::GET_FEATURE`] and [`Opcode::SET_FEATURE`].
    pub struct FeatureCommand: 60 {
        pub buffer: Buffer,
        /// Documented as 1 for the current value and 3 for the default. Drivers send 0.
        pub select: u8,
        pub id: FeatureId,
        pub version: u8,
        pub reserved: u8,
        pub body: [u8; 44],
    }
}

impl CreateCq {
    /// The queue may raise its vector.
    pub const INTERRUPTS: u8 = 1 << 5;
}

impl CreateSq {
    /// The ring is contiguous on the bus.
    pub const CONTIGUOUS: u8 = 1;
}

impl Buffer {
    /// `len` bytes at a bus address.
    pub const fn new(address: u64, len: u32) -> Self {
        Self { len, address: Address::new(address) }
    }
}

impl Command {
    /// A command with no id or flags yet.
    pub fn new(opcode: Opcode, body: &impl Layout) -> Self {
        Self { id: 0, opcode, flags: CommandFlags::empty(), body: pad(body) }
    }

    /// Asks for a feature, and for `buffer` to be filled if there is one.
    pub fn get_feature(id: FeatureId, version: u8, buffer: Option<Buffer>) -> Self {
        let get = FeatureCommand { id, version, ..Default::default() };
        Self::feature(Opcode::GET_FEATURE, get, buffer)
    }

    /// Sets a feature.
    pub fn set_feature(id: FeatureId, body: &impl Layout, buffer: Option<Buffer>) -> Self {
        let set = FeatureCommand { id, body: pad(body), ..Default::default() };
        Self::feature(Opcode::SET_FEATURE, set, buffer)
    }

    fn feature(opcode: Opcode, body: FeatureCommand, buffer: Option<Buffer>) -> Self {
        let flags = buffer.map_or(CommandFlags::empty(), |_| CommandFlags::INDIRECT);
        let body = FeatureCommand { buffer: buffer.unwrap_or_default(), ..body };
        Self { flags, ..Self::new(opcode, &body) }
    }

    /// The body, read as a `T`.
    pub fn body<T: Layout>(&self) -> T {
        prefix(&self.body)
    }
}

impl FeatureCommand {
    /// The body, read as a `T`.
    pub fn body<T: Layout>(&self) -> T {
        prefix(&self.body)
    }
}

impl Reply {
    /// The phase bit in the entry's first 32-bit word.
    pub const PHASE: u32 = 1 << 24;

    /// A successful reply with no id or phase yet.
    pub fn new(body: &impl Layout) -> Self {
        Self { body: pad(body), ..Self::default() }
    }

    /// The body, read as a `T`.
    pub fn body<T: Layout>(&self) -> T {
        prefix(&self.body)
    }
}
