//! Streams on a port: resolves their next hops, and divides them among the queues.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use enara::net::Host;
use enara::{Batch, Port, Queue};
use enara_generator::{FlowTable, Generator, Marking};
use etherparse::PacketBuilder;

use super::Interface;
use super::interval_log::IntervalLog;
use super::outcome::{Outcome, OwnDrops};
use super::queue_task::{Lane, QueueTask};
use super::receipt::Courier;
use super::receiver::Receiver;
use super::rx_stats::RxStats;
use super::schedule::{Plan, Schedule};
use super::streams::Stream;
use super::streams::spec::Span;
use super::vlan;
use crate::failure::Failure;
use crate::pcap::writer::Capture;
use crate::record::allowances;
use crate::stop::Stop;

/// The port that sends, and the one that receives if that is another.
pub struct Ports {
    pub near: Interface,
    pub far: Option<Interface>,
}

/// One run of some streams.
pub struct Load<'a> {
    pub streams: &'a [Stream],
    /// One for each stream.
    pub plans: &'a [Plan],
    /// The first stream's run id. The others' follow it.
    pub first_run: u16,
    pub capture: Option<&'a Capture>,
}

impl Ports {
    /// Fills in the stream's source address and next hop.
    pub fn resolve(
        &mut self,
        stream: &mut Stream,
        timeout: Duration,
        stop: &Stop,
    ) -> Result<(), Failure> {
        let (to, host) = (stream.to.first, &self.near.host);
        if stream.spec.from.is_none() {
            let source = if to.is_multicast() {
                host.multicast_template(0, (to, 0).into(), 1).map(|it| it.source().ip())
            } else {
                // A given MAC address needs no route.
                let own = host.addresses().iter().map(|own| own.ip());
                let mut own =
                    own.filter(|own| !stream.is_routed() && own.is_ipv4() == to.is_ipv4());
                host.source(to).or_else(|error| own.next().ok_or(error))
            };
            stream.from = Span::one(source.map_err(Failure::from_input)?);
        }
        if stream.is_routed() {
            let (tag, far) = (stream.marking.tag, self.far.as_mut());
            stream.next_hop = self.near.resolve_on(tag, to, far, timeout, stop)?;
        } else {
            self.near.await_up(timeout, stop)?;
        }
        if let Some(Interface { host, queues, .. }) =
            self.far.as_mut().filter(|_| to.is_multicast())
        {
            for mut index in 0..stream.to.len {
                // The port may get a group's frames even if it cannot join.
                if let Err(error) = host.join(&mut queues[0], stream.to.pick(&mut index)) {
                    tracing::warn!("--receive-on has not joined every group: {error}");
                    break;
                }
            }
        }
        Ok(())
    }

    pub fn each(&self) -> impl Iterator<Item = &Port> {
        [&self.near].into_iter().chain(&self.far).map(|interface| &interface.port)
    }

    /// Since the ports were opened.
    pub fn own_drops(&self) -> OwnDrops {
        let mut drops = OwnDrops::default();
        for stats in self.each().map(Port::stats) {
            drops.dropped_by_allowance += allowances(&stats).map(|it| it.1).sum::<u64>();
            drops.dropped_by_receiver += stats.device.rx_drops + stats.device.rx_overruns;
        }
        drops
    }

    pub fn tasks<'a>(
        &'a mut self,
        load: &Load<'a>,
        mut log: Option<&mut IntervalLog>,
    ) -> Result<Vec<QueueTask<'a>>, Failure> {
        let (near, counts) = (&mut self.near, self.far.is_none());
        let mut tasks =
            load.tasks(&near.host, &mut near.queues, true, counts, log.as_deref_mut())?;
        if let Some(far) = &mut self.far {
            tasks.extend(load.tasks(&far.host, &mut far.queues, false, true, log)?);
        }
        Ok(tasks)
    }

    pub fn courier<'a>(&'a mut self, streams: &'a [Stream]) -> impl Courier + 'a {
        let receiver = Receiver::new(&self.near.host, true);
        PortCourier { queues: &mut self.near.queues, receiver, streams }
    }
}

impl<'a> Load<'a> {
    /// The tasks of a port that `sends` the streams, `counts` what arrives of them, or both.
    pub fn tasks(
        &self,
        host: &Host,
        queues: &'a mut [Queue],
        sends: bool,
        counts: bool,
        mut log: Option<&mut IntervalLog>,
    ) -> Result<Vec<QueueTask<'a>>, Failure> {
        let is_foreign = |it: &Stream| it.marking.tag.is_some() || it.spec.from.is_some();
        let (promiscuous, parts) = (!sends || self.streams.iter().any(is_foreign), queues.len());
        let task = |(part, queue)| {
            let streams = (0..self.streams.len()).filter(|_| sends);
            let lanes =
                streams.filter_map(|stream| self.lane(host, stream, part, parts).transpose());
            let rx_stats = self.streams.iter().enumerate().filter(|_| counts).map(|(index, it)| {
                RxStats::new(&it.flow_numbers(), log.as_mut().map(|log| log.recorder(index)))
            });
            let (lanes, rx_stats) = (lanes.collect::<Result<_, _>>()?, rx_stats.collect());
            let receiver = Receiver::new(host, promiscuous);
            Ok(QueueTask::new(queue, receiver, lanes, rx_stats, self.first_run, self.capture))
        };
        queues.iter_mut().enumerate().map(task).collect()
    }

    /// Each flow has one sender, so its frames are sent in order. So has each burst.
    fn lane(
        &self,
        host: &Host,
        index: usize,
        part: usize,
        parts: usize,
    ) -> Result<Option<Lane>, Failure> {
        let (stream, plan) = (&self.streams[index], self.plans[index]);
        // Streams with few flows start on different queues.
        let part = ((part + parts - index % parts) % parts) as u64;
        let (all, parts) = (stream.flows(), if plan.burst.is_some() { 1 } else { parts as u64 });
        let [first, end] = [part, part + 1].map(|part| (all * part).div_ceil(parts).min(all));
        if first == end {
            return Ok(None);
        }
        let Stream { sizes, marking, next_hop, .. } = stream;
        let number = |flow: u64| stream.flow_numbers().start() + flow as u16;
        let (run, to) = (self.first_run.wrapping_add(index as u16), stream.flow(0)[1]);
        let generator = if stream.is_plain() {
            let template = host.udp_template(0, to, *next_hop)?;
            Generator::new(template, &sizes.0, number(first)..=number(end - 1), run)
        } else {
            let flows: Vec<_> = (first..end).map(|flow| stream.flow(flow)).collect();
            let table = FlowTable::new(host.mac(), *next_hop, *marking, number(first), &flows);
            Generator::of_table(table, &sizes.0, run)
        };
        Ok(Some(Lane {
            stream: index,
            generator,
            schedule: Schedule::new(plan.share(first, end, all)),
            mean_size: sizes.mean(),
            sent: 0,
            to: (stream.is_routed() && marking.tag.is_none()).then_some(to),
        }))
    }

    /// Each stream's results, from tasks that ended at `time`.
    pub fn outcomes(
        &self,
        tasks: Vec<QueueTask<'_>>,
        mut log: Option<&mut IntervalLog>,
        time: Duration,
    ) -> Vec<Outcome> {
        let mut outcomes: Vec<_> = self.streams.iter().map(|_| Outcome::default()).collect();
        for task in tasks {
            for Lane { stream, sent, schedule, .. } in task.lanes {
                let bytes = self.streams[stream].sizes.total(sent);
                outcomes[stream].add_lane(sent, bytes, &schedule);
            }
            for (outcome, stats) in outcomes.iter_mut().zip(task.rx_stats) {
                stats.finish(&mut outcome.replies, log.as_deref_mut(), time);
            }
        }
        outcomes
    }
}

struct PortCourier<'a> {
    queues: &'a mut [Queue],
    receiver: Receiver,
    streams: &'a [Stream],
}

impl Courier for PortCourier<'_> {
    fn send(&mut self, stream: usize, question: &[u8]) -> Result<(), Failure> {
        let (stream, queue) = (&self.streams[stream], &mut self.queues[0]);
        let ([from, to], Marking { tag, ttl, .. }) = (stream.flow(0), stream.marking);
        let next_hop = match to.ip().is_multicast() {
            true => enara_net::Interface::group_mac(to.ip()).unwrap_or([0xff; 6]),
            false => stream.next_hop,
        };
        let link = PacketBuilder::ethernet2(self.receiver.host.mac(), next_hop);
        let ipv6 = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let network = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), ttl),
            _ => link.ipv6(ipv6(from), ipv6(to), ttl),
        };
        let (mut frame, mut batch) = (Vec::new(), Batch::new());
        network.udp(from.port(), to.port()).write(&mut frame, question)?;
        // A question that cannot be sent now is asked again.
        queue.alloc_batch(&mut batch, 1);
        if let Some(packet) = batch.first_mut() {
            packet.extend_from_slice(&frame)?;
            if tag.is_none_or(|tag| vlan::push(packet, tag)) {
                queue.send(&mut batch)?;
            }
        }
        queue.recycle(&mut batch);
        Ok(())
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(&[u8])) -> Result<(), Failure> {
        self.queues.iter_mut().try_for_each(|it| self.receiver.poll(it, &mut *deliver).map(drop))
    }
}
