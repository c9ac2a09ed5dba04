//! The run metadata in every result, so that results can be compared and a model is never mistaken
//! for a card.

use std::time::SystemTime;

use enara::{Carrier, Port, Stats};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::description::{Negotiated, llq_mapping};
use crate::failure::Failure;
use crate::machine::Machine;
use crate::output::progress;
use crate::stop::Stop;

#[derive(Serialize)]
pub struct Record {
    device: String,
    carrier: String,
    /// A description of the transport, if the run used no port.
    #[serde(skip)]
    without_port: &'static str,
    llq: String,
    cores: Vec<usize>,
    started: String,
    machine: Machine,
    /// Null if the kernel carried the packets.
    negotiated: Option<Negotiated>,
    resets: u64,
    /// The packets over any of the instance's allowances.
    pub dropped_by_allowance: u64,
    /// The device's and the driver's counts of lost packets, by cause.
    drops: Map<String, Value>,
    /// Every frame of each queue, ARP included.
    queues: Vec<QueueRecord>,
    /// The number of model rules that the driver violated, counting repeats.
    violation_count: usize,
    interrupted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct QueueRecord {
    sent: u64,
    received: u64,
}

impl Record {
    /// Starts the record of a run on `port`, and prints which device it uses.
    pub fn begin_on_port(port: &Port, cores: Vec<usize>) -> Self {
        let info = port.info();
        let record = Self {
            carrier: port.carrier().to_string(),
            llq: llq_mapping(&info),
            negotiated: Some(Negotiated::of(&info)),
            device: info.name,
            ..Self::begin_on_kernel(cores)
        };
        progress(record.headline());
        record
    }

    /// Starts the record of a run on kernel sockets.
    pub fn begin_on_kernel(cores: Vec<usize>) -> Self {
        Self {
            device: "kernel".into(),
            carrier: "kernel".into(),
            without_port: "the kernel's UDP sockets",
            llq: "off".into(),
            cores,
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            machine: Machine::this(),
            negotiated: None,
            resets: 0,
            dropped_by_allowance: 0,
            drops: Map::new(),
            queues: Vec::new(),
            violation_count: 0,
            interrupted: false,
            error: None,
        }
    }

    /// Records that the run used no port: `name` is for JSON, and `prose` for the summary.
    pub fn carried_by(&mut self, name: &str, prose: &'static str) {
        self.device = name.into();
        self.carrier = name.into();
        self.without_port = prose;
        self.negotiated = None;
        self.llq = "off".into();
    }

    /// Reads the port's counters and closes it. Violations are read afterwards, since shutdown can
    /// cause one.
    pub fn close_port(&mut self, port: &Port) {
        self.count(&port.stats());
        std::iter::from_fn(|| port.next_event()).for_each(progress);
        self.fail(port.close().err().map(Failure::from));
        let violations = port.model().map(|model| model.violations()).unwrap_or_default();
        self.violation_count = violations.len();
        self.fail(violations.first().map(|first| {
            Failure::new(format!("the driver broke a rule of the model, which is a bug: {first}"))
        }));
    }

    /// Notes whether a signal cut the run short.
    pub fn end(self, stop: &Stop) -> Self {
        Self { interrupted: stop.requested(), ..self }
    }

    /// Prints an error at once. The first error is kept and fails the run, but the result is still
    /// printed.
    pub fn fail(&mut self, failure: Option<Failure>) {
        if let Some(Failure { message, .. }) = failure {
            progress(format_args!("error: {message}"));
            self.error.get_or_insert(message);
        }
    }

    /// Fails the run if `other`, another port of it, has failed.
    pub fn inherit_failure(&mut self, other: &Self) {
        self.error = self.error.take().or_else(|| other.error.clone());
    }

    /// When the run began, and why it ended early if it did.
    pub fn circumstances(&self) -> (&str, Option<&str>) {
        let interrupted = self.interrupted.then_some("it was interrupted");
        (&self.started, self.error.as_deref().or(interrupted))
    }

    pub fn passed(&self) -> bool {
        self.error.is_none()
    }

    /// A description of the device that carried the packets.
    pub fn headline(&self) -> String {
        let Self { device, carrier, llq, .. } = self;
        if self.negotiated.is_none() {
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
            ("resets", self.negotiated.as_ref().map(|_| self.resets.to_string())),
            ("carried by", Some(self.headline())),
            ("machine", Some(self.place())),
        ];
        rows.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])).collect()
    }

    fn count(&mut self, stats: &Stats) {
        let others = [
            ("rx_drops", stats.device.rx_drops),
            ("rx_overruns", stats.device.rx_overruns),
            ("tx_drops", stats.device.tx_drops),
            ("tx_abandoned", stats.total.tx_abandoned),
            ("rx_length_errors", stats.total.rx_length_errors),
        ];
        self.resets = stats.device.total_resets;
        self.dropped_by_allowance = allowances(stats).map(|(_, count)| count).sum();
        self.drops =
            allowances(stats).chain(others).map(|(name, n)| (name.into(), n.into())).collect();
        self.queues = (stats.queues.iter())
            .map(|queue| QueueRecord { sent: queue.tx_cnt, received: queue.rx_cnt })
            .collect();
    }
}

/// The counter of each of the instance's allowances.
pub fn allowances(stats: &Stats) -> impl Iterator<Item = (&'static str, u64)> {
    stats.device.iter().filter(|it| it.0.ends_with("_allowance_exceeded"))
}

fn list(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
