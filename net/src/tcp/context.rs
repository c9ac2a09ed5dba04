//! What a connection borrows from its stack during a call.

use std::ops::Range;

use super::buffer::{Blocks, Spares};
use super::counters::StreamCounters;
use super::send::scoreboard::Scoreboard;
use super::settings::{Micros, Settings};

pub struct Context<'a> {
    pub now: Micros,
    pub settings: &'a Settings,
    pub pools: &'a mut Pools,
    pub counters: &'a StreamCounters,
}

/// The memory that connections take while data is on its way. An idle connection holds none.
#[derive(Default)]
pub struct Pools {
    pub blocks: Blocks,
    pub scoreboards: Spares<Box<Scoreboard>>,
    pub ranges: Spares<Vec<Range<u64>>>,
}
