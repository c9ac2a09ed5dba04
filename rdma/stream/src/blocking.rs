//! Parks a thread until a poll is ready.

use std::io;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn block_on<T>(
    timeout: Option<Duration>,
    mut poll: impl FnMut(&Waker) -> Poll<io::Result<T>>,
) -> io::Result<T> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        if let Poll::Ready(outcome) = poll(&waker) {
            return outcome;
        }
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            None => thread::park(),
            Some(Duration::ZERO) => {
                let message = "the peer neither read nor wrote within the stream's timeout: try again, or allow longer";
                return Err(io::Error::new(io::ErrorKind::WouldBlock, message));
            }
            Some(left) => thread::park_timeout(left),
        }
    }
}
