//! Multicast, broadcast and fragments, by each way that a program can read datagrams.

#![cfg(feature = "model")]

mod bench;
mod fragments;
mod losses;
mod multicast;
