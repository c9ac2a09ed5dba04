//! Descriptors and completions of the I/O queues.
//!
//! The data path composes whole words, so these are plain integers, with a module of fields for
//! each word that has some.

use crate::Address;

/// The size of every submission descriptor.
pub const DESCRIPTOR_BYTES: usize = 16;
/// The smallest Rx buffer that every device takes.
pub const MIN_RX_BUFFER: usize = 1400;

/// ENA's own numbers for network protocols. 0 is unknown.
pub mod l3 {
    /// IPv4.
    pub const IPV4: u32 = 8;
    /// IPv6.
    pub const IPV6: u32 = 11;
}

/// ENA's own numbers for transport protocols. 0 is unknown.
pub mod l4 {
    /// TCP.
    pub const TCP: u32 = 12;
    /// UDP.
    pub const UDP: u32 = 13;
}

layout! {
    /// One buffer of an outgoing packet. The first of a packet also carries its id and offloads.
    pub struct TxDescriptor: 16 {
        /// See [`tx`].
        pub control: u32,
        /// See [`tx_offload`].
        pub offload: u32,
        pub address_low: u32,
        pub address_high: u16,
        pub reserved: u8,
        /// In an LLQ, the number of packet bytes in the entry. In host memory, a hint.
        pub header_len: u8,
    }

    /// Says where a packet's headers are. It goes before the packet's other descriptors.
    pub struct TxMeta: 16 {
        /// See [`meta`].
        pub control: u32,
        pub reserved: u32,
        /// See [`meta_headers`].
        pub headers: u32,
        pub reserved_tail: u32,
    }

    /// A packet has left the ring.
    pub struct TxCompletion: 8 {
        /// See [`tx_done`].
        pub status: u32,
        pub queue: u16,
        pub sq_head: u16,
    }

    /// A [`TxCompletion`] of a queue with timestamps.
    pub struct LongTxCompletion: 16 {
        pub base: TxCompletion,
        pub nanoseconds: u64,
    }

    /// An empty buffer.
    pub struct RxDescriptor: 16 {
        /// See [`rx`].
        pub control: u32,
        pub id: u16,
        pub reserved: u16,
        pub address: Address,
    }

    /// A buffer has been filled.
    pub struct RxCompletion: 16 {
        /// See [`rx_done`].
        pub status: u32,
        pub len: u16,
        pub id: u16,
        pub hash: u32,
        pub queue: u16,
        /// Where the data starts in a packet's first buffer.
        pub offset: u8,
        pub reserved: u8,
    }

    /// An [`RxCompletion`] of a queue with timestamps.
    pub struct LongRxCompletion: 32 {
        pub base: RxCompletion,
        pub reserved: u64,
        pub nanoseconds: u64,
    }
}

fields! {
    /// Fields of [`TxDescriptor::control`]. `META`, `PHASE` and `FIRST` apply to a meta too.
    pub mod tx {
        /// The buffer's length, without bytes that are inline.
        LEN = 15:0,
        /// Bits 15:10 of the id.
        ID_HIGH = 21:16,
        META = 23,
        PHASE = 24,
        FIRST = 26,
        LAST = 27,
        COMPLETION = 28,
    }

    /// Fields of [`TxDescriptor::offload`].
    pub mod tx_offload {
        L3 = 3:0,
        DONT_FRAGMENT = 4,
        TSO = 7,
        L4 = 12:8,
        IPV4_CHECKSUM = 13,
        L4_CHECKSUM = 14,
        NO_FCS = 15,
        /// The packet's checksum field holds the pseudo-header's sum.
        L4_PARTIAL = 17,
        /// Bits 9:0 of the id.
        ID_LOW = 31:22,
    }

    /// Fields of [`TxMeta::control`], besides those in [`TxMeta::CONTROL`].
    pub mod meta {
        OFFSETS_VALID = 14,
        /// Bits 13:10 of the MSS.
        MSS_HIGH = 19:16,
        EXTENDED = 20,
        STORE = 21,
    }

    /// Fields of [`TxMeta::headers`].
    pub mod meta_headers {
        L3_LEN = 7:0,
        L3_OFFSET = 15:8,
        /// The L4 header's length in 32-bit words. Only TSO needs it.
        L4_WORDS = 21:16,
        /// Bits 9:0 of the MSS.
        MSS_LOW = 31:22,
    }

    /// Fields of [`TxCompletion::status`].
    pub mod tx_done {
        ID = 15:0,
        STATUS = 23:16,
        PHASE = 24,
        MUST_BE_ZERO = 31:30,
    }

    /// Fields of [`RxDescriptor::control`].
    pub mod rx {
        /// 0 means 64 KiB.
        LEN = 15:0,
        PHASE = 24,
        FIRST = 26,
        LAST = 27,
        COMPLETION = 28,
    }

    /// Fields of [`RxCompletion::status`]. What describes a packet is in its last completion.
    pub mod rx_done {
        L3 = 4:0,
        VLANS = 6:5,
        L4 = 12:8,
        /// Counts for IPv4 only, and may just mean unchecked.
        L3_ERROR = 13,
        /// Means nothing for a fragment or without `L4_CHECKED`, and can be false even so.
        L4_ERROR = 14,
        FRAGMENT = 15,
        L4_CHECKED = 16,
        PHASE = 24,
        SECOND_CHECKSUM = 25,
        FIRST = 26,
        LAST = 27,
        BUFFER_USED = 30,
    }
}

impl TxDescriptor {
    /// The buffer's bus address.
    #[inline]
    pub const fn address(&self) -> u64 {
        (self.address_high as u64) << 32 | self.address_low as u64
    }

    /// The packet's id, which is split over two words.
    #[inline]
    pub const fn id(&self) -> u16 {
        (tx::ID_HIGH.get(self.control) << 10 | tx_offload::ID_LOW.get(self.offload)) as u16
    }
}

impl TxMeta {
    /// The bits that every meta descriptor has.
    pub const CONTROL: u32 =
        meta::OFFSETS_VALID | meta::EXTENDED | meta::STORE | tx::META | tx::FIRST;

    /// The TSO segment size, which is split over two words.
    #[inline]
    pub const fn mss(&self) -> u16 {
        (meta::MSS_HIGH.get(self.control) << 10 | meta_headers::MSS_LOW.get(self.headers)) as u16
    }
}

impl RxDescriptor {
    /// The bits that every Rx descriptor has.
    pub const CONTROL: u32 = rx::FIRST | rx::LAST | rx::COMPLETION;
}

impl RxCompletion {
    /// The bits of `status` that a device with the capability `MUST_BE_ZERO` leaves clear.
    pub const MUST_BE_ZERO: u32 = 1 << 7 | 1 << 17;
}
