//! Making queue pairs and shared queues.

use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::sync::Arc;

use enara_rdma_abi::*;

use super::CardBackend;
use crate::backend::closed;
use crate::card::completions::Reservation;
use crate::card::limits::{Shape, check_depth, count, kind, no_queue_pair};
use crate::card::pair::{Pair, State};
use crate::card::receives::{Layout, Receives};
use crate::card::sends::Sends;
use crate::card::srq::CardSrq;
use crate::card::sys::{Pd, QueuePair, Queues, Srq};

use crate::objects::{Objects, QpContext};
use crate::{Capability, Error, ErrorKind, QpAddress, ReceiveQueue, Service, WireProtocol};

impl CardBackend {
    /// A queue pair that takes receives. It is the caller's to [add](CardBackend::add) or
    /// [discard](CardBackend::discard).
    pub(super) fn make_pair(
        &mut self,
        context: &QpContext,
        objects: &mut Objects,
    ) -> Result<Box<Pair>, Error> {
        objects.admit(self.pairs.len())?;
        let options = &context.options;
        let shape = self.limits.shape(&self.card, options)?;
        if self.pairs.len() >= count(self.card.device.max_qp) {
            let (name, most) = (self.card.name(), self.card.device.max_qp);
            let message = format!("{name} has a max_qp of {most}, and all are in use: close some");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let (pd, mut reservations) = (self.domains.enter(options.domain)?, Vec::new());
        let mut pair =
            self.assemble(context, shape, pd, &mut reservations, objects).inspect_err(|_| {
                reservations
                    .drain(..)
                    .for_each(|reservation| self.completions.release(reservation));
                self.domains.leave(options.domain);
                self.review_shared(options.receive_queue, objects);
            })?;
        let atomics = self.limits.capabilities.has(Capability::Atomics);
        let atomic = if atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        match pair.start(&self.card, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomic) {
            Ok(()) => Ok(pair),
            Err(fault) => Err(self.discard(*pair, fault, objects)),
        }
    }

    pub(super) fn add(&mut self, pair: Box<Pair>) {
        let qp = pair.qp;
        self.deadlines.extend(pair.deadline.map(|deadline| (deadline, qp.number)));
        self.sharers.extend(pair.options.receive_queue.map(|_| (pair.device.number, qp.number)));
        self.pairs.insert(qp.number, pair);
    }

    /// Undoes a queue pair that was never added.
    pub(super) fn discard(
        &mut self,
        pair: Pair,
        cause: impl Into<Error>,
        objects: &mut Objects,
    ) -> Error {
        pair.device.close();
        pair.reservations.into_iter().for_each(|reservation| self.completions.release(reservation));
        self.domains.leave(pair.options.domain);
        self.review_shared(pair.options.receive_queue, objects);
        cause.into()
    }

    /// What it reserves is left in `reservations` if it fails.
    fn assemble(
        &mut self,
        context: &QpContext,
        shape: Shape,
        pd: Arc<Pd>,
        reservations: &mut Vec<Reservation>,
        objects: &mut Objects,
    ) -> Result<Box<Pair>, Error> {
        let &QpContext { qp, ref options, .. } = context;
        let (service, domain, depth) =
            (options.requester.service, options.domain, options.requester.depth);
        let (first_psn, queue_key) = options.psn_and_queue_key(&mut objects.random);
        let path_mtu = self.limits.mtu.bytes() as u16;
        let datagram = (service == Service::Datagram).then_some((path_mtu, queue_key));
        let layout = Layout { domain, pieces: shape.receive_pieces, datagram };

        reservations.push(self.completions.reserve(depth)?);
        let (shared, receives, receive_depth) = match options.receive_queue {
            Some(queue) => {
                let shared = self.shared_queue(queue, layout, objects)?;
                (Some(shared.device.clone()), shared.reservation, 0)
            }
            None => {
                reservations.push(self.completions.reserve(options.receive_depth)?);
                (None, reservations[1], options.receive_depth)
            }
        };
        let [sends, receives] =
            [reservations[0], receives].map(|reservation| self.completions.queue(reservation));
        let queues = Queues { pd: pd.clone(), sends, receives, shared };

        let device =
            QueuePair::new(queues, kind(service), shape.cap(depth, receive_depth), qp.number)
                .map_err(|fault| no_queue_pair(&self.card, fault))?;
        let address = QpAddress::new(Ipv6Addr::UNSPECIFIED.into(), device.number, first_psn);
        let sinks = (self.card.protocol == WireProtocol::Iwarp).then(|| pd.clone());
        Ok(Box::new(Pair {
            qp,
            state: State::Created,
            device,
            link: None,
            sends: Sends::new(qp, domain, shape, depth, sinks),
            receives: Receives::new(qp, layout, receive_depth),
            pd,
            options: options.clone(),
            reservations: std::mem::take(reservations),
            address: QpAddress { path_mtu, queue_key, ..address },
            told: None,
            ends: None,
            deadline: None,
            failure: None,
            is_drained: false,
            is_scheduled: false,
            handles: HashMap::new(),
        }))
    }

    /// The device's side of `queue`. The first queue pair to use it has it made, in its own domain,
    /// and it goes with the last.
    fn shared_queue(
        &mut self,
        queue: ReceiveQueue,
        layout: Layout,
        objects: &mut Objects,
    ) -> Result<&CardSrq, Error> {
        if let Some(token) = self.token_of(queue) {
            return Ok(&self.shared[&token]);
        }
        let depth = objects.srqs.get(&queue).ok_or_else(closed)?.receives.depth;
        let device = &self.card.device;
        check_depth(&self.card, "depth", depth, ("max_srq_wr", device.max_srq_wr))?;
        let layout = Layout { pieces: count(device.max_srq_sge).clamp(1, layout.pieces), ..layout };
        let (pd, token) = (self.domains.enter(layout.domain)?, self.new_token());
        let (device, reservation) = Srq::new(&pd, depth, layout.pieces, token)
            .and_then(|device| Ok((device, self.completions.reserve(depth)?)))
            .inspect_err(|_| self.domains.leave(layout.domain))?;
        let mut shared = CardSrq::new((queue, token), device, layout, (reservation, depth));
        shared.draw(&mut self.domains, objects);
        Ok(self.shared.entry(token).or_insert(shared))
    }

    /// A scan will do, as there are few SRQs.
    #[inline]
    pub(super) fn token_of(&self, queue: ReceiveQueue) -> Option<u32> {
        self.shared.iter().find_map(|(&token, shared)| (shared.queue == queue).then_some(token))
    }
}
