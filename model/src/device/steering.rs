//! Flow steering rules, which take precedence over RSS.

use std::collections::BTreeMap;

use enara_defs::admin::Status;
use enara_defs::feature::{FlowRule, FlowType, Steering, SteeringAction, SteeringReply};

use super::context::{AdminResult, Context};
use super::feature_request::FeatureRequest;
use crate::net::{self, Ip};

/// The rules by slot. The lowest slot that matches wins.
#[derive(Default)]
pub struct Rules(BTreeMap<u16, Rule>);

struct Rule {
    v6: bool,
    protocol: Option<u8>,
    flow: FlowRule,
    queue: usize,
}

impl Rules {
    /// The number of the queue that a rule sends this packet to.
    #[inline]
    pub fn queue(&self, ip: &Ip, frame: &[u8]) -> Option<usize> {
        if self.0.is_empty() {
            return None;
        }
        self.0.values().find(|rule| rule.matches(ip, frame)).map(|rule| rule.queue)
    }

    pub fn set(&mut self, cx: &mut Context, request: &FeatureRequest) -> AdminResult {
        let steering: Steering = request.command.body();
        let mut slot = steering.slot;
        match steering.action {
            SteeringAction::ADD => {
                let rule = Rule::read(cx, request, &steering)?;
                slot = self.free_slot(cx, slot)?;
                self.0.insert(slot, rule);
            }
            SteeringAction::REMOVE => {
                require!(cx.log, self.0.remove(&slot).is_some(), BadParameter, "no rule in {slot}");
            }
            SteeringAction::REMOVE_ALL => self.0.clear(),
            action => return Err(broken!(cx.log, BadParameter, "{action:?}").into()),
        }
        cx.reply(SteeringReply { slot, reserved: 0 })
    }

    /// If the driver leaves the choice to the device, it takes the highest slot, so that a driver
    /// must read the reply.
    fn free_slot(&self, cx: &mut Context, wanted: u16) -> Result<u16, Status> {
        let profile = &cx.options.profile;
        let (foreign, slots) = (profile.foreign_steering_slots, profile.steering_slots);
        let is_free = |slot: &u16| *slot < slots && !self.0.contains_key(slot);
        if wanted == Steering::ANY_SLOT {
            broken!(cx.log, NoPrecedent, "the choice of a steering slot is left to the device");
            return (foreign..slots).rfind(is_free).ok_or(Status::OUT_OF_RESOURCES);
        } else if wanted < foreign {
            return Err(Status::UNKNOWN_ERROR);
        }
        require!(cx.log, is_free(&wanted), BadParameter, "steering slot {wanted} is not free");
        Ok(wanted)
    }
}

impl Rule {
    fn read(
        cx: &mut Context,
        request: &FeatureRequest,
        steering: &Steering,
    ) -> Result<Self, Status> {
        let (v6, protocol) = match steering.flow_type {
            FlowType::IPV4 => (false, None),
            FlowType::IPV6 => (true, None),
            FlowType::TCP4 => (false, Some(net::TCP)),
            FlowType::TCP6 => (true, Some(net::TCP)),
            FlowType::UDP4 => (false, Some(net::UDP)),
            FlowType::UDP6 => (true, Some(net::UDP)),
            other => return Err(broken!(cx.log, BadParameter, "{other:?}").into()),
        };
        // The queue need not exist yet: Linux restores its rules first.
        let queue = steering.queue;
        require!(
            cx.log,
            queue < cx.options.profile.queues,
            BadParameter,
            "a rule for queue {queue}"
        );
        let address = request.buffer(cx, size_of::<FlowRule>())?;
        let flow: FlowRule = cx.dma.load(&mut cx.log, address)?;
        advise!(cx.log, !v6 || flow.tos_mask == 0, NoPrecedent, "an IPv6 rule has a TOS");
        Ok(Self { v6, protocol, flow, queue: queue.into() })
    }

    fn matches(&self, ip: &Ip, frame: &[u8]) -> bool {
        let (flow, addresses) = (&self.flow, ip.addresses(frame));
        let (source, destination) = addresses.split_at(addresses.len() / 2);
        let ports_match = |segment: &[u8]| {
            let port = |at, value: u16, mask: u16| {
                agree(&segment[at..], &value.to_be_bytes(), &mask.to_be_bytes())
            };
            port(0, flow.source_port, flow.source_port_mask)
                && port(2, flow.destination_port, flow.destination_port_mask)
        };
        self.v6 == ip.v6
            && agree(source, &flow.source_ip, &flow.source_ip_mask)
            && agree(destination, &flow.destination_ip, &flow.destination_ip_mask)
            && agree(&[ip.tos], &[flow.tos], &[flow.tos_mask])
            && self.protocol.is_none_or(|protocol| {
                protocol == ip.protocol && ip.segment(frame).is_some_and(ports_match)
            })
    }
}

fn agree(bytes: &[u8], value: &[u8], mask: &[u8]) -> bool {
    bytes.iter().zip(value).zip(mask).all(|((byte, value), mask)| (byte ^ value) & mask == 0)
}
