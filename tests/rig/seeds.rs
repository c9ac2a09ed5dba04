//! How much of a random test runs, and with which seeds.

use std::{env, thread};

/// `usual`, or `full` under `ENARA_FULL`.
pub fn scaled<T>(usual: T, full: T) -> T {
    if env::var_os("ENARA_FULL").is_some() { full } else { usual }
}

/// Runs `test` with the first `count` seeds, or only with `ENARA_SEED`. It returns whether it ran
/// them all.
pub fn for_each_seed(count: u64, mut test: impl FnMut(u64)) -> bool {
    let chosen = env::var("ENARA_SEED").ok().map(|seed| seed.trim().parse::<u64>());
    let chosen = chosen.transpose().expect("ENARA_SEED is a whole number");
    for seed in chosen.map_or(1..=count, |seed| seed..=seed) {
        let _reminder = Reminder(seed);
        test(seed);
    }
    chosen.is_none()
}

struct Reminder(u64);

impl Drop for Reminder {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("replay this failure with ENARA_SEED={}", self.0);
        }
    }
}
