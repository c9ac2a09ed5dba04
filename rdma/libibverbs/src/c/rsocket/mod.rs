//! librdmacm's rsockets.

mod calls;
mod kernel;
mod process;
mod readiness;
mod transfer;
mod wait;
