//! Writes the segments that a connection has become due to send.

use super::tcb::{Connection, Owed, timestamp};
use crate::tcp::context::Context;
use crate::tcp::header::{Header, Link, LinkFull, Options};
use crate::tcp::segment::{Flags, Timestamps};
use crate::tcp::settings::Micros;
use crate::tcp::state::State;

impl Connection {
    /// Whether it is established, and certain to have nothing to send at `now`.
    #[inline(always)]
    pub fn is_quiet(&self, now: Micros) -> bool {
        self.state == State::Established
            && (self.owed - Owed::NEWS).is_empty()
            && self.receiver.ack_at > now
            && self.sender.buffered() == 0
    }

    /// Sends all that is due. If the link fills up, the rest stays due.
    #[inline(always)]
    pub fn transmit(&mut self, link: &mut impl Link, cx: &mut Context<'_>) -> Result<(), LinkFull> {
        if self.owed.intersects(Owed::SYN | Owed::RESET | Owed::PROBE | Owed::NEXT_HOP) {
            self.send_owed(link, cx)?;
        }
        if self.state == State::Closed || self.state == State::SynSent {
            return Ok(());
        }
        // SACK blocks go in a segment of their own, so that data never has to make room for them.
        if self.receiver.has_sack_blocks() && self.receiver.ack_at <= cx.now {
            self.send_sack(link, cx)?;
        }
        while self.state != State::SynReceived
            && let Some(range) = self.sender.next_segment(cx)
        {
            self.send_data(range, link, cx)?;
        }
        if self.receiver.ack_at <= cx.now {
            self.send_ack(self.sender.acceptable_seq(), &[], link, cx)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn send_data(
        &mut self,
        range: std::ops::Range<u64>,
        link: &mut impl Link,
        cx: &mut Context<'_>,
    ) -> Result<(), LinkFull> {
        let (outgoing, clock) =
            (self.sender.outgoing(&range), timestamp(self.timestamp_offset, cx.now));
        let header = Header {
            is_ecn_capable: outgoing.is_ecn_capable,
            ..self.header(range.start, outgoing.flags, clock)
        };
        self.path.send(link, &header, outgoing.payload)?;
        self.receiver.acknowledged(header.window);
        self.sender.on_sent(range, clock, cx);
        cx.counters.segs_out.add(1);
        Ok(())
    }

    #[inline(never)]
    fn send_ack(
        &mut self,
        seq: u64,
        options: &[u8],
        link: &mut impl Link,
        cx: &Context<'_>,
    ) -> Result<(), LinkFull> {
        let header = Header {
            options,
            ..self.header(seq, Flags::ACK, timestamp(self.timestamp_offset, cx.now))
        };
        self.path.send(link, &header, &[])?;
        self.receiver.acknowledged(header.window);
        cx.counters.segs_out.add(1);
        Ok(())
    }

    #[cold]
    fn send_sack(&mut self, link: &mut impl Link, cx: &Context<'_>) -> Result<(), LinkFull> {
        let blocks = self.receiver.sack_blocks().filter(|_| self.sender.has_sack);
        let options = Options::sack(blocks, self.recent_timestamp.is_some());
        // A peer without SACK counts duplicates, so it needs one for each segment beyond the gap.
        let has_advanced = self.receiver.next > self.receiver.acked;
        let copies = if self.sender.has_sack {
            1
        } else {
            self.receiver.out_of_order.saturating_add(has_advanced.into()).max(1)
        };
        for _ in 0..copies {
            self.send_ack(self.sender.acceptable_seq(), options.as_slice(), link, cx)?;
            self.receiver.reported();
        }
        Ok(())
    }

    #[cold]
    fn send_owed(&mut self, link: &mut impl Link, cx: &Context<'_>) -> Result<(), LinkFull> {
        if self.owed.contains(Owed::NEXT_HOP) {
            match link.next_hop(self.path.tuple.remote().ip()) {
                Some(mac) => self.path.next_hop = mac,
                None if self.is_resolved => {}
                None => return Ok(()),
            }
            self.is_resolved = true;
            self.owed -= Owed::NEXT_HOP;
        }
        if self.owed.contains(Owed::SYN) {
            self.send_own_syn(link, cx)?;
            self.owed -= Owed::SYN;
        }
        if self.owed.contains(Owed::RESET) {
            let (seq, ack) = (self.sender.acceptable_seq() as u32, self.receiver.next as u32);
            self.path.send(link, &Header::bare(seq, ack, Flags::RST | Flags::ACK), &[])?;
            self.owed -= Owed::RESET;
        }
        if self.owed.contains(Owed::PROBE) {
            // An old sequence number is not acceptable, so the peer answers (RFC 9293 section 3.8.4).
            self.send_ack(self.sender.unacked - 1, &[], link, cx)?;
            self.owed -= Owed::PROBE;
        }
        Ok(())
    }

    #[inline(always)]
    fn header(&self, seq: u64, mut flags: Flags, clock: u32) -> Header<'static> {
        flags.set(Flags::ECE, self.echoes_congestion);
        Header {
            window: self.receiver.window(),
            timestamps: self.recent_timestamp.map(|echo| Timestamps { value: clock, echo }),
            ..Header::bare(seq as u32, self.receiver.next as u32, flags)
        }
    }
}
