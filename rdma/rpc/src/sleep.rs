//! Blocking a thread until its seat has work.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::hub::{Rest, Seat};

/// On RDMA a reply usually comes sooner than a sleeping thread would wake.
const SPIN: Duration = Duration::from_micros(50);

/// The watcher may be a task whose runtime is blocked, so those that follow it do not wait for ever.
pub(crate) const LONGEST_FOLLOW: Duration = Duration::from_millis(250);

/// The pause before another try, when memory or descriptors have run out.
pub(crate) const RETRY: Duration = Duration::from_millis(1);

struct Alarm(OwnedFd);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

/// It takes a descriptor only once it has slept.
#[derive(Default)]
pub(crate) struct Sleeper {
    alarm: Option<Arc<Alarm>>,
}

impl Sleeper {
    /// Waits up to `longest` for work, and may return early. The caller has been waiting for `waited`.
    pub fn sleep(&mut self, seat: &Seat, waited: Duration, longest: Duration) {
        if longest.is_zero() || (seat.has_rdma() && waited < SPIN) {
            return;
        }
        if self.alarm.is_none() {
            let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
            self.alarm = made.ok().map(|descriptor| Arc::new(Alarm(descriptor)));
        }
        let Some(alarm) = &self.alarm else { return std::thread::sleep(longest.min(RETRY)) };
        let (waker, start, mut woken) = (Waker::from(alarm.clone()), Instant::now(), false);
        while let Some(left) = longest.checked_sub(start.elapsed()) {
            seat.bell.listen(&waker);
            let (sources, time) = match seat.rest(std::mem::replace(&mut woken, true)) {
                Rest::Busy => break,
                Rest::Again => continue,
                Rest::Watch => (2, left),
                Rest::Follow => (1, left.min(LONGEST_FOLLOW)),
            };
            let endpoint = PollFd::from_borrowed_fd(seat.descriptor(), PollFlags::IN);
            let mut both = [PollFd::new(&alarm.0, PollFlags::IN), endpoint];
            if poll(&mut both[..sources], Timespec::try_from(time).ok().as_ref()) == Ok(0) {
                break;
            } else if !both[0].revents().is_empty() {
                let _ = rustix::io::read(&alarm.0, &mut [0; 8]);
            }
        }
        seat.rise();
    }
}
