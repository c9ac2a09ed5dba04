//! An HTTP server on hyper and tokio. `GET /` says hello, and `POST /echo` sends the body back.

use std::convert::Infallible;
use std::error::Error;
use std::net::{IpAddr, SocketAddr};

use clap::Parser;
use enara::monitor::Monitor;
use enara::net::{Address, Host};
use enara::tcp::tokio::{Stack, Stream};
use enara::{Config, Moderation, Port, tcp};
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::task::{JoinSet, LocalSet};

/// Further clients wait in the backlog.
const MAX_CONNECTIONS: usize = 1024;

#[derive(Parser)]
struct Args {
    /// Such as 00:06.0, xdp:eth0,tcp=8080 or model,tap=tap0
    device: String,
    /// Our own, such as 192.0.2.1/24
    address: Address,
    /// The TCP port to listen on
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The router, for clients on other subnets
    #[arg(long)]
    gateway: Option<IpAddr>,
    /// Stop after this many connections [default: never]
    #[arg(long)]
    count: Option<u64>,
    /// Accept a card with no IOMMU, as on all but metal instances
    #[arg(long)]
    no_iommu: bool,
}

type Body = Either<Full<Bytes>, Incoming>;

async fn answer(
    request: Request<Incoming>,
    peer: SocketAddr,
) -> Result<Response<Body>, Infallible> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET, "/") => (StatusCode::OK, Either::Left(format!("hello, {peer}\n").into())),
        (&Method::POST, "/echo") => (StatusCode::OK, Either::Right(request.into_body())),
        _ => (StatusCode::NOT_FOUND, Either::Left("try GET / or POST /echo\n".into())),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    Ok(response)
}

async fn converse(stream: Stream) {
    let peer = stream.get_ref().peer_addr();
    let served = http1::Builder::new()
        .timer(TokioTimer::new()) // With it, hyper drops a client that sends no request for 30 s.
        .serve_connection(TokioIo::new(stream), service_fn(|request| answer(request, peer)))
        .await;
    if let Err(error) = served {
        eprintln!("{peer}: {error}");
    }
}

async fn serve(stack: tcp::Stack, args: &Args) -> Result<(), Box<dyn Error>> {
    let stack = Stack::spawn(stack)?;
    let (mut listener, mut connections) = (stack.listen(args.port, 128)?, JoinSet::new());
    println!("listening on http://{}/", SocketAddr::new(args.address.ip(), args.port));
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        if connections.len() == MAX_CONNECTIONS {
            connections.join_next().await;
        }
        connections.spawn_local(converse(listener.accept().await?));
    }
    drop(listener);
    connections.join_all().await;
    Ok(stack.linger().await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let config = Config::new().interrupts(Moderation::Adaptive).allow_no_iommu(args.no_iommu);
    let port = Port::open(&args.device, config)?;
    let _monitor = Monitor::start(&port)?;
    let host = Host::new(&port, [args.address], args.gateway)?;
    // A stack stays on its thread, so its tasks are local.
    LocalSet::new().run_until(serve(tcp::Stack::new(port.take_queue(0)?, host), &args)).await
}
