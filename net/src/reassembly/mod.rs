//! Reassembly of fragmented UDP (RFC 791, section 3.2; RFC 8200, section 4.5).

mod buffer;
mod fragment;
mod table;

pub use fragment::Fragment;
pub use table::{Reassembled, Table};
