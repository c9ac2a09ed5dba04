//! HdrHistogram's interval log. Workers hand their histograms to the main thread each second,
//! through rings, so that they neither allocate nor lock.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use rtrb::{Consumer, Producer, RingBuffer};

use crate::failure::Failure;
use crate::histogram::RoundTrips;

const SECOND: u64 = 1_000_000_000;
/// A worker whose spare histograms are all with the main thread makes its interval longer.
const SPARES: usize = 2;
/// How many seconds after its start an interval is written. By then every worker's part is in.
const SETTLED: u64 = 3;

/// It starts on a whole second.
#[derive(Default)]
struct Interval {
    second: u64,
    length: Duration,
    times: RoundTrips,
}

/// A worker's end.
pub struct Recorder {
    current: Interval,
    full: Producer<Interval>,
    spare: Consumer<RoundTrips>,
    stream: usize,
}

impl Recorder {
    #[inline]
    pub fn record(&mut self, nanos: u64) {
        self.current.times.record(nanos);
    }

    /// Starts a new interval if a new second has begun.
    pub fn tick(&mut self, now: u64) {
        let second = now / SECOND;
        if second > self.current.second
            && let Ok(times) = self.spare.pop()
        {
            let next = Interval { second, length: Duration::ZERO, times };
            let mut done = mem::replace(&mut self.current, next);
            done.length = Duration::from_secs(second - done.second);
            let _ = self.full.push(done); // It has room for every spare.
        }
    }
}

/// The main thread's end of a [`Recorder`].
struct Link {
    stream: usize,
    full: Consumer<Interval>,
    spare: Producer<RoundTrips>,
}

/// Merges the workers' intervals, and keeps them compressed.
pub struct IntervalLog {
    /// Each stream's, if there are several.
    tags: Vec<String>,
    links: Vec<Link>,
    /// By second and stream.
    pending: BTreeMap<(u64, usize), Interval>,
    text: Vec<u8>,
}

impl IntervalLog {
    /// `names` are the streams'.
    pub fn new(what: &str, comment: &str, names: &[&str]) -> Result<Self, Failure> {
        let (mut text, start) = (Vec::new(), SystemTime::now());
        IntervalLogWriterBuilder::new()
            .add_comment("[Histogram log format version 1.3]")
            .add_comment(&format!("{what} in nanoseconds. {comment}"))
            .with_start_time(start)
            .with_base_time(start)
            .with_max_value_divisor(1e6)
            .begin_log_with(&mut text, &mut V2DeflateSerializer::new())?;
        let tags = names.iter().filter(|_| names.len() > 1).map(|it| it.replace([',', ' '], "_"));
        Ok(Self { tags: tags.collect(), links: Vec::new(), pending: BTreeMap::new(), text })
    }

    /// The start of the log's next part, for one receiver of `stream`.
    pub fn recorder(&mut self, stream: usize) -> Recorder {
        let (full, from_worker) = RingBuffer::new(SPARES);
        let (mut to_worker, spare) = RingBuffer::new(SPARES);
        while to_worker.push(RoundTrips::default()).is_ok() {}
        self.links.push(Link { stream, full: from_worker, spare: to_worker });
        Recorder { current: Interval::default(), full, spare, stream }
    }

    /// Takes what the workers have finished by `time`.
    pub fn collect(&mut self, time: Duration) -> Result<(), Failure> {
        for Link { stream, full, spare } in &mut self.links {
            while let Ok(mut interval) = full.pop() {
                merge(&mut self.pending, *stream, &interval);
                interval.times.clear();
                let _ = spare.push(interval.times);
            }
        }
        while let Some(first) = self.pending.first_entry()
            && first.key().0 + SETTLED <= time.as_secs()
        {
            let ((second, stream), Interval { length, times, .. }) = first.remove_entry();
            self.write(&times, Duration::from_secs(second), length, stream)?;
        }
        Ok(())
    }

    /// Takes the last interval of a run that ended at `time`.
    pub fn close(&mut self, mut recorder: Recorder, time: Duration) {
        let last = &mut recorder.current;
        last.length = time.saturating_sub(Duration::from_secs(last.second));
        merge(&mut self.pending, recorder.stream, last);
    }

    /// Adds an interval.
    pub fn write(
        &mut self,
        times: &RoundTrips,
        start: Duration,
        length: Duration,
        stream: usize,
    ) -> Result<(), Failure> {
        let (mut lines, tag) = (Vec::new(), self.tags.get(stream).and_then(|it| Tag::new(it)));
        IntervalLogWriterBuilder::new()
            .with_max_value_divisor(1e6)
            .begin_log_with(&mut lines, &mut V2DeflateSerializer::new())?
            .write_histogram(times.histogram(), start, length, tag)?;
        // A writer repeats the comment on the divisor.
        let lines = lines.split_inclusive(|&byte| byte == b'\n');
        self.text.extend(lines.filter(|line| !line.starts_with(b"#")).flatten());
        Ok(())
    }

    pub fn into_text(mut self) -> Result<Vec<u8>, Failure> {
        self.collect(Duration::MAX).map(|()| self.text)
    }
}

fn merge(pending: &mut BTreeMap<(u64, usize), Interval>, stream: usize, part: &Interval) {
    let whole = pending.entry((part.second, stream)).or_default();
    whole.length = whole.length.max(part.length);
    whole.times.add(&part.times);
}
