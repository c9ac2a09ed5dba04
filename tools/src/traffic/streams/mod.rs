//! Streams: what the user asks for, in flags or a file, and the flows and sizes that follow.

pub mod file;
pub mod spec;
mod stream;

pub use stream::{Stream, Surroundings};
