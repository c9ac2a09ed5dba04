//! A stand-in for libibverbs and librdmacm, for tests only.
//!
//! It plays the limits that eRDMA's and EFA's providers and guides give, moves real bytes between its
//! queue pairs, and fails or misbehaves when it is told to. It is our reading of those cards, so it
//! shows that the back end keeps to the limits, and not that it works on them.

#![expect(unsafe_code, reason = "it is a C library")]

mod cm;
mod device;
mod profile;
mod queues;
mod traffic;
mod world;

use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};

pub use profile::{Cap, Profile};
pub use world::{Trap, World};

type Errno = c_int;

static WORLD: Mutex<World> = Mutex::new(World::new());

/// The loaded library's world. The copy of this crate in a test has another, which nothing uses.
#[unsafe(no_mangle)]
fn stand_in_world() -> &'static Mutex<World> {
    &WORLD
}

/// Runs a call, and then whatever traffic it has made possible.
fn enter<T>(call: impl FnOnce(&mut World) -> Result<T, Errno>) -> Result<T, Errno> {
    let mut world = WORLD.lock().unwrap_or_else(PoisonError::into_inner);
    let outcome = call(&mut world);
    world.run();
    drop(world);
    // SAFETY: it is this thread's own errno.
    outcome.inspect_err(|&errno| unsafe { libc::__errno_location().write(errno) })
}

fn null_on_error<T>(call: impl FnOnce(&mut World) -> Result<usize, Errno>) -> *mut T {
    enter(call).unwrap_or(0) as *mut T
}

fn errno_on_error(call: impl FnOnce(&mut World) -> Result<(), Errno>) -> c_int {
    enter(call).err().unwrap_or(0)
}

fn minus_one_on_error(call: impl FnOnce(&mut World) -> Result<(), Errno>) -> c_int {
    enter(call).map_or(-1, |()| 0)
}

fn require(condition: bool, errno: Errno) -> Result<(), Errno> {
    if condition { Ok(()) } else { Err(errno) }
}

/// Exports C functions. Each names the way that it reports errors, and its body is given the world.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty, $errors:ident(|$world:ident| $body:block))+) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, reason = "not every body follows a pointer")]
        pub(crate) unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller passes what the C header asks for.
            $crate::$errors(|$world| unsafe { $body })
        }
    )+};
}
use export;
