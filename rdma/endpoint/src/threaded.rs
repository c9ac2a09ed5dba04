//! An endpoint with a progress thread.

use std::fmt;
use std::ops::DerefMut;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use enara_base::wake::{EventFd, sleep_on};
use enara_rdma_engine::{
    CompletionQueue, Engine, Error, Event, Progress, Served, spawn_without_signals,
};

use crate::endpoint::Endpoint;

/// An [`Endpoint`] that a thread of its own polls whenever the program does not.
///
/// Peers can read and write its memory, and their sends land, while the program computes or sleeps.
/// Events wait until they are polled. The thread sleeps while there is no traffic, and leaves the
/// device to a program that keeps [polling](ThreadedEndpoint::poll).
///
/// ```
/// use std::time::Duration;
///
/// use enara_rdma::{Config, Domain, Endpoint, Event, QpOptions, Request, Rights};
///
/// let mut target = Endpoint::open("tcp", Config::new())?;
/// let address = target.listen("127.0.0.1:0".parse()?)?;
/// let memory = target.alloc_from(b"served in the background")?;
/// let region = target.register(Domain::default(), memory, Rights::READ)?;
/// let mut target = target.with_progress_thread()?;
///
/// let mut client = Endpoint::open("tcp", Config::new())?.with_progress_thread()?;
/// let qp = client.lock().connect(address, &QpOptions::new(), b"")?;
/// if let Some(Event::Incoming(incoming)) = target.wait(Duration::from_secs(10))? {
///     target.lock().accept(incoming, &QpOptions::new(), b"")?;
/// }
///
/// // From here on, the program leaves the target alone.
/// let room = client.lock().alloc(6)?;
/// client.lock().post(qp, Request::read(room, region.remote()))?;
/// let read = loop {
///     if let Some(Event::Completed(done)) = client.wait(Duration::from_secs(10))? {
///         break done.into_result()?.into_buffer().expect("one buffer was posted");
///     }
/// };
/// assert_eq!(*read, *b"served");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ThreadedEndpoint {
    thread: Thread,
    shared: Arc<Shared>,
    /// Readable when the default queue has had an event, or the device is gone.
    news: Arc<EventFd>,
}

struct Shared {
    /// Held while waiting for the endpoint, so that a busy thread cannot keep the other out.
    turnstile: Mutex<()>,
    endpoint: Mutex<Endpoint>,
}

struct Thread {
    progress: Arc<Progress>,
    handle: Option<JoinHandle<()>>,
}

/// # A progress thread
impl Endpoint {
    /// Starts a thread that polls the endpoint, so that a target need not. Its calls count as the
    /// program's in the promise of [`Endpoint::register_external`].
    ///
    /// # Errors
    /// If the endpoint is on a port that has no interrupts, or the system has no room for a thread.
    pub fn with_progress_thread(mut self) -> Result<ThreadedEndpoint, Error> {
        self.0.arm_device()?;
        let (device, progress) = (self.as_fd().try_clone_to_owned()?, Arc::new(Progress::new()?));
        let shared = Arc::new(Shared { turnstile: Mutex::new(()), endpoint: Mutex::new(self) });
        let news = Arc::new(EventFd::new()?);
        let handle = {
            let (shared, progress, news) = (shared.clone(), progress.clone(), news.clone());
            spawn_without_signals("enara-progress", move || {
                progress.run(device.as_fd(), || Some(Locked(shared.lock())));
                news.notify();
            })?
        };
        Ok(ThreadedEndpoint { thread: Thread { progress, handle: Some(handle) }, shared, news })
    }
}

impl ThreadedEndpoint {
    /// The endpoint, for any of its calls. The thread waits meanwhile. What is posted and not
    /// [flushed](Endpoint::flush) leaves within about a millisecond.
    pub fn lock(&mut self) -> impl DerefMut<Target = Endpoint> {
        let endpoint = self.shared.lock();
        self.thread.progress.on_call();
        endpoint
    }

    /// As [`Endpoint::poll`].
    ///
    /// # Errors
    /// If the device is gone.
    pub fn poll(&mut self) -> Result<Option<Event>, Error> {
        let event = self.lock().poll()?;
        self.thread.progress.on_poll(event.is_none());
        Ok(event)
    }

    /// As [`Endpoint::wait`].
    ///
    /// # Errors
    /// If the device is gone.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        let (start, waker) = (Instant::now(), Waker::from(self.news.clone()));
        loop {
            self.news.clear();
            let mut endpoint = self.shared.lock();
            self.thread.progress.on_call();
            let (event, left) = (endpoint.poll()?, timeout.saturating_sub(start.elapsed()));
            if event.is_some() || left.is_zero() {
                return Ok(event);
            }
            endpoint.notify(CompletionQueue::default(), &waker)?;
            self.thread.progress.on_arm();
            drop(endpoint);
            sleep_on(self.news.as_fd(), left);
        }
    }

    /// Ends the thread, and returns the endpoint.
    #[expect(clippy::missing_panics_doc, reason = "the thread had the only other reference")]
    pub fn into_inner(self) -> Endpoint {
        let Self { thread, shared, .. } = self;
        drop(thread);
        let shared = Arc::into_inner(shared).expect("the thread has ended");
        shared.endpoint.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for ThreadedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadedEndpoint").finish_non_exhaustive()
    }
}

impl Shared {
    /// A program that panics between two calls leaves the endpoint whole.
    fn lock(&self) -> MutexGuard<'_, Endpoint> {
        let _turn = self.turnstile.lock();
        enara_base::lock(&self.endpoint)
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.progress.stop();
        let _ = self.handle.take().map(JoinHandle::join);
    }
}

struct Locked<'a>(MutexGuard<'a, Endpoint>);

impl Served for Locked<'_> {
    fn engine(&mut self) -> &mut Engine {
        &mut self.0.0
    }

    fn drive(&mut self) -> bool {
        self.engine().progress().is_ok()
    }
}
