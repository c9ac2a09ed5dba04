//! Rewritten IGMP and MLD queries, to a member of two groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use enara::net::Host;
use enara::{Batch, checksum};
use enara_base::frame::Headers;
use enara_fuzz::Input;
use enara_tests::Rig;
use etherparse::checksum::Sum16BitWords;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 1, 1);
const GROUP6: Ipv6Addr = Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0, 1);

pub fn run(rig: &mut Rig, host: &Host, mut input: Input<'_>) {
    let (groups, mut batch) = ([IpAddr::from(GROUP), GROUP6.into()], Batch::new());
    groups.iter().for_each(|&group| host.join(&mut rig.queues[0], group).unwrap());
    for _ in 0..8 {
        let Some(step) = input.step() else { break };
        let [ipv6, specific, newest, unchanged] = Input(&[step]).flags();
        let mut frame = query(ipv6, specific, newest);
        if !unchanged {
            input.mutate(&mut frame);
            frame.truncate(1514);
        }
        fill_checksums(&mut frame);
        rig.model.deliver(&frame);
        for wait in [1, 100 * u64::from(step >> 4)] {
            rig.model.advance(Duration::from_millis(wait));
            host.recv(&mut rig.queues[0], &mut batch, |_| {}).unwrap();
        }
    }
    groups.iter().for_each(|&group| host.leave(&mut rig.queues[0], group).unwrap());
    let reports = rig.wire().into_iter().filter(|frame| frame[0] & 1 == 1 && is_report(frame));
    assert!(reports.count() >= groups.len(), "a join was not reported");
}

/// It allows a second for the answer.
fn query(ipv6: bool, specific: bool, newest: bool) -> Vec<u8> {
    let rest: &[u8] = if newest { &[2, 125, 0, 0] } else { &[] };
    let (macs, more) = ([1, 0, 0x5e, 0, 0, 1, 2, 0, 0, 0, 0, 2], rest.len() as u8);
    if ipv6 {
        let [from, to] = [0xfe80, 0xff02].map(|it| Ipv6Addr::new(it, 0, 0, 0, 0, 0, 0, 1).octets());
        let group = if specific { GROUP6.octets() } else { [0; 16] };
        let ip = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 32 + more, 0, 1];
        let alert_and_mld = [58, 0, 5, 2, 0, 0, 1, 0, 130, 0, 0, 0, 3, 232, 0, 0];
        [&macs[..], &ip, &from, &to, &alert_and_mld, &group, rest].concat()
    } else {
        let group = if specific { GROUP.octets() } else { [0; 4] };
        let ip = [8, 0, 0x45, 0, 0, 28 + more, 0, 0, 0, 0, 1, 2, 0, 0, 192, 0, 2, 2, 224, 0, 0, 1];
        [&macs[..], &ip, &[0x11, 10, 0, 0], &group, rest].concat()
    }
}

fn fill_checksums(frame: &mut [u8]) {
    checksum::fill(frame);
    let Some(ip) = Headers::parse(frame) else { return };
    let Some(message) = frame.get(ip.network.end..ip.end).filter(|it| it.len() >= 4) else {
        return;
    };
    let mut sum = Sum16BitWords::new().add_slice(&message[..2]);
    if ip.ipv6 {
        sum = sum.add_slice(&frame[ip.source]).add_slice(&frame[ip.destination]);
        sum = sum.add_2bytes((message.len() as u16).to_be_bytes()).add_2bytes([0, 58]);
    }
    let sum = sum.add_slice(&message[4..]).ones_complement();
    frame[ip.network.end + 2..][..2].copy_from_slice(&sum.to_ne_bytes());
}

/// Whatever has a Router Alert must be a sound report that stays on the link.
fn is_report(frame: &[u8]) -> bool {
    let sliced = SlicedPacket::from_ethernet(frame).expect("what is sent is well formed");
    match (sliced.net, sliced.transport) {
        (Some(NetSlice::Ipv4(ip)), None) => {
            let (header, igmp) = (ip.header().to_header(), ip.payload().payload);
            assert_eq!(
                (header.time_to_live, header.header_checksum),
                (1, header.calc_header_checksum())
            );
            assert_eq!(Sum16BitWords::new().add_slice(igmp).ones_complement(), 0);
            assert!([0x12, 0x16, 0x17, 0x22].contains(&igmp[0]) && igmp.ends_with(&GROUP.octets()));
            true
        }
        (Some(NetSlice::Ipv6(ip)), Some(TransportSlice::Icmpv6(mld)))
            if !ip.extensions().is_empty() =>
        {
            assert!(mld.is_checksum_valid(ip.header().source(), ip.header().destination()));
            assert!([131, 132, 143].contains(&mld.type_u8()) && ip.header().hop_limit() == 1);
            true
        }
        _ => false,
    }
}
