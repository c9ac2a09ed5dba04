//! A connection's states, and the ways in which it fails.

use std::fmt;

/// The states of RFC 9293 section 3.3.2. A listener is not a connection here, so LISTEN is not one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// There is no connection any more.
    Closed,
    /// Our SYN awaits an answer.
    SynSent,
    /// The peer's SYN has come, and ours awaits its acknowledgement.
    SynReceived,
    /// Both ends may send.
    Established,
    /// We have shut down, and the peer has yet to acknowledge all that we sent.
    FinWait1,
    /// We have shut down, and the peer has all that we sent.
    FinWait2,
    /// The peer has shut down.
    CloseWait,
    /// Both have shut down, we first, and the peer has yet to acknowledge all that we sent.
    Closing,
    /// The same, but the peer was first.
    LastAck,
    /// It is over, and we stay to answer a repeated FIN.
    TimeWait,
}

impl State {
    pub(super) const ALL: [Self; 10] = [
        Self::Closed,
        Self::SynSent,
        Self::SynReceived,
        Self::Established,
        Self::FinWait1,
        Self::FinWait2,
        Self::CloseWait,
        Self::Closing,
        Self::LastAck,
        Self::TimeWait,
    ];

    pub(super) fn is_opening(self) -> bool {
        matches!(self, Self::SynSent | Self::SynReceived)
    }

    /// Whether there is nothing left for us to deliver.
    pub(super) fn is_done_sending(self) -> bool {
        matches!(self, Self::FinWait2 | Self::TimeWait | Self::Closed)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Closed => "CLOSED",
            Self::SynSent => "SYN-SENT",
            Self::SynReceived => "SYN-RECEIVED",
            Self::Established => "ESTABLISHED",
            Self::FinWait1 => "FIN-WAIT-1",
            Self::FinWait2 => "FIN-WAIT-2",
            Self::CloseWait => "CLOSE-WAIT",
            Self::Closing => "CLOSING",
            Self::LastAck => "LAST-ACK",
            Self::TimeWait => "TIME-WAIT",
        })
    }
}

/// Why a call on a connection fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The peer answered our SYN with a reset.
    Refused,
    /// The next hop did not answer ARP or neighbour discovery.
    NoNextHop,
    /// A router reported that our SYN cannot be delivered.
    Unreachable,
    /// One end reset the connection.
    Reset,
    /// The peer stopped answering.
    TimedOut,
    /// The program wrote after it had shut down.
    Shutdown,
}
