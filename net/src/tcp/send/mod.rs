//! The sending half of a synchronized connection.
//!
//! `sender` has the state. `transmit`, `ack` and `timeout` are the three things that change it. The
//! other files are one algorithm each.

mod ack;
mod congestion;
mod cubic;
mod pacing;
mod path_mtu;
mod probe;
mod rack;
mod rtt;
pub mod scoreboard;
mod sender;
mod timeout;
mod transmit;

pub use congestion::Congestion;
pub use path_mtu::PathMtu;
pub use rtt::INITIAL_RTO;
pub use sender::Sender;
pub use timeout::Expiry;
