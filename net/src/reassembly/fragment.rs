//! Reads the headers of a fragment.

use std::net::IpAddr;

use crate::wire::{self, IPV4, IPV4_END, IPV6_END, Ip, UDP, field, number};

const FRAGMENT_HEADER: u8 = 44;

/// What the fragments of one datagram share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub source: IpAddr,
    pub destination: IpAddr,
    identification: u32,
    /// A fragment that is both first and last is kept apart from any others (RFC 6946).
    is_atomic: bool,
}

/// A part of a UDP datagram.
#[derive(Clone, Copy, Debug)]
pub struct Fragment<'a> {
    pub key: Key,
    /// The Ethernet header, and the IP header without its options.
    pub headers: &'a [u8],
    /// Where `data` goes in the datagram.
    pub offset: usize,
    pub is_last: bool,
    pub data: &'a [u8],
}

impl<'a> Fragment<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let ip = Ip::parse_any(frame)?;
        let payload = &frame[ip.payload];
        let is_ipv4 = field(frame, wire::ETHERTYPE)? == IPV4;
        let (identification, offset, is_last, data) = if is_ipv4 {
            let word = number(frame, wire::IPV4_FRAGMENT)?;
            if ip.protocol != UDP || word & wire::IS_FRAGMENT == 0 {
                return None;
            }
            let identification = number(frame, wire::IPV4_IDENTIFICATION)? as u32;
            (identification, (word & 0x1fff) * 8, word & 0x2000 == 0, payload)
        } else {
            let (header, data) = payload.split_first_chunk::<8>()?;
            if ip.protocol != FRAGMENT_HEADER || header[0] != UDP {
                return None;
            }
            let word = number(header, 2)?;
            (u32::from_be_bytes(field(header, 4)?), word & !7, word & 1 == 0, data)
        };
        let is_atomic = offset == 0 && is_last;
        let key = Key { source: ip.source, destination: ip.destination, identification, is_atomic };
        let headers = &frame[..if is_ipv4 { IPV4_END } else { IPV6_END }];
        Some(Self { key, headers, offset, is_last, data })
    }
}
