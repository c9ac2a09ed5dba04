//! Fills batches with one stream's frames.

use std::ops::RangeInclusive;

use enara::net::{Mac, UdpTemplate};
use enara::{Batch, NoRoom, Packet, Queue};

use crate::flow_table::FlowTable;
use crate::stamp::{Stamp, write_payload};

/// Length of the frame check sequence. Frame sizes include it; buffers do not.
pub const FCS: usize = 4;

/// Builds stamped UDP frames, cycling through flows and sizes.
#[derive(Debug)]
pub struct Generator {
    headers: Headers,
    cycle: Cycle,
}

#[derive(Debug)]
enum Headers {
    Template(UdpTemplate),
    Table(FlowTable),
}

#[derive(Debug)]
struct Cycle {
    /// Never empty, and each has room for a stamp.
    payload_lens: Vec<u16>,
    next_len: usize,
    flows: RangeInclusive<u16>,
    next: Stamp,
}

impl Generator {
    /// `flows` are source ports. `sizes` are frame sizes including the FCS; a size too small for a
    /// stamp is raised to fit one.
    pub fn new(template: UdpTemplate, sizes: &[u16], flows: RangeInclusive<u16>, run: u16) -> Self {
        let cycle = Cycle::new(template.header_len(), sizes, flows, run);
        Self { headers: Headers::Template(template), cycle }
    }

    /// As [`Generator::new`], for flows that differ in more than their source port, or are marked.
    pub fn of_table(table: FlowTable, sizes: &[u16], run: u16) -> Self {
        let cycle = Cycle::new(table.header_len(), sizes, table.numbers(), run);
        Self { headers: Headers::Table(table), cycle }
    }

    /// Sends later frames to another next hop. `template` has it, for a generator made from one.
    pub fn set_next_hop(&mut self, next_hop: Mac, template: UdpTemplate) {
        match &mut self.headers {
            Headers::Template(old) => *old = template,
            Headers::Table(table) => table.set_next_hop(next_hop),
        }
    }

    /// Appends up to `count` frames to `batch` and returns how many. The first is stamped with the
    /// time `due`, and the others follow at intervals of `gap`.
    #[inline]
    pub fn fill(
        &mut self,
        queue: &mut Queue,
        batch: &mut Batch,
        count: usize,
        due: u64,
        gap: u64,
    ) -> Result<usize, NoRoom> {
        let held = batch.len();
        let count = queue.alloc_batch(batch, count);
        let packets = &mut batch[held..];
        match &self.headers {
            Headers::Template(template) => self.cycle.write(template, packets, due, gap)?,
            Headers::Table(table) => self.cycle.write_from_table(table, packets, due, gap)?,
        }
        Ok(count)
    }
}

impl Cycle {
    fn new(header_len: usize, sizes: &[u16], flows: RangeInclusive<u16>, run: u16) -> Self {
        let overhead = (header_len + FCS) as u16;
        let sizes = if sizes.is_empty() { &[0] } else { sizes };
        let payload_len = |size: &u16| size.saturating_sub(overhead).max(Stamp::LEN as u16);
        Self {
            payload_lens: sizes.iter().map(payload_len).collect(),
            next_len: 0,
            next: Stamp { flow: *flows.start(), sequence: 0, run, due: 0 },
            flows,
        }
    }

    /// Each layout gets a loop of its own, in which every offset is a constant.
    #[inline(never)]
    fn write_from_table(
        &mut self,
        table: &FlowTable,
        packets: &mut [Packet],
        due: u64,
        gap: u64,
    ) -> Result<(), NoRoom> {
        match table.header_len() {
            42 => self.write(&Layout::<42>(table), packets, due, gap),
            46 => self.write(&Layout::<46>(table), packets, due, gap),
            62 => self.write(&Layout::<62>(table), packets, due, gap),
            _ => self.write(&Layout::<66>(table), packets, due, gap),
        }
    }

    #[inline(always)]
    fn write(
        &mut self,
        framer: &impl Framer,
        packets: &mut [Packet],
        due: u64,
        gap: u64,
    ) -> Result<(), NoRoom> {
        let (first_flow, last_flow) = (*self.flows.start(), *self.flows.end());
        let (mut stamp, mut next_len) = (Stamp { due, ..self.next }, self.next_len);
        for packet in packets {
            if next_len >= self.payload_lens.len() {
                next_len = 0;
            }
            let len = self.payload_lens[next_len].into();
            write_payload(framer.frame(packet, stamp, len)?, stamp);
            next_len += 1;
            stamp.due = stamp.due.wrapping_add(gap);
            if stamp.flow == last_flow {
                stamp.flow = first_flow;
                stamp.sequence += 1;
            } else {
                stamp.flow += 1;
            }
        }
        self.next = stamp;
        self.next_len = next_len;
        Ok(())
    }
}

/// Writes a datagram's headers, and returns its payload of `len` stale bytes.
trait Framer {
    fn frame<'p>(&self, packet: &'p mut Packet, stamp: Stamp, len: usize) -> Payload<'p>;
}

type Payload<'p> = Result<&'p mut [u8], NoRoom>;

impl Framer for UdpTemplate {
    #[inline(always)]
    fn frame<'p>(&self, packet: &'p mut Packet, stamp: Stamp, len: usize) -> Payload<'p> {
        self.write_stale_from(packet, stamp.flow, len)
    }
}

/// A table whose headers take `N` bytes.
struct Layout<'a, const N: usize>(&'a FlowTable);

impl<const N: usize> Framer for Layout<'_, N> {
    #[inline(always)]
    fn frame<'p>(&self, packet: &'p mut Packet, stamp: Stamp, len: usize) -> Payload<'p> {
        self.0.write::<N>(packet, stamp, len)
    }
}
