//! The calls that only librdmacm makes.

use std::any::Any;
use std::net::{IpAddr, SocketAddr};

use enara_rdma_proto::cm::{SidrReply, SidrRequest};
use enara_rdma_proto::wire::Marks;

use super::Engine;
use crate::backend::{canonical, closed, padded};
use crate::{Binding, CmAnswer, Error, ErrorKind, Incoming, Qp};

/// A connection request on its way from one engine to another.
pub struct Handover {
    incoming: Incoming,
    state: Box<dyn Any>,
}

/// # rdma_cm
impl Engine {
    /// Listens on the preferred back end, and returns the address. Requests go to the default CQ.
    /// Those of the UDP port space ask for a datagram service, and need [`Engine::send_sidr_rep`].
    pub fn bind(&mut self, binding: Binding) -> Result<SocketAddr, Error> {
        self.router.preferred()?.bind(binding)
    }

    /// Undoes [`Engine::bind`], for a binding that named its port.
    pub fn unbind(&mut self, binding: Binding) {
        self.router.all_mut().for_each(|backend| backend.unbind(binding));
    }

    /// Tells a client that nothing listens on its port.
    pub fn refuse(&mut self, incoming: Incoming) {
        match self.router.software_mut() {
            Some(roce) => roce.refuse(&incoming),
            None => self.router.reject(&incoming, None),
        }
    }

    /// Gives a request up, for another engine on the same address to [take over](Engine::take_over).
    pub fn hand_over(&mut self, incoming: Incoming) -> Result<Handover, Error> {
        let now = self.clock.now();
        let backend = self.router.by_transport(incoming.transport).ok_or_else(closed)?;
        let state = backend.hand_over(now, &incoming).ok_or_else(|| incoming.expired())?;
        Ok(Handover { incoming, state })
    }

    /// Makes another engine's request one that this engine can accept.
    pub fn take_over(&mut self, Handover { incoming, state }: Handover) -> Result<Incoming, Error> {
        let backend = self.router.by_transport(incoming.transport).ok_or_else(closed)?;
        let link = backend.take_over(self.clock.now(), state, &mut self.objects)?;
        Ok(Incoming { link, ..incoming })
    }

    /// Looks for the next hop to `to`, and says whether it has answered. Call it until it has, or
    /// else end with [`Engine::stop_resolving`]. It fails if there is no route.
    pub fn resolve(&mut self, from: IpAddr, to: SocketAddr) -> Result<bool, Error> {
        let to = canonical(to);
        match self.router.software_mut().filter(|roce| roce.port().is_some()) {
            _ if from == to.ip() => Ok(true),
            Some(roce) => roce.resolve(from, to.ip()),
            None => Ok(self.neighbours.resolve(from, to)?),
        }
    }

    /// Frees what [`Engine::resolve`] holds for `to`.
    pub fn stop_resolving(&mut self, to: IpAddr) {
        self.neighbours.stop(to.to_canonical());
    }

    /// What goes with a queue pair's latest connection event.
    pub fn cm_answer(&self, qp: Qp) -> CmAnswer {
        self.objects.qps.get(qp).map(|pair| pair.cm_answer).unwrap_or_default()
    }

    /// Sends an RTU that is [held](crate::CmOptions::holds_rtu).
    pub fn confirm(&mut self, qp: Qp) {
        if let Some(roce) = self.router.software_mut() {
            roce.confirm(self.clock.now(), qp);
        }
    }

    /// Closes a queue pair. If its RTU is held, the listener gets a REJ with `data`.
    pub fn reject_reply(&mut self, qp: Qp, data: &[u8]) {
        if let Some(roce) = self.router.software_mut() {
            roce.reject_reply(qp, padded(data));
        }
        self.close(qp);
    }

    /// Asks a listener of the UDP port space for its queue pair, and returns the request's id.
    pub fn send_sidr_req(&mut self, mut request: SidrRequest, marks: Marks) -> Result<u32, Error> {
        let message = "only software RoCE has the UDP port space: use `udp` or a port";
        let roce = self
            .router
            .software_mut()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, message))?;
        request.from = canonical(request.from);
        request.to = canonical(request.to);
        roce.send_sidr_req(request, marks, &mut self.objects)
    }

    /// The id of such a request that has ended, with its reply unless it timed out.
    pub fn next_sidr_outcome(&mut self) -> Option<(u32, Option<SidrReply>)> {
        self.router.software_mut()?.next_sidr_outcome()
    }

    /// Ends such a request, with no outcome.
    pub fn cancel_sidr_req(&mut self, id: u32) {
        if let Some(roce) = self.router.software_mut() {
            roce.cancel_sidr_req(id);
        }
    }

    /// Answers a client of the UDP port space.
    pub fn send_sidr_rep(&mut self, incoming: Incoming, reply: SidrReply) {
        if let Some(roce) = self.router.software_mut() {
            roce.send_sidr_rep(self.clock.now(), &incoming, reply);
        }
    }
}
