//! Creating, modifying and destroying queue pairs and shared receive queues.

use std::task::Waker;

use enara_rdma_proto::transport::RequesterOptions;
use rand_chacha::rand_core::Rng;

use super::Engine;
use crate::address::QP_NUMBERS;
use crate::backend::closed;
use crate::config::check_depth;
use crate::ids::serial;
use crate::objects::{Ending, QpContext, Srq};
use crate::{
    Capability, Domain, Error, ErrorKind, Event, Object, Operation, Qp, QpAddress, QpAttributes,
    QpInit, QpOptions, QpState, QpStatus, ReceiveQueue, Refusal, Service, invalid,
};

/// # Queue pairs
impl Engine {
    /// Creates a queue pair in [`QpState::Init`]. It has its number, and takes receives. It gets a
    /// peer by [`Engine::connect`], [`Engine::accept`] or [`Engine::establish`].
    pub fn create_qp(&mut self, options: &QpOptions, init: QpInit) -> Result<Qp, Error> {
        options.check()?;
        let objects = &mut self.objects;
        for cq in init.cqs.into_iter().flat_map(<[_; 2]>::from).chain([options.cq]) {
            objects.cqs.len(cq)?;
        }
        if options.receive_queue.is_some_and(|queue| !objects.srqs.contains_key(&queue)) {
            return Err(invalid(
                "the receive queue is destroyed, or another endpoint's: create one here",
            ));
        }
        objects.admit(objects.qps.by_number.len() / objects.backends)?;
        loop {
            // A random number is one more thing for an off-path attacker to guess.
            let (random, count) = (objects.random.next_u32(), objects.qps.by_number.len());
            let number = self
                .router
                .software_mut()
                .map_or(Ok(random >> 8), |it| it.number(random, count))?;
            if QP_NUMBERS.contains(&number)
                && !objects.qps.by_number.contains_key(&number)
                && self.router.all().all(|backend| backend.is_number_free(number))
            {
                return Ok(objects.insert_qp(number, options.clone(), init));
            }
        }
    }

    /// The number of a queue pair. On software RoCE it is the one on the wire.
    pub fn qp_number(qp: Qp) -> u32 {
        qp.number
    }

    /// The state of a queue pair, unless it is destroyed.
    #[inline]
    pub fn qp_status(&self, qp: Qp) -> Option<QpStatus> {
        self.objects.qps.get(qp).map(|pair| pair.status)
    }

    /// Replaces a queue pair's settings, except its service, domain, depths and queues. The access
    /// rights and the Q_Key apply at once, and the rest from its next change of state.
    pub fn modify_qp(&mut self, qp: Qp, options: QpOptions, attributes: QpAttributes) {
        let Some(pair) = self.objects.qps.get_mut(qp) else { return };
        let QpOptions { domain, receive_depth, receive_queue, cq, .. } = pair.context.options;
        let RequesterOptions { service, depth, .. } = pair.context.options.requester;
        let requester = RequesterOptions { service, depth, ..options.requester };
        pair.context.options =
            QpOptions { requester, domain, receive_depth, receive_queue, cq, ..options };
        pair.context.attributes = attributes;
        self.router.all_mut().for_each(|backend| backend.modify(&pair.context));
    }

    /// Puts a queue pair on the preferred back end with no connection manager. A UD one is then
    /// ready, and any other has an [address](Engine::qp_address).
    pub fn activate(&mut self, qp: Qp) -> Result<(), Error> {
        let context = self.unattached(qp)?;
        self.router.preferred()?.create(&context, &mut self.objects)?;
        let is_datagram = context.options.requester.service == Service::Datagram;
        self.attached(qp, if is_datagram { QpState::Ready } else { QpState::Connecting });
        Ok(())
    }

    /// What a peer needs to reach a queue pair that is on a RoCE back end or a card.
    pub fn qp_address(&mut self, qp: Qp) -> Result<QpAddress, Error> {
        self.router.owner(qp).ok_or_else(closed)?.address(qp)
    }

    /// Connects a queue pair to `peer` with no handshake, and activates it first if need be. It
    /// assumes that the peer serves 16 reads at once.
    pub fn establish(&mut self, qp: Qp, peer: QpAddress) -> Result<(), Error> {
        if self.unattached(qp).is_ok() {
            self.activate(qp)?;
        }
        let owner = self.router.owner(qp).ok_or_else(closed)?;
        let context = self.objects.qps.get(qp).map(|pair| &pair.context);
        owner.establish(context.ok_or_else(closed)?, peer)?;
        self.attached(qp, QpState::Ready);
        Ok(())
    }

    /// RTR to RTS: gives a queue pair that was established on software RoCE its present first PSN,
    /// timeouts and retries, and the most reads that it may make at once. It has sent no request yet.
    pub fn start_sending(&mut self, qp: Qp, max_reads: u8) {
        if let (Some(roce), Some(pair)) = (self.router.software_mut(), self.objects.qps.get(qp)) {
            roce.start_sending(&pair.context, max_reads);
        }
    }

    /// Moves a queue pair to [`QpState::Error`], and disconnects its peer. Its WQEs are flushed, and
    /// [`Event::Closed`] follows them, unless it was in that state already.
    pub fn close(&mut self, qp: Qp) {
        match self.qp_status(qp).map(|status| status.state) {
            None | Some(QpState::Error) => {}
            Some(QpState::Init | QpState::Disconnected) => {
                self.objects.closed(qp, Ending::default(), false);
            }
            Some(QpState::Connecting | QpState::Ready) => {
                if let Some(owner) = self.router.owner(qp) {
                    owner.close(qp, &mut self.objects);
                }
            }
        }
    }

    /// Closes a persistent queue pair, discards its completions, and returns it to
    /// [`QpState::Init`]. Completions of an SRQ's receives stay, as the program must post those again.
    /// On a card, wait for [`Event::Closed`] first.
    pub fn reset_qp(&mut self, qp: Qp) {
        let Some(pair) = self.objects.qps.get_mut(qp) else { return };
        if pair.status.state != QpState::Init {
            pair.is_resetting = true;
            self.close(qp);
        }
        let Some(pair) = self.objects.qps.get_mut(qp) else { return };
        pair.is_resetting = false;
        pair.status = QpStatus { state: QpState::Init, first_error: None, ..pair.status };
        pair.receives.clear();
        let has_srq = pair.context.options.receive_queue.is_some();
        let is_stale = |event: &Event| {
            matches!(event, Event::Completed(done) if done.qp == Some(qp)
                && !(has_srq && matches!(done.operation, Operation::Receive | Operation::Written)))
        };
        for cq in [pair.send_cq, pair.recv_cq] {
            self.objects.cqs.extract(cq, is_stale);
        }
    }

    /// Resets a queue pair, and frees its number.
    pub fn destroy_qp(&mut self, qp: Qp) {
        self.reset_qp(qp);
        self.objects.remove_qp(qp);
    }

    /// Whether a queue pair, SRQ, listener or [keyed region](Engine::register_memory) depends on a
    /// domain, CQ or SRQ.
    pub fn is_in_use(&self, object: impl Into<Object>) -> bool {
        self.objects.users.contains(object.into())
    }

    /// Creates an SRQ of up to `depth` receives, whose lkeys are checked against `domain`.
    pub fn create_srq(&mut self, domain: Domain, depth: usize) -> Result<ReceiveQueue, Error> {
        self.router.check()?;
        check_depth("receive depth", depth)?;
        let shared = Capability::SharedReceiveQueue;
        if !self.router.all().any(|backend| backend.capabilities().has(shared)) {
            return Err(Error::new(ErrorKind::Unsupported, Refusal::Lacks(shared).to_string()));
        }
        let queue = ReceiveQueue(serial());
        self.objects.srqs.insert(queue, Srq::new(domain, depth));
        self.objects.users.acquire(domain.into());
        Ok(queue)
    }

    /// Gives an SRQ of the software back ends another depth. Returns `false` if it holds more receives.
    pub fn resize_srq(&mut self, queue: ReceiveQueue, depth: usize) -> bool {
        self.objects.srqs.get_mut(&queue).is_some_and(|srq| srq.receives.resize(depth))
    }

    /// Arms an SRQ to wake `waker` once, when a software back end leaves it with fewer than `limit`
    /// receives. A limit of 0 disarms it.
    pub fn arm_srq(&mut self, queue: ReceiveQueue, limit: usize, waker: Waker) {
        if let Some(srq) = self.objects.srqs.get_mut(&queue) {
            srq.limit = Some((limit, waker));
        }
    }

    /// The limit that an SRQ is armed with, or 0.
    pub fn srq_limit(&self, queue: ReceiveQueue) -> usize {
        let armed = self.objects.srqs.get(&queue).and_then(|srq| srq.limit.as_ref());
        armed.map_or(0, |&(limit, _)| limit)
    }

    /// Flushes an SRQ's receives to the default CQ. Queue pairs that still use it find it empty, or
    /// are closed if they are a card's.
    pub fn destroy_srq(&mut self, queue: ReceiveQueue) {
        self.router.all_mut().for_each(|backend| backend.return_receives(queue, &mut self.objects));
        self.objects.remove_srq(queue);
    }

    /// The settings of a queue pair that is in [`QpState::Init`].
    pub(super) fn unattached(&self, qp: Qp) -> Result<QpContext, Error> {
        let pair = self.objects.qps.get(qp).ok_or_else(closed)?;
        if pair.status.state != QpState::Init {
            return Err(invalid("the queue pair has had a peer already: reset it, or create one"));
        }
        Ok(pair.context.clone())
    }

    /// A back end has taken `qp`, and now gets the receives that were waiting.
    pub(super) fn attached(&mut self, qp: Qp, state: QpState) {
        let Some(pair) = self.objects.qps.get_mut(qp) else { return };
        if pair.status.state != QpState::Ready {
            pair.status.state = state;
        }
        self.router.repost(qp, &mut self.objects);
    }
}
