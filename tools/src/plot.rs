//! Line plots, as SVG documents. Text from users is escaped, and stays text.

use std::ops::Range;

use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use crate::failure::Failure;
use crate::output::printable;
use crate::units::{nanos, scaled};

/// Readers with any kind of colour blindness can tell these apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0x1f, 0x6f, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x33, 0x33, 0x33),
];
const GRID: RGBColor = RGBColor(0xdd, 0xdd, 0xdd);
const FONT: &str = "sans-serif";
const WIDTH: u32 = 900;
/// The height of a note or of a row of the legend.
const LINE: i32 = 20;
/// A curve with more points has no marks on them.
const MAX_MARKS: usize = 32;

/// A curve with no name is left out of the legend.
pub struct Curve {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub struct Axis<'a> {
    pub name: &'a str,
    pub label: &'a dyn Fn(&f64) -> String,
}

/// Nanoseconds against percentile, with the tail stretched out. Each x counts nines: 1 is 90%, and 2
/// is 99%. `notes` are lines under the title.
pub fn percentiles(title: &str, notes: &[String], curves: &[Curve]) -> Result<String, Failure> {
    let (xs, ys) = extent(curves);
    let decade = |time: f64| time.max(1.0).log10().floor();
    let times = 10f64.powf(decade(ys.start))..10f64.powf(decade(ys.end) + 1.0);
    let x = Axis { name: "percentile", label: &|&x| percentile(x) };
    let y = Axis { name: "", label: &|&y| nanos(y.round() as u64).replace(".00", "") };
    let nines = xs.end.ceil().max(1.0);
    let page = Page { title, notes, curves, x, y, x_labels: nines as usize + 1 };
    page.draw(0.0..nines, times.log_scale())
}

/// Both axes are linear, and start at zero.
pub fn lines(title: &str, x: Axis<'_>, y: Axis<'_>, curves: &[Curve]) -> Result<String, Failure> {
    let (xs, ys) = extent(curves);
    let page = Page { title, notes: &[], curves, x, y, x_labels: 8 };
    page.draw(0.0..xs.end.max(1.0) * 1.04, 0.0..ys.end.max(1.0) * 1.08)
}

/// An amount of `unit` against frame size.
pub fn by_size(title: &str, unit: &str, mut curves: Vec<Curve>) -> Result<String, Failure> {
    curves.iter_mut().for_each(|curve| curve.points.sort_by(|a, b| a.0.total_cmp(&b.0)));
    let x = Axis { name: "frame size, bytes", label: &|size| format!("{size:.0}") };
    let y = Axis { name: "", label: &|&amount| scaled(amount, unit).replace(".00", "") };
    lines(title, x, y, &curves)
}

struct Page<'a> {
    title: &'a str,
    notes: &'a [String],
    curves: &'a [Curve],
    x: Axis<'a>,
    y: Axis<'a>,
    x_labels: usize,
}

impl Page<'_> {
    fn draw<Y>(&self, xs: Range<f64>, ys: Y) -> Result<String, Failure>
    where
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let colours = || COLOURS.iter().cycle();
        let legend = self.legend();
        let top = legend.last().map_or(self.legend_top(), |&(_, y)| y + LINE) + 16;
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (WIDTH, top as u32 + 430));
            let page = page.into_drawing_area();
            let write =
                |text: &str, size, at| page.draw_text(&printable(text), &(FONT, size).into(), at);
            page.fill(&WHITE)?;
            write(self.title, 26, (24, 16))?;
            for (line, note) in (0..).zip(self.notes) {
                write(note, 16, (24, 50 + LINE * line))?;
            }
            for ((curve, colour), (x, y)) in self.curves.iter().zip(colours()).zip(legend) {
                page.draw(&PathElement::new(
                    [(x, y + 6), (x + 20, y + 6)],
                    colour.stroke_width(3),
                ))?;
                write(&curve.name, 16, (x + 26, y))?;
            }
            let mut chart = ChartBuilder::on(&page)
                .margin(24)
                .margin_right(48)
                .margin_top(top)
                .x_label_area_size(44)
                .y_label_area_size(88)
                .build_cartesian_2d(xs, ys)?;
            chart
                .configure_mesh()
                .bold_line_style(GRID)
                .light_line_style(TRANSPARENT)
                .label_style((FONT, 16))
                .x_desc(self.x.name)
                .y_desc(self.y.name)
                .x_labels(self.x_labels)
                .x_label_formatter(self.x.label)
                .y_label_formatter(self.y.label)
                .draw()?;
            for (Curve { points, .. }, colour) in self.curves.iter().zip(colours()) {
                chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
                let marked = points.iter().filter(|_| points.len() <= MAX_MARKS);
                chart.draw_series(marked.map(|&point| Circle::new(point, 3, colour.filled())))?;
            }
            page.present()?;
        }
        Ok(svg)
    }

    fn legend_top(&self) -> i32 {
        52 + LINE * self.notes.len() as i32
    }

    /// Where each curve's name goes. The legend is above the plot, so it hides nothing.
    fn legend(&self) -> Vec<(i32, i32)> {
        let (mut x, mut y) = (24, self.legend_top());
        let place = |curve: &Curve| {
            let width = 48 + 8 * curve.name.chars().count() as i32;
            if x > 24 && x + width > WIDTH as i32 {
                (x, y) = (24, y + LINE);
            }
            x += width;
            (x - width, y)
        };
        self.curves.iter().take_while(|curve| !curve.name.is_empty()).map(place).collect()
    }
}

/// The least and greatest x, and the same of y.
fn extent(curves: &[Curve]) -> (Range<f64>, Range<f64>) {
    let of = |value: fn(&(f64, f64)) -> f64| {
        let values = || curves.iter().flat_map(|curve| &curve.points).map(value);
        values().reduce(f64::min).unwrap_or(0.0)..values().fold(0.0, f64::max)
    };
    (of(|point| point.0), of(|point| point.1))
}

fn percentile(nines: f64) -> String {
    let decimals = (nines as usize).saturating_sub(2);
    format!("{:.decimals$}%", 100.0 - 10f64.powf(2.0 - nines))
}
