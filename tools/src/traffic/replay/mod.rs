//! `pktgen --replay`: sends the frames of a capture file.

mod player;
pub mod rewrite;
mod skipped;
mod source;
mod timeline;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::slice;

use serde::Serialize;

use self::player::{Player, Sender, Settings};
use self::source::Source;
use self::timeline::Timeline;
use super::Interface;
use super::args::LoadArgs;
use super::outcome::Outcome;
use super::schedule::Plan;
use super::supervisor::Supervisor;
use super::workers::{self, Progress, Task};
use crate::failure::Failure;
use crate::histogram::Percentiles;
use crate::pcap::reader::{self, Reader};
use crate::pcap::writer::Capture;
use crate::stop::{self, Stop};
use crate::units::{self, Peer, Rate};

/// The flags that mean nothing for recorded frames.
const GENERATOR_FLAGS: [&str; 13] = [
    "size",
    "flows",
    "search",
    "vlan",
    "dscp",
    "burst",
    "stream",
    "streams",
    "kernel",
    "receive_on",
    "one_way",
    "plot",
    "hdr_log",
];

#[derive(clap::Args)]
#[command(next_help_heading = "Replay")]
pub struct ReplayArgs {
    /// Send the frames of a pcap or pcapng file, which may be compressed, or - for standard
    /// input; --to readdresses them
    #[arg(long, value_name = "FILE", conflicts_with_all = GENERATOR_FLAGS)]
    pub replay: Option<PathBuf>,

    /// Keep the recorded times, this many times faster: 1 for as recorded
    #[arg(long, value_name = "FACTOR", requires = "replay", conflicts_with = "rate", value_parser = timeline::speed)]
    speed: Option<f64>,

    /// Replay the file N times, or with no number until --count, --duration or Ctrl-C
    #[arg(long = "loop", value_name = "N", requires = "replay", value_parser = units::count::<u64>)]
    passes: Option<Option<u64>>,

    /// Skip frames that are snapped, cut off, over the MTU or of another link type, instead of
    /// stopping
    #[arg(long, requires = "replay")]
    skip_unfit: bool,

    /// Send frames as recorded, which needs no address; --to then only gives a next hop to frames that
    /// have no Ethernet header
    #[arg(long, requires = "replay")]
    pub unchanged: bool,
}

/// A capture file and its replay options.
pub struct Recording<'a> {
    path: &'a Path,
    /// `None` for a pipe, which is opened later because opening can block.
    reader: Option<Reader>,
    passes: u64,
    args: &'a ReplayArgs,
}

/// What a replay adds to its counts.
#[derive(Serialize)]
pub struct Replayed {
    pub skipped: u64,
    /// How late frames left, with `--speed`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timing_error: Option<Box<Percentiles>>,
}

impl ReplayArgs {
    /// Adds the other remedy for a missing `--to`, if this is a replay.
    pub fn suggest_unchanged(&self, mut failure: Failure) -> Failure {
        if self.replay.is_some() {
            failure.message += ", or --unchanged to send the frames to their recorded addresses";
        }
        failure
    }

    /// Opens the file to replay, if one was given. `output` is a file that the run will overwrite.
    pub fn open(&self, output: Option<&Path>) -> Result<Option<Recording<'_>>, Failure> {
        let Some(path) = self.replay.as_deref() else { return Ok(None) };
        let path = reader::source(path);
        let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        if output.and_then(identity).is_some_and(|output| Some(output) == identity(path)) {
            return Err(Failure::usage(
                "--capture would overwrite the file to replay: name another",
            ));
        }
        let is_pipe = fs::metadata(path).is_ok_and(|file| !file.is_file() && !file.is_dir());
        let reader = (!is_pipe).then(|| Reader::open(path)).transpose();
        let reader = reader
            .map_err(|error| Failure::new(format!("cannot replay {}: {error}", path.display())))?;
        let passes = self.passes.map_or(1, |passes| passes.unwrap_or(u64::MAX));
        if passes > 1 && is_pipe {
            return Err(Failure::usage(
                "a pipe can be read only once: save it to a file to --loop it",
            ));
        }
        Ok(Some(Recording { path, reader, passes, args: self }))
    }
}

impl Recording<'_> {
    pub fn play(
        self,
        args: &LoadArgs,
        peer: Option<Peer>,
        capture: Option<&Path>,
        interface: &mut Interface,
        stop: &Stop,
    ) -> Result<(Outcome, Replayed), Failure> {
        let Self { path, reader, passes, .. } = self;
        let mut rewrite = None;
        if let Some(to) = args.path.to.filter(|_| !self.args.unchanged) {
            interface.resolve(to.ip, args.path.timeout, stop)?;
            rewrite = Some((interface.host.source(to.ip)?, to));
        } else {
            interface.await_up(args.path.timeout, stop)?;
        }
        stop::end_after(args.duration);
        let capture = capture.map(|path| Capture::of_finished_frames(path, args.path.timeout));
        let capture = capture.transpose()?;
        let mtu = interface.port.info().mtu;
        let timeline = self.args.speed.map(Timeline::new);
        let items = Source { path: path.into(), reader, passes, timeline, mtu, rewrite }.start()?;
        let rate = args.rate.map(|rate| rate.packets(1.0));
        let plan = Plan { count: args.count, duration: args.duration, rate, ..Plan::default() };
        let settings = Settings {
            path,
            skip_unfit: self.args.skip_unfit,
            paced_by_size: matches!(args.rate, Some(Rate::Bits(_))),
            peer: peer.map(|peer| peer.ip),
            timeout: args.path.timeout,
            capture: capture.as_ref(),
        };
        let mut sender = Some(Sender::new(items, plan, settings));

        let mut players: Vec<_> = interface
            .queues
            .iter_mut()
            .map(|queue| Player::new(queue, &interface.host, sender.take()))
            .collect();
        let mut supervisor =
            Supervisor::new(stop, slice::from_ref(&interface.port), args.path.linger)
                .with_timeout(args.path.timeout);
        let ended =
            workers::run(&mut players, &interface.cores, |now, time| supervisor.tick(now, time));

        let Progress { sent, bytes, received, .. } = players.iter().map(Task::progress).sum();
        let sender = players.swap_remove(0).sender.expect("the first player took it");
        let failure = ended.and(sender.ending.unwrap_or(Ok(()))).err();
        let seconds = sender.schedule.seconds();
        let mut outcome = Outcome { sent, bytes, seconds, failure, ..Outcome::default() };
        outcome.replies.received = received;
        outcome.finish_capture(capture.as_ref());
        sender.skipped.warn();
        let timing_error = self.args.speed.map(|_| sender.lateness.percentiles().into());
        Ok((outcome, Replayed { skipped: sender.skipped.total(), timing_error }))
    }
}
