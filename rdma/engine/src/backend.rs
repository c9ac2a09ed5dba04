//! The interface of a back end: software RoCE, iWARP or a card. `now` is the time since some fixed start.

use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::memory::{DeviceKey, Memory};
use crate::objects::{ConnectRequest, Objects, QpContext, Receive};
use crate::{
    Binding, Capabilities, Connection, Domain, Error, ErrorKind, Failure, Incoming, Qp, QpAddress,
    ReceiveQueue, Refusal, Refused, Request, RequestId, Rights,
};

/// A back end has a queue pair from `connect`, `accept` or `create` until it calls
/// [`Objects::closed`]. Private data has been checked against the API's limits, and is padded to them
/// in events. The descriptor is readable when there is input.
pub(crate) trait Backend: AsFd + Send {
    fn capabilities(&self) -> Capabilities;

    /// The queue pairs that count against the budget.
    fn queue_pairs(&self) -> usize;

    /// The connection requests that are held, and not yet established.
    fn half_open(&self) -> usize;

    fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr, Error>;

    /// Whether TCP's failure to listen on the same address is expected and harmless.
    fn excuses_tcp(&self, _: &Error) -> bool {
        false
    }

    fn stop_listening(&mut self, address: SocketAddr);

    /// As [`Backend::listen`], with the rules of rdma_cm.
    fn bind(&mut self, binding: Binding) -> Result<SocketAddr, Error> {
        self.listen(binding.address)
    }

    fn unbind(&mut self, binding: Binding) {
        self.stop_listening(binding.address);
    }

    fn connect(
        &mut self,
        now: Duration,
        request: ConnectRequest,
        objects: &mut Objects,
    ) -> Result<(), Error>;

    /// On an error the client is [declined](Failure::Declined), so that it does not wait.
    fn accept(
        &mut self,
        now: Duration,
        incoming: &Incoming,
        context: &QpContext,
        data: &[u8],
        objects: &mut Objects,
    ) -> Result<(), Error>;

    /// With no `data` the client is declined, and not rejected by the program.
    fn reject(&mut self, incoming: &Incoming, data: Option<&[u8]>);

    /// Removes a request that is still waiting, and returns what [`Backend::take_over`] needs.
    fn hand_over(&mut self, _now: Duration, _: &Incoming) -> Option<Box<dyn Any>> {
        None
    }

    /// Returns the request's new [link](Incoming::link).
    fn take_over(
        &mut self,
        _now: Duration,
        _: Box<dyn Any>,
        _: &mut Objects,
    ) -> Result<(u32, u64), Error> {
        Err(closed())
    }

    fn create(&mut self, _: &QpContext, _: &mut Objects) -> Result<(), Error> {
        Err(no_manual_setup())
    }

    fn address(&mut self, _: Qp) -> Result<QpAddress, Error> {
        Err(no_manual_setup())
    }

    fn establish(&mut self, _: &QpContext, _peer: QpAddress) -> Result<(), Error> {
        Err(no_manual_setup())
    }

    /// Applies new access rights and a new Q_Key, if it has the queue pair.
    fn modify(&mut self, _: &QpContext) {}

    /// Whether a new queue pair may have this number.
    fn is_number_free(&self, _: u32) -> bool {
        true
    }

    fn send_queue_room(&self, _: Qp) -> Option<usize> {
        None
    }

    /// Some of the program's own memory is about to be deregistered. What is still to be sent from
    /// where it lies must be copied now.
    fn end_borrows(&mut self) {}

    /// The pool has freed some slabs.
    fn forget_freed_memory(&mut self) {}

    /// Whether the queue pair is this back end's, and not closed.
    fn owns(&self, qp: Qp) -> bool;

    fn connection(&self, qp: Qp) -> Option<Connection>;

    fn post(
        &mut self,
        qp: Qp,
        id: RequestId,
        request: Request,
        objects: &mut Objects,
    ) -> Result<(), Refused>;

    fn post_receive(&mut self, qp: Qp, receive: Receive) -> Result<(), Refused>;

    /// A card's own key to `memory`, if peers need one to reach it through this back end.
    fn open_memory(
        &mut self,
        _: Domain,
        _: &Memory,
        _: Rights,
    ) -> Result<Option<DeviceKey>, Error> {
        Ok(None)
    }

    /// A device error that is not yet in [`Objects::device_error`].
    fn error(&self) -> Option<&Error> {
        None
    }

    /// A shared queue has a new receive. A card must have it before the message comes, and on TCP
    /// one may be waiting.
    fn draw_receives(&mut self, _: ReceiveQueue, _: &mut Objects) {}

    /// A shared queue is about to be destroyed, and what was drawn from it must be put back.
    fn return_receives(&mut self, _: ReceiveQueue, _: &mut Objects) {}

    fn close(&mut self, qp: Qp, objects: &mut Objects);

    fn close_all(&mut self, reason: Option<Failure>, objects: &mut Objects);

    /// Takes in a burst if `receive` says so, and sends one. An error means that the device is gone:
    /// [`Backend::close_all`] follows, which must flush every WQE at once, and no other call does.
    fn advance(&mut self, now: Duration, receive: bool, objects: &mut Objects)
    -> Result<(), Error>;

    /// Arms the descriptor, and returns how long a sleep may last. `None` is for ever,
    /// and zero is not at all.
    fn rest(&mut self, now: Duration) -> Result<Option<Duration>, Error>;

    /// Whether something has yet to be sent.
    fn is_sending(&self) -> bool;

    /// Passes `each` the kernel sockets that hold its addresses and connections.
    fn sockets(&self, _each: &mut dyn FnMut(BorrowedFd<'_>)) {}

    /// Blocks, within a bound, until closed connections have delivered the requests that completed.
    fn linger(&mut self, _now: Duration) {}
}

/// Private data, zero-padded for a message that has no length field.
pub(crate) fn padded<const N: usize>(data: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| data.get(index).copied().unwrap_or(0))
}

pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip == address.ip() => address, // It keeps its scope.
        ip => SocketAddr::new(ip, address.port()),
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, Refusal::Closed.to_string())
}

/// Why a connection that fell back was not made: what RDMA said, and what TCP said if anything.
pub(crate) fn neither(rdma: &Error, tcp: Option<&Error>) -> Error {
    let before = format!("RDMA was tried first: {rdma}");
    match tcp {
        Some(tcp) => Error::new(tcp.kind(), format!("{tcp}; {before}")),
        None => Error::new(rdma.kind(), before),
    }
}

fn no_manual_setup() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "this transport has no datagrams and no set-up by hand: use `listen` and `connect`",
    )
}
