//! The transports of a RoCE queue pair, behind one interface.
//!
//! A new transport is a file here that implements [`Transport`], and a variant of [`AnyTransport`].

mod datagram;
mod fragmenting;
mod interface;
mod multipath;
mod standard;
mod withheld;

pub(super) use self::datagram::Datagram;
pub(super) use self::interface::{Common, State, Transport, Turn};
pub(super) use self::multipath::Multipath;
pub(super) use self::standard::Standard;

pub(super) enum AnyTransport {
    Standard(Box<Standard>),
    Multipath(Box<Multipath>),
    Datagram(Box<Datagram>),
}

/// Calls a [`Transport`] method of an [`AnyTransport`], with static dispatch.
macro_rules! dispatch {
    ($any:expr, $($call:tt)+) => {
        match $any {
            AnyTransport::Standard(transport) => transport.$($call)+,
            AnyTransport::Multipath(transport) => transport.$($call)+,
            AnyTransport::Datagram(transport) => transport.$($call)+,
        }
    };
}

pub(super) use dispatch;
