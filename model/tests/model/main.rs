//! The model, driven by a small driver that shares no code with the real one.

mod driver;
mod frames;
mod rings;

mod control;
mod faults;
mod hostile;
mod interrupts;
mod offloads;
mod rss;
mod rules;
mod traffic;
mod wires;
