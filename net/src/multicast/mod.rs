//! Membership of multicast groups: IGMP for IPv4 (RFC 3376, 2236 and 1112), and MLD for IPv6
//! (RFC 3810 and 2710). Groups are joined for any source.

mod membership;
mod message;
mod set;

pub use membership::Membership;
pub use message::{ALL_NODES, ALL_SYSTEMS, Query};
pub use set::GroupSet;
