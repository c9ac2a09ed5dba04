//! The `enara` command, run as its users run it.

mod common;
mod compatibility;
mod conventions;
mod ending;
mod files;
mod info;
mod model;
mod monitor;
mod rdma;
mod rdma_run;
#[path = "../released/mod.rs"]
mod released;
mod replay;
mod rss;
mod selftest;
mod tcp;
mod traffic;
