//! TCP's streams under tokio, between two models on one thread.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use enara::model::Model;
use enara::net::Host;
use enara::reactor::{Reactor, Selector};
use enara::tcp::tokio::{Listener, Stack, Stream};
use enara::{Batch, Config, Moderation, Port, tcp};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, copy, split};
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinSet, LocalSet, spawn_local, yield_now};
use tokio::time::{sleep, timeout};

const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)), 7);
const WINDOW: usize = 8 << 10;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn run(test: impl Future<Output = ()>) {
    let bounded = async { timeout(Duration::from_secs(120), test).await };
    LocalSet::new().block_on(&runtime(), bounded).expect("a task was never woken");
}

fn ports(interrupts: Option<Moderation>) -> [Port; 2] {
    Port::open_model_pair("model", Config::new().interrupts(interrupts)).unwrap().into()
}

fn sleeping() -> [Port; 2] {
    ports(Some(Moderation::Immediate))
}

fn host(port: &Port, number: u8) -> Host {
    Host::new(port, [format!("192.0.2.{number}/24").parse().unwrap()], []).unwrap()
}

fn config() -> tcp::Config {
    tcp::Config::new().window(WINDOW)
}

fn spawn(port: &Port, number: u8) -> Stack {
    let stack = tcp::Stack::with_config(port.take_queue(0).unwrap(), host(port, number), config());
    Stack::spawn(stack).unwrap()
}

/// The client's stack and stream, and the server's stream.
async fn connect([near, far]: &[Port; 2]) -> (Stack, Stream, Stream) {
    let (stack, mut listener) = (spawn(near, 1), spawn(far, 2).listen(7, 1).unwrap());
    let client = stack.connect(SERVER).await.unwrap();
    (stack, client, listener.accept().await.unwrap())
}

fn data(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + seed) as u8).collect()
}

async fn echo(mut listener: Listener) {
    loop {
        let (mut reader, mut writer) = split(listener.accept().await.unwrap());
        spawn_local(async move {
            copy(&mut reader, &mut writer).await.unwrap();
            writer.shutdown().await.unwrap();
        });
    }
}

/// Each stream carries many windows, with its reader and its writer in different tasks.
async fn check_echoes(client: &Stack, server: &Stack) {
    spawn_local(echo(server.listen(7, 8).unwrap()));
    let mut tasks = JoinSet::new();
    for seed in 0..4 {
        let (mut reader, mut writer) = split(client.connect(SERVER).await.unwrap());
        tasks.spawn_local(async move {
            writer.write_all(&data(10 * WINDOW, seed)).await.unwrap();
            writer.shutdown().await.unwrap();
        });
        tasks.spawn_local(async move {
            let mut echoed = Vec::new();
            reader.read_to_end(&mut echoed).await.unwrap();
            assert!(echoed == data(10 * WINDOW, seed));
        });
    }
    tasks.join_all().await;
    assert_eq!((client.stats().active_opens, server.stats().passive_opens), (4, 4));
}

#[test]
fn streams_are_echoed_with_and_without_interrupts() {
    for [near, far] in [sleeping(), ports(None)] {
        run(async { check_echoes(&spawn(&near, 1), &spawn(&far, 2)).await });
    }
}

#[test]
fn a_stack_shares_its_reactor_with_a_task_that_polls_too() {
    let [near, far] = sleeping();
    let reactor = Reactor::new(far.take_queue(0).unwrap(), host(&far, 2));
    let mut other = reactor.clone().register(&[Selector::UdpPort(9000)]).unwrap();
    run(async {
        spawn_local(async move {
            while other.recv(&mut Batch::new()).is_ok() {
                yield_now().await;
            }
        });
        let server = Stack::spawn(tcp::Stack::on_reactor(reactor, config()).unwrap()).unwrap();
        check_echoes(&spawn(&near, 1), &server).await;
    });
}

#[test]
fn an_idle_stack_sleeps_and_a_cancelled_read_loses_nothing() {
    let ports = sleeping();
    run(async {
        let (_stack, mut client, mut server) = connect(&ports).await;
        let (sleeps, mut line) = (|| ports[1].stats().total.unmask_interrupt, String::new());
        let (before, start) = (sleeps(), std::time::Instant::now());
        assert!(timeout(Duration::from_millis(300), server.read_line(&mut line)).await.is_err());
        // A task that spun would arm its queue never, or at every poll.
        let most = 20 + start.elapsed().as_millis() as u64 / 50;
        assert!((1..most).contains(&(sleeps() - before)), "{}", sleeps() - before);
        client.write_all(b"one\ntwo").await.unwrap();
        server.read_line(&mut line).await.unwrap();
        assert_eq!((&*line, server.fill_buf().await.unwrap()), ("one\n", &b"two"[..]));
    });
}

#[test]
fn timers_repair_what_an_allowance_drops() {
    let (near, far) = (Model::builder().packet_allowance(500), Model::builder());
    let (near, far) = near.join(far.mac([2, 0, 0, 0, 0, 2])).unwrap();
    let config = || Config::new().interrupts(Moderation::Immediate);
    let ports = [near, far].map(|model| Port::open_model(&model, config()).unwrap());
    run(async {
        let (_stack, mut client, mut server) = connect(&ports).await;
        // With one segment in flight, only a timer can find its loss.
        while client.get_ref().stats().retrans == 0 {
            client.write_u8(7).await.unwrap();
            let byte = server.read_u8().await.unwrap();
            server.write_u8(byte).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), 7);
        }
        client.abort();
        server.abort();
    });
}

#[test]
fn what_a_dropped_stream_was_given_is_delivered_and_then_its_queue_is_free() {
    let ports = sleeping();
    run(async {
        let (stack, mut client, mut server) = connect(&ports).await;
        // The server's window does not hold all this until it reads.
        client.write_all(&data(WINDOW + WINDOW / 2, 0)).await.unwrap();
        assert!(timeout(Duration::from_millis(20), client.close()).await.is_err());
        drop(client);
        assert!(timeout(Duration::from_millis(20), stack.linger()).await.is_err());
        drop(stack);
        let mut received = Vec::new();
        server.read_to_end(&mut received).await.unwrap();
        assert!(received == data(WINDOW + WINDOW / 2, 0));
        while ports[0].take_queue(0).is_err() {
            sleep(Duration::from_millis(1)).await;
        }
        server.abort();
    });
}

#[test]
fn closing_and_lingering_end_with_the_acknowledgement() {
    let ports = sleeping();
    run(async {
        let (stack, mut client, mut server) = connect(&ports).await;
        client.write_all(b"last words").await.unwrap();
        client.close().await.unwrap();
        assert_eq!(client.get_ref().unacknowledged(), 0);
        drop(client);
        stack.linger().await.unwrap();
        assert_eq!(server.read_to_end(&mut Vec::new()).await.unwrap(), 10);
    });
}

#[test]
fn a_refusal_a_reset_and_a_closed_port_wake_their_tasks() {
    let ports = sleeping();
    run(async {
        let (stack, mut client, server) = connect(&ports).await;
        let refused = stack.connect(SERVER).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);

        let (read, ()) = tokio::join!(client.read_u8(), async { server.abort() });
        assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionReset);

        let mut listener = stack.listen(7, 1).unwrap();
        let (accepted, ()) = tokio::join!(listener.accept(), async { ports[0].close().unwrap() });
        assert_eq!(accepted.unwrap_err().kind(), ErrorKind::NetworkDown);
    });
}

#[test]
fn a_listener_that_outlives_its_task_fails_instead_of_hanging() {
    let ([port, _], runtime) = (sleeping(), runtime());
    let listener = LocalSet::new().block_on(&runtime, async { spawn(&port, 1).listen(7, 1) });
    let error = runtime.block_on(listener.unwrap().accept()).unwrap_err();
    assert!(error.to_string().contains("keep its LocalSet"), "{error}");
}
