//! The real driver on the model, through the public API. One binary, as linking costs the most.

mod bring_up;
mod errors;
mod ownership;
mod packets;
mod page_cache;
mod soak;
mod transmit;
