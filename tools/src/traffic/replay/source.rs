//! Reads the frames to replay from a capture file: loops, checks and readdresses them.
//!
//! The file is read on its own thread, so that an idle pipe or a slow disk does not stall a queue.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use rtrb::{Consumer, Producer, RingBuffer};

use super::rewrite::{self, FragmentIds};
use super::skipped::Skip;
use super::timeline::Timeline;
use crate::pcap::frame::Ethernet;
use crate::pcap::reader::{ReadError, Reader, Recorded};
use crate::units::Peer;

/// The frames read ahead. None is longer than the MTU allows.
const READ_AHEAD: usize = 4096;
const FULL_BACKOFF: Duration = Duration::from_micros(200);

/// One result of reading, and its frame number, counted from 1 as in Wireshark.
pub struct Item {
    pub number: u64,
    pub content: Content,
}

pub enum Content {
    /// With its time, in nanoseconds from the first frame's, if it is to be kept.
    Frame(Ethernet, Option<u64>),
    Skipped(Skip),
    /// The file is about to be read again.
    EndOfPass,
    End(Result<(), ReadError>),
}

pub struct Source {
    pub path: PathBuf,
    /// For the first pass, if the file is open already.
    pub reader: Option<Reader>,
    pub passes: u64,
    pub timeline: Option<Timeline>,
    pub mtu: usize,
    /// Our address and the peer, if frames are to be readdressed.
    pub rewrite: Option<(IpAddr, Peer)>,
}

impl Source {
    /// The thread ends once the consumer is dropped, or with the process if it is blocked.
    pub fn start(self) -> io::Result<Consumer<Item>> {
        let (producer, consumer) = RingBuffer::new(READ_AHEAD);
        thread::Builder::new().name("enara-replay".into()).spawn(move || self.run(producer))?;
        Ok(consumer)
    }

    fn run(mut self, mut items: Producer<Item>) -> Option<()> {
        let mut send = |number, content| {
            while items.is_full() && !items.is_abandoned() {
                thread::sleep(FULL_BACKOFF);
            }
            items.push(Item { number, content }).ok()
        };
        let mut recorded = Recorded::default();
        let mut fragment_ids = FragmentIds::default();
        for pass in 1..=self.passes {
            let mut reader = match self.reader.take().map_or_else(|| Reader::open(&self.path), Ok) {
                Ok(reader) => reader,
                Err(error) => return send(1, Content::End(Err(error))),
            };
            for number in 1.. {
                match reader.read(&mut recorded) {
                    Ok(true) => {
                        let frame = self.prepare(&recorded, &mut fragment_ids);
                        let time = self.timeline.as_mut().map(|it| it.place(recorded.time));
                        send(
                            number,
                            frame.map_or_else(Content::Skipped, |it| Content::Frame(it, time)),
                        )?;
                    }
                    Ok(false) => break,
                    Err(ReadError::CutOff) => {
                        send(number, Content::Skipped(Skip::CutOff))?;
                        break;
                    }
                    Err(error) => return send(number, Content::End(Err(error))),
                }
            }
            if pass < self.passes {
                self.timeline.iter_mut().for_each(Timeline::rewind);
                send(0, Content::EndOfPass)?;
            }
        }
        send(0, Content::End(Ok(())))
    }

    fn prepare(&self, recorded: &Recorded, ids: &mut FragmentIds) -> Result<Ethernet, Skip> {
        let mut frame = Ethernet::to_send(recorded, self.mtu)?.ok_or(Skip::NoEtherType)?;
        if let Some((from, to)) = self.rewrite {
            frame.strip_undeclared_fcs();
            ids.make_unique(&mut frame.bytes, to.ip.is_ipv6());
            rewrite::readdress(&mut frame.bytes, from, to.ip, to.port)?;
            frame.has_macs = false;
        }
        Ok(frame)
    }
}
