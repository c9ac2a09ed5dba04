//! Counters that a stack writes and any thread can read.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use enara_base::{Counter, lock};

use super::segment::{Address, FourTuple};
use super::state::State;

/// Connections get their counters this many at a time, so that opening one takes no lock.
pub const CHUNK: usize = 64;

/// A public struct of counts, and the live counters behind it.
macro_rules! counters {
    ($(#[$doc:meta])* $stats:ident, $live:ident { $($(#[$field_doc:meta])* $field:ident,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $stats { $($(#[$field_doc])* pub $field: u64,)+ }

        impl $stats {
            /// Each field's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($field), self.$field),)+].into_iter()
            }
        }

        #[derive(Debug, Default)]
        pub struct $live { $(pub $field: Counter,)+ }

        impl $live {
            pub fn read(&self) -> $stats {
                $stats { $($field: self.$field.get(),)+ }
            }

            #[allow(dead_code, reason = "a stack's own counters are never cleared")]
            fn clear(&self) {
                $(self.$field.set(0);)+
            }
        }
    };
}

counters! {
    /// What one connection has done. Names are those of Linux's `ss --info` where it has them.
    StreamStats, StreamCounters {
        /// Bytes that the peer has acknowledged.
        bytes_acked,
        /// Bytes that arrived in order.
        bytes_received,
        /// Segments sent, of any kind.
        segs_out,
        /// Segments received, of any kind.
        segs_in,
        /// Segments sent again, loss probes included.
        retrans,
        /// Expiries of the retransmission timer.
        timeouts,
        /// Tail loss probes.
        loss_probes,
        /// Those that repeated what the peer already had.
        spurious_probes,
        /// Segments that arrived out of order.
        rcv_ooopack,
        /// The smoothed round trip in microseconds. A level, not a count.
        rtt_us,
        /// The congestion window in bytes. A level, not a count.
        cwnd_bytes,
        /// The most data in a segment that we send. A level, not a count.
        mss,
    }
}

counters! {
    /// What a stack has done besides its connections' own work.
    StackStats, StackCounters {
        /// Connections that we opened.
        active_opens,
        /// Connections that peers opened.
        passive_opens,
        /// Resets sent for segments that belong to no connection.
        resets_sent,
        /// SYNs answered with a cookie, because many handshakes were under way.
        syn_cookies_sent,
        /// Segments ignored because a listener's backlog was full. The peer tries again.
        listen_overflows,
        /// Bytes that a write accepted and that were never acknowledged, as their connection failed.
        bytes_lost,
    }
}

/// One connection's counters, and which connection that is.
#[derive(Debug, Default)]
pub struct Slot {
    pub stream: StreamCounters,
    /// The halves of the two addresses.
    addresses: [Counter; 4],
    ports: Counter,
    state: Counter,
}

impl Slot {
    pub fn open(&self, tuple: &FourTuple) {
        self.stream.clear();
        let halves = [tuple.local_ip.0, tuple.remote_ip.0];
        for (counter, &half) in self.addresses.iter().zip(halves.as_flattened()) {
            counter.set(half);
        }
        self.ports.set(u64::from(tuple.local_port) << 16 | u64::from(tuple.remote_port));
    }

    pub fn set_state(&self, state: State) {
        self.state.set(state as u64);
    }

    fn read(&self) -> Option<ConnectionStats> {
        let state =
            *State::ALL.get(self.state.get() as usize).filter(|&&it| it != State::Closed)?;
        let ([a, b, c, d], ports) = (self.addresses.each_ref().map(Counter::get), self.ports.get());
        let local = Address([a, b]).with_port((ports >> 16) as u16);
        let peer = Address([c, d]).with_port(ports as u16);
        Some(ConnectionStats { local, peer, state, stats: self.stream.read() })
    }
}

/// A connection as another thread sees it.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct ConnectionStats {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub state: State,
    pub stats: StreamStats,
}

pub type Chunk = Arc<[Slot; CHUNK]>;

/// All the counters of a stack.
#[derive(Debug, Default)]
pub struct Counters {
    pub(super) stack: StackCounters,
    chunks: Mutex<Vec<Chunk>>,
}

impl Counters {
    /// The stack's own.
    pub fn stack(&self) -> StackStats {
        self.stack.read()
    }

    /// Each connection's. One that opens or closes meanwhile may show a mix of two.
    pub fn connections(&self) -> impl Iterator<Item = ConnectionStats> + use<> {
        let chunks = lock(&self.chunks).clone();
        chunks.into_iter().flat_map(|chunk| (0..CHUNK).filter_map(move |at| chunk[at].read()))
    }

    pub(super) fn add_chunk(&self) -> Chunk {
        let chunk = Arc::new(std::array::from_fn(|_| Slot::default()));
        lock(&self.chunks).push(chunk.clone());
        chunk
    }
}
