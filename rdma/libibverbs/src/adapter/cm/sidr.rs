//! The UDP port space, in which a client only asks for the listener's UD queue pair.

use std::net::SocketAddr;
use std::time::Instant;

use enara_rdma_abi::*;
use enara_rdma_engine::{Engine, Incoming};
use enara_rdma_proto::cm::{PortSpace, SidrReply, SidrRequest};
use enara_rdma_proto::wire::Marks;
use rustix::io::Errno;

use super::id::{Parameters, State};
use super::linger::LINGER;
use crate::adapter::{Adapter, Handle, Notice};
use crate::qp_attr::MAX_24_BITS;
use crate::{Result, explain};

impl Adapter {
    /// `rdma_connect`.
    pub(super) fn send_sidr_req(
        &mut self,
        handle: Handle,
        to: SocketAddr,
        parameters: &Parameters,
    ) -> Result<()> {
        let id = self.ids.get(handle)?;
        let from = id.ends.local.ok_or(Errno::INVAL)?;
        let request = SidrRequest { from, to, data: padded(&parameters.data)? };
        let marks = Marks { traffic_class: id.traffic_class, priority: 0 };
        let request = self.shards.first().engine.send_sidr_req(request, marks).map_err(explain)?;
        id.attempt.get_or_insert_with(|| (parameters.clone(), Instant::now() + LINGER));
        id.state = State::Asking(request);
        id.qp =
            parameters.own.and_then(|own| Some((self.shards.of(own).qps.get(own).ok()?.qp, own)));
        self.sidr_requests.insert(request, handle);
        self.shards.first().progress.on_arm();
        self.flush();
        Ok(())
    }

    /// `rdma_accept`, which leads to no event.
    pub(super) fn accept_sidr_req(
        &mut self,
        handle: Handle,
        parameters: &Parameters,
    ) -> Result<()> {
        let own =
            parameters.own.and_then(|own| Some((self.shards.of(own).qps.get(own).ok()?.qp, own)));
        let named = parameters.param.map(|param| param.qp_num & MAX_24_BITS);
        let qp = own.map(|(qp, _)| Engine::qp_number(qp)).or(named).ok_or(Errno::INVAL)?;
        let (id, data) = (self.ids.get(handle)?, padded(&parameters.data)?);
        let request = id.request.take().ok_or(Errno::INVAL)?;
        let reply =
            SidrReply { qp, queue_key: RDMA_UDP_QKEY, data, ..reply(&request, SidrReply::VALID) };
        id.state = State::Ended;
        id.qp = own;
        self.shards.first().engine.send_sidr_rep(request, reply);
        self.flush();
        Ok(())
    }

    /// `data` fits.
    pub(super) fn decline_sidr_req(&mut self, request: Incoming, status: u8, data: &[u8]) {
        let reply = SidrReply { data: padded(data).unwrap_or([0; _]), ..reply(&request, status) };
        self.shards.first().engine.send_sidr_rep(request, reply);
    }

    pub(in crate::adapter) fn poll_sidr(&mut self) {
        while let Some((request, reply)) = self.shards.first().engine.next_sidr_outcome() {
            if let Some(id) = self.sidr_requests.remove(&request) {
                self.on_sidr_outcome(id, reply);
            }
        }
    }

    fn on_sidr_outcome(&mut self, handle: Handle, reply: Option<SidrReply>) {
        if reply.as_ref().is_some_and(|it| it.status == SidrReply::UNSUPPORTED)
            && self.will_retry(handle)
        {
            return;
        }
        let Ok(id) = self.ids.get(handle) else { return };
        id.state = State::Ended;
        let mut notice = Notice {
            kind: RDMA_CM_EVENT_UNREACHABLE,
            status: reply.as_ref().map_or(-libc::ETIMEDOUT, |reply| reply.status.into()),
            data: reply.as_ref().map(|reply| reply.data.to_vec()).unwrap_or_default(),
            ..Notice::default()
        };
        if let (Some(reply), Some(peer), 0) = (reply, id.ends.peer, notice.status) {
            let mut vector = self.device.vector(peer.ip().to_canonical());
            vector.grh.traffic_class = id.traffic_class;
            notice.kind = RDMA_CM_EVENT_ESTABLISHED;
            notice.service = Some(Box::new((vector, reply.qp, reply.queue_key)));
        }
        self.post_event(handle, notice);
    }
}

fn reply(request: &Incoming, status: u8) -> SidrReply {
    SidrReply::new(status, PortSpace::Udp.service_id(request.local().port()))
}

fn padded<const N: usize>(data: &[u8]) -> Result<[u8; N]> {
    let mut padded = [0; N];
    padded.get_mut(..data.len()).ok_or(Errno::INVAL)?.copy_from_slice(data);
    Ok(padded)
}
