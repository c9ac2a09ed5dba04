//! Steering rules, and which queue a flow will reach.

use std::ffi::c_int;
use std::net::IpAddr;

use enara::{Flow, Protocol, Rule};
use enara_base::driver::{rule_id, rule_number};

use crate::boundary::{
    Failure, Handle, Out, Result, Sockaddr, invalid, read_sized, required, status,
};
use crate::port::enara_port;

#[repr(C)]
struct enara_rule {
    queue: u32,
    family: u8,
    protocol: u8,
    source_prefix: u8,
    destination_prefix: u8,
    source_port: u16,
    destination_port: u16,
    source: [u8; 16],
    destination: [u8; 16],
}

impl enara_rule {
    fn rule(&self) -> Result<Rule> {
        let mut rule = match self.family.into() {
            libc::AF_INET => Rule::ipv4(self.queue as usize),
            libc::AF_INET6 => Rule::ipv6(self.queue as usize),
            other => {
                return Err(invalid(format_args!(
                    "a rule cannot have the family {other}: set AF_INET or AF_INET6"
                )));
            }
        };
        if self.protocol != 0 {
            rule = rule.protocol(protocol(self.protocol.into())?);
        }
        if let Some(address) = self.network(self.source, self.source_prefix)? {
            rule = rule.source(address, self.source_prefix);
        }
        if let Some(address) = self.network(self.destination, self.destination_prefix)? {
            rule = rule.destination(address, self.destination_prefix);
        }
        if self.source_port != 0 {
            rule = rule.source_port(self.source_port);
        }
        if self.destination_port != 0 {
            rule = rule.destination_port(self.destination_port);
        }
        Ok(rule)
    }

    fn network(&self, address: [u8; 16], prefix: u8) -> Result<Option<IpAddr>> {
        let [a, b, c, d, ..] = address;
        match prefix {
            0 if address == [0; 16] => Ok(None),
            0 => Err(invalid("a rule's address has a prefix of 0 bits: set its prefix length")),
            _ if c_int::from(self.family) == libc::AF_INET => Ok(Some([a, b, c, d].into())),
            _ => Ok(Some(address.into())),
        }
    }
}

fn protocol(number: c_int) -> Result<Protocol> {
    match number {
        libc::IPPROTO_TCP => Ok(Protocol::Tcp),
        libc::IPPROTO_UDP => Ok(Protocol::Udp),
        _ => Err(invalid(format_args!(
            "protocol {number} has no flows: give IPPROTO_TCP or IPPROTO_UDP"
        ))),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_port_add_rule(
    port: Handle<enara_port>,
    rule: *const enara_rule,
    size: usize,
    id: Out<u64>,
) -> c_int {
    status(|| {
        // SAFETY: the contract.
        let (rule, id) = (unsafe { read_sized(rule, size, "rule") }?.rule()?, required(id, "id")?);
        id.write(rule_number(port.get()?.0.add_rule(rule)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_port_remove_rule(port: Handle<enara_port>, id: u64) -> c_int {
    status(|| Ok(port.get()?.0.remove_rule(rule_id(id))?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_port_predict_queue(
    port: Handle<enara_port>,
    transport: c_int,
    from: Sockaddr,
    to: Sockaddr,
) -> c_int {
    status(|| {
        let mut flow = Flow::udp(from.get("from")?, to.get("to")?);
        flow.protocol = protocol(transport)?;
        let queue = port.get()?.0.predictor().queue(flow);
        queue.map_err(|error| Failure::new(libc::EOPNOTSUPP, error))
    })
}
