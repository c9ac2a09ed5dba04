//! The library behind `enara.h`, which documents its calls. It has no stable Rust API.
//!
//! `boundary` turns C's arguments into Rust's, and errors and panics into return values. Every other
//! module is one section of the header. A new call goes in its module, the header and `enara.map`,
//! and the lab checks that the three agree.
//!
//! All calls have one safety contract, the header's: a pointer is null or is what its type says, an
//! array or struct has the length given with it, and a queue, a packet, or a TCP stack together with
//! its listeners and streams, is used by one thread at a time and not after it is given up.
//! Comments call this "the contract".

#![expect(unsafe_code, reason = "exports functions that follow the pointers of C programs")]
#![expect(non_camel_case_types, reason = "the header's names")]

mod boundary;
mod bursts;
mod chains;
mod config;
mod counters;
mod events;
mod host;
mod info;
mod packet;
mod port;
mod queue;
mod steering;
mod tcp;
mod udp;

pub use queue::enara_queue;
