//! A tonic server and client, each on one thread, over plain TCP or over our streams.
//!
//! Both transports get the same HTTP/2 settings, which are tonic's best for bulk.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use enara_stream::{Config, Connector, Listener};
use prost::bytes::Bytes;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{self, Endpoint};

use super::echo::{EchoClient, EchoServer, Note};

const WINDOW: u32 = 4 << 20;
const FRAME: u32 = 256 << 10;

const TIMEOUT: Duration = Duration::from_secs(30);

/// What carries the calls.
#[derive(Clone, Copy)]
pub enum Carrier<'a> {
    /// The kernel's sockets, with `TCP_NODELAY`.
    Tcp,
    Streams(&'a Config),
}

/// A turn's length. It starts with a warm-up that is not measured.
#[derive(Clone, Copy)]
pub struct Turn {
    pub warm_up: Duration,
    pub measured: Duration,
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// It serves only inside [`Server::serve_while`].
pub struct Server(Runtime);

impl Server {
    pub fn bind(listeners: &[(SocketAddr, Carrier<'_>)]) -> Result<Self> {
        let runtime = runtime()?;
        for &(address, carrier) in listeners {
            let _context = runtime.enter();
            let server = transport::Server::builder()
                .initial_stream_window_size(WINDOW)
                .initial_connection_window_size(WINDOW)
                .max_frame_size(FRAME);
            match carrier {
                Carrier::Tcp => {
                    let incoming = TcpIncoming::bind(address)?.with_nodelay(Some(true));
                    tokio::spawn(server.serve_with_incoming(EchoServer, incoming))
                }
                Carrier::Streams(config) => tokio::spawn(
                    server.serve_with_incoming(EchoServer, Listener::bind(address, config)?),
                ),
            };
        }
        Ok(Self(runtime))
    }

    /// Asks `goes_on` every few milliseconds.
    pub fn serve_while(&self, goes_on: impl Fn() -> bool) {
        self.0.block_on(async {
            while goes_on() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        });
    }
}

/// One connection.
pub struct Client {
    client: EchoClient,
    runtime: Runtime,
}

impl Client {
    pub fn connect(to: SocketAddr, carrier: Carrier<'_>) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("http://{to}"))?
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(FRAME);
        let runtime = runtime()?;
        let channel = match carrier {
            Carrier::Tcp => runtime.block_on(endpoint.tcp_nodelay(true).connect()),
            Carrier::Streams(config) => {
                runtime.block_on(endpoint.connect_with_connector(Connector::new(config)))
            }
        };
        Ok(Self { client: EchoClient::new(channel?), runtime })
    }

    /// Keeps `depth` echoes in flight, notes each one's round trip, and returns the calls a second.
    pub fn unary(
        &self,
        body: &[u8],
        depth: usize,
        turn: Turn,
        trips: &mut Vec<Duration>,
    ) -> Result<f64> {
        let note = Note { payload: Bytes::copy_from_slice(body), count: 0 };
        let (start, before) = (Instant::now() + turn.warm_up, trips.len());
        let caller = |mut client: EchoClient, note: Note| async move {
            let (mut trips, mut sent) = (Vec::new(), Instant::now());
            while trips.is_empty() || sent < start + turn.measured {
                ensure!(client.say(note.clone()).await? == note, "a reply was not the echo");
                let now = Instant::now();
                trips.extend((now >= start).then(|| now - sent));
                sent = now;
            }
            Ok(trips)
        };
        self.run(async {
            let callers = (0..depth).map(|_| caller(self.client.clone(), note.clone()));
            for own in callers.collect::<JoinSet<_>>().join_all().await {
                trips.extend(own?);
            }
            Ok((trips.len() - before) as f64 / start.elapsed().as_secs_f64())
        })
    }

    /// The Gb/s of one call whose server sends `body` again and again.
    pub fn stream(&self, body: &[u8], turn: Turn) -> Result<f64> {
        let note = Note { payload: Bytes::copy_from_slice(body), count: u32::MAX };
        self.run(async {
            let mut client = self.client.clone();
            let mut replies = client.repeat(note.clone()).await?;
            let mut gbps = 0.0;
            for time in [turn.warm_up, turn.measured] {
                let (start, mut bytes) = (Instant::now(), 0);
                while start.elapsed() < time {
                    ensure!(replies.message().await?.as_ref() == Some(&note), "a reply was wrong");
                    bytes += body.len();
                }
                gbps = 8.0 * bytes as f64 / start.elapsed().as_nanos() as f64;
            }
            // The answer comes behind what is in flight, so none of that is left for the next turn.
            drop(replies);
            client.say(Note::default()).await?;
            Ok(gbps)
        })
    }

    fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await });
        outcome.context("the calls stalled")?
    }
}
