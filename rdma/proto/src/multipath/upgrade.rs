//! Moves a connection that was set up by hand from standard RC to the multipath transport.
//!
//! The ends exchange notices. Each is an empty RDMA write with an old PSN, which any other peer takes
//! for a duplicate and does not execute. An end that gets one stops executing standard requests, and
//! says where. It is ready once its own requests before the peer's stop are finished. When both are
//! ready, what is left is sent again by the multipath transport.
//!
//! No timer is needed. A lost notice matters only when a request is dropped, and that is answered by
//! another notice.

use std::time::Duration;

use super::negotiation::{agree, is_enara, offer};
use crate::transport::MultipathTerms;
use crate::wire::{Header, Kind, Opcode, Psn, Remote, Service};

/// The most offers that a peer is sent. The first wait between them, and each is four times the last.
const OFFERS: u32 = 8;
const FIRST_WAIT: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Offering,
    Stopped,
    Ready,
    Done,
}

/// One end's part in the exchange.
#[derive(Debug)]
pub struct Upgrade {
    /// The most payload that we offer.
    payload: usize,
    /// The first PSNs of the two directions. A notice proves that it is the peer's by naming one.
    first_psns: [Psn; 2],
    proof: Option<Psn>,
    stage: Stage,
    peer_stage: Stage,
    terms: Option<MultipathTerms>,
    /// The first PSN that we do not execute, and the first that the peer does not.
    stop: Psn,
    peer_stop: Option<Psn>,
    is_owed: bool,
    offers: u32,
    next_offer: Duration,
}

impl Upgrade {
    /// Offers packets of up to `payload` bytes.
    pub fn new(payload: usize, first_psn: Psn, peer_psn: Psn) -> Self {
        Self {
            payload,
            first_psns: [first_psn, peer_psn],
            proof: None,
            stage: Stage::Offering,
            peer_stage: Stage::Offering,
            terms: None,
            stop: Psn::default(),
            peer_stop: None,
            is_owed: false,
            offers: 0,
            next_offer: Duration::ZERO,
        }
    }

    /// Replaces our first PSN, before any request is sent.
    pub fn set_first_psn(&mut self, psn: Psn) {
        self.first_psns[0] = psn;
    }

    /// A quick test that every notice passes, and hardly any other packet.
    #[inline(always)]
    pub fn may_be_notice(header: &Header) -> bool {
        is_enara(header.remote.address)
    }

    /// Handles a packet, if it is a notice from the peer, and returns whether it is. `expected` is
    /// the first PSN that we have not executed.
    pub fn handle_notice(&mut self, header: &Header, expected: Psn) -> bool {
        let Remote { address, key, len } = header.remote;
        let (proof, terms) = (Psn::new(address), agree(offer(0, self.payload), address));
        let stages = [Stage::Offering, Stage::Stopped, Stage::Ready, Stage::Done];
        let is_notice = header.opcode == Opcode::only(Service::Reliable, Kind::Write)
            && len == 0
            && terms.is_some()
            && self.first_psns.contains(&proof);
        let Some(&stage) = stages.get((key >> 24) as usize).filter(|_| is_notice) else {
            return false;
        };
        if self.stage == Stage::Offering {
            self.proof = Some(proof);
            self.terms = terms;
            self.stop = expected;
            self.enter(Stage::Stopped);
        }
        if stage > Stage::Offering {
            self.peer_stop.get_or_insert(Psn::new(key.into()));
        }
        self.peer_stage = self.peer_stage.max(stage);
        self.is_owed |= stage < self.stage;
        true
    }

    /// Whether standard requests are no longer executed.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.stage > Stage::Offering
    }

    /// A packet of the wrong transport has been dropped, so the peer may have missed a notice.
    pub fn on_dropped(&mut self) {
        self.is_owed = true;
    }

    /// The PSN before which our requests must finish, while we wait for that.
    pub fn awaited(&self) -> Option<Psn> {
        self.peer_stop.filter(|_| self.stage == Stage::Stopped)
    }

    /// The requests before the [awaited](Upgrade::awaited) PSN have finished.
    pub fn on_settled(&mut self) {
        self.enter(Stage::Ready);
    }

    /// If both ends are ready, returns the terms, our new first PSN and the peer's.
    pub fn finish(&mut self) -> Option<(MultipathTerms, Psn, Psn)> {
        if self.stage != Stage::Ready || self.peer_stage < Stage::Ready {
            return None;
        }
        self.stage = Stage::Done;
        self.is_owed = self.peer_stage < Stage::Done;
        Some((self.terms?, self.peer_stop?, self.stop))
    }

    /// Whether a notice is due. Offers go only with requests, so an idle queue pair is silent.
    #[inline]
    pub fn is_due(&self, now: Duration, is_requesting: bool) -> bool {
        self.is_owed || (is_requesting && now >= self.next_offer)
    }

    /// Makes a notice of `duplicate`, an empty write with an old PSN.
    pub fn notice(&mut self, now: Duration, duplicate: Header) -> Header {
        self.is_owed = false;
        self.offers += u32::from(self.offers < OFFERS);
        self.next_offer = match self.stage == Stage::Offering && self.offers < OFFERS {
            true => now + FIRST_WAIT * 4_u32.pow(self.offers - 1),
            false => Duration::MAX,
        };
        let proof = self.proof.unwrap_or(self.first_psns[0]);
        let remote = Remote {
            address: offer(proof.get().into(), self.payload),
            key: (self.stage as u32) << 24 | self.stop.get(),
            len: 0,
        };
        Header { remote, ack_request: false, ..duplicate }
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        self.is_owed = true;
    }
}
