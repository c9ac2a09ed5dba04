//! The flags that the commands which send traffic share.

use std::time::Duration;

use super::sizes::{self, Size};
use super::streams::spec::{self, Span, Spec};
use crate::port::{self, PORT_ONLY_FLAGS};
use crate::units::{self, Peer, Rate};

/// Where frames go, and how.
#[derive(clap::Args)]
pub struct PathArgs {
    /// The peer or a multicast group; required except on a model [default on a model: 192.0.2.2;
    /// default port: 9]
    #[arg(long, value_name = "IP:PORT", value_parser = units::peer)]
    pub to: Option<Peer>,

    /// Send from this many UDP ports in turn [default: one for each queue]
    #[arg(long, value_name = "N", value_parser = spec::flows)]
    pub flows: Option<u16>,

    /// Tag frames with this VLAN id
    #[arg(long, value_name = "ID", value_parser = spec::vlan)]
    vlan: Option<u16>,

    /// Mark packets with this DSCP, from 0 to 63
    #[arg(long, value_name = "N", value_parser = spec::dscp)]
    dscp: Option<u8>,

    /// Receive the frames on this second device, and time them one way
    #[arg(long, value_name = "DEVICE", value_parser = port::device)]
    pub receive_on: Option<String>,

    /// Run the same test over the kernel's UDP sockets, as the baseline
    #[arg(long, conflicts_with_all = PORT_ONLY_FLAGS, conflicts_with_all = ["vlan", "receive_on"])]
    pub kernel: bool,

    /// How long to wait for the last replies
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = units::delay)]
    pub linger: Duration,

    /// Timeout for a peer that must answer and does not, a link that is down, or a stalled
    /// --capture
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::duration)]
    pub timeout: Duration,
}

impl PathArgs {
    /// The stream that these flags describe.
    pub fn spec(&self) -> Spec {
        Spec {
            to: self.to.map(|peer| Span::one(peer.ip)),
            to_port: self.to.and_then(|peer| peer.port).map(Span::one),
            flows: self.flows,
            vlan: self.vlan,
            dscp: self.dscp,
            ..Spec::default()
        }
    }
}

/// What to send, and how much.
#[derive(clap::Args)]
pub struct LoadArgs {
    #[command(flatten)]
    pub path: PathArgs,

    /// Send exactly this many frames
    #[arg(short = 'n', long, value_name = "N", value_parser = units::count::<u64>)]
    pub count: Option<u64>,

    /// Send for this long, such as 10s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub duration: Option<Duration>,

    /// Total rate, in packets or bits a second, such as 100kpps or 2Gbps
    #[arg(long, value_parser = units::rate)]
    pub rate: Option<Rate>,

    /// Frame size in bytes, FCS included; a range such as 64-1518; or imix [default: 64, or 82
    /// over IPv6]
    #[arg(long, value_name = "N|imix", value_parser = sizes::parse)]
    size: Option<Size>,
}

impl LoadArgs {
    /// The stream that these flags describe.
    pub fn spec(&self) -> Spec {
        Spec { count: self.count, rate: self.rate, size: self.size, ..self.path.spec() }
    }
}
