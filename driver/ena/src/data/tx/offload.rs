//! Divides a frame's checksums between the device and software.

use enara_base::frame::{ETHERNET_HEADER, Headers, Transport, checksum};
use enara_base::{CACHE_LINE, Packet, Protocol, QueueCounters, Refusal};
use enara_defs::feature::TxOffloads;
use enara_defs::io::{l3, l4, meta_headers, tx_offload};
use enara_hal::llq::{IPV4_HEADER, Ipv4Class, PLAIN_IPV4};

use super::descriptor::Offload;

const IPV6_END: usize = ETHERNET_HEADER + 40;
const TCP: u8 = Transport::number(Protocol::Tcp);
const UDP: u8 = Transport::number(Protocol::Udp);

/// The offload that [`plain`] counts on. Every device with an LLQ is known to have it.
pub(super) const PLAIN: TxOffloads = TxOffloads::L4_IPV4_PARTIAL;

/// A quick, conservative test that a frame is UDP, with all its headers in the first cache line.
#[inline(always)]
pub(super) fn is_plain_udp(start: &[u8; CACHE_LINE]) -> bool {
    (start[12..15] == PLAIN_IPV4 && start[23] == UDP)
        || (start[12..14] == [0x86, 0xdd] && start[20] == UDP)
}

/// A quick, conservative test that a frame's headers fit in `room` bytes. `room` is at least 96.
#[inline(always)]
pub(super) fn headers_surely_fit(frame: &[u8], room: usize) -> bool {
    let Some(start) = frame.first_chunk::<{ IPV6_END + 20 }>() else { return true };
    if start[12..15] == PLAIN_IPV4 {
        return true;
    }
    match [start[12], start[13], start[20]] {
        [0x86, 0xdd, UDP] => true,
        [0x86, 0xdd, TCP] => IPV6_END + usize::from(start[IPV6_END + 12] >> 4) * 4 <= room,
        _ => false,
    }
}

/// The common case of [`checksums`]: TCP or UDP over plain IPv4, seeded on its way into the entry.
#[inline(always)]
pub(super) fn plain(class: &Ipv4Class) -> Offload {
    let protocol = if class.protocol == Protocol::Tcp { l4::TCP } else { l4::UDP };
    let dont_fragment = if class.dont_fragment { tx_offload::DONT_FRAGMENT } else { 0 };
    let work = tx_offload::L4_CHECKSUM | tx_offload::L4_PARTIAL;
    Offload {
        work: work | dont_fragment | tx_offload::L3.put(l3::IPV4) | tx_offload::L4.put(protocol),
        headers: meta_headers::L3_OFFSET.put(ETHERNET_HEADER as u32)
            | meta_headers::L3_LEN.put(IPV4_HEADER as u32),
        mss: 0,
    }
}

/// Prepares the checksums that the device will fill in, and fills in the others.
pub(super) fn checksums(
    first: &mut [u8],
    rest: &[Packet],
    len: usize,
    headers: &Headers,
    offered: TxOffloads,
    counters: &QueueCounters,
) -> Offload {
    let mut work = 0;
    if let Some(Transport { protocol, .. }) = headers.transport {
        let (partial, full) = l4_offloads(headers);
        let offered = if is_simple(len, headers) { offered } else { TxOffloads::empty() };
        if offered.contains(partial) {
            seed(first, headers, protocol);
            work |= tx_offload::L4_CHECKSUM | tx_offload::L4_PARTIAL;
        } else if offered.contains(full) {
            checksum::put_transport(first, headers, protocol, 0);
            work |= tx_offload::L4_CHECKSUM;
        } else {
            checksum::fill_transport(first, rest, headers);
            counters.tx_csum_software.add(1);
        }
    }
    // No Amazon driver asks for the header's checksum together with a partial one.
    if !headers.ipv6
        && work & tx_offload::L4_PARTIAL == 0
        && offered.contains(TxOffloads::IPV4_HEADER)
    {
        checksum::put_header(first, headers, 0);
        work |= tx_offload::IPV4_CHECKSUM;
    } else {
        checksum::fill_header(first, headers);
    }
    if work == 0 { Offload::default() } else { describe(headers, work) }
}

/// Whether the device computes the TCP or UDP checksum of a frame of `len` bytes.
pub(super) fn is_offloaded(len: usize, headers: &Headers, offered: TxOffloads) -> bool {
    let (partial, full) = l4_offloads(headers);
    offered.intersects(partial | full) && is_simple(len, headers)
}

/// The partial and the full checksum offload for the frame's IP version.
fn l4_offloads(headers: &Headers) -> (TxOffloads, TxOffloads) {
    if headers.ipv6 {
        (TxOffloads::L4_IPV6_PARTIAL, TxOffloads::L4_IPV6_FULL)
    } else {
        (TxOffloads::L4_IPV4_PARTIAL, TxOffloads::L4_IPV4_FULL)
    }
}

/// Prepares a TCP frame for the device to cut up.
pub(super) fn segmentation(
    first: &mut [u8],
    len: usize,
    headers: &Headers,
    offered: TxOffloads,
    mss: u16,
) -> Result<Offload, Refusal> {
    let needed = if headers.ipv6 { TxOffloads::TSO_IPV6 } else { TxOffloads::TSO_IPV4 };
    let tcp = headers
        .transport
        .filter(|transport| transport.protocol == Protocol::Tcp)
        .filter(|_| offered.contains(needed) && is_simple(len, headers))
        .ok_or(Refusal::CannotSegment)?;
    let mut work = tx_offload::TSO | tx_offload::L4_CHECKSUM;
    if !headers.ipv6 {
        checksum::put_header(first, headers, 0);
        work |= tx_offload::IPV4_CHECKSUM;
    }
    seed(first, headers, Protocol::Tcp); // As Linux and DPDK both leave it.
    let offload = describe(headers, work);
    Ok(Offload {
        headers: offload.headers | meta_headers::L4_WORDS.put(tcp.len as u32 / 4),
        mss,
        ..offload
    })
}

/// No padding and no IPv6 extension headers: what a device does with those is not published.
fn is_simple(len: usize, headers: &Headers) -> bool {
    headers.end == len && (!headers.ipv6 || headers.network.len() == IPV6_END - ETHERNET_HEADER)
}

fn seed(first: &mut [u8], headers: &Headers, protocol: Protocol) {
    let seed = checksum::pseudo_header(first, headers, protocol);
    checksum::put_transport(first, headers, protocol, seed);
}

fn describe(headers: &Headers, work: u32) -> Offload {
    let network = if headers.ipv6 { l3::IPV6 } else { l3::IPV4 };
    let transport = headers.transport.map_or(0, |transport| match transport.protocol {
        Protocol::Tcp => l4::TCP,
        _ => l4::UDP,
    });
    let dont_fragment = if headers.dont_fragment { tx_offload::DONT_FRAGMENT } else { 0 };
    Offload {
        work: work | dont_fragment | tx_offload::L3.put(network) | tx_offload::L4.put(transport),
        headers: meta_headers::L3_OFFSET.put(headers.network.start as u32)
            | meta_headers::L3_LEN.put(headers.network.len() as u32),
        mss: 0,
    }
}
