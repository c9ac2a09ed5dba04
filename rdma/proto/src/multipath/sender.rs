//! Loss detection, and the window that both sequence spaces share.
//!
//! As in RACK-TLP (RFC 8985), a packet is lost once a later one has arrived and it is overdue by
//! the slowest recent RTT, so paths may differ in delay. In batches, one that is overtaken on its own
//! path is lost at once, until a path has been seen to reorder. When no ACK comes at all, one packet is
//! retransmitted as a probe.

use std::net::IpAddr;

use super::congestion::{Congestion, RttSample};
use super::paths::{PATHS, Paths};
use super::pmtud::Pmtud;
use super::report::{SackBitmap, TAG};
use super::scoreboard::{Scoreboard, SentPacket, State};
use super::{ACK_DELAY, MILLISECOND, NEVER, Nanos, OVERHEAD, Report, nanos, span};
use crate::transport::{ConnParams, MultipathTerms, RequesterOptions, RequesterStats};
use crate::wire::Header;

/// The limit on backoff, so that a link that comes back is noticed soon.
const LONGEST: Nanos = 500 * MILLISECOND;

/// An RTT this far above twice the latest was a pause in polling, not a slow path.
const PAUSE: Nanos = 4 * MILLISECOND;

/// A packet's send time is its turn's, plus 1 ns for each packet before it, and its stamp is coarser.
const STAMP_ERROR: Nanos = 2000;

/// Once probes have gone unanswered for this long, they try new ports.
const SILENCE: Nanos = 100 * MILLISECOND;

pub(super) struct Sender {
    pub spaces: [Scoreboard; 2],
    pub paths: Paths,
    pub pmtud: Pmtud,
    /// Whether each path is taken to keep its packets in order, which holds until one does not.
    is_ordered: bool,
    /// The bytes sent in this turn.
    turn: u32,
    congestion: Congestion,
    /// The most unacknowledged packets in a sequence space.
    span: u16,
    in_flight: u32,
    /// The bytes in flight that were sent since the last request for an ACK.
    unasked: u32,
    last_sent_at: Nanos,
    /// The send time of the most recently sent packet that has arrived: RACK's `xmit_ts`.
    newest_arrived: Nanos,
    /// The slowest recent round trip, or 0 before the first.
    slowest: Nanos,
    /// Whether only pacing is holding a packet back.
    paced: bool,
    /// The reordering timer, and the probe timer.
    loss_time: Nanos,
    probe_at: Nanos,
    /// The probe timeout (PTO), its bounds, and the sum of the PTOs since the last progress. The
    /// sum leaves out any pause in our own polling.
    wait: Nanos,
    min_pto: Nanos,
    max_pto: Nanos,
    pub waited: Nanos,
}

impl Sender {
    pub fn new(
        options: &RequesterOptions,
        params: &ConnParams,
        terms: MultipathTerms,
        port: u16,
        peer: IpAddr,
    ) -> Self {
        let mtu = terms.payload.into();
        let span = span(mtu).min(options.multipath_window as usize);
        let mut sender = Self {
            spaces: [Scoreboard::new(params.first_psn), Scoreboard::new(params.peer_psn)],
            paths: Paths::new(port),
            pmtud: Pmtud::new(terms, peer),
            is_ordered: false,
            turn: 0,
            congestion: Congestion::new(span * (mtu + OVERHEAD)),
            span: span as u16,
            in_flight: 0,
            unasked: 0,
            last_sent_at: 0,
            newest_arrived: 0,
            slowest: 0,
            paced: false,
            loss_time: NEVER,
            probe_at: NEVER,
            wait: 0,
            min_pto: 0,
            max_pto: 0,
            waited: 0,
        };
        sender.set_timeouts(options);
        sender
    }

    pub fn set_timeouts(&mut self, options: &RequesterOptions) {
        self.min_pto = nanos(options.probe_timeout);
        // A peer is silent between probes, so one PTO must not use up the peer timeout.
        self.max_pto = (nanos(options.peer_timeout) / 4).clamp(MILLISECOND, LONGEST);
    }

    pub fn batch(&mut self, packets: usize, mtu: usize) {
        self.congestion.is_batching = true;
        self.is_ordered = true;
        self.paths.stride = (packets * (mtu + OVERHEAD)) as u32;
    }

    #[inline]
    pub fn is_batching(&self) -> bool {
        self.congestion.is_batching
    }

    #[inline]
    pub fn is_mid_batch(&self) -> bool {
        self.is_batching() && self.paths.run > 0
    }

    #[inline]
    pub fn on_turn(&mut self, now: Nanos) {
        self.congestion.on_turn(now);
        self.paced = false;
        self.turn = 0;
        self.last_sent_at = self.last_sent_at.max(now);
    }

    /// Whether a sequence space has room for a new packet.
    #[inline]
    pub fn has_room(&self, space: usize) -> bool {
        self.spaces[space].len() < self.span.into()
    }

    /// Whether a packet that is ready may leave.
    #[inline]
    pub fn may_send(&mut self, now: Nanos, space: usize) -> bool {
        if self.congestion.allows(now, self.in_flight) || self.spaces[space].probing {
            return true;
        } else if self.is_mid_batch() && (1..self.congestion.window / 4).contains(&self.turn) {
            return true; // As in TSO, a batch that has begun is finished, and paid for afterwards.
        }
        self.paced = self.in_flight < self.congestion.window;
        false
    }

    /// Records a packet on the current path. Returns whether to ask for an ACK at once.
    #[inline(always)]
    pub fn on_sent(&mut self, space: usize, payload: usize) -> bool {
        let (space, bytes) = (&mut self.spaces[space], (payload + OVERHEAD) as u32);
        self.last_sent_at += 1;
        let (sent_at, path) = (self.last_sent_at, self.paths.current);
        let retries =
            space.on_sent(SentPacket { sent_at, bytes, path, state: State::Sent, retries: 0 });
        let again = retries > 0;
        if again {
            self.pmtud.on_retransmit(sent_at, bytes, retries, self.slowest);
        }
        self.turn += bytes;
        self.in_flight += bytes;
        self.unasked += bytes;
        self.congestion.on_sent(bytes);
        self.paths.on_sent(bytes, self.in_flight);
        let urgent = again
            || 4 * self.unasked >= self.congestion.window
            || (2 * space.len() >= self.span.into()
                && space.next.is_multiple_of(self.span.div_ceil(4).into()));
        if urgent {
            self.unasked = 0;
        }
        urgent
    }

    /// Handles a report whose cumulative ACKs are `expected`. It arrived within the last
    /// `poll_gap`.
    #[inline]
    pub fn on_report(
        &mut self,
        (now, poll_gap): (Nanos, Nanos),
        report: &Report,
        expected: [u64; 2],
        maps: [SackBitmap<'_>; 2],
        stats: &mut RequesterStats,
    ) {
        let (mut packets, mut longest, mut progress) = (0, 0, false);
        let echo = report.echo.and_then(|echo| {
            let age = Nanos::try_from((now as u32).wrapping_sub(echo & !TAG).cast_signed()).ok()?;
            Some(((echo & TAG) as u8, age))
        });
        // Either copy of a retransmitted packet may have arrived. Only the echo says which.
        let echoed_at = echo.map_or(0, |(_, age)| now.saturating_sub(age));
        let has_gaps = self.is_ordered && maps.iter().any(|map| !map.is_empty());
        let mut newest_by_path = [0; PATHS];
        for ((space, expected), map) in self.spaces.iter_mut().zip(expected).zip(maps) {
            progress |= expected > space.first;
            space.on_report(expected, map, |packet| {
                if packet.is_in_flight() {
                    self.in_flight -= packet.bytes;
                }
                let latest = if packet.state == State::Sent { NEVER } else { echoed_at };
                self.newest_arrived = self.newest_arrived.max(packet.sent_at.min(latest));
                if packet.state != State::Sent {
                    self.is_ordered &= echo.is_none() || echoed_at + STAMP_ERROR >= packet.sent_at;
                } else if has_gaps {
                    newest_by_path[usize::from(packet.path) % PATHS] = packet.sent_at;
                }
                self.paths.on_arrived(packet.path);
                longest = packet.bytes.max(longest);
                packets += 1;
            });
        }
        self.congestion.on_arrived(packets);
        if report.marked {
            stats.congestion_echoes += 1;
            self.congestion.on_marked();
        }
        if let Some((tag, age)) = echo {
            self.on_echo(now, tag, age, poll_gap.saturating_add(1 << report.poll_gap));
        }
        if progress || packets > 0 {
            self.pmtud.on_delivered(longest);
            self.unasked = self.unasked.min(self.in_flight);
            self.on_progress();
            self.detect_loss(now, has_gaps.then_some(&newest_by_path), stats);
        }
    }

    /// An answer to a short probe shows that the path is alive, so the search goes on with no backoff.
    pub fn on_mtu_probe(&mut self, header: &Header, len: usize) {
        if self.pmtud.on_probe(header, len) {
            self.probe_at = NEVER;
        }
    }

    /// Restarts the probe timer.
    #[inline]
    pub fn on_progress(&mut self) {
        self.probe_at = NEVER;
        self.on_answer();
    }

    /// Restarts the peer timeout, as the peer has answered, even if with an RNR NAK.
    #[inline]
    pub fn on_answer(&mut self) {
        if std::mem::take(&mut self.waited) > 0 {
            self.paths.on_answer();
        }
    }

    /// Keeps the probe timer running for as long as we are `waiting` for the peer.
    #[inline]
    pub fn watch(&mut self, now: Nanos, waiting: bool) {
        if !waiting {
            self.probe_at = NEVER;
        } else if self.probe_at == NEVER {
            self.wait =
                (self.overdue_after() + nanos(ACK_DELAY)).min(self.max_pto).max(self.min_pto);
            self.probe_at = now + self.wait;
        }
    }

    #[inline]
    pub fn deadline(&self) -> Nanos {
        let pace = if self.paced { self.congestion.paced_until } else { NEVER };
        pace.min(self.loss_time).min(self.probe_at)
    }

    /// If it is time to probe, returns how long there has been no progress.
    pub fn on_timeout(&mut self, now: Nanos, stats: &mut RequesterStats) -> Option<Nanos> {
        if self.loss_time <= now {
            self.detect_loss(now, None, stats);
        }
        (self.probe_at <= now).then(|| {
            stats.timeouts += 1;
            self.in_flight -= self.spaces.iter_mut().map(Scoreboard::probe).sum::<u32>();
            self.paths.turn();
            if self.waited >= SILENCE {
                self.paths.try_another_port();
            }
            self.waited += self.wait;
            self.wait = (2 * self.wait).min(self.max_pto).max(self.min_pto);
            self.probe_at = now + self.wait;
            self.waited
        })
    }

    #[inline]
    fn on_echo(&mut self, now: Nanos, tag: u8, whole: Nanos, poll_gap: Nanos) {
        let rtt = RttSample { whole, network: whole.saturating_sub(poll_gap) };
        // The first sample has met only one path, and no queue.
        let slowest = if self.slowest == 0 { 2 * whole } else { self.slowest };
        // A pause in polling is seldom repeated, so it counts only as far as the estimate doubles.
        let whole = whole.min(rtt.network.max(2 * slowest));
        let excess = slowest.saturating_sub(whole);
        let forgotten = excess / 64 + excess.saturating_sub(whole + PAUSE) / 2;
        self.slowest = whole.max(slowest - forgotten).max(1);
        self.congestion.on_round_trip(now, rtt);
        self.paths.on_round_trip(tag, rtt, self.congestion.base, now);
    }

    #[inline]
    fn overdue_after(&self) -> Nanos {
        if self.slowest == 0 { MILLISECOND } else { self.slowest + self.slowest / 4 }
    }

    /// `newest_by_path` has the send time of a packet that has arrived, for paths that keep order.
    #[inline]
    fn detect_loss(
        &mut self,
        now: Nanos,
        newest_by_path: Option<&[Nanos; PATHS]>,
        stats: &mut RequesterStats,
    ) {
        let overdue_after = self.overdue_after();
        self.loss_time = NEVER;
        for space in &mut self.spaces {
            space.detect_loss(self.newest_arrived, |packet| {
                let due = packet.sent_at + overdue_after;
                let newest = newest_by_path.map_or(0, |it| it[usize::from(packet.path) % PATHS]);
                if due > now && packet.sent_at >= newest {
                    self.loss_time = self.loss_time.min(due);
                    return false;
                }
                stats.sequence_errors += 1;
                self.in_flight -= packet.bytes;
                if !self.paths.on_lost(packet.path, packet.sent_at, now) {
                    self.congestion.on_lost(packet.bytes);
                }
                true
            });
        }
        stats.path_changes += u64::from(std::mem::take(&mut self.paths.changes));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::wire::{PathMtu, Psn, Service};

    /// Sends eight packets and then a probe, and hears that the first has arrived. Returns how
    /// many count as lost a long time later. `echo` chooses between the times of its two copies.
    fn lost_after_a_probe(echo: impl Fn(Nanos, Nanos) -> Option<Nanos>) -> u64 {
        let options = RequesterOptions {
            service: Service::Reliable,
            depth: 8,
            window: 64,
            ack_timeout: Duration::ZERO,
            multipath_window: 64,
            probe_timeout: Duration::ZERO,
            peer_timeout: Duration::from_secs(10),
            rnr_retries: None,
        };
        let (first_psn, peer_psn, mtu) = (Psn::new(0), Psn::new(0), PathMtu::MIN);
        let params = ConnParams {
            peer_qp: 2,
            first_psn,
            peer_psn,
            mtu,
            reads: 1,
            rnr_retries: None,
            extension: None,
        };
        let terms = MultipathTerms { version: 1, payload: 256 };
        let mut sender = Sender::new(&options, &params, terms, 49_152, [192, 0, 2, 1].into());
        let mut stats = RequesterStats::default();

        sender.on_turn(MILLISECOND);
        (0..8).for_each(|_| _ = sender.on_sent(0, 256));
        sender.watch(MILLISECOND, true);
        let probed_at = sender.deadline();
        assert!(sender.on_timeout(probed_at, &mut stats).is_some());
        sender.on_turn(probed_at);
        sender.on_sent(0, 256);

        let echo = echo(MILLISECOND, probed_at).map(|time| time as u32 & !TAG);
        let (report, now) = (Report { echo, ..Report::default() }, probed_at + MILLISECOND);
        let expected = [sender.spaces[0].first + 1, sender.spaces[1].first];
        sender.on_report((now, 0), &report, expected, Default::default(), &mut stats);
        sender.on_timeout(now + LONGEST, &mut stats);
        stats.sequence_errors
    }

    #[test]
    fn only_an_answer_to_the_probe_itself_shows_that_earlier_packets_are_lost() {
        assert_eq!(lost_after_a_probe(|_, probe| Some(probe)), 7);
        // A peer that paused answers the first copy, and has yet to read the others.
        assert_eq!(lost_after_a_probe(|original, _| Some(original)), 0);
        assert_eq!(lost_after_a_probe(|_, _| None), 0);
    }
}
