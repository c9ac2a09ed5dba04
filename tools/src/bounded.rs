//! Reads and writes that cannot block a command past a signal or its `--duration`.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use enara_monitor::OutputFile;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, Mode, OFlags, fstat, open};
use rustix::io::Errno;

use crate::failure::Failure;
use crate::stop;

/// Bytes that a pipe is guaranteed to accept once it polls as writable.
const PIPE_BUF: usize = 4096;
const TICK: Duration = Duration::from_millis(20);
/// Limits once the command is ending: on one stall of the other end, and on all stalls together.
const MAX_FINAL_STALL: Duration = Duration::from_secs(1);
const MAX_OVERTIME: Duration = Duration::from_secs(5);
/// How long a report's pipe may stall.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// A descriptor whose calls fail with [`io::ErrorKind::TimedOut`] instead of blocking forever.
///
/// It polls before each call, because `O_NONBLOCK` would affect every process that shares the
/// descriptor.
pub struct Bounded<F> {
    pub file: F,
    /// The longest stall while the command runs.
    pub timeout: Duration,
    /// The largest write that cannot block once the descriptor is ready.
    most: usize,
    overtime: Duration,
    /// After a timeout, calls fail at once until the descriptor is ready again.
    timed_out: bool,
}

impl<F: AsFd> Bounded<F> {
    pub fn new(file: F, timeout: Duration) -> Self {
        let is_regular = fstat(&file).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file());
        let most = if is_regular { usize::MAX } else { PIPE_BUF };
        Self { file, timeout, most, overtime: Duration::ZERO, timed_out: false }
    }

    fn when_ready(
        &mut self,
        event: PollFlags,
        mut call: impl FnMut(&F) -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        let (start, overtime_before) = (Instant::now(), self.overtime);
        let mut tick = Duration::ZERO;
        loop {
            let asleep = Instant::now();
            let timeout = Timespec::try_from(tick).unwrap_or_default();
            let ready = poll(&mut [PollFd::new(&self.file, event)], Some(&timeout));
            if !tick.is_zero() && stop::is_ending() {
                self.overtime += asleep.elapsed();
            }
            match ready
                .and_then(|count| if count > 0 { call(&self.file) } else { Err(Errno::AGAIN) })
            {
                Err(Errno::AGAIN | Errno::INTR) => tick = TICK,
                outcome => {
                    self.timed_out = false;
                    return Ok(outcome?);
                }
            }
            self.timed_out |= start.elapsed() >= self.timeout
                || self.overtime - overtime_before >= MAX_FINAL_STALL
                || self.overtime >= MAX_OVERTIME;
            if self.timed_out {
                let message = "the other end has stalled: check that it is running";
                return Err(io::Error::new(io::ErrorKind::TimedOut, message));
            }
        }
    }
}

impl<F: AsFd> Read for Bounded<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, |file| rustix::io::read(file, &mut *buffer))
    }
}

impl<F: AsFd> Write for Bounded<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(self.most)];
        self.when_ready(PollFlags::OUT, |file| rustix::io::write(file, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Opens a capture file. For a FIFO, `timeout` limits both the wait for a reader and each stall.
pub fn create_capture(path: &Path, timeout: Duration) -> io::Result<Bounded<OutputFile>> {
    create(|| OutputFile::capture(path), timeout)
}

/// Writes a whole file. On failure an existing file is unchanged.
pub fn save(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut output = create(|| OutputFile::report(path), REPORT_TIMEOUT)?;
    output.write_all(contents)?;
    output.file.commit()
}

/// Checks before a run that [`save`] will succeed. Changes nothing.
pub fn check_writable(path: &Path) -> io::Result<()> {
    // Opening and closing a FIFO would give its reader end-of-file.
    if path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()) {
        return Ok(());
    }
    OutputFile::report(path).map(drop)
}

/// Whether both names lead to one regular file.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity =
        |path: &Path| path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    identity(first).is_some_and(|it| Some(it) == identity(second))
}

/// The value of a flag that names a file to write after the run.
pub fn output_file(text: &str) -> Result<PathBuf, &'static str> {
    let path = std::path::absolute(text).ok();
    path.filter(|path| !path.is_dir() && path.parent().is_some_and(Path::is_dir))
        .ok_or("expected the name of a file in a folder that exists")
}

/// As [`save`], with an error that names the file.
pub fn save_report(path: &Path, contents: &[u8]) -> Result<(), Failure> {
    save(path, contents).map_err(|error| cannot_write(path, &error))
}

/// As [`check_writable`], with an error that names the file.
pub fn check_report(path: &Path) -> Result<(), Failure> {
    check_writable(path).map_err(|error| cannot_write(path, &error))
}

fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::new(format!("cannot write {}: {error}", path.display()))
}

/// Reads up to `most` bytes of UTF-8, without any byte order mark. A pipe may stall for `timeout`.
pub fn load_text(path: &Path, most: u64, timeout: Duration) -> Result<String, Failure> {
    let refuse = |why: String| Failure::new(format!("cannot read {}: {why}", path.display()));
    let mut bytes = Vec::new();
    // Without NONBLOCK, opening a FIFO would wait for a writer.
    open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        .map_err(io::Error::from)
        .and_then(|file| Bounded::new(file, timeout).take(most + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(error.to_string()))?;
    if bytes.len() as u64 > most {
        return Err(refuse(format!(
            "it is over {} MiB: check that it is the right file",
            most >> 20
        )));
    }
    match str::from_utf8(&bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').into()),
        Err(error) => {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            Err(refuse(format!("line {line} is not UTF-8: save the file as UTF-8")))
        }
    }
}

fn create(
    open: impl Fn() -> io::Result<OutputFile>,
    timeout: Duration,
) -> io::Result<Bounded<OutputFile>> {
    let start = Instant::now();
    loop {
        match open() {
            Err(error)
                if error.kind() == io::ErrorKind::NotConnected
                    && start.elapsed() < timeout
                    && !stop::is_ending() =>
            {
                thread::sleep(TICK);
            }
            file => return Ok(Bounded::new(file?, timeout)),
        }
    }
}
