//! Segments as a script has them, and as frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use enara_net::tcp::Flags;
use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    EtherType, Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilder, PacketBuilderStep, SlicedPacket,
    TcpHeader, TcpOptionElement, TransportSlice,
};

pub const LOCAL_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const REMOTE_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const ETHERNET: usize = 14;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub mss: Option<u16>,
    pub window_shift: Option<u8>,
    pub sack_permitted: bool,
    pub sack: Vec<(u32, u32)>,
    /// TSval and TSecr.
    pub timestamps: Option<(u32, u32)>,
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub flags: Flags,
    pub seq: u32,
    pub len: u32,
    pub ack: u32,
    pub window: Option<u16>,
    pub ecn: Option<u8>,
    /// `None` stands for any.
    pub options: Option<Options>,
}

/// The addresses and ports of a connection. The local end is the one under test.
#[derive(Clone, Copy)]
pub struct Ends {
    pub ipv6: bool,
    pub local_port: u16,
    pub remote_port: u16,
}

impl Ends {
    pub fn local_ip(&self) -> IpAddr {
        self.ip(1)
    }

    pub fn remote_ip(&self) -> IpAddr {
        self.ip(2)
    }

    fn ip(&self, host: u8) -> IpAddr {
        match self.ipv6 {
            true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).into(),
            false => Ipv4Addr::new(192, 0, 2, host).into(),
        }
    }

    /// The frame that brings `packet` to the local end.
    pub fn inbound(&self, packet: &Packet) -> Vec<u8> {
        let window = packet.window.unwrap_or(0);
        let mut tcp = TcpHeader::new(self.remote_port, self.local_port, packet.seq, window);
        tcp.acknowledgment_number = packet.ack;
        let has = |flag| packet.flags.contains(flag);
        [tcp.fin, tcp.syn, tcp.rst, tcp.psh] =
            [Flags::FIN, Flags::SYN, Flags::RST, Flags::PSH].map(has);
        [tcp.ack, tcp.ece, tcp.cwr] = [Flags::ACK, Flags::ECE, Flags::CWR].map(has);
        tcp.set_options(&packet.options.as_ref().map_or(Vec::new(), elements)).unwrap();
        let (mut frame, payload) = (Vec::new(), vec![0; packet.len as usize]);
        let ip = headers(self.remote_ip(), self.local_ip());
        ip.tcp_header(tcp).write(&mut frame, &payload).unwrap();
        frame
    }

    /// A router's report that the local end's segment at `seq` was longer than `mtu`.
    pub fn too_big(&self, seq: u32, mtu: u16) -> Vec<u8> {
        let (mut quoted, mut frame) = (Vec::new(), Vec::new());
        let ip = headers(self.local_ip(), self.remote_ip());
        ip.tcp(self.local_port, self.remote_port, seq, 0).write(&mut quoted, &[]).unwrap();
        let (ip, quoted) = (headers(self.remote_ip(), self.local_ip()), &quoted[ETHERNET..]);
        let needed = DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: mtu };
        if self.ipv6 {
            ip.icmpv6(Icmpv6Type::PacketTooBig { mtu: mtu.into() }).write(&mut frame, quoted)
        } else {
            ip.icmpv4(Icmpv4Type::DestinationUnreachable(needed)).write(&mut frame, quoted)
        }
        .unwrap();
        frame
    }

    /// The segment in a frame from the local end, and its source port, if it is to the remote end.
    pub fn outbound(&self, frame: &[u8]) -> Option<(Packet, u16)> {
        let transport = SlicedPacket::from_ethernet(frame).unwrap().transport;
        let Some(TransportSlice::Tcp(tcp)) = transport else { return None };
        let mut options = Options::default();
        for element in tcp.options_iterator() {
            match element.unwrap() {
                TcpOptionElement::Noop => {}
                TcpOptionElement::MaximumSegmentSize(mss) => options.mss = Some(mss),
                TcpOptionElement::WindowScale(shift) => options.window_shift = Some(shift),
                TcpOptionElement::SelectiveAcknowledgementPermitted => {
                    options.sack_permitted = true;
                }
                TcpOptionElement::SelectiveAcknowledgement(first, rest) => {
                    options.sack = [first].into_iter().chain(rest.into_iter().flatten()).collect();
                }
                TcpOptionElement::Timestamp(value, echo) => {
                    options.timestamps = Some((value, echo));
                }
            }
        }
        let is_ipv6 = frame[12..ETHERNET] == EtherType::IPV6.0.to_be_bytes();
        let packet = Packet {
            flags: Flags::from_bits_truncate(tcp.slice()[13]),
            seq: tcp.sequence_number(),
            len: tcp.payload().len() as u32,
            ack: tcp.acknowledgment_number(),
            window: Some(tcp.window_size()),
            ecn: Some(frame[ETHERNET + 1] >> if is_ipv6 { 4 } else { 0 } & 3),
            options: Some(options),
        };
        (tcp.destination_port() == self.remote_port).then_some((packet, tcp.source_port()))
    }
}

fn headers(from: IpAddr, to: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let ethernet = PacketBuilder::ethernet2(REMOTE_MAC, LOCAL_MAC);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!("the ends are of one family"),
    }
}

fn elements(options: &Options) -> Vec<TcpOptionElement> {
    let sack = options.sack.split_first().map(|(&first, rest)| {
        TcpOptionElement::SelectiveAcknowledgement(first, [0, 1, 2].map(|at| rest.get(at).copied()))
    });
    let all = [
        options.mss.map(TcpOptionElement::MaximumSegmentSize),
        options.sack_permitted.then_some(TcpOptionElement::SelectiveAcknowledgementPermitted),
        options.timestamps.map(|(value, echo)| TcpOptionElement::Timestamp(value, echo)),
        options.window_shift.map(TcpOptionElement::WindowScale),
        sack,
    ];
    all.into_iter().flatten().collect()
}
