//! The life of a queue pair: its creation, its completions, its connection and its end.
//!
//! A back end has a queue pair only while it is `Connecting` or `Ready`. Every back end finishes
//! WQEs and connections through the methods here, so the rules are the same on all of them.

use enara_rdma_proto::transport::Work;

use super::local_wqes::LocalWqe;
use super::queue_pair::QueuePair;
use super::{Deferred, Ending, NO_TICKET, Objects, QpContext, Receive, SendWqe};
use crate::event::{Detail, kind_of};
use crate::ids::serial;
use crate::{
    CmAnswer, Completion, CompletionQueue, Error, Event, Failure, Qp, QpAttributes, QpInit,
    QpOptions, QpState, QpStatus,
};

impl Objects {
    /// `number` is free, and the queues that `options` and `init` name exist.
    pub fn insert_qp(&mut self, number: u32, options: QpOptions, init: QpInit) -> Qp {
        let qp = Qp { serial: serial(), number, slot: self.qps.slots.vacant_key() as u32 };
        let (send_cq, recv_cq) = init.cqs.unwrap_or((options.cq, options.cq));
        let pair = QueuePair {
            context: QpContext { qp, options, init, attributes: QpAttributes::default() },
            status: QpStatus { state: QpState::Init, user_data: init.user_data, first_error: None },
            send_cq,
            recv_cq,
            receives: Vec::new(),
            requests: Vec::new(),
            fallback: None,
            cm_answer: CmAnswer::default(),
            is_resetting: false,
        };
        pair.parents().for_each(|parent| self.users.acquire(parent));
        self.qps.slots.insert(pair);
        self.qps.by_number.insert(number, qp);
        qp
    }

    /// Whatever a back end later reports of `qp` is discarded.
    pub fn remove_qp(&mut self, qp: Qp) {
        if self.qps.get(qp).is_some() {
            let pair = self.qps.slots.remove(qp.slot as usize);
            pair.parents().for_each(|parent| self.users.release(parent));
            self.qps.by_number.remove(&qp.number);
        }
    }

    #[inline(always)]
    pub fn complete_send(
        &mut self,
        qp: Qp,
        work: &Work,
        wqe: SendWqe,
        outcome: Result<(), Failure>,
    ) {
        let SendWqe { id, payload, ticket, found } = wqe;
        if let Err(failure) = outcome {
            self.fail_send(qp, *work, SendWqe { id, payload, ticket, found }, failure);
        } else if work.signalled
            && let Some(pair) = self.qps.get(qp)
        {
            let done = Completion::of_request(id, qp, work, Ok(()), found, payload);
            self.cqs.push(pair.send_cq, ticket, Event::Completed(done));
        } else if ticket != NO_TICKET {
            self.cqs.free_after(self.qps.get(qp).map(|pair| pair.send_cq), ticket, payload);
        }
        if !self.local_wqes.is_empty() {
            self.local_wqes.advance(qp);
            self.complete_local(qp, outcome.is_err());
        }
    }

    /// Completes the local WQEs whose turn it is. Behind a failure they count as flushed.
    #[cold]
    pub fn complete_local(&mut self, qp: Qp, is_flushed: bool) {
        while let Some(LocalWqe { completion, signalled, bind }) = self.local_wqes.pop_due(qp) {
            if let Some(bind) = bind.filter(|_| is_flushed)
                && let Some(mut windows) = self.keys.windows.lock()
            {
                windows.revoke(bind);
            }
            if let Some(pair) = self.qps.get(qp).filter(|pair| !pair.is_resetting)
                && (signalled || is_flushed)
            {
                let outcome = if is_flushed { Err(Failure::Flushed) } else { Ok(()) };
                let done = Completion { outcome, ..completion };
                self.cqs.push(pair.send_cq, NO_TICKET, Event::Completed(done));
            }
        }
    }

    #[cold]
    fn fail_send(&mut self, qp: Qp, work: Work, wqe: SendWqe, mut failure: Failure) {
        let Some(pair) = self.qps.get_mut(qp).filter(|pair| !pair.is_resetting) else {
            return self.cqs.free_after(None, wqe.ticket, wqe.payload);
        };
        if failure == Failure::Flushed && pair.fallback.is_some() {
            return pair.requests.push((work, wqe));
        } else if failure == Failure::LocalProtection {
            failure = wqe.payload.void_failure().unwrap_or(failure);
        }
        pair.status.first_error.get_or_insert(failure);
        let done = Completion::of_request(wqe.id, qp, &work, Err(failure), 0, wqe.payload);
        self.cqs.push(pair.send_cq, wqe.ticket, Event::Completed(done));
    }

    /// A receive that is flushed from a shared queue has no queue pair, and goes to the default CQ.
    #[inline(always)]
    pub fn complete_receive(&mut self, done: Completion) {
        if done.outcome.is_ok()
            && let Some(pair) = done.qp.and_then(|qp| self.qps.get(qp))
        {
            self.cqs.push(pair.recv_cq, NO_TICKET, Event::Completed(done));
        } else {
            self.fail_receive(done);
        }
    }

    #[cold]
    fn fail_receive(&mut self, done: Completion) {
        let cq = match done.qp.map(|qp| self.qps.get_mut(qp)) {
            None => CompletionQueue::default(),
            Some(None) => return,
            Some(Some(pair))
                if pair.is_resetting && pair.context.options.receive_queue.is_none() =>
            {
                return;
            }
            Some(Some(pair)) if done.outcome != Err(Failure::Flushed) => {
                pair.status.first_error = pair.status.first_error.or(done.outcome.err());
                pair.recv_cq
            }
            // `Objects::closed` decides whether it is flushed, once the reason is known.
            Some(Some(pair)) if pair.may_keep_receives() => {
                return pair.receives.push(Receive { id: done.id, payload: done.payload });
            }
            Some(Some(pair)) => pair.recv_cq,
        };
        self.cqs.push(cq, NO_TICKET, Event::Completed(done));
    }

    pub fn connected(&mut self, qp: Qp, data: Vec<u8>) {
        let Some(pair) = self.qps.get_mut(qp) else { return };
        pair.status.state = QpState::Ready;
        pair.fallback = None;
        self.cqs.push(pair.context.options.cq, NO_TICKET, Event::Connected { qp, data });
    }

    /// A back end has completed all the WQEs of `qp`, and lets go of it. If `peer_left`, that is for
    /// a DREQ, which by itself moves no queue pair to the error state.
    pub fn closed(&mut self, qp: Qp, ending: Ending, peer_left: bool) {
        let Some(pair) = self.qps.get_mut(qp) else { return };
        let Ending { reason, cause, data } = ending;
        if let Some(mut request) = pair.fallback.take()
            && let Some(failure) = reason.filter(|&failure| failure != Failure::Rejected)
        {
            let message = format!("RDMA to {} did not connect, as {failure}", request.to);
            request.fallback = Some(cause.unwrap_or(Error::new(kind_of(failure), message)));
            request.timeout = None;
            return self.deferred.push_back(Deferred::FallBack(request));
        }
        let is_sound = pair.context.init.persistent && pair.status.first_error.is_none();
        pair.status.state = match reason {
            Some(Failure::NoListener) if is_sound => QpState::Init,
            _ if is_sound && peer_left => QpState::Disconnected,
            _ => QpState::Error,
        };
        let cq = pair.context.options.cq;
        let is_persistent = pair.context.init.persistent;
        if pair.status.state == QpState::Error {
            let receives = std::mem::take(&mut pair.receives);
            for (work, wqe) in std::mem::take(&mut pair.requests) {
                self.fail_send(qp, work, wqe, Failure::Flushed);
            }
            for receive in receives {
                self.fail_receive(receive.complete(Some(qp), Err(Failure::Flushed), Detail::None));
            }
        }
        self.cqs.push(cq, NO_TICKET, Event::Closed { qp, reason, cause, data });
        if !is_persistent {
            self.remove_qp(qp);
        }
    }
}
