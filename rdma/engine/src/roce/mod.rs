//! Software RoCE: the protocol's state machines, joined to memory and a wire.
//!
//! Only queue pairs with something to do are visited, so idle ones cost no time.

mod backend;
mod cm;
mod mtu;
mod opening;
mod pair;
mod peer;
mod table;
mod transport;

pub(crate) use backend::Roce;
