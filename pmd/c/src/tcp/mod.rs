//! TCP: a stack, its listeners and its streams.
//!
//! They share their state through an `Rc`, so by the contract one thread at a time uses all of them.

mod config;
mod listener;
mod stack;
mod stream;
