//! `compare --plot`: each result's curve on one plot.

use serde_json::Value;

use super::stored::{Stored, number, times};
use crate::failure::Failure;
use crate::plot::{self, Curve};

/// Each percentile's key, and its place in nines.
const PERCENTILES: [(&str, f64); 6] = [
    ("min_ns", 0.0),
    ("p50_ns", std::f64::consts::LOG10_2),
    ("p90_ns", 1.0),
    ("p99_ns", 2.0),
    ("p999_ns", 3.0),
    ("p9999_ns", 4.0),
];

/// Throughput by size for RFC 2544, and time by percentile for the others.
pub fn svg(results: &[Stored]) -> Result<String, Failure> {
    let (mut curves, is_by_size) = (Vec::new(), results[0].kind == "rfc2544");
    for result in results {
        let name = result.file.clone();
        if is_by_size {
            let point =
                |size: &Value| number(&size["size"]).zip(number(&size["throughput"]["pps"]));
            curves.push(Curve {
                name,
                points: result.parts("sizes").filter_map(|it| point(it.1)).collect(),
            });
        } else if result.parts("streams").count() > 1 {
            let curve =
                |(stream, run)| Curve { name: format!("{name}: {stream}"), points: points(run) };
            curves.extend(result.parts("streams").map(curve));
        } else {
            curves.push(Curve { name, points: points(&result.json) });
        }
    }
    curves.retain(|curve| !curve.points.is_empty());
    if curves.is_empty() {
        Err(Failure::usage("these results have no times or sizes to draw: leave out --plot"))
    } else if is_by_size {
        plot::by_size("Throughput", "pps", curves)
    } else {
        plot::percentiles("Time by percentile", &[], &curves)
    }
}

/// The stored percentiles. The maximum goes where one sample is left.
fn points(run: &Value) -> Vec<(f64, f64)> {
    let samples = ["samples", "completed", "received", "sent"]
        .iter()
        .find_map(|key| number(&run[key]).filter(|&it| it > 0.0));
    let nines = samples.unwrap_or(1.0).log10().ceil().max(1.0);
    let times = run.get("timing_error").unwrap_or(times(run));
    let known = PERCENTILES.into_iter().filter(|&(_, x)| x < nines).chain([("max_ns", nines)]);
    known.filter_map(|(key, x)| Some((x, number(&times[key])?.max(1.0)))).collect()
}
