//! TCP for tokio, whose streams are `AsyncRead`, `AsyncBufRead` and `AsyncWrite`.
//!
//! A stack stays on its thread, so its tasks are local ones: run them in a `LocalSet`, or on a
//! `LocalRuntime`.
//!
//! ```
//! # #[cfg(feature = "model")] {
//! use enara::net::Host;
//! use enara::{Config, Moderation, Port, tcp};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! fn spawn(port: &Port, address: &str) -> std::io::Result<tcp::tokio::Stack> {
//!     let host = Host::new(port, [address.parse()?], [])?;
//!     tcp::tokio::Stack::spawn(tcp::Stack::new(port.take_queue(0)?, host))
//! }
//!
//! let config = Config::new().interrupts(Moderation::Immediate);
//! let (near, far) = Port::open_model_pair("model", config)?;
//! let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
//! tokio::task::LocalSet::new().block_on(&runtime, async {
//!     let mut listener = spawn(&far, "192.0.2.2/24")?.listen(7, 1)?;
//!     let mut client = spawn(&near, "192.0.2.1/24")?.connect(([192, 0, 2, 2], 7).into()).await?;
//!     let mut server = listener.accept().await?;
//!     server.write_all(b"hello").await?;
//!     server.close().await?;
//!
//!     let mut greeting = String::new();
//!     client.read_to_string(&mut greeting).await?;
//!     assert_eq!(greeting, "hello");
//!     std::io::Result::Ok(())
//! })?;
//! # }
//! # Ok::<(), std::io::Error>(())
//! ```

mod driver;
mod listener;
mod stack;
mod stream;
mod wakers;

pub use listener::Listener;
pub use stack::Stack;
pub use stream::Stream;
