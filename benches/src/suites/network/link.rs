//! The links that the subjects are compared on.

use anyhow::Result;

use crate::namespaces::{ip, tool};

pub const CLIENT: [u8; 4] = [198, 18, 0, 1];
pub const SERVER: [u8; 4] = [198, 18, 0, 2];

/// An ENA segments nothing, and Linux joins what it receives.
const LIKE_AN_ENA: &str = "tso off tx-udp-segmentation off gro on";
const LIKE_A_SWITCH: &str = "tso off tx-udp-segmentation off gro off";

const FLOW_CAP: &str =
    "table netdev cap { chain in { type filter hook ingress device veth0 priority 0 ;
    meta l4proto { tcp, udp } meter flows { meta l4proto . th sport
    limit rate over 60 mbytes/second burst 512 kbytes } drop ; } ; }";
const LOSS: &str = "table bridge loss { chain across { type filter hook forward priority 0 ;
    meta l4proto { tcp, udp } numgen random mod 100 == 0 drop ; } ; }";
const BOTTLENECK: &str = "root tbf rate 200mbit burst 32kb latency 10ms";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Impairment {
    None,
    /// Each flow is policed to 60 MB/s, as EC2 polices it to 5 Gb/s.
    FlowCap,
    /// A switch drops 1% of the frames in each direction.
    Loss,
    /// A switch has a slower port, with a queue.
    Bottleneck,
    /// The client's own interface has.
    OwnBottleneck,
}

#[derive(Clone, Copy)]
pub struct Link {
    pub mtu: usize,
    pub impairment: Impairment,
}

impl Link {
    pub fn set_up_client(self) -> Result<()> {
        self.set_up_host("veth0", CLIENT)?;
        match self.impairment {
            Impairment::OwnBottleneck => tool("tc", &format!("qdisc add dev veth0 {BOTTLENECK}")),
            _ => Ok(()),
        }
    }

    /// The switch is a bridge in the server's namespace, where frames are not yet joined.
    pub fn set_up_server(self) -> Result<()> {
        if !matches!(self.impairment, Impairment::Loss | Impairment::Bottleneck) {
            self.set_up_host("veth0", SERVER)?;
            return if self.impairment == Impairment::FlowCap {
                tool("nft", FLOW_CAP)
            } else {
                Ok(())
            };
        }
        ip("link add name switch up type bridge")?;
        ip("link add name port type veth peer name host")?;
        for port in ["veth0", "port"] {
            tool("ethtool", &format!("-K {port} {LIKE_A_SWITCH}"))?;
            ip(&format!("link set dev {port} mtu {} master switch up", self.mtu))?;
        }
        ip("link set dev switch arp off")?;
        self.set_up_host("host", SERVER)?;
        match self.impairment {
            Impairment::Loss => tool("nft", LOSS),
            _ => tool("tc", &format!("qdisc add dev port {BOTTLENECK}")),
        }
    }

    fn set_up_host(self, interface: &str, [a, b, c, d]: [u8; 4]) -> Result<()> {
        tool("ethtool", &format!("-K {interface} {LIKE_AN_ENA}"))?;
        ip(&format!("address add {a}.{b}.{c}.{d}/24 dev {interface} noprefixroute"))?;
        ip(&format!("link set dev {interface} mtu {} up", self.mtu))?;
        // A socket that began with another algorithm than CUBIC could keep that one's pacing.
        ip(&format!("route add {a}.{b}.{c}.0/24 dev {interface} rto_min 1ms congctl cubic"))
    }
}
