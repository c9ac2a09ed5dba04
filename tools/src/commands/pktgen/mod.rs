//! `enara pktgen`

mod summary;

use std::path::PathBuf;
use std::time::Duration;

use self::summary::{Detail, Generated, SearchResult, Summary};
use crate::bounded;
use crate::failure::Failure;
use crate::output::progress;
use crate::pcap::writer::{self, Capture};
use crate::port::PortArgs;
use crate::stop::{self, Stop};
use crate::traffic::Interface;
use crate::traffic::args::LoadArgs;
use crate::traffic::latency_files::LatencyFiles;
use crate::traffic::outcome::Outcome;
use crate::traffic::replay::ReplayArgs;
use crate::traffic::schedule::Plan;
use crate::traffic::search::{RATE_REACHED, Search, Trial};
use crate::traffic::streams::spec::{self, Spec};
use crate::traffic::streams::{Stream, file};
use crate::traffic::supervisor::NO_REPLY_HINT;
use crate::traffic::tester::{Records, Tester};
use crate::units::{self, Rate, scaled};

const DEFAULT_DURATION: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    load: LoadArgs,

    /// Send frames back to back in bursts of N, with --rate as the mean
    #[arg(long, value_name = "N", value_parser = units::count::<u64>)]
    burst: Option<u64>,

    /// A stream with its own counts, such as name=probe,rate=1k,dscp=46; may be repeated. Keys:
    /// name, to, to_port, from, from_port, flows, size, rate, count, burst, vlan, priority, dscp,
    /// ttl, mac. Addresses, ports and sizes may be ranges, written FIRST-LAST
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = spec::parse)]
    stream: Vec<Spec>,

    /// Read streams from a TOML file, with a [[stream]] table for each
    #[arg(long, value_name = "FILE")]
    streams: Option<PathBuf>,

    /// Expect no replies, and ask the peer's `enara echo --sink` what it got
    #[arg(long, conflicts_with_all = ["receive_on", "search", "plot", "hdr_log"])]
    one_way: bool,

    /// Find the highest rate with no loss (RFC 2544), in trials of --duration, from --rate down
    #[arg(long, conflicts_with_all = ["count", "burst", "hdr_log"])]
    search: bool,

    /// Write the frames that are sent, and no others, to a pcap file
    #[arg(long, value_name = "FILE", value_parser = writer::file, conflicts_with = "kernel")]
    capture: Option<PathBuf>,

    #[command(flatten)]
    files: LatencyFiles,

    #[command(flatten)]
    replay: ReplayArgs,

    #[command(flatten)]
    port: PortArgs,
}

pub fn run(args: &Args) -> Result<Summary, Failure> {
    if args.replay.replay.is_some() { args.replay() } else { args.generate() }
}

impl Args {
    fn generate(&self) -> Result<Summary, Failure> {
        let (specs, LoadArgs { path, duration, .. }) = (self.specs()?, &self.load);
        let stop = Stop::on_signals()?;
        self.files.check()?;
        let mut tester = Tester::open(path, &self.port, specs, &stop)?;
        if !self.search {
            stop::end_after(*duration);
        }
        let model = tester.port().and_then(|port| port.model());
        let capture =
            self.capture.as_deref().map(|it| Capture::of_datagrams(it, path.timeout, model));
        tester.capture = capture.transpose()?;
        tester.log = self.files.new_log(&tester)?;

        let (mut outcome, search) = match self.search {
            true => self.search(&mut tester, &stop),
            false => (self.send(&mut tester), None),
        };
        outcome.finish_capture(tester.capture.as_ref());
        if !self.search {
            tester.count_delivered(&mut outcome, self.one_way);
            self.warn(&outcome, &tester);
        }
        let log = tester.log.take();
        let (streams, mut records) = tester.close(outcome.failure.take());
        self.files.save(&outcome, &streams, log, &mut records);
        let has_replies = !self.one_way && records.receiver.is_none();
        let generated = Generated::new(&outcome, &streams, has_replies, search);
        Ok(Summary::new(&outcome, Detail::Generated(generated.into()), records))
    }

    /// The plain flags are the only stream, or the defaults of the others.
    fn specs(&self) -> Result<Vec<Spec>, Failure> {
        if let Some(input) = &self.streams
            && self.files.paths().chain(&self.capture).any(|it| bounded::is_same_file(it, input))
        {
            return Err(Failure::usage("an output would overwrite the stream file: name another"));
        }
        let outputs = self.files.paths().chain(&self.capture).filter(|it| !it.starts_with("/dev"));
        let outputs: Vec<_> = outputs.filter_map(|it| std::path::absolute(it).ok()).collect();
        if (1..outputs.len()).any(|nth| outputs[..nth].contains(&outputs[nth])) {
            return Err(Failure::usage("two outputs have one name: give each its own"));
        }
        let flags = Spec { burst: self.burst, ..self.load.spec() };
        let in_file = self.streams.as_deref().map(|path| file::read(path, self.load.path.timeout));
        let given = in_file.transpose()?.into_iter().flatten().chain(self.stream.clone());
        let specs: Vec<_> = given.map(|spec| spec.or(&flags)).collect();
        match &specs[..] {
            [] => Ok(vec![flags]),
            [Spec { count: None, burst: None, .. }] => Ok(specs),
            _ if self.search => Err(Failure::usage(
                "--search sets the pace of one stream: give only one, with no count or burst",
            )),
            _ => Ok(specs),
        }
    }

    fn send(&self, tester: &mut Tester<'_>) -> Outcome {
        let duration = |it: &Stream| {
            self.load.duration.or(it.spec.count.is_none().then_some(DEFAULT_DURATION))
        };
        tester.run(|stream| Plan { duration: duration(stream), ..stream.plan() })
    }

    fn search(&self, tester: &mut Tester<'_>, stop: &Stop) -> (Outcome, Option<SearchResult>) {
        let duration = self.load.duration.unwrap_or(DEFAULT_DURATION);
        let mut search = Search::new(duration, tester.streams[0].plan().rate, 0.0);
        let report = |number, trial: &Trial| {
            let Trial { pps, sent, lost, .. } = *trial;
            progress(format_args!("trial {number}: {} lost {lost} of {sent}", scaled(pps, "pps")));
            trial.share().into_iter().for_each(|share| warn_if_slow(share, ""));
        };
        let best = search.run(stop, |plan| tester.run(|_| plan), report);
        (best, Some(SearchResult::new(search)))
    }

    fn warn(&self, outcome: &Outcome, tester: &Tester<'_>) {
        if outcome.failure.is_some() {
            return;
        }
        for (stream, outcome) in tester.streams.iter().zip(&outcome.streams) {
            let whose = format!(" of stream {:?}", stream.name);
            let whose = if tester.streams.len() > 1 { &whose } else { "" };
            stream.spec.rate.into_iter().for_each(|rate| warn_if_slow(share(rate, outcome), whose));
        }
        // One-way traffic is valid, so these are only warnings. The usual cause is a firewall.
        if self.one_way && outcome.delivered.is_none() {
            tracing::warn!("the peer did not say what it got: {NO_REPLY_HINT}");
        } else if self.one_way || outcome.sent == 0 || outcome.replies.received > 0 {
        } else if tester.records.receiver.is_some() {
            tracing::warn!("nothing reached --receive-on: check that --to is routed to it");
        } else {
            tracing::warn!("the peer sent nothing back: {NO_REPLY_HINT}; a sink needs --one-way");
        }
    }

    fn replay(&self) -> Result<Summary, Failure> {
        let (stop, to) = (Stop::on_signals()?, self.load.path.to);
        // With --unchanged, frames keep their recorded destinations.
        let needs_peer = !self.replay.unchanged || to.is_some() || self.port.is_model();
        let peer = needs_peer.then(|| self.port.peer(to)).transpose();
        let peer = peer.map_err(|failure| self.replay.suggest_unchanged(failure))?;
        let recording = self.replay.open(self.capture.as_deref())?.expect("--replay was given");
        let mut interface = if self.replay.unchanged && !self.port.has_address() {
            Interface::open_unaddressed(&self.port)
        } else {
            Interface::open(&self.port)
        }?;
        let mut record = interface.begin_record();
        let (mut outcome, replayed) =
            recording.play(&self.load, peer, self.capture.as_deref(), &mut interface, &stop)?;
        record.fail(outcome.failure.take());
        record.close_port(&interface.port);
        if let Some(rate) = self.load.rate.filter(|_| record.passed()) {
            warn_if_slow(share(rate, &outcome), "");
        }
        let records = Records { receiver: None, main: record.end(&stop) };
        Ok(Summary::new(&outcome, Detail::Replayed(replayed), records))
    }
}

/// The fraction of the `asked` rate that was sent.
fn share(asked: Rate, outcome: &Outcome) -> f64 {
    match asked {
        Rate::Packets(rate) => outcome.pps() / rate,
        Rate::Bits(rate) => outcome.bps() / rate,
    }
}

fn warn_if_slow(share: f64, whose: &str) {
    if share < RATE_REACHED {
        let percent = share * 100.0;
        tracing::warn!("only {percent:.1}% of the rate{whose} was reached: the sender fell behind");
    }
}
