//! A result that `--json` wrote, in this release or an earlier one.

use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use crate::bounded;
use crate::failure::Failure;
use crate::output::printable;

const MAX_BYTES: u64 = 16 << 20;
/// Far more than 256 streams or any list of sizes have.
const MAX_PARTS: usize = 1024;
/// No real figure is larger, and a plot's axes stay finite.
const MAX_FIGURE: f64 = 1e18;

/// Each key, and whether `--max-regression` judges it. The far tail is too noisy for that.
const TIMES: [(&str, bool); 7] = [
    ("min_ns", false),
    ("p50_ns", true),
    ("p90_ns", true),
    ("p99_ns", true),
    ("p999_ns", false),
    ("p9999_ns", false),
    ("max_ns", false),
];

/// What a figure counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// More is better.
    Amount(&'static str),
    Nanoseconds,
    /// Of the frames sent.
    PercentLost,
}

pub struct Figure {
    pub name: String,
    pub value: f64,
    pub unit: Unit,
    pub is_judged: bool,
}

#[derive(Serialize)]
pub struct Stored {
    pub file: String,
    /// The command that wrote it.
    pub kind: &'static str,
    #[serde(skip)]
    pub json: Value,
}

impl Stored {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let file = printable(&path.display().to_string());
        let refuse = |why: &str| Failure::usage(format!("cannot compare {file}: {why}"));
        // A pipe's writer may be a run that is still going.
        let text = bounded::load_text(path, MAX_BYTES, Duration::MAX)
            .map_err(|it| Failure::usage(it.message))?;
        let json: Value = serde_json::from_str(&text)
            .map_err(|error| refuse(&format!("{error}: give the output of one run with --json")))?;
        let has = |key| json.get(key).is_some();
        let kind = match json["version"].as_u64() {
            Some(2..) => return Err(refuse("a later release wrote it: upgrade enara")),
            Some(1) if json["sizes"].is_array() => "rfc2544",
            Some(1) if has("no_drop_pps") => "pktgen --search",
            Some(1) if has("skipped") && has("pps") => "pktgen --replay",
            Some(1) if has("latency") && has("pps") => "pktgen",
            Some(1) if has("samples") && has("pps") => "latency",
            Some(1) if has("ops_per_s") => match (has("op"), has("p50_ns")) {
                (true, true) => "rdma lat",
                (true, false) => "rdma bw",
                (false, true) => "tcp lat",
                (false, false) => "tcp bw",
            },
            _ => {
                return Err(refuse(
                    "it has no measurements: give what pktgen, latency, rfc2544, bw or lat printed \
                     with --json",
                ));
            }
        };
        let stored = Self { file: file.clone(), kind, json };
        if ["sizes", "streams"].iter().any(|key| stored.parts(key).count() > MAX_PARTS) {
            return Err(refuse(&format!(
                "it has over {MAX_PARTS} sizes or streams: split the run"
            )));
        }
        Ok(stored)
    }

    /// The sizes or streams, each with its name.
    pub fn parts(&self, key: &str) -> impl Iterator<Item = (String, &Value)> {
        let parts = self.json[key].as_array().into_iter().flatten();
        parts
            .map(|part| (printable(&format!("{:.64}", part["name"].as_str().unwrap_or("?"))), part))
    }

    /// Why the run is no fair measurement, if it is not.
    pub fn flaw(&self) -> Option<&'static str> {
        let failed = self.json["error"].is_string().then_some("failed");
        failed.or((self.json["interrupted"] == true).then_some("was interrupted"))
    }

    pub fn figures(&self) -> Vec<Figure> {
        let mut figures = Figures(Vec::new());
        figures.add_run("", &self.json);
        figures.add_times("timing_error.", &self.json["timing_error"]);
        if self.parts("streams").count() > 1 {
            self.parts("streams").for_each(|(name, it)| figures.add_run(&format!("{name}: "), it));
        }
        for (name, size) in self.parts("sizes") {
            figures.add_run(&format!("{name}: throughput."), &size["throughput"]);
            figures.add_times(&format!("{name}: latency."), &size["latency"]);
            let frames = number(&size["back_to_back"]["frames"]);
            figures.add(format!("{name}: back_to_back.frames"), frames, Unit::Amount(""), true);
        }
        figures.0
    }
}

/// The percentiles of a run, wherever its command puts them.
pub fn times(run: &Value) -> &Value {
    run.get("latency").unwrap_or(run)
}

pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| (0.0..=MAX_FIGURE).contains(number))
}

struct Figures(Vec<Figure>);

impl Figures {
    fn add(&mut self, name: String, value: Option<f64>, unit: Unit, is_judged: bool) {
        self.0.extend(value.map(|value| Figure { name, value, unit, is_judged }));
    }

    fn add_run(&mut self, prefix: &str, run: &Value) {
        for (key, unit) in
            [("no_drop_pps", "pps"), ("pps", "pps"), ("ops_per_s", "op/s"), ("bps", "bps")]
        {
            self.add(format!("{prefix}{key}"), number(&run[key]), Unit::Amount(unit), true);
        }
        // With --one-way nothing comes back, and only the loss on the way there means anything.
        let lost = number(&run["lost_going"]).filter(|_| run["lost_returning"].is_null());
        let counts = lost.or(number(&run["lost"])).zip(number(&run["sent"]));
        let percent = counts.map(|(lost, sent)| 100.0 * lost / sent.max(1.0));
        self.add(format!("{prefix}loss_percent"), percent, Unit::PercentLost, true);
        self.add_times(prefix, times(run));
    }

    fn add_times(&mut self, prefix: &str, times: &Value) {
        for (key, is_judged) in TIMES {
            self.add(format!("{prefix}{key}"), number(&times[key]), Unit::Nanoseconds, is_judged);
        }
    }
}
