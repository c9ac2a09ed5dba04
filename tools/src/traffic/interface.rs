//! An open port with its IP host and queues, ready for traffic.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use enara::monitor::Monitor;
use enara::net::{Address, Host, Mac};
use enara::{Batch, Port, Queue};

use super::receiver::Receiver;
use super::vlan;
use crate::failure::Failure;
use crate::port::PortArgs;
use crate::record::Record;
use crate::stop::Stop;

/// Nanoseconds between lookups of the next hop, in case its MAC address has changed.
pub const NEXT_HOP_REFRESH: u64 = 1_000_000_000;
/// Enough to keep up with a busy link while waiting for an answer.
const MAX_BURST: usize = 1024;
const POLL_EVERY: Duration = Duration::from_micros(200);

/// An open port, its IP host, its queues and the cores that poll them.
pub struct Interface {
    _monitor: Option<Monitor>,
    pub port: Port,
    pub host: Host,
    pub queues: Vec<Queue>,
    pub cores: Vec<usize>,
    gateways: Vec<IpAddr>,
}

impl Interface {
    /// Brings the port up, and takes all its queues.
    pub fn open(args: &PortArgs) -> Result<Self, Failure> {
        let port = args.open()?;
        Self::new(args, port, args.network()?)
    }

    /// As `open`, but with no IP address, so the host answers nothing.
    pub fn open_unaddressed(args: &PortArgs) -> Result<Self, Failure> {
        Self::new(args, args.open()?, Default::default())
    }

    /// Opens a port that sends to `peers`, and one that receives in their place. Two models with no
    /// wire of their own are joined.
    pub fn open_pair(
        near: &PortArgs,
        far: &PortArgs,
        peers: &[IpAddr],
    ) -> Result<(Self, Self), Failure> {
        let mut addresses = Vec::new();
        let ports = if near.is_unconnected_model() && far.is_unconnected_model() {
            if far.device != near.device && far.device.trim() != "model" {
                return Err(Failure::usage(
                    "both models of a pair are as --device describes: give --receive-on model",
                ));
            }
            // With nothing in between, the far end is the gateway too.
            for gateway in near.network()?.1 {
                addresses.push(Address::new(gateway, 0).map_err(Failure::from_input)?);
            }
            near.open_model_pair()?
        } else if near.is_unconnected_model()
            || far.is_unconnected_model()
            || near.device == far.device
        {
            return Err(Failure::usage(
                "nothing leads from --device to --receive-on: name two devices on a network, or \
                 model for both",
            ));
        } else {
            if !far.is_model() && far.has_address() {
                addresses = far.network()?.0;
            }
            (near.open()?, far.open()?)
        };
        for &peer in peers {
            if addresses.iter().all(|own| own.ip() != peer) {
                addresses.push(Address::new(peer, 0).map_err(Failure::from_input)?);
            }
        }
        let near = Self::new(near, ports.0, near.network()?)?;
        Ok((near, Self::new(far, ports.1, (addresses, Vec::new()))?))
    }

    fn new(
        args: &PortArgs,
        port: Port,
        (addresses, gateways): (Vec<Address>, Vec<IpAddr>),
    ) -> Result<Self, Failure> {
        let host = Host::new(&port, addresses, gateways.clone()).map_err(Failure::from_input)?;
        let queues = (0..port.info().queues).map(|index| port.take_queue(index));
        let queues = queues.collect::<Result<_, _>>()?;
        Ok(Self {
            _monitor: args.monitor(&port),
            port,
            host,
            queues,
            cores: args.cores(),
            gateways,
        })
    }

    pub fn begin_record(&self) -> Record {
        Record::begin_on_port(&self.port, self.cores.clone())
    }

    /// Waits for link-up. A device reports it shortly after bring-up, and drops frames sent before
    /// then.
    pub fn await_up(&self, timeout: Duration, stop: &Stop) -> Result<(), Failure> {
        let start = Instant::now();
        while !self.port.info().link_up && !stop.requested() {
            if start.elapsed() >= timeout {
                return Err(link_down(&self.port));
            }
            thread::sleep(POLL_EVERY);
        }
        Ok(())
    }

    /// Resolves the MAC address of the next hop to `to`. The reply may arrive on any queue.
    pub fn resolve(&mut self, to: IpAddr, timeout: Duration, stop: &Stop) -> Result<Mac, Failure> {
        self.resolve_on(None, to, None, timeout, stop)
    }

    /// As `resolve`, on the VLAN of `tag` if there is one. `far` is our own port that may have to
    /// answer.
    pub fn resolve_on(
        &mut self,
        tag: Option<u16>,
        to: IpAddr,
        mut far: Option<&mut Self>,
        timeout: Duration,
        stop: &Stop,
    ) -> Result<Mac, Failure> {
        // A VLAN has neighbours of its own.
        let (mac, addresses) = (self.host.mac(), self.host.addresses().to_vec());
        let on_vlan = enara_net::Interface::new(mac, addresses, self.gateways.clone())?;
        let start = Instant::now();
        while !stop.requested() {
            let next_hop = match tag.filter(|tag| tag & vlan::ID != 0) {
                Some(tag) => self.try_resolve_tagged(&on_vlan, tag, to),
                None => self.try_resolve(to),
            };
            if let Some(next_hop) = next_hop.map_err(Failure::from_input)? {
                return Ok(next_hop);
            } else if start.elapsed() >= timeout {
                if !self.port.info().link_up {
                    let cause = link_down(&self.port).message;
                    return Err(Failure::new(format!("{to} did not answer, as {cause}")));
                }
                return Err(no_answer(to, timeout));
            }
            if let Some(far) = &mut far {
                let mut receiver = Receiver::new(&far.host, true);
                far.queues.iter_mut().try_for_each(|it| receiver.poll(it, |_| {}).map(drop))?;
            }
            thread::sleep(POLL_EVERY);
        }
        Err(Failure::new(format!("interrupted while waiting for {to} to answer")))
    }

    fn try_resolve(&mut self, to: IpAddr) -> Result<Option<Mac>, enara::Error> {
        let mut batch = Batch::with_capacity(MAX_BURST);
        for queue in &mut self.queues {
            self.host.recv(queue, &mut batch, |_| {})?;
        }
        self.host.try_resolve(&mut self.queues[0], to)
    }

    fn try_resolve_tagged(
        &mut self,
        on_vlan: &enara_net::Interface,
        tag: u16,
        to: IpAddr,
    ) -> Result<Option<Mac>, enara::Error> {
        let [mut batch, mut rest] = [MAX_BURST; 2].map(Batch::with_capacity);
        for queue in &mut self.queues {
            queue.recv(&mut batch)?;
            batch.retain_into(&mut rest, |packet| {
                vlan::tag_of(packet).is_some_and(|theirs| (theirs ^ tag) & vlan::ID == 0)
                    && vlan::answer(packet, |packet| on_vlan.answer(packet))
            });
            queue.send(&mut batch)?;
            queue.recycle(&mut batch);
            self.host.serve(queue, &mut rest)?;
        }
        let (route, queue) = (on_vlan.route(to)?, &mut self.queues[0]);
        let (next_hop, is_due) = on_vlan.look_up(&route, Instant::now());
        queue.alloc_batch(&mut batch, is_due.into());
        if let Some(packet) = batch.first_mut()
            && on_vlan.solicit(packet, &route).is_some()
            && vlan::push(packet, tag)
        {
            queue.send(&mut batch)?;
        }
        queue.recycle(&mut batch);
        Ok(next_hop)
    }
}

pub fn no_answer(to: IpAddr, timeout: Duration) -> Failure {
    Failure::new(format!(
        "{to}, or the gateway to it, did not answer ARP or neighbour discovery within {timeout:?}: \
         check that it is up, and check --address and --gateway"
    ))
}

pub fn link_down(port: &Port) -> Failure {
    let name = port.info().name;
    Failure::new(format!("the link of {name} is down: check that it is up at both ends"))
}
