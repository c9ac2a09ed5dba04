//! The real driver on the model, through the public API. One binary, as linking costs the most.

mod bring_up;
mod chains;
mod checksums;
mod clock;
mod counters;
mod errors;
mod field_reports;
mod fork;
mod garbage;
mod gather;
mod live_changes;
mod ownership;
mod packets;
mod page_cache;
mod planted;
mod rss;
mod simulation;
mod sleeping;
mod soak;
mod soundness;
mod steering;
mod transmit;
mod tx_timestamps;
mod watchdog;
