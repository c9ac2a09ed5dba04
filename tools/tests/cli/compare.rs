//! `enara compare`.

use std::fs;

use serde_json::{Value, json};

use crate::common::json;
use crate::monitor::Machine;

/// The measurements of a `latency` result, as release 0.1.0 has them.
fn latency(p99_ns: u64, lost: u64) -> Value {
    json!({
        "version": 1, "samples": 1000 - lost, "sent": 1000, "lost": lost, "pps": 1e4, "size": 64.0,
        "min_ns": 10, "p50_ns": 20, "p90_ns": 30, "p99_ns": p99_ns, "p999_ns": 9 * p99_ns,
        "p9999_ns": 9 * p99_ns, "max_ns": 9 * p99_ns, "interrupted": false,
    })
}

fn compare(first: &Value, second: &str, flags: &str, status: i32) -> (Value, Machine) {
    let machine = Machine::new();
    fs::write(machine.0.path().join("a"), first.to_string()).unwrap();
    fs::write(machine.0.path().join("<b>"), second).unwrap();
    (json(&mut machine.enara(&format!("compare a <b> {flags}")), status), machine)
}

#[test]
fn only_a_change_for_the_worse_beyond_the_limit_fails() {
    let with = |key: &str, value: Value| {
        let mut result = latency(100, 0);
        result[key] = value;
        result
    };
    for (second, regressed) in [
        (latency(110, 100), None),
        (latency(50, 0), None),
        (with("pps", json!(2e4)), None),
        (latency(111, 0), Some("p99_ns")),
        (latency(100, 101), Some("loss_percent")),
        (with("pps", json!(8999)), Some("pps")),
        (with("p50_ns", Value::Null), Some("p50_ns")),
        (with("error", json!("the link is down")), Some("run")),
    ] {
        let (first, second) =
            (latency(100, 0), format!("\u{feff}{second:#}").replace('\n', "\r\n"));
        let result = compare(&first, &second, "--max-regression 10%", regressed.is_some().into()).0;
        assert_eq!(result["regressions"][0]["metric"].as_str(), regressed, "{result}");
        assert!(result["regressions"][1].is_null(), "{result}");
        compare(&first, &second, "", 0);
    }
}

#[test]
fn the_plot_has_a_curve_for_each_result_and_keeps_names_as_text() {
    let (result, machine) =
        compare(&latency(100, 0), &latency(150, 0).to_string(), "--plot p.svg", 0);
    let row = result["metrics"].as_array().unwrap().iter().find(|it| it["name"] == "p99_ns");
    assert_eq!(row.unwrap()["change_percent"], json!([0.0, 50.0]));
    let plot = fs::read_to_string(machine.0.path().join("p.svg")).unwrap();
    assert!(plot.contains("&lt;b&gt;") && !plot.contains("<b>"));
    assert_eq!(plot.matches("<circle").count(), 10);
}

#[test]
fn no_output_replaces_a_result_or_a_stream_file() {
    let first = latency(100, 0);
    let machine = compare(&first, &first.to_string(), "--plot a", 2).1;
    assert_eq!(fs::read_to_string(machine.0.path().join("a")).unwrap(), first.to_string());
    fs::write(machine.0.path().join("s"), "[[stream]]").unwrap();
    json(&mut machine.enara("pktgen -n 1 --streams s --hdr-log ./s"), 2);
    json(&mut machine.enara("pktgen -n 1 --plot x --hdr-log ./x"), 2);
    assert_eq!(fs::read_to_string(machine.0.path().join("s")).unwrap(), "[[stream]]");
}

#[test]
fn every_measuring_command_compares_with_itself() {
    for (command, metric) in [
        ("pktgen -n 9 --stream name=x --stream name=y", "y: p99_ns"),
        (
            "rfc2544 --sizes 64 --tests latency --rate 100 --duration 500ms --linger 60s",
            "64: throughput.pps",
        ),
        ("tcp lat -n 9", "ops_per_s"),
    ] {
        let first = json(&mut Machine::new().enara(command), 0);
        let result = compare(&first, &first.to_string(), "--max-regression 0 --plot p.svg", 0).0;
        assert!(
            result["metrics"].as_array().unwrap().iter().any(|it| it["name"] == metric),
            "{result}"
        );
    }
}

#[test]
fn what_is_no_result_is_refused_with_the_cause() {
    for (second, words) in
        [("{\n\n", "line 3"), ("[1]", "no measurements"), ("{\"version\":2}", "upgrade")]
    {
        let result = compare(&latency(100, 0), second, "", 2).0;
        assert!(result["error"].as_str().unwrap().contains(words), "{result}");
    }
}

#[test]
fn a_baseline_that_failed_passes_nothing() {
    let mut first = latency(100, 0);
    first["error"] = json!("the link is down");
    let result = compare(&first, &latency(100, 0).to_string(), "--max-regression 10", 1).0;
    assert_eq!(result["regressions"], json!([{ "file": "a", "metric": "run" }]));
}
