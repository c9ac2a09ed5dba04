//! Flow steering rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use enara_base::driver::{rule_fields, rule_id};
use enara_base::{Error, ErrorKind, Protocol, Rule, RuleFields, RuleId, fail};
use enara_defs::feature::{FeatureId, FlowRule, FlowType, Steering, SteeringAction};
use zerocopy::IntoBytes;

use super::device::Device;

/// The steering rules in force, with the device's slot for each.
#[derive(Default)]
pub(super) struct Rules {
    by_id: BTreeMap<RuleId, (Rule, u16)>,
    next_id: u64,
}

impl Rules {
    pub fn list(&self) -> Vec<Rule> {
        self.by_id.values().map(|&(rule, _)| rule).collect()
    }

    /// The fewest queues that the rules need.
    pub fn queues_needed(&self) -> usize {
        self.by_id.values().map(|(rule, _)| rule_fields(rule).queue + 1).max().unwrap_or(0)
    }

    /// `slots` is the size of the device's table.
    pub fn add(&mut self, device: &mut Device, rule: Rule, slots: usize) -> Result<RuleId, Error> {
        let slot = self.install_anywhere(device, &rule, slots)?;
        let id = rule_id(self.next_id);
        self.by_id.insert(id, (rule, slot));
        self.next_id += 1;
        Ok(id)
    }

    pub fn remove(&mut self, device: &mut Device, id: RuleId) -> Result<(), Error> {
        let Some(&(_, slot)) = self.by_id.get(&id) else {
            fail!(NotFound, "the port has no such steering rule: it may have been removed already");
        };
        let request = Steering { action: SteeringAction::REMOVE, slot, ..Steering::default() };
        device.set("remove a steering rule", FeatureId::STEERING, &request)?;
        self.by_id.remove(&id);
        Ok(())
    }

    /// Puts each rule back in its old slot, in case the slot decides precedence. All interfaces of
    /// an instance share the slots, so if that one has gone any other must do.
    pub fn restore(&mut self, device: &mut Device, slots: usize) -> Result<(), Error> {
        for (id, (rule, slot)) in self.by_id.clone() {
            if install(device, &rule, slot).is_err() {
                let slot = self.install_anywhere(device, &rule, slots)?;
                self.by_id.insert(id, (rule, slot));
            }
        }
        Ok(())
    }

    /// Linux always names a slot. The device refuses one that another interface holds.
    fn install_anywhere(
        &self,
        device: &mut Device,
        rule: &Rule,
        slots: usize,
    ) -> Result<u16, Error> {
        let ours: BTreeSet<u16> = self.by_id.values().map(|&(_, slot)| slot).collect();
        for slot in (0..slots as u16).filter(|slot| !ours.contains(slot)) {
            match install(device, rule, slot) {
                Err(error) if matches!(error.kind(), ErrorKind::Device | ErrorKind::Exhausted) => {}
                outcome => return outcome.map(|()| slot),
            }
        }
        fail!(
            Exhausted,
            "none of the {slots} steering slots, which the instance's interfaces share, takes the rule: remove another"
        );
    }
}

fn install(device: &mut Device, rule: &Rule, slot: u16) -> Result<(), Error> {
    let rule = rule_fields(rule);
    let (flow_type, buffer) = encode(rule)?;
    let request = Steering {
        action: SteeringAction::ADD,
        flow_type,
        queue: rule.queue as u16,
        slot,
        ..Steering::default()
    };
    device
        .set_with("add a steering rule", FeatureId::STEERING, &request, buffer.as_bytes())
        .map(drop)
}

/// The rule in the device's format.
fn encode(rule: &RuleFields) -> Result<(FlowType, FlowRule), Error> {
    if rule.protocol.is_none() && rule.source_port.or(rule.destination_port).is_some() {
        fail!(InvalidInput, "a steering rule with a port needs a protocol: set TCP or UDP");
    }
    if rule.ipv6 && rule.tos.is_some() {
        // Amazon's driver gives the device a TOS only for IPv4.
        fail!(
            InvalidInput,
            "only an IPv4 steering rule can have a TOS: match IPv6 by address or port"
        );
    }
    let flow_type = match (rule.protocol, rule.ipv6) {
        (None, false) => FlowType::IPV4,
        (None, true) => FlowType::IPV6,
        (Some(Protocol::Tcp), false) => FlowType::TCP4,
        (Some(Protocol::Tcp), true) => FlowType::TCP6,
        (Some(_), false) => FlowType::UDP4,
        (Some(_), true) => FlowType::UDP6,
    };
    let mut encoded = FlowRule::default();
    (encoded.source_ip, encoded.source_ip_mask) = encode_network(rule.source, rule.ipv6)?;
    (encoded.destination_ip, encoded.destination_ip_mask) =
        encode_network(rule.destination, rule.ipv6)?;
    (encoded.source_port, encoded.source_port_mask) = rule.source_port.unwrap_or_default();
    (encoded.destination_port, encoded.destination_port_mask) =
        rule.destination_port.unwrap_or_default();
    (encoded.tos, encoded.tos_mask) = rule.tos.unwrap_or_default();
    Ok((flow_type, encoded))
}

fn encode_network(
    network: Option<(IpAddr, u8)>,
    ipv6: bool,
) -> Result<([u8; 16], [u8; 16]), Error> {
    let Some((address, prefix)) = network else { return Ok(Default::default()) };
    let (family, bits) = if ipv6 { ("IPv6", 128) } else { ("IPv4", 32) };
    if address.is_ipv6() != ipv6 || prefix > bits {
        fail!(
            InvalidInput,
            "{address}/{prefix} does not suit this steering rule: give an {family} address \
             and a prefix of at most {bits}"
        );
    }
    let (address, mask) = RuleFields::masked((address, prefix));
    Ok((address.to_be_bytes(), mask.to_be_bytes()))
}
