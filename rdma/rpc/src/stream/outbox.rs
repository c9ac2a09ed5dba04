//! Writes frames straight into the registered buffers that they are sent from.

use std::collections::VecDeque;

use enara_rdma::Buffer;

use crate::frame::Frame;

/// The size of each receive, and so the longest message.
pub(crate) const MESSAGE: usize = 8 << 10;

/// A message starts with the credits that it returns.
pub(super) const HEADER: usize = 2;

/// A run of small frames starts with this many messages of one packet, so that the peer works on
/// the first while the next is being sent. After that both ends are busy anyway.
const STAGGERED: usize = 4;

/// Deferred replies come whether or not the peer reads. Beyond this many messages they wait on the
/// heap, so that one peer cannot take the registered memory that others need.
const MAX_MESSAGES: usize = 64;

/// The messages that wait for credits.
pub(super) struct Outbox {
    messages: VecDeque<Buffer>,
    /// The bytes that the last message still takes.
    room: usize,
    /// What follows the messages, when there was no registered memory or no place for it.
    overflow: VecDeque<u8>,
    /// The bytes of frames in both.
    len: usize,
    /// The bytes of a message in one packet.
    packet: usize,
}

impl Outbox {
    pub fn new() -> Self {
        Self {
            messages: VecDeque::new(),
            room: 0,
            overflow: VecDeque::new(),
            len: 0,
            packet: MESSAGE,
        }
    }

    pub fn set_packet(&mut self, len: usize) {
        self.packet = len.min(MESSAGE);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// `alloc` gives an empty buffer with room for a message.
    #[inline(always)]
    pub fn write(&mut self, frame: Frame<'_>, mut alloc: impl FnMut() -> Option<Buffer>) {
        let len = frame.len();
        self.len += len;
        if len <= self.room
            && let Some(message) = self.messages.back_mut()
        {
            self.room -= len;
            frame.emit(
                #[inline(always)]
                |bytes| _ = message.extend_from_slice(bytes),
            );
        } else {
            self.write_across(frame, len, &mut alloc);
        }
    }

    #[inline(never)]
    fn write_across(
        &mut self,
        frame: Frame<'_>,
        len: usize,
        alloc: &mut dyn FnMut() -> Option<Buffer>,
    ) {
        let is_staggered = len <= self.packet / 4 && self.messages.len() < STAGGERED;
        if is_staggered {
            self.room = 0;
        }
        let size = if is_staggered { self.packet } else { self.longest() };
        frame.emit(|bytes| self.put(bytes, size, alloc));
    }

    /// A message of whole packets lets the next continue its GSO batch.
    fn longest(&self) -> usize {
        MESSAGE - MESSAGE % self.packet
    }

    /// Fills the last message, and then new ones of `size` bytes.
    fn put(&mut self, mut bytes: &[u8], size: usize, alloc: &mut dyn FnMut() -> Option<Buffer>) {
        loop {
            if let Some(message) = self.messages.back_mut() {
                let (fitting, rest) = bytes.split_at(bytes.len().min(self.room));
                let _ = message.extend_from_slice(fitting);
                (self.room, bytes) = (self.room - fitting.len(), rest);
            }
            if bytes.is_empty() {
                return;
            } else if !self.overflow.is_empty()
                || self.messages.len() >= MAX_MESSAGES
                || !self.begin(size, alloc)
            {
                return self.overflow.extend(bytes);
            }
        }
    }

    fn begin(&mut self, size: usize, alloc: &mut dyn FnMut() -> Option<Buffer>) -> bool {
        let Some(mut message) = alloc() else { return false };
        let _ = message.extend_from_slice(&[0; HEADER]);
        self.messages.push_back(message);
        self.room = size - HEADER;
        true
    }

    /// The oldest message, or `None` if there is no memory for it.
    #[inline]
    pub fn take(&mut self, mut alloc: impl FnMut() -> Option<Buffer>) -> Option<Buffer> {
        if self.messages.is_empty() {
            let mut overflow = std::mem::take(&mut self.overflow);
            let front = overflow.as_slices().0;
            let len = front.len().min(self.longest() - HEADER);
            if self.begin(HEADER + len, &mut alloc) {
                self.put(&front[..len], 0, &mut alloc);
                overflow.drain(..len);
            }
            if !overflow.is_empty() {
                self.overflow = overflow;
            }
        }
        let message = self.messages.pop_front()?;
        self.len -= message.len() - HEADER;
        if self.messages.is_empty() {
            self.room = 0;
        }
        Some(message)
    }

    /// Takes back a message that could not be posted.
    pub fn put_back(&mut self, message: Buffer) {
        self.len += message.len() - HEADER;
        self.messages.push_front(message);
    }
}

#[cfg(test)]
mod tests {
    use enara_rdma::{Config, Endpoint};
    use enara_tests::{for_each_seed, scaled};

    use super::*;
    use crate::frame::{Body, LONGEST_INLINE};
    use crate::stream::inbox::Inbox;

    #[test]
    fn a_long_backlog_holds_little_registered_memory() {
        let mut endpoint = Endpoint::open("tcp", Config::new()).unwrap();
        let mut alloc = || endpoint.alloc_empty(MESSAGE).ok();
        let (mut outbox, body) = (Outbox::new(), vec![7; LONGEST_INLINE]);
        for id in 0..100 {
            outbox.write(Frame::Reply { id, body: Body::Inline(&body) }, &mut alloc);
        }
        assert_eq!(outbox.messages.len(), MAX_MESSAGES);
        let mut left = outbox.len();
        while outbox.len() > 0 {
            left -= outbox.take(&mut alloc).unwrap().len() - HEADER;
        }
        assert_eq!((left, outbox.overflow.capacity()), (0, 0));
    }

    #[test]
    fn frames_arrive_whole_and_in_order_whenever_memory_runs_out() {
        let mut endpoint = Endpoint::open("tcp", Config::new()).unwrap();
        let bytes: Vec<u8> = (0..2 * LONGEST_INLINE).map(|at| (at % 251) as u8).collect();
        for_each_seed(scaled(50, 5000), |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut outbox, mut inbox, mut due) =
                (Outbox::new(), Inbox::default(), VecDeque::new());
            outbox.set_packet(random.choice([256, 1024, 1404, 4096, 8900]).unwrap());
            let mut shortage = fastrand::Rng::with_seed(!seed);
            let mut alloc = || endpoint.alloc_empty(MESSAGE).ok().filter(|_| shortage.u8(..4) > 0);
            for id in 0.. {
                if id < 200 && random.bool() {
                    let len = random.usize(..=LONGEST_INLINE) >> random.u8(..16);
                    let frame = Frame::Reply { id, body: Body::Inline(&bytes[id.into()..][..len]) };
                    outbox.write(frame, &mut alloc);
                    due.push_back(frame);
                } else if outbox.len() == 0 && id >= 200 {
                    break;
                } else if let Some(message) = outbox.take(&mut alloc) {
                    assert!(message.len() <= MESSAGE);
                    if random.u8(..8) == 0 {
                        outbox.put_back(message);
                        continue;
                    }
                    let received = inbox.for_each_frame(&message[HEADER..], |frame, end| {
                        assert_eq!(Some(frame), due.pop_front());
                        if let (Frame::Reply { body: Body::Inline(body), .. }, Some(end)) =
                            (frame, end)
                        {
                            assert!(message[..HEADER + end].ends_with(body));
                        }
                        Ok(())
                    });
                    received.unwrap();
                }
            }
            assert!(due.is_empty());
        });
    }
}
