//! A wire that fragments the multipath packets which the path cannot carry.

use enara_rdma_proto::multipath::Fragmenter;
use enara_rdma_proto::wire::Header;

use crate::Stats;
use crate::objects::{NO_TICKET, Ticket};
use crate::wire::{Path, Stage, TxPayload, Wire};

/// A packet whose fragments have yet to leave, and its path.
#[derive(Default)]
pub(super) struct Outgoing {
    fragmenter: Fragmenter,
    path: Option<Path>,
}

impl Outgoing {
    pub fn is_empty(&self) -> bool {
        self.fragmenter.is_empty()
    }
}

pub(super) struct Fragmenting<'a> {
    pub wire: &'a mut Wire,
    pub outgoing: &'a mut Outgoing,
    /// The most bytes between the UDP header and the ICRC.
    pub longest: usize,
}

impl Stage for Fragmenting<'_> {
    /// First stages the fragments of the last packet.
    fn reserve(&mut self, stats: &mut Stats) -> bool {
        while self.wire.has_room() {
            let Outgoing { fragmenter, path } = &mut *self.outgoing;
            let Some(path) = path.as_ref().filter(|_| !fragmenter.is_empty()) else { return true };
            let (header, len, copy) = fragmenter.next_fragment();
            self.wire.stage(
                path,
                &header,
                TxPayload { report: None, len, span: None, copy },
                stats,
            );
        }
        false
    }

    fn stage(
        &mut self,
        path: &Path,
        header: &Header,
        body: TxPayload<'_, impl FnOnce(&mut [u8])>,
        stats: &mut Stats,
    ) -> Ticket {
        let report = body.report.map_or(0, |report| report.len());
        if header.size() + report + body.len <= self.longest {
            return self.wire.stage(path, header, body, stats);
        }
        let room = self.outgoing.fragmenter.start(header, report + body.len, self.longest);
        body.load(room, report);
        self.outgoing.path = Some(path.clone());
        NO_TICKET
    }
}
