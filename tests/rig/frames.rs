//! Frames and their checksums, by etherparse, which shares no code with the driver or the model.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use enara::{Flow, Protocol};
use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, Ethernet2Header, IpHeaders, IpNumber,
    Ipv4Header, Ipv6Header, Ipv6RawExtHeader, NetSlice, PacketBuilder, PacketBuilderStep,
    SlicedPacket, TransportSlice, VlanId,
};

/// One of many distinct UDP flows over IPv4.
pub fn flow(number: u32) -> Flow {
    let scattered = number.wrapping_mul(0x9e37_79b9);
    let from = (Ipv4Addr::from_bits(0x0a00_0000 | scattered >> 8), (scattered >> 5) as u16 | 1024);
    Flow::udp(from.into(), (Ipv4Addr::new(10, 128, 0, 1), 7000).into())
}

/// The same over IPv6.
pub fn flow6(number: u32) -> Flow {
    let widen = |end: SocketAddr| {
        let IpAddr::V4(address) = end.ip() else { unreachable!() };
        let address = Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(address.to_bits()));
        (address, end.port()).into()
    };
    Flow::udp(widen(flow(number).from), widen(flow(number).to))
}

/// The TCP flow between the same ends.
pub fn tcp(flow: Flow) -> Flow {
    Flow::tcp(flow.from, flow.to)
}

/// A frame of `flow` that is `len` bytes long.
pub fn of(flow: Flow, len: usize) -> Vec<u8> {
    Shape::default().sized(flow, len)
}

/// `count` distinct frames of `len` bytes.
pub fn several(count: usize, len: usize) -> Vec<Vec<u8>> {
    (0..count as u32).map(|number| of(flow(number), len)).collect()
}

/// An ARP request, which has no hash.
pub fn arp() -> Vec<u8> {
    let (link, request) = (ArpHardwareId::ETHERNET, ArpOperation::REQUEST);
    let arp = ArpPacket::new(link, EtherType::IPV4, request, &[2; 6], &[10; 4], &[0; 6], &[11; 4]);
    let mut frame = Vec::new();
    ethernet().arp(arp.unwrap()).write_to_vec(&mut frame).unwrap();
    frame
}

/// A frame that is not IP, and whose every byte follows from `number`. It has at least 24 bytes.
pub fn numbered(number: u64, len: usize) -> Vec<u8> {
    let mut frame = pattern(number, len.max(24));
    frame[12..14].copy_from_slice(&[0x88, 0xb5]); // The EtherType for experiments.
    frame[14..22].copy_from_slice(&number.to_le_bytes());
    let len = frame.len() as u16;
    frame[22..24].copy_from_slice(&len.to_le_bytes());
    frame
}

/// The number of a frame from [`numbered`], unless any byte of it, or its length, has changed.
pub fn number_of(frame: &[u8]) -> Option<u64> {
    let number = u64::from_le_bytes(*frame.get(14..)?.first_chunk()?);
    (frame == numbered(number, frame.len())).then_some(number)
}

/// `frame` with nonsense in each checksum field.
pub fn without_checksums(frame: &[u8]) -> Vec<u8> {
    let (sliced, mut spoiled) = (SlicedPacket::from_ethernet(frame).unwrap(), frame.to_vec());
    let mut spoil = |header: &[u8], field: usize| {
        spoiled[header.as_ptr().addr() - frame.as_ptr().addr() + field] ^= 0x5a;
    };
    if let Some(NetSlice::Ipv4(ip)) = &sliced.net {
        spoil(ip.header().slice(), 10);
    }
    match &sliced.transport {
        Some(TransportSlice::Tcp(tcp)) => spoil(tcp.slice(), 16),
        Some(TransportSlice::Udp(udp)) => spoil(udp.slice(), 6),
        _ => {}
    }
    spoiled
}

/// `len` bytes that follow from `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let (mut bytes, mut word) = (vec![0; len.next_multiple_of(8)], seed);
    for chunk in bytes.as_chunks_mut().0 {
        word = word.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        *chunk = word.to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

/// The optional parts of a frame's headers. The default has none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    /// A VLAN tag.
    pub vlan: bool,
    /// The bytes of IPv4 options, or of an IPv6 extension header: a multiple of 8.
    pub ip_options: usize,
    /// The bytes of TCP options: a multiple of 4.
    pub tcp_options: usize,
    /// Makes an IPv4 packet the first of several fragments.
    pub fragment: bool,
    /// TCP's sequence number.
    pub sequence: u32,
    /// IPv4's id.
    pub id: u16,
}

impl Shape {
    /// A frame of `flow` that is `len` bytes long, or all headers if those are longer.
    pub fn sized(self, flow: Flow, len: usize) -> Vec<u8> {
        let headers = self.around(flow, &[]).len();
        self.around(flow, &pattern(flow.from.port().into(), len.saturating_sub(headers)))
    }

    /// A frame of `flow` with this payload.
    pub fn around(self, flow: Flow, payload: &[u8]) -> Vec<u8> {
        let builder = match self.vlan {
            true => ethernet().single_vlan(VlanId::try_new(5).unwrap()).ip(self.ip(flow)),
            false => ethernet().ip(self.ip(flow)),
        };
        let (from, to, mut frame) = (flow.from.port(), flow.to.port(), Vec::new());
        if flow.protocol == Protocol::Udp {
            builder.udp(from, to).write_to_vec(&mut frame, payload).unwrap();
        } else {
            let tcp = builder.tcp(from, to, self.sequence, 1024).ack(1);
            let tcp = tcp.options_raw(&vec![1; self.tcp_options]).unwrap();
            tcp.write_to_vec(&mut frame, payload).unwrap();
        }
        frame
    }

    fn ip(self, flow: Flow) -> IpHeaders {
        match (flow.from.ip(), flow.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let header = Ipv4Header {
                    options: vec![1; self.ip_options][..].try_into().unwrap(),
                    dscp: (flow.tos >> 2).try_into().unwrap(),
                    ecn: (flow.tos & 3).try_into().unwrap(),
                    identification: self.id,
                    more_fragments: self.fragment,
                    dont_fragment: !self.fragment && flow.protocol == Protocol::Tcp,
                    ..Ipv4Header::new(0, 64, IpNumber::UDP, from.octets(), to.octets()).unwrap()
                };
                IpHeaders::Ipv4(header, Default::default())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (source, destination) = (from.octets(), to.octets());
                let header =
                    Ipv6Header { source, destination, hop_limit: 64, ..Default::default() };
                let destination_options = (self.ip_options > 0).then(|| {
                    Ipv6RawExtHeader::new_raw(IpNumber::UDP, &vec![0; self.ip_options - 2]).unwrap()
                });
                let extensions =
                    etherparse::Ipv6Extensions { destination_options, ..Default::default() };
                IpHeaders::Ipv6(header, extensions)
            }
            _ => panic!("a flow has one address family"),
        }
    }
}

fn ethernet() -> PacketBuilderStep<Ethernet2Header> {
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 1])
}
