//! The server for `bw` and `lat`. It only registers memory and echoes; the clients verify the data.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use enara_rdma::{
    Completion, Domain, Endpoint, Event, Incoming, Operation, Qp, QpOptions, Refused, RemoteRegion,
    Request, Rights,
};

use super::params::{Op, TestParams};
use super::setup::EndpointArgs;
use super::setup::next_event;
use crate::failure::Failure;
use crate::measure::{ClientCounts, pattern};
use crate::units;

#[derive(Clone, Copy, clap::Args)]
pub struct Limits {
    /// Maximum number of clients at once
    #[arg(long, value_name = "N", default_value = "64", value_parser = units::count::<usize>)]
    pub max_clients: usize,

    /// Maximum memory that one client may request
    #[arg(long, value_name = "BYTES", default_value = "256MiB", value_parser = units::count::<usize>)]
    pub max_client_memory: usize,
}

pub struct Server<'a> {
    endpoint: &'a mut Endpoint,
    limits: Limits,
    options: QpOptions,
    timeout: Duration,
    clients: HashMap<Qp, Client>,
    /// Called when a client connects, is refused or disconnects.
    log: fn(String),
    pub counts: ClientCounts,
}

struct Client {
    peer: SocketAddr,
    echo: bool,
    /// Whether a probe is unanswered.
    probed: bool,
    /// Registered for the lifetime of the client, and accessible only to that client.
    _memory: Memory,
}

enum Memory {
    Open { _region: enara_rdma::Region },
    ReadOnly { _exposure: enara_rdma::Exposure },
}

impl<'a> Server<'a> {
    pub fn new(
        endpoint: &'a mut Endpoint,
        limits: Limits,
        setup: &EndpointArgs,
        log: fn(String),
    ) -> Self {
        Self {
            endpoint,
            limits,
            options: setup.qp_options(),
            timeout: setup.timeout,
            clients: HashMap::new(),
            log,
            counts: ClientCounts::default(),
        }
    }

    pub fn serve_until(&mut self, is_over: impl Fn() -> bool) -> Result<(), Failure> {
        let mut probed = Instant::now();
        while !is_over() {
            match next_event(self.endpoint)? {
                Some(Event::Completed(done)) => self.on_completion(done),
                Some(Event::Incoming(incoming)) => self.on_incoming(incoming),
                Some(Event::Closed { qp, reason, .. }) => self.on_closed(qp, reason),
                _ => {}
            }
            if probed.elapsed() >= self.timeout / 2 {
                self.probe();
                probed = Instant::now();
            }
        }
        Ok(())
    }

    fn on_incoming(&mut self, incoming: Incoming) {
        let peer = incoming.peer();
        let prepared =
            self.validate(&incoming).and_then(|params| Ok((params, self.prepare(params)?)));
        let outcome = match prepared {
            Ok((params, resources)) => self.admit(incoming, params, resources).map(|()| params),
            Err(refusal) => {
                let text = refusal.message.as_bytes();
                let text = &text[..text.len().min(enara_rdma_proto::cm::REJECT_DATA)];
                let _ = self.endpoint.reject(incoming, text); // It may have stopped waiting.
                Err(refusal)
            }
        };
        (self.log)(match outcome {
            Ok(TestParams { op, size, .. }) => {
                self.counts.clients += 1;
                format!("{peer} connected for {} of {size} bytes", op.plural())
            }
            Err(Failure { message, .. }) => {
                self.counts.refused += 1;
                format!("{peer} was refused: {message}")
            }
        });
    }

    fn validate(&self, incoming: &Incoming) -> Result<TestParams, Failure> {
        let params = TestParams::from_bytes(incoming.data()).map_err(Failure::new)?;
        let Limits { max_clients, max_client_memory } = self.limits;
        if self.clients.len() >= max_clients {
            Err(Failure::new(ClientCounts::full(max_clients)))
        } else if params.memory() > max_client_memory {
            Err(Failure::new(format!(
                "the run needs {} bytes of the server's memory: lower --size or --depth, or raise its --max-client-memory",
                params.memory()
            )))
        } else {
            Ok(params)
        }
    }

    fn prepare(&mut self, params: TestParams) -> Result<ClientResources, Failure> {
        let (domain, mut buffer) = (Domain::unique(), self.endpoint.alloc(params.region())?);
        let receives = (0..params.receives()).map(|_| self.endpoint.alloc(params.size));
        let receives = receives.collect::<Result<_, _>>()?;
        let (remote, memory) = if params.op == Op::Read {
            for (slot, bytes) in (0..).zip(buffer.chunks_mut(params.size.max(1))) {
                pattern::fill(bytes, slot);
            }
            let exposure = self.endpoint.expose(domain, buffer.freeze())?;
            (exposure.remote(), Memory::ReadOnly { _exposure: exposure })
        } else {
            let rights = Rights::READ | Rights::WRITE | Rights::ATOMIC;
            let region = self.endpoint.register(domain, buffer, rights)?;
            (region.remote(), Memory::Open { _region: region })
        };
        Ok(ClientResources { domain, remote, memory, receives })
    }

    fn admit(
        &mut self,
        incoming: Incoming,
        params: TestParams,
        resources: ClientResources,
    ) -> Result<(), Failure> {
        let (peer, depth) = (incoming.peer(), params.receives() + 1);
        let options = self.options.clone().domain(resources.domain);
        let options = options.send_depth(depth).receive_depth(depth);
        let qp = self.endpoint.accept(incoming, &options, &resources.remote.to_bytes())?;
        self.clients.insert(
            qp,
            Client { peer, echo: params.echo, probed: false, _memory: resources.memory },
        );
        for buffer in resources.receives {
            let posted = self.endpoint.post_receive(qp, buffer);
            close_if_refused(self.endpoint, qp, posted);
        }
        self.endpoint.flush()?; // The client is told before the log says so.
        Ok(())
    }

    /// Each buffer cycles: it is received into, echoed if requested, and posted again.
    fn on_completion(&mut self, done: Completion) {
        let qp = done.qp().filter(|_| done.outcome().is_ok());
        let Some((qp, client)) = qp.and_then(|qp| Some((qp, self.clients.get_mut(&qp)?))) else {
            return;
        };
        let posted = match (done.operation(), done.into_buffer()) {
            (Operation::Receive, Some(buffer)) if client.echo => {
                self.endpoint.post(qp, Request::send(buffer))
            }
            (_, Some(buffer)) => self.endpoint.post_receive(qp, buffer),
            (_, None) => {
                client.probed = false;
                return;
            }
        };
        close_if_refused(self.endpoint, qp, posted);
    }

    /// Detects clients that were killed. A zero-length write needs no rkey, and times out if the
    /// client is gone.
    fn probe(&mut self) {
        for (&qp, client) in &mut self.clients {
            let nothing = Request::write((), RemoteRegion::new(0, 0, 0));
            client.probed = client.probed || self.endpoint.post(qp, nothing).is_ok();
        }
    }

    fn on_closed(&mut self, qp: Qp, reason: Option<enara_rdma::Failure>) {
        let Some(Client { peer, .. }) = self.clients.remove(&qp) else { return };
        (self.log)(match reason {
            None | Some(enara_rdma::Failure::Disconnected) => format!("{peer} left"),
            Some(reason) => format!("{peer} was dropped: {reason}"),
        });
    }
}

/// The resources allocated for one client.
struct ClientResources {
    domain: Domain,
    remote: RemoteRegion,
    memory: Memory,
    receives: Vec<enara_rdma::Buffer>,
}

fn close_if_refused<T>(endpoint: &mut Endpoint, qp: Qp, posted: Result<T, Refused>) {
    if posted.is_err() {
        endpoint.close(qp);
    }
}
