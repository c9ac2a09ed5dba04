//! AF_XDP: sockets on a [`Pool`](crate::Pool), and the program that feeds them.

mod bpf;
mod interface;
mod links;
mod neighbours;
mod program;
mod ring;
mod socket;

pub use interface::Interface;
pub use links::LinkChanges;
pub use neighbours::Neighbours;
pub use program::{Filter, Mode, Program};
pub use socket::{CHUNK_ROOM, Monitor, Options, Socket, pool};
