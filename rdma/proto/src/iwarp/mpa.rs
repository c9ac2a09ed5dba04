//! MPA's request and reply frames (RFC 5044 section 7.1), with enhanced set-up (RFC 6581).

use std::time::Duration;

use super::Cause;
use crate::cm::{ACCEPT_DATA, REQUEST_DATA};
use crate::transport::MAX_READS;

const REQUEST_KEY: &[u8; 16] = b"MPA ID Req Frame";
const REPLY_KEY: &[u8; 16] = b"MPA ID Rep Frame";
const HEADER: usize = 20;
const MAX_DATA: usize = 512;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECT: u8 = 0x20;
const ENHANCED: u8 = 0x10;

/// In the word that enhanced set-up puts before the private data.
const PEER_TO_PEER: u32 = 1 << 31;
const COUNT: u16 = 0x3fff;

const MAGIC: &[u8; 5] = b"enara";
const EXTENSION_VERSION: u8 = 1;

/// Which end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The initiator, which sends the request.
    Client,
    /// The responder, which sends the reply.
    Server,
}

/// The empty ready-to-receive (RTR) message that the client sends first. The values are the bits
/// that offer each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Rtr {
    Write = 1 << 15,
    Read = 1 << 14,
    Send = 1 << 30,
}

impl Rtr {
    /// The cheapest first.
    const ALL: [Self; 3] = [Self::Write, Self::Read, Self::Send];
    const ANY: u32 = Self::Write as u32 | Self::Read as u32 | Self::Send as u32;

    fn first_of(bits: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&ready| bits & ready as u32 != 0)
    }
}

/// What revision 2 adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enhanced {
    /// The outstanding reads and atomics that the sender serves.
    pub ird: u16,
    /// The outstanding reads and atomics that the sender makes.
    pub ord: u16,
    /// In peer-to-peer mode, the [`Rtr`] messages that it offers.
    pub ready: Option<u32>,
}

/// What enara appends to the private data. Two ends that exchange it use RFC 7306.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VendorData {
    /// The sender's peer timeout.
    pub peer_timeout: Duration,
    /// The sender's RNR retry count. `None` is infinite.
    pub rnr_retries: Option<u32>,
}

impl VendorData {
    /// Later versions may only add to the end.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let &[version, _, _, a, b, c, d, e, f, g, h] = bytes.strip_prefix(MAGIC)?.first_chunk()?;
        (version >= EXTENSION_VERSION).then(|| Self {
            peer_timeout: Duration::from_millis(u32::from_be_bytes([a, b, c, d]).into()),
            rnr_retries: Some(u32::from_be_bytes([e, f, g, h])).filter(|&count| count != u32::MAX),
        })
    }

    fn emit(&self, out: &mut Vec<u8>) {
        out.extend(MAGIC.iter().chain(&[EXTENSION_VERSION, 0, 0]));
        out.extend(u32::try_from(self.peer_timeout.as_millis()).unwrap_or(u32::MAX).to_be_bytes());
        out.extend(self.rnr_retries.unwrap_or(u32::MAX).to_be_bytes());
    }
}

/// One end's settings for MPA.
#[derive(Clone, Copy, Debug)]
pub struct MpaConfig {
    /// CRCs, which are on if either end asks.
    pub crc: bool,
    /// Revision 2, as a client. A server answers in the client's revision.
    pub enhanced: bool,
    /// Our vendor data, which is used if the peer sends it too.
    pub extension: Option<VendorData>,
}

/// The parameters that the two ends have negotiated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MpaParams {
    /// Which end we are. A server sends nothing until it has heard from the client.
    pub role: Role,
    /// Whether CRCs are made and checked.
    pub crc: bool,
    /// The peer's IRD.
    pub reads: u8,
    /// The RTR that the client sends at once, so that the server need not wait for its program.
    pub ready: Option<Rtr>,
    /// The peer's vendor data, if both ends sent it.
    pub extension: Option<VendorData>,
}

/// An MPA request or reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MpaFrame {
    /// The sender.
    pub from: Role,
    /// The M bit: the sender wants markers. We never do, and cannot insert them.
    pub markers: bool,
    /// The C bit: the sender wants CRCs.
    pub crc: bool,
    /// The R bit: the connection is rejected.
    pub reject: bool,
    /// MPA's revision.
    pub revision: u8,
    /// Only from revision 2.
    pub enhanced: Option<Enhanced>,
    /// The program's private data.
    pub data: Vec<u8>,
    /// It follows the private data, which is first padded to the most that RoCE has room for.
    pub extension: Option<VendorData>,
}

impl MpaFrame {
    /// A client's request. `data` is at most [`REQUEST_DATA`] bytes.
    pub fn request(preferences: &MpaConfig, data: &[u8]) -> Self {
        let (reads, ready) = (MAX_READS.into(), Some(Rtr::Write as u32 | Rtr::Read as u32));
        let enhanced = Enhanced { ird: reads, ord: reads, ready };
        Self {
            from: Role::Client,
            markers: false,
            crc: preferences.crc,
            reject: false,
            revision: 1 + u8::from(preferences.enhanced),
            enhanced: preferences.enhanced.then_some(enhanced),
            data: data.to_vec(),
            extension: preferences.extension,
        }
    }

    /// Lowers the outstanding reads that it says its sender serves and makes.
    pub fn limit_reads(&mut self, ird: u8, ord: u8) {
        if let Some(enhanced) = &mut self.enhanced {
            let needs_read = self.from == Role::Server && enhanced.ready == Some(Rtr::Read as u32);
            enhanced.ird = enhanced.ird.min(ird.max(needs_read.into()).into());
            enhanced.ord = enhanced.ord.min(ord.into());
        }
    }

    /// Whether this request asks only for what we support.
    pub fn is_acceptable(&self) -> bool {
        !self.markers && (1..=2).contains(&self.revision)
    }

    /// The reply that accepts this request. `data` is at most [`ACCEPT_DATA`] bytes.
    pub fn accept(&self, preferences: &MpaConfig, data: &[u8]) -> (Self, MpaParams) {
        let reply = Self {
            crc: self.crc || preferences.crc,
            reject: false,
            extension: self.extension.and(preferences.extension),
            ..self.reject(data)
        };
        let params = MpaParams {
            role: Role::Server,
            crc: reply.crc,
            reads: self.ird(),
            ready: reply.ready(),
            extension: reply.extension.and(self.extension),
        };
        (reply, params)
    }

    /// The reply that rejects this request.
    pub fn reject(&self, data: &[u8]) -> Self {
        let enhanced = self.enhanced.map(|read_msn| Enhanced {
            ird: read_msn.ord.clamp(1, MAX_READS.into()),
            ord: self.ird().into(),
            ready: read_msn.ready.map(|bits| Rtr::first_of(bits).unwrap_or(Rtr::Write) as u32),
        });
        Self {
            from: Role::Server,
            markers: false,
            crc: self.crc,
            reject: true,
            revision: self.revision.clamp(1, 2),
            enhanced,
            data: data.to_vec(),
            extension: None,
        }
    }

    /// The client's parameters, from this request and a reply that accepts it.
    pub fn conclude(&self, reply: &Self) -> Result<MpaParams, Cause> {
        if reply.markers || !(1..=self.revision).contains(&reply.revision) {
            return Err(Cause::BAD_MPA_FRAME);
        }
        match reply.enhanced {
            // The highest value means that no limit is given.
            Some(Enhanced { ord: made, .. }) if made > MAX_READS.into() && made != COUNT => {
                Err(Cause::TOO_MANY_READS)
            }
            Some(Enhanced { ready: Some(0), .. }) => Err(Cause::NO_MATCHING_RTR),
            _ => Ok(MpaParams {
                role: Role::Client,
                crc: self.crc || reply.crc,
                reads: reply.ird(),
                ready: reply.ready(),
                extension: self.extension.and(reply.extension),
            }),
        }
    }

    /// The frame at the start of a stream and its length, once it is complete. A stream that is not
    /// MPA is refused at its first wrong byte.
    pub fn parse(from: Role, bytes: &[u8]) -> Result<Option<(Self, usize)>, Cause> {
        let (key, padded) = layout(from);
        if bytes.iter().zip(key).any(|(found, wanted)| found != wanted) {
            return Err(Cause::BAD_MPA_FRAME);
        }
        let Some(&[.., flags, revision, high, low]) = bytes.first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let end = HEADER + usize::from(u16::from_be_bytes([high, low]));
        if end > HEADER + MAX_DATA {
            return Err(Cause::BAD_MPA_FRAME);
        }
        let Some(mut data) = bytes.get(HEADER..end) else { return Ok(None) };
        let reject = from == Role::Server && flags & REJECT != 0;
        let mut enhanced = None;
        if revision >= 2 && flags & ENHANCED != 0 {
            if let Some((word, rest)) = data.split_first_chunk() {
                let word = u32::from_be_bytes(*word);
                let (ird, ord) = ((word >> 16) as u16 & COUNT, word as u16 & COUNT);
                let ready = (word & PEER_TO_PEER != 0).then_some(word & Rtr::ANY);
                enhanced = Some(Enhanced { ird, ord, ready });
                data = rest;
            } else if !reject {
                return Err(Cause::BAD_MPA_FRAME); // Linux may leave it out of a rejection.
            }
        }
        let extension = data.get(padded..).and_then(VendorData::parse);
        let data = if extension.is_some() { &data[..padded] } else { data }.to_vec();
        let (markers, crc) = (flags & MARKERS != 0, flags & CRC != 0);
        Ok(Some((Self { from, markers, crc, reject, revision, enhanced, data, extension }, end)))
    }

    /// Appends its bytes.
    pub fn emit(&self, out: &mut Vec<u8>) {
        let (key, padded) = layout(self.from);
        let mut data = self.data.clone();
        if let Some(extension) = self.extension {
            data.resize(padded, 0);
            extension.emit(&mut data);
        }
        if let Some(Enhanced { ird, ord, ready }) = self.enhanced {
            let mode = ready.map_or(0, |bits| PEER_TO_PEER | bits);
            let word = mode | u32::from(ird) << 16 | u32::from(ord);
            data.splice(..0, word.to_be_bytes());
        }
        let flag = |on: bool, bit: u8| if on { bit } else { 0 };
        let flags = flag(self.markers, MARKERS)
            | flag(self.crc, CRC)
            | flag(self.reject, REJECT)
            | flag(self.enhanced.is_some(), ENHANCED);
        out.extend(key.iter().chain(&[flags, self.revision]));
        out.extend((data.len() as u16).to_be_bytes());
        out.append(&mut data);
    }

    /// Revision 1 leaves this to the programs, so we take the peer to serve as many as we do.
    fn ird(&self) -> u8 {
        self.enhanced.map_or(MAX_READS, |it| it.ird.min(MAX_READS.into()) as u8)
    }

    /// The RTR that a reply agrees on. Our own endpoints use one in revision 1 too, as an empty
    /// write is always legal.
    fn ready(&self) -> Option<Rtr> {
        let agreed = self.enhanced.and_then(|enhanced| Rtr::first_of(enhanced.ready?));
        agreed.or(self.extension.map(|_| Rtr::Write))
    }
}

/// A frame's key, and the offset of the vendor data in its private data.
fn layout(from: Role) -> (&'static [u8; 16], usize) {
    match from {
        Role::Client => (REQUEST_KEY, REQUEST_DATA),
        Role::Server => (REPLY_KEY, ACCEPT_DATA),
    }
}
