//! TCP segmentation on behalf of a veth's peer.
//!
//! The kernel at the far end leaves that to a device. In native mode the veth's driver makes it do the
//! work itself, but in generic mode frames of up to 64 KiB arrive.

use enara_base::frame::{Headers, Transport, checksum};
use enara_base::{Packet, Protocol};

/// An IPv6 packet of the greatest length, with a tag.
const MAX_FRAME: usize = 18 + 40 + u16::MAX as usize;
const FIN_AND_PSH: u8 = 0x09;
const CWR: u8 = 0x80;

/// Holds one long frame, and gives it out in segments.
pub struct Segmenter {
    frame: Vec<u8>,
    /// Those of `frame`, while any of it is left.
    headers: Option<Headers>,
    /// The bytes of payload that have been given out.
    done: usize,
    max_frame: usize,
}

impl Segmenter {
    pub fn new(max_frame: usize) -> Self {
        Self { frame: Vec::with_capacity(MAX_FRAME), headers: None, done: 0, max_frame }
    }

    /// Takes the first piece of a frame and returns `true`, if the frame is TCP to be segmented.
    pub fn start(&mut self, piece: &[u8]) -> bool {
        // An unfinished checksum marks the kernel's own frames, so no damaged one gets a good checksum.
        let is_unfinished = |headers: &Headers| {
            let field = headers.network.end + Transport::checksum_offset(Protocol::Tcp);
            let seed = checksum::pseudo_header(piece, headers, Protocol::Tcp);
            piece[field..].starts_with(&seed.to_le_bytes())
        };
        self.headers = Headers::parse(piece).filter(|headers| {
            headers.transport.is_some_and(|transport| transport.protocol == Protocol::Tcp)
                && (headers.total_len() + 1..headers.end).contains(&self.max_frame)
                && is_unfinished(headers)
        });
        if self.headers.is_some() {
            self.done = 0;
            self.frame.clear();
            self.extend(piece);
        }
        self.headers.is_some()
    }

    /// Takes the frame's next piece.
    pub fn extend(&mut self, piece: &[u8]) {
        let room = MAX_FRAME - self.frame.len();
        self.frame.extend_from_slice(&piece[..piece.len().min(room)]);
    }

    pub fn has_more(&self) -> bool {
        self.headers.is_some()
    }

    /// Writes the next segment to an empty packet. If the frame was cut short, the rest is dropped.
    pub fn write_next(&mut self, packet: &mut Packet) -> Option<()> {
        let headers = self.headers.take()?;
        let (ip, tcp, header_len) =
            (headers.network.start, headers.network.end, headers.total_len());
        let rest = self.frame.get(header_len + self.done..headers.end)?;
        let payload = &rest[..rest.len().min(self.max_frame - header_len)];
        packet.extend_from_slice(&self.frame[..header_len]).ok()?;
        packet.extend_from_slice(payload).ok()?;

        let (at, len) = match headers.ipv6 {
            true => (ip + 4, packet.len() - ip - 40),
            false => (ip + 2, packet.len() - ip),
        };
        packet[at..at + 2].copy_from_slice(&(len as u16).to_be_bytes());
        let sequence = packet[tcp + 4..].first_chunk_mut()?;
        *sequence = u32::from_be_bytes(*sequence).wrapping_add(self.done as u32).to_be_bytes();
        if self.done > 0 {
            packet[tcp + 13] &= !CWR;
        }
        if payload.len() < rest.len() {
            packet[tcp + 13] &= !FIN_AND_PSH;
            self.headers = Some(headers);
        }
        self.done += payload.len();
        checksum::fill(packet);
        Some(())
    }
}
