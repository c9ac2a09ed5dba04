//! `--report`: one HTML page, with no script and nothing to fetch.

use std::fmt::Write;

use super::results::{self, Settings, SizeResult, Test};
use crate::failure::Failure;
use crate::output::printable;
use crate::plot::{self, Axis, Curve};
use crate::traffic::search::Limit;
use crate::traffic::tester::Records;

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 900px; margin: 2em auto; padding: 0 1em; }
h1, p { overflow-wrap: anywhere; }
h2 { margin-top: 2em; }
svg { max-width: 100%; height: auto; }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums; }
th, td { padding: .25em 1.5em .25em 0; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top; }
.note { padding: .5em 1em; border-left: 4px solid #e69f00; background: #fdf6e5; }
@media print { svg, tr { break-inside: avoid; } h2 { break-after: avoid; } }
</style>
"#;

pub fn html(
    title: &str,
    sizes: &[SizeResult],
    settings: &Settings,
    records: &Records,
) -> Result<String, Failure> {
    let (mut page, title) = (String::from(HEAD), escape(title));
    let (started, cut_short) = records.main.circumstances();
    writeln!(page, "<title>{title}</title>\n<h1>{title}</h1>")?;
    writeln!(page, "<p>Started {started}. Carried by {}.</p>", escape(&records.main.headline()))?;
    if let Some(why) = cut_short {
        writeln!(page, "<p class=note>The run is incomplete: {}.</p>", escape(why))?;
    }
    if sizes.iter().any(|size| size.throughput.limited_by != Limit::Loss) {
        page += "<p class=note>Where the limit was not the device under test, a result is only a \
                 lower bound on what that device can do.</p>\n";
    }
    for table in results::tables(sizes, records.timing()) {
        writeln!(page, "<h2>{}</h2>\n{}", escape(&table.title), draw(table.test, sizes)?)?;
        write_table(&mut page, &table.rows[0], &table.rows[1..])?;
    }
    page += "<h2>Settings</h2>\n";
    let release = ["enara".into(), env!("CARGO_PKG_VERSION").into()];
    let rows = settings.rows().into_iter().chain(records.rows()).chain([release]);
    write_table(&mut page, &[], &rows.map(Vec::from).collect::<Vec<_>>())?;
    Ok(page + "</html>\n")
}

fn draw(test: Test, sizes: &[SizeResult]) -> Result<String, Failure> {
    let each_size = |points: fn(&SizeResult) -> Option<Vec<_>>| -> Vec<_> {
        let curve = |it: &SizeResult| Some(Curve { name: it.name.clone(), points: points(it)? });
        sizes.iter().filter_map(curve).collect()
    };
    let by_size = |title, unit, value: fn(&SizeResult) -> Option<f64>| {
        let points = sizes.iter().filter_map(|it| Some((it.size, value(it)?))).collect();
        plot::by_size(title, unit, vec![Curve { name: String::new(), points }])
    };
    match test {
        Test::Throughput => Ok(by_size("Frames a second", "pps", |it| Some(it.throughput.pps))?
            + &by_size("Bits a second", "bps", |it| Some(it.throughput.bps))?),
        Test::Latency => {
            let curves = each_size(|it| {
                Some(it.latency.as_ref().filter(|it| it.samples > 0)?.curve.clone())
            });
            plot::percentiles("Time by percentile, for each size", &[], &curves)
        }
        Test::Loss => {
            let curves = each_size(|size| {
                // By the rate that was sent, which may have fallen short of the step's.
                let steps = size.frame_loss.as_ref()?;
                let highest = steps.first()?.trial.pps.max(f64::MIN_POSITIVE);
                let load = |pps: f64| (100.0 * pps / highest).min(100.0);
                Some(steps.iter().map(|step| (load(step.trial.pps), step.loss_percent)).collect())
            });
            let percent =
                |name| Axis { name, label: &|value| format!("{}%", (value * 1e3).round() / 1e3) };
            let (x, y) = (percent("load, of the highest rate"), percent("frames lost"));
            plot::lines("Loss by load, for each size", x, y, &curves)
        }
        Test::BackToBack => {
            by_size("Frames in the longest burst", "", |it| Some(it.back_to_back.as_ref()?.frames))
        }
    }
}

fn write_table(page: &mut String, headings: &[String], rows: &[Vec<String>]) -> std::fmt::Result {
    *page += "<table>\n";
    let body = rows.iter().map(|row| ("td", &row[..]));
    for (tag, cells) in [("th", headings)].into_iter().chain(body).filter(|it| !it.1.is_empty()) {
        *page += "<tr>";
        cells.iter().try_for_each(|cell| write!(page, "<{tag}>{}</{tag}>", escape(cell)))?;
        *page += "</tr>\n";
    }
    writeln!(page, "</table>")
}

/// For an element's content. No text goes into an attribute.
fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
