//! Rules that send flows to a queue, whatever their hash.

use enara::rss::Unpredictable;
use enara::{Config, ErrorKind, Flow, Protocol, Rule};
use enara_model::Profile;
use enara_tests::{Rig, frames};

/// RSS sends everything to queue 0, so only a rule reaches another.
fn rig() -> Rig {
    Rig::new(Profile::nitro_v5(), Config::new().queues(3).rss_table([0]))
}

#[track_caller]
fn queue_of(rig: &mut Rig, flow: Flow) -> usize {
    let (queue, _) = rig.arrival(&frames::of(flow, 90));
    assert_eq!(rig.port.predictor().queue(flow), Ok(queue));
    queue
}

#[test]
fn a_rule_takes_exactly_its_flow_until_it_is_removed() {
    let mut rig = rig();
    for udp in [frames::flow(1), frames::flow6(1)] {
        for (flow, other_protocol) in [(udp, frames::tcp(udp)), (frames::tcp(udp), udp)] {
            let id = rig.port.add_rule(Rule::flow(flow, 2)).unwrap();
            let mut other_port = flow;
            other_port.to.set_port(flow.to.port().swap_bytes());
            let flows = [flow, flow.reversed(), other_protocol, other_port];
            assert_eq!(flows.map(|flow| queue_of(&mut rig, flow)), [2, 0, 0, 0]);
            rig.port.remove_rule(id).unwrap();
            assert_eq!(queue_of(&mut rig, flow), 0);
            assert_eq!(rig.port.remove_rule(id).unwrap_err().kind(), ErrorKind::NotFound);
        }
    }
}

#[test]
fn prefixes_and_single_ports_match() {
    let mut rig = rig();
    rig.port.add_rule(Rule::ipv4(1).source("10.100.1.1".parse().unwrap(), 9)).unwrap();
    rig.port.add_rule(Rule::ipv6(2).protocol(Protocol::Udp).destination_port(7000)).unwrap();
    for number in 0..50 {
        let flow = frames::flow(number);
        let in_prefix = flow.from.ip() < "10.128.0.0".parse::<std::net::IpAddr>().unwrap();
        assert_eq!(queue_of(&mut rig, flow), usize::from(in_prefix));
        assert_eq!(queue_of(&mut rig, frames::flow6(number)), 2);
    }
}

#[test]
fn port_masks_take_blocks_and_stripes() {
    let mut rig = rig();
    for (rule, mut flow) in
        [(Rule::ipv4 as fn(_) -> _, frames::flow(1)), (Rule::ipv6, frames::flow6(1))]
    {
        let udp = |queue| rule(queue).protocol(Protocol::Udp);
        let block = rig.port.add_rule(udp(1).destination_ports(0x2077, 0xff00)).unwrap();
        for (port, queue) in [(0x1fff, 0), (0x2000, 1), (0x20ff, 1), (0x2100, 0), (0x0020, 0)] {
            flow.to.set_port(port);
            assert_eq!(queue_of(&mut rig, flow), queue, "to port {port:#x}");
        }
        rig.port.remove_rule(block).unwrap();
        rig.port.add_rule(udp(2).source_ports(1, 1)).unwrap();
        for (port, queue) in [(0x0100, 0), (0x0001, 2), (0xfffe, 0), (0xffff, 2)] {
            flow.from.set_port(port);
            assert_eq!(queue_of(&mut rig, flow), queue, "from port {port:#x}");
        }
    }
}

#[test]
fn a_tos_rule_takes_its_dscp_whatever_the_ecn_bits() {
    let mut rig = rig();
    rig.port.add_rule(Rule::ipv4(1).tos(46 << 2, 0xfc)).unwrap();
    for mut flow in [frames::flow(1), frames::tcp(frames::flow(2))] {
        for (tos, queue) in [(0, 0), (46 << 2, 1), (46 << 2 | 3, 1), (47 << 2, 0), (46, 0)] {
            flow.tos = tos;
            assert_eq!(queue_of(&mut rig, flow), queue, "TOS {tos:#x}");
        }
    }
}

#[test]
fn rules_that_disagree_make_a_flow_unpredictable() {
    let rig = rig();
    [1, 2].into_iter().for_each(|queue| _ = rig.port.add_rule(Rule::ipv4(queue)).unwrap());
    assert_eq!(rig.port.predictor().queue(frames::flow(1)), Err(Unpredictable::ConflictingRules));
}

#[test]
fn rules_survive_resizes_and_resets_and_pin_their_queue() {
    let mut rig = rig();
    let id = rig.port.add_rule(Rule::flow(frames::flow(1), 2)).unwrap();
    rig.reconfigure(|config| config.rx_ring(256));
    assert_eq!(queue_of(&mut rig, frames::flow(1)), 2);
    rig.port.reset().unwrap();
    rig.receive();
    assert_eq!(queue_of(&mut rig, frames::flow(1)), 2);
    let error = rig.port.reconfigure(|config| config.queues(2)).unwrap_err();
    assert!(error.to_string().contains("remove it before removing the queue"), "{error}");
    rig.port.remove_rule(id).unwrap();
    rig.reconfigure(|config| config.queues(2));
}

#[test]
fn rules_that_cannot_work_are_refused() {
    let rig = rig();
    let v4 = "10.0.0.1".parse().unwrap();
    for rule in [
        Rule::ipv4(3),
        Rule::ipv4(0).source_port(1),
        Rule::ipv4(0).destination_ports(1, 1),
        Rule::ipv6(0).tos(4, 0xfc),
        Rule::ipv4(0).source(v4, 33),
        Rule::ipv6(0).destination(v4, 8),
    ] {
        assert_eq!(rig.port.add_rule(rule).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let add = |number| rig.port.add_rule(Rule::flow(frames::flow(number), 1));
    (0..rig.port.info().steering_slots as u32).for_each(|number| _ = add(number).unwrap());
    assert_eq!(add(1000).unwrap_err().kind(), ErrorKind::Exhausted);

    let older = Rig::new(Profile::nitro_v4(), Config::new());
    assert_eq!(older.port.add_rule(Rule::ipv4(0)).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn slots_that_other_interfaces_hold_are_passed_over() {
    let profile = Profile { steering_slots: 4, foreign_steering_slots: 3, ..Profile::nitro_v5() };
    let mut rig = Rig::new(profile, Config::new().queues(2).rss_table([0]));
    rig.port.add_rule(Rule::ipv4(1)).unwrap();
    assert_eq!(queue_of(&mut rig, frames::flow(1)), 1);
    assert_eq!(rig.port.add_rule(Rule::ipv6(1)).unwrap_err().kind(), ErrorKind::Exhausted);
}
