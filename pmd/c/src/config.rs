//! A port's settings.

use std::time::Duration;

use enara::rss::{HashFunction, Key};
use enara::{Config, Fencing, Moderation, TxMode};

use crate::boundary::{Failure, Result, array, invalid, read_sized};

const ENARA_ALLOW_NO_IOMMU: u32 = 0x1;
const ENARA_FORCE: u32 = 0x2;
const ENARA_MANUAL_WATCHDOG: u32 = 0x4;
const ENARA_TIMESTAMPS: u32 = 0x8;
const ENARA_FENCE_PER_ENTRY: u32 = 0x10;
const ENARA_NO_PAGE_CACHE: u32 = 0x20;
const FLAGS: u32 = 2 * ENARA_NO_PAGE_CACHE - 1;

const ENARA_TX_AUTO: u32 = 0;
const ENARA_TX_LLQ_128: u32 = 1;
const ENARA_TX_LLQ_256: u32 = 2;
const ENARA_TX_HOST: u32 = 3;

const ENARA_INTERRUPTS_OFF: u32 = 0;
const ENARA_INTERRUPTS_IMMEDIATE: u32 = 1;
const ENARA_INTERRUPTS_FIXED: u32 = 2;
const ENARA_INTERRUPTS_ADAPTIVE: u32 = 3;

const ENARA_RSS_AUTO: u32 = 0;
const ENARA_RSS_TOEPLITZ: u32 = 1;
const ENARA_RSS_CRC32: u32 = 2;

const ENARA_RSS_KEY_SIZE: usize = 40;
const _: () = assert!(ENARA_RSS_KEY_SIZE == size_of::<Key>());

#[repr(C)]
pub(crate) struct enara_config {
    flags: u32,
    queues: u32,
    mtu: u32,
    rx_ring: u32,
    tx_ring: u32,
    buffer_size: u32,
    buffers: u32,
    lpc_size: u32,
    tx_mode: u32,
    interrupts: u32,
    interrupt_delay_us: u32,
    rss_function: u32,
    rss_key: *const u8,
    rss_table: *const u32,
    rss_table_len: usize,
}

/// The settings at `config`, or the defaults if that is null.
///
/// # Safety
/// The contract.
pub(crate) unsafe fn read(config: *const enara_config, size: usize) -> Result<Config> {
    if config.is_null() {
        return Ok(Config::new());
    }
    // SAFETY: the contract, which also covers the arrays that the struct points to.
    let (given, key, table) = unsafe {
        let given = read_sized(config, size, "config")?;
        let table = array(given.rss_table, given.rss_table_len, "rss_table")?;
        let key = given.rss_key.cast::<Key>().as_ref();
        (given, key, table)
    };
    let config = given.choices(given.sizes(given.flags()?)?)?;
    let config = config.rss_table(table.iter().map(|&queue| queue as usize));
    Ok(match key {
        Some(&key) => config.rss_key(key),
        None => config,
    })
}

impl enara_config {
    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    fn flags(&self) -> Result<Config> {
        if self.has(!FLAGS) {
            return Err(unknown("flags", self.flags));
        }
        let fencing =
            if self.has(ENARA_FENCE_PER_ENTRY) { Fencing::PerEntry } else { Fencing::PerDoorbell };
        Ok(Config::new()
            .allow_no_iommu(self.has(ENARA_ALLOW_NO_IOMMU))
            .force(self.has(ENARA_FORCE))
            .manual_watchdog(self.has(ENARA_MANUAL_WATCHDOG))
            .timestamps(self.has(ENARA_TIMESTAMPS))
            .fencing(fencing))
    }

    fn sizes(&self, mut config: Config) -> Result<Config> {
        type Setter = fn(Config, usize) -> Config;
        let sizes: [(u32, Setter); 7] = [
            (self.queues, Config::queues),
            (self.mtu, Config::mtu),
            (self.rx_ring, Config::rx_ring),
            (self.tx_ring, Config::tx_ring),
            (self.buffer_size, Config::buffer_size),
            (self.buffers, Config::buffers),
            (self.lpc_size, Config::lpc_size),
        ];
        for (value, set) in sizes {
            if value != 0 {
                config = set(config, value as usize);
            }
        }
        match (self.has(ENARA_NO_PAGE_CACHE), self.lpc_size) {
            (false, _) => Ok(config),
            (true, 0) => Ok(config.lpc_size(0)),
            (true, _) => Err(invalid("`lpc_size` is set with ENARA_NO_PAGE_CACHE: leave one out")),
        }
    }

    fn choices(&self, config: Config) -> Result<Config> {
        let tx_mode = match self.tx_mode {
            ENARA_TX_AUTO => TxMode::Auto,
            ENARA_TX_LLQ_128 => TxMode::Llq128,
            ENARA_TX_LLQ_256 => TxMode::Llq256,
            ENARA_TX_HOST => TxMode::Host,
            other => return Err(unknown("tx_mode", other)),
        };
        let delay = Duration::from_micros(self.interrupt_delay_us.into());
        let interrupts = match self.interrupts {
            ENARA_INTERRUPTS_FIXED => Some(Moderation::Fixed(delay)),
            _ if !delay.is_zero() => {
                return Err(invalid(
                    "`interrupt_delay_us` would have no effect: set ENARA_INTERRUPTS_FIXED too",
                ));
            }
            ENARA_INTERRUPTS_OFF => None,
            ENARA_INTERRUPTS_IMMEDIATE => Some(Moderation::Immediate),
            ENARA_INTERRUPTS_ADAPTIVE => Some(Moderation::Adaptive),
            other => return Err(unknown("interrupts", other)),
        };
        let config = config.tx_mode(tx_mode).interrupts(interrupts);
        match self.rss_function {
            ENARA_RSS_AUTO => Ok(config),
            ENARA_RSS_TOEPLITZ => Ok(config.rss_function(HashFunction::Toeplitz)),
            ENARA_RSS_CRC32 => Ok(config.rss_function(HashFunction::Crc32)),
            other => Err(unknown("rss_function", other)),
        }
    }
}

pub(crate) fn unknown(field: &str, value: u32) -> Failure {
    invalid(format_args!(
        "`{field}` cannot be {value:#x}: zero the whole config first, and use enara.h's constants"
    ))
}
