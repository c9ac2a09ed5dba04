//! Posting WQEs: with memory that the request owns, or with scatter/gather lists of lkeys.

use enara_rdma_abi::ibv_sge;
use enara_rdma_proto::transport::{self, Work};
use enara_rdma_proto::wire::Extra;

use super::Engine;
use crate::event::Detail;
use crate::objects::{Receive, Receives, SendWqe};
use crate::{
    Domain, Failure, Loan, Payload, Qp, QpAddress, QpState, ReceiveQueue, Refusal, Refused,
    Request, RequestId, Service, Sink,
};

/// A send WQE as verbs describes it.
#[derive(Clone, Copy)]
pub struct SendWr<'a> {
    /// Comes back in its [`WorkCompletion`](crate::WorkCompletion).
    pub id: u64,
    /// The operation. Its length is ignored.
    pub work: Work,
    /// The destination of a datagram.
    pub to: Option<QpAddress>,
    /// The memory to send, to read into, or for an atomic's original value.
    pub sges: &'a [ibv_sge],
    /// Bytes to copy now, and send in place of that.
    pub inline: Option<&'a [u8]>,
}

/// # Posting
impl Engine {
    /// Queues a request on a queue pair that is connecting or ready, until the next poll or flush.
    #[inline(always)]
    pub fn post(&mut self, qp: Qp, request: Request) -> Result<RequestId, Refused> {
        if self.objects.cqs.is_full() {
            return Err(Refused { reason: Refusal::Full, payload: request.payload });
        } else if !self.objects.keys.vouches_for(&request.payload) {
            return Err(Refused { reason: Refusal::ForeignLoan, payload: request.payload });
        }
        let id = self.next_id();
        self.router.post(qp, id, request, &mut self.objects).map(|()| id)
    }

    /// Posts a receive, in any state of the queue pair.
    #[inline]
    pub fn post_receive(&mut self, qp: Qp, into: Sink) -> Result<RequestId, Refused> {
        let receive @ Receive { id, .. } = self.receive(into)?;
        self.queue_receive(qp, receive).map(|()| id)
    }

    /// Posts a receive on an SRQ.
    #[inline]
    pub fn post_shared_receive(
        &mut self,
        queue: ReceiveQueue,
        into: Sink,
    ) -> Result<RequestId, Refused> {
        let receive @ Receive { id, .. } = self.receive(into)?;
        self.queue_shared_receive(queue, receive).map(|()| id)
    }

    /// How many more requests a software back end takes on a queue pair now.
    pub fn send_queue_room(&mut self, qp: Qp) -> Option<usize> {
        self.router.owner(qp)?.send_queue_room(qp)
    }

    /// `ibv_post_send`. It refuses only for a full queue, a queue pair with no peer yet, or a lack
    /// of memory. A WQE that is wrong is taken, and fails the queue pair when those before it have
    /// completed. In the error state it is flushed.
    #[inline]
    pub fn post_send(&mut self, qp: Qp, wr: &SendWr<'_>) -> Result<(), Refusal> {
        let pair = self.objects.qps.get(qp).ok_or(Refusal::Closed)?;
        let domain = pair.context.options.domain;
        let id = RequestId(wr.id);
        let failure = match pair.status.state {
            QpState::Init => return Err(Refusal::Closed),
            QpState::Disconnected => Some(Failure::TimedOut),
            QpState::Error => Some(Failure::Flushed),
            QpState::Connecting | QpState::Ready => None,
        };
        if let Some(failure) = failure {
            self.objects.complete_send(qp, &wr.work, SendWqe::new(id, Payload::None), Err(failure));
            self.close(qp);
            return Ok(());
        }
        let is_datagram = pair.context.options.requester.service == Service::Datagram;
        let operation = wr.work.operation;
        let is_atomic = operation.needs_response() && operation != transport::Operation::Read;
        let payload = match wr.inline {
            Some(bytes) => Some(self.alloc_from(bytes).map_err(|_| Refusal::Unregistered)?.into()),
            None => self.objects.keys.lend(domain, wr.sges, operation.needs_response()),
        };
        let failure = match payload {
            None => Failure::LocalProtection,
            Some(payload) if is_atomic && payload.len() < size_of::<u64>() => Failure::TooLong,
            Some(payload) => {
                let request = Request { work: wr.work, payload, limit: u64::MAX, to: wr.to };
                match self.post_wqe(qp, id, request) {
                    Err(Refusal::TooLong) => Failure::TooLong,
                    // A misaligned atomic, which the peer would have refused.
                    Err(Refusal::OutOfBounds) => Failure::InvalidRequest,
                    Err(Refusal::Unsupported | Refusal::Lacks(_)) => Failure::DeviceRefused,
                    outcome => return outcome,
                }
            }
        };
        let operation = if is_datagram { operation } else { transport::Operation::Write };
        self.post_void(
            qp,
            id,
            Work { operation, extra: (Extra::None, 0), ..wr.work },
            wr.to,
            failure,
        )
    }

    /// Queues a WQE with no valid memory, of which nothing is ever sent. It fails in its turn.
    pub(super) fn post_void(
        &mut self,
        qp: Qp,
        id: RequestId,
        work: Work,
        to: Option<QpAddress>,
        failure: Failure,
    ) -> Result<(), Refusal> {
        self.post_wqe(qp, id, Request { work, payload: Loan::void(failure).into(), limit: 0, to })
    }

    fn post_wqe(&mut self, qp: Qp, id: RequestId, request: Request) -> Result<(), Refusal> {
        self.router.post(qp, id, request, &mut self.objects).map_err(|refused| refused.reason)
    }

    /// `ibv_post_recv`. As on a card, a bad lkey fails the receive only when a message comes for it.
    #[inline]
    pub fn post_recv(&mut self, qp: Qp, id: u64, sges: &[ibv_sge]) -> Result<(), Refusal> {
        let domain = self.objects.qps.get(qp).ok_or(Refusal::Closed)?.context.options.domain;
        self.queue_receive(qp, self.keyed_receive(domain, id, sges)).map_err(|it| it.reason)
    }

    /// `ibv_post_srq_recv`.
    #[inline]
    pub fn post_srq_recv(
        &mut self,
        queue: ReceiveQueue,
        id: u64,
        sges: &[ibv_sge],
    ) -> Result<(), Refusal> {
        let domain = self.objects.srqs.get(&queue).ok_or(Refusal::Closed)?.domain;
        let receive = self.keyed_receive(domain, id, sges);
        self.queue_shared_receive(queue, receive).map_err(|refused| refused.reason)
    }

    #[inline]
    fn queue_receive(&mut self, qp: Qp, receive: Receive) -> Result<(), Refused> {
        let id = receive.id;
        match self.router.post_receive(qp, receive) {
            Err(Refused { reason: Refusal::Closed, payload }) => {
                self.hold_receive(qp, Receive { id, payload })
            }
            outcome => outcome,
        }
    }

    /// Takes a receive for a queue pair that no back end has.
    #[cold]
    fn hold_receive(&mut self, qp: Qp, receive: Receive) -> Result<(), Refused> {
        let refuse = |reason, receive: Receive| Err(Refused { reason, payload: receive.payload });
        let Some(pair) = self.objects.qps.get_mut(qp) else {
            return refuse(Refusal::Closed, receive);
        };
        let options = &pair.context.options;
        match pair.status.state {
            QpState::Connecting | QpState::Ready => return refuse(Refusal::Closed, receive),
            _ if options.receive_queue.is_some() => return refuse(Refusal::Unsupported, receive),
            _ if pair.receives.len() >= options.receive_depth => {
                return refuse(Refusal::Full, receive);
            }
            QpState::Error => {
                let done = receive.complete(Some(qp), Err(Failure::Flushed), Detail::None);
                self.objects.complete_receive(done);
            }
            QpState::Init | QpState::Disconnected => pair.receives.push(receive),
        }
        Ok(())
    }

    #[inline]
    fn queue_shared_receive(&mut self, queue: ReceiveQueue, it: Receive) -> Result<(), Refused> {
        let srq = self.objects.srqs.get_mut(&queue).ok_or(Refusal::Closed);
        Receives::offer(srq.map(|srq| &mut srq.receives), it)?;
        self.router.all_mut().for_each(|backend| backend.draw_receives(queue, &mut self.objects));
        Ok(())
    }

    #[inline]
    fn keyed_receive(&self, domain: Domain, id: u64, sges: &[ibv_sge]) -> Receive {
        let payload = self.objects.keys.lend(domain, sges, true);
        let payload = payload.unwrap_or_else(|| Loan::void(Failure::LocalProtection).into());
        Receive { id: RequestId(id), payload }
    }

    #[inline]
    fn receive(&mut self, Sink(payload): Sink) -> Result<Receive, Refused> {
        if !self.objects.keys.vouches_for(&payload) {
            return Err(Refused { reason: Refusal::ForeignLoan, payload });
        }
        Ok(Receive { id: self.next_id(), payload })
    }

    #[inline]
    fn next_id(&mut self) -> RequestId {
        self.last_request += 1;
        RequestId(self.last_request)
    }
}
