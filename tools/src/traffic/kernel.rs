//! `--kernel`: the same streams and schedule, on a busy-polled UDP socket for each flow.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use enara_base::settings::MAX_MTU;
use enara_generator::{Marking, Stamp};
use rustix::io::Errno;
use rustix::net::sockopt;

use super::interval_log::IntervalLog;
use super::outcome::Outcome;
use super::receipt::{Courier, Receipt};
use super::rx_stats::RxStats;
use super::schedule::{Plan, Schedule};
use super::streams::Stream;
use super::workers::{Progress, Task};
use crate::failure::Failure;

/// The kernel fragments what its interface cannot carry, so only an ENA's own limit applies.
pub const MTU: usize = MAX_MTU;
/// Well within the usual limit of 1,024 descriptors.
const MAX_SOCKETS: u64 = 512;
/// The kernel cuts this down to `net.core.rmem_max`.
pub const RECEIVE_BUFFER: usize = 8 << 20;
const MAX_TX_BURST: usize = 32;
const MAX_RX_BURST: usize = 256;

/// Each stream's sockets.
pub struct Sockets(Vec<Vec<UdpSocket>>);

impl Sockets {
    pub fn open(streams: &[Stream]) -> Result<Self, Failure> {
        let mut flows = 0;
        let sockets = streams.iter().map(|stream| {
            flows += stream.flows();
            if stream.marking.tag.is_some() || stream.spec.mac.is_some() {
                let why = "the kernel chooses the VLAN and the next hop: leave out vlan, priority \
                           and mac, or --kernel";
                return Err(stream.refuse("vlan", why));
            } else if flows > MAX_SOCKETS {
                let why = format!("--kernel has a socket for each flow: give up to {MAX_SOCKETS}");
                return Err(stream.refuse("flows", why));
            }
            let open = |flow| {
                let [mut from, to] = stream.flow(flow);
                if stream.spec.from_port.is_none() {
                    from.set_port(0);
                }
                open(from, to, stream.marking).map_err(|error| {
                    let why = format!("the kernel cannot send from {from} to {to}: {error}");
                    stream.spec.blame("from", Failure::new(why))
                })
            };
            (0..stream.flows()).map(open).collect()
        });
        sockets.collect::<Result<_, _>>().map(Self)
    }

    /// Divides each stream's flows among `cores` tasks, each with one schedule, so that flows take
    /// turns. A stream in bursts has one task. `first_run` is the first stream's run id.
    pub fn tasks<'a>(
        &'a self,
        streams: &'a [Stream],
        plans: &[Plan],
        first_run: u16,
        cores: usize,
        mut log: Option<&mut IntervalLog>,
    ) -> Vec<SocketTask<'a>> {
        let mut tasks = Vec::new();
        for (index, (stream, sockets)) in streams.iter().zip(&self.0).enumerate() {
            let (plan, all) = (plans[index], stream.flows());
            let parts = if plan.burst.is_some() { 1 } else { all.min(cores as u64) };
            for part in 0..parts {
                let [first, end] = [part, part + 1].map(|part| all * part / parts);
                let recorder = log.as_mut().map(|log| log.recorder(index));
                tasks.push(SocketTask {
                    sockets: &sockets[first as usize..end as usize],
                    stream,
                    index,
                    to: (first..end).map(|flow| stream.flow(flow)[1]).collect(),
                    payload: vec![0; MTU],
                    run: first_run.wrapping_add(index as u16),
                    schedule: Schedule::new(plan.share(first, end, all)),
                    rx_stats: RxStats::new(&(0..=(end - first - 1) as u16), recorder),
                    is_blocked: false,
                    sent: 0,
                    bytes: 0,
                });
            }
        }
        tasks
    }

    /// Each stream's results, from tasks that ended at `time`.
    pub fn outcomes(
        &self,
        tasks: Vec<SocketTask<'_>>,
        mut log: Option<&mut IntervalLog>,
        time: Duration,
    ) -> Vec<Outcome> {
        let mut outcomes: Vec<_> = self.0.iter().map(|_| Outcome::default()).collect();
        for SocketTask { index, sent, bytes, schedule, rx_stats, .. } in tasks {
            outcomes[index].add_lane(sent, bytes, &schedule);
            rx_stats.finish(&mut outcomes[index].replies, log.as_deref_mut(), time);
        }
        outcomes
    }

    pub fn courier<'a>(&'a self, streams: &'a [Stream]) -> impl Courier + 'a {
        SocketCourier { sockets: self, streams }
    }
}

fn open(from: SocketAddr, to: SocketAddr, marking: Marking) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(from)?;
    if to.is_ipv4() {
        sockopt::set_ip_tos(&socket, marking.dscp << 2)?;
        socket.set_ttl(marking.ttl.into())?;
        socket.set_multicast_ttl_v4(marking.ttl.into())?;
    } else {
        sockopt::set_ipv6_tclass(&socket, u32::from(marking.dscp) << 2)?;
        sockopt::set_ipv6_unicast_hops(&socket, Some(marking.ttl))?;
        sockopt::set_ipv6_multicast_hops(&socket, marking.ttl.into())?;
    }
    sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER)?;
    // A group's members answer from their own addresses.
    if !to.ip().is_multicast() {
        socket.connect(to)?;
    }
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn send(socket: &UdpSocket, payload: &[u8], to: SocketAddr) -> io::Result<usize> {
    if to.ip().is_multicast() { socket.send_to(payload, to) } else { socket.send(payload) }
}

#[repr(align(128))]
pub struct SocketTask<'a> {
    /// One for each of the task's flows.
    sockets: &'a [UdpSocket],
    stream: &'a Stream,
    index: usize,
    /// Each socket's destination.
    to: Vec<SocketAddr>,
    /// A stamp followed by zeros.
    payload: Vec<u8>,
    run: u16,
    schedule: Schedule,
    rx_stats: RxStats,
    is_blocked: bool,
    sent: u64,
    bytes: u64,
}

impl SocketTask<'_> {
    fn next_flow(&self) -> usize {
        (self.sent % self.sockets.len() as u64) as usize
    }

    fn send(&mut self, now: u64, may_send: bool) -> io::Result<()> {
        self.is_blocked = false;
        if !may_send || self.schedule.is_exhausted() || self.schedule.is_overdue(now) {
            self.schedule.close(now);
            return Ok(());
        }
        let (burst, sizes) = (self.schedule.due(now, MAX_TX_BURST), &self.stream.sizes.0);
        for nth in 0..burst.count as u64 {
            let due = burst.due + nth * burst.gap;
            let (flow, sequence) = (self.next_flow(), self.sent / self.sockets.len() as u64);
            let stamp = Stamp { flow: flow as u16, sequence, run: self.run, due };
            let size = sizes[self.sent as usize % sizes.len()];
            self.payload[..Stamp::LEN].copy_from_slice(&stamp.to_bytes());
            self.is_blocked = true; // Until the kernel has taken it.
            let len = usize::from(size) - self.stream.framing.overhead();
            send(&self.sockets[flow], &self.payload[..len], self.to[flow])?;
            self.is_blocked = false;
            self.schedule.take(1);
            self.sent += 1;
            self.bytes += u64::from(size);
        }
        Ok(())
    }

    /// Only the stamp is copied out.
    fn receive(&mut self, flow: usize, clock: &impl Fn() -> u64) -> io::Result<()> {
        if let Some(recorder) = &mut self.rx_stats.recorder {
            recorder.tick(clock());
        }
        let mut stamp = [0; Stamp::LEN];
        for _ in 0..MAX_RX_BURST {
            let len = self.sockets[flow].recv(&mut stamp)?;
            if let Some(stamp) = Stamp::read(&stamp[..len]).filter(|it| it.run == self.run) {
                self.rx_stats.count(stamp, clock());
            }
        }
        Ok(())
    }
}

impl Task for SocketTask<'_> {
    fn poll(&mut self, clock: &impl Fn() -> u64, may_send: bool) -> Result<(), Failure> {
        for flow in 0..self.sockets.len() {
            let sent = if self.schedule.is_open() { self.send(clock(), may_send) } else { Ok(()) };
            let received = self.receive(flow, clock);
            for (result, flow) in [(sent, self.next_flow()), (received, flow)] {
                if let Some(error) = result.err().filter(|error| !is_transient(error)) {
                    return Err(explain(self.to[flow], &error));
                }
            }
        }
        Ok(())
    }

    fn progress(&self) -> Progress {
        let (received, sending) = (self.rx_stats.replies.received, self.schedule.is_open());
        Progress { sent: self.sent, bytes: self.bytes, received, sending, blocked: self.is_blocked }
    }
}

struct SocketCourier<'a> {
    sockets: &'a Sockets,
    streams: &'a [Stream],
}

/// An error only means that there is no answer.
impl Courier for SocketCourier<'_> {
    fn send(&mut self, stream: usize, question: &[u8]) -> Result<(), Failure> {
        let _ = send(&self.sockets.0[stream][0], question, self.streams[stream].flow(0)[1]);
        Ok(())
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(&[u8])) -> Result<(), Failure> {
        let mut payload = [0; Receipt::LEN];
        for sockets in &self.sockets.0 {
            for _ in 0..MAX_RX_BURST {
                let Ok(len) = sockets[0].recv(&mut payload) else { break };
                deliver(&payload[..len]);
            }
        }
        Ok(())
    }
}

pub fn is_transient(error: &io::Error) -> bool {
    error.kind() == ErrorKind::WouldBlock || Errno::from_io_error(error) == Some(Errno::NOBUFS)
}

fn explain(to: SocketAddr, error: &io::Error) -> Failure {
    Failure::new(match error.kind() {
        ErrorKind::ConnectionRefused => {
            format!("the peer has nothing on {to}: run `enara echo --kernel --listen {to}` there")
        }
        _ => format!("the kernel cannot reach {to}: {error}"),
    })
}
