//! Flows, and the rules that steer them to a queue.

use std::net::{IpAddr, SocketAddr};

/// A transport with ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

/// The packets that go one way between two ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Flow {
    /// The transport.
    pub protocol: Protocol,
    /// The sender.
    pub from: SocketAddr,
    /// The receiver.
    pub to: SocketAddr,
    /// IPv4's type of service, which only [steering rules](Rule::tos) look at. It starts as 0.
    pub tos: u8,
}

impl Flow {
    /// A UDP flow.
    pub fn udp(from: SocketAddr, to: SocketAddr) -> Self {
        Self { protocol: Protocol::Udp, from, to, tos: 0 }
    }

    /// A TCP flow.
    pub fn tcp(from: SocketAddr, to: SocketAddr) -> Self {
        Self { protocol: Protocol::Tcp, from, to, tos: 0 }
    }

    /// The flow of the replies.
    #[must_use]
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }
}

/// Sends matching packets to one queue, whatever their RSS hash. What is not set matches anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Rule(pub(crate) RuleFields);

/// The contents of a [`Rule`], for drivers. A network is an address and a prefix length. Ports and
/// the TOS are a value and a mask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "documented on the rule's methods")]
pub struct RuleFields {
    pub queue: usize,
    pub ipv6: bool,
    pub protocol: Option<Protocol>,
    pub source: Option<(IpAddr, u8)>,
    pub destination: Option<(IpAddr, u8)>,
    pub source_port: Option<(u16, u16)>,
    pub destination_port: Option<(u16, u16)>,
    pub tos: Option<(u8, u8)>,
}

/// Names a [`Rule`] that a port has taken. It stays valid across resets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleId(pub(crate) u64);

impl Rule {
    /// Every IPv4 packet goes to `queue`.
    pub fn ipv4(queue: usize) -> Self {
        Self(RuleFields { queue, ..RuleFields::default() })
    }

    /// Every IPv6 packet goes to `queue`.
    pub fn ipv6(queue: usize) -> Self {
        Self(RuleFields { queue, ipv6: true, ..RuleFields::default() })
    }

    /// Exactly the packets of `flow` go to `queue`, whatever their TOS.
    pub fn flow(flow: Flow, queue: usize) -> Self {
        let (rule, bits) =
            if flow.to.is_ipv4() { (Self::ipv4(queue), 32) } else { (Self::ipv6(queue), 128) };
        rule.protocol(flow.protocol)
            .source(flow.from.ip(), bits)
            .destination(flow.to.ip(), bits)
            .source_port(flow.from.port())
            .destination_port(flow.to.port())
    }

    /// Only this transport. A rule with a port needs one.
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self(RuleFields { protocol: Some(protocol), ..self.0 })
    }

    /// Only senders whose first `prefix` bits are those of `address`.
    pub fn source(self, address: IpAddr, prefix: u8) -> Self {
        Self(RuleFields { source: Some((address, prefix)), ..self.0 })
    }

    /// Only receivers whose first `prefix` bits are those of `address`.
    pub fn destination(self, address: IpAddr, prefix: u8) -> Self {
        Self(RuleFields { destination: Some((address, prefix)), ..self.0 })
    }

    /// Only from this port.
    pub fn source_port(self, port: u16) -> Self {
        self.source_ports(port, u16::MAX)
    }

    /// Only to this port.
    pub fn destination_port(self, port: u16) -> Self {
        self.destination_ports(port, u16::MAX)
    }

    /// Only from ports that equal `port` in the bits of `mask`.
    pub fn source_ports(self, port: u16, mask: u16) -> Self {
        Self(RuleFields { source_port: Some((port & mask, mask)), ..self.0 })
    }

    /// Only to ports that equal `port` in the bits of `mask`. With 8192 and `0xff00`, those are 8192
    /// to 8447.
    pub fn destination_ports(self, port: u16, mask: u16) -> Self {
        Self(RuleFields { destination_port: Some((port & mask, mask)), ..self.0 })
    }

    /// Only packets whose type of service equals `tos` in the bits of `mask`. For a DSCP, give
    /// `dscp << 2` and `0xfc`. An IPv6 rule cannot have one.
    #[doc(alias = "dscp")]
    pub fn tos(self, tos: u8, mask: u8) -> Self {
        Self(RuleFields { tos: Some((tos & mask, mask)), ..self.0 })
    }
}

impl RuleFields {
    /// A network's address and mask, both left-aligned in 128 bits.
    pub fn masked((address, prefix): (IpAddr, u8)) -> (u128, u128) {
        (left_aligned(address) & mask(prefix), mask(prefix))
    }

    pub(crate) fn matches(&self, flow: Flow) -> bool {
        let address_fits = |wanted: Option<(IpAddr, u8)>, address| {
            wanted.is_none_or(|(net, prefix)| {
                (left_aligned(net) ^ left_aligned(address)) & mask(prefix) == 0
            })
        };
        self.ipv6 == flow.to.is_ipv6()
            && self.protocol.is_none_or(|protocol| protocol == flow.protocol)
            && address_fits(self.source, flow.from.ip())
            && address_fits(self.destination, flow.to.ip())
            && self.source_port.is_none_or(|(port, mask)| port == flow.from.port() & mask)
            && self.destination_port.is_none_or(|(port, mask)| port == flow.to.port() & mask)
            && self.tos.is_none_or(|(tos, mask)| tos == flow.tos & mask)
    }
}

fn left_aligned(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn mask(prefix: u8) -> u128 {
    !u128::MAX.checked_shr(prefix.into()).unwrap_or(0)
}
