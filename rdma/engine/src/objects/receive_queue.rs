//! Posted receives: a queue pair's own, and shared receive queues.

use std::collections::VecDeque;
use std::task::Waker;

use enara_rdma_proto::transport::Delivery;
use enara_rdma_proto::wire::Extra;

use crate::event::Detail;
use crate::{Completion, Domain, Failure, Operation, Payload, Qp, Refusal, Refused, RequestId};

pub(crate) struct Receive {
    pub id: RequestId,
    pub payload: Payload,
}

impl Receive {
    #[inline]
    pub fn complete(
        self,
        qp: Option<Qp>,
        delivery: Result<Delivery, Failure>,
        detail: Detail,
    ) -> Completion {
        // Deregistered memory has no room, which is all that a responder sees of it.
        let delivery = match delivery {
            Err(Failure::TooLong) if self.payload.is_withdrawn() => Err(Failure::LocalProtection),
            other => other,
        };
        let written = delivery.is_ok_and(|delivery| delivery.written);
        Completion {
            id: self.id,
            qp,
            operation: if written { Operation::Written } else { Operation::Receive },
            outcome: delivery.map(drop),
            len: delivery.map_or(0, |delivery| delivery.len),
            extra: delivery.map_or((Extra::None, 0), |delivery| delivery.extra),
            solicited: delivery.is_ok_and(|delivery| delivery.solicited),
            detail,
            opcode: crate::Opcode::Usual,
            payload: self.payload,
        }
    }
}

/// Posted receives, oldest first.
pub(crate) struct Receives {
    pub(super) queue: VecDeque<Receive>,
    pub depth: usize,
    /// Those that a card has drawn and not yet completed, which count against the depth.
    pub drawn: usize,
}

impl Receives {
    pub fn new(depth: usize) -> Self {
        Self { queue: VecDeque::with_capacity(depth), depth, drawn: 0 }
    }

    /// Returns `false` if more than `depth` are posted.
    pub fn resize(&mut self, depth: usize) -> bool {
        let Some(room) = depth.checked_sub(self.queue.len() + self.drawn) else { return false };
        self.queue.reserve(room + self.drawn);
        self.depth = depth;
        true
    }

    /// Adds `receive` to `queue`, if there is a queue and it has room.
    #[inline]
    pub fn offer(queue: Result<&mut Self, Refusal>, receive: Receive) -> Result<(), Refused> {
        let reason = match (receive.payload.checked_len(), queue) {
            (None, _) => Refusal::TooLong,
            (_, Err(reason)) => reason,
            (_, Ok(Self { queue, depth, drawn })) if queue.len() + *drawn < *depth => {
                queue.push_back(receive);
                return Ok(());
            }
            _ => Refusal::Full,
        };
        Err(Refused { reason, payload: receive.payload })
    }

    /// The oldest, for a card. If `fairly`, half are left for another back end.
    #[inline]
    pub fn draw(&mut self, fairly: bool) -> Option<Receive> {
        let is_due = !fairly || self.drawn < self.queue.len();
        self.queue.pop_front_if(|_| is_due).inspect(|_| self.drawn += 1)
    }

    /// Takes back, oldest first, all that a card drew and did not use.
    pub fn put_back(&mut self, receives: Vec<Receive>) {
        receives.into_iter().rev().for_each(|receive| self.queue.push_front(receive));
        self.drawn = 0;
    }

    pub fn flush(&mut self, qp: Option<Qp>) -> impl Iterator<Item = Completion> {
        self.queue
            .drain(..)
            .map(move |receive| receive.complete(qp, Err(Failure::Flushed), Detail::None))
    }
}

/// A shared receive queue.
pub(crate) struct Srq {
    pub receives: Receives,
    pub domain: Domain,
    /// Woken once, when fewer than this many receives are left.
    pub limit: Option<(usize, Waker)>,
}

impl Srq {
    pub fn new(domain: Domain, depth: usize) -> Self {
        Self { receives: Receives::new(depth), domain, limit: None }
    }

    pub fn pop(&mut self) -> Option<Receive> {
        let receive = self.receives.queue.pop_front()?;
        if let Some((_, waker)) =
            self.limit.take_if(|(limit, _)| self.receives.queue.len() < *limit)
        {
            waker.wake();
        }
        Some(receive)
    }
}
