//! Making and ending queue pairs and shared receive queues.

use std::net::SocketAddr;

#[cfg(doc)]
use enara_rdma_engine::Event;
use enara_rdma_engine::{
    CompletionQueue, Domain, Engine, Error, Incoming, Qp, QpAddress, QpInit, QpOptions,
    ReceiveQueue,
};

use crate::endpoint::Endpoint;

/// # Queue pairs
impl Endpoint {
    /// Raises [`Event::Incoming`] for clients of `address`, and returns the address. Its IP may be
    /// unspecified and its port 0. Where TCP is allowed, it takes the same port, and an address
    /// that is the machine's but not the RDMA device's gets only TCP clients.
    ///
    /// # Errors
    /// If the address is not the endpoint's, or the port is taken.
    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        self.listen_with(address, CompletionQueue::default())
    }

    /// As [`Endpoint::listen`], but the requests go to `queue`. They are rejected while it has 4,096
    /// events waiting. An accepted queue pair uses the queue that [its options](QpOptions::completion_queue) name.
    ///
    /// # Errors
    /// As for [`Endpoint::listen`], and if the queue is destroyed or another endpoint's.
    pub fn listen_with(
        &mut self,
        address: SocketAddr,
        queue: CompletionQueue,
    ) -> Result<SocketAddr, Error> {
        self.0.listen(address, queue)
    }

    /// Stops listening on an address that [`Endpoint::listen`] returned. Connections stay.
    pub fn stop_listening(&mut self, address: SocketAddr) {
        self.0.stop_listening(address);
    }

    /// Starts connecting, with up to 56 bytes of private data. [`Event::Connected`] or
    /// [`Event::Closed`] follows. Requests and receives may be posted at once.
    ///
    /// # Errors
    /// If the options or data are wrong, there is no route, or the endpoint has its
    /// [budget](crate::Config::max_queue_pairs) of queue pairs. Whatever the peer does is an event
    /// instead.
    pub fn connect(
        &mut self,
        to: SocketAddr,
        options: &QpOptions,
        data: &[u8],
    ) -> Result<Qp, Error> {
        let qp = self.0.create_qp(options, QpInit::default())?;
        self.start(qp, |engine| engine.connect(qp, to, data))
    }

    /// Accepts a client, with up to 196 bytes of private data. Post receives before the next poll,
    /// so that the client finds them.
    ///
    /// # Errors
    /// If the options or data are wrong, the budget of queue pairs is spent, or the client has
    /// stopped waiting. The client is then turned down.
    pub fn accept(
        &mut self,
        incoming: Incoming,
        options: &QpOptions,
        data: &[u8],
    ) -> Result<Qp, Error> {
        match self.0.create_qp(options, QpInit::default()) {
            Ok(qp) => self.start(qp, |engine| engine.accept(qp, incoming, data)),
            Err(error) => Err(self.0.decline(incoming, error)),
        }
    }

    /// Turns a client down, with up to 148 bytes of private data.
    ///
    /// # Errors
    /// If the data is too long. The client is turned down without it.
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) -> Result<(), Error> {
        self.0.reject(incoming, data)
    }

    /// A queue pair with no connection manager: for datagrams, or to [establish](Endpoint::establish)
    /// by hand.
    ///
    /// # Errors
    /// If the options are wrong, the budget of queue pairs is spent, or the device lacks the
    /// [capability](crate::Capability::ManualSetup).
    pub fn create_qp(&mut self, options: &QpOptions) -> Result<Qp, Error> {
        let qp = self.0.create_qp(options, QpInit::default())?;
        self.start(qp, |engine| engine.activate(qp))
    }

    /// What a peer needs to reach a queue pair. Its IP is the endpoint's first, until it is connected.
    ///
    /// # Errors
    /// If it is closed, or on TCP.
    pub fn qp_address(&mut self, qp: Qp) -> Result<QpAddress, Error> {
        self.0.qp_address(qp)
    }

    /// Connects a [created](Endpoint::create_qp) queue pair to the peer's, which must do the same and
    /// serve 16 reads at once. There is no handshake and no event, and closing tells the peer nothing.
    /// Two of our endpoints change to the [extension](crate::Config::extension) after the first request.
    ///
    /// ```
    /// use enara_rdma::{Config, Domain, Endpoint, Event, QpOptions, Request, Rights};
    ///
    /// # let models = enara::model::Model::builder().join(enara::model::Model::builder())?;
    /// # let [mut near, mut far] = [(models.0, "192.0.2.1/24"), (models.1, "192.0.2.2/24")].map(|(model, own)| {
    /// #     let port = enara::Port::open_model(&model, enara::Config::new()).unwrap();
    /// #     Endpoint::on_port(&port, Config::new().address(own.parse().unwrap())).unwrap()
    /// # });
    /// let (ours, theirs) = (near.create_qp(&QpOptions::new())?, far.create_qp(&QpOptions::new())?);
    /// // Between machines these go by `to_bytes`, on a channel of the program's own.
    /// near.establish(ours, far.qp_address(theirs)?)?;
    /// far.establish(theirs, near.qp_address(ours)?)?;
    ///
    /// let counter = far.alloc_from(&40_u64.to_ne_bytes())?;
    /// let counter = far.register(Domain::default(), counter, Rights::ATOMIC)?;
    /// near.post(ours, Request::fetch_add(counter.remote(), 2))?;
    /// let done = loop {
    ///     far.poll()?;
    ///     if let Some(Event::Completed(done)) = near.poll()? {
    ///         break done;
    ///     }
    /// };
    /// assert_eq!(done.found(), Some(40));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If it is closed or already connected, or the peer's address is impossible or has no route.
    pub fn establish(&mut self, qp: Qp, peer: QpAddress) -> Result<(), Error> {
        self.0.establish(qp, peer)
    }

    /// Ends a queue pair and tells its peer. What is unfinished is flushed, so wait for completions
    /// first. [`Event::Closed`] follows, unless it has already been raised.
    pub fn close(&mut self, qp: Qp) {
        self.0.close(qp);
    }

    /// A queue of up to `depth` receives that queue pairs can [share](QpOptions::receive_queue).
    ///
    /// ```
    /// use enara_rdma::{Config, Endpoint, QpOptions};
    ///
    /// let mut server = Endpoint::open("tcp", Config::new())?;
    /// let queue = server.create_receive_queue(256)?;
    /// for _ in 0..256 {
    ///     let room = server.alloc(4096)?;
    ///     server.post_shared_receive(queue, room)?;
    /// }
    /// // Accept every client with these. A completion's `qp` says whose message it holds.
    /// let options = QpOptions::new().receive_queue(queue);
    /// # Ok::<(), enara_rdma::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the depth is not from 1 to 65,536, or the device has no shared queues.
    pub fn create_receive_queue(&mut self, depth: usize) -> Result<ReceiveQueue, Error> {
        self.0.create_srq(Domain::default(), depth)
    }

    /// Flushes a shared queue's receives. Queue pairs that still use it find it empty, or are closed
    /// if they are a card's.
    pub fn destroy_receive_queue(&mut self, queue: ReceiveQueue) {
        self.0.destroy_srq(queue);
    }

    /// Destroys a new queue pair again if `step` cannot give it a back end.
    fn start(
        &mut self,
        qp: Qp,
        step: impl FnOnce(&mut Engine) -> Result<(), Error>,
    ) -> Result<Qp, Error> {
        step(&mut self.0).map(|()| qp).inspect_err(|_| self.0.destroy_qp(qp))
    }
}
