//! Internal to enara, with no stable API: buses, VFIO, UIO, MMIO and barriers.
//!
//! It wraps the raw access to a device's registers and rings in types that a driver can use from
//! safe code.

#![expect(unsafe_code, reason = "accesses device memory and registers")]

pub mod barrier;
mod bus;
pub mod card;
pub mod llq;
pub mod pci;
mod register;
mod ring;
pub mod tap;
pub mod trace;

pub use bus::{Bus, Identity};
pub use register::{Doorbell, Register, Trap};
pub use ring::{Entry, Ring};
