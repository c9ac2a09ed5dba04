//! A connection's two rings, and their flow control.
//!
//! The receiver lends its ring to the sender a half at a time, by writing an entry of the sender's
//! target SGL. The sender fills each half from start to end, and announces each write with a
//! message. A data message also needs a credit, which stands for a posted receive.

use std::ffi::c_short;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use enara_rdma_abi::*;
use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP, POLLRDNORM, POLLWRNORM};
use rustix::io::Errno;

use super::options::{self, Options};
use super::verbs::{Id, Payload, QueuePair, Region, Request};
use super::wire::{ConnData, Message, Sge};
use crate::{Result, require};

const SGL_ENTRIES: usize = 2;
/// The last word of an entry that the peer has yet to write. iWARP places bytes as they arrive, and
/// an entry is whole once its last byte, the top of its length, has changed.
const VACANT: u64 = u64::MAX;

/// The receives beyond the credits, for control messages, which need none.
const CONTROL_RECEIVES: usize = 16;
/// The messages that the send queue holds beyond those for data. The last two are for `Shutdown`
/// and `Disconnect`, which so never wait.
const CONTROL_SENDS: usize = 6;
const FINAL_SENDS: usize = 2;
/// The credits that are left unused, as rdma-core posts no receives for control messages.
const SPARE_CREDITS: u16 = 4;

/// The longest write, so that the peer can read one while the next is copied.
const MAX_WRITE: usize = 64 << 10;
const POLL_BURST: usize = 32;

/// A receive's `wr_id` has this and its slot. A message's has the bytes that it frees in the ring.
const RECEIVE: u64 = 1 << 63;
/// The `wr_id` of a write whose message is a request of its own.
const UNANNOUNCED: u64 = 1 << 62;

/// What an end sets up before it knows anything of its peer.
pub struct Queues {
    /// It comes first, so that it is destroyed before its memory.
    qp: QueuePair,
    target_sgl: Region,
    /// A word for each receive.
    messages: Region,
    send_ring: Region,
    receive_ring: Region,
    send_size: usize,
    receive_size: usize,
    /// The data messages that may be in flight from us, and to us.
    send_depth: usize,
    credits: u16,
}

impl Queues {
    pub fn new(id: &Arc<Id>, options: &Options) -> Result<Self> {
        let size = |name| options.get(name).map(|value| value as usize);
        let send_size = size(options::SEND_BUFFER)?;
        let receive_size = size(options::RECEIVE_BUFFER)?;
        let (send_depth, credits) = (size(options::SEND_QUEUE)? / 2, size(options::RECEIVE_QUEUE)?);
        // On iWARP a message takes two requests.
        let (sends, receives) = (2 * (send_depth + CONTROL_SENDS), credits + CONTROL_RECEIVES);
        let remote_write = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        let this = Self {
            qp: QueuePair::new(id, sends as u32, receives as u32)?,
            target_sgl: Region::new(id, SGL_ENTRIES * Sge::SIZE, remote_write)?,
            messages: Region::new(id, receives * 8, IBV_ACCESS_LOCAL_WRITE)?,
            send_ring: Region::new(id, send_size, 0)?,
            receive_ring: Region::new(id, receive_size, remote_write)?,
            send_size,
            receive_size,
            send_depth,
            credits: credits as u16,
        };
        for entry in 0..SGL_ENTRIES {
            this.target_sgl.word(2 * entry + 1)?.store(VACANT, Relaxed);
        }
        (0..receives).try_for_each(|slot| this.post_recv(slot))?;
        Ok(this)
    }

    pub fn conn_data(&self) -> ConnData {
        let (addr, key) = (self.target_sgl.address(0), self.target_sgl.rkey());
        ConnData {
            is_big_endian: false,
            credits: self.credits,
            target_sgl: Sge { addr, key, length: SGL_ENTRIES as u32 },
            data_buf: self.half(0),
        }
    }

    /// The half of the receive ring that starts at byte `position` of the stream.
    fn half(&self, position: u64) -> Sge {
        let addr = self.receive_ring.address(offset(position, self.receive_size));
        Sge { addr, key: self.receive_ring.rkey(), length: self.receive_size as u32 / 2 }
    }

    fn post_recv(&self, slot: usize) -> Result<()> {
        self.qp.post_recv(RECEIVE | slot as u64, self.messages.sge(slot * 8, Message::SIZE))
    }

    /// The message of a completed receive, which is posted again.
    fn take_message(&self, wc: &ibv_wc) -> Result<Message> {
        let slot = (wc.wr_id & !RECEIVE) as usize;
        let word = if wc.wc_flags & IBV_WC_WITH_IMM != 0 {
            u32::from_be(wc.imm_data)
        } else {
            require(wc.byte_len as usize == Message::SIZE, Errno::PROTO)?;
            self.messages.word(slot)?.load(Relaxed) as u32
        };
        // If the connection has ended, that shows behind the messages that are still to be taken.
        let _ = self.post_recv(slot);
        Message::parse(word).ok_or(Errno::PROTO)
    }

    /// Empties an entry of the target SGL, if the peer has written it.
    fn take_target(&self, entry: usize) -> Result<Option<Sge>> {
        let last = self.target_sgl.word(2 * entry + 1)?;
        let key_and_length = last.load(Acquire);
        if key_and_length >> 56 == VACANT >> 56 {
            return Ok(None);
        }
        let addr = self.target_sgl.word(2 * entry)?.load(Relaxed);
        last.store(VACANT, Relaxed);
        let bytes = (u128::from(key_and_length) << 64 | u128::from(addr)).to_le_bytes();
        Sge::parse(bytes, false).ok_or(Errno::PROTO).map(Some)
    }
}

fn offset(position: u64, ring_size: usize) -> usize {
    (position % ring_size as u64) as usize
}

/// Positions count the stream's bytes, and sequence numbers its data messages.
#[derive(Default)]
struct Sender {
    posted: u64,
    completed: u64,
    /// The messages of any kind that have not completed.
    in_flight: usize,
    sequence: u16,
    limit: u16,
    /// What is left of the peer's current buffer, and the entry that it came from.
    target: Sge,
    entry: usize,
    /// The last of `Shutdown` and `Disconnect` that the program has asked for, and that is posted.
    farewell: Option<Message>,
    posted_farewell: Option<Message>,
    /// The peer has closed, or a request has failed.
    is_refused: bool,
}

#[derive(Default)]
struct Receiver {
    lent: u64,
    arrived: u64,
    read: u64,
    sequence: u16,
    limit: u16,
    /// The entry of the peer's target SGL that was written last.
    entry: u32,
    is_peer_done: bool,
    is_shut_down: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    /// We have accepted, and may not send until the connection is established.
    Accepting,
    Established,
    Ended,
}

pub struct Stream {
    queues: Queues,
    peer: ConnData,
    link: Link,
    tx: Sender,
    rx: Receiver,
    /// Why the connection ended before the peer's last byte.
    pub error: Option<Errno>,
    /// A count of completions, for edge-triggered waits.
    pub completions: u64,
}

impl Stream {
    pub fn new(queues: Queues, peer: ConnData) -> Self {
        let tx = Sender { limit: peer.credits, target: peer.data_buf, ..Sender::default() };
        let lent = queues.half(0).length.into();
        let rx = Receiver { lent, limit: queues.credits, ..Receiver::default() };
        Self { queues, peer, link: Link::Accepting, tx, rx, error: None, completions: 0 }
    }

    pub fn on_established(&mut self) {
        if self.link == Link::Accepting {
            self.link = Link::Established;
            self.progress();
        }
    }

    /// Takes the last messages, and ends. A program that exits without closing sends no farewell.
    pub fn on_disconnected(&mut self, error: Option<Errno>) {
        self.tx.is_refused = true;
        self.progress();
        self.end(error);
    }

    /// Asks for a completion event. The caller then looks again, and may sleep.
    pub fn arm(&mut self) {
        if let Err(errno) = self.queues.qp.arm() {
            self.end(Some(errno));
        }
    }

    /// Takes the completions that are waiting, and sends the control messages that are due.
    pub fn progress(&mut self) {
        if self.link != Link::Ended
            && let Err(errno) = self.poll()
        {
            self.end(Some(errno));
        }
        self.send_control();
    }

    /// Takes as much as can be posted at once, so that nothing waits for a later call.
    pub fn write<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) -> Result<usize> {
        if self.room() == 0 {
            self.progress();
        }
        let (start, mut room, mut staged) = (self.tx.posted, self.room(), 0);
        require(!self.is_write_closed(), self.error.unwrap_or(Errno::PIPE))?;
        require(room > 0, Errno::AGAIN)?;
        'pieces: for mut piece in pieces {
            while !piece.is_empty() {
                if staged == room {
                    self.post_data(std::mem::take(&mut staged));
                    room = self.room();
                    if room == 0 {
                        break 'pieces;
                    }
                }
                let (now, later) = piece.split_at(piece.len().min(room - staged));
                let at = offset(self.tx.posted, self.queues.send_size) + staged;
                self.queues.send_ring.write(at, now)?;
                staged += now.len();
                piece = later;
            }
        }
        if staged > 0 {
            self.post_data(staged);
        }
        // The library holds back a run of posts until the next poll.
        self.progress();
        let len = (self.tx.posted - start) as usize;
        require(len > 0 || !self.is_write_closed(), self.error.unwrap_or(Errno::PIPE)).map(|()| len)
    }

    /// Returns 0 at the end of the stream.
    pub fn read<'a>(
        &mut self,
        pieces: impl Iterator<Item = &'a mut [MaybeUninit<u8>]>,
        peeks: bool,
    ) -> Result<usize> {
        self.progress();
        if self.rx.read == self.rx.arrived {
            require(self.is_read_closed(), Errno::AGAIN)?;
            return self.error.map_or(Ok(0), Err);
        }
        let (size, mut position) = (self.queues.receive_size, self.rx.read);
        for piece in pieces {
            let at = offset(position, size);
            let len = piece.len().min((self.rx.arrived - position) as usize);
            let (before_wrap, after_wrap) = piece[..len].split_at_mut(len.min(size - at));
            self.queues.receive_ring.read(at, before_wrap)?;
            self.queues.receive_ring.read(0, after_wrap)?;
            position += len as u64;
        }
        let len = (position - self.rx.read) as usize;
        if !peeks {
            self.rx.read = position;
            self.send_control();
        }
        Ok(len)
    }

    pub fn shutdown(&mut self, read: bool, write: bool) {
        self.rx.is_shut_down |= read;
        if write || self.tx.farewell.is_some() {
            let both = self.rx.is_shut_down;
            self.tx.farewell = Some(if both { Message::Disconnect } else { Message::Shutdown });
        }
        self.progress();
    }

    /// Whether all that was written has been delivered, or never will be.
    pub fn is_flushed(&self) -> bool {
        let is_idle = self.tx.in_flight == 0 && self.tx.farewell == self.tx.posted_farewell;
        is_idle || self.tx.is_refused
    }

    /// As `poll` reports a TCP socket.
    pub fn readiness(&mut self) -> c_short {
        self.progress();
        let can_write = self.room() > 0;
        let (is_read_closed, has_data) = (self.is_read_closed(), self.rx.read < self.rx.arrived);
        let flag = |flags, is_set| if is_set { flags } else { 0 };
        flag(POLLIN | POLLRDNORM, has_data || is_read_closed)
            | flag(POLLOUT | POLLWRNORM, can_write || self.is_write_closed())
            | flag(POLLRDHUP, is_read_closed)
            | flag(POLLHUP, self.error.is_some() || (is_read_closed && self.tx.farewell.is_some()))
            | flag(POLLERR, self.error.is_some())
    }

    fn is_read_closed(&self) -> bool {
        self.rx.is_peer_done || self.rx.is_shut_down || self.link == Link::Ended
    }

    fn is_write_closed(&self) -> bool {
        self.tx.farewell.is_some() || self.tx.is_refused
    }

    fn end(&mut self, error: Option<Errno>) {
        if self.link != Link::Ended {
            self.link = Link::Ended;
            self.error = error.filter(|_| !self.rx.is_peer_done);
            self.tx.is_refused = true;
            self.queues.qp.disconnect();
        }
    }

    fn poll(&mut self) -> Result<()> {
        let mut room = [MaybeUninit::uninit(); POLL_BURST];
        // The queue holds no more than this, and a peer must not keep us here by refilling it.
        let sends = 2 * (self.queues.send_depth + CONTROL_SENDS);
        let capacity = sends + usize::from(self.queues.credits) + CONTROL_RECEIVES;
        for _ in 0..capacity.div_ceil(POLL_BURST) {
            let burst = self.queues.qp.poll(&mut room)?;
            self.completions += burst.len() as u64;
            burst.iter().try_for_each(|wc| self.on_completion(wc))?;
            if burst.len() < POLL_BURST {
                break;
            }
        }
        Ok(())
    }

    fn on_completion(&mut self, wc: &ibv_wc) -> Result<()> {
        let is_success = wc.status == IBV_WC_SUCCESS;
        if wc.wr_id & RECEIVE != 0 {
            require(is_success, Errno::CONNRESET)?;
            return self.on_message(self.queues.take_message(wc)?);
        }
        // The peer may have left in good order, with its last messages still behind this.
        self.tx.is_refused |= !is_success;
        if wc.wr_id != UNANNOUNCED {
            self.tx.in_flight = self.tx.in_flight.saturating_sub(1);
            self.tx.completed += wc.wr_id;
        }
        Ok(())
    }

    fn on_message(&mut self, message: Message) -> Result<()> {
        let Self { tx, rx, .. } = self;
        match message {
            Message::Data(len) => {
                let fits = u64::from(len) <= rx.lent - rx.arrived;
                require(fits && rx.sequence != rx.limit && !rx.is_peer_done, Errno::PROTO)?;
                rx.arrived += u64::from(len);
                rx.sequence = rx.sequence.wrapping_add(1);
            }
            Message::Credits(limit) => {
                require(limit.wrapping_sub(tx.sequence) <= self.peer.credits, Errno::PROTO)?;
                tx.limit = limit;
            }
            Message::Shutdown => rx.is_peer_done = true,
            Message::Disconnect => {
                rx.is_peer_done = true;
                tx.is_refused = true;
            }
        }
        Ok(())
    }

    /// The length of the longest write that can be posted now.
    fn room(&mut self) -> usize {
        if self.link != Link::Established || self.is_write_closed() {
            return 0;
        }
        if self.tx.target.length == 0 {
            let entry = (self.tx.entry + 1) % SGL_ENTRIES;
            match self.queues.take_target(entry) {
                Ok(Some(target)) => self.tx = Sender { target, entry, ..self.tx },
                Ok(None) => {}
                Err(errno) => self.end(Some(errno)),
            }
        }
        let (tx, size) = (&self.tx, self.queues.send_size);
        let spare = SPARE_CREDITS.min(self.peer.credits / 4);
        if tx.limit.wrapping_sub(tx.sequence) <= spare || tx.in_flight >= self.queues.send_depth {
            return 0;
        }
        let free = size - (tx.posted - tx.completed) as usize;
        free.min(size - offset(tx.posted, size)).min(tx.target.length as usize).min(MAX_WRITE)
    }

    /// Posts the next `len` bytes of the send ring, which [`Stream::room`] has allowed.
    fn post_data(&mut self, len: usize) {
        let sge = self.queues.send_ring.sge(offset(self.tx.posted, self.queues.send_size), len);
        let Sge { addr, key, .. } = self.tx.target;
        let remote = ibv_send_rdma { remote_addr: addr, rkey: key };
        if self.post(Message::Data(sge.length), Some((Payload::Registered(sge), remote))) {
            self.tx.posted += len as u64;
            self.tx.sequence = self.tx.sequence.wrapping_add(1);
            self.tx.target.addr += len as u64;
            self.tx.target.length -= sge.length;
        }
    }

    fn send_control(&mut self) {
        if self.link != Link::Established || self.tx.is_refused {
            return;
        }
        while self.grant() {}
        if let Some(farewell) = self.tx.farewell
            && self.tx.posted_farewell.replace(farewell) != Some(farewell)
        {
            self.post(farewell, None);
        }
    }

    /// Lends a half of the ring that has been read, or renews credits that are half used.
    fn grant(&mut self) -> bool {
        let (half, credits) = (self.queues.half(self.rx.lent), self.queues.credits);
        let is_half_free = self.rx.lent - self.rx.read <= half.length.into();
        let is_low = self.rx.limit.wrapping_sub(self.rx.sequence) <= credits / 2;
        let has_room = self.tx.in_flight < self.queues.send_depth + CONTROL_SENDS - FINAL_SENDS;
        if !(is_half_free || is_low) || !has_room || self.is_read_closed() {
            return false;
        }
        self.rx.limit = self.rx.sequence.wrapping_add(credits);
        let (entry, mut write) = (half.emit(self.peer.is_big_endian), None);
        if is_half_free {
            let Sge { addr, key: rkey, length: entries } = self.peer.target_sgl;
            self.rx.lent += u64::from(half.length);
            self.rx.entry = (self.rx.entry + 1) % entries;
            let remote_addr = addr + u64::from(self.rx.entry) * Sge::SIZE as u64;
            write = Some((Payload::Inline(&entry), ibv_send_rdma { remote_addr, rkey }));
        }
        self.post(Message::Credits(self.rx.limit), write)
    }

    /// Returns whether it was posted. The send queue has room, so a failure is for good.
    fn post(&mut self, message: Message, write: Option<(Payload<'_>, ibv_send_rdma)>) -> bool {
        let (qp, immediate) = (&self.queues.qp, message.emit());
        let wr_id = if let Message::Data(len) = message { len.into() } else { 0 };
        let (payload, remote) = write.unwrap_or((Payload::Inline(&[]), ibv_send_rdma::default()));
        let both =
            Request { wr_id, opcode: IBV_WR_RDMA_WRITE_WITH_IMM, payload, remote, immediate };
        let bytes = immediate.to_ne_bytes();
        let send = Request { opcode: IBV_WR_SEND, payload: Payload::Inline(&bytes), ..both };
        let outcome = if !qp.is_iwarp {
            qp.post_send([both])
        } else if write.is_some() {
            qp.post_send([Request { wr_id: UNANNOUNCED, opcode: IBV_WR_RDMA_WRITE, ..both }, send])
        } else {
            qp.post_send([send])
        };
        self.tx.in_flight += usize::from(outcome.is_ok());
        self.tx.is_refused |= outcome.is_err();
        outcome.is_ok()
    }
}
