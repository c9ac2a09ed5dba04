//! The packets that a multipath connection sends in a turn.

use std::time::Duration;

use super::report::{MAX_MAP, TAG};
use super::transport::Transport;
use super::{Host, REQUESTS, RESPONSES, Report, nanos};
use crate::transport::{Operation, Reply, RequesterStats, Segment, Work};
use crate::wire::{Header, Kind, Opcode, OpcodeSet, Psn, Service, Syndrome};

/// The responses that may be unacknowledged beyond the window, while the peer has no receive.
const RNR_WINDOW: usize = 16;

/// What a packet has besides its headers and payload.
#[derive(Clone, Copy, Debug)]
pub struct PacketMeta {
    /// The UDP source port.
    pub port: u16,
    /// The report, which goes between the headers and the payload.
    pub report: Option<[u8; Report::SIZE]>,
}

impl<T> Transport<T> {
    /// `receives` is how many are posted, unless they are shared with other queue pairs.
    #[inline]
    pub fn begin_turn(&mut self, now: Duration, receives: Option<usize>) {
        self.now = nanos(now);
        self.credit = receives.and_then(|count| count.try_into().ok()).unwrap_or(Report::PLENTY);
        self.sender.on_turn(self.now);
    }

    /// Whether an ACK is due that cannot be piggybacked, and so goes first.
    #[inline]
    pub fn has_urgent_ack(&self) -> bool {
        self.ack_request
            || (self.ack.due_at <= self.now
                && (self.has_early() || self.responder.rnr || self.advice.is_some()))
    }

    /// Whether the delayed ACK is due.
    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.ack.due_at <= self.now
    }

    /// Gives `send` an ACK, with the SACK bitmaps as its payload.
    pub fn acknowledge(&mut self, send: impl FnOnce(&Header, PacketMeta, &[u8])) {
        let mut maps = [0; 2 * (1 + MAX_MAP)];
        let mut len = 0;
        if self.has_early() {
            len = self.responder.requests.emit_map(&mut maps);
            len += self.requester.responses.emit_map(&mut maps[len..]);
        }
        let opcode = Opcode::only(Service::Reliable, Kind::Ack);
        let mut header = Header::new(opcode, self.peer_qp, Psn::default());
        header.ack_request = std::mem::take(&mut self.ack_request);
        header.msn = self.advice.take().map_or(0, u32::from);
        header.syndrome = match self.responder.refusal() {
            Some((_, syndrome)) => syndrome,
            None if self.responder.rnr => Syndrome::ReceiverNotReady(self.rnr_delay),
            None => Syndrome::Ack,
        };
        let path = if header.ack_request { self.sender.paths.current } else { self.ack.path };
        let mut framing = self.frame(&mut header, path, true, false);
        if self.requester.failure.is_some() {
            framing.port = self.home; // The disconnection must not overtake it.
        }
        send(&header, framing, &maps[..len]);
    }

    /// The next response, if it may leave.
    #[inline(always)]
    pub fn poll_response(&mut self, host: &mut impl Host) -> Option<(Reply, PacketMeta)> {
        let space = &self.sender.spaces[RESPONSES];
        if space.first == self.responder.end || self.requester.failure.is_some() {
            return None;
        }
        let fresh = space.next < self.responder.end && self.sender.has_room(RESPONSES);
        let (count, again) = space.next_lost().map_or((space.next, false), |lost| (lost, true));
        let gives_way = self.responded && !space.probing && self.next_request().is_some();
        // Requests that the peer could not hold fill the window, and it may need this response
        // before it posts a receive.
        let skips_window = self.requester.is_rnr() && (again || space.len() < RNR_WINDOW);
        if !(again || fresh)
            || !(skips_window || (!gives_way && self.sender.may_send(self.now, RESPONSES)))
        {
            return None;
        }
        let mut reply = self.responder.response(count, self.peer_qp, host)?;
        host.stats().retransmits += u64::from(again);
        let path = self.sender.paths.current;
        let urgent = self.sender.on_sent(RESPONSES, reply.data.map_or(0, |data| data.len as usize));
        self.responded = true;
        let framing = self.frame(&mut reply.header, path, urgent, urgent);
        Some((reply, framing))
    }

    /// Gives `send` the next request packet. Returns `false` if none may be sent.
    #[inline(always)]
    pub fn poll_request(
        &mut self,
        stats: &mut RequesterStats,
        send: impl FnOnce(Segment<'_, T>, PacketMeta),
    ) -> bool {
        let Some((index, count)) = self.next_request() else { return false };
        if !self.sender.may_send(self.now, REQUESTS) {
            return false;
        }
        // Writes and sends each get a specialised copy of the path.
        match self.requester.entry(index).map(|entry| entry.work.operation) {
            Some(Operation::Write) => self.send(Operation::Write, index, count, stats, send),
            Some(Operation::Send) => self.send(Operation::Send, index, count, stats, send),
            Some(other) => self.send(other, index, count, stats, send),
            None => None,
        }
        .is_some()
    }

    /// Sets the timers.
    #[inline]
    pub fn end_turn(&mut self) {
        self.watch(self.now);
    }

    /// A standard packet to make an [`Upgrade`](super::Upgrade)'s last notice of. It is older than
    /// any request that the peer may still expect in the standard transport.
    pub fn empty_write(&self) -> Header {
        let psn = Psn::new(self.first_psn.first_count() - 1);
        Work::new(Operation::Write, 0).header(Service::Reliable, self.peer_qp, psn, 0..0)
    }

    /// Whether ending the turn now would cut a [batch](Transport::batch) short.
    #[inline]
    pub fn is_mid_batch(&self) -> bool {
        self.sender.is_mid_batch()
    }

    /// Whether the path MTU is small or in doubt, so that the two methods below matter.
    #[inline]
    pub fn needs_pmtud(&self) -> bool {
        self.sender.pmtud.is_active()
    }

    /// The most bytes between the UDP header and the ICRC that the path is known to carry.
    pub fn longest_packet(&self) -> usize {
        self.sender.pmtud.longest_packet()
    }

    /// The next probe of the path MTU or answer to one, with its source port and its payload's length.
    pub fn poll_mtu_probe(&mut self) -> Option<(Header, u16, usize)> {
        let (header, len) = self.sender.pmtud.poll_transmit(self.now, self.peer_qp)?;
        let path = if header.ack_request { self.sender.paths.current } else { self.ack.path };
        Some((header, self.sender.paths.get(path).0, len))
    }

    /// The WQE index and PSN of the packet to send next.
    #[inline(always)]
    fn next_request(&self) -> Option<(usize, u64)> {
        let space = &self.sender.spaces[REQUESTS];
        match space.next_lost() {
            Some(lost) => Some((self.requester.find(lost), lost)),
            None if self.sender.has_room(REQUESTS) => {
                Some((self.requester.fresh(space.next)?, space.next))
            }
            None => None,
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        operation: Operation,
        index: usize,
        count: u64,
        stats: &mut RequesterStats,
        send: impl FnOnce(Segment<'_, T>, PacketMeta),
    ) -> Option<()> {
        let entry = self.requester.entry(index)?;
        let (work, packet) = (Work { operation, ..entry.work }, count - entry.packets.start);
        let (bytes, is_query) = (self.requester.bytes(&work, packet), operation.needs_response());
        let mut header =
            work.header(Service::Reliable, self.peer_qp, Psn::new(count), bytes.clone());
        let (payload, Opcode { first, last, .. }) =
            (if is_query { 0..0 } else { bytes }, header.opcode);
        if count == self.sender.spaces[REQUESTS].next {
            self.requester.on_sent(&work, count, first, last);
        } else {
            stats.retransmits += 1;
        }
        let path = self.sender.paths.current;
        let mut urgent = self.sender.on_sent(REQUESTS, payload.len());
        if last {
            let lacks_credit = self.requester.next_lacks_credit();
            header.ack_request = !is_query && (work.signalled || lacks_credit.is_none());
            urgent |= lacks_credit == Some(true);
        }
        self.responded = false;
        self.ack.on_request(self.now);
        let framing = self.frame(&mut header, path, is_query || urgent, urgent);
        let token = &mut self.requester.entry(index)?.token;
        send(Segment { header, token, payload }, framing);
        Some(())
    }

    /// Unless it is `needed`, a packet has a report only if that would differ from the last. A batch
    /// needs packets of one length, so there they all have one.
    #[inline(always)]
    fn frame(&mut self, header: &mut Header, path: u8, needed: bool, urgent: bool) -> PacketMeta {
        let (port, tag) = self.sender.paths.get(path);
        let stamp = self.now as u32 & !TAG | u32::from(tag);
        let report = (needed || self.sender.is_batching() || self.reported != Some(stamp))
            .then(|| self.report(stamp, urgent));
        header.opcode.set =
            if report.is_some() { OpcodeSet::MultipathReport } else { OpcodeSet::Multipath };
        PacketMeta { port, report }
    }

    fn report(&mut self, stamp: u32, urgent: bool) -> [u8; Report::SIZE] {
        self.reported = Some(stamp);
        let expected = [self.responder.requests.expected, self.requester.responses.expected];
        let (expected, credit) = (expected.map(Psn::new), self.credit);
        Report { stamp, urgent, expected, credit, ..self.ack.settle(self.now) }.emit()
    }

    #[inline]
    fn has_early(&self) -> bool {
        self.responder.requests.has_early() || self.requester.responses.has_early()
    }
}
