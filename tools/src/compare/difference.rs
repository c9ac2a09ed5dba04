//! Lines up the figures of several results against the first's.

use std::collections::HashMap;

use serde::Serialize;

use super::stored::{Figure, Stored, Unit};
use crate::output::printable;
use crate::units::{nanos, scaled};

/// The settings that a reader should know differ, as JSON pointers.
const SETTINGS: [&str; 16] = [
    "/device",
    "/carrier",
    "/receiver/device",
    "/llq",
    "/size",
    "/flows",
    "/op",
    "/depth",
    "/negotiated/queues",
    "/negotiated/mtu",
    "/settings/trial_seconds",
    "/settings/loss_tolerance_percent",
    "/machine/product",
    "/machine/cpu",
    "/machine/kernel",
    "/machine/enara",
];

/// One figure, with an entry for each result.
#[derive(Serialize)]
pub struct Row {
    pub name: String,
    pub values: Vec<Option<f64>>,
    /// Against the first. For loss it is in percentage points.
    pub change_percent: Vec<Option<f64>>,
    /// Whether `--max-regression` judges it.
    pub judged: bool,
    #[serde(skip)]
    unit: Unit,
}

#[derive(Serialize)]
pub struct Setting {
    pub name: String,
    pub values: Vec<String>,
}

pub fn rows(results: &[Stored]) -> Vec<Row> {
    let (mut rows, mut places) = (Vec::new(), HashMap::new());
    for (column, result) in results.iter().enumerate() {
        for Figure { name, value, unit, is_judged } in result.figures() {
            let place = *places.entry(name.clone()).or_insert_with(|| {
                let (values, change_percent) = (vec![None; results.len()], Vec::new());
                rows.push(Row { name, values, change_percent, judged: is_judged, unit });
                rows.len() - 1
            });
            rows[place].values[column] = Some(value);
        }
    }
    for row in &mut rows {
        let change = |value: &Option<f64>| match (row.values[0]?, (*value)?) {
            (first, value) if row.unit == Unit::PercentLost || value == first => {
                Some(value - first)
            }
            (first, value) => Some(100.0 * (value - first) / first),
        };
        row.change_percent = row.values.iter().map(change).collect();
    }
    rows
}

/// The settings that are not the same in every result.
pub fn settings(results: &[Stored]) -> Vec<Setting> {
    let setting = |pointer: &str| {
        let text = |result: &Stored| match result.json.pointer(pointer).filter(|it| !it.is_null()) {
            None => "-".into(),
            Some(value) => match (value.as_str(), value.as_f64()) {
                (Some(text), _) => printable(&format!("{text:.64}")),
                (_, number) => {
                    number.map_or("?".into(), |it| ((it * 1e3).round() / 1e3).to_string())
                }
            },
        };
        Setting { name: pointer[1..].replace('/', "."), values: results.iter().map(text).collect() }
    };
    let differs = |it: &Setting| it.values.iter().any(|value| *value != it.values[0]);
    SETTINGS.into_iter().map(setting).filter(differs).collect()
}

impl Row {
    /// Whether result `column` is worse than the first by over `percent`, or lacks the figure.
    pub fn has_regressed(&self, column: usize, percent: f64) -> bool {
        let sign = if matches!(self.unit, Unit::Amount(_)) { -1.0 } else { 1.0 };
        self.judged
            && self.values[0].is_some()
            && self.change_percent[column].is_none_or(|change| sign * change > percent)
    }

    pub fn value(&self, column: usize) -> String {
        self.values[column].map_or("-".into(), |value| match self.unit {
            Unit::Amount(unit) => scaled(value, unit).trim_end().into(),
            Unit::Nanoseconds => nanos(value as u64),
            Unit::PercentLost => format!("{value:.3}%"),
        })
    }

    pub fn change(&self, column: usize) -> String {
        self.change_percent[column].map_or(String::new(), |change| match self.unit {
            Unit::PercentLost => format!("{change:+.3} points"),
            _ => format!("{change:+.1}%"),
        })
    }
}
