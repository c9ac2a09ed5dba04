//! `--capture`: a pcap file of the frames that a run sends, without replies, ARP or other control
//! traffic.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use enara::model::{Heading, Model};
use enara::{Batch, Queue, Sent};
use enara_base::lock;
use enara_monitor::OutputFile;
use etherparse::{LaxSlicedPacket, TransportSlice};

use crate::bounded::{self, Bounded};
use crate::failure::Failure;

/// Little-endian: the magic number for nanoseconds, version 2.4, two unused fields, the snap length
/// and Ethernet.
const FILE_HEADER: [u32; 6] = [0xa1b2_3c4d, 4 << 16 | 2, 0, 0, 65535, 1];
const BUFFER: usize = 8 << 10;

/// The value of `--capture`.
pub fn file(text: &str) -> Result<PathBuf, &'static str> {
    match text {
        "-" => Err("standard output has the summary: name a file, or pipe `enara capture`"),
        _ => Ok(text.into()),
    }
}

/// Clones write to the same file.
#[derive(Clone)]
pub struct Capture {
    path: PathBuf,
    writer: Arc<Mutex<Writer>>,
    source: Source,
}

struct Writer {
    /// `None` once the capture has ended or failed.
    output: Option<Bounded<OutputFile>>,
    buffer: Vec<u8>,
    has_frames: bool,
    error: Option<io::Error>,
}

impl Writer {
    fn flush(&mut self) {
        if let Some(Err(error)) = self.output.as_mut().map(|it| it.write_all(&self.buffer)) {
            self.error = Some(error);
            self.output = None;
        }
        self.buffer.clear();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Frames come from the model's wire, so they have the checksums that the device computed.
    Wire,
    /// A card's output cannot be observed, so frames are copied as they are submitted.
    Copies,
    /// As `Copies`, with offloaded checksums computed in software for the copy.
    CopiesWithChecksums,
}

impl Capture {
    /// A capture of frames that are sent unmodified. A pipe may stall for `timeout`.
    pub fn of_finished_frames(path: &Path, timeout: Duration) -> Result<Self, Failure> {
        let output =
            bounded::create_capture(path, timeout).map_err(|it| cannot_write(path, &it))?;
        let buffer = FILE_HEADER.map(u32::to_le_bytes).concat();
        let writer = Writer { output: Some(output), buffer, has_frames: false, error: None };
        Ok(Self { path: path.into(), writer: Arc::new(Mutex::new(writer)), source: Source::Copies })
    }

    /// A capture of UDP frames whose checksums are offloaded.
    pub fn of_datagrams(
        path: &Path,
        timeout: Duration,
        model: Option<&Model>,
    ) -> Result<Self, Failure> {
        let source = if model.is_some() { Source::Wire } else { Source::CopiesWithChecksums };
        let capture = Self { source, ..Self::of_finished_frames(path, timeout)? };
        if let Some(model) = model {
            let capture = capture.clone();
            model.observe(move |direction, frame| {
                if direction == Heading::Out && is_udp(frame) {
                    capture.write(frame);
                }
            });
        }
        Ok(capture)
    }

    /// Writes out what is buffered. An older file is replaced only if the run `has_result`.
    pub fn finish(&self, has_result: bool) -> Result<(), Failure> {
        let mut writer = lock(&self.writer);
        if has_result || writer.has_frames {
            writer.flush();
        }
        if let Some(mut output) = writer.output.take().filter(|_| has_result) {
            writer.error = output.file.commit().err();
        }
        drop(writer);
        self.check()
    }

    #[cold]
    fn send(&self, queue: &mut Queue, batch: &mut Batch) -> Result<Sent, Failure> {
        let wanted = if self.source == Source::Wire { 0 } else { batch.len() };
        let mut copies: Vec<_> = batch[..wanted].iter().map(|packet| packet.to_vec()).collect();
        let sent = queue.send(batch)?;
        for frame in copies.iter_mut().take(sent.count()) {
            if self.source == Source::CopiesWithChecksums {
                enara::checksum::fill(frame);
            }
            self.write(frame);
        }
        self.check().map(|()| sent)
    }

    /// Write errors are reported by [`Capture::finish`].
    pub fn write(&self, frame: &[u8]) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let len = frame.len() as u32;
        let header = [now.as_secs() as u32, now.subsec_nanos(), len, len].map(u32::to_le_bytes);
        let mut writer = lock(&self.writer);
        writer.has_frames = true;
        writer.buffer.extend_from_slice(header.as_flattened());
        writer.buffer.extend_from_slice(frame);
        if writer.buffer.len() >= BUFFER {
            writer.flush();
        }
    }

    fn check(&self) -> Result<(), Failure> {
        lock(&self.writer)
            .error
            .as_ref()
            .map_or(Ok(()), |error| Err(cannot_write(&self.path, error)))
    }
}

/// As [`Queue::send`], and captures the frames that the queue accepts.
#[inline]
pub fn send(
    queue: &mut Queue,
    batch: &mut Batch,
    capture: Option<&Capture>,
) -> Result<Sent, Failure> {
    match capture {
        None => Ok(queue.send(batch)?),
        Some(capture) => capture.send(queue, batch),
    }
}

fn is_udp(frame: &[u8]) -> bool {
    LaxSlicedPacket::from_ethernet(frame)
        .is_ok_and(|it| matches!(it.transport, Some(TransportSlice::Udp(_))))
}

fn cannot_write(path: &Path, cause: &io::Error) -> Failure {
    Failure::new(format!("cannot write the capture {}: {cause}", path.display()))
}
