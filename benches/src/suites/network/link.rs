//! The links that the subjects are compared on.

use anyhow::Result;

use crate::namespaces::{ip, tool};

/// The addresses on the first pair. Another's have its number as their third byte.
pub const CLIENT: [u8; 4] = [198, 18, 0, 1];
pub const SERVER: [u8; 4] = [198, 18, 0, 2];
pub const PORT: u16 = 7000;

/// The length of the TCP payloads that [`Impairment::DroppedOrders`] picks on.
pub const DROPPED_LEN: usize = 201;

/// An ENA segments nothing, and Linux joins what it receives.
const LIKE_AN_ENA: &str = "tso off tx-udp-segmentation off gro on";
const LIKE_A_SWITCH: &str = "tso off tx-udp-segmentation off gro off";

const FLOW_CAP: &str =
    "table netdev cap { chain in { type filter hook ingress device veth0 priority 0 ;
    meta l4proto { tcp, udp } meter flows { meta l4proto . th sport
    limit rate over 60 mbytes/second burst 512 kbytes } drop ; } ; }";
const LOSS: &str = "table bridge loss { chain across { type filter hook forward priority 0 ;
    meta l4proto { tcp, udp } numgen random mod 100 == 0 drop ; } ; }";
/// 52 bytes are IP's and TCP's headers, with timestamps.
const DROPPED_ORDERS: &str =
    "table bridge orders { chain across { type filter hook forward priority 0 ;
    tcp dport 7000 ip length 253 numgen inc mod 2 == 0 drop ; } ; }";
const _: () = assert!(PORT == 7000 && DROPPED_LEN + 52 == 253);
const BOTTLENECK: &str = "root tbf rate 200mbit burst 32kb latency 10ms";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Impairment {
    None,
    /// Each flow is policed to 60 MB/s, as EC2 polices it to 5 Gb/s.
    FlowCap,
    /// A switch drops 1% of the frames in each direction.
    Loss,
    /// A switch drops every other segment of [`DROPPED_LEN`] bytes to the server, so each is sent twice.
    DroppedOrders,
    /// A switch has a slower port, with a queue.
    Bottleneck,
    /// The client's own interface has.
    OwnBottleneck,
}

#[derive(Clone, Copy)]
pub struct Link {
    /// The number of the veth pair. The first's filters apply to all.
    pub pair: u8,
    pub mtu: usize,
    pub impairment: Impairment,
}

impl Link {
    pub fn client(self) -> [u8; 4] {
        [CLIENT[0], CLIENT[1], self.pair, CLIENT[3]]
    }

    pub fn server(self) -> [u8; 4] {
        [SERVER[0], SERVER[1], self.pair, SERVER[3]]
    }

    pub fn client_interface(self) -> String {
        format!("veth{}", self.pair)
    }

    pub fn server_interface(self) -> String {
        format!("{}{}", if self.has_switch() { "host" } else { "veth" }, self.pair)
    }

    pub fn set_up_client(self) -> Result<()> {
        let interface = self.client_interface();
        self.set_up_host(&interface, self.client())?;
        match self.impairment {
            Impairment::OwnBottleneck => {
                tool("tc", &format!("qdisc add dev {interface} {BOTTLENECK}"))
            }
            _ => Ok(()),
        }
    }

    /// The switch is a bridge in the server's namespace, where frames are not yet joined.
    pub fn set_up_server(self) -> Result<()> {
        let Self { pair, mtu, impairment } = self;
        if self.has_switch() {
            ip(&format!("link add name switch{pair} up type bridge"))?;
            ip(&format!("link add name port{pair} type veth peer name host{pair}"))?;
            for port in ["veth", "port"] {
                tool("ethtool", &format!("-K {port}{pair} {LIKE_A_SWITCH}"))?;
                ip(&format!("link set dev {port}{pair} mtu {mtu} master switch{pair} up"))?;
            }
            ip(&format!("link set dev switch{pair} arp off"))?;
        }
        self.set_up_host(&self.server_interface(), self.server())?;
        match (impairment, pair) {
            (Impairment::FlowCap, 0) => tool("nft", FLOW_CAP),
            (Impairment::Loss, 0) => tool("nft", LOSS),
            (Impairment::DroppedOrders, 0) => tool("nft", DROPPED_ORDERS),
            (Impairment::Bottleneck, _) => {
                tool("tc", &format!("qdisc add dev port{pair} {BOTTLENECK}"))
            }
            _ => Ok(()),
        }
    }

    fn has_switch(self) -> bool {
        matches!(
            self.impairment,
            Impairment::Loss | Impairment::DroppedOrders | Impairment::Bottleneck
        )
    }

    fn set_up_host(self, interface: &str, [a, b, c, d]: [u8; 4]) -> Result<()> {
        tool("ethtool", &format!("-K {interface} {LIKE_AN_ENA}"))?;
        ip(&format!("address add {a}.{b}.{c}.{d}/24 dev {interface} noprefixroute"))?;
        ip(&format!("link set dev {interface} mtu {} up", self.mtu))?;
        // A socket that began with another algorithm than CUBIC could keep that one's pacing.
        ip(&format!("route add {a}.{b}.{c}.0/24 dev {interface} rto_min 1ms congctl cubic"))
    }
}
