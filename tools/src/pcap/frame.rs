//! Extracts the Ethernet frame from a captured record, or reports why it cannot be sent.

use enara::Refusal;
use enara_base::frame::{ETHERNET_HEADER, Headers, vlan_allowance};
use enara_base::settings::MAX_MTU;
use enara_generator::FCS;
use pcap_file::DataLink;

use super::reader::Recorded;

/// Length of the destination and source MAC addresses.
pub const MACS: usize = 12;
/// Lower values in a cooked header are Linux's own codes for frames that are not Ethernet II.
const FIRST_ETHERTYPE: [u8; 2] = [0x06, 0x00];
/// The link types of raw IP, IPv4 and IPv6, and two that systems wrote for the first.
const RAW_IP: [u32; 5] = [101, 228, 229, 12, 14];
/// On Linux, Windows, NetBSD and OpenBSD, FreeBSD, and macOS.
const AF_INET6: [u8; 5] = [10, 23, 24, 28, 30];

#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error("it was snapped to {kept} of its {len} bytes: capture again with `tcpdump -s 0`")]
    Snapped { kept: usize, len: usize },
    #[error("its {len} bytes are over the MTU of {mtu}: {}", remedy(*needed))]
    OverMtu { len: usize, needed: usize, mtu: usize },
    #[error(
        "its link type {} ({link:?}) is not Ethernet, Linux cooked, raw IP or loopback: capture on \
         an Ethernet interface, or with `tcpdump -i any`",
        u32::from(*link)
    )]
    LinkType { link: DataLink },
    #[error("its {0} bytes are too short for its link-layer header: remove it with editcap")]
    Short(usize),
    #[error("it was captured without its Ethernet header: give --to for its next hop")]
    NoNextHop,
    #[error(transparent)]
    Refused(Refusal),
}

/// A frame above every MTU was coalesced from several by the capturing host.
fn remedy(needed: usize) -> String {
    let raise = if needed <= MAX_MTU { format!("give --mtu {needed}, or ") } else { "".into() };
    raise + "capture with GRO and TSO off"
}

pub struct Ethernet {
    pub bytes: Vec<u8>,
    /// False if the capture had no Ethernet header, which leaves the MAC addresses zero.
    pub has_macs: bool,
}

impl Ethernet {
    /// As much of the frame as was captured. `None` if no EtherType fits its protocol.
    pub fn of(frame: &Recorded) -> Result<Option<Self>, Unfit> {
        let link = frame.link;
        let header_len = match link {
            DataLink::ETHERNET => ETHERNET_HEADER,
            DataLink::LINUX_SLL => 16,
            DataLink::LINUX_SLL2 => 20,
            DataLink::NULL | DataLink::LOOP => 4,
            _ if RAW_IP.contains(&link.into()) => 0,
            _ => return Err(Unfit::LinkType { link }),
        };
        let split = frame.bytes.split_at_checked(header_len);
        let (header, payload) = split.ok_or(Unfit::Short(frame.bytes.len()))?;
        let ethertype = match (link, header, payload.first().map(|first| first >> 4)) {
            (DataLink::ETHERNET, ..) => {
                return Ok(Some(Self { bytes: frame.bytes.clone(), has_macs: true }));
            }
            (DataLink::LINUX_SLL, &[.., high, low], _)
            | (DataLink::LINUX_SLL2, &[high, low, ..], _) => [high, low],
            // Loopback has an address family, in the byte order and numbers of the capturing system.
            (_, [] | [2, 0, 0, 0] | [0, 0, 0, 2], Some(4)) => [0x08, 0x00],
            (_, [], Some(6)) => [0x86, 0xdd],
            (_, [family, 0, 0, 0] | [0, 0, 0, family], Some(6)) if AF_INET6.contains(family) => {
                [0x86, 0xdd]
            }
            _ => return Ok(None),
        };
        let bytes = [&[0; MACS][..], &ethertype, payload].concat();
        Ok((ethertype >= FIRST_ETHERTYPE).then_some(Self { bytes, has_macs: false }))
    }

    /// As [`Ethernet::of`], if the frame is whole and fits `mtu`.
    pub fn to_send(frame: &Recorded, mtu: usize) -> Result<Option<Self>, Unfit> {
        let Some(mut ethernet) = Self::of(frame)? else { return Ok(None) };
        let (kept, len) = (frame.bytes.len(), frame.original_len);
        // Some capture cards count an FCS that they do not store.
        if kept < len && !(kept + FCS == len && ethernet.has_whole_ip_packet()) {
            return Err(Unfit::Snapped { kept, len });
        }
        if ethernet.mtu_needed() > mtu {
            ethernet.strip_undeclared_fcs();
        }
        match ethernet.mtu_needed() {
            needed if needed > mtu => {
                Err(Unfit::OverMtu { len: ethernet.bytes.len(), needed, mtu })
            }
            _ => Ok(Some(ethernet)),
        }
    }

    /// Removes the last four bytes if they are the CRC of the others.
    pub fn strip_undeclared_fcs(&mut self) {
        if let Some((frame, fcs)) = self.bytes.split_last_chunk::<FCS>()
            && frame.len() >= ETHERNET_HEADER
            && crc32fast::hash(frame).to_le_bytes() == *fcs
        {
            self.bytes.truncate(frame.len());
        }
    }

    fn mtu_needed(&self) -> usize {
        self.bytes.len().saturating_sub(ETHERNET_HEADER + vlan_allowance(&self.bytes))
    }

    fn has_whole_ip_packet(&self) -> bool {
        Headers::parse(&self.bytes)
            .is_some_and(|ip| (ip.network.end..=self.bytes.len()).contains(&ip.end))
    }
}
