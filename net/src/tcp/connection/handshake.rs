//! Opening a connection (RFC 9293 section 3.5), and agreeing on its options.

use super::tcb::{Connection, Owed, Owner, timestamp};
use crate::tcp::context::Context;
use crate::tcp::header::{Header, Link, LinkFull, Options, Path};
use crate::tcp::receiver::Receiver;
use crate::tcp::segment::{
    Flags, FourTuple, Offer, Segment, TIMESTAMPS_LEN, Timestamps, initial, is_before,
};
use crate::tcp::send::{Congestion, INITIAL_RTO, PathMtu, Sender};
use crate::tcp::settings::{MILLISECOND, Micros, NEVER, Settings};
use crate::tcp::state::State;

/// A smaller MSS would let a peer make us spend a segment on every few bytes.
const MIN_MSS: u16 = 88;

/// What our end of a connection starts from.
pub struct Identity {
    pub path: Path,
    /// ISS.
    pub initial_seq: u32,
    pub timestamp_offset: u32,
}

impl Connection {
    /// An active OPEN.
    pub fn connect(identity: Identity, cx: &Context<'_>) -> Self {
        let mut connection = Self::new(identity, State::SynSent, Owner::Program, cx);
        connection.is_resolved = false;
        connection.owed |= Owed::NEXT_HOP;
        connection.state_at = cx.now + cx.settings.timeout;
        connection.has_window_scale = true;
        connection.recent_timestamp = Some(0);
        connection.sender.has_sack = true;
        connection.sender.has_ecn = cx.settings.ecn;
        connection
    }

    /// A listener's answer to a SYN. Data on the SYN is left for the peer to send again.
    pub fn accept(identity: Identity, syn: &Segment<'_>, cx: &Context<'_>) -> Self {
        let mut connection = Self::new(identity, State::SynReceived, Owner::Listener, cx);
        connection.synchronize(syn.seq, &syn.offer(), syn.timestamps, cx.settings);
        connection
    }

    /// The state that a cookie stands for, ready to take `ack`.
    pub fn from_cookie(
        identity: Identity,
        ack: &Segment<'_>,
        offer: &Offer,
        cx: &Context<'_>,
    ) -> Self {
        let mut connection = Self::new(identity, State::SynReceived, Owner::Listener, cx);
        connection.synchronize(ack.seq.wrapping_sub(1), offer, ack.timestamps, cx.settings);
        connection.owed = Owed::empty();
        connection
    }

    fn new(identity: Identity, state: State, owner: Owner, cx: &Context<'_>) -> Self {
        let path_mtu = path_mtu(&identity.path.tuple, None, false, cx.settings);
        Self {
            state,
            owner,
            owed: Owed::SYN,
            path: identity.path,
            is_resolved: true,
            sender: Sender::new(initial(identity.initial_seq), path_mtu),
            receiver: Receiver::new(cx.settings.window),
            failure: None,
            lost: 0,
            arrived: None,
            has_window_scale: false,
            recent_timestamp: None,
            timestamp_offset: identity.timestamp_offset,
            heeds_marks: false,
            echoes_congestion: false,
            awaits_room: false,
            has_discarded: false,
            heard_at: cx.now,
            unanswered: 0,
            state_at: NEVER,
            challenge_at: 0,
        }
    }

    /// Takes the peer's SYN. We offer or accept every option, so the peer's offer settles each.
    pub(super) fn synchronize(
        &mut self,
        syn: u32,
        offer: &Offer,
        timestamps: Option<Timestamps>,
        settings: &Settings,
    ) {
        self.receiver.synchronize(initial(syn));
        self.has_window_scale = offer.window_shift.is_some();
        self.receiver.shift = if self.has_window_scale { settings.window_shift() } else { 0 };
        self.recent_timestamp = timestamps.map(|timestamps| timestamps.value);
        // RFC 3168 section 6.1.1: the peer may have agreed before we repeated our SYN without ECN.
        self.heeds_marks = offer.ecn && (self.owner == Owner::Listener || settings.ecn);
        let sender = &mut self.sender;
        sender.shift = offer.window_shift.unwrap_or(0);
        sender.has_sack = offer.sack;
        sender.has_ecn = offer.ecn && (self.owner == Owner::Listener || sender.has_ecn);
        sender.path_mtu = path_mtu(&self.path.tuple, offer.mss, timestamps.is_some(), settings);
        sender.congestion = Congestion::new(sender.path_mtu.mss());
    }

    /// Our SYN has been acknowledged.
    pub(super) fn establish(&mut self, ack: &Segment<'_>, cx: &Context<'_>) {
        let elapsed = cx.now - self.heard_at;
        match (self.unanswered, ack.timestamps.filter(|_| self.recent_timestamp.is_some())) {
            (0, _) => {} // A cookie does not say when it was sent.
            (1, _) => self.sender.rtt.sample(elapsed),
            // The echo says which of our SYNs is answered, to within a tick.
            (_, Some(Timestamps { echo, .. })) => {
                let ticks = timestamp(self.timestamp_offset, cx.now).wrapping_sub(echo);
                self.sender.rtt.sample(elapsed.min((Micros::from(ticks) + 1) * MILLISECOND));
            }
            (_, None) => self.sender.rtt.on_untimed_handshake(),
        }
        // RFC 6928 section 2: more than one lost SYN is a sign of congestion.
        if self.unanswered > 2 {
            self.sender.congestion.cwnd = self.sender.path_mtu.mss();
        }
        self.state = if self.sender.is_shut_down { State::FinWait1 } else { State::Established };
        self.state_at = NEVER;
        self.owed = (self.owed - Owed::SYN) | Owed::NEWS;
        self.sender.progress_at = cx.now;
        self.sender.publish(cx);
        cx.counters.rtt_us.set(self.sender.rtt.smoothed());
    }

    pub(super) fn send_own_syn(
        &mut self,
        link: &mut impl Link,
        cx: &Context<'_>,
    ) -> Result<(), LinkFull> {
        let is_first = self.unanswered == 0;
        if !is_first && self.state == State::SynSent {
            self.sender.has_ecn = false; // RFC 3168 section 6.1.1.1: some firewalls drop it.
        }
        let agreed = Offer {
            mss: None,
            window_shift: self.has_window_scale.then_some(0),
            sack: self.sender.has_sack,
            ecn: self.sender.has_ecn,
        };
        let value = timestamp(self.timestamp_offset, cx.now);
        let timestamps = self.recent_timestamp.map(|echo| Timestamps { value, echo });
        let ack = (self.state == State::SynReceived).then_some(self.receiver.next as u32);
        send_syn(
            link,
            &self.path,
            (self.sender.unacked - 1) as u32,
            ack,
            agreed,
            timestamps,
            cx.settings,
        )?;
        if is_first {
            self.heard_at = cx.now;
        }
        self.state_at = cx.now + cx.settings.backed_off(INITIAL_RTO, self.unanswered);
        self.unanswered = self.unanswered.saturating_add(1);
        cx.counters.segs_out.add(1);
        cx.counters.retrans.add((!is_first).into());
        Ok(())
    }

    /// Whether `syn` may replace this connection in TIME-WAIT: it must not be an old duplicate, and
    /// no old duplicate must be able to pass for its data (RFC 6191 section 2).
    pub fn yields_to(&self, syn: &Segment<'_>) -> bool {
        let is_beyond = !is_before(syn.seq, self.receiver.next as u32);
        match (self.recent_timestamp, syn.timestamps) {
            _ if self.state != State::TimeWait => false,
            (Some(old), Some(new)) if old != new.value => is_before(old, new.value),
            (None, Some(_)) => true,
            _ => is_beyond,
        }
    }

    /// Whether we may dial again from this connection in TIME-WAIT. PAWS keeps the two apart.
    pub fn is_reusable(&self) -> bool {
        self.state == State::TimeWait && self.recent_timestamp.is_some()
    }

    /// An ISS for the connection that replaces this one, beyond all that this one sent.
    pub fn next_initial_seq(&self) -> u32 {
        (self.sender.next as u32).wrapping_add(u32::from(u16::MAX) + 2)
    }
}

/// Sends a SYN, or with `ack` a SYN-ACK. It has our own values for the options that `agreed` has.
pub fn send_syn(
    link: &mut impl Link,
    path: &Path,
    seq: u32,
    ack: Option<u32>,
    agreed: Offer,
    timestamps: Option<Timestamps>,
    settings: &Settings,
) -> Result<(), LinkFull> {
    let options = Options::offering(&Offer {
        mss: Some(settings.mtu - path.tuple.header_len()),
        window_shift: agreed.window_shift.map(|_| settings.window_shift()),
        ..agreed
    });
    let mut flags = Flags::SYN;
    flags.set(Flags::ACK, ack.is_some());
    flags.set(Flags::ECE, agreed.ecn);
    flags.set(Flags::CWR, agreed.ecn && ack.is_none());
    let header = Header {
        window: Receiver::new(settings.window).initial_window(),
        timestamps,
        options: options.as_slice(),
        ..Header::bare(seq, ack.unwrap_or(0), flags)
    };
    path.send(link, &header, &[])
}

/// RFC 9293 section 3.7.1. An MSS does not allow for options, so ours come out of it.
fn path_mtu(
    tuple: &FourTuple,
    offered: Option<u16>,
    has_timestamps: bool,
    settings: &Settings,
) -> PathMtu {
    let default = if tuple.is_ipv4() { 536 } else { 1220 };
    let offered = offered.filter(|&mss| mss > 0).unwrap_or(default).max(MIN_MSS);
    let options = if has_timestamps { TIMESTAMPS_LEN as u16 } else { 0 };
    let mss = offered.min(settings.mtu - tuple.header_len()) - options;
    PathMtu::new(mss, tuple.header_len() + options, tuple.is_ipv4())
}
