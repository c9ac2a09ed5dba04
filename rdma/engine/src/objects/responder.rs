//! What a software responder works on: its queue pair's receives, and registered memory.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use enara_rdma_proto::transport::{self, Access, Delivery, Target};
use enara_rdma_proto::wire::Remote;

use super::{Objects, QpContext, Receive, Receives};
use crate::event::Detail;
use crate::memory::{Accessor, Memory};
use crate::{Domain, Failure, Payload, Qp, ReceiveQueue, Refusal, Rights};

/// The receive side of a queue pair on a software back end.
pub(crate) struct RecvQueue {
    pub qp: Qp,
    pub domain: Domain,
    /// What the peer may do at all, whatever a key allows.
    pub rights: Rights,
    source: Source,
    /// The receive that the message now arriving goes into.
    current: Option<Receive>,
}

enum Source {
    Own(Receives),
    Shared(ReceiveQueue),
}

impl RecvQueue {
    pub fn new(QpContext { qp, options, attributes, .. }: &QpContext) -> Self {
        let source = options
            .receive_queue
            .map_or_else(|| Source::Own(Receives::new(options.receive_depth)), Source::Shared);
        Self { qp: *qp, domain: options.domain, rights: attributes.access, source, current: None }
    }

    #[inline]
    pub fn own(&mut self) -> Result<&mut Receives, Refusal> {
        if let Source::Own(receives) = &mut self.source {
            Ok(receives)
        } else {
            Err(Refusal::Unsupported)
        }
    }

    /// How many receives it has, unless it shares them.
    #[inline]
    pub fn posted(&self) -> Option<usize> {
        let Source::Own(receives) = &self.source else { return None };
        Some(receives.queue.len() + usize::from(self.current.is_some()))
    }

    /// The memory of the receive that a message is arriving in.
    pub fn current_payload(&mut self) -> Option<&mut Payload> {
        self.current.as_mut().map(|receive| &mut receive.payload)
    }

    pub fn flush(&mut self, objects: &mut Objects) {
        self.finish(Err(Failure::Flushed), Detail::None, objects);
        if let Source::Own(receives) = &mut self.source {
            receives.flush(Some(self.qp)).for_each(|done| objects.complete_receive(done));
        }
    }

    #[inline(always)]
    pub fn accessor(&self) -> Accessor {
        Accessor { domain: self.domain, qp: self.qp }
    }

    #[inline]
    pub fn finish(
        &mut self,
        delivery: Result<Delivery, Failure>,
        detail: Detail,
        objects: &mut Objects,
    ) {
        if let Some(receive) = self.current.take() {
            objects.complete_receive(receive.complete(Some(self.qp), delivery, detail));
        }
    }
}

/// What a responder works on while it handles a packet.
pub(crate) struct RxContext<'a> {
    pub rq: &'a mut RecvQueue,
    pub objects: &'a mut Objects,
}

impl RxContext<'_> {
    #[inline]
    fn open(&mut self, remote: Remote, needed: Rights) -> Option<(&Memory, usize)> {
        let opened = self.objects.keys.open(&self.rq.accessor(), remote, needed);
        let opened = opened.filter(|_| self.rq.rights.contains(needed));
        self.objects.stats.access_denied += u64::from(opened.is_none());
        opened
    }
}

#[inline]
fn needed_for(access: Access) -> Rights {
    match access {
        Access::Read => Rights::READ,
        Access::Write => Rights::WRITE,
        Access::Atomic => Rights::ATOMIC,
    }
}

impl Target for RxContext<'_> {
    #[inline]
    fn reserve_receive(&mut self) -> Option<usize> {
        if self.rq.current.is_none() {
            self.rq.current = match &mut self.rq.source {
                Source::Own(receives) => receives.queue.pop_front(),
                Source::Shared(queue) => self.objects.srqs.get_mut(queue)?.pop(),
            };
        }
        self.rq.current.as_ref().map(|receive| receive.payload.len())
    }

    #[cold]
    fn is_receive_broken(&self) -> bool {
        self.rq.current.as_ref().is_some_and(|receive| receive.payload.is_withdrawn())
    }

    #[inline]
    fn place(&mut self, offset: usize, bytes: &[u8]) {
        if let Some(receive) = &mut self.rq.current {
            receive.payload.scatter(offset, bytes);
        }
    }

    #[inline]
    fn deliver(&mut self, delivery: Result<Delivery, Failure>) {
        self.rq.finish(delivery, Detail::None, self.objects);
    }

    #[inline]
    fn serves(&self, access: Access) -> bool {
        self.rq.rights.contains(needed_for(access))
    }

    #[inline]
    fn permits(&mut self, remote: Remote, access: Access) -> bool {
        self.open(remote, needed_for(access)).is_some()
    }

    #[inline(always)]
    fn write(&mut self, remote: Remote, bytes: &[u8]) -> bool {
        matches!(self.open(remote, Rights::WRITE), Some((memory, offset)) if memory.write(offset, bytes))
    }

    fn atomic(&mut self, remote: Remote, operation: transport::Operation) -> Option<u64> {
        let (memory, offset) = self.open(remote, Rights::ATOMIC)?;
        let word = memory.word(offset)?;
        match operation {
            transport::Operation::FetchAdd { add } => Some(word.fetch_add(add, AcqRel)),
            transport::Operation::CompareSwap { compare, swap } => Some(
                word.compare_exchange(compare, swap, AcqRel, Acquire).unwrap_or_else(|found| found),
            ),
            _ => None,
        }
    }

    fn invalidate(&mut self, key: u32) -> bool {
        let allowed = self.objects.keys.invalidate(&self.rq.accessor(), key);
        self.objects.stats.access_denied += u64::from(!allowed);
        allowed
    }
}
