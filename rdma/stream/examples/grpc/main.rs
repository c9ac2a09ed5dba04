//! A tonic server and client on RDMA, with unary and streaming calls. Two lines differ from TCP's.
//!
//! ```sh
//! ENARA_DEVICE=udp grpc serve 127.0.0.2:50051 &
//! ENARA_DEVICE=udp grpc call 127.0.0.2:50051
//! ```

mod echo;

use std::error::Error;
use std::process::ExitCode;

use enara_stream::{Config, Connector, Listener};
use tonic::transport::{Endpoint, Server};

use crate::echo::{EchoClient, EchoServer, Note};

async fn serve(address: &str) -> Result<(), Box<dyn Error>> {
    let listener = Listener::bind(address, &Config::new())?;
    println!("listening on {} over {}", listener.local_addr(), listener.transport());
    // On TCP: `.serve(address, EchoServer)`.
    Server::builder().serve_with_incoming(EchoServer, listener).await?;
    Ok(())
}

async fn call(address: &str) -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?;
    // On TCP: `.connect()`.
    let channel = endpoint.connect_with_connector(Connector::new(&Config::new())).await?;
    let mut client = EchoClient::new(channel);

    let note = |text: &'static str| Note { payload: text.into(), count: 1 };
    println!("Say: {}", client.say(note("hello")).await?.payload.escape_ascii());

    let mut replies = client.chat(tokio_stream::iter(["one", "two"].map(note))).await?;
    while let Some(reply) = replies.message().await? {
        println!("Chat: {}", reply.payload.escape_ascii());
    }

    let mut replies = client.repeat(Note { payload: vec![7; 1 << 20].into(), count: 16 }).await?;
    let mut bytes = 0;
    while let Some(reply) = replies.message().await? {
        bytes += reply.payload.len();
    }
    println!("Repeat: {} MiB", bytes >> 20);
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => serve(address).await,
        [role, address] if role == "call" => call(address).await,
        _ => Err("usage: grpc serve|call IP:PORT".into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // tonic's own errors say little, and keep the cause in their source.
    let cause = std::iter::successors(Some(&*error), |&error| error.source()).last();
    eprintln!("grpc: {}", cause.unwrap_or(&*error));
    ExitCode::FAILURE
}
