//! TCP (RFC 9293), with no I/O and no clock.
//!
//! [`Tcp`] is given segments and the time, and writes frames to a [`Link`]. To learn the protocol,
//! read in this order:
//!
//! | File | Subject | RFC |
//! |---|---|---|
//! | `segment`, `header` | The wire format | 9293 section 3.1 |
//! | `connection/tcb` | The states, and the program's calls | 9293 sections 3.3.2 and 3.10 |
//! | `connection/handshake` | Opening, and the options that are agreed | 9293 section 3.5, 7323 |
//! | `connection/input` | The checks on an arriving segment | 9293 section 3.10.7.4, 5961 |
//! | `receiver` | Reassembly, the window, and when to acknowledge | 2018, 2883, 5681 |
//! | `send/transmit`, `send/ack` | What to send next, and what an acknowledgement means | 9293 section 3.8 |
//! | `send/scoreboard`, `send/rack`, `send/probe` | Finding losses | 8985 |
//! | `send/congestion`, `send/cubic`, `send/pacing` | How fast to send | 3168, 6937, 9438 |
//! | `send/rtt`, `send/path_mtu` | The timeout, and the size of a segment | 6298, 1191, 4821 |
//! | `stack/listen`, `secret` | Listening, SYN cookies and TIME-WAIT's reuse | 4987, 6191, 6528 |
//!
//! Sequence numbers are 64 bits wide inside, so that they never wrap and compare as integers do.

mod buffer;
mod connection;
mod context;
mod counters;
mod header;
mod icmp;
mod receiver;
mod secret;
mod segment;
mod send;
mod settings;
mod stack;
mod state;
mod timers;

pub use buffer::Buffer;
pub use counters::{ConnectionStats, Counters, StackStats, StreamStats};
pub use header::Link;
pub use icmp::IcmpError;
pub use segment::{Flags, FourTuple, Segment};
pub use settings::{Micros, NEVER, Settings};
pub use stack::{Ready, StreamId, Tcp};
pub use state::{Failure, State};
