//! Cuts packets that are too long for the path into fragments, and puts them together again.
//!
//! This lies below the PSNs, so a path can shrink in the middle of a message. A packet that lacks a
//! fragment is simply lost.

use crate::wire::{BTH_LEN, Header, Kind, Opcode, OpcodeSet, Psn};

/// In front of each fragment's bytes: the whole packet's length, the fragment's index, and how many
/// there are.
const PREFIX: usize = 4;

/// The packets that may be incomplete at once: one for each path.
const SLOTS: usize = 8;

/// No agreed payload makes a longer packet.
const LONGEST: usize = (16 << 10) + 64;

/// The bytes in each of `count` fragments. The last is padded, so that GSO takes them in one call.
fn share(len: usize, count: usize) -> usize {
    len.div_ceil(count).next_multiple_of(4)
}

/// Holds one packet, from its BTH to its padding, while its fragments leave.
#[derive(Default)]
pub struct Fragmenter {
    packet: Vec<u8>,
    qp: u32,
    id: u64,
    next: u8,
    count: u8,
}

impl Fragmenter {
    /// Starts on a packet with `len` bytes behind `header`, and returns room for those. Its fragments
    /// will be no longer than `longest`.
    pub fn start(&mut self, header: &Header, len: usize, longest: usize) -> &mut [u8] {
        let (start, padded) = (header.size(), len.next_multiple_of(4));
        self.packet.clear();
        self.packet.resize(start + padded, 0);
        header.emit(padded - len, &mut self.packet);
        self.qp = header.qp;
        self.id += 1;
        self.next = 0;
        self.count = self.packet.len().div_ceil(longest - BTH_LEN - PREFIX) as u8;
        &mut self.packet[start..start + len]
    }

    /// Whether no fragment is left.
    pub fn is_empty(&self) -> bool {
        self.next == self.count
    }

    /// The next fragment: its header, its payload's length, and what fills that payload.
    pub fn next_fragment(&mut self) -> (Header, usize, impl FnOnce(&mut [u8])) {
        let (index, count) = (self.next, self.count);
        self.next += 1;
        let (packet, share) = (&self.packet, share(self.packet.len(), count.into()));
        let fill = move |payload: &mut [u8]| {
            let [high, low] = (packet.len() as u16).to_be_bytes();
            let bytes = packet.chunks(share).nth(index.into()).unwrap_or_default();
            payload[..PREFIX].copy_from_slice(&[high, low, index, count]);
            let (filled, padding) = payload[PREFIX..].split_at_mut(bytes.len());
            filled.copy_from_slice(bytes);
            padding.fill(0);
        };
        let opcode = Opcode::multipath(Kind::Fragment);
        (Header::new(opcode, self.qp, Psn::new(self.id)), PREFIX + share, fill)
    }
}

/// The packets of one connection that have partly arrived.
#[derive(Default)]
pub struct Reassembler {
    slots: [Slot; SLOTS],
    started: u64,
}

#[derive(Default)]
struct Slot {
    /// The PSN, length and count that its fragments have.
    key: (Psn, usize, u8),
    started: u64,
    /// A bit for each fragment. With none, the slot is free.
    missing: u64,
    packet: Vec<u8>,
}

impl Reassembler {
    /// Takes a fragment, and returns the packet that it completes, if that is well-formed.
    pub fn insert(&mut self, fragment: &Header, payload: &[u8]) -> Option<(Header, &[u8])> {
        let (&[high, low, index, count], bytes) = payload.split_first_chunk()?;
        let len = usize::from(u16::from_be_bytes([high, low]));
        if index >= count || count >= 64 || len > LONGEST || bytes.len() != share(len, count.into())
        {
            return None;
        }
        let key = (fragment.psn, len, count);
        let is_other = |slot: &Slot| slot.missing == 0 || slot.key != key;
        let slot =
            self.slots.iter_mut().min_by_key(|it| (is_other(it), it.missing != 0, it.started))?;
        if is_other(slot) {
            self.started += 1;
            slot.key = key;
            slot.started = self.started;
            slot.missing = (1 << count) - 1;
            slot.packet.resize(bytes.len() * usize::from(count), 0);
        }
        slot.packet[usize::from(index) * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        slot.missing &= !(1 << index);
        let (header, payload) =
            Header::parse(slot.packet.get(..len).filter(|_| slot.missing == 0)?)?;
        let Opcode { set, kind, .. } = header.opcode;
        let is_plain =
            set != OpcodeSet::Standard && !matches!(kind, Kind::Fragment | Kind::MtuProbe);
        (is_plain && header.qp == fragment.qp).then_some((header, payload))
    }
}
