//! The library's state: the engine, and its objects by C handle. The other files here act on it.

mod channel;
mod cm;
mod cq;
mod events;

mod post;
mod qp;
mod table;

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use enara_rdma_abi::{ibv_qp_attr, ibv_srq_attr};
use enara_rdma_engine::{
    Binding, CompletionQueue, Domain, Engine, Incoming, Progress, Qp, ReceiveQueue, Service,
};
use enara_rdma_proto::cm::PortSpace;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::Errno;

use self::channel::{Channel, Source};
pub use self::channel::{Ends, Notice};
use self::cm::id::Id;
pub use self::cm::id::Parameters;
use self::table::Table;
pub use self::table::{Handle, Token};
use crate::device::Device;
use crate::usage::Usage;
use crate::{Result, require};

pub struct Adapter {
    pub progress: Arc<Progress>,
    pub device: Device,
    /// The PD that librdmacm gives identifiers, once it has needed one.
    pub default_domain: Option<Token>,
    pub engine: Engine,
    pub is_lost: bool,
    usage: Usage,
    /// The doorbells since the last [`Adapter::drive`].
    doorbells: u32,
    /// Completion channels, rdma_cm's channels, and contexts, each of which is its asynchronous events.
    channels: Table<Arc<Channel>>,
    /// For any object: the events that the program has taken and not yet acknowledged.
    unacknowledged: FxHashMap<Handle, u32>,
    /// Each with its context.
    domains: Table<(Handle, Domain)>,
    cqs: Table<Cq>,
    srqs: Table<Srq>,
    qps: Table<QueuePair>,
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
    queue: CompletionQueue,
    /// Its completion channel, and what raises an event there.
    notifies: Option<(Source, Waker)>,
}

struct QueuePair {
    source: Source,
    qp: Qp,
    service: Service,
    signals_all: bool,
    has_srq: bool,
    /// Its state and limits, and all that the program has set.
    attributes: ibv_qp_attr,
    /// The identifier that last connected it, or 0.
    id: Handle,
}

struct Srq {
    source: Source,
    queue: ReceiveQueue,
    attributes: ibv_srq_attr,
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
    pub fn open(timeout: Duration) -> Result<Self> {
        let handover = Instant::now() + timeout;
        let (device, engine) = Device::open(handover)?;
        Ok(Self {
            progress: Arc::new(Progress::new().map_err(|error| crate::errno(error.into()))?),
            device,
            default_domain: None,
            engine,
            is_lost: false,
            usage: Usage::on_open(),
            doorbells: 0,
            channels: Table::default(),
            unacknowledged: FxHashMap::default(),
            domains: Table::default(),
            cqs: Table::default(),
            srqs: Table::default(),
            qps: Table::default(),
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
        require(!self.engine.is_in_use(self.domains.get(handle)?.1), Errno::BUSY)?;
        self.domains.remove(handle).map(drop)
    }

    /// Destroys whatever the program left in a context. Returns whether it was the last one.
    pub fn close_context(&mut self, context: Handle) -> bool {
        for qp in self.qps.select(|it| it.source.context == context) {
            self.remove_qp(qp);
        }
        let Self { engine, srqs, cqs, domains, .. } = self;
        srqs.extract(|it| it.source.context == context).for_each(|it| engine.destroy_srq(it.queue));
        cqs.extract(|it| it.source.context == context).for_each(|it| engine.destroy_cq(it.queue));
        let domains: FxHashSet<_> = domains.extract(|it| it.0 == context).map(|it| it.1).collect();
        self.engine.deregister_domains(|domain| domains.contains(&domain));
        self.channels.extract(|it| it.context == Some(context)).for_each(drop);
        self.channels.remove(context).is_ok()
            && self.channels.values().all(|it| it.context.is_some())
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.usage.update(&self.engine);
        self.progress.stop();
    }
}
