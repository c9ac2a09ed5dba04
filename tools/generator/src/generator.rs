//! Fills batches with one stream's frames.

use std::ops::RangeInclusive;

use enara::net::{Mac, UdpTemplate};
use enara::{Batch, NoRoom, Packet, Queue};

use crate::flow_table::FlowTable;
use crate::stamp::{Stamp, Words, write_payload};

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
    last_flow: u16,
    /// What takes `place` from the last flow to the first, with the next sequence number.
    wrap: u64,
    place: u64,
    run: u16,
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
        match self.headers {
            Headers::Template(_) => self.fill_with::<UdpTemplate>(queue, batch, count, due, gap),
            Headers::Table(_) => self.fill_from_table(queue, batch, count, due, gap),
        }
    }

    /// Each layout gets a loop of its own, in which every offset is a constant.
    #[inline(never)]
    fn fill_from_table(
        &mut self,
        queue: &mut Queue,
        batch: &mut Batch,
        count: usize,
        due: u64,
        gap: u64,
    ) -> Result<usize, NoRoom> {
        let fill = match Layout::<0>::source(&self.headers).map(FlowTable::header_len) {
            Some(42) => Self::fill_with::<Layout<42>>,
            Some(46) => Self::fill_with::<Layout<46>>,
            Some(62) => Self::fill_with::<Layout<62>>,
            _ => Self::fill_with::<Layout<66>>,
        };
        fill(self, queue, batch, count, due, gap)
    }

    #[inline(always)]
    fn fill_with<F: Framer>(
        &mut self,
        queue: &mut Queue,
        batch: &mut Batch,
        count: usize,
        due: u64,
        gap: u64,
    ) -> Result<usize, NoRoom> {
        let (Some(source), cycle) = (F::source(&self.headers), &mut self.cycle) else {
            return Ok(0);
        };
        let held = batch.len();
        let count = queue.alloc_batch(batch, count);
        let mut stamp = Words { place: cycle.place, time: due << 16 | u64::from(cycle.run) };
        let (mut next_len, step) = (cycle.next_len, gap << 16);
        for packet in &mut batch[held..] {
            if next_len >= cycle.payload_lens.len() {
                next_len = 0;
            }
            let len = cycle.payload_lens[next_len].into();
            write_payload(F::frame(source, packet, stamp, len)?, stamp);
            next_len += 1;
            stamp.time = stamp.time.wrapping_add(step);
            let advance = if stamp.flow() == cycle.last_flow { cycle.wrap } else { 1 };
            stamp.place = stamp.place.wrapping_add(advance);
        }
        cycle.place = stamp.place;
        cycle.next_len = next_len;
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
            last_flow: *flows.end(),
            wrap: (1 << 16) - u64::from(flows.end() - flows.start()),
            place: (*flows.start()).into(),
            run,
        }
    }
}

/// One way to write headers.
trait Framer {
    type Source;

    fn source(headers: &Headers) -> Option<&Self::Source>;

    /// Writes a datagram's headers, and returns its payload of `len` stale bytes.
    fn frame<'p>(
        from: &Self::Source,
        packet: &'p mut Packet,
        stamp: Words,
        len: usize,
    ) -> Payload<'p>;
}

type Payload<'p> = Result<&'p mut [u8], NoRoom>;

impl Framer for UdpTemplate {
    type Source = Self;

    #[inline(always)]
    fn source(headers: &Headers) -> Option<&Self> {
        if let Headers::Template(template) = headers { Some(template) } else { None }
    }

    #[inline(always)]
    fn frame<'p>(from: &Self, packet: &'p mut Packet, stamp: Words, len: usize) -> Payload<'p> {
        from.write_stale_from(packet, stamp.flow(), len)
    }
}

/// A table whose headers take `N` bytes.
struct Layout<const N: usize>;

impl<const N: usize> Framer for Layout<N> {
    type Source = FlowTable;

    #[inline(always)]
    fn source(headers: &Headers) -> Option<&FlowTable> {
        if let Headers::Table(table) = headers { Some(table) } else { None }
    }

    #[inline(always)]
    fn frame<'p>(
        from: &FlowTable,
        packet: &'p mut Packet,
        stamp: Words,
        len: usize,
    ) -> Payload<'p> {
        from.write::<N>(packet, stamp, len)
    }
}
