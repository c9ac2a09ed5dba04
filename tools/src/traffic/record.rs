//! What every result says about its run, so that it can be compared and is never mistaken.

use std::time::SystemTime;
use std::{env, fmt, fs};

use enara::{Carrier, Fencing, Port, Stats};
use serde::Serialize;
use serde_json::{Map, Value};

use super::Link;
use crate::failure::Failure;
use crate::output::progress;
use crate::stop::Stop;

/// Raised when a key is removed or changes its meaning.
const FORMAT: u32 = 1;

#[derive(Serialize)]
pub struct Record {
    format: u32,
    device: String,
    carrier: String,
    /// What carried the packets, if no port did.
    #[serde(skip)]
    without_port: &'static str,
    llq: String,
    cores: Vec<usize>,
    started: String,
    machine: Machine,
    /// Null if the kernel carried the packets.
    port: Option<Settings>,
    resets: u64,
    /// The packets over any of the instance's allowances.
    pub dropped_by_allowance: u64,
    /// The device's and the driver's counts of lost packets, by cause.
    drops: Map<String, Value>,
    /// Every frame of each queue, ARP included.
    queues: Vec<QueueRecord>,
    violations: Vec<String>,
    interrupted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Machine {
    /// On EC2, the instance type.
    product: Option<String>,
    cpu: Option<String>,
    architecture: &'static str,
    kernel: Option<String>,
    /// The source behind the monotonic clock, which times everything.
    clock: Option<String>,
    enara: &'static str,
}

#[derive(Serialize)]
struct Settings {
    mtu: usize,
    rx_ring: usize,
    tx_ring: usize,
    page_cache: usize,
    llq_entry_size: Option<usize>,
    fence: Option<&'static str>,
}

#[derive(Serialize)]
struct QueueRecord {
    sent: u64,
    received: u64,
}

impl Record {
    /// Begins the record of a run on `link`, and says what carries it.
    pub fn begin(link: &Link) -> Self {
        Self::begin_on_port(&link.port, link.cores.clone())
    }

    pub fn begin_on_port(port: &Port, cores: Vec<usize>) -> Self {
        let info = port.info();
        let record = Self {
            device: info.name,
            carrier: port.carrier().to_string(),
            llq: info.llq.map_or("off".into(), |llq| llq.mapping.to_string()),
            port: Some(Settings {
                mtu: info.mtu,
                rx_ring: info.rx_ring,
                tx_ring: info.tx_ring,
                page_cache: info.page_cache,
                llq_entry_size: info.llq.map(|llq| llq.entry_size),
                fence: info
                    .llq
                    .map(|llq| if llq.fencing == Fencing::PerEntry { "entry" } else { "doorbell" }),
            }),
            ..Self::begin_on_kernel(cores)
        };
        progress(record.headline());
        record
    }

    /// The same for ordinary sockets.
    pub fn begin_on_kernel(cores: Vec<usize>) -> Self {
        Self {
            format: FORMAT,
            device: "kernel".into(),
            carrier: "kernel".into(),
            without_port: "the kernel's UDP sockets",
            llq: "off".into(),
            cores,
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            machine: Machine::this(),
            port: None,
            resets: 0,
            dropped_by_allowance: 0,
            drops: Map::new(),
            queues: Vec::new(),
            violations: Vec::new(),
            interrupted: false,
            error: None,
        }
    }

    /// For a run that no port carried after all: the carrier's name, and what to call it in prose.
    pub fn carried_by(&mut self, name: &str, prose: &'static str) {
        (self.device, self.carrier, self.without_port) = (name.into(), name.into(), prose);
        (self.port, self.llq) = (None, "off".into());
    }

    /// Reads the port's counters and closes it, as shutting down can break a rule too.
    pub fn close(&mut self, link: &Link) {
        self.close_port(&link.port);
    }

    pub fn close_port(&mut self, port: &Port) {
        self.count(&port.stats());
        std::iter::from_fn(|| port.next_event()).for_each(progress);
        self.fail(port.close().err().map(Failure::from));
        self.violations = port.model().map(|model| model.violations()).unwrap_or_default();
        self.fail(self.violations.first().map(|first| {
            Failure::new(format!("the driver broke a rule of the model, which is a bug: {first}"))
        }));
    }

    /// Notes whether a signal cut the run short.
    pub fn end(self, stop: &Stop) -> Self {
        Self { interrupted: stop.requested(), ..self }
    }

    /// Shows a failure at once. The first is kept, and fails the run, whose result is still printed.
    pub fn fail(&mut self, failure: Option<Failure>) {
        if let Some(Failure { message, .. }) = failure {
            progress(format_args!("error: {message}"));
            self.error.get_or_insert(message);
        }
    }

    pub fn passed(&self) -> bool {
        self.error.is_none()
    }

    /// What carried the packets.
    pub fn headline(&self) -> String {
        let Self { device, carrier, llq, .. } = self;
        if self.port.is_none() {
            self.without_port.into()
        } else if *carrier == Carrier::Model.to_string() {
            format!("{device}, a software model and not a card; LLQ: {llq}")
        } else {
            format!("{device} ({carrier}); LLQ: {llq}")
        }
    }

    /// The machine and the cores that polled.
    pub fn place(&self) -> String {
        let cores = if self.cores.is_empty() { "unpinned".into() } else { list(&self.cores) };
        format!("{}; cores {cores}", self.machine)
    }

    /// The lines that end a summary.
    pub fn rows(&self) -> Vec<[String; 2]> {
        let drops = self.drops.iter().filter(|(_, count)| **count != 0);
        let drops = list(drops.map(|(cause, count)| format!("{cause} {count}")));
        let spread = self.queues.iter().map(|queue| format!("{}/{}", queue.sent, queue.received));
        let rows = [
            ("drops", (!drops.is_empty()).then_some(drops)),
            ("queues tx/rx", (self.queues.len() > 1).then(|| list(spread))),
            ("resets", self.port.as_ref().map(|_| self.resets.to_string())),
            ("carried by", Some(self.headline())),
            ("machine", Some(self.place())),
        ];
        rows.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])).collect()
    }

    fn count(&mut self, stats: &Stats) {
        let allowances = || stats.device.iter().filter(|it| it.0.ends_with("_allowance_exceeded"));
        let others = [
            ("rx_drops", stats.device.rx_drops),
            ("rx_overruns", stats.device.rx_overruns),
            ("tx_drops", stats.device.tx_drops),
            ("tx_abandoned", stats.total.tx_abandoned),
            ("rx_length_errors", stats.total.rx_length_errors),
        ];
        self.resets = stats.device.total_resets;
        self.dropped_by_allowance = allowances().map(|(_, count)| count).sum();
        self.drops = allowances().chain(others).map(|(name, n)| (name.into(), n.into())).collect();
        self.queues = (stats.queues.iter())
            .map(|queue| QueueRecord { sent: queue.tx_cnt, received: queue.rx_cnt })
            .collect();
    }
}

impl Machine {
    fn this() -> Self {
        let read = |path| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
        let cpu = read("/proc/cpuinfo").and_then(|text| {
            let line = text.lines().find(|line| line.starts_with("model name"))?;
            Some(line.split_once(':')?.1.trim().to_owned())
        });
        Self {
            product: read("/sys/class/dmi/id/product_name"),
            cpu,
            architecture: env::consts::ARCH,
            kernel: read("/proc/sys/kernel/osrelease"),
            clock: read("/sys/devices/system/clocksource/clocksource0/current_clocksource"),
            enara: env!("CARGO_PKG_VERSION"),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.product.clone(),
            self.cpu.clone().or_else(|| Some(self.architecture.into())),
            self.kernel.as_ref().map(|release| format!("Linux {release}")),
            self.clock.as_ref().map(|source| format!("clock {source}")),
        ];
        f.write_str(&list(parts.into_iter().flatten()))
    }
}

fn list(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
