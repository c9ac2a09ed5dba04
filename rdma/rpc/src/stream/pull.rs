//! Fetches large bodies by RDMA read. A very long one comes a piece at a time, so a peer that names
//! one and never serves it ties up only the pieces, and small calls get through in between.

use std::collections::VecDeque;

use enara_rdma::{Buffer, Endpoint, Qp, RemoteRegion, Request};

use super::held::Held;
use crate::Status;

/// The most bytes in outstanding reads. A body of up to this is read whole, and stays where it lands.
const WINDOW: usize = 2 << 20;
const PIECE: usize = 256 << 10;

/// The most outstanding reads.
pub(super) const READS: u16 = 16;

struct Pull {
    id: u16,
    region: RemoteRegion,
    asked: usize,
    /// The reads that have not finished.
    reads: u16,
    /// After a failure nothing more is asked for.
    body: Result<Held, Status>,
}

impl Pull {
    /// The length of the next read, which is 0 when there is none.
    fn next_len(&self) -> usize {
        match self.region.len() as usize {
            _ if self.body.is_err() => 0,
            len if len <= WINDOW => len - self.asked,
            len => (len - self.asked).min(PIECE),
        }
    }

    fn ask(&mut self, endpoint: &mut Endpoint, qp: Qp, len: usize) -> Result<(), Status> {
        let range = self.asked as u64..(self.asked + len) as u64;
        let from = self.region.slice(range).map_err(Status::no_memory)?;
        let into = endpoint.alloc(len).map_err(Status::no_memory)?;
        endpoint.post(qp, Request::read(into, from)).map_err(Status::no_memory)?;
        self.asked += len;
        self.reads += 1;
        Ok(())
    }
}

/// The bodies being fetched. They finish in the order that they were added.
#[derive(Default)]
pub(crate) struct Pulls {
    queue: VecDeque<Pull>,
    /// The outstanding reads, and their bytes.
    reads: u16,
    bytes: usize,
}

impl Pulls {
    /// The region's length is within the limit on bodies.
    pub fn add(&mut self, id: u16, region: RemoteRegion) {
        let body = Ok(Held::Vec(Vec::new()));
        self.queue.push_back(Pull { id, region, asked: 0, reads: 0, body });
    }

    /// Fails a pull with `status`, once its outstanding reads have finished.
    pub fn abandon(&mut self, id: u16, status: Status) {
        if let Some(pull) = self.queue.iter_mut().find(|pull| pull.id == id) {
            pull.body = Err(status);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The oldest pull, if it no longer needs the peer's memory.
    #[inline]
    pub fn take_finished(&mut self) -> Option<(u16, Result<Held, Status>)> {
        let pull = self.queue.pop_front_if(|pull| pull.reads == 0 && pull.next_len() == 0)?;
        Some((pull.id, pull.body))
    }

    /// Posts the reads that there is room for. Returns whether a post failed.
    pub(super) fn ask(&mut self, endpoint: &mut Endpoint, qp: Qp) -> bool {
        let mut failed = false;
        for pull in &mut self.queue {
            while let len @ 1.. = pull.next_len() {
                if self.reads == READS || self.bytes + len > WINDOW {
                    return failed;
                }
                match pull.ask(endpoint, qp, len) {
                    Ok(()) => (self.reads, self.bytes) = (self.reads + 1, self.bytes + len),
                    Err(status) => {
                        pull.body = Err(status);
                        failed = true;
                    }
                }
            }
        }
        failed
    }

    /// Takes the oldest read's bytes. Returns whether its body has more to come.
    pub(super) fn on_read(&mut self, piece: Buffer) -> bool {
        let Some(pull) = self.queue.iter_mut().find(|pull| pull.reads > 0) else { return false };
        self.reads -= 1;
        self.bytes -= piece.len();
        pull.reads -= 1;
        let len = pull.region.len() as usize;
        match &mut pull.body {
            Ok(body) if piece.len() == len => *body = Held::Frozen(piece.freeze()),
            Ok(Held::Vec(body)) => match body.try_reserve_exact(len - body.len()) {
                Ok(()) => body.extend_from_slice(&piece),
                Err(error) => pull.body = Err(Status::no_memory(error)),
            },
            _ => {}
        }
        pull.next_len() > 0
    }
}
