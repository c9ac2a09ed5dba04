//! The one object that a program holds.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use enara::internal::Stopwatch;
use enara::net::Host;
use enara::{Moderation, Port, Protocol};
use enara_rdma_proto::wire::PORT;
use rand_chacha::ChaCha12Rng;
use rand_chacha::rand_core::SeedableRng;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::config::check_depth;
use crate::memory::Pool;
use crate::roce::Engine;
use crate::sleep::Alarm;
use crate::wire::{PortWire, Ticket, UdpWire, Wire};
use crate::{
    Buffer, Config, Domain, Error, Event, Exposure, Failure, Frozen, Incoming, Qp, QpAddress,
    QpOptions, ReceiveQueue, Refused, Region, Request, RequestId, Rights, Sink, Stats, invalid,
};

/// How soon a sleeping endpoint looks again while the device still has its packets.
const DEVICE_POLL: Duration = Duration::from_micros(100);

/// The most bursts that dropping an endpoint sends, to tell its peers.
const FAREWELL_BURSTS: usize = 1024;

/// Queue pairs, their memory and their completions, on one device and one thread.
///
/// Posting only queues. Packets are sent, received and answered in [`Endpoint::poll`], so poll
/// often, and poll even if peers only read and write your memory. Dropping an endpoint disconnects
/// its peers without waiting for them.
pub struct Endpoint {
    engine: Engine,
    wire: Wire,
    pool: Pool,
    port: Option<Port>,
    clock: Stopwatch,
    alarm: Alarm,
    path_mtu: usize,
    /// Whether the device had unsent or uncompleted packets of ours at the last look.
    device_busy: bool,
    /// Why the device can no longer be used.
    lost: Option<Error>,
}

impl Endpoint {
    /// Opens `udp`, which is RoCE on an ordinary socket and needs no privileges, or any device that
    /// [`Port::open`] takes. Of an `xdp:` interface it takes RoCE and leaves the rest to the kernel.
    pub fn open(device: &str, config: Config) -> Result<Self, Error> {
        let device = device.trim();
        if device.eq_ignore_ascii_case("udp") {
            let address = match config.addresses[..] {
                [] => Ipv4Addr::LOCALHOST.into(),
                [only] => only.ip().to_canonical(),
                _ => {
                    return Err(invalid(
                        "RoCE on a UDP socket has one address: open an endpoint for each",
                    ));
                }
            };
            let mtu = config.mtu.unwrap_or(if address.is_loopback() { 9001 } else { 1500 });
            return Self::new(Wire::udp(UdpWire::open(address)?), None, mtu, &config);
        }
        let is_xdp = device.get(..4).is_some_and(|kind| kind.eq_ignore_ascii_case("xdp:"));
        let device = if is_xdp { format!("{device},udp={PORT}") } else { device.to_owned() };
        let port = config.port.clone().queues(1).interrupts(Moderation::Off);
        let port = config.mtu.into_iter().fold(port, enara::Config::mtu);
        Self::on_port(&Port::open(&device, port)?, config)
    }

    /// Runs on queue 0 of a port that is already open, where all RoCE must arrive. To
    /// [sleep](Endpoint::arm), the port needs interrupts.
    pub fn on_port(port: &Port, config: Config) -> Result<Self, Error> {
        if config.addresses.is_empty() {
            return Err(invalid(
                "an endpoint on a port needs an address: give one such as 192.0.2.1/24",
            ));
        } else if !port.takes(Protocol::Udp, PORT) {
            return Err(invalid(format!(
                "the port leaves RoCE to the kernel: add udp={PORT} to its device string"
            )));
        }
        let host = Host::new(port, config.addresses.clone(), config.gateways.clone())?;
        let mtu = port.info().mtu.min(config.mtu.unwrap_or(usize::MAX));
        Self::new(
            Wire::port(PortWire::new(port.take_queue(0)?, host)),
            Some(port.clone()),
            mtu,
            &config,
        )
    }

    /// The port underneath, unless the endpoint is on a UDP socket.
    pub fn port(&self) -> Option<&Port> {
        self.port.as_ref()
    }

    /// The largest path MTU that the endpoint offers, which is also its longest datagram.
    pub fn path_mtu(&self) -> usize {
        self.path_mtu
    }

    /// Every counter.
    pub fn stats(&self) -> Stats {
        Stats { memory: self.pool.size(), ..self.engine.stats() }
    }

    /// Shows `observer` each Ethernet frame that is sent or received. Payloads are then copied. On
    /// a UDP socket the outer headers are rebuilt, with an IPv4 id of 0.
    pub fn observe(&mut self, observer: impl FnMut(&[u8]) + Send + 'static) {
        self.wire.observer = Some(Box::new(observer));
    }

    /// `len` zero bytes of registered memory. The pool grows when it must, which takes system calls.
    #[inline]
    pub fn alloc(&mut self, len: usize) -> Result<Buffer, Error> {
        let mut buffer = self.pool.take(len)?;
        buffer.resize(len).map(|()| buffer)
    }

    /// A copy of `bytes` in registered memory.
    #[inline]
    pub fn alloc_from(&mut self, bytes: &[u8]) -> Result<Buffer, Error> {
        let mut buffer = self.alloc(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Opens `buffer` to the peers of `domain` that are given its [key](Region::remote).
    pub fn register(&mut self, domain: Domain, buffer: Buffer, rights: Rights) -> Region {
        self.engine.register(domain, buffer, rights)
    }

    /// Lets the peers of `domain` that are given the [key](Exposure::remote) read `frozen`.
    pub fn expose(&mut self, domain: Domain, frozen: Frozen) -> Exposure {
        self.engine.expose(domain, frozen)
    }

    /// Kills a region's key and returns its buffer, which no peer can touch from then on. An access
    /// that was under way fails. A region of another endpoint is handed back.
    pub fn revoke(&mut self, region: Region) -> Result<Buffer, Region> {
        self.engine.revoke(region)
    }

    /// Raises [`Event::Incoming`] for clients of `address`, and returns the address. Its IP may be
    /// unspecified and its port 0. These ports are RDMA's own, not TCP's or UDP's.
    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        self.engine.listen(address)
    }

    /// Stops listening on an address that [`Endpoint::listen`] returned. Connections stay.
    pub fn stop_listening(&mut self, address: SocketAddr) {
        self.engine.stop_listening(address);
    }

    /// Starts connecting, with up to 56 bytes of private data. [`Event::Connected`] or
    /// [`Event::Closed`] follows. Requests and receives may be posted at once.
    pub fn connect(
        &mut self,
        to: SocketAddr,
        options: &QpOptions,
        data: &[u8],
    ) -> Result<Qp, Error> {
        self.check_device()?;
        self.engine.connect(self.clock.elapsed(), to, options, data, &self.wire)
    }

    /// Accepts a client, with up to 196 bytes of private data. Post receives before the next poll,
    /// so that the client finds them. On an error the client is rejected.
    pub fn accept(
        &mut self,
        incoming: Incoming,
        options: &QpOptions,
        data: &[u8],
    ) -> Result<Qp, Error> {
        self.check_device()?;
        self.engine.accept(self.clock.elapsed(), &incoming, options, data, &self.wire)
    }

    /// Turns a client down, with up to 148 bytes of private data.
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) -> Result<(), Error> {
        self.engine.reject(self.clock.elapsed(), &incoming, data)
    }

    /// A queue pair with no connection manager: for datagrams, or to [establish](Endpoint::establish)
    /// by hand.
    pub fn create(&mut self, options: &QpOptions) -> Result<Qp, Error> {
        self.check_device()?;
        self.engine.create(options)
    }

    /// What a peer needs to reach a queue pair. Its IP is the endpoint's first, until it is connected.
    pub fn address(&mut self, qp: Qp) -> Result<QpAddress, Error> {
        self.engine.address(qp)
    }

    /// Connects a [created](Endpoint::create) queue pair to the peer's, which must do the same and
    /// serve 16 reads at once. There is no handshake and no event, and closing tells the peer nothing.
    pub fn establish(&mut self, qp: Qp, peer: QpAddress) -> Result<(), Error> {
        self.engine.establish(qp, peer, &self.wire)
    }

    /// Ends a queue pair and tells its peer. What is unfinished is flushed, so wait for completions
    /// first. [`Event::Closed`] follows, unless it has already been raised.
    pub fn close(&mut self, qp: Qp) {
        self.engine.close(qp);
    }

    /// A queue of up to `depth` receives that queue pairs can [share](QpOptions::receive_queue).
    pub fn create_receive_queue(&mut self, depth: usize) -> Result<ReceiveQueue, Error> {
        self.check_device()?;
        check_depth("receive depth", depth).map(|()| self.engine.create_receive_queue(depth))
    }

    /// Flushes a shared queue's receives. Queue pairs that still use it find it empty.
    pub fn destroy_receive_queue(&mut self, queue: ReceiveQueue) {
        self.engine.destroy_receive_queue(queue);
    }

    /// Queues a request. It leaves at the next [`Endpoint::poll`] or [`Endpoint::flush`].
    #[inline(always)]
    pub fn post(&mut self, qp: Qp, request: Request) -> Result<RequestId, Refused> {
        self.engine.post(qp, request)
    }

    /// Offers memory for the peer's next send, or next write with an immediate.
    #[inline]
    pub fn post_receive(&mut self, qp: Qp, into: impl Into<Sink>) -> Result<RequestId, Refused> {
        self.engine.post_receive(qp, into.into().0)
    }

    /// As [`Endpoint::post_receive`], for whichever queue pair of a shared queue needs it first.
    #[inline]
    pub fn post_shared(
        &mut self,
        queue: ReceiveQueue,
        into: impl Into<Sink>,
    ) -> Result<RequestId, Refused> {
        self.engine.post_shared(queue, into.into().0)
    }

    /// The next event. If none is waiting, it first receives, answers and sends a burst. It does not
    /// wait. An error means that the device is gone, and comes after every buffer has been returned.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Event>, Error> {
        if let Some(event) = self.next_event() {
            return Ok(Some(event));
        }
        self.advance(true);
        self.next_event()
            .map_or_else(|| self.check_device().map(|()| None), |event| Ok(Some(event)))
    }

    /// As [`Endpoint::poll`], but appends up to `most` events, and returns how many.
    pub fn poll_batch(&mut self, events: &mut Vec<Event>, most: usize) -> Result<usize, Error> {
        let before = events.len();
        if most > 0
            && let Some(first) = self.poll()?
        {
            events.push(first);
            events.extend(std::iter::from_fn(|| self.next_event()).take(most - 1));
        }
        Ok(events.len() - before)
    }

    /// Sends a burst of what has been posted now, and does not wait for the next poll.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.advance(false);
        self.check_device()
    }

    /// Asks for the endpoint's descriptor to become readable when it should be polled, and says
    /// whether it is safe to sleep on it. `false` means poll now. Arm before each sleep.
    pub fn arm(&mut self) -> Result<bool, Error> {
        if self.lost.is_some()
            || self.engine.has_event(self.released_below())
            || (self.engine.has_work() && self.wire.reserve())
        {
            return Ok(false);
        }
        let held_up = self.device_busy || self.engine.has_work();
        let timer =
            self.engine.deadline().map(|deadline| deadline.saturating_sub(self.clock.elapsed()));
        let delay = timer.into_iter().chain(held_up.then_some(DEVICE_POLL)).min();
        if delay == Some(Duration::ZERO) {
            return Ok(false);
        }
        self.alarm.set(delay)?;
        match self.wire.arm() {
            Err(error) if error.kind() != crate::ErrorKind::Unsupported => Ok(false), // The poll reports it.
            outcome => outcome,
        }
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

    fn new(wire: Wire, port: Option<Port>, mtu: usize, config: &Config) -> Result<Self, Error> {
        let path_mtu = config.choose_path_mtu(mtu)?;
        let mut seed = [0; 32];
        getrandom(&mut seed, GetRandomFlags::empty()).map_err(std::io::Error::from)?;
        let random =
            config.seed.map_or_else(|| ChaCha12Rng::from_seed(seed), ChaCha12Rng::seed_from_u64);
        Ok(Self {
            engine: Engine::new(wire.addresses(), path_mtu, config.max_queue_pairs, random)?,
            alarm: Alarm::new(wire.as_fd())?,
            pool: Pool::new(port.clone(), config.max_memory),
            clock: Stopwatch::start(port.as_ref()),
            path_mtu: path_mtu.bytes(),
            device_busy: false,
            lost: None,
            wire,
            port,
        })
    }

    #[inline]
    fn advance(&mut self, receive: bool) {
        if self.lost.is_some() {
            return;
        }
        let now = self.clock.elapsed();
        let received = if receive { self.engine.receive(now, &mut self.wire) } else { Ok(()) };
        match received.and_then(|()| self.engine.transmit(now, &mut self.wire)) {
            Ok(busy) => self.device_busy = busy,
            Err(error) => {
                self.engine.close_all(Some(Failure::DeviceLost));
                self.lost = Some(error);
            }
        }
    }

    #[inline]
    fn next_event(&mut self) -> Option<Event> {
        self.engine.next_event(self.released_below())
    }

    /// A device that is gone sends nothing, whatever it may still read.
    #[inline]
    fn released_below(&self) -> Ticket {
        if self.lost.is_some() { Ticket::MAX } else { self.wire.released_below() }
    }

    #[inline]
    fn check_device(&self) -> Result<(), Error> {
        self.lost.clone().map_or(Ok(()), Err)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.engine.close_all(None);
        for _ in 0..FAREWELL_BURSTS {
            self.advance(false);
            if !self.engine.has_work() && !self.device_busy {
                break;
            }
        }
        // Otherwise the port unmaps the memory, once the device has been stopped.
        if self.wire.released_below() > self.wire.last_ticket() {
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
            .field("addresses", &self.wire.addresses())
            .finish_non_exhaustive()
    }
}
