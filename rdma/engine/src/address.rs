//! What peers tell each other: where a queue pair is, and where memory is.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::{Range, RangeBounds};

use enara_rdma_proto::wire::{Marks, PathMtu, gid};

use crate::debug::debug_fields;
use crate::range::within;
use crate::{Error, invalid};

/// Numbers 0 and 1 are for management, and the last is for multicast.
pub(crate) const QP_NUMBERS: Range<u32> = 2..0xff_ffff;

/// The first byte of both encodings.
const VERSION: u8 = 1;

/// A range of a peer's memory, and the key to it. Whoever has one can use the memory.
///
/// ```
/// use enara_rdma::RemoteRegion;
///
/// let told = RemoteRegion::new(0x1000, 4096, 7).to_bytes();
/// let last_word = RemoteRegion::from_bytes(&told)?.slice(4088..)?;
/// assert_eq!((last_word.address(), last_word.len()), (0x1ff8, 8));
/// # Ok::<(), enara_rdma::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) key: u32,
}

debug_fields!(RemoteRegion: address, len);

impl RemoteRegion {
    /// The length of [`RemoteRegion::to_bytes`].
    pub const ENCODED_LEN: usize = 21;

    /// From the numbers that a verbs program hands out.
    pub fn new(address: u64, len: u64, key: u32) -> Self {
        Self { address, len, key }
    }

    /// Where it starts. An endpoint picks it at random, unless it has an RDMA card.
    pub fn address(self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    pub fn len(self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Its key: verbs' `rkey`.
    pub fn key(self) -> u32 {
        self.key
    }

    /// A part of it. The key still opens the whole.
    ///
    /// # Errors
    /// If the range is not within it.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<u64>) -> Result<Self, Error> {
        let range = within(range, self.len)?;
        Ok(Self {
            address: self.address.wrapping_add(range.start),
            len: range.end - range.start,
            ..self
        })
    }

    /// A version byte, then the address, length and key, big-endian.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        encode(&[&self.address.to_be_bytes(), &self.len.to_be_bytes(), &self.key.to_be_bytes()])
    }

    /// Reads the start of `bytes`, which may be padded as private data is.
    ///
    /// # Errors
    /// If there are too few, or they are of another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let mut fields = Fields::of("remote region", bytes, Self::ENCODED_LEN)?;
        Ok(Self::new(
            u64::from_be_bytes(fields.next()),
            u64::from_be_bytes(fields.next()),
            fields.u32(),
        ))
    }
}

/// What a peer needs to [establish](crate::Engine::establish) a connection by hand, or to send
/// a datagram.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct QpAddress {
    /// The endpoint's address: verbs' GID.
    pub ip: IpAddr,
    /// The queue pair's number.
    pub number: u32,
    /// The first PSN that it will send.
    pub first_psn: u32,
    /// The largest path MTU that it takes. A connection uses the lesser of the two ends'.
    pub path_mtu: u16,
    /// The key that datagrams for it must carry.
    pub queue_key: u32,
    /// For the datagrams of verbs programs, the address handle's marks. They are not encoded.
    #[doc(hidden)]
    pub marks: Marks,
}

debug_fields!(QpAddress: ip, number, path_mtu);

impl QpAddress {
    /// The length of [`QpAddress::to_bytes`].
    pub const ENCODED_LEN: usize = 31;

    /// For a peer that is a verbs program. The path MTU starts as 1,024 and the key as 0.
    pub fn new(ip: IpAddr, number: u32, first_psn: u32) -> Self {
        Self {
            ip: ip.to_canonical(),
            number,
            first_psn,
            path_mtu: 1024,
            queue_key: 0,
            marks: Marks::default(),
        }
    }

    /// A version byte, then the fields in order, big-endian, with the address as a GID.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let [number, psn, key] =
            [self.number, self.first_psn, self.queue_key].map(u32::to_be_bytes);
        encode(&[&gid(self.ip), &number, &psn, &self.path_mtu.to_be_bytes(), &key])
    }

    /// Its path MTU, if that and its number are possible for a connection.
    pub(crate) fn check(self) -> Result<PathMtu, Error> {
        let Self { number, path_mtu, .. } = self;
        PathMtu::new(path_mtu.into()).filter(|_| QP_NUMBERS.contains(&number)).ok_or_else(|| {
            invalid(format!(
                "the peer's queue pair number {number} or path MTU {path_mtu} is impossible: check what it sent"
            ))
        })
    }

    /// Reads the start of `bytes`.
    ///
    /// # Errors
    /// If there are too few, or they are of another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let mut fields = Fields::of("queue pair address", bytes, Self::ENCODED_LEN)?;
        let start =
            Self::new(Ipv6Addr::from(fields.next::<16>()).into(), fields.u32(), fields.u32());
        Ok(Self { path_mtu: u16::from_be_bytes(fields.next()), queue_key: fields.u32(), ..start })
    }
}

fn encode<const N: usize>(fields: &[&[u8]]) -> [u8; N] {
    let mut bytes = [VERSION].iter().chain(fields.iter().copied().flatten());
    std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

struct Fields<'a>(std::slice::Iter<'a, u8>);

impl<'a> Fields<'a> {
    fn of(what: &str, bytes: &'a [u8], len: usize) -> Result<Self, Error> {
        match bytes.get(..len) {
            Some([VERSION, fields @ ..]) => Ok(Self(fields.iter())),
            Some([version, ..]) => Err(invalid(format!(
                "the {what} has version {version}, and this library reads {VERSION}: check that the bytes are one, or upgrade"
            ))),
            _ => Err(invalid(format!(
                "a {what} takes {len} bytes, and only {} were given: send it whole",
                bytes.len()
            ))),
        }
    }

    fn next<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.0.next().copied().unwrap_or(0))
    }

    fn u32(&mut self) -> u32 {
        u32::from_be_bytes(self.next())
    }
}
