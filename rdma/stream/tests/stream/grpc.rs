//! The example's tonic service and client.

use enara_stream::{Connector, Listener};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::Streaming;
use tonic::service::InterceptorLayer;
use tonic::transport::{Endpoint, Server};

use crate::echo::{EchoClient, EchoServer, Note};
use crate::net::{Net, each, each_socket, random_bytes, run};

fn note(len: usize, count: u32) -> Note {
    Note { payload: random_bytes(len, len as u64).into(), count }
}

/// Serves until the sender is dropped, and then finishes its calls.
fn serve(listener: Listener) -> (oneshot::Sender<()>, JoinHandle<()>) {
    let ((stop, stopped), own) = (oneshot::channel(), listener.local_addr());
    let check_addresses = move |request: tonic::Request<()>| {
        assert!(request.remote_addr().is_some() && request.local_addr() == Some(own));
        Ok(request)
    };
    let server = Server::builder().layer(InterceptorLayer::new(check_addresses));
    let serving = server.serve_with_incoming_shutdown(EchoServer, listener, async {
        _ = stopped.await;
    });
    (stop, tokio::spawn(async { serving.await.unwrap() }))
}

async fn connect(net: &Net, to: std::net::SocketAddr) -> EchoClient {
    let endpoint = Endpoint::from_shared(format!("http://{to}")).unwrap();
    EchoClient::new(endpoint.connect_with_connector(Connector::new(&net.client)).await.unwrap())
}

async fn collect(mut replies: Streaming<Note>) -> Vec<Note> {
    let mut notes = Vec::new();
    while let Some(note) = replies.message().await.unwrap() {
        notes.push(note);
    }
    notes
}

#[test]
fn unary_and_streaming_calls_go_on_beside_one_that_is_not_read() {
    each(|net| {
        run(async {
            let listener = net.listener();
            let (address, _server) = (listener.local_addr(), serve(listener));
            let mut client = connect(net, address).await;
            let stalled = client.repeat(note(100_000, 40)).await.unwrap();
            for len in [0, 64, 200_000] {
                assert!(client.say(note(len, 0)).await.unwrap() == note(len, 0));
            }
            let notes: Vec<_> = (0..20).map(|nth| note(nth * 1000, 0)).collect();
            let replies = client.chat(tokio_stream::iter(notes.clone())).await.unwrap();
            assert!(collect(replies).await == notes);
            assert!(collect(stalled).await == vec![note(100_000, 40); 40]);
        });
    });
}

#[test]
fn a_stopping_server_finishes_its_call_and_the_channel_finds_the_next_server() {
    each_socket(|net| {
        run(async {
            // This keeps the server's device open.
            let (_other, listener) = (net.listener(), net.listener());
            let (address, (stop, serving)) = (listener.local_addr(), serve(listener));
            let mut client = connect(net, address).await;
            let replies = client.repeat(note(100_000, 40)).await.unwrap();
            drop(stop);
            assert_eq!(collect(replies).await.len(), 40);
            serving.await.unwrap();
            assert!(client.say(note(1, 0)).await.is_err());

            let _server = serve(Listener::bind(address, &net.server).unwrap());
            while client.say(note(1, 0)).await.is_err() {}
        });
    });
}
