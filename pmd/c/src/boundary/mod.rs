//! C's conventions, in types that the exported functions can use safely.
//!
//! Only a C caller can make a [`Handle`], a [`Text`] or a [`Sockaddr`], so each rests on the contract.

mod burst;
mod failure;
mod handle;
mod packet;
mod sized;
mod sockaddr;
mod values;

pub(crate) use burst::{Burst, disown, owned, slots};
pub(crate) use failure::{Failure, Result, errno, invalid, or_else, status};
pub(crate) use handle::Handle;
pub(crate) use packet::enara_packet;
pub(crate) use sized::{read_sized, write_sized};
pub(crate) use sockaddr::{Sockaddr, enara_sockaddr};
pub(crate) use values::{Out, Text, array, c_string, nanos, required, timeout};
