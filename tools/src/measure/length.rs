//! How long a run of `bw` or `lat` lasts.

use std::time::Duration;

use crate::units;

const DEFAULT_DURATION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, clap::Args)]
pub struct Length {
    /// Stop after this many operations
    #[arg(short = 'n', long, value_name = "N", value_parser = units::count::<u64>)]
    count: Option<u64>,

    /// Start no operation after this long [default: 2s, unless there is a --count]
    #[arg(short = 'D', long, value_name = "TIME", value_parser = units::duration)]
    pub duration: Option<Duration>,
}

impl Length {
    pub fn max_count(self) -> u64 {
        self.count.unwrap_or(u64::MAX)
    }

    pub fn max_time(self) -> Duration {
        self.duration.unwrap_or(if self.count.is_some() { Duration::MAX } else { DEFAULT_DURATION })
    }
}
