//! Several protocols on one queue.
//!
//! A [`Reactor`] owns a queue. Each protocol [registers](Reactor::register) for the frames that it
//! handles, as `tcp::Stack` and `enara_rdma::Endpoint` do, and so may the program. Whichever of them
//! polls, the reactor sorts the burst for all, and answers ARP, ping and IGMP. It also keeps
//! their timers, so that one [`Reactor::wait`] serves all.
//!
//! ```
//! # #[cfg(feature = "model")] {
//! use std::time::Duration;
//!
//! use enara::net::Host;
//! use enara::reactor::{Reactor, Selector};
//! use enara::{Batch, Config, Moderation, Port};
//!
//! let port = Port::open("model", Config::new().interrupts(Moderation::Immediate))?;
//! let host = Host::new(&port, ["192.0.2.1/24".parse()?], [])?;
//! let reactor = Reactor::new(port.take_queue(0)?, host);
//! let mut feed = reactor.clone().register(&[Selector::UdpPort(9000)])?;
//!
//! let mut batch = Batch::new();
//! reactor.wait(Duration::from_millis(1))?;
//! feed.recv_datagrams(&mut batch, |datagram| println!("{:?}", datagram.payload()))?;
//! # }
//! # Ok::<(), enara::Error>(())
//! ```
//!
//! There is no thread: a protocol makes progress only while it is polled. Until then up to 256
//! frames wait for it.

mod demux;
mod registration;

use std::fmt;
use std::os::fd::AsFd;
use std::time::Duration;

use enara_base::wake::sleep_on;

pub use self::demux::Selector;
use self::demux::{Demux, SharedDemux};
pub use self::registration::Registration;
use crate::net::Host;
use crate::queue::LONGEST_SLEEP;
use crate::{Error, Queue};

/// A queue that protocols share. Clones are handles on the same one, and any thread may use them.
#[derive(Clone)]
pub struct Reactor(SharedDemux);

impl Reactor {
    /// A reactor that answers for `host` on `queue`.
    pub fn new(queue: Queue, host: Host) -> Self {
        Self(SharedDemux::new(Demux::new(queue, host)))
    }

    /// Claims the frames that `selectors` match, until the registration is dropped.
    ///
    /// If this is the last handle and nothing else is registered, the registration gets the queue
    /// to itself, and takes no lock. Otherwise each burst takes one, and nothing allocates.
    ///
    /// # Errors
    /// If another registration has one of the selectors, or descriptors run out.
    pub fn register(self, selectors: &[Selector]) -> Result<Registration, Error> {
        match self.0.into_inner() {
            Ok((queue, host)) => Ok(Registration::exclusive(queue, host)),
            Err(demux) => Registration::shared(demux, selectors),
        }
    }

    /// Sleeps until a frame arrives, a registration's timer is due, or `timeout` has passed. It
    /// may return sooner, and returns at once while frames wait for any registration.
    ///
    /// Call it after polling each protocol until it has nothing to report, so that their timers
    /// are up to date. The port needs [interrupts](crate::Config::interrupts).
    ///
    /// # Errors
    /// As for [`Queue::arm`], and if descriptors run out.
    pub fn wait(&self, timeout: Duration) -> Result<(), Error> {
        let armed = self.0.lock().arm_all()?;
        if let Some((wakeup, timer)) = armed {
            // It stays armed afterwards, as another thread may still be asleep on it.
            sleep_on(wakeup.as_fd(), timeout.min(timer).min(LONGEST_SLEEP));
        }
        Ok(())
    }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reactor").finish_non_exhaustive()
    }
}
