//! The tasks that wait on a stack, and what each waits for.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::mem;
use std::ops::Deref;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use enara_net::tcp::{Ready, StreamId};
use tokio::task::coop;

use crate::Error;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Interest {
    Read(StreamId),
    Write(StreamId),
    Accept(u16),
    /// The driver's next poll, for what the stack has no news of, such as an acknowledgement.
    Progress,
}

#[derive(Default)]
pub(super) struct Wakers {
    /// Only a stream's or a listener's owner can wait on it, so each interest has one task.
    tasks: RefCell<HashMap<Interest, Waker>>,
    on_progress: RefCell<Vec<Waker>>,
    /// The driver, while it sleeps.
    driver: Cell<Option<Waker>>,
    /// Why the driver has ended.
    failure: OnceCell<Error>,
}

impl Wakers {
    /// Makes a call that does not wait. If it would block, the task is woken for `interest`.
    pub fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        interest: Interest,
        call: impl FnOnce() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(cx));
        let outcome = match (call(), self.failure.get()) {
            (Err(error), None) if error.kind() == ErrorKind::WouldBlock => {
                self.register(interest, cx.waker());
                return Poll::Pending;
            }
            (Err(error), Some(failure)) if error.kind() == ErrorKind::WouldBlock => {
                Err(failure.clone().into())
            }
            (outcome, _) => outcome,
        };
        budget.made_progress();
        self.wake_driver();
        Poll::Ready(outcome)
    }

    fn register(&self, interest: Interest, waker: &Waker) {
        if interest != Interest::Progress {
            let replaced = self.tasks.borrow_mut().insert(interest, waker.clone());
            drop(replaced);
        } else if !self.on_progress.borrow().iter().any(|it| it.will_wake(waker)) {
            self.on_progress.borrow_mut().push(waker.clone());
        }
    }

    /// The table is not borrowed while a waker runs or is dropped, as that may drop a stream.
    fn take(&self, interest: Interest) -> Option<Waker> {
        self.tasks.borrow_mut().remove(&interest)
    }

    pub fn wake(&self, ready: Ready) {
        interests(ready).filter_map(|it| self.take(it)).for_each(Waker::wake);
    }

    pub fn wake_on_progress(&self) {
        self.on_progress.take().into_iter().for_each(Waker::wake);
    }

    /// Fails every call that waits, now or later. The first cause is kept.
    pub fn fail(&self, cause: Error) {
        self.failure.get_or_init(|| cause);
        self.tasks.take().into_values().for_each(Waker::wake);
        self.wake_on_progress();
    }

    /// Must follow a call on the stack, which may have set a timer or left output.
    pub fn wake_driver(&self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }

    /// Ready once [`Wakers::wake_driver`] has been called. `is_asleep` starts as `false`.
    pub fn poll_driver(&self, cx: &mut Context<'_>, is_asleep: &mut bool) -> Poll<()> {
        let was_woken = self.driver.replace(Some(cx.waker().clone())).is_none();
        if mem::replace(is_asleep, true) && was_woken { Poll::Ready(()) } else { Poll::Pending }
    }
}

fn interests(ready: Ready) -> impl Iterator<Item = Interest> {
    let interests = match ready {
        Ready::Stream(id) => [Some(Interest::Read(id)), Some(Interest::Write(id))],
        Ready::Listener(port) => [Some(Interest::Accept(port)), None],
        _ => [None; 2],
    };
    interests.into_iter().flatten()
}

/// Keeps the driver running, for a stack's handle, a stream or a listener.
#[derive(Clone)]
pub(super) struct Handle {
    wakers: Rc<Wakers>,
    /// The stream or listener whose wakers go when this does.
    owner: Option<Ready>,
}

impl Handle {
    pub fn new(wakers: Rc<Wakers>) -> Self {
        Self { wakers, owner: None }
    }

    pub fn for_owner(&self, owner: Ready) -> Self {
        Self { wakers: self.wakers.clone(), owner: Some(owner) }
    }
}

impl Deref for Handle {
    type Target = Wakers;

    fn deref(&self) -> &Wakers {
        &self.wakers
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.owner.into_iter().flat_map(interests).for_each(|it| drop(self.take(it)));
        self.wake_driver();
    }
}
