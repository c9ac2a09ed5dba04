//! A gRPC service and its client, as tonic would generate them. Nothing here knows of RDMA.
//!
//! ```proto
//! package example;
//! message Note { bytes payload = 1; uint32 count = 2; }
//! service Echo {
//!   rpc Say(Note) returns (Note);
//!   rpc Repeat(Note) returns (stream Note);
//!   rpc Chat(stream Note) returns (stream Note);
//! }
//! ```

use std::convert::Infallible;
use std::future::ready;
use std::task::{Context, Poll};

use prost::bytes::Bytes;
use tokio_stream::Stream;
use tonic::body::Body;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming, client, server};
use tonic_prost::ProstCodec;
use tower::{Service, service_fn};

const SAY: &str = "/example.Echo/Say";
const REPEAT: &str = "/example.Echo/Repeat";
const CHAT: &str = "/example.Echo/Chat";

type Codec = ProstCodec<Note, Note>;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Note {
    #[prost(bytes = "bytes", tag = "1")]
    pub payload: Bytes,
    /// How often `Repeat` sends it back.
    #[prost(uint32, tag = "2")]
    pub count: u32,
}

#[derive(Clone)]
pub struct EchoServer;

impl Service<http::Request<Body>> for EchoServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future =
        std::pin::Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(async move {
            let mut grpc = server::Grpc::new(Codec::default());
            Ok(match request.uri().path() {
                SAY => grpc.unary(service_fn(echo), request).await,
                REPEAT => grpc.server_streaming(service_fn(repeat), request).await,
                CHAT => grpc.streaming(service_fn(echo), request).await,
                path => Status::unimplemented(format!("there is no method {path}")).into_http(),
            })
        })
    }
}

fn echo<T>(request: Request<T>) -> std::future::Ready<Result<Response<T>, Status>> {
    ready(Ok(Response::new(request.into_inner())))
}

async fn repeat(
    request: Request<Note>,
) -> Result<Response<impl Stream<Item = Result<Note, Status>>>, Status> {
    let note = request.into_inner();
    let count = note.count as usize;
    Ok(Response::new(tokio_stream::iter(std::iter::repeat_n(Ok(note), count))))
}

#[derive(Clone)]
pub struct EchoClient(client::Grpc<Channel>);

impl EchoClient {
    pub fn new(channel: Channel) -> Self {
        Self(client::Grpc::new(channel))
    }

    pub async fn say(&mut self, note: Note) -> Result<Note, Status> {
        let (grpc, path) = self.prepare(SAY).await?;
        Ok(grpc.unary(Request::new(note), path, Codec::default()).await?.into_inner())
    }

    pub async fn repeat(&mut self, note: Note) -> Result<Streaming<Note>, Status> {
        let (grpc, path) = self.prepare(REPEAT).await?;
        Ok(grpc.server_streaming(Request::new(note), path, Codec::default()).await?.into_inner())
    }

    pub async fn chat(
        &mut self,
        notes: impl Stream<Item = Note> + Send + 'static,
    ) -> Result<Streaming<Note>, Status> {
        let (grpc, path) = self.prepare(CHAT).await?;
        Ok(grpc.streaming(Request::new(notes), path, Codec::default()).await?.into_inner())
    }

    async fn prepare(
        &mut self,
        path: &'static str,
    ) -> Result<(&mut client::Grpc<Channel>, http::uri::PathAndQuery), Status> {
        self.0.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok((&mut self.0, http::uri::PathAndQuery::from_static(path)))
    }
}
