//! The library's state. The other files here act on it.
//!
//! Queues are divided among [shards](Shard), each with an engine and a lock of its own. All else is
//! under the adapter's lock, and a call that holds that [takes](Shards) the shards that it needs.

mod channel;
mod cm;
mod cq;
mod events;
mod memory;
mod parts;
mod qp;
mod shard;
mod shards;
mod table;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use enara_rdma_engine::{Binding, Domain, Incoming};
use enara_rdma_proto::cm::PortSpace;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::Errno;

use self::channel::{Channel, Source};
pub use self::channel::{Ends, Notice};
use self::cm::id::Id;
pub use self::cm::id::Parameters;
pub use self::parts::Parts;
pub use self::shard::Shard;
pub use self::shards::{Shards, Slot};
use self::table::Table;
pub use self::table::{Handle, MAX_SHARDS, Token, members, shard_of};
use crate::device::Device;
use crate::{Result, require};

pub struct Adapter {
    pub device: Device,
    /// The PD that librdmacm gives identifiers, once it has needed one.
    pub default_domain: Option<Token>,
    pub shards: Shards,
    is_lost: bool,
    /// What the first shard was last told of the timers below.
    has_timers: bool,
    /// Completion channels, rdma_cm's channels, and contexts, each of which is its asynchronous events.
    channels: Table<Arc<Channel>>,
    /// For any object: the events that the program has taken and not yet acknowledged.
    unacknowledged: FxHashMap<Handle, u32>,
    /// Each with its context.
    domains: Table<(Handle, Domain)>,
    cqs: Table<Cq>,
    qp_numbers: FxHashMap<u32, Handle>,
    ids: Table<Id>,
    /// The identifiers that are bound to each port.
    ports: FxHashMap<(PortSpace, u16), Vec<Handle>>,
    resolutions: Vec<Resolution>,
    /// The identifier of each SIDR_REQ that awaits its reply.
    sidr_requests: FxHashMap<u32, Handle>,
    linger: Linger,
    /// Until when a forked child waits for its parent to give a port up.
    handover: Instant,
}

struct Cq {
    source: Source,
    channel: Option<Source>,
    parts: Arc<Parts>,
}

/// An identifier's search for its next hop.
#[derive(Clone, Copy)]
struct Resolution {
    id: Handle,
    local: SocketAddr,
    peer: SocketAddr,
    since: Instant,
    /// The time of the next look.
    due: Instant,
    timeout: Duration,
}

/// Each entry has the time that it expires.
#[derive(Default)]
struct Linger {
    /// With what the engine listens on, until a new identifier takes that over.
    ports: Vec<(Instant, u16, Option<Binding>)>,
    requests: Vec<(Instant, Incoming)>,
    retries: Vec<(Instant, Handle)>,
    /// Identifiers whose `DISCONNECTED` waits for the program to poll their completions.
    disconnections: FxHashMap<Handle, Instant>,
    last_server: Option<SocketAddr>,
}

impl Adapter {
    pub fn open(mut shards: Shards, timeout: Duration) -> Result<Self> {
        let handover = Instant::now() + timeout;
        let (device, engine) = Device::open(handover)?;
        shards.add(engine)?;
        Ok(Self {
            device,
            default_domain: None,
            shards,
            is_lost: false,
            has_timers: false,
            channels: Table::default(),
            unacknowledged: FxHashMap::default(),
            domains: Table::default(),
            cqs: Table::default(),
            qp_numbers: FxHashMap::default(),
            ids: Table::default(),
            ports: FxHashMap::default(),
            resolutions: Vec::new(),
            sidr_requests: FxHashMap::default(),
            linger: Linger::default(),
            handover,
        })
    }

    pub fn create_domain(&mut self, context: Handle) -> Result<Handle> {
        self.channels.get(context)?;
        self.domains.insert(|_| Ok((context, Domain::unique())))
    }

    pub fn domain(&mut self, handle: Handle) -> Result<Domain> {
        self.domains.get(handle).map(|&mut (_, domain)| domain)
    }

    pub fn destroy_domain(&mut self, handle: Handle) -> Result<()> {
        let domain = self.domains.get(handle)?.1;
        require(!self.shards.all().any(|shard| shard.engine.is_in_use(domain)), Errno::BUSY)?;
        self.domains.remove(handle).map(drop)
    }

    /// Destroys whatever the program left in a context. Returns whether it was the last one.
    pub fn close_context(&mut self, context: Handle) -> bool {
        for index in 0..self.shards.len() {
            for qp in self.shards.get(index).qps.select(|it| it.source.context == context) {
                self.remove_qp(qp);
            }
            for srq in self.shards.get(index).srqs.select(|it| it.source.context == context) {
                self.remove_srq(srq);
            }
        }
        for cq in self.cqs.select(|it| it.source.context == context) {
            self.remove_cq(cq);
        }
        let domains: FxHashSet<_> =
            self.domains.extract(|it| it.0 == context).map(|it| it.1).collect();
        self.shards.take_all();
        for shard in self.shards.all() {
            shard.engine.deregister_domains(|domain| domains.contains(&domain));
        }
        self.channels.extract(|it| it.context == Some(context)).for_each(drop);
        let is_last = self.channels.remove(context).is_ok()
            && self.channels.values().all(|it| it.context.is_some());
        if is_last && self.device.settings.is_iwarp {
            self.shards.linger();
        }
        is_last
    }
}
