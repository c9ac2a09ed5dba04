//! The server on the second model of a pair.

use std::{panic, thread};

use crate::failure::Failure;
use crate::stop::Stop;

/// Runs `server` on another thread, and asks it to stop when `client` has ended.
pub fn run<T>(
    server: impl FnOnce(&Stop) -> Result<(), Failure> + Send,
    client: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let done = Stop::default();
    thread::scope(|scope| {
        let server = scope.spawn(|| server(&done));
        // Catch a panic and stop the server, or the scope would wait for it forever.
        let measured = panic::catch_unwind(panic::AssertUnwindSafe(client));
        done.request();
        let served = server.join();
        served
            .and_then(|served| Ok(served.and(measured?)))
            .unwrap_or_else(|it| panic::resume_unwind(it))
    })
}
