//! `enara rfc2544`

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use crate::bounded::{self, output_file};
use crate::failure::Failure;
use crate::output::{Report, table};
use crate::port::PortArgs;
use crate::stop::Stop;
use crate::traffic::args::PathArgs;
use crate::traffic::rfc2544::results::{self, Settings, SizeResult, Test};
use crate::traffic::rfc2544::{page, suite};
use crate::traffic::sizes::{self, Size, Sizes};
use crate::traffic::streams::Stream;
use crate::traffic::streams::spec::{self, Spec};
use crate::traffic::tester::{Records, Tester};
use crate::units::{self, Rate, scaled};

/// RFC 2544, section 9.1.
const ETHERNET_SIZES: [u16; 7] = [64, 128, 256, 512, 1024, 1280, 1518];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    path: PathArgs,

    /// Frame sizes, FCS included, or imix [default: 64,128,256,512,1024,1280,1518, as far as they
    /// fit]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = sizes::parse)]
    sizes: Vec<Size>,

    /// The tests to run; throughput always runs, as the others need its rates
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "throughput,latency,loss,back-to-back")]
    tests: Vec<Test>,

    /// The length of each trial; RFC 2544 asks for 60s
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = units::duration)]
    duration: Duration,

    /// The highest rate to try, such as 1mpps or 10Gbps [default: as fast as the sender can]
    #[arg(long, value_parser = units::rate)]
    rate: Option<Rate>,

    /// The percentage of its frames that a throughput trial may lose
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = tolerance)]
    loss_tolerance: f64,

    /// How often to search for the longest burst; RFC 2544 asks for 50
    #[arg(long, value_name = "N", default_value = "1", value_parser = units::count::<u16>)]
    repeats: u16,

    /// How long the device under test rests before each trial
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = units::delay)]
    pause: Duration,

    /// Ranges and marks for the frames, with the keys of `pktgen --stream`
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = spec::parse)]
    stream: Option<Spec>,

    /// Write a page with plots, tables and the settings
    #[arg(long, value_name = "FILE.html", value_parser = output_file)]
    report: Option<PathBuf>,

    /// The page's heading
    #[arg(long, value_name = "TEXT", default_value = "RFC 2544 report", requires = "report")]
    title: String,

    #[command(flatten)]
    port: PortArgs,
}

fn tolerance(text: &str) -> Result<f64, String> {
    let percent = Some(units::percent(text)?).filter(|&percent| percent < 100.0);
    percent.ok_or("expected under 100%".into())
}

pub fn run(args: &Args) -> Result<Summary, Failure> {
    let stop = Stop::on_signals()?;
    args.report.as_deref().map_or(Ok(()), bounded::check_report)?;
    let spec = args.stream.clone().unwrap_or_default();
    if spec.size.is_some() || spec.count.is_some() || spec.burst.is_some() {
        return Err(Failure::usage(
            "the tests set a stream's size, count and burst: leave those out",
        ));
    }
    let spec = spec.or(&Spec { rate: args.rate, ..args.path.spec() });
    let mut tester = Tester::open(&args.path, &args.port, vec![spec], &stop)?;
    tester.quiet = true;
    let (sizes, settings) = (args.sizes(&tester.streams[0])?, args.settings(&tester.streams[0]));

    let (sizes, failure) = suite::run(&mut tester, sizes, &settings, &stop);
    let (_, mut records) = tester.close(failure);
    if let Some(path) = args.report.as_ref().filter(|_| !sizes.is_empty()) {
        let page = page::html(&args.title, &sizes, &settings, &records);
        records.main.fail(page.and_then(|page| bounded::save_report(path, page.as_bytes())).err());
    }
    Ok(Summary { sizes, settings, records })
}

impl Args {
    /// Each size once, with its name.
    fn sizes(&self, stream: &Stream) -> Result<Vec<(String, Sizes)>, Failure> {
        let (least, most) = (stream.framing.smallest(), stream.framing.largest() as u16);
        let usual = ETHERNET_SIZES.map(|size| Size::Fixed(size.max(least).min(most)));
        let mut sizes: Vec<(String, Sizes)> = Vec::new();
        for &size in if self.sizes.is_empty() { &usual } else { &self.sizes[..] } {
            if sizes.iter().all(|(name, _)| *name != size.to_string()) {
                sizes.push((size.to_string(), Sizes::new(Some(size), stream.framing, "--sizes")?));
            }
        }
        Ok(sizes)
    }

    fn settings(&self, stream: &Stream) -> Settings {
        let mut tests = [&[Test::Throughput], &self.tests[..]].concat();
        tests.sort();
        tests.dedup();
        Settings {
            tests,
            trial: self.duration,
            linger: self.path.linger,
            pause: self.pause,
            loss_tolerance_percent: self.loss_tolerance,
            repeats: self.repeats.into(),
            rate: stream.spec.rate.map(|rate| match rate {
                Rate::Packets(rate) => scaled(rate, "pps"),
                Rate::Bits(rate) => scaled(rate, "bps"),
            }),
            stream: stream.to_string(),
            flows: stream.flows(),
        }
    }
}

#[derive(Serialize)]
pub struct Summary {
    sizes: Vec<SizeResult>,
    settings: Settings,
    #[serde(flatten)]
    records: Records,
}

impl Report for Summary {
    fn passed(&self) -> bool {
        self.records.main.passed()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for results::Table { title, rows, .. } in
            results::tables(&self.sizes, self.records.timing())
        {
            writeln!(f, "{title}")?;
            table(f, rows)?;
            writeln!(f)?;
        }
        table(f, self.settings.rows().into_iter().chain(self.records.rows()))
    }
}
