//! The client of `bw` and `lat`: repeats one operation against a server and checks the results.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use enara_rdma::{
    Buffer, Capability, Completion, Connection, Endpoint, Event, Frozen, Operation, Payload, Qp,
    QpOptions, Refused, RemoteRegion, Request, RequestId, Transport,
};

use super::params::{Op, TestParams};
use super::setup::next_event;
use crate::failure::Failure;
use crate::histogram::RoundTrips;
use crate::measure::{pattern, printable};
use crate::stop::Stop;

/// Maximum outstanding completions for each operation in flight. An echo can overtake the
/// acknowledgement of its message.
const COMPLETIONS_PER_OP: usize = 4;

/// A path slower than this many bytes a second is treated as stalled.
const MIN_RATE: f64 = 1e6;

pub struct Plan {
    pub to: SocketAddr,
    pub params: TestParams,
    pub verify: bool,
    pub count: u64,
    pub duration: Duration,
    pub timeout: Duration,
    pub options: QpOptions,
}

/// The results of a run, complete or not.
#[derive(Default)]
pub struct Measured {
    pub completed: u64,
    pub time: Duration,
    /// Recorded only at depth 1.
    pub round_trips: RoundTrips,
    pub connection: Option<Connection>,
}

pub fn run(
    endpoint: &mut Endpoint,
    plan: &Plan,
    stop: &Stop,
    measured: &mut Measured,
) -> Result<(), Failure> {
    let TestParams { size, depth, .. } = plan.params;
    let filler = endpoint.alloc(size)?.freeze();
    let recv_buffers = if plan.result_has_data() { depth } else { 0 };
    let recv_buffers = (0..recv_buffers).map(|_| endpoint.alloc(size)).collect::<Result<_, _>>()?;
    let Some((qp, region)) = connect(endpoint, plan, stop)? else { return Ok(()) };
    measured.connection = endpoint.connection(qp);
    let start = Instant::now();
    let mut client = Client {
        unconfirmed: measured.connection.as_ref().is_some_and(is_iwarp)
            && matches!(plan.last_step(), Operation::Send | Operation::Write),
        confirmation: None,
        endpoint,
        plan,
        qp,
        region,
        filler,
        recv_buffers,
        started: 0,
        outstanding: 0,
        posted: start,
        measured,
    };
    let outcome = client.repeat(start, stop);
    measured.time = start.elapsed();
    outcome
}

/// `None` if a signal came first.
fn connect(
    endpoint: &mut Endpoint,
    plan: &Plan,
    stop: &Stop,
) -> Result<Option<(Qp, RemoteRegion)>, Failure> {
    let Plan { to, params, .. } = plan;
    let options = plan.options.clone();
    let options =
        options.send_depth(COMPLETIONS_PER_OP * params.depth + 1).receive_depth(params.depth);
    endpoint.connect(*to, &options, &params.to_bytes()).map_err(Failure::from_input)?;
    while !stop.requested() {
        match next_event(endpoint)? {
            Some(Event::Connected { qp, data, .. }) => {
                let region = RemoteRegion::from_bytes(&data).map_err(|_| {
                    Failure::new(format!(
                        "{to} is not `enara rdma serve`: start that, or check --to"
                    ))
                })?;
                return Ok(Some((qp, region)));
            }
            Some(Event::Closed { reason, data, .. }) => {
                let said = printable(&data);
                let why = if said.is_empty() { describe(reason) } else { said };
                return Err(Failure::new(format!("cannot connect to {to}: {why}")));
            }
            _ => {}
        }
    }
    Ok(None)
}

/// Whether the connection is iWARP, in software or on a card. iWARP completes a send or write when
/// TCP accepts it, before the peer has it.
fn is_iwarp(Connection { capabilities, .. }: &Connection) -> bool {
    capabilities.transport == Transport::Tcp || !capabilities.has(Capability::ReceiverRetry)
}

fn describe(reason: Option<enara_rdma::Failure>) -> String {
    reason.unwrap_or(enara_rdma::Failure::Disconnected).to_string()
}

impl Plan {
    /// The completion that ends an operation. A write is verified by reading it back.
    fn last_step(&self) -> Operation {
        match self.params.op {
            Op::Send if self.params.echo => Operation::Receive,
            Op::Send => Operation::Send,
            Op::Write if !self.verify => Operation::Write,
            Op::Write | Op::Read => Operation::Read,
            Op::FetchAdd | Op::CmpSwap => Operation::Atomic,
        }
    }

    fn result_has_data(&self) -> bool {
        matches!(self.last_step(), Operation::Receive | Operation::Read)
    }
}

struct Client<'a> {
    endpoint: &'a mut Endpoint,
    plan: &'a Plan,
    qp: Qp,
    region: RemoteRegion,
    /// The payload when there is no `--verify`.
    filler: Frozen,
    /// Free buffers for returned data, one for each operation that can start.
    recv_buffers: Vec<Buffer>,
    started: u64,
    /// Outstanding completions.
    outstanding: usize,
    /// Whether completions do not prove delivery, so that a read must confirm it.
    unconfirmed: bool,
    /// The confirming read, while it is in flight.
    confirmation: Option<RequestId>,
    /// When the latest operation was posted.
    posted: Instant,
    measured: &'a mut Measured,
}

impl Client<'_> {
    fn repeat(&mut self, start: Instant, stop: &Stop) -> Result<(), Failure> {
        let Plan { count, duration, timeout, .. } = *self.plan;
        let (mut last_rx, mut confirmed) =
            ((start, 0), self.plan.params.depth == 1 || !self.unconfirmed);
        // Separate limit for a peer that acknowledges every packet but completes no operation.
        let TestParams { size, depth, .. } = self.plan.params;
        let longest = 2 * timeout + Duration::from_secs_f64((size * depth) as f64 / MIN_RATE);
        let mut last_completion = (Duration::ZERO, 0);
        while !stop.requested() {
            let elapsed = start.elapsed();
            if self.measured.completed != last_completion.1 {
                last_completion = (elapsed, self.measured.completed);
            } else if elapsed - last_completion.0 > longest {
                return Err(Failure::new(format!(
                    "{} answers, but has finished no operation for {longest:.0?}: check the server",
                    self.plan.to
                )));
            }
            let wanted = if elapsed < duration { count } else { self.started };
            if self.measured.completed == wanted && self.confirmation.is_none() {
                if std::mem::replace(&mut confirmed, true) {
                    break;
                }
                self.confirm()?;
            }
            while self.started < wanted && self.has_room() {
                self.start_one()?;
            }
            match next_event(self.endpoint)? {
                Some(Event::Completed(done)) => self.take(done)?,
                Some(Event::Closed { reason, .. }) => return Err(self.lost(reason)),
                // While only an echo is awaited, the endpoint has no request to time out, so check
                // here.
                _ => match self.endpoint.stats().rx_packets + self.measured.completed {
                    received if received != last_rx.1 => last_rx = (Instant::now(), received),
                    _ if last_rx.0.elapsed() < timeout => {}
                    _ => return Err(self.lost(Some(enara_rdma::Failure::TimedOut))),
                },
            }
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        let depth = self.plan.params.depth;
        self.started - self.measured.completed < depth as u64
            && self.outstanding < COMPLETIONS_PER_OP * depth
    }

    fn start_one(&mut self) -> Result<(), Failure> {
        let (TestParams { op, size, depth, .. }, nth) = (self.plan.params, self.started);
        let (payload, mut recv_buffer) = (self.payload()?, self.recv_buffers.pop());
        if self.plan.verify
            && let Some(buffer) = &mut recv_buffer
        {
            buffer.fill(0);
        }
        let (region, offset) = (self.region, nth % depth as u64 * size as u64);
        let slot = || region.slice(offset..offset + size as u64);
        if depth == 1 {
            self.posted = Instant::now();
        }
        let request = match op {
            Op::Send => Some(Request::send(payload)),
            Op::Write => Some(Request::write(payload, slot()?)),
            Op::Read => None,
            Op::FetchAdd => Some(Request::fetch_add(region, 1)),
            Op::CmpSwap => Some(Request::compare_swap(region, nth, nth + 1)),
        };
        if let Some(recv_buffer) = recv_buffer.take_if(|_| op == Op::Send) {
            let posted = self.endpoint.post_receive(self.qp, recv_buffer);
            self.track(posted)?;
        }
        let read = recv_buffer
            .map(|recv_buffer| slot().map(|slot| Request::read(recv_buffer, slot)))
            .transpose()?;
        for request in [request, read].into_iter().flatten() {
            let posted = self.endpoint.post(self.qp, request);
            self.track(posted)?;
        }
        self.started += 1;
        if self.unconfirmed && depth == 1 { self.confirm() } else { Ok(()) }
    }

    fn confirm(&mut self) -> Result<(), Failure> {
        let posted = self.endpoint.post(self.qp, Request::read((), self.region));
        self.track(posted).map(|id| self.confirmation = id)
    }

    fn track(&mut self, posted: Result<RequestId, Refused>) -> Result<Option<RequestId>, Failure> {
        match posted {
            // A `Closed` event with the reason will follow.
            Err(refused) if refused.reason() == enara_rdma::Refusal::Closed => Ok(None),
            posted => Ok(Some(posted.inspect(|_| self.outstanding += 1)?)),
        }
    }

    fn payload(&mut self) -> Result<Payload, Failure> {
        if !matches!(self.plan.params.op, Op::Send | Op::Write) {
            return Ok(Payload::None);
        } else if !self.plan.verify {
            return Ok(self.filler.clone().into());
        }
        let mut buffer = self.endpoint.alloc(self.plan.params.size)?;
        pattern::fill(&mut buffer, self.started);
        Ok(buffer.into())
    }

    fn take(&mut self, done: Completion) -> Result<(), Failure> {
        self.outstanding -= 1;
        let confirms = self.confirmation.take_if(|id| *id == done.id() && done.outcome().is_ok());
        let is_last = match self.unconfirmed && self.plan.params.depth == 1 {
            true => confirms.is_some(),
            false => done.operation() == self.plan.last_step(),
        };
        // An error closes the queue pair, and the `Closed` event reports the first cause.
        if done.outcome().is_err() || !is_last {
            return Ok(());
        } else if self.plan.params.depth == 1 {
            self.measured.round_trips.record(self.posted.elapsed().as_nanos() as u64);
        }
        let (found, len) = (done.found(), done.byte_len());
        let recv_buffer = done.into_buffer().filter(|_| self.plan.result_has_data());
        if self.plan.verify {
            let nth = self.measured.completed;
            check(
                self.plan.params,
                nth,
                found,
                recv_buffer.as_ref().map(|recv_buffer| &recv_buffer[..len]),
            )
            .map_err(|flaw| Failure::new(format!("operation {nth} failed verification: {flaw}")))?;
        }
        self.recv_buffers.extend(recv_buffer);
        self.measured.completed += 1;
        Ok(())
    }

    fn lost(&self, reason: Option<enara_rdma::Failure>) -> Failure {
        Failure::new(format!("the connection to {} ended: {}", self.plan.to, describe(reason)))
    }
}

/// Each atomic adds one to a word that started as zero.
fn check(
    params: TestParams,
    nth: u64,
    found: Option<u64>,
    data: Option<&[u8]>,
) -> Result<(), String> {
    let message = if params.op == Op::Read { nth % params.depth as u64 } else { nth };
    match (found, data) {
        (Some(found), _) if found == nth => Ok(()),
        (Some(found), _) => Err(format!("it found {found}, not {nth}")),
        (None, Some(data)) if data.len() == params.size => pattern::first_difference(data, message)
            .map_or(Ok(()), |at| Err(format!("byte {at} is wrong"))),
        (None, data) => Err(format!("{} bytes came back", data.map_or(0, <[u8]>::len))),
    }
}
