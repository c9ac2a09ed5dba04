//! TCP between two stacks on a simulated network, in virtual time.

mod attacks;
mod lifecycle;
mod network;
mod recovery;
#[path = "../../../tests/rig/seeds.rs"]
mod seeds;
mod simulation;
