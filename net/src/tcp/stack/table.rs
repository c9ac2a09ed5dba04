//! A stack's state.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::fast::RandomState;

use crate::Mac;
use crate::tcp::connection::{Connection, Identity};
use crate::tcp::context::{Context, Pools};
use crate::tcp::counters::{CHUNK, Chunk, Counters, Slot};
use crate::tcp::header::Path;
use crate::tcp::secret::Secret;
use crate::tcp::segment::FourTuple;
use crate::tcp::settings::{Micros, Settings};
use crate::tcp::state::State;
use crate::tcp::timers::{Scheduled, Timers};

/// Names a stream among those of its stack. It is used again once the stream has been dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub(super) u32);

impl StreamId {
    /// A number from 0 up, small enough to index a `Vec`.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What has news for the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ready {
    /// This stream has connected, received data, found room after a short write, closed or failed.
    Stream(StreamId),
    /// The listener on this port has connections to accept.
    Listener(u16),
}

/// TCP for one queue. `enara::tcp` documents the calls.
pub struct Tcp {
    pub(super) table: Table,
    pub(super) by_tuple: HashMap<FourTuple, u32, RandomState>,
    pub(super) listeners: HashMap<u16, Listener, RandomState>,
    pub(super) timers: Timers,
    /// The connections that may have something to send.
    pub(super) active: VecDeque<u32>,
    /// Those that wait for their next hop's MAC address.
    pub(super) unresolved: VecDeque<u32>,
    pub(super) ready: VecDeque<Ready>,
    /// The dropped connections that still have something to deliver.
    pub(super) closing: usize,
    pub(super) in_time_wait: usize,
    /// The bytes that were lost without the program hearing of it.
    pub(super) unreported_loss: u64,
    pub(super) mac: Mac,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) secret: Secret,
}

pub(super) struct Listener {
    pub backlog: usize,
    /// The connections in SYN-RECEIVED.
    pub half_open: usize,
    pub accept_queue: VecDeque<u32>,
    /// Until when a cookie of ours may come back.
    pub cookies_until: Micros,
    pub is_ready: bool,
}

/// The connections by slot, and what they borrow.
pub(super) struct Table {
    pub entries: Vec<Entry>,
    pub free: Vec<u32>,
    chunks: Vec<Chunk>,
    pub settings: Settings,
    pub pools: Pools,
    pub counters: Arc<Counters>,
}

/// A slot. Its flags outlive its connections, so that no list ever has a slot twice.
pub(super) struct Entry {
    pub connection: Option<Box<Connection>>,
    pub scheduled: Scheduled,
    /// The state that the stack's lists and counts reflect.
    pub tracked: State,
    pub is_active: bool,
    pub is_unresolved: bool,
    pub is_ready: bool,
    pub is_closing: bool,
}

impl Tcp {
    /// A stack for a host with these addresses. `key` must be random.
    pub fn new(mac: Mac, addresses: Vec<IpAddr>, settings: Settings, key: [u64; 2]) -> Self {
        Self {
            table: Table {
                entries: Vec::new(),
                free: Vec::new(),
                chunks: Vec::new(),
                settings,
                pools: Pools::default(),
                counters: Arc::default(),
            },
            by_tuple: HashMap::default(),
            listeners: HashMap::default(),
            timers: Timers::new(),
            active: VecDeque::new(),
            unresolved: VecDeque::new(),
            ready: VecDeque::new(),
            closing: 0,
            in_time_wait: 0,
            unreported_loss: 0,
            mac,
            addresses,
            secret: Secret::new(key),
        }
    }

    /// The counters, for any thread to read.
    pub fn counters(&self) -> &Arc<Counters> {
        &self.table.counters
    }

    pub(super) fn identity(&self, path: Path, initial_seq: Option<u32>, now: Micros) -> Identity {
        Identity {
            path,
            initial_seq: initial_seq
                .unwrap_or_else(|| self.secret.initial_sequence(&path.tuple, now)),
            timestamp_offset: self.secret.timestamp_offset(&path.tuple),
        }
    }
}

impl Table {
    pub fn insert(&mut self, now: Micros, make: impl FnOnce(&Context<'_>) -> Connection) -> u32 {
        let slot = self.free.pop().unwrap_or_else(|| self.grow());
        let counters = slot_in(&self.chunks, slot);
        let (settings, pools) = (&self.settings, &mut self.pools);
        let connection = make(&Context { now, settings, pools, counters: &counters.stream });
        counters.open(&connection.path.tuple);
        self.entries[slot as usize].connection = Some(Box::new(connection));
        slot
    }

    fn grow(&mut self) -> u32 {
        if self.entries.len().is_multiple_of(CHUNK) {
            self.chunks.push(self.counters.add_chunk());
        }
        self.entries.push(Entry {
            connection: None,
            scheduled: Scheduled::NONE,
            tracked: State::Closed,
            is_active: false,
            is_unresolved: false,
            is_ready: false,
            is_closing: false,
        });
        self.entries.len() as u32 - 1
    }

    #[inline(always)]
    pub fn get(&self, slot: u32) -> Option<&Connection> {
        self.entries.get(slot as usize)?.connection.as_deref()
    }

    /// A connection, and its context for a call at `now`.
    #[inline(always)]
    pub fn enter(&mut self, slot: u32, now: Micros) -> Option<(&mut Connection, Context<'_>)> {
        let connection = self.entries.get_mut(slot as usize)?.connection.as_deref_mut()?;
        let counters = &slot_in(&self.chunks, slot).stream;
        Some((
            connection,
            Context { now, settings: &self.settings, pools: &mut self.pools, counters },
        ))
    }

    pub fn counters_of(&self, slot: u32) -> &Slot {
        slot_in(&self.chunks, slot)
    }
}

#[inline(always)]
fn slot_in(chunks: &[Chunk], slot: u32) -> &Slot {
    &chunks[slot as usize / CHUNK][slot as usize % CHUNK]
}
