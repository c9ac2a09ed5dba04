//! The statistics command and its replies. Counters restart at each reset.

use zerocopy::little_endian::U64;

use crate::admin::Buffer;

open_enum! {
    /// Which statistics are wanted.
    pub enum StatsType: u8 {
        /// [`Basic`].
        BASIC = 0,
        /// [`Eni`]; needs the capability `ENI_STATS`.
        ENI = 2,
        /// [`Express`]; needs the capability `EXPRESS_STATS`.
        EXPRESS = 3,
        /// [`Metrics`], with the values in the buffer; needs the capability `CUSTOMER_METRICS`.
        CUSTOMER = 4,
    }
}

flags! {
    /// Customer metrics. The buffer receives one `u64` for each that is reported, lowest first.
    pub struct Metrics: u64 {
        BANDWIDTH_IN = 1 << 0,
        BANDWIDTH_OUT = 1 << 1,
        PACKET_RATE = 1 << 2,
        CONNECTIONS = 1 << 3,
        LINK_LOCAL = 1 << 4,
        CONNECTIONS_AVAILABLE = 1 << 5,
    }

    /// How ENA Express is configured.
    pub struct ExpressMode: u64 {
        ENABLED = 1 << 0,
        UDP = 1 << 1,
        UDP_UNORDERED = 1 << 2,
    }
}

impl Metrics {
    /// The size that drivers give the buffer.
    pub const BUFFER_LEN: usize = 512;
}

layout! {
    /// The body of a statistics command. Its buffer needs no command flag.
    pub struct GetStats: 28 {
        pub buffer: Buffer,
        pub kind: StatsType,
        pub scope: u8,
        pub reserved: u16,
        pub queue: u16,
        pub device: u16,
        /// The bits of the [`Metrics`] wanted.
        pub metrics: U64,
    }

    /// Traffic through the device. An empty Rx ring is a drop on some and an overrun on others.
    pub struct Basic: 56 {
        pub tx_bytes: u64,
        pub tx_packets: u64,
        pub rx_bytes: u64,
        pub rx_packets: u64,
        pub rx_drops: u64,
        pub tx_drops: u64,
        pub rx_overruns: u64,
    }

    /// Packets that went over each of the instance's allowances.
    pub struct Eni: 40 {
        pub bandwidth_in: u64,
        pub bandwidth_out: u64,
        pub packet_rate: u64,
        pub connections: u64,
        pub link_local: u64,
    }

    /// ENA Express.
    pub struct Express: 40 {
        pub mode: ExpressMode,
        pub tx_packets: u64,
        pub eligible_tx_packets: u64,
        pub rx_packets: u64,
        pub resource_percent: u64,
    }
}
