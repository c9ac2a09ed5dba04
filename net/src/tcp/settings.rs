//! A stack's settings, and its unit of time.

/// A time or a duration in microseconds. Times count from any fixed start.
pub type Micros = u64;

/// The deadline of a timer that is not running.
pub const NEVER: Micros = Micros::MAX;
pub const MILLISECOND: Micros = 1000;
pub const SECOND: Micros = 1000 * MILLISECOND;

/// The fields of `enara::tcp::Config`, which documents them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "documented once, on the public builder")]
pub struct Settings {
    pub mtu: u16,
    pub window: u32,
    pub min_rto: Micros,
    pub keep_alive: Option<Micros>,
    pub timeout: Micros,
    pub ecn: bool,
    pub pacing: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mtu: u16::MAX,
            window: 1 << 20,
            min_rto: 200 * MILLISECOND,
            // Often enough that a security group goes on tracking an idle connection.
            keep_alive: Some(15 * SECOND),
            timeout: 60 * SECOND,
            ecn: false,
            pacing: true,
        }
    }
}

impl Settings {
    /// `interval` after `doublings`. It stays short enough for several tries within the timeout.
    pub(super) fn backed_off(&self, interval: Micros, doublings: u8) -> Micros {
        let longest = (self.timeout / 4).min(120 * SECOND).max(interval);
        interval.saturating_mul(1 << doublings.min(32)).min(longest)
    }

    /// The window scale that lets the whole window be advertised (RFC 7323 section 2.2).
    pub(super) fn window_shift(&self) -> u8 {
        (u32::BITS - self.window.leading_zeros()).saturating_sub(u16::BITS) as u8
    }
}
