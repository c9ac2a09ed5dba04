//! Creates and destroys I/O queues.
//!
//! A queue takes the lowest free *number* of its kind, which is what steering rules use. The driver
//! is told only an *index*, which differs from the number and changes with each creation.

use std::ops::Range;

use enara_defs::admin::{
    CqCreated, CreateCq, CreateSq, DestroyCq, DestroySq, Direction, NO_VECTOR, Placement,
    RING_ALIGN, SqCreated,
};
use enara_defs::io::{
    DESCRIPTOR_BYTES, LongRxCompletion, LongTxCompletion, RxCompletion, TxCompletion,
};

use super::context::{AdminResult, Context};
use super::queue::{self, Cq, Queue};
use super::register_map::QueueRegister;
use super::ring::{Ring, check_depth};
use super::rx::RxQueue;
use super::tx::TxQueue;
use super::tx_source::Source;
use crate::violation::Broken;

/// The sizes of completions, without and with timestamps.
const TX_ENTRIES: [usize; 2] = [size_of::<TxCompletion>(), size_of::<LongTxCompletion>()];
const RX_ENTRIES: [usize; 2] = [size_of::<RxCompletion>(), size_of::<LongRxCompletion>()];

/// Each number has this many indices: 61 creations pass before one can recur.
const INDICES_PER_NUMBER: u16 = 61;
const FIRST_INDEX: u16 = 256;

#[derive(Default)]
pub struct Queues {
    pub tx: Vec<Option<TxQueue>>,
    pub rx: Vec<Option<RxQueue>>,
    cqs: Vec<Option<Cq>>,
    creations: u16,
}

fn number_of(index: u16) -> usize {
    (index.wrapping_sub(FIRST_INDEX) / INDICES_PER_NUMBER).into()
}

/// The lowest free number. Grows `slots` to hold it.
fn free_number<T>(
    cx: &mut Context,
    slots: &mut Vec<Option<T>>,
    limit: u16,
) -> Result<usize, Broken> {
    let number = slots.iter().position(Option::is_none).unwrap_or(slots.len());
    require!(cx.log, number < limit.into(), QueueCount, "the limit is {limit}");
    slots.resize_with(slots.len().max(number + 1), || None);
    Ok(number)
}

impl Queues {
    fn new_index(&mut self, number: usize) -> u16 {
        self.creations = (self.creations + 1) % INDICES_PER_NUMBER;
        FIRST_INDEX + number as u16 * INDICES_PER_NUMBER + self.creations
    }

    /// The number of the live Rx queue that has this index.
    pub fn rx_number(&self, index: u16) -> Option<usize> {
        let number = number_of(index);
        (self.rx.get(number)?.as_ref()?.queue.state.index == index).then_some(number)
    }

    fn cq(&self, index: u16) -> Option<Cq> {
        (*self.cqs.get(number_of(index))?).filter(|cq| cq.index == index)
    }

    pub fn create_cq(&mut self, cx: &mut Context, request: CreateCq) -> AdminResult {
        let (profile, major) = (&cx.options.profile, cx.settings.driver_major);
        let (limit, address) = (2 * profile.queues, request.ring.get());
        require!(cx.log, major >= 2, HostPage, "the driver's major version is {major}");
        let clean = request.flags & !CreateCq::INTERRUPTS == 0 && request.ring.reserved == 0;
        advise!(cx.log, clean, ReservedBits, "{request:?}");
        check_depth(&mut cx.log, request.depth, profile.tx_depth.max(profile.rx_depth))?;
        let bytes = usize::from(request.entry_words) * 4;
        let known = TX_ENTRIES.contains(&bytes) || RX_ENTRIES.contains(&bytes);
        require!(cx.log, known, EntrySize, "completions of {bytes} bytes");
        require!(cx.log, address.is_multiple_of(RING_ALIGN as u64), CqAlignment, "{address:#x}");
        let vector = vector(cx, &request)?;
        let ring = Ring::new(cx, address, request.depth, bytes)?;
        ring.check_zeroed(cx, queue::PHASE)?;
        let number = free_number(cx, &mut self.cqs, limit)?;
        let index = self.new_index(number);
        self.cqs[number] = Some(Cq { index, ring, vector, attached: false, written: 0 });
        cx.reply(CqCreated {
            index,
            depth: request.depth,
            numa_register: QueueRegister::Numa.offset(number),
            head_doorbell: 0,
            unmask_register: QueueRegister::Unmask.offset(number),
        })
    }

    pub fn create_sq(&mut self, cx: &mut Context, request: CreateSq) -> AdminResult {
        let Some(cq) = self.cq(request.cq).filter(|cq| !cq.attached) else {
            return Err(
                broken!(cx.log, QueueOrder, "CQ {} is missing or in use", request.cq).into()
            );
        };
        let clean =
            (request.reserved, request.ring.reserved, request.reserved_tail) == (0, 0, [0; 2]);
        advise!(cx.log, clean, ReservedBits, "{request:?}");
        let contiguous = request.flags == CreateSq::CONTIGUOUS;
        require!(cx.log, contiguous, BadParameter, "SQ flags {:#x}", request.flags);
        let mut created = match (request.direction, request.placement) {
            (Direction::TX, Placement::HOST | Placement::LLQ) => {
                self.create_tx(cx, &request, cq)?
            }
            (Direction::RX, Placement::HOST) => self.create_rx(cx, &request, cq)?,
            other => return Err(broken!(cx.log, BadParameter, "an SQ of {other:?}").into()),
        };
        self.cqs[number_of(cq.index)] = Some(Cq { attached: true, ..cq });
        // A mapped doorbell may still hold the tail of an earlier queue.
        _ = cx.bar0.store32(created.doorbell as usize, 0);
        created.reserved = cx.noise() as u16;
        created.header_ring_offset = cx.noise();
        cx.reply(created)
    }

    fn create_tx(
        &mut self,
        cx: &mut Context,
        request: &CreateSq,
        cq: Cq,
    ) -> Result<SqCreated, Broken> {
        check_pairing(cx, request, cq, TX_ENTRIES, cx.options.profile.tx_depth)?;
        let number = free_number(cx, &mut self.tx, cx.options.profile.queues)?;
        let (source, llq_offset) = Source::new(cx, request, number)?;
        let index = self.new_index(number);
        self.tx[number] = Some(TxQueue::new(Queue::new(index, request.depth, cq), source));
        let doorbell = QueueRegister::Tx.offset(number);
        Ok(SqCreated { index, doorbell, llq_offset, ..SqCreated::default() })
    }

    fn create_rx(
        &mut self,
        cx: &mut Context,
        request: &CreateSq,
        cq: Cq,
    ) -> Result<SqCreated, Broken> {
        check_pairing(cx, request, cq, RX_ENTRIES, cx.options.profile.rx_depth)?;
        let number = free_number(cx, &mut self.rx, cx.options.profile.queues)?;
        let ring = Ring::new(cx, request.ring.get(), request.depth, DESCRIPTOR_BYTES)?;
        let index = self.new_index(number);
        self.rx[number] = Some(RxQueue::new(Queue::new(index, request.depth, cq), ring));
        Ok(SqCreated { index, doorbell: QueueRegister::Rx.offset(number), ..SqCreated::default() })
    }

    pub fn destroy_sq(&mut self, cx: &mut Context, request: DestroySq) -> AdminResult {
        let (index, number) = (request.index, number_of(request.index));
        let queue = match request.direction {
            Direction::TX => (self.tx.get_mut(number))
                .and_then(|tx| tx.take_if(|tx| tx.queue.state.index == index))
                .map(|tx| tx.queue),
            Direction::RX => (self.rx.get_mut(number))
                .and_then(|rx| rx.take_if(|rx| rx.queue.state.index == index))
                .map(|rx| rx.queue),
            _ => None,
        };
        let Some(Queue { cq, .. }) = queue else {
            return Err(broken!(cx.log, BadParameter, "there is no SQ for {request:?}").into());
        };
        self.cqs[number_of(cq.index)] = Some(cq);
        cx.reply(())
    }

    pub fn destroy_cq(
        &mut self,
        cx: &mut Context,
        DestroyCq { index, .. }: DestroyCq,
    ) -> AdminResult {
        let Some(cq) = self.cq(index) else {
            return Err(broken!(cx.log, BadParameter, "there is no CQ {index}").into());
        };
        require!(cx.log, !cq.attached, QueueOrder, "CQ {index} still has an SQ");
        self.cqs[number_of(index)] = None;
        cx.reply(())
    }

    pub fn write_register(
        &mut self,
        cx: &mut Context,
        register: QueueRegister,
        number: usize,
        value: u32,
    ) -> Result<(), Broken> {
        let cq = self.cqs.get(number).and_then(Option::as_ref);
        let written = match register {
            QueueRegister::Tx => {
                live(&mut self.tx, number).map(|tx| tx.ring_doorbell(cx, value, true))
            }
            QueueRegister::Rx => live(&mut self.rx, number).map(|rx| rx.ring_doorbell(cx, value)),
            QueueRegister::Unmask => cq.map(|cq| {
                if let Some(vector) = cq.vector {
                    cx.unmask(vector, value);
                }
                Ok(())
            }),
            QueueRegister::Numa => cq.map(|_| Ok(())),
        };
        let offset = register.offset(number);
        written.unwrap_or_else(|| Err(broken!(cx.log, RegisterUnknown, "{offset:#x} has no queue")))
    }

    /// Rx is polled first, so that replies to the frames sent find the new buffers.
    pub fn poll_doorbells(&mut self, cx: &mut Context) {
        let moved = |cx: &Context, register: QueueRegister, queue: &Queue| {
            let offset = register.offset(number_of(queue.state.index));
            cx.bar0.load32(offset as usize).ok().filter(|&value| value != u32::from(queue.tail))
        };
        for rx in self.rx.iter_mut().flatten() {
            _ = moved(cx, QueueRegister::Rx, &rx.queue).map(|tail| rx.ring_doorbell(cx, tail));
        }
        for tx in self.tx.iter_mut().flatten() {
            _ = moved(cx, QueueRegister::Tx, &tx.queue)
                .map(|tail| tx.ring_doorbell(cx, tail, false));
        }
    }

    pub fn serve(&mut self, cx: &mut Context) {
        self.rx.iter_mut().flatten().for_each(|rx| rx.serve(cx));
        self.tx.iter_mut().flatten().for_each(|tx| tx.serve(cx));
    }

    pub fn revoke_all(&mut self) {
        self.rx.iter_mut().flatten().for_each(|rx| rx.queue.revoke_all());
        self.tx.iter_mut().flatten().for_each(|tx| tx.queue.revoke_all());
    }

    pub fn reachable(&self) -> impl Iterator<Item = (&'static str, Range<u64>)> {
        let cqs = self.cqs.iter().flatten().map(|cq| ("a CQ", cq.ring.span()));
        let tx = self.tx.iter().flatten().filter_map(|tx| Some(("a Tx ring", tx.span()?)));
        cqs.chain(tx).chain(self.rx.iter().flatten().flat_map(RxQueue::reachable))
    }
}

fn live<T>(slots: &mut [Option<T>], number: usize) -> Option<&mut T> {
    slots.get_mut(number)?.as_mut()
}

/// The vector that a new completion queue raises, if any.
fn vector(cx: &mut Context, request: &CreateCq) -> Result<Option<u16>, Broken> {
    let CreateCq { vector, flags, .. } = *request;
    if vector == NO_VECTOR {
        return Ok(None);
    }
    let interrupts = flags & CreateCq::INTERRUPTS != 0;
    require!(cx.log, interrupts, CqVector, "a polled CQ has vector {vector}");
    let io_vectors = 1..u32::from(cx.options.profile.vectors);
    require!(cx.log, io_vectors.contains(&vector), CqVector, "{vector} is not in {io_vectors:?}");
    Ok(Some(vector as u16))
}

/// Checks that a submission queue and its completion queue are compatible.
fn check_pairing(
    cx: &mut Context,
    request: &CreateSq,
    cq: Cq,
    [short, long]: [usize; 2],
    max_depth: u16,
) -> Result<(), Broken> {
    let bytes = cq.ring.entry_bytes;
    let (direction, profile, settings) = (request.direction, &cx.options.profile, &cx.settings);
    let (offered, stamped) = match direction {
        Direction::TX => (profile.tx_timestamps, settings.tx_timestamps),
        _ => (profile.rx_timestamps, settings.rx_timestamps),
    };
    let suits = bytes == short || (bytes == long && offered);
    require!(cx.log, suits, EntrySize, "{bytes}-byte completions for {direction:?}");
    let usual = (bytes == long) == stamped;
    advise!(
        cx.log,
        usual,
        NoPrecedent,
        "{bytes}-byte completions for {direction:?}, with timestamps {stamped}"
    );
    check_depth(&mut cx.log, cq.ring.depth, max_depth)?;
    check_depth(&mut cx.log, request.depth, cq.ring.depth)
}
