//! The data path of the test driver.

use enara_defs::admin::{
    Command, CqCreated, CreateCq, CreateSq, DestroySq, Direction, NO_VECTOR, Opcode, Placement,
    SqCreated,
};
use enara_defs::feature::{FeatureId, RssSlot, RssTable};
use enara_defs::io::{
    LongRxCompletion, LongTxCompletion, RxCompletion, RxDescriptor, TxCompletion, TxDescriptor,
    TxMeta, rx, rx_done, tx, tx_offload,
};
use enara_defs::{Address, Layout};
use zerocopy::{IntoBytes, transmute};

use crate::driver::Driver;

pub const RX_BUFFER: usize = 2048;
const TX_BUFFER: usize = 10 << 10;

/// A submission queue and its completion queue.
pub struct Ring {
    pub cq: CqCreated,
    pub sq: SqCreated,
    cq_request: CreateCq,
    request: CreateSq,
    /// One buffer for each id.
    buffers: u64,
    pub tail: u16,
    completed: u16,
    packets: u16,
}

/// An outgoing packet, which a test may corrupt before it is written.
#[derive(Clone)]
pub struct Packet {
    pub meta: Option<TxMeta>,
    pub data: Vec<TxDescriptor>,
    pub inline: Vec<u8>,
}

impl Ring {
    fn phase(&self, count: u16) -> u32 {
        if count & self.request.depth == 0 { tx::PHASE } else { 0 }
    }

    fn slot(&self, count: u16) -> u64 {
        (count % self.request.depth).into()
    }

    pub fn destruction(&self) -> Command {
        let request =
            DestroySq { index: self.sq.index, direction: self.request.direction, reserved: 0 };
        Command::new(Opcode::DESTROY_SQ, &request)
    }
}

impl Driver {
    pub fn cq_request(&mut self, entry_words: u8, depth: u16) -> CreateCq {
        let ring = Address::new(self.alloc(usize::from(depth) * 32));
        CreateCq { flags: CreateCq::INTERRUPTS, entry_words, depth, vector: NO_VECTOR, ring }
    }

    /// Creates the completion queue, and returns what would create its submission queue.
    pub fn sq_request(&mut self, direction: Direction, cq: CreateCq) -> (CqCreated, CreateSq) {
        let created: CqCreated = self.run(Command::new(Opcode::CREATE_CQ, &cq));
        let in_llq = direction == Direction::TX && self.llq.is_some();
        let request = CreateSq {
            direction,
            placement: if in_llq { Placement::LLQ } else { Placement::HOST },
            flags: CreateSq::CONTIGUOUS,
            cq: created.index,
            depth: cq.depth,
            ring: Address::new(if in_llq { 0 } else { self.alloc(usize::from(cq.depth) * 16) }),
            ..CreateSq::default()
        };
        (created, request)
    }

    pub fn ring(&mut self, direction: Direction, cq_request: CreateCq) -> Ring {
        let (cq, request) = self.sq_request(direction, cq_request);
        let sq = self.run(Command::new(Opcode::CREATE_SQ, &request));
        let size = if direction == Direction::TX { TX_BUFFER } else { RX_BUFFER };
        let buffers = self.alloc(usize::from(request.depth) * size);
        Ring { cq, sq, cq_request, request, buffers, tail: 0, completed: 0, packets: 0 }
    }

    pub fn tx(&mut self, depth: u16) -> Ring {
        let cq = self.cq_request(2, depth);
        self.ring(Direction::TX, cq)
    }

    /// An Rx ring with no buffers yet.
    pub fn empty_rx(&mut self, depth: u16) -> Ring {
        let cq = self.cq_request(4, depth);
        self.ring(Direction::RX, cq)
    }

    /// A full Rx ring that takes all traffic.
    pub fn rx(&mut self, depth: u16) -> Ring {
        let mut ring = self.empty_rx(depth);
        self.post(&mut ring, 0..depth - 1);
        self.spread(&[&ring]);
        ring
    }

    pub fn table(&mut self, sqs: impl Iterator<Item = u16> + Clone) -> Command {
        let log_size = *self.profile().rss_table_log_sizes.end();
        let slots: Vec<_> =
            sqs.cycle().take(1 << log_size).map(|sq| RssSlot { sq, reserved: 0 }).collect();
        let body = RssTable { log_size, inline_index: RssTable::WHOLE, ..RssTable::default() };
        self.setting(FeatureId::RSS_TABLE, &body, slots.as_bytes())
    }

    pub fn spread(&mut self, rings: &[&Ring]) {
        let table = self.table(rings.iter().map(|ring| ring.sq.index));
        self.run(table)
    }

    pub fn ring_doorbell(&self, ring: &Ring) {
        self.bus.doorbell(ring.sq.doorbell).unwrap().ring(ring.tail.into());
    }

    pub fn rx_descriptor(&self, ring: &Ring, id: u16) -> RxDescriptor {
        let address = Address::new(ring.buffers + u64::from(id) * RX_BUFFER as u64);
        let control = RxDescriptor::CONTROL | rx::LEN.put(RX_BUFFER as u32);
        RxDescriptor { control, id, reserved: 0, address }
    }

    /// Writes a descriptor, flipping its phase bit on the first lap.
    pub fn push_descriptor(&self, ring: &mut Ring, mut words: [u32; 4]) {
        words[0] ^= ring.phase(ring.tail);
        self.store(ring.request.ring.get() + ring.slot(ring.tail) * 16, words.as_bytes());
        ring.tail = ring.tail.wrapping_add(1);
    }

    pub fn post(&self, ring: &mut Ring, ids: impl IntoIterator<Item = u16>) {
        for id in ids {
            self.push_descriptor(ring, transmute!(self.rx_descriptor(ring, id)));
        }
        self.ring_doorbell(ring);
    }

    fn completions<T: Layout>(&self, ring: &mut Ring) -> Vec<T> {
        let mut completions = Vec::new();
        loop {
            let offset = ring.slot(ring.completed) * u64::from(ring.cq_request.entry_words) * 4;
            let address = ring.cq_request.ring.get() + offset;
            if self.load::<u32>(address) & rx_done::PHASE != ring.phase(ring.completed) {
                return completions;
            }
            completions.push(self.load(address));
            ring.completed = ring.completed.wrapping_add(1);
        }
    }

    pub fn tx_completions(&self, ring: &mut Ring) -> Vec<TxCompletion> {
        self.completions(ring)
    }

    pub fn long_tx_completions(&self, ring: &mut Ring) -> Vec<LongTxCompletion> {
        self.completions(ring)
    }

    pub fn rx_completions(&self, ring: &mut Ring) -> Vec<RxCompletion> {
        self.completions(ring)
    }

    pub fn long_rx_completions(&self, ring: &mut Ring) -> Vec<LongRxCompletion> {
        self.completions(ring)
    }

    /// Joins completions into frames, and posts their buffers again.
    pub fn join(&self, ring: &mut Ring, completions: &[RxCompletion]) -> Vec<Vec<u8>> {
        let is_unfinished = |part: &RxCompletion, _: &_| part.status & rx_done::LAST == 0;
        let piece = |(place, part): (usize, &RxCompletion)| {
            assert_eq!(part.status & rx_done::FIRST != 0, place == 0);
            let offset = if place == 0 { part.offset.into() } else { 0 };
            self.bytes(self.rx_descriptor(ring, part.id).address.get() + offset, part.len.into())
        };
        let frames = completions.chunk_by(is_unfinished);
        let frames =
            frames.map(|parts| parts.iter().enumerate().flat_map(piece).collect()).collect();
        self.post(ring, completions.iter().map(|part| part.id));
        frames
    }

    pub fn receive(&self, ring: &mut Ring) -> Vec<Vec<u8>> {
        let completions = self.rx_completions(ring);
        self.join(ring, &completions)
    }

    /// A correct packet with no offloads. What is not inline is in `buffers` pieces, of which all
    /// but the first are one byte long.
    pub fn packet(&self, ring: &mut Ring, frame: &[u8], buffers: usize) -> Packet {
        let id = ring.slot(ring.packets);
        ring.packets = ring.packets.wrapping_add(1);
        let (inline, rest) =
            frame.split_at(self.llq.map_or(0, |entry| frame.len().min(entry - 32)));
        let mut address = ring.buffers + id * TX_BUFFER as u64;
        self.store(address, rest);
        let mut data = vec![TxDescriptor::default(); buffers];
        for (place, descriptor) in data.iter_mut().enumerate() {
            let len = if place == 0 { rest.len() + 1 - buffers } else { 1 };
            descriptor.control = len as u32;
            descriptor.address_low = address as u32;
            address += len as u64;
        }
        data[0].control |= tx::COMPLETION;
        data[0].offload = tx_offload::ID_LOW.put(id as u32);
        data[0].header_len = inline.len() as u8;
        data[buffers - 1].control |= tx::LAST;
        let meta = Some(TxMeta { control: TxMeta::CONTROL, ..TxMeta::default() });
        Packet { meta, data, inline: inline.to_vec() }
    }

    /// Writes a packet without ringing. Without a meta, its first buffer is marked as the first.
    pub fn push(&self, ring: &mut Ring, packet: &Packet) {
        let meta = packet.meta.map(|meta| transmute!(meta));
        let mut descriptors: Vec<[u32; 4]> =
            meta.into_iter().chain(packet.data.iter().map(|&data| transmute!(data))).collect();
        descriptors[0][0] |= tx::FIRST;
        let Some(size) = self.llq else {
            return descriptors.into_iter().for_each(|words| self.push_descriptor(ring, words));
        };
        let (first, rest) = descriptors.split_at(descriptors.len().min(2));
        for (place, descriptors) in [first].into_iter().chain(rest.chunks(size / 16)).enumerate() {
            let mut entry = vec![[0u32; 4]; size / 16];
            for (to, from) in entry.iter_mut().zip(descriptors) {
                *to = [from[0] ^ ring.phase(ring.tail), from[1], from[2], from[3]];
            }
            if place == 0 {
                entry.as_mut_bytes()[32..][..packet.inline.len()].copy_from_slice(&packet.inline);
            }
            let offset = u64::from(ring.sq.llq_offset) + ring.slot(ring.tail) * size as u64;
            self.model.with_device(|device| device.write_bar2(offset, entry.as_bytes()));
            ring.tail = ring.tail.wrapping_add(1);
        }
    }

    /// Sends a frame in `buffers` pieces, after `change` has modified the packet.
    pub fn send_with(
        &self,
        ring: &mut Ring,
        frame: &[u8],
        buffers: usize,
        change: impl FnOnce(&mut Packet),
    ) {
        let mut packet = self.packet(ring, frame, buffers);
        change(&mut packet);
        self.push(ring, &packet);
        self.ring_doorbell(ring);
    }

    pub fn send(&self, ring: &mut Ring, frame: &[u8]) {
        self.send_with(ring, frame, 1, |_| ());
    }
}
