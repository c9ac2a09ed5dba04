//! The one object that a program holds.

mod external;
pub mod internal;

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use enara::Port;
use enara::internal::Stopwatch;
use enara_rdma_proto::cm::{ACCEPT_DATA, REJECT_DATA, REQUEST_DATA};
use enara_rdma_proto::transport::RequesterStats;
use rand_chacha::ChaCha12Rng;
use rand_chacha::rand_core::SeedableRng;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::backend::{Dial, canonical, closed};
use crate::commons::{Commons, Receive, Receives};
use crate::config::check_depth;
use crate::ids::serial;
use crate::memory::{DeviceKey, Memory, Pool};
use crate::roce::Roce;
use crate::router::{Rdma, Router};
use crate::sleep::Alarm;
use crate::{
    Buffer, Capabilities, Capability, Config, Connection, Domain, Error, ErrorKind, Event,
    Exposure, Frozen, Incoming, Policy, Qp, QpAddress, QpOptions, ReceiveQueue, Refusal, Refused,
    Region, Request, RequestId, Rights, Service, Sink, Stats, device, invalid,
};

/// The most bursts that dropping an endpoint sends, to tell its peers.
const FAREWELL_BURSTS: usize = 1024;

/// Queue pairs, their memory and their completions, on one device and one thread.
///
/// Posting only queues. Packets are sent, received and answered in [`Endpoint::poll`], so poll
/// often, and poll even if peers only read and write your memory. Dropping an endpoint disconnects
/// its peers without waiting for them.
pub struct Endpoint {
    router: Router,
    commons: Commons,
    pool: Pool,
    port: Option<Port>,
    clock: Stopwatch,
    alarm: Alarm,
    /// Those of the preferred back end.
    capabilities: Capabilities,
    last_request: u64,
    /// Whether a device was lost, which may still be reading our memory.
    lost_device: bool,
}

impl Endpoint {
    /// Opens a device by name.
    ///
    /// | Device | What it is |
    /// |---|---|
    /// | `auto` | The one named by `ENARA_DEVICE`, or else `verbs`, with TCP [behind it](Policy) |
    /// | `verbs`, `verbs:NAME` | A card of the system's libibverbs |
    /// | `tcp` | iWARP on the kernel's TCP |
    /// | `udp` | RoCE on an ordinary socket, with no privileges |
    /// | Whatever [`Port::open`] takes | RoCE on that port. An `xdp:` interface keeps its other traffic |
    ///
    /// `,address=IP/LEN`, `,gateway=IP` and `,mtu=N` may follow, and do as [`Config`]'s methods do.
    pub fn open(device: &str, config: Config) -> Result<Self, Error> {
        config.check()?;
        Self::new(device::open(device, config.clone())?, &config)
    }

    /// Runs RoCE on queue 0 of a port that is already open, where all of it must arrive. To
    /// [sleep](Endpoint::arm), the port needs interrupts.
    pub fn on_port(port: &Port, config: Config) -> Result<Self, Error> {
        config.check()?;
        let roce = Roce::on_port(port, &config).map(Rdma::software);
        let policy = config.policy.unwrap_or(Policy::RequireRdma);
        Self::new(device::combine(roce, policy, &config)?, &config)
    }

    /// Runs RoCE on every queue of a port, with one endpoint for each core and one address for all.
    ///
    /// They share nothing else: memory, keys and connections are each one's own. Clients are spread
    /// over all of them, so each must [listen](Endpoint::listen). A frame that arrives on the wrong
    /// queue is handed over by that queue's endpoint, so each must also be polled for as long as
    /// any is in use. A peer with the [extension](Config::extension) is steered to the right queue.
    pub fn on_each_queue(port: &Port, config: Config) -> Result<Vec<Self>, Error> {
        config.check()?;
        let open = |(router, index): (Router, u64)| {
            let seed = config.seed.map(|seed| seed ^ index << 48);
            Self::new(router, &Config { seed, ..config.clone() })
        };
        device::on_each_queue(port, &config)?.into_iter().zip(0..).map(open).collect()
    }

    /// The port underneath, if there is one.
    pub fn port(&self) -> Option<&Port> {
        self.port.as_ref()
    }

    /// What the device offers. A connection that falls back to TCP has [its own](Endpoint::connection).
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Why the endpoint has only TCP, although RDMA was preferred.
    pub fn fallback(&self) -> Option<&Error> {
        self.router.missing().filter(|_| self.router.check().is_ok())
    }

    /// What a queue pair is connected to and by, which is settled once [`Event::Connected`] is
    /// raised. A closed or datagram queue pair has none.
    pub fn connection(&self, qp: Qp) -> Option<Connection> {
        self.router.all().find_map(|backend| backend.connection(qp))
    }

    /// What a card last refused to do, and why. It is the detail behind
    /// [`Failure::DeviceRefused`](crate::Failure::DeviceRefused) and [`Refusal::Unregistered`].
    pub fn device_error(&self) -> Option<&Error> {
        self.router.all().find_map(|backend| backend.error()).or(self.commons.device_error.as_ref())
    }

    /// Every counter.
    pub fn stats(&self) -> Stats {
        let RequesterStats {
            retransmits,
            timeouts,
            sequence_errors,
            rnr_naks,
            path_changes,
            congestion_echoes,
        } = self.commons.resends;
        Stats {
            retransmits,
            timeouts,
            sequence_errors,
            rnr_naks,
            path_changes,
            congestion_notices: self.commons.stats.congestion_notices + congestion_echoes,
            queue_pairs: self.router.all().map(|backend| backend.queue_pairs()).sum(),
            half_open: self.router.all().map(|backend| backend.half_open()).sum(),
            memory: self.pool.size(),
            ..self.commons.stats
        }
    }

    /// Shows `observer` each Ethernet frame of software RoCE that is sent or received. Payloads are
    /// then copied. On a UDP socket the outer headers are rebuilt, with an IPv4 id of 0.
    pub fn observe(&mut self, observer: impl FnMut(&[u8]) + Send + 'static) -> Result<(), Error> {
        let message = "only software RoCE shows its frames: capture this device with tcpdump";
        let roce =
            self.router.software_mut().ok_or_else(|| Error::new(ErrorKind::Unsupported, message));
        roce.map(|roce| roce.observe(Box::new(observer)))
    }

    /// `len` zero bytes of registered memory. The pool grows when it must, which takes system calls.
    #[inline]
    pub fn alloc(&mut self, len: usize) -> Result<Buffer, Error> {
        let mut buffer = self.pool.take(len)?;
        buffer.resize(len).map(|()| buffer)
    }

    /// As [`Endpoint::alloc`], but empty, to be [extended](Buffer::extend_from_slice) up to
    /// `capacity` bytes. Nothing is zeroed.
    #[inline]
    pub fn alloc_empty(&mut self, capacity: usize) -> Result<Buffer, Error> {
        self.pool.take(capacity)
    }

    /// A copy of `bytes` in registered memory.
    #[inline]
    pub fn alloc_from(&mut self, bytes: &[u8]) -> Result<Buffer, Error> {
        let mut buffer = self.alloc_empty(bytes.len())?;
        buffer.extend_from_slice(bytes).map(|()| buffer)
    }

    /// Opens `buffer` to the peers of `domain` that are given its [key](Region::remote).
    pub fn register(
        &mut self,
        domain: Domain,
        buffer: Buffer,
        rights: Rights,
    ) -> Result<Region, Refused> {
        let Commons { keys, random, device_error, .. } = &mut self.commons;
        let device = device_keys(&mut self.router, domain, rights, device_error);
        keys.register(random, domain, buffer, rights, device)
    }

    /// Lets the peers of `domain` that are given the [key](Exposure::remote) read `frozen`.
    pub fn expose(&mut self, domain: Domain, frozen: Frozen) -> Result<Exposure, Refused> {
        let Commons { keys, random, device_error, .. } = &mut self.commons;
        let device = device_keys(&mut self.router, domain, Rights::READ, device_error);
        keys.expose(random, domain, frozen, device)
    }

    /// Kills a region's key and returns its buffer, which no peer can then touch. An access under way
    /// fails. Another endpoint's region is handed back, as is one whose key a card will not kill.
    pub fn revoke(&mut self, region: Region) -> Result<Buffer, Region> {
        self.commons.keys.revoke(region)
    }

    /// Raises [`Event::Incoming`] for clients of `address`, and returns the address. Its IP may be
    /// unspecified and its port 0. Where TCP is allowed, it takes the same port.
    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        self.router.listen(canonical(address))
    }

    /// Stops listening on an address that [`Endpoint::listen`] returned. Connections stay.
    pub fn stop_listening(&mut self, address: SocketAddr) {
        self.router.all_mut().for_each(|backend| backend.stop_listening(address));
    }

    /// Starts connecting, with up to 56 bytes of private data. [`Event::Connected`] or
    /// [`Event::Closed`] follows. Requests and receives may be posted at once.
    pub fn connect(
        &mut self,
        to: SocketAddr,
        options: &QpOptions,
        data: &[u8],
    ) -> Result<Qp, Error> {
        check_private_data(data, REQUEST_DATA)?;
        if options.requester.service == Service::Datagram {
            return Err(invalid(
                "a datagram queue pair does not connect: create it, and address each send",
            ));
        }
        let (to, options, data) = (canonical(to), options.clone(), data.to_vec());
        let dial = Dial { to, options, data, patience: None, name: None, fallback: None };
        self.router.connect(self.clock.elapsed(), dial, &mut self.commons)
    }

    /// Accepts a client, with up to 196 bytes of private data. Post receives before the next poll,
    /// so that the client finds them. On an error the client is turned down.
    pub fn accept(
        &mut self,
        incoming: Incoming,
        options: &QpOptions,
        data: &[u8],
    ) -> Result<Qp, Error> {
        self.router.check()?;
        if let Err(error) = check_private_data(data, ACCEPT_DATA) {
            return self.reject(incoming, b"").and(Err(error));
        }
        let backend = self.router.by_transport(incoming.transport).ok_or_else(closed)?;
        backend.accept(self.clock.elapsed(), &incoming, options, data, &mut self.commons)
    }

    /// Turns a client down, with up to 148 bytes of private data.
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) -> Result<(), Error> {
        let fits = check_private_data(data, REJECT_DATA);
        if let Some(backend) = self.router.by_transport(incoming.transport) {
            backend.reject(self.clock.elapsed(), &incoming, if fits.is_ok() { data } else { b"" });
        }
        fits
    }

    /// A queue pair with no connection manager: for datagrams, or to [establish](Endpoint::establish)
    /// by hand.
    pub fn create(&mut self, options: &QpOptions) -> Result<Qp, Error> {
        self.router.preferred()?.create(options, &mut self.commons)
    }

    /// What a peer needs to reach a queue pair. Its IP is the endpoint's first, until it is connected.
    pub fn address(&mut self, qp: Qp) -> Result<QpAddress, Error> {
        self.router.owner(qp).ok_or_else(closed)?.address(qp)
    }

    /// Connects a [created](Endpoint::create) queue pair to the peer's, which must do the same and
    /// serve 16 reads at once. There is no handshake and no event, and closing tells the peer nothing.
    pub fn establish(&mut self, qp: Qp, peer: QpAddress) -> Result<(), Error> {
        self.router.owner(qp).ok_or_else(closed)?.establish(qp, peer, &mut self.commons)
    }

    /// Ends a queue pair and tells its peer. What is unfinished is flushed, so wait for completions
    /// first. [`Event::Closed`] follows, unless it has already been raised.
    pub fn close(&mut self, qp: Qp) {
        if let Some(owner) = self.router.owner(qp) {
            owner.close(qp, &mut self.commons);
        }
    }

    /// A queue of up to `depth` receives that queue pairs can [share](QpOptions::receive_queue).
    pub fn create_receive_queue(&mut self, depth: usize) -> Result<ReceiveQueue, Error> {
        self.router.check()?;
        check_depth("receive depth", depth)?;
        let shared = Capability::SharedReceiveQueue;
        if !self.router.all().any(|backend| backend.capabilities().has(shared)) {
            return Err(Error::new(ErrorKind::Unsupported, Refusal::Lacks(shared).to_string()));
        }
        let queue = ReceiveQueue(serial());
        self.commons.receive_queues.insert(queue, Receives::new(depth));
        Ok(queue)
    }

    /// Flushes a shared queue's receives. Queue pairs that still use it find it empty, or are closed
    /// if they are a card's.
    pub fn destroy_receive_queue(&mut self, queue: ReceiveQueue) {
        self.router.all_mut().for_each(|backend| backend.return_receives(queue, &mut self.commons));
        if let Some(mut receives) = self.commons.receive_queues.remove(&queue) {
            receives.flush(None, &mut self.commons.outbox);
        }
    }

    /// Queues a request. It leaves at the next [`Endpoint::poll`] or [`Endpoint::flush`].
    #[inline(always)]
    pub fn post(&mut self, qp: Qp, request: Request) -> Result<RequestId, Refused> {
        if self.commons.outbox.is_full() {
            return Err(Refused { reason: Refusal::Full, payload: request.payload });
        }
        let id = self.next_id();
        self.router.post(qp, id, request, &mut self.commons).map(|()| id)
    }

    /// Offers memory for the peer's next send, or next write with an immediate.
    #[inline]
    pub fn post_receive(&mut self, qp: Qp, into: impl Into<Sink>) -> Result<RequestId, Refused> {
        let id = self.next_id();
        self.router.post_receive(qp, Receive { id, payload: into.into().0 }).map(|()| id)
    }

    /// As [`Endpoint::post_receive`], for whichever queue pair of a shared queue needs it first.
    #[inline]
    pub fn post_shared(
        &mut self,
        queue: ReceiveQueue,
        into: impl Into<Sink>,
    ) -> Result<RequestId, Refused> {
        let id = self.next_id();
        let receives = self.commons.receive_queues.get_mut(&queue).ok_or(Refusal::Closed);
        Receives::offer(receives, Receive { id, payload: into.into().0 })?;
        self.router.all_mut().for_each(|backend| backend.draw_receives(queue, &mut self.commons));
        Ok(id)
    }

    /// The next event. If none is waiting, it first receives, answers and sends a burst. It does not
    /// wait. An error means that the device is gone, and comes after every buffer has been returned.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Event>, Error> {
        if let Some(event) = self.commons.outbox.pop() {
            return Ok(Some(event));
        }
        self.advance(true);
        self.commons
            .outbox
            .pop()
            .map_or_else(|| self.router.check().map(|()| None), |event| Ok(Some(event)))
    }

    /// As [`Endpoint::poll`], but appends up to `most` events, and returns how many.
    pub fn poll_batch(&mut self, events: &mut Vec<Event>, most: usize) -> Result<usize, Error> {
        let before = events.len();
        if most > 0
            && let Some(first) = self.poll()?
        {
            events.push(first);
            events.extend(std::iter::from_fn(|| self.commons.outbox.pop()).take(most - 1));
        }
        Ok(events.len() - before)
    }

    /// Sends a burst of what has been posted now, and does not wait for the next poll. If there is
    /// nothing, it sends any acknowledgements that are waiting for a reply to ride on: do that
    /// before a long time without polling.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.advance(false);
        self.router.check()
    }

    /// Asks for the endpoint's descriptor to become readable when it should be polled, and says
    /// whether it is safe to sleep on it. `false` means poll now. Arm before each sleep.
    pub fn arm(&mut self) -> Result<bool, Error> {
        if self.router.check().is_err() || self.commons.has_work() {
            return Ok(false);
        }
        let delay = self.router.rest(self.clock.elapsed())?;
        if delay == Some(Duration::ZERO) {
            return Ok(false);
        }
        self.alarm.set(delay)?;
        Ok(true)
    }

    /// As [`Endpoint::poll`], but sleeps until there is an event or `timeout` has passed. Peers are
    /// served meanwhile.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        let start = Instant::now();
        loop {
            let event = self.poll()?;
            let left = timeout.saturating_sub(start.elapsed());
            if event.is_some() || left.is_zero() {
                return Ok(event);
            } else if self.arm()? {
                self.alarm.sleep(left);
            }
        }
    }

    fn new(mut router: Router, config: &Config) -> Result<Self, Error> {
        let mut seed = [0; 32];
        getrandom(&mut seed, GetRandomFlags::empty()).map_err(std::io::Error::from)?;
        let random =
            config.seed.map_or_else(|| ChaCha12Rng::from_seed(seed), ChaCha12Rng::seed_from_u64);
        let port = router.software().and_then(Roce::port).cloned();
        Ok(Self {
            commons: Commons::new(config.max_queue_pairs, router.all().count(), random),
            alarm: Alarm::new(router.all().map(|backend| backend.as_fd()))?,
            pool: Pool::new(port.clone(), config.max_memory),
            clock: Stopwatch::start(port.as_ref()),
            capabilities: router.preferred()?.capabilities(),
            last_request: 0,
            lost_device: false,
            router,
            port,
        })
    }

    #[inline]
    fn advance(&mut self, receive: bool) {
        self.commons.reap_keys();
        if let Some(lost) = self.router.advance(self.clock.elapsed(), receive, &mut self.commons) {
            self.alarm.forget(lost.as_fd());
            self.lost_device = true;
            match self.router.preferred() {
                Ok(left) => self.capabilities = left.capabilities(),
                Err(_) => self.commons.flush_receive_queues(),
            }
        }
    }

    #[inline]
    fn next_id(&mut self) -> RequestId {
        self.last_request += 1;
        RequestId(self.last_request)
    }
}

/// Asks the card, if there is one, for keys.
fn device_keys(
    router: &mut Router,
    domain: Domain,
    rights: Rights,
    error: &mut Option<Error>,
) -> impl FnMut(&Memory) -> Result<Option<DeviceKey>, Refusal> {
    move |memory| {
        let Some(backend) = router.all_mut().next() else { return Ok(None) };
        backend.open_memory(domain, memory, rights).map_err(|cause| {
            *error = Some(cause);
            Refusal::Unregistered
        })
    }
}

fn check_private_data(data: &[u8], most: usize) -> Result<(), Error> {
    if data.len() <= most {
        return Ok(());
    }
    Err(invalid(format!(
        "{} bytes of private data do not fit: send at most {most} here, and the rest in a message",
        data.len()
    )))
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.router.all_mut().for_each(|backend| backend.close_all(None, &mut self.commons));
        for _ in 0..FAREWELL_BURSTS {
            self.advance(false);
            if !self.router.all().any(|backend| backend.is_sending()) {
                break;
            }
        }
        // Otherwise the port unmaps the memory, once the device has been stopped.
        let outbox = &self.commons.outbox;
        if !self.lost_device && outbox.released_below > outbox.last_ticket {
            self.pool.unmap();
        }
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}

impl AsRawFd for Endpoint {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("transport", &self.capabilities.transport)
            .finish_non_exhaustive()
    }
}
