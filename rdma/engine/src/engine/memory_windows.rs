//! Allocating, binding and invalidating memory windows.

use enara_rdma_proto::transport::{Operation, Work};
use enara_rdma_proto::wire::Extra;

use super::{Engine, SendWr};
use crate::objects::LocalWqe;
use crate::{
    Completion, Domain, Failure, MwBind, MwType, Opcode, Payload, Qp, QpState, Refusal, RequestId,
};

/// A WQE that the queue pair executes by itself.
#[derive(Clone, Copy, Debug)]
pub enum LocalWr {
    /// Binds a memory window.
    Bind(MwBind),
    /// Invalidates the window of type 2 that has this rkey.
    Invalidate(u32),
}

/// # Memory windows
impl Engine {
    /// `ibv_alloc_mw`. Returns the window's first rkey, which opens nothing.
    pub fn allocate_window(&mut self, domain: Domain, kind: MwType) -> u32 {
        self.objects.users.acquire(domain.into());
        self.objects.keys.allocate_window(&mut self.objects.random, domain, kind)
    }

    /// `ibv_dealloc_mw`. Returns whether the window existed.
    pub fn deallocate_window(&mut self, key: u32) -> bool {
        let domain = self.objects.keys.windows.lock().and_then(|mut it| it.remove(key));
        domain.inspect(|&domain| self.objects.users.release(domain.into())).is_some()
    }

    /// Makes the windows of `other`, which has the same regions, this engine's too.
    pub fn share_windows(&mut self, other: &Self) {
        self.objects.keys.windows = other.objects.keys.windows.clone();
    }

    /// Whether a keyed region has windows bound to it, and so must stay as it is.
    pub fn has_windows(&self, region: u32) -> bool {
        self.objects.keys.windows.are_on(region)
    }

    /// As [`Engine::post_send`]. The WQE takes effect at once, and completes in its turn.
    pub fn post_local(
        &mut self,
        qp: Qp,
        id: u64,
        wr: LocalWr,
        signalled: bool,
    ) -> Result<(), Refusal> {
        let (address, key, extra, fenced, solicited) = (0, 0, (Extra::None, 0), false, false);
        let operation = Operation::Write;
        let work = Work { operation, len: 0, address, key, extra, signalled, fenced, solicited };
        let room = self.send_queue_room(qp).unwrap_or(0);
        let pair = self.objects.qps.get(qp).ok_or(Refusal::Closed)?;
        let (domain, depth) = (pair.context.options.domain, pair.context.options.requester.depth);
        if !matches!(pair.status.state, QpState::Connecting | QpState::Ready) {
            return self.post_send(qp, &SendWr { id, work, to: None, sges: &[], inline: None });
        } else if room <= self.objects.local_wqes.count(qp) {
            return Err(Refusal::Full);
        }
        let keys = &mut self.objects.keys;
        let (opcode, is_done, failure) = match wr {
            LocalWr::Bind(bind) => (Opcode::Bind, keys.bind(domain, qp, bind), Failure::BadBind),
            LocalWr::Invalidate(key) => {
                let is_done =
                    keys.windows.lock().is_some_and(|mut it| it.invalidate(domain, None, key));
                (Opcode::LocalInvalidate, is_done, Failure::DeviceRefused)
            }
        };
        if !is_done {
            return self.post_void(qp, RequestId(id), work, None, failure);
        }
        let done = Completion::of_request(RequestId(id), qp, &work, Ok(()), 0, Payload::None);
        let bind = if let LocalWr::Bind(bind) = wr { Some(bind) } else { None };
        let wqe = LocalWqe { completion: Completion { opcode, ..done }, signalled, bind };
        self.objects.local_wqes.push(qp, depth - room, wqe);
        self.objects.complete_local(qp, false);
        Ok(())
    }
}
