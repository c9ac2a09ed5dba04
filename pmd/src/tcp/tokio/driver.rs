//! The task that polls a stack, and sleeps when it has nothing to do.

use std::future::poll_fn;
use std::io;
use std::iter::once;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use enara_base::wake::Alarm;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::yield_now;

use super::wakers::Wakers;
use crate::queue::LONGEST_SLEEP;
use crate::{Error, ErrorKind, tcp};

pub(super) struct Driver {
    stack: tcp::Stack,
    wakers: Rc<Wakers>,
    /// `None` on a port without interrupts.
    sleep: Option<Sleep>,
}

/// tokio's own timers have a grain of 1 ms, which is too coarse for pacing and loss probes.
struct Sleep {
    alarm: Alarm,
    readable: AsyncFd<OwnedFd>,
}

impl Driver {
    pub fn new(stack: tcp::Stack, wakers: Rc<Wakers>) -> io::Result<Self> {
        let sleep = stack.with_registration(|registration| {
            let has_interrupts = registration.port().config().settings.interrupts.is_some();
            has_interrupts.then(|| Sleep::new(registration)).transpose()
        })?;
        Ok(Self { stack, wakers, sleep })
    }

    pub async fn run(self) {
        if let Err(error) = self.drive().await {
            self.wakers.fail(error.into());
        }
    }

    /// Goes on after the last handle until the streams have closed, because dropping the stack
    /// sooner would block the thread.
    async fn drive(&self) -> io::Result<()> {
        while Rc::strong_count(&self.wakers) > 1 || !self.stack.is_settled() {
            let frames = self.stack.poll()?;
            while let Some(ready) = self.stack.next_ready(Duration::ZERO)? {
                self.wakers.wake(ready);
            }
            self.wakers.wake_on_progress();
            let delay = self.stack.poll_delay().map_or(LONGEST_SLEEP, |it| it.min(LONGEST_SLEEP));
            match self.sleep.as_ref().filter(|_| frames == 0 && !delay.is_zero()) {
                Some(sleep) if self.stack.with_registration(|it| it.arm())? => {
                    sleep.until_woken(delay, &self.wakers).await?;
                }
                _ => yield_now().await,
            }
        }
        Ok(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let message = "the TCP stack's task has been dropped: keep its LocalSet or runtime for as \
                       long as its streams";
        self.wakers.fail(Error::new(ErrorKind::Closed, message));
    }
}

impl Sleep {
    fn new(source: &impl AsFd) -> io::Result<Self> {
        let alarm = Alarm::new(once(source.as_fd()))?;
        let descriptor = alarm.as_fd().try_clone_to_owned()?;
        #[expect(deprecated, reason = "it is sound for an owned descriptor that is never replaced")]
        let readable = AsyncFd::with_interest(descriptor, Interest::READABLE)?;
        Ok(Self { alarm, readable })
    }

    /// Ends at a frame, after `delay`, or when another task has used the stack.
    async fn until_woken(&self, delay: Duration, wakers: &Wakers) -> io::Result<()> {
        self.alarm.set(Some(delay))?;
        let mut is_asleep = false;
        poll_fn(|cx| match self.readable.poll_read_ready(cx) {
            // The next `arm` finds whatever this forgets.
            Poll::Ready(woken) => Poll::Ready(woken.map(|mut it| it.clear_ready())),
            Poll::Pending => wakers.poll_driver(cx, &mut is_asleep).map(Ok),
        })
        .await
    }
}
