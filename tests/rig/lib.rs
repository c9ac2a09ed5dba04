//! What the driver's tests share: a port on a strict model, and frames built by etherparse.
//!
//! `ENARA_FULL=1` selects the long runs, and `ENARA_SEED=n` replays one seed of a random test.

pub mod frames;
mod rig;
mod seeds;

pub use rig::{Rig, model, with_llq};
pub use seeds::{for_each_seed, scaled};
