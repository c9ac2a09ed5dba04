//! A TCP stack's settings.

use std::time::Duration;

use enara::tcp::Config;

use crate::boundary::{Result, invalid, read_sized};
use crate::config::unknown;

const ENARA_TCP_ECN: u32 = 0x1;
const ENARA_TCP_NO_PACING: u32 = 0x2;
const ENARA_TCP_NO_KEEP_ALIVE: u32 = 0x4;
const FLAGS: u32 = 2 * ENARA_TCP_NO_KEEP_ALIVE - 1;

#[repr(C)]
pub(crate) struct enara_tcp_config {
    flags: u32,
    path_mtu: u32,
    window: u32,
    first_source_port: u16,
    last_source_port: u16,
    min_rto_ns: u64,
    keep_alive_ns: u64,
    timeout_ns: u64,
}

/// The settings at `config`, or the defaults if that is null.
///
/// # Safety
/// The contract.
pub(super) unsafe fn read(config: *const enara_tcp_config, size: usize) -> Result<Config> {
    if config.is_null() {
        return Ok(Config::new());
    }
    // SAFETY: the contract.
    let given = unsafe { read_sized(config, size, "config") }?;
    given.source_ports(given.numbers(given.flags()?))
}

impl enara_tcp_config {
    fn flags(&self) -> Result<Config> {
        let has = |flag| self.flags & flag != 0;
        if has(!FLAGS) {
            return Err(unknown("flags", self.flags));
        }
        let config = Config::new().ecn(has(ENARA_TCP_ECN)).pacing(!has(ENARA_TCP_NO_PACING));
        match (has(ENARA_TCP_NO_KEEP_ALIVE), self.keep_alive_ns) {
            (false, _) => Ok(config),
            (true, 0) => Ok(config.keep_alive(None)),
            (true, _) => {
                Err(invalid("`keep_alive_ns` is set with ENARA_TCP_NO_KEEP_ALIVE: leave one out"))
            }
        }
    }

    fn numbers(&self, config: Config) -> Config {
        let size = |bytes: u32| (bytes != 0).then_some(bytes as usize).into_iter();
        let time = |nanos: u64| (nanos != 0).then(|| Duration::from_nanos(nanos)).into_iter();
        let config = size(self.path_mtu).fold(config, Config::path_mtu);
        let config = size(self.window).fold(config, Config::window);
        let config = time(self.min_rto_ns).fold(config, Config::min_rto);
        let config = time(self.keep_alive_ns).fold(config, Config::keep_alive);
        time(self.timeout_ns).fold(config, Config::timeout)
    }

    fn source_ports(&self, config: Config) -> Result<Config> {
        match (self.first_source_port, self.last_source_port) {
            (0, 0) => Ok(config),
            (first @ 1.., last) if first <= last => Ok(config.source_ports(first..=last)),
            (first, last) => Err(invalid(format_args!(
                "the source ports cannot be {first} to {last}: set both, the lower first"
            ))),
        }
    }
}
