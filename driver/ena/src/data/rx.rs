//! The receive ring.
//!
//! Completions are untrusted: each must name a posted buffer and a length that fits it. Whole
//! frames take a tight loop, and everything else goes one completion at a time.

use std::mem::offset_of;
use std::time::{SystemTime, UNIX_EPOCH};

use enara_defs::io::{LongRxCompletion, RxCompletion, RxDescriptor, l4, rx, rx_done};
use enara_hal::{
    Batch, BatchInternals, Cache, Clock, Doorbell, Entry, Loan, Loans, Marks, NEAR, Packet,
    PacketInternals, Ring, SharedMemory, UNROLLED, barrier, prefetch,
};
use zerocopy::Unalign;

use super::position::{PHASE, Position};
use super::{Chain, Gate};
use crate::{QueueCounters, ResetCause};

/// Buffers are posted this many at a time, so that they share a doorbell; but a shallow ring waits
/// for only an eighth of its depth.
const REFILL: usize = 64;

/// Completions to a cache line.
const LINE: usize = 4;

/// How far ahead completions are prefetched while the ring is busy.
const LOOK_AHEAD: usize = 32;

/// How far ahead frames are prefetched for a program that takes fewer than this at a time.
const FRAMES_AHEAD: usize = 8;

const STATUS: usize = offset_of!(RxCompletion, status);
const LEN: usize = offset_of!(RxCompletion, len);
const ID: usize = offset_of!(RxCompletion, id);
const HASH: usize = offset_of!(RxCompletion, hash);
const OFFSET: usize = offset_of!(RxCompletion, offset);
/// In the second half of a long completion.
const NANOSECONDS: usize = offset_of!(LongRxCompletion, nanoseconds) - size_of::<RxCompletion>();

const WHOLE: u32 = rx_done::FIRST | rx_done::LAST;

/// A completion's verdicts become a packet's marks by this one shift.
const MARKS_SHIFT: u32 = rx_done::L4.shift;
const _: () = {
    assert!(Marks::TRANSPORT.bits() as u32 == rx_done::L4.max());
    assert!(Marks::TCP.bits() as u32 == l4::TCP && Marks::UDP.bits() as u32 == l4::UDP);
    assert!(Marks::HEADER_DOUBTED.bits() as u32 == rx_done::L3_ERROR >> MARKS_SHIFT);
    assert!(Marks::CHECKSUM_DOUBTED.bits() as u32 == rx_done::L4_ERROR >> MARKS_SHIFT);
    assert!(Marks::FRAGMENT.bits() as u32 == rx_done::FRAGMENT >> MARKS_SHIFT);
    assert!(Marks::CHECKSUM_CHECKED.bits() as u32 == rx_done::L4_CHECKED >> MARKS_SHIFT);
    assert!(PHASE == rx::PHASE && PHASE == rx_done::PHASE);
};

/// Who timestamps frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stamping {
    Off,
    Software,
    Hardware,
}

/// What was negotiated for every Rx ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RxShape {
    pub depth: usize,
    pub max_segments: usize,
    pub checks_checksums: bool,
    pub checks_must_be_zero: bool,
    pub stamping: Stamping,
}

impl RxShape {
    pub fn completion_size(&self) -> usize {
        match self.stamping {
            Stamping::Hardware => size_of::<LongRxCompletion>(),
            Stamping::Off | Stamping::Software => size_of::<RxCompletion>(),
        }
    }
}

/// What the tight loop holds each completion to, worked out once.
struct Sieve {
    /// The bits of the status that must be those of a whole frame in the present phase.
    checked: u32,
    /// The trusted marks, where a packet's word has them.
    marks: u32,
    /// A constant, but one too wide for an instruction to hold.
    all_but_id: u64,
    /// The longest frame that fits at any offset below [`NEAR`].
    longest: usize,
}

pub(crate) struct RxRing {
    shape: RxShape,
    /// The room in every posted buffer.
    room: usize,
    submissions: Ring<16>,
    completions: Ring<16>,
    doorbell: Doorbell,
    head: Position,
    tail: Position,
    /// Free ids: written at `head` and reused at `tail`. The long wait between the two is what
    /// lets a repeated completion be caught.
    ids: Box<[u16]>,
    loans: Box<Loans>,
    /// With fewer buffers posted than this, it is time for more.
    low_water: usize,
    must_be_zero: u32,
    trusted_marks: Marks,
    sieve: Sieve,
    /// The pieces so far of a frame whose last completion has not come.
    partial: Batch,
    /// Whether the next completion may take the tight loop.
    plain: bool,
    broken: bool,
}

impl RxRing {
    pub fn new(
        shape: RxShape,
        room: usize,
        [submissions, completions]: [SharedMemory; 2],
        doorbell: Doorbell,
    ) -> Self {
        let mut trusted_marks =
            Marks::TRANSPORT | Marks::FRAGMENT | Marks::HEADER_DOUBTED | Marks::CHECKSUM_DOUBTED;
        trusted_marks.set(Marks::CHECKSUM_CHECKED, shape.checks_checksums);
        let must_be_zero = if shape.checks_must_be_zero { RxCompletion::MUST_BE_ZERO } else { 0 };
        let sieve = Sieve {
            checked: WHOLE | PHASE | must_be_zero,
            marks: u32::from(trusted_marks.bits()) << u16::BITS,
            all_but_id: !(u64::from(u16::MAX) << u16::BITS),
            longest: room - NEAR,
        };
        Self {
            shape,
            room,
            submissions: Ring::new(submissions),
            completions: Ring::new(completions),
            doorbell,
            head: Position::default(),
            tail: Position::default(),
            ids: (0..shape.depth as u16).collect(),
            loans: Loans::boxed(),
            low_water: shape.depth - REFILL.min(shape.depth / 8),
            must_be_zero,
            sieve,
            trusted_marks,
            partial: Batch::with_capacity(shape.max_segments.min(Chain::MAX_SEGMENTS)),
            plain: shape.stamping == Stamping::Off,
            broken: false,
        }
    }

    /// Whether a completion is waiting.
    #[inline(always)]
    pub(super) fn is_ready(&self) -> bool {
        self.next_completion().is_some()
    }

    /// Appends whole frames to `batch` for as long as they need no special care.
    #[inline(always)]
    pub(super) fn take_plain(&mut self, batch: &mut Batch, counters: &QueueCounters) -> usize {
        let (index, phase) = (self.head.index(self.shape.depth), self.head.phase(self.shape.depth));
        let (true, Some(mut completions), Some(ids)) =
            (self.plain, self.completions.entries().get(index..), self.ids.get_mut(index..))
        else {
            return 0;
        };
        if !barrier::STRONGLY_ORDERED {
            // Every phase is checked first, so that one barrier does for all.
            let ready = |next: &&Entry<16>| next.load_phase::<u32, STATUS>() & PHASE == phase;
            let ready = completions.iter().take(batch.room()).take_while(ready).count();
            completions = completions.get(..ready).unwrap_or_default();
            barrier::read();
        }
        let (count, bytes) = self.sieve.take_run(completions, ids, phase, &mut self.loans, batch);
        if barrier::STRONGLY_ORDERED {
            barrier::read(); // For the compiler, which must not read a frame before its completion.
        }
        self.head.advance(count);
        counters.rx_cnt.add(count);
        counters.rx_bytes.add(bytes);
        count
    }

    /// As [`RxRing::take_plain`] for one frame, where latency counts and a loop's set-up would show.
    #[inline(always)]
    pub(super) fn take_lone(&mut self, counters: &QueueCounters) -> Option<Packet> {
        let (index, phase) = (self.head.index(self.shape.depth), self.head.phase(self.shape.depth));
        let completion =
            if self.plain { self.completions.entries().get(index)? } else { return None };
        let free_id = self.ids.get_mut(index)?;
        let status = completion.load_phase::<u32, STATUS>();
        barrier::read();
        let (packet, len) = self.sieve.take(completion, status, phase, &mut self.loans, free_id)?;
        self.head.advance(1);
        counters.rx_cnt.add(1);
        counters.rx_bytes.add(len);
        Some(packet)
    }

    /// After a burst that filled the batch, starts to fetch what the next ones will need.
    #[inline(always)]
    pub(super) fn look_ahead(&self, burst: usize) {
        let ahead = self.head.index(self.shape.depth) + FRAMES_AHEAD;
        let Some(ahead) = self.completions.entries().get(ahead) else { return };
        if burst >= FRAMES_AHEAD {
            // Frames had time to reach the cache while the rest of their burst was taken.
            (0..LOOK_AHEAD / LINE).for_each(|line| ahead.prefetch(line * LINE));
            return;
        }
        ahead.prefetch(LOOK_AHEAD);
        // Only a hint, so it needs neither barrier nor check.
        let word = ahead.load_phase::<u64, STATUS>();
        if word as u32 & PHASE == self.head.phase(self.shape.depth) {
            let (len, id) = ((word >> (8 * LEN)) as u16, (word >> (8 * ID)) as u16);
            // Of a longer frame, as much as goes inline if it is sent on.
            if len > 64 { self.loans.prefetch(id, 4) } else { self.loans.prefetch(id, 1) }
        }
    }

    /// Appends frames of any kind to `batch`, joining those that the device split.
    #[cold]
    pub(super) fn take_any(
        &mut self,
        batch: &mut Batch,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Result<(), ResetCause> {
        // Dropped frames take no room in the batch, but the loop ends: nothing is posted meanwhile.
        while batch.room() > 0 && self.is_ready() {
            if self.take_plain(batch, counters) > 0 || !self.assemble(cache)? {
                continue;
            }
            match self.join(counters) {
                Some(packet) => drop(batch.push(packet)),
                None => counters.rx_length_errors.add(1),
            }
            cache.recycle(&mut self.partial);
        }
        Ok(())
    }

    /// Moves the next frame's buffers to the empty `chain`, if all of them have come.
    pub(super) fn take_chain(
        &mut self,
        chain: &mut Chain,
        cache: &mut Cache,
        counters: &QueueCounters,
    ) -> Result<bool, ResetCause> {
        while self.assemble(cache)? {
            if self.partial.iter().all(|segment| segment.is_empty()) {
                counters.rx_length_errors.add(1);
                cache.recycle(&mut self.partial);
                continue;
            }
            chain.segments.fill(self.partial.drain(), Some);
            counters.rx_cnt.add(1);
            counters.rx_bytes.add(chain.len());
            return Ok(true);
        }
        Ok(false)
    }

    #[inline(always)]
    pub(super) fn wants_buffers(&self) -> bool {
        self.tail.since(self.head) < self.low_water
    }

    /// Posts buffers until one slot is left, as the device requires, or the pool is dry.
    #[inline(never)]
    pub(super) fn refill(&mut self, gate: &Gate, cache: &mut Cache, counters: &QueueCounters) {
        let (depth, start) = (self.shape.depth, self.tail);
        let mut wanted = depth - 1 - self.tail.since(self.head);
        while wanted > 0 {
            let index = self.tail.index(depth);
            let run = index..depth.min(index + wanted);
            let (Some(descriptors), Some(ids)) =
                (self.submissions.entries().get(run.clone()), self.ids.get(run))
            else {
                break;
            };
            let control = RxDescriptor::CONTROL | self.tail.phase(depth) | self.room as u32;
            let posted = post(descriptors, ids, control, &mut self.loans, cache);
            self.tail.advance(posted);
            wanted -= posted;
            if posted < descriptors.len() {
                counters.rx_page_alloc_fail.add(1);
                break;
            }
        }
        if self.tail != start
            && let Some(_pass) = gate.enter()
        {
            barrier::write();
            self.doorbell.ring(self.tail.doorbell());
        }
    }

    /// Takes back every buffer. The caller has proof that the device is done with the ring.
    pub(super) fn reclaim(&mut self, cache: &mut Cache) {
        self.abandon();
        cache.recycle(&mut self.partial);
        cache.with_returns(|returns| {
            for loan in (0..self.shape.depth as u16).filter_map(|id| self.loans.remove(id)) {
                returns.put(filled(loan, 0, 0));
            }
        });
    }

    /// Stops believing the ring's completions.
    fn abandon(&mut self) {
        (self.broken, self.plain) = (true, false);
    }

    /// The next completion's status and its entries: one, or two with a timestamp.
    #[inline(always)]
    fn next_completion(&self) -> Option<(u32, &[Entry<16>])> {
        let entries = self.shape.completion_size() / size_of::<RxCompletion>();
        let completion = self.completions.run(self.head.index(self.shape.depth) * entries, entries);
        let status = completion.first()?.load_phase::<u32, STATUS>();
        let ready = status & PHASE == self.head.phase(self.shape.depth) && !self.broken;
        ready.then_some((status, completion))
    }

    /// Moves completed buffers to `partial`, and says whether it now holds a whole frame.
    fn assemble(&mut self, cache: &mut Cache) -> Result<bool, ResetCause> {
        while self.is_ready() {
            let last = self.take_segment(cache).inspect_err(|_| self.abandon())?;
            self.plain = last && self.shape.stamping == Stamping::Off;
            if last {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes one completion, and says whether it ends its frame.
    fn take_segment(&mut self, cache: &mut Cache) -> Result<bool, ResetCause> {
        let Some((status, [completion, extension @ ..])) = self.next_completion() else {
            return Err(ResetCause::BadRxCompletion); // The phase was taken back.
        };
        barrier::read();
        let first = self.partial.is_empty();
        let (id, len) = (completion.load::<u16, ID>(), completion.load::<u16, LEN>());
        let offset = if first { completion.load::<u8, OFFSET>() } else { 0 };
        let hash = completion.load::<u32, HASH>();
        let nanoseconds = extension.first().map(Entry::load::<u64, NANOSECONDS>);
        if status & self.must_be_zero != 0
            || (status & rx_done::FIRST != 0 && !first)
            || usize::from(offset) + usize::from(len) > self.room
        {
            return Err(ResetCause::BadRxCompletion);
        }
        if self.partial.room() == 0 {
            return Err(ResetCause::TooManyRxBuffers);
        }
        let loan = self.loans.remove(id).ok_or(ResetCause::BadRxId)?;
        if let Some(free_id) = self.ids.get_mut(self.head.index(self.shape.depth)) {
            *free_id = id;
        }
        self.head.advance(1);

        let segment = filled(loan, offset, len);
        let last = status & rx_done::LAST != 0;
        if last && len == 0 {
            cache.put(segment); // Some devices end a frame with an empty buffer.
        } else {
            drop(self.partial.push(segment));
        }
        if last && let Some(packet) = self.partial.first_mut() {
            let marks = Marks::from_bits_retain((status >> MARKS_SHIFT) as u16);
            packet.describe(marks & self.trusted_marks, hash);
            stamp(packet, self.shape.stamping, nanoseconds);
        }
        Ok(last)
    }

    /// Copies the frame in `partial` into its first buffer and takes that, if it fits.
    fn join(&mut self, counters: &QueueCounters) -> Option<Packet> {
        let (packet, rest) = self.partial.split_first_mut()?;
        for segment in &*rest {
            packet.extend_from_slice(segment).ok()?;
        }
        if packet.is_empty() {
            return None;
        }
        counters.rx_joined.add((!rest.is_empty()).into());
        counters.rx_cnt.add(1);
        counters.rx_bytes.add(packet.len());
        self.partial.pop_front()
    }
}

impl Sieve {
    /// Returns the frames and bytes appended to `batch`. It stands alone to have every register.
    #[inline(never)]
    fn take_run(
        &self,
        completions: &[Entry<16>],
        ids: &mut [u16],
        phase: u32,
        loans: &mut Loans,
        batch: &mut Batch,
    ) -> (usize, usize) {
        let mut bytes = 0;
        let mut take = |completion: &Entry<16>, free_id: &mut u16| {
            let status = completion.load::<u32, STATUS>();
            let (packet, len) = self.take(completion, status, phase, loans, free_id)?;
            prefetch(packet.as_ptr());
            bytes += len;
            Some(packet)
        };
        let lines = completions.as_chunks::<LINE>().0.iter().zip(ids.as_chunks_mut::<LINE>().0);
        let mut count = batch.fill_groups::<LINE, _>(
            lines,
            #[inline(always)]
            |(line, ids), at| take(&line[at], &mut ids[at]),
        );
        if batch.room() > 0 {
            let rest = completions.iter().zip(ids).skip(count);
            count += batch.fill(rest, |(completion, free_id)| take(completion, free_id));
        }
        (count, bytes)
    }

    /// The frame that `completion` reports and its length, if it is whole and sound.
    #[inline(always)]
    #[expect(unsafe_code, reason = "reclaims a lent buffer")]
    fn take(
        &self,
        completion: &Entry<16>,
        status: u32,
        phase: u32,
        loans: &mut Loans,
        free_id: &mut u16,
    ) -> Option<(Packet, usize)> {
        const { assert!(ID - LEN == 2 && HASH - LEN == 4) }
        let status = status ^ (WHOLE | phase);
        if status & self.checked != 0 {
            return None;
        }
        // The length and the hash lie just as in a packet's word, with the id in place of the marks.
        let word = completion.load::<Unalign<u64>, LEN>().get();
        let (len, offset) = (usize::from(word as u16), completion.load::<u8, OFFSET>());
        if len.wrapping_sub(1) >= self.longest || usize::from(offset) >= NEAR {
            return None;
        }
        let id = completion.load::<u16, ID>();
        let marks = status << (u16::BITS - MARKS_SHIFT) & self.marks;
        let word = word & self.all_but_id | u64::from(marks);
        // SAFETY: the completion names the loan, the offset and length fit the room that every
        // buffer of the ring has, and trusted marks never include `MOVED`.
        let packet = unsafe { loans.remove(id)?.reclaim_packed(offset, word) };
        *free_id = id;
        Some((packet, len))
    }
}

/// Fills `descriptors` with buffers, as far as the pool lasts, and returns how many.
#[inline(always)]
fn post(
    descriptors: &[Entry<16>],
    ids: &[u16],
    control: u32,
    loans: &mut Loans,
    cache: &mut Cache,
) -> usize {
    let write = move |loans: &mut Loans, descriptor: &Entry<16>, id: u16, loan, address| {
        loans.insert(id, loan);
        descriptor.store::<u32, { offset_of!(RxDescriptor, control) }>(control);
        descriptor.store::<u32, { offset_of!(RxDescriptor, id) }>(id.into());
        descriptor.store::<u64, { offset_of!(RxDescriptor, address) }>(address);
    };
    let groups = descriptors.as_chunks::<UNROLLED>().0.iter().zip(ids.as_chunks::<UNROLLED>().0);
    let done = cache.lend_groups(groups, |(descriptors, ids), at, loan, address| {
        write(loans, &descriptors[at], ids[at], loan, address);
    });
    if done == descriptors.len() {
        return done;
    }
    let rest = descriptors.iter().zip(ids).skip(done);
    done + cache.lend(rest, move |(descriptor, &id), loan, address| {
        write(loans, descriptor, id, loan, address)
    })
}

/// A device that leaves the time at zero did not take it.
fn stamp(packet: &mut Packet, stamping: Stamping, nanoseconds: Option<u64>) {
    match nanoseconds {
        _ if stamping == Stamping::Off => {}
        Some(nanoseconds @ 1..) => packet.set_timestamp(nanoseconds, Clock::Hardware),
        _ => {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            packet.set_timestamp(now.as_nanos() as u64, Clock::Software);
        }
    }
}

#[inline(always)]
#[expect(unsafe_code, reason = "reclaims a lent buffer")]
fn filled(loan: Loan, offset: u8, len: u16) -> Packet {
    // SAFETY: each caller removed the loan for a completion that names it, or for a ring that is
    // confirmed dead, and checked `offset + len` against `room`. A ring is only ever filled from
    // the pool whose room that is.
    unsafe { loan.reclaim_frame(offset, len) }
}
