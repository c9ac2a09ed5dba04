//! TCP.
//!
//! Each polling thread makes a [`Stack`] of its queue and a clone of the port's
//! [`Host`](crate::net::Host). Its [`Stream`]s are `Read` and `Write`, so TLS and WebSocket
//! libraries take them as they would a socket. They send at once, and a reply carries the acknowledgement.
//!
//! ```
//! # #[cfg(feature = "model")] {
//! use std::io::{Read, Write};
//! use std::time::Duration;
//!
//! use enara::net::Host;
//! use enara::tcp::Stack;
//! use enara::{Config, Port};
//!
//! const TIMEOUT: Duration = Duration::from_secs(60);
//!
//! fn stack(port: &Port, address: &str) -> Result<Stack, enara::Error> {
//!     Ok(Stack::new(port.take_queue(0)?, Host::new(port, [address.parse()?], [])?))
//! }
//!
//! let (near, far) = Port::open_model_pair("model", Config::new())?;
//! let server = std::thread::spawn(move || {
//!     let stack = stack(&far, "192.0.2.2/24")?;
//!     let mut stream = stack.listen(7, 1)?.accept(TIMEOUT)?.expect("a client");
//!     stream.write_all(b"hello")?;
//!     drop(stream);
//!     stack.linger(TIMEOUT)
//! });
//!
//! let mut stream = stack(&near, "192.0.2.1/24")?.connect("192.0.2.2:7".parse()?, TIMEOUT)?;
//! let mut greeting = String::new();
//! stream.read_to_string(&mut greeting)?;
//! assert_eq!(greeting, "hello");
//! server.join().unwrap()?;
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! There is no thread: connections move only during a call that waits, or [`Stack::poll`].

mod config;
mod datagrams;
mod engine;
mod error;
mod link;
mod listener;
mod ports;
mod stack;
mod stream;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use config::Config;
#[doc(inline)]
pub use enara_net::tcp::{Ready, StackStats, State, StreamId, StreamStats};
pub use listener::Listener;
pub use stack::Stack;
pub use stream::Stream;
