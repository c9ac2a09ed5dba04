//! Attaches to an interface, and shares its Rx queues out among ours.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use enara_ena::frame::ETHERNET_HEADER;
use enara_ena::settings::{MAX_QUEUES, check_range};
use enara_ena::{QueueCounters, Settings};
use enara_hal::xdp::{self, CHUNK_ROOM, Interface, Mode, Monitor, Neighbours, Program, Socket};
use enara_hal::{Cache, Pool};
use rustix::io::Errno;

use super::Queue;
use super::options::Options;
use crate::{Chain, DeviceStats, Error, ErrorKind, Info, Stats, Xdp};

const DEFAULT_RING: usize = 1024;
const MAX_RING: usize = 16_384;

/// The kernel frees a queue a moment after the socket that had it closes.
const BUSY_RETRIES: usize = 100;
const BUSY_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Port {
    /// First, so that the kernel has the traffic back before the sockets close.
    program: Mutex<Option<Program>>,
    idle: Mutex<Vec<Option<Box<Queue>>>>,
    counters: Vec<Arc<QueueCounters>>,
    monitors: Vec<Monitor>,
    ending: Arc<OnceLock<Error>>,
    interface: String,
    pool: Pool,
    info: Info,
}

impl Port {
    pub fn open(options: &str, settings: &Settings) -> Result<Self, Error> {
        let options = Options::parse(options)?;
        let interface = Interface::named(options.interface)?;
        let mut info = negotiate(&interface, settings)?;
        // Each of the interface's queues has rings to fill, however few queues we make of them.
        let memory = Settings { queues: interface.rx_queues, ..settings.clone() }
            .memory(info.rx_ring, info.tx_ring)?;
        let mapped = xdp::pool(memory.buffers, memory.room.max(settings.mtu + ETHERNET_HEADER))?;
        let pool = mapped.pool().clone();

        let (sockets, program, mode) = attach(&interface, &options, &pool, &info)
            .map_err(|error| explain(&error, &interface, &info, &pool))?;
        let monitors: Vec<Monitor> =
            sockets.iter().map(|socket| socket.monitor().clone()).collect();
        let shared = !options.filter.takes_everything();
        info.xdp = Some(Xdp::new(mode, monitors.iter().all(Monitor::is_zero_copy), shared));
        (info.buffers, info.buffer_size, info.page_cache) =
            (pool.capacity(), pool.room(), memory.cache_limit);

        let mut shares: Vec<Vec<Socket>> = (0..info.queues).map(|_| Vec::new()).collect();
        sockets
            .into_iter()
            .enumerate()
            .for_each(|(index, socket)| shares[index % info.queues].push(socket));
        let mut neighbours = shared.then(|| Neighbours::open(&interface)).transpose()?;
        let ending = Arc::<OnceLock<Error>>::default();
        let counters: Vec<Arc<QueueCounters>> = shares.iter().map(|_| Arc::default()).collect();
        let mut idle = Vec::new();
        for (sockets, counters) in shares.into_iter().zip(&counters) {
            let cache = Cache::new(mapped.clone(), memory.cache_limit, counters.cache.clone());
            let queue = Queue::new(
                sockets,
                neighbours.take(),
                cache,
                counters.clone(),
                ending.clone(),
                settings,
            )?;
            idle.push(Some(Box::new(queue)));
        }
        let (program, idle) = (Mutex::new(Some(program)), Mutex::new(idle));
        Ok(Self {
            program,
            idle,
            counters,
            monitors,
            ending,
            interface: interface.name,
            pool,
            info,
        })
    }

    pub fn take_queue(&self, index: usize) -> Result<Box<Queue>, Error> {
        if let Some(ending) = self.ending.get() {
            return Err(ending.clone());
        }
        check_range("the queue's number", index, 0..=self.info.queues - 1)?;
        lock(&self.idle)[index].take().ok_or_else(|| {
            Error::new(
                ErrorKind::InUse,
                format!("queue {index} is already taken: drop it first, or take another"),
            )
        })
    }

    pub fn return_queue(&self, queue: Box<Queue>, index: usize) {
        lock(&self.idle)[index] = Some(queue);
    }

    pub fn info(&self) -> Info {
        let mut info = self.info.clone();
        info.link_up = Interface::named(&self.interface).is_ok_and(|interface| interface.running);
        info
    }

    pub fn stats(&self) -> Stats {
        let mut device = DeviceStats::default();
        for (overruns, drops) in self.monitors.iter().map(Monitor::losses) {
            device.rx_overruns += overruns;
            device.tx_drops += drops;
        }
        Stats::new(
            device,
            self.counters.iter().map(|counters| counters.read()).collect(),
            self.pool.available(),
        )
    }

    pub fn close(&self) -> Result<(), Error> {
        let _ =
            self.ending.set(Error::new(ErrorKind::Closed, "the port was closed: open it again"));
        *lock(&self.program) = None;
        Ok(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn negotiate(interface: &Interface, settings: &Settings) -> Result<Info, Error> {
    let name = &interface.name;
    let invalid = |message: String| Err(Error::new(ErrorKind::InvalidInput, message));
    if !interface.up {
        return invalid(format!("{name} is down: run `ip link set {name} up`"));
    } else if settings.mtu > interface.mtu {
        return invalid(format!(
            "the MTU of {name} is only {}: run `ip link set {name} mtu {}`",
            interface.mtu, settings.mtu
        ));
    } else if settings.rss_key.is_some()
        || settings.rss_function.is_some()
        || settings.rss_table.is_some()
    {
        return invalid(format!("the kernel controls the RSS of {name}: set it with `ethtool -X`"));
    }
    let mut info = Info::default();
    info.name = format!("xdp:{name}");
    info.mac = interface.mac;
    (info.mtu, info.max_mtu) = (settings.mtu, interface.mtu.min(9216));
    (info.queues, info.max_queues) = (settings.queues, interface.rx_queues.min(MAX_QUEUES));
    (info.rx_ring, info.max_rx_ring) = (settings.rx_ring.unwrap_or(DEFAULT_RING), MAX_RING);
    (info.tx_ring, info.max_tx_ring) = (settings.tx_ring.unwrap_or(DEFAULT_RING), MAX_RING);
    info.max_tx_segments = Chain::MAX_SEGMENTS;
    check_range("the MTU", info.mtu, 128..=info.max_mtu)?;
    check_range("the number of queues", info.queues, 1..=info.max_queues)?;
    match [info.rx_ring, info.tx_ring]
        .into_iter()
        .find(|depth| !depth.is_power_of_two() || !(256..=MAX_RING).contains(depth))
    {
        Some(depth) => invalid(format!(
            "a ring cannot be {depth} deep: choose a power of two from 256 to {MAX_RING}"
        )),
        None => Ok(info),
    }
}

/// Binds a socket to each of the interface's queues and attaches the program, natively if it can.
fn attach(
    interface: &Interface,
    options: &Options<'_>,
    pool: &Pool,
    info: &Info,
) -> io::Result<(Vec<Socket>, Program, Mode)> {
    let attach_in = |mode| {
        let sockets = bind_all(interface, pool, info, mode)?;
        let descriptors: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
        Program::attach(interface, &descriptors, &options.filter, mode)
            .map(|program| (sockets, program, mode))
    };
    match attach_in(options.mode.unwrap_or(Mode::Native)) {
        Err(error) if options.mode.is_none() && !is_in_use(&error) => attach_in(Mode::Generic),
        outcome => outcome,
    }
}

fn bind_all(
    interface: &Interface,
    pool: &Pool,
    info: &Info,
    mode: Mode,
) -> io::Result<Vec<Socket>> {
    let options = xdp::Options {
        rx_ring: info.rx_ring as u32,
        tx_ring: info.tx_ring as u32,
        multi_buffer: spans_chunks(info.mtu),
        copy: mode == Mode::Generic,
    };
    let mut sockets = Vec::new();
    for queue in 0..interface.rx_queues as u32 {
        let open = || Socket::open(interface, queue, pool, options, sockets.first());
        let mut socket = open();
        for _ in 0..BUSY_RETRIES {
            if socket.as_ref().is_err_and(is_in_use) {
                std::thread::sleep(BUSY_PAUSE);
                socket = open();
            }
        }
        sockets.push(socket?);
    }
    Ok(sockets)
}

fn spans_chunks(mtu: usize) -> bool {
    mtu + ETHERNET_HEADER + 4 > CHUNK_ROOM
}

fn is_in_use(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::BUSY | Errno::EXIST))
}

fn explain(error: &io::Error, interface: &Interface, info: &Info, pool: &Pool) -> Error {
    /// The largest MTU at which ENA's kernel driver, among others, runs XDP in one buffer.
    const SINGLE_BUFFER_MTU: usize = 3498;
    let name = &interface.name;
    let (kind, remedy) = match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::ACCESS) => (
            ErrorKind::PermissionDenied,
            "run as root, or with CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF".into(),
        ),
        Some(Errno::BUSY | Errno::EXIST) => (
            ErrorKind::InUse,
            format!("stop the program that has it, which `ip link show {name}` lists"),
        ),
        Some(Errno::NOBUFS | Errno::NOMEM) => (
            ErrorKind::Exhausted,
            format!(
                "allow {0} KiB of locked memory with `ulimit -l {0}`",
                pool.memory().len() >> 10
            ),
        ),
        _ if info.mtu.max(interface.mtu) > SINGLE_BUFFER_MTU => (
            ErrorKind::Unsupported,
            format!(
                "this kernel or driver cannot split frames, so use an MTU of at most {SINGLE_BUFFER_MTU} and run `ip link set {name} mtu {SINGLE_BUFFER_MTU}`"
            ),
        ),
        _ => (
            ErrorKind::Unsupported,
            "use Linux 5.10 or later with CONFIG_XDP_SOCKETS, and leave the mode out".into(),
        ),
    };
    Error::new(kind, format!("cannot attach AF_XDP to {name} ({error}): {remedy}"))
}
