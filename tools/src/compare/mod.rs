//! `enara compare`: reads stored results, and finds how they differ.

pub mod difference;
pub mod overlay;
pub mod stored;
