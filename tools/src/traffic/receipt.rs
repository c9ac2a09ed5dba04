//! How a sender learns how many of a stream's frames `enara echo` got.
//!
//! After a run, the sender sends a question along the stream's first flow. `enara echo` fills in its
//! count, and any other echo returns the question as it is. An answer is no longer than its
//! question, so it amplifies nothing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use enara_generator::Stamp;

use crate::failure::Failure;
use crate::stop::Stop;

/// The last byte is the version.
const QUESTION: [u8; 8] = *b"enara?\0\x01";
const ANSWER: [u8; 8] = *b"enara!\0\x01";

const TRIES: u32 = 3;
const WAIT: Duration = Duration::from_millis(150);
/// How much older than its run a count may seem, as a sender can fall behind its schedule. Beyond
/// that it is an earlier run's with the same id.
const SLACK: u64 = 60_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub run: u16,
    /// Nanoseconds since the run began.
    pub age: u64,
    /// `None` in a question.
    pub count: Option<u64>,
}

impl Receipt {
    pub const LEN: usize = 32;

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let magic = if self.count.is_some() { ANSWER } else { QUESTION };
        let [run, age, count] =
            [self.run.into(), self.age, self.count.unwrap_or(0)].map(u64::to_le_bytes);
        let mut bytes = [0; Self::LEN];
        bytes.copy_from_slice([magic, run, age, count].as_flattened());
        bytes
    }

    #[inline]
    pub fn read(payload: &[u8]) -> Option<Self> {
        let (&[magic @ (QUESTION | ANSWER), run, age, count], []) = payload.as_chunks() else {
            return None;
        };
        let [run, age, count] = [run, age, count].map(u64::from_le_bytes);
        Some(Self { run: run.try_into().ok()?, age, count: (magic == ANSWER).then_some(count) })
    }
}

/// What an echo has got of each run id. Its size is fixed, whatever arrives.
pub struct Tally {
    /// One for each task, which alone writes it.
    tables: Vec<Box<[Slot]>>,
}

#[derive(Default)]
struct Slot {
    count: AtomicU64,
    last_seen: AtomicU64,
}

impl Slot {
    /// The count, unless it is from before a run that is `age` old.
    #[inline]
    fn count(&self, age: u64, now: u64) -> u64 {
        let is_stale = now.saturating_sub(self.last_seen.load(Relaxed)) > age.saturating_add(SLACK);
        if is_stale { 0 } else { self.count.load(Relaxed) }
    }
}

impl Tally {
    pub fn new(tasks: usize) -> Self {
        let table = |_| (0..=u16::MAX).map(|_| Slot::default()).collect();
        Self { tables: (0..tasks).map(table).collect() }
    }

    /// Counts a payload that `task` got at `now`. If it is a question, returns the answer instead.
    #[inline]
    pub fn note(&self, task: usize, payload: &[u8], now: u64) -> Option<[u8; Receipt::LEN]> {
        if let Some(question @ Receipt { run, age, count: None }) = Receipt::read(payload) {
            let slots = self.tables.iter().filter_map(|table| table.get(usize::from(run)));
            let count = Some(slots.map(|slot| slot.count(age, now)).sum());
            return Some(Receipt { count, ..question }.to_bytes());
        }
        // Zeros follow a stamp, which tells most other traffic apart.
        let stamp = Stamp::read(payload)?;
        if payload.iter().skip(Stamp::LEN).take(2).all(|&byte| byte == 0) {
            let slot = self.tables.get(task)?.get(usize::from(stamp.run))?;
            slot.count.store(slot.count(stamp.due, now) + 1, Relaxed);
            slot.last_seen.store(now, Relaxed);
        }
        None
    }
}

/// Carries questions and answers, on a port or on sockets.
pub trait Courier {
    fn send(&mut self, stream: usize, question: &[u8]) -> Result<(), Failure>;

    /// Shows `deliver` the payloads that have arrived, without waiting.
    fn poll(&mut self, deliver: &mut dyn FnMut(&[u8])) -> Result<(), Failure>;
}

/// Asks about `streams` of a run that began at `start`. Returns those that were answered, each with
/// its count.
pub fn ask(
    courier: &mut dyn Courier,
    mut streams: Vec<usize>,
    (first_run, start): (u16, Instant),
    stop: &Stop,
) -> Result<Vec<(usize, u64)>, Failure> {
    let (run, mut counts) = (|stream: usize| first_run.wrapping_add(stream as u16), Vec::new());
    for _ in 0..TRIES {
        for &stream in &streams {
            let age = start.elapsed().as_nanos() as u64;
            courier.send(stream, &Receipt { run: run(stream), age, count: None }.to_bytes())?;
        }
        let asked = Instant::now();
        while !streams.is_empty() && asked.elapsed() < WAIT {
            std::thread::sleep(Duration::from_millis(1));
            courier.poll(&mut |payload| {
                if let Some(receipt) = Receipt::read(payload)
                    && let Some(at) = streams.iter().position(|&it| run(it) == receipt.run)
                {
                    let stream = streams.swap_remove(at);
                    counts.extend(receipt.count.map(|count| (stream, count)));
                }
            })?;
        }
        if stop.requested() {
            break;
        }
    }
    Ok(counts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_sums_its_tasks_and_forgets_an_earlier_run_with_the_same_id() {
        let tally = Tally::new(2);
        let stamp = Stamp { flow: 1, sequence: 0, run: 7, due: 0 }.to_bytes();
        let count = |run, now| {
            let answer = tally.note(0, &Receipt { run, age: 5, count: None }.to_bytes(), now);
            Receipt::read(&answer.unwrap()).unwrap().count.unwrap()
        };
        for task in [0, 1, 1] {
            assert_eq!(tally.note(task, &stamp, 1), None);
        }
        tally.note(0, &[&stamp[..], b"junk"].concat(), 1);
        assert_eq!([count(7, 2), count(8, 2), count(7, 2 * SLACK)], [3, 0, 0]);
        tally.note(1, &stamp, 2 * SLACK);
        assert_eq!(count(7, 2 * SLACK), 1);
    }
}
